//! `sluicebox backup`.

use std::path::{Path, PathBuf};

use sluicebox_control::response::BackupReport;
use sluicebox_service::Result;
use sluicebox_service::operations::backup::{BackupOptions, back_up_volume};
use sluicebox_service::text::format_size;

use crate::args::OpenArgs;
use crate::ui::output::{print_field, print_json};
use crate::ui::{UI, reports};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The image, its /dev/nbdN, or its server's control socket
    volume: PathBuf,

    /// A new file, a blank device, or an earlier backup of this volume, which is brought up to date
    dest: PathBuf,

    /// Copy everything again, and replace the earlier backup
    #[arg(long)]
    full: bool,

    /// Replace the earlier backup even if it holds a later state, or if a full one finds damage
    #[arg(long)]
    force: bool,

    /// Print JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    open: OpenArgs,
}

pub fn run(args: &Args) -> Result<()> {
    let options = BackupOptions { full: args.full, force: args.force };
    let outcome = back_up_volume(&args.volume, &args.dest, options, &args.open.to_options())?;
    let print_result = if args.json {
        print_json(&outcome.report)
    } else {
        print_backup(outcome.alternate_path.as_ref().unwrap_or(&args.dest), &outcome.report)
    };
    outcome.check_damage(UI).and(print_result)
}

fn print_backup(path: &Path, report: &BackupReport) -> Result<()> {
    let kind = if report.incremental { "incremental" } else { "full" };
    print_field("Backup", format_args!("{} ({kind})", path.display()))?;
    print_field("As of", &report.time)?;
    print_field("Holds", format_size(report.stored_bytes))?;
    print_field("Copied", format_size(report.copied))?;
    if report.incremental {
        print_field("Checked", format_size(report.checked))?;
    }
    reports::print_damaged_ranges(&report.damage)
}
