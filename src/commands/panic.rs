//! `sluicebox panic`.

use std::path::PathBuf;

use sluicebox_control::request::DestroyMirrorKeys;
use sluicebox_service::Result;
use sluicebox_service::target::Target;

use crate::args::CredentialArgs;
use crate::ui::log::print_warning;
use crate::ui::output::print_field;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The image, its /dev/nbdN, or its server's control socket
    volume: PathBuf,

    #[command(flatten)]
    credentials: CredentialArgs,
}

pub fn run(args: &Args) -> Result<()> {
    let target = Target::open_for_writing(&args.volume, &args.credentials.to_options())?;
    let report = target.execute(DestroyMirrorKeys {}, "Destroying")?;
    for name in &report.unconverted {
        print_warning(format_args!(
            "{name} is still being converted, so some of its data may have an earlier cipher"
        ));
    }
    report.regions.iter().try_for_each(|name| {
        print_field("Destroyed", format_args!("the key of the fast copy of {name}"))
    })
}
