//! Tries one credential on a header's keyslots. Key derivations and identity prompts are cached, so
//! neither repeats for the second header copy.

use std::sync::Arc;

use super::Header;
use super::kdf::KdfParams;
use super::key_manager::create_public_key_mismatch_error;
use super::keyslot::{Keyslot, KeyslotProtection, KeyslotPublicKey};
use super::recovery_key::RecoveryKey;
use super::sealed::{SealedHeader, create_authentication_error};
use crate::keys::secret::Key;
use crate::{Error, Platform, Result};
use sluicebox_cipher::Secret;

/// A recipient's private key, which decrypts the output of a
/// [`KeyWrapper`](super::keyslot::KeyWrapper).
pub trait Identity {
    /// Decrypts `wrapped_key`, or returns `None` if it is for another recipient. `wrapped_key`
    /// comes from an untrusted image.
    fn unwrap(&self, wrapped_key: &[u8]) -> Result<Option<Secret>>;
}

/// A secret that opens a keyslot.
#[derive(Clone, Copy)]
pub enum Credential<'a> {
    /// A passphrase, the contents of a key file, or the text of a recovery key.
    Passphrase(&'a [u8]),
    /// A recipient's private key.
    Identity(&'a dyn Identity),
}

/// Opens headers with one credential.
pub struct KeyslotUnlocker<'a> {
    /// `None` after the identity has failed, because another attempt could exhaust a hardware
    /// token's PIN retries.
    credential: Option<Credential<'a>>,
    platform: &'a Arc<dyn Platform>,
    derived_keys: Vec<(KdfParams, Key)>,
    unwrapped_keys: Vec<(Vec<u8>, Option<Key>)>,
    /// The public key of the seed that opened a keyslot.
    verified_public_key: Option<KeyslotPublicKey>,
    /// The error to report if no header opens.
    pub failure: Error,
}

impl<'a> KeyslotUnlocker<'a> {
    /// Creates an unlocker for `credential`.
    pub fn new(credential: Credential<'a>, platform: &'a Arc<dyn Platform>) -> Self {
        Self {
            credential: Some(credential),
            platform,
            derived_keys: Vec::new(),
            unwrapped_keys: Vec::new(),
            verified_public_key: None,
            failure: Error::WrongKey,
        }
    }

    /// Verifies and decrypts `sealed`. Returns `None` on failure, and leaves the reason in
    /// `failure`.
    pub fn open(&mut self, sealed: &SealedHeader) -> Option<Header> {
        if !sealed.verify_signature() {
            self.failure = Error::Damaged("the header does not match its signature".into());
            return None;
        }
        let (slot, key) = self.find_matching_slot(&sealed.public.keyslots)?;
        let opened = key
            .ok_or_else(create_authentication_error)
            .and_then(|key| sealed.open(slot, &key, self.platform));
        let mut header = opened.map_err(|error| self.failure = error).ok()?;
        let position = header.public.find_keyslot(&slot.label);
        let stored = header
            .keyslot_table()
            .ok()
            .zip(position)
            .map(|(it, index)| &it.keyslot_metadata[index].public_key);
        header.has_public_key_mismatch =
            stored.zip(self.verified_public_key.as_ref()).is_some_and(|(a, b)| a != b);
        if header.has_public_key_mismatch {
            tracing::warn!("{}", create_public_key_mismatch_error(&slot.label));
        }
        Some(header)
    }

    /// Returns the keyslot that matches the credential, with its key, or with `None` if its wrapped
    /// key is damaged.
    pub(super) fn find_matching_slot<'s>(
        &mut self,
        slots: &'s [Keyslot],
    ) -> Option<(&'s Keyslot, Option<Key>)> {
        let mut slots = Vec::from_iter(slots);
        // Try keyslots without a KDF first, and owners' keyslots before tenants'.
        slots.sort_by_key(|slot| (slot.kdf_params().is_some(), slot.region.is_some()));
        slots.into_iter().find_map(|slot| {
            let key = self.try_slot(slot).unwrap_or_else(|error| {
                self.failure = error;
                None
            });
            Some((slot, key?))
        })
    }

    fn try_slot(&mut self, slot: &Keyslot) -> Result<Option<Option<Key>>> {
        Ok(match (&slot.protection, self.credential) {
            (
                KeyslotProtection::Passphrase(encrypted_seed),
                Some(Credential::Passphrase(passphrase)),
            ) => {
                let derived_key = self.derive_key(passphrase, encrypted_seed.kdf_params)?;
                encrypted_seed
                    .open(derived_key, self.platform)
                    .map(|seed| self.unwrap_with_seed(slot, &seed))
            }
            (KeyslotProtection::Recovery, Some(Credential::Passphrase(text))) => {
                RecoveryKey::parse(text)
                    .and_then(|key| self.unwrap_with_seed(slot, &key.derive_seed()))
                    .map(Some)
            }
            (KeyslotProtection::Recipient, Some(Credential::Identity(identity))) => {
                self.unwrap_with_identity(identity, &slot.wrapped_key)?.map(Some)
            }
            _ => None,
        })
    }

    fn unwrap_with_seed(&mut self, slot: &Keyslot, seed: &Key) -> Option<Key> {
        slot.unwrap_key(seed)
            .inspect(|_| self.verified_public_key = Some(KeyslotPublicKey::from_seed(seed)))
    }

    /// Derives a key, or returns the cached one. `passphrase` must be the credential's passphrase.
    pub(super) fn derive_key(&mut self, passphrase: &[u8], kdf_params: KdfParams) -> Result<Key> {
        if let Some((_, key)) = self.derived_keys.iter().find(|(input, _)| *input == kdf_params) {
            return Ok(key.clone());
        }
        let key = kdf_params.derive_key(passphrase, self.platform.memory())?;
        self.derived_keys.push((kdf_params, key.clone()));
        Ok(key)
    }

    fn unwrap_with_identity(
        &mut self,
        identity: &dyn Identity,
        wrapped_key: &[u8],
    ) -> Result<Option<Key>> {
        if let Some((_, key)) = self.unwrapped_keys.iter().find(|(input, _)| input == wrapped_key) {
            return Ok(key.clone());
        }
        let bytes = identity.unwrap(wrapped_key).inspect_err(|_| self.credential = None)?;
        let key: Option<Key> = bytes.and_then(|bytes| borsh::from_slice(&bytes).ok());
        self.unwrapped_keys.push((wrapped_key.to_vec(), key.clone()));
        Ok(key)
    }
}
