//! `sluicebox rekey`.

use std::path::PathBuf;

use sluicebox_service::Result;
use sluicebox_service::operations::keyslots::rekey_volume;

use crate::args::CredentialArgs;
use crate::ui::log::print_warning;
use crate::ui::output::print_field;
use crate::ui::reports::describe_keyslot;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The image, its /dev/nbdN, or its server's control socket
    volume: PathBuf,

    /// Return only when the former keys open nothing; on an image that is not served, it always does
    #[arg(long)]
    wait: bool,

    #[command(flatten)]
    credentials: CredentialArgs,
}

pub fn run(args: &Args) -> Result<()> {
    let report = rekey_volume(&args.volume, args.wait, &args.credentials.to_options())?;
    for slot in &report.keys.keyslots {
        print_field("Keeps access", describe_keyslot(slot))?;
    }
    for slot in report.keys.keyslots.iter().filter(|slot| slot.added_by_removed_key) {
        print_warning(format_args!(
            "{} was added with a key that has been removed; if its holder may have this one too, remove it and rekey again",
            slot.label
        ));
    }
    let state = if report.finished {
        "finished; the former keys open nothing in the image"
    } else {
        "started; new writes have new keys, and `sluicebox status` shows when all data has"
    };
    print_field("Rekey", state)
}
