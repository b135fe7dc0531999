//! `sluicebox detach`.

use std::path::PathBuf;

use sluicebox_service::Result;
use sluicebox_service::operations::detach::{DetachOptions, detach_volume};

use crate::ui::UI;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The image, its /dev/nbdN, or its server's control socket
    volume: PathBuf,

    /// Stop even if the device is mounted or a client is connected; what they have not yet
    /// written is lost. Also frees a /dev/nbdN whose server has died
    #[arg(long)]
    force: bool,

    /// For sluicebox-attach@.service: during a shutdown, wait until no device is mounted
    #[arg(long, hide = true)]
    wait_at_shutdown: bool,
}

pub fn run(args: &Args) -> Result<()> {
    let options = DetachOptions { force: args.force, wait_at_shutdown: args.wait_at_shutdown };
    detach_volume(&args.volume, options, UI)
}
