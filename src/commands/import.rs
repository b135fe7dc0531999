//! `sluicebox import`.

use std::path::PathBuf;

use sluicebox_service::Result;
use sluicebox_service::operations::import::{ImportSource, import_disk};
use sluicebox_service::text::format_size;

use crate::args::{CreateArgs, CredentialArgs};
use crate::ui::output::print_field;
use crate::ui::reports;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// A raw image, a block device or an NBD URI; a LUKS volume in it is decrypted
    source: PathBuf,

    /// The file, block device or NBD URI for the new volume
    image: PathBuf,

    /// Read the LUKS volume's key from this file [default: ask, or read one piped line]
    #[arg(long, value_name = "PATH")]
    source_key_file: Option<PathBuf>,

    /// The file or device that holds the LUKS header, if SOURCE does not
    #[arg(long, value_name = "PATH")]
    header: Option<PathBuf>,

    /// Import every byte that dm-crypt shows of a LUKS volume; this is the default
    #[arg(long)]
    exact: bool,

    /// Import a LUKS volume's unwritten sectors as zeros, which take no time and no space
    #[arg(long, conflicts_with = "exact")]
    zero_unwritten: bool,

    /// Take SOURCE's bytes as they are, whatever they look like
    #[arg(long, conflicts_with_all = ["source_key_file", "header", "exact", "zero_unwritten"])]
    raw: bool,

    /// Destroy what IMAGE holds, and replace the counter if it exists
    #[arg(long)]
    force: bool,

    #[command(flatten)]
    create_args: CreateArgs,

    #[command(flatten)]
    credentials: CredentialArgs,
}

pub fn run(args: &Args) -> Result<()> {
    let source = ImportSource {
        path: &args.source,
        raw: args.raw,
        key_file: args.source_key_file.as_deref(),
        luks_header: args.header.as_deref(),
        zero_unwritten: (args.exact || args.zero_unwritten).then_some(args.zero_unwritten),
    };
    let options = args.create_args.to_options(args.force);
    let report = import_disk(&source, &args.image, &options, &args.credentials.to_options())?;
    reports::print_new_volume(&report.status)?;
    print_field("Data", format_args!("{}, read back and compared", format_size(report.data_bytes)))
}
