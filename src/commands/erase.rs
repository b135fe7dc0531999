//! `sluicebox erase`.

use std::path::PathBuf;

use sluicebox_service::operations::erase::erase_volume;
use sluicebox_service::{Error, Result};

use crate::args::CredentialArgs;
use crate::ui::log::print_note;
use crate::ui::output::{print_field, print_line};
use crate::ui::prompt;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The image, its /dev/nbdN, or its server's control socket
    volume: PathBuf,

    /// Do not ask
    #[arg(long)]
    yes: bool,

    #[command(flatten)]
    credentials: CredentialArgs,
}

pub fn run(args: &Args) -> Result<()> {
    let confirm = |uuid, is_served| {
        let name = args.volume.display();
        let suffix = if is_served { ", and disconnect its clients" } else { "" };
        let question =
            format!("Destroy every key of {name} ({uuid}), and with them all its data{suffix}?");
        if args.yes || prompt::confirm(&question) {
            return Ok(());
        }
        Err(Error::failure("not erased; nothing was changed").with_hint(
            "erasing destroys the data permanently; to do that, answer yes, or add --yes",
        ))
    };
    let Some(erased) = erase_volume(&args.volume, &args.credentials.to_options(), confirm)? else {
        return print_line("The volume is erased already.");
    };
    print_field("Erased", erased.uuid)?;
    print_note(
        "a backup, snapshot or other earlier copy of the image has its own header, which the old keys still open; that header also decrypts this image",
    );
    erased.stop_result
}
