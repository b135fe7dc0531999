//! `sluicebox key`.

use std::path::PathBuf;

use serde_json::json;
use sluicebox_control::request::ListKeys;
use sluicebox_control::response::{KeyslotKind, KeyslotReport};
use sluicebox_service::Result;
use sluicebox_service::create::KdfOptions;
use sluicebox_service::operations::keyslots::{
    self, AddedKeyslot, NewKeySource, NewKeyslot, RemovedKeyslot,
};
use sluicebox_service::target::Target;
use uuid::Uuid;

use crate::args::{CredentialArgs, OpenArgs, size};
use crate::ui::log::{print_info, print_warning};
use crate::ui::output::{format_field, print_field, print_json, print_table, write_secret};
use crate::ui::reports::{REKEY_DUE, REKEY_UNFINISHED, describe_key, describe_keyslot};

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Let another passphrase, key file, recovery key or person's public key open the volume
    Add(Add),
    /// List the keys
    List(List),
    /// Erase one key from the volume
    Remove(Remove),
}

#[derive(Debug, clap::Args)]
pub struct Add {
    /// The image, its /dev/nbdN, or its server's control socket
    volume: PathBuf,

    /// The new key's name, which anyone with the image can read [default: its kind and a number]
    #[arg(long, value_name = "NAME")]
    label: Option<String>,

    /// Read the new key from this file, byte for byte [default: ask, or read a piped line]
    #[arg(long, value_name = "PATH", group = "new")]
    new_key_file: Option<PathBuf>,

    /// Generate a recovery key, and print it once
    #[arg(long, group = "new")]
    recovery: bool,

    /// Grant access to this age or SSH public key, or to the one in this file
    #[arg(long, value_name = "KEY", group = "new")]
    recipient: Option<PathBuf>,

    /// Let the new key open only this region, and administer nothing
    #[arg(long, value_name = "NAME")]
    region: Option<String>,

    /// Argon2id's memory, with a unit [default: as for the volume's costliest passphrase]
    #[arg(long, value_name = "SIZE", value_parser = size::parse_size_with_unit)]
    #[arg(conflicts_with_all = ["recovery", "recipient"])]
    kdf_memory: Option<u64>,

    /// Argon2id's passes [default: as for the volume's costliest passphrase]
    #[arg(long, value_name = "N", conflicts_with_all = ["recovery", "recipient"])]
    kdf_iterations: Option<u32>,

    /// Print JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    credentials: CredentialArgs,
}

#[derive(Debug, clap::Args)]
pub struct List {
    /// The image, its /dev/nbdN, or its server's control socket
    volume: PathBuf,

    /// Print JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    open: OpenArgs,
}

#[derive(Debug, clap::Args)]
pub struct Remove {
    /// The image, its /dev/nbdN, or its server's control socket
    volume: PathBuf,

    /// The key to remove [default: the one that is given]
    label: Option<String>,

    #[command(flatten)]
    credentials: CredentialArgs,
}

pub fn run(command: &Command) -> Result<()> {
    match command {
        Command::Add(args) => add_key(args),
        Command::List(args) => list_keys(args),
        Command::Remove(args) => remove_key(args),
    }
}

fn add_key(args: &Add) -> Result<()> {
    let deliver =
        |uuid, slot: &KeyslotReport, key: &str| print_recovery_key(uuid, slot, key, args.json);
    let source = match &args.recipient {
        Some(recipient) => NewKeySource::Recipient(recipient),
        None if args.recovery => NewKeySource::Recovery(&deliver),
        None => NewKeySource::Passphrase {
            file: args.new_key_file.as_deref(),
            kdf: KdfOptions { memory: args.kdf_memory, iterations: args.kdf_iterations },
        },
    };
    let new_keyslot =
        NewKeyslot { label: args.label.as_deref(), region: args.region.as_deref(), source };
    let AddedKeyslot { uuid, label, keyslot } =
        keyslots::add_keyslot(&args.volume, &new_keyslot, &args.credentials.to_options())?;
    if args.recovery {
        print_info(
            "It is not shown again. Keep it away from the image, and give it in place of a passphrase.",
        );
        return Ok(());
    }
    if args.json {
        return print_json(&json!({ "uuid": uuid, "keyslot": keyslot, "recovery_key": null }));
    }
    print_field("Added", keyslot.as_ref().map_or(label, describe_keyslot))?;
    print_field("UUID", uuid)?;
    if args.recipient.is_some() {
        print_info(format_args!(
            "Tell its holder this UUID, apart from the image. With --uuid {uuid} they cannot be given another volume in its place."
        ));
    }
    Ok(())
}

/// Prints the whole result of the command in one write, before the keyslot exists.
fn print_recovery_key(uuid: Uuid, slot: &KeyslotReport, key: &str, as_json: bool) -> Result<()> {
    let text = if as_json {
        format!("{:#}", json!({ "uuid": uuid, "keyslot": slot, "recovery_key": key }))
    } else {
        [
            format_field("Added", describe_keyslot(slot)),
            format_field("UUID", uuid),
            format_field("Recovery key", key),
        ]
        .join("\n")
    };
    write_secret(&text).map_err(|error| {
        error.with_hint(
            "no keyslot was added; send the output to a terminal, a file or a program that reads it",
        )
    })
}

fn list_keys(args: &List) -> Result<()> {
    let target = Target::open_for_reading(&args.volume, &args.open.to_options())?;
    let keys = target.execute(ListKeys {}, "Reading")?;
    if args.json {
        return print_json(&keys);
    }
    let format_row = |slot: &KeyslotReport| {
        let scope = slot.region.as_ref().map_or("all".to_owned(), |name| format!("only {name}"));
        let suffix = if slot.added_by_removed_key { " (removed)" } else { "" };
        let added_by = format!("{}{suffix}", slot.added_by.as_deref().unwrap_or("-"));
        vec![slot.label.clone(), scope, added_by, describe_key(slot)]
    };
    print_table(&["Label", "Opens", "Added by", "Key"], keys.keyslots.iter().map(format_row))?;
    if keys.rekey_due {
        print_warning(REKEY_DUE);
    }
    if keys.rekeying {
        print_warning(format_args!("a rekey is unfinished: {REKEY_UNFINISHED}"));
    }
    Ok(())
}

fn remove_key(args: &Remove) -> Result<()> {
    let options = args.credentials.to_options();
    let RemovedKeyslot { label, dependent_keyslots } =
        keyslots::remove_keyslot(&args.volume, args.label.as_deref(), &options)?;
    print_field("Removed", &label)?;
    print_field("Rekey needed", REKEY_DUE)?;
    for slot in dependent_keyslots {
        let risk = match slot.kind {
            KeyslotKind::Recipient => "may have its private key",
            KeyslotKind::Passphrase | KeyslotKind::Recovery => "has seen it",
        };
        print_warning(format_args!(
            "the holder of {label} added {}, and {risk}; unless that was you, remove it too before the rekey",
            slot.label
        ));
    }
    Ok(())
}
