//! `sluicebox attach`.

use std::env;
use std::path::PathBuf;
use std::process::ExitCode;

use clap::builder::{PossibleValuesParser, TypedValueParser};
use sluicebox_service::Result;
use sluicebox_service::operations::attach::{
    AttachOptions, AttachOutcome, attach_device, run_attached_server,
};

use crate::args::{LuksArgs, OpenArgs};
use crate::ui::output::print_line;

#[derive(Debug, clap::Args)]
#[command(mut_arg("luks", LuksArgs::add_conflicts))]
pub struct Args {
    /// The file, block device or NBD URI
    image: PathBuf,

    /// The region to connect [default: the first]; if the image is being served, its server is used
    #[arg(long, value_name = "NAME")]
    region: Option<String>,

    /// Refuse writes, and write nothing to the image or the counter
    #[arg(long)]
    read_only: bool,

    /// The device's sector size [default: 4096, if the volume's size is a multiple of that; for LUKS, the volume's own]
    #[arg(long, value_name = "BYTES")]
    #[arg(value_parser = PossibleValuesParser::new(["512", "4096"]).try_map(|s| s.parse::<u32>()))]
    block_size: Option<u32>,

    #[arg(long, hide = true)]
    as_server: bool,

    #[command(flatten)]
    open: OpenArgs,

    #[command(flatten)]
    luks: LuksArgs,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let options = AttachOptions {
        image: &args.image,
        region: args.region.as_deref(),
        read_only: args.read_only,
        block_size: args.block_size,
        luks: args.luks.to_options(),
        open: args.open.to_options(),
    };
    if args.as_server {
        run_attached_server(&options, |device| print_line(device.display()))?;
        return Ok(ExitCode::SUCCESS);
    }
    let server_arguments =
        ["attach".into(), "--as-server".into()].into_iter().chain(env::args_os().skip(2));
    match attach_device(&options, server_arguments)? {
        AttachOutcome::Connected(device) => {
            print_line(device.display()).map(|()| ExitCode::SUCCESS)
        }
        AttachOutcome::ServerExited(status) => Ok(status),
    }
}
