//! `sluicebox verify`.

use std::path::PathBuf;

use sluicebox_control::request::Verify;
use sluicebox_service::Result;
use sluicebox_service::operations::verify::check_verify_report;
use sluicebox_service::target::Target;

use crate::args::OpenArgs;
use crate::ui::output::{print_field, print_json};
use crate::ui::reports;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The image, its /dev/nbdN, or its server's control socket
    volume: PathBuf,

    /// Print JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    open: OpenArgs,
}

pub fn run(args: &Args) -> Result<()> {
    let target = Target::open_for_reading(&args.volume, &args.open.to_options())?;
    let report = target.execute(Verify {}, "Verifying")?;
    if args.json {
        print_json(&report)?;
    } else {
        reports::print_verification(&report)?;
        print_field("Freshness", if report.freshness_checked { "checked" } else { "not checked" })?;
    }
    check_verify_report(&report)
}
