//! Key changes. The process that has an owner's credential creates a *request*, and the process
//! that has the volume open applies it.
//!
//! So a server never receives a passphrase, and runs neither Argon2id nor a plugin. A request is
//! encrypted under the volume key, which authorizes it. It names the serial of the keyslot table
//! that it replaces, so it cannot be replayed.

use std::sync::Arc;

use borsh::{BorshDeserialize, BorshSerialize};
use uuid::Uuid;

use super::keyslot::{KeyWrapper, Keyslot, KeyslotProtection};
use super::keyslot_table::{AddedBy, KeyslotTable, NewKey};
use super::sealed::{BlobKind, EncryptedBlob, SealedHeader};
use super::summary::Summary;
use super::unlocker::{Credential, Identity, KeyslotUnlocker};
use super::{Header, PublicHeader, encode};
use crate::{Error, Platform, Result};

/// The operation that a key change request authorizes.
#[derive(Clone, Copy, PartialEq, BorshSerialize, BorshDeserialize)]
pub enum KeyOperation {
    /// Add or remove a keyslot.
    UpdateKeyslots,
    /// Replace the volume key and the region keys, which starts a rekey.
    Rewrap,
    /// Destroy all keys.
    Erase,
}

#[derive(BorshSerialize, BorshDeserialize)]
struct KeyChangeRequest {
    operation: KeyOperation,
    uuid: [u8; 16],
    replaced_serial: u64,
    keyslot_table: KeyslotTable,
    keyslots: Vec<Keyslot>,
    rekey_due: bool,
}

/// Creates key change requests for one state of a volume's keyslots. Its methods do not change the
/// volume.
pub struct KeyManager {
    public: PublicHeader,
    keyslot_table: KeyslotTable,
    label: String,
    has_public_key_mismatch: bool,
    identity: Option<Box<dyn Identity>>,
    platform: Arc<dyn Platform>,
}

impl KeyManager {
    /// Fails with [`Error::NeedsOwner`] unless an owner's keyslot opened `header`.
    pub fn from_header(header: &Header, platform: Arc<dyn Platform>) -> Result<Self> {
        let (public, label) = (header.public.clone(), header.opened_by.clone());
        let (keyslot_table, has_public_key_mismatch) =
            (header.keyslot_table()?.clone(), header.has_public_key_mismatch);
        Ok(Self { public, keyslot_table, label, has_public_key_mismatch, identity: None, platform })
    }

    /// Stores the `identity` that unlocked the header, so that [`rewrap`](Self::rewrap) can test it
    /// on the new wrapped key.
    #[must_use]
    pub fn with_identity(self, identity: impl Identity + 'static) -> Self {
        Self { identity: Some(Box::new(identity)), ..self }
    }

    /// Opens `sealed_header`, the Borsh encoding of a sealed header, with `credential`.
    pub fn unlock(
        sealed_header: &[u8],
        credential: Credential<'_>,
        platform: Arc<dyn Platform>,
    ) -> Result<Self> {
        let sealed = SealedHeader::try_from_slice(sealed_header).ok();
        let sealed = sealed.filter(|it| it.public.validate().is_ok()).ok_or(Error::NotAVolume)?;
        let mut unlocker = KeyslotUnlocker::new(credential, &platform);
        let header = unlocker.open(&sealed).ok_or(unlocker.failure)?;
        Self::from_header(&header, platform)
    }

    /// The volume's UUID.
    pub fn uuid(&self) -> Uuid {
        Uuid::from_bytes(self.public.uuid)
    }

    /// The header's public fields.
    pub fn summary(&self) -> Summary {
        Summary::from_header(&self.public)
    }

    /// The label of the keyslot that unlocked the header.
    pub fn label(&self) -> &str {
        &self.label
    }

    /// Fails if [`add`](Self::add) would reject `label` or `region`, whatever the key.
    pub fn validate_new_keyslot(&self, label: &str, region: Option<&str>) -> Result<()> {
        self.public.validate_new_keyslot(label, region).map(drop)
    }

    /// Returns a request to add a keyslot. With a `region`, the keyslot opens only that region.
    pub fn add(&self, label: &str, region: Option<&str>, key: NewKey<'_>) -> Result<Vec<u8>> {
        let is_removed = self.public.find_keyslot(&self.label).is_none();
        let added_by = AddedBy { label: self.label.clone(), is_removed };
        self.create_request(KeyOperation::UpdateKeyslots, |keyslot_table, public| {
            keyslot_table.add(public, (label, region), key, Some(added_by), &self.platform)
        })
    }

