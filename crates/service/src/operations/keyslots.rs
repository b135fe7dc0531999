//! Adds and removes keyslots, and rotates a volume's keys. Each operation needs an owner's key.

use std::path::Path;

use sluicebox_control::request::{ChangeKeys, Rekey};
use sluicebox_control::response::{KeyslotKind, KeyslotReport, RekeyReport};
use sluicebox_volume::{FormatError, Kdf, KeyManager, NewKey, RecoveryKey};
use uuid::Uuid;

use crate::create::KdfOptions;
use crate::error::{Error, Result};
use crate::keys::input;
use crate::keys::recipient::{self, AgeWrapper};
use crate::open::OpenOptions;
use crate::os;
use crate::target::Target;
use crate::ui::Ui;

/// Gives the user the text of a recovery key, with the volume's UUID and the future keyslot.
pub type DeliverRecoveryKey<'a> = &'a dyn Fn(Uuid, &KeyslotReport, &str) -> Result<()>;

/// Where the key of a new keyslot comes from.
#[derive(Clone, Copy)]
pub enum NewKeySource<'a> {
    /// A passphrase or a key file.
    Passphrase {
        /// The key file. The default is to ask the user.
        file: Option<&'a Path>,
        /// The cost. The default is that of the volume's most expensive passphrase.
        kdf: KdfOptions,
    },
    /// A generated key. It is delivered before the keyslot is written, so that no keyslot exists
    /// whose key the user did not get.
    Recovery(DeliverRecoveryKey<'a>),
    /// An age or SSH public key, or the path of a file with one.
    Recipient(&'a Path),
}

/// The parameters of [`add_keyslot`].
pub struct NewKeyslot<'a> {
    /// The keyslot's name. The default is the kind of key and a number.
    pub label: Option<&'a str>,
    /// The only region that the key opens. The default is an owner's key.
    pub region: Option<&'a str>,
    /// The key.
    pub source: NewKeySource<'a>,
}

/// The result of [`add_keyslot`].
pub struct AddedKeyslot {
    /// The volume's UUID.
    pub uuid: Uuid,
    /// The keyslot's name.
    pub label: String,
    /// The keyslot, unless it has been removed concurrently.
    pub keyslot: Option<KeyslotReport>,
}

/// The result of [`remove_keyslot`].
pub struct RemovedKeyslot {
    /// The keyslot's name.
    pub label: String,
    /// The remaining keyslots that the removed key had added.
    pub dependent_keyslots: Vec<KeyslotReport>,
}

/// Adds `keyslot` to `volume`.
pub fn add_keyslot(
    volume: &Path,
    keyslot: &NewKeyslot,
    options: &OpenOptions,
) -> Result<AddedKeyslot> {
    let (ui, NewKeyslot { label, region, source }) = (options.ui, keyslot);
    // A public key is validated before the owner's key is asked for.
    let public_key = match source {
        NewKeySource::Recipient(path) => recipient::read_recipient(&path.to_string_lossy(), ui)?,
        _ => String::new(),
    };
    let (target, (uuid, label, key_change)) =
        Target::open_with_key_manager(volume, options, |key_manager| {
            let label = label.map_or_else(|| find_unused_label(key_manager, source), str::to_owned);
            key_manager.validate_new_keyslot(&label, *region).map_err(convert_keyslot_error)?;
            let add = |key: NewKey<'_>| {
                key_manager.add(&label, *region, key).map_err(convert_keyslot_error)
            };
            let key_change = match *source {
                NewKeySource::Recipient(_) => add(NewKey::Recipient(&public_key, &AgeWrapper(ui)))?,
                NewKeySource::Recovery(deliver) => {
                    let key = RecoveryKey::random(&*os::detect_platform());
                    let key_change = add(NewKey::Recovery(&key))?;
                    let report = build_recovery_report(key_manager, &label, *region);
                    deliver(key_manager.uuid(), &report, &String::from_utf8_lossy(&key.text()))?;
                    key_change
                }
                NewKeySource::Passphrase { file, kdf } => {
                    let kdf = select_kdf(key_manager, kdf, ui)?;
                    let key = input::read_new_key(file, volume, ui)?;
                    let _spinner = ui.start_spinner("Deriving");
                    add(NewKey::Passphrase(&key, kdf))?
                }
            };
            Ok((key_manager.uuid(), label, key_change))
        })?;
    let keys = target.execute(ChangeKeys { key_change }, "Adding").inspect_err(|_| {
        if matches!(source, NewKeySource::Recovery(_)) {
            ui.show_warning(format_args!(
                "the recovery key is valid only if `sluicebox key list` shows {label}"
            ));
        }
    })?;
    let keyslot = keys.keyslots.into_iter().find(|slot| slot.label == label);
    Ok(AddedKeyslot { uuid, label, keyslot })
}

