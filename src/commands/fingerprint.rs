//! `sluicebox fingerprint`.

use std::path::PathBuf;

use serde_json::json;
use sluicebox_service::Result;
use sluicebox_service::operations::hashing::{Comparison, fingerprint_file};

use crate::ui::UI;
use crate::ui::output::{print_field, print_json, print_line};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// Any file or block device
    file: PathBuf,

    /// Also write a manifest, with the hash of each chunk, to this new file
    #[arg(long, value_name = "MANIFEST")]
    save: Option<PathBuf>,

    /// List the byte ranges in which FILE differs from the file of this manifest
    #[arg(long, value_name = "MANIFEST", conflicts_with = "save")]
    compare: Option<PathBuf>,

    /// Print JSON
    #[arg(long)]
    json: bool,
}

pub fn run(args: &Args) -> Result<()> {
    if let Some(manifest) = &args.compare {
        let comparison = Comparison::compute(&args.file, manifest, UI)?;
        print_comparison(&comparison, args.json)?;
        return comparison.check_equal();
    }
    let fingerprint = fingerprint_file(&args.file, args.save.as_deref(), UI)?;
    let root = fingerprint.format_root();
    if args.json {
        return print_json(&json!({ "fingerprint": root, "length": fingerprint.length }));
    }
    print_line(root)
}

fn print_comparison(Comparison { actual, expected }: &Comparison, as_json: bool) -> Result<()> {
    let differences = actual.list_differences(expected);
    let mut ranges = differences.iter().map(|range| (range.start, range.end - range.start));
    if as_json {
        let ranges = ranges.map(|(offset, length)| json!({ "offset": offset, "length": length }));
        return print_json(&json!({
            "fingerprint": actual.format_root(),
            "length": actual.length,
            "expected": { "fingerprint": expected.format_root(), "length": expected.length },
            "differences": ranges.collect::<Vec<_>>(),
        }));
    }
    print_field("Fingerprint", actual.format_root())?;
    print_field("Expected", expected.format_root())?;
    ranges.try_for_each(|(offset, length)| {
        print_field("Differs", format_args!("offset {offset}, length {length}"))
    })
}