    /// Returns a request to remove the keyslot `label`, matched case-insensitively. The last owner
    /// keyslot cannot be removed.
    pub fn remove(&self, label: &str) -> Result<Vec<u8>> {
        let position = (self.public.find_keyslot(label))
            .ok_or_else(|| Error::Invalid(format!("the volume has no key labelled {label:?}")))?;
        self.create_request(KeyOperation::UpdateKeyslots, |keyslot_table, public| {
            keyslot_table.remove(public, position);
            if public.keyslots.iter().all(|slot| slot.region.is_some()) {
                return Err(Error::Invalid(format!(
                    "{label:?} is the last key that opens the whole volume; add another first"
                )));
            }
            Ok(())
        })
    }

    /// Returns the request that starts a rekey: a new volume key and new region keys, wrapped for
    /// every keyslot. Fails if the caller's own keyslot has been given another public key.
    pub fn rewrap(&self, key_wrapper: &dyn KeyWrapper) -> Result<Vec<u8>> {
        self.create_request(KeyOperation::Rewrap, |keyslot_table, public| {
            keyslot_table.rewrap(public, key_wrapper, &*self.platform)?;
            self.keeps_access(keyslot_table, public)?
                .then_some(())
                .ok_or(create_public_key_mismatch_error(&self.label))
        })
    }

    /// Whether the caller can still open its own keyslot. Any owner can replace a public key in the
    /// table, and only the keyslot's holder can detect that.
    fn keeps_access(&self, keyslot_table: &KeyslotTable, public: &PublicHeader) -> Result<bool> {
        let own_keyslot = public.find_keyslot(&self.label).map(|index| &public.keyslots[index]);
        Ok(match own_keyslot.zip(self.identity.as_ref()) {
            Some((
                Keyslot { protection: KeyslotProtection::Recipient, wrapped_key, .. },
                identity,
            )) => identity
                .unwrap(wrapped_key)?
                .is_some_and(|key| key[..] == keyslot_table.volume_key.bytes()[..]),
            _ => !self.has_public_key_mismatch,
        })
    }

    /// Returns a request to destroy all keys.
    pub fn erase(&self) -> Result<Vec<u8>> {
        self.create_request(KeyOperation::Erase, |_, _| Ok(()))
    }

    fn create_request(
        &self,
        operation: KeyOperation,
        edit: impl FnOnce(&mut KeyslotTable, &mut PublicHeader) -> Result<()>,
    ) -> Result<Vec<u8>> {
        let (mut keyslot_table, mut public) = (self.keyslot_table.clone(), self.public.clone());
        edit(&mut keyslot_table, &mut public)?;
        keyslot_table.validate_encoded_size(&public).map_err(|error| {
            Error::Invalid(format!("the header has no room for this key: {error}"))
        })?;
        let PublicHeader { uuid, keyslots, rekey_due, .. } = public;
        let request = KeyChangeRequest {
            operation,
            uuid,
            replaced_serial: self.keyslot_table.serial,
            keyslot_table,
            keyslots,
            rekey_due,
        };
        Ok(encode(&EncryptedBlob::seal(
            BlobKind::KeyChangeRequest,
            &request,
            &self.keyslot_table.volume_key,
            &self.platform,
        )))
    }
}

pub(super) fn create_public_key_mismatch_error(label: &str) -> Error {
    Error::Invalid(format!(
        "a rekey would give the keyslot {label:?} to someone else, as an owner has replaced its public key; \
         add a new key, then remove this one and every other that you cannot try, and rekey"
    ))
}

impl Header {
    /// Authenticates `request` for `operation`, and installs its keyslots. After an error, `self`
    /// must be discarded.
    pub fn apply_key_change(
        &mut self,
        operation: KeyOperation,
        request: &[u8],
        platform: &Arc<dyn Platform>,
    ) -> Result<()> {
        let stale_request = || {
            Error::Invalid(
                "the request is not for the keys that the volume has now; if they were just changed, try again"
                    .into(),
            )
        };
        let current = self.keyslot_table()?;
        let request = (EncryptedBlob::try_from_slice(request).ok())
            .and_then(|blob| {
                blob.open::<KeyChangeRequest>(
                    BlobKind::KeyChangeRequest,
                    &current.volume_key,
                    platform,
                )
            })
            .filter(|it| {
                it.operation == operation
                    && (it.uuid, it.replaced_serial) == (self.public.uuid, current.serial)
            })
            .ok_or_else(stale_request)?;
        (self.public.keyslots, self.public.rekey_due) = (request.keyslots, request.rekey_due);
        (self.public.validate())
            .and_then(|()| request.keyslot_table.validate(&self.public))
            .map_err(|error| Error::Invalid(format!("invalid key change request: {error}")))?;
        *self.get_keyslots_mut()?.0 = request.keyslot_table;
        Ok(())
    }
}