/// Removes the keyslot `label` from `volume`. The default is the keyslot that the key opens.
pub fn remove_keyslot(
    volume: &Path,
    label: Option<&str>,
    options: &OpenOptions,
) -> Result<RemovedKeyslot> {
    let (target, (label, key_change)) =
        Target::open_with_key_manager(volume, options, |key_manager| {
            let label = label.unwrap_or(key_manager.label());
            let key_change = key_manager.remove(label).map_err(|error| {
                Error::from(error).with_hint(
                    "`sluicebox key list` shows its keys, and `sluicebox erase` destroys them all",
                )
            })?;
            Ok((label.to_owned(), key_change))
        })?;
    let mut dependent_keyslots = target.execute(ChangeKeys { key_change }, "Removing")?.keyslots;
    dependent_keyslots.retain(|slot| {
        slot.added_by
            .as_ref()
            .is_some_and(|added_by| added_by.to_lowercase() == label.to_lowercase())
    });
    Ok(RemovedKeyslot { label, dependent_keyslots })
}

/// Rotates the keys of `volume`. Waits for the re-encryption if `wait` is true or no server can finish it.
pub fn rekey_volume(volume: &Path, wait: bool, options: &OpenOptions) -> Result<RekeyReport> {
    let (target, key_change) = Target::open_with_key_manager(volume, options, |key_manager| {
        Ok(key_manager.rewrap(&AgeWrapper(options.ui))?)
    })?;
    let wait = wait || !target.is_served();
    target.execute(Rekey { key_change, wait }, "Rekeying")
}

fn find_unused_label(key_manager: &KeyManager, source: &NewKeySource) -> String {
    let prefix = match source {
        NewKeySource::Recipient(_) => "recipient",
        NewKeySource::Recovery(_) => "recovery",
        NewKeySource::Passphrase { file: Some(_), .. } => "key-file",
        NewKeySource::Passphrase { file: None, .. } => "passphrase",
    };
    let slots = key_manager.summary().keyslots;
    let is_unused = |label: &String| slots.iter().all(|slot| slot.label.to_lowercase() != *label);
    (1..).map(|number| format!("{prefix}-{number}")).find(is_unused).expect("labels are finite")
}

/// Keyslots with equal parameters share one derivation, so reusing them does not slow unlocking.
fn select_kdf(key_manager: &KeyManager, options: KdfOptions, ui: Ui) -> Result<Kdf> {
    let existing = key_manager.summary().keyslots.into_iter().filter_map(|slot| slot.kind.kdf());
    match (options.memory, options.iterations, existing.max_by_key(|kdf| kdf.work())) {
        (None, None, Some(kdf)) => Ok(kdf),
        _ => options.calibrate(ui),
    }
}

fn build_recovery_report(
    key_manager: &KeyManager,
    label: &str,
    region: Option<&str>,
) -> KeyslotReport {
    // `region` matches in any letter case, and the keyslot stores the region's own name.
    let requested_region = region.map(str::to_lowercase);
    let mut region_names = key_manager.summary().regions.into_iter().map(|region| region.name);
    KeyslotReport {
        label: label.to_owned(),
        kind: KeyslotKind::Recovery,
        region: region_names.find(|name| Some(name.to_lowercase()) == requested_region),
        kdf: None,
        kdf_memory: None,
        kdf_iterations: None,
        recipient: None,
        added_by: Some(key_manager.label().to_owned()),
        added_by_removed_key: false,
    }
}

fn convert_keyslot_error(error: FormatError) -> Error {
    match error {
        FormatError::Exists(_) => {
            Error::from(error).with_hint("`sluicebox key list` shows its keys")
        }
        _ => error.into(),
    }
}
