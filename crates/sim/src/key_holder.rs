//! Additional keyslots of a simulated volume, and a mock of public-key encryption for them.

use std::ops::ControlFlow;
use std::sync::Arc;

use sluicebox_cipher::Secret;
use sluicebox_volume::{
    Credential, Error, FormatResult, Identity, Image, KeyWrapper, NewKey, Result, UnlockedImage,
    Volume,
};

use crate::machine::Machine;

/// A mock of public-key encryption. A wrapped key is the recipient's name, a colon and the key.
pub struct MockKeyWrapper;

impl KeyWrapper for MockKeyWrapper {
    fn wrap(&self, recipient: &str, key: &[u8]) -> FormatResult<Vec<u8>> {
        Ok([recipient.as_bytes(), b":", key].concat())
    }
}

/// Starts a rekey of `volume`, and wraps the new keys with [`MockKeyWrapper`].
pub fn start_rekey(volume: &Volume) -> Result<()> {
    let request = volume.key_manager()?.rewrap(&MockKeyWrapper)?;
    volume.rekey(&request, &mut |_, _| ControlFlow::Continue(()))
}

/// The user of one keyslot.
#[derive(Clone, Copy)]
pub struct KeyHolder {
    /// The keyslot's label, and also its passphrase or recipient.
    pub name: &'static str,
    /// The only region that the key opens, or `None` for an owner key.
    pub region: Option<&'static str>,
    /// Whether the key is a private key instead of a passphrase.
    pub is_recipient: bool,
}

impl Identity for KeyHolder {
    fn unwrap(&self, wrapped_key: &[u8]) -> FormatResult<Option<Secret>> {
        let prefix = MockKeyWrapper.wrap(self.name, &[])?;
        Ok(wrapped_key.strip_prefix(&prefix[..]).map(Secret::copy_of))
    }
}

impl KeyHolder {
    /// Whether `volume` lists this holder's keyslot.
    pub fn is_listed(&self, volume: &Volume) -> bool {
        volume.keys().keyslots.iter().any(|slot| slot.label == self.name)
    }

    /// Removes this holder's keyslot if `volume` has it. Otherwise adds it, if its region exists.
    pub fn toggle_keyslot(&self, volume: &Volume) -> Result<()> {
        let key_manager = volume.key_manager()?;
        let key = match self.is_recipient {
            true => NewKey::Recipient(self.name, &MockKeyWrapper),
            false => NewKey::Passphrase(self.name.as_bytes(), Machine::format_options(0).kdf),
        };
        if self.is_listed(volume) {
            volume.change_keys(&key_manager.remove(self.name)?)
        } else if self.region.is_none_or(|name| volume.region(name).is_some()) {
            volume.change_keys(&key_manager.add(self.name, self.region, key)?)
        } else {
            Ok(())
        }
    }

    /// Reads the header of `machine`'s image, and unlocks it with this holder's key.
    pub fn unlock(&self, machine: &Machine) -> Result<UnlockedImage> {
        let credential = match self.is_recipient {
            true => Credential::Identity(self),
            false => Credential::Passphrase(self.name.as_bytes()),
        };
        Image::read(Arc::new(machine.image.clone()))?
            .unlock_with(credential, machine.platform.clone())
    }

    /// Checks that the key unlocks the header if and only if the recovered `volume` lists it.
    pub(crate) fn check_keyslot(&self, machine: &Machine, volume: &Volume) {
        let name = self.name;
        match self.unlock(machine) {
            Ok(_) => assert!(self.is_listed(volume), "unlisted key {name:?} unlocks the header"),
            Err(Error::WrongKey) => {
                assert!(!self.is_listed(volume), "listed key {name:?} does not unlock the header");
            }
            Err(error) => panic!("unexpected error while unlocking with key {name:?}: {error}"),
        }
    }
}
