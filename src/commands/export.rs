//! `sluicebox export`.

use std::path::PathBuf;

use sluicebox_service::Result;
use sluicebox_service::operations::export::{ExportOptions, export_volume};
use sluicebox_service::text::format_size;

use crate::args::OpenArgs;
use crate::ui::output::print_field;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The file, block device or NBD URI that holds the volume
    image: PathBuf,

    /// The file, block device or NBD URI for its plaintext
    dest: PathBuf,

    /// The region to export; required if the volume has several
    #[arg(long, value_name = "NAME")]
    region: Option<String>,

    /// Destroy what DEST holds
    #[arg(long)]
    force: bool,

    #[command(flatten)]
    open: OpenArgs,
}

pub fn run(args: &Args) -> Result<()> {
    let options = ExportOptions { region: args.region.as_deref(), force: args.force };
    let report = export_volume(&args.image, &args.dest, options, &args.open.to_options())?;
    print_field("Plaintext", report.path.display())?;
    print_field("Size", format_size(report.size))?;
    print_field("Data", format_size(report.data_bytes))
}
