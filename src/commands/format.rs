//! `sluicebox format`.

use std::path::PathBuf;

use sluicebox_service::Result;
use sluicebox_service::create::format_volume;

use crate::args::{CreateArgs, CredentialArgs, size};
use crate::ui::reports;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The file, block device or NBD URI
    image: PathBuf,

    /// The volume's size, such as 512M or 1.5T [default on a block device: all that fits]
    #[arg(long, value_parser = size::parse_size)]
    size: Option<u64>,

    /// Destroy what IMAGE holds, and replace the counter if it exists
    #[arg(long)]
    force: bool,

    #[command(flatten)]
    create_args: CreateArgs,

    #[command(flatten)]
    credentials: CredentialArgs,
}

pub fn run(args: &Args) -> Result<()> {
    let options = args.create_args.to_options(args.force);
    let status = format_volume(&args.image, args.size, &options, &args.credentials.to_options())?;
    reports::print_new_volume(&status)
}
