//! `sluicebox mirror`.

use std::path::PathBuf;

use sluicebox_control::request::{AddMirror, RemoveMirror};
use sluicebox_control::response::RegionReport;
use sluicebox_service::cipher::validate_cipher;
use sluicebox_service::target::Target;
use sluicebox_service::{CipherClass, CipherId, Result};

use crate::args::CredentialArgs;
use crate::ui::log::print_warning;
use crate::ui::reports;

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Keep a region twice: a strong copy under the slower cipher, a fast one under the other
    Add(Add),
    /// Destroy the fast copy's key, and keep the strong copy
    Remove(Remove),
}

#[derive(Debug, clap::Args)]
pub struct Add {
    /// The image, its /dev/nbdN, or its server's control socket
    volume: PathBuf,

    /// The second cipher; `sluicebox ciphers` lists them
    cipher: CipherId,

    /// The region to mirror [default: the first]
    #[arg(long, value_name = "NAME")]
    region: Option<String>,

    /// Accept an experimental cipher
    #[arg(long)]
    experimental: bool,

    /// Return only when the mirror is built; on an image that is not served, it always does
    #[arg(long)]
    wait: bool,

    #[command(flatten)]
    credentials: CredentialArgs,
}

#[derive(Debug, clap::Args)]
pub struct Remove {
    /// The image, its /dev/nbdN, or its server's control socket
    volume: PathBuf,

    /// The mirrored region [default: the first]
    #[arg(long, value_name = "NAME")]
    region: Option<String>,

    #[command(flatten)]
    credentials: CredentialArgs,
}

pub fn run(command: &Command) -> Result<()> {
    let region = match command {
        Command::Add(args) => add_mirror(args)?,
        Command::Remove(args) => remove_mirror(args)?,
    };
    reports::print_region(&region)
}

fn add_mirror(args: &Add) -> Result<RegionReport> {
    let cipher = validate_cipher(args.cipher, args.experimental)?;
    let target = Target::open_for_writing(&args.volume, &args.credentials.to_options())?;
    let request = AddMirror {
        cipher: cipher.to_string(),
        region: args.region.clone().unwrap_or_default(),
        experimental: args.experimental,
        wait: args.wait || !target.is_served(),
    };
    let region = target.execute(request, "Mirroring")?;
    if region.cipher.parse().is_ok_and(|strong: CipherId| strong.class() == CipherClass::Reduced) {
        print_warning(format_args!(
            "the strong copy is under {}, a reduced cipher; `sluicebox switch` changes that",
            region.cipher
        ));
    }
    Ok(region)
}

fn remove_mirror(args: &Remove) -> Result<RegionReport> {
    let target = Target::open_for_writing(&args.volume, &args.credentials.to_options())?;
    target.execute(RemoveMirror { region: args.region.clone().unwrap_or_default() }, "Removing")
}
