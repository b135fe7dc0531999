//! Adds and removes keyslots, and wraps new keys for all of them.

use std::collections::{BTreeMap, BTreeSet};
use std::sync::Arc;

use borsh::{BorshDeserialize, BorshSerialize};

use super::kdf::{self, Kdf, KdfParams};
use super::keyslot::{EncryptedSeed, KeyWrapper, Keyslot, KeyslotProtection, KeyslotPublicKey};
use super::recovery_key::RecoveryKey;
use super::region::validate_name;
use super::unlocker::{Credential, KeyslotUnlocker};
use super::{PublicHeader, encode};
use crate::error::{
    InvalidField, check_equal, check_field, check_range, check_sequence, validate_each,
};
use crate::keys::secret::Key;
use crate::{Error, Platform, Result};

const MAX_KEYSLOTS: usize = 64;
/// The maximum encoded size of all keyslots and their metadata. A post-quantum recipient takes 4
/// KB.
const MAX_ENCODED_SIZE: usize = 160 << 10;

/// The credential of a new keyslot.
#[derive(Clone, Copy)]
pub enum NewKey<'a> {
    /// A passphrase or the contents of a key file, and the Argon2id cost.
    Passphrase(&'a [u8], Kdf),
    /// A recovery key.
    Recovery(&'a RecoveryKey),
    /// A recipient's public key, and a wrapper that can encrypt for it.
    Recipient(&'a str, &'a dyn KeyWrapper),
}

/// The keyslot that authorized adding another. Its holder has seen the added passphrase or recovery
/// key.
#[derive(Clone, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct AddedBy {
    /// The label. After a removal, another keyslot may have the same label.
    pub label: String,
    /// Whether that keyslot has been removed.
    pub is_removed: bool,
}

/// The part of a keyslot that only owners can read.
#[derive(Clone, BorshSerialize, BorshDeserialize)]
pub(super) struct KeyslotMetadata {
    pub public_key: KeyslotPublicKey,
    pub added_by: Option<AddedBy>,
}

/// The keyslot data that only owners can read.
#[derive(Clone, BorshSerialize, BorshDeserialize)]
pub(super) struct KeyslotTable {
    /// Increases with each change, which prevents the replay of a key change request.
    pub serial: u64,
    /// Encrypts the owners' secret section.
    pub volume_key: Key,
    /// By region id, the key that encrypts the secret section of that region's tenants.
    pub region_keys: BTreeMap<u64, Key>,
    /// One entry per keyslot, in the order of `PublicHeader::keyslots`.
    pub keyslot_metadata: Vec<KeyslotMetadata>,
}

impl PublicHeader {
    /// Returns the index of the keyslot labelled `label`, case-insensitively.
    pub(super) fn find_keyslot(&self, label: &str) -> Option<usize> {
        let label = label.to_lowercase();
        self.keyslots.iter().position(|slot| slot.label.to_lowercase() == label)
    }

    pub(super) fn validate_keyslots(&self) -> Result<(), InvalidField> {
        check_range("keyslot_count", self.keyslots.len(), 0..=MAX_KEYSLOTS)?;
        let mut labels = BTreeSet::new();
        validate_each("keyslots", &self.keyslots, |slot| {
            validate_name("label", &slot.label)?;
            let is_unique = labels.insert(slot.label.to_lowercase());
            check_field(is_unique, "label", format_args!("{:?}", slot.label), "a unique label")?;
            if let Some(id) = slot.region {
                let exists = self.regions.iter().any(|region| region.id == id);
                check_field(exists, "region", id, "the id of a region")?;
            }
            slot.kdf_params().map_or(Ok(()), |params| params.kdf.validate())
        })?;
        check_range("total_kdf_work", self.compute_kdf_work(), 0..=kdf::MAX_WORK)
    }

    /// Returns the Argon2id work of trying one passphrase on all keyslots.
    fn compute_kdf_work(&self) -> u64 {
        let distinct_params: BTreeSet<_> =
            self.keyslots.iter().filter_map(Keyslot::kdf_params).collect();
        distinct_params.iter().map(|kdf_params| kdf_params.kdf.work()).sum()
    }

    /// Checks that a keyslot with `label` can be added for `region`. Returns the region's id.
    pub(super) fn validate_new_keyslot(
        &self,
        label: &str,
        region: Option<&str>,
    ) -> Result<Option<u64>> {
        validate_name("the label", label).map_err(InvalidField::into_invalid_argument)?;
        if self.find_keyslot(label).is_some() {
            return Err(Error::Exists(format!("there is already a key labelled {label:?}")));
        }
        if self.keyslots.len() >= MAX_KEYSLOTS {
            return Err(Error::Invalid(format!("a volume has at most {MAX_KEYSLOTS} keys")));
        }
        let find_region_id = |name| match self.find_region(name) {
            Some(region) => Ok(region.id),
            None => Err(Error::Invalid(format!("the volume has no region called {name:?}"))),
        };
        region.map(find_region_id).transpose()
    }
}

impl KeyslotTable {
    pub fn empty(platform: &dyn Platform) -> Self {
        let (region_keys, keyslot_metadata) = (BTreeMap::new(), Vec::new());
        Self { serial: 0, volume_key: Key::random(platform), region_keys, keyslot_metadata }
    }

    /// Checks that this table describes the keyslots of `public`, and that both fit in a header.
    pub fn validate(&self, public: &PublicHeader) -> Result<(), InvalidField> {
        check_equal("keyslot_metadata_count", self.keyslot_metadata.len(), public.keyslots.len())?;
        validate_each(
            "keyslots",
            public.keyslots.iter().zip(&self.keyslot_metadata),
            |(slot, metadata)| {
                let is_recipient = matches!(slot.protection, KeyslotProtection::Recipient);
                let has_recipient_key =
                    matches!(metadata.public_key, KeyslotPublicKey::Recipient(_));
                check_equal("has_recipient_key", has_recipient_key, is_recipient)
            },
        )?;
        let region_ids: BTreeSet<_> =
            public.keyslots.iter().filter_map(|slot| slot.region).collect();
        check_equal("region_key_count", self.region_keys.len(), region_ids.len())?;
        for id in self.region_keys.keys() {
            check_field(
                region_ids.contains(id),
                "region_key_id",
                id,
                "a region that has a keyslot",
            )?;
        }
        check_sequence("keyslot_serial", self.serial)?;
        self.validate_encoded_size(public)
    }

    pub fn validate_encoded_size(&self, public: &PublicHeader) -> Result<(), InvalidField> {
        check_range(
            "keyslot_bytes",
            encode(&(&public.keyslots, &self.keyslot_metadata)).len(),
            0..=MAX_ENCODED_SIZE,
        )
    }

    pub fn add(
        &mut self,
        public: &mut PublicHeader,
        (label, region): (&str, Option<&str>),
        key: NewKey<'_>,
        added_by: Option<AddedBy>,
        platform: &Arc<dyn Platform>,
    ) -> Result<()> {
        let region = public.validate_new_keyslot(label, region)?;
        let (protection, public_key, key_wrapper) = match key {
            NewKey::Passphrase(passphrase, kdf) => {
                let (encrypted_seed, seed) =
                    create_encrypted_seed(public, passphrase, kdf, platform)?;
                (
                    KeyslotProtection::Passphrase(encrypted_seed),
                    KeyslotPublicKey::from_seed(&seed),
                    None,
                )
            }
            NewKey::Recovery(key) => {
                (KeyslotProtection::Recovery, KeyslotPublicKey::from_seed(&key.derive_seed()), None)
            }
            NewKey::Recipient(recipient, key_wrapper) => (
                KeyslotProtection::Recipient,
                KeyslotPublicKey::Recipient(recipient.into()),
                Some(key_wrapper),
            ),
        };
        if let Some(position) =
            self.keyslot_metadata.iter().position(|metadata| metadata.public_key == public_key)
        {
            return Err(create_duplicate_key_error(&public.keyslots[position]));
        }
        let key = match region {
            None => &self.volume_key,
            Some(id) => self.region_keys.entry(id).or_insert_with(|| Key::random(&**platform)),
        };
        let wrapped_key = public_key.wrap(key, key_wrapper, &**platform)?;
        public.keyslots.push(Keyslot { label: label.into(), region, protection, wrapped_key });
        self.keyslot_metadata.push(KeyslotMetadata { public_key, added_by });
        self.serial += 1;
        Ok(())
    }

    pub fn remove(&mut self, public: &mut PublicHeader, position: usize) {
        let Keyslot { label, .. } = public.keyslots.remove(position);
        self.keyslot_metadata.remove(position);
        for added_by in
            self.keyslot_metadata.iter_mut().filter_map(|metadata| metadata.added_by.as_mut())
        {
            added_by.is_removed |= added_by.label == label;
        }
        self.region_keys.retain(|&id, _| public.keyslots.iter().any(|it| it.region == Some(id)));
        // Even a tenant's keyslot gave its holder the metadata keys.
        public.rekey_due = true;
        self.serial += 1;
    }

    /// Generates a new volume key and new region keys, and wraps them for every keyslot.
    pub fn rewrap(
        &mut self,
        public: &mut PublicHeader,
        key_wrapper: &dyn KeyWrapper,
        platform: &dyn Platform,
    ) -> Result<()> {
        for key in self.region_keys.values_mut().chain([&mut self.volume_key]) {
            *key = Key::random(platform);
        }
        for (slot, metadata) in public.keyslots.iter_mut().zip(&self.keyslot_metadata) {
            let key = slot.region.map_or(&self.volume_key, |id| &self.region_keys[&id]);
            slot.wrapped_key =
                metadata.public_key.wrap(key, Some(key_wrapper), platform).map_err(|error| {
                    Error::Invalid(format!("cannot give a new key to {:?}: {error}", slot.label))
                })?;
        }
        public.rekey_due = false;
        self.serial += 1;
        Ok(())
    }
}

/// Returns the encrypted seed for a new passphrase keyslot, and the seed. Keyslots with the same
/// cost share a salt, so that one derivation tries them all.
fn create_encrypted_seed(
    public: &PublicHeader,
    passphrase: &[u8],
    kdf: Kdf,
    platform: &Arc<dyn Platform>,
) -> Result<(EncryptedSeed, Key)> {
    let shared = public.keyslots.iter().filter_map(Keyslot::kdf_params).find(|it| it.kdf == kdf);
    if shared.is_none() && public.compute_kdf_work() + kdf.work() > kdf::MAX_WORK {
        return Err(Error::Invalid(format!(
            "the sum of memory times iterations over a volume's distinct Argon2id costs must be at most {} GiB; use the cost of an existing key",
            kdf::MAX_WORK >> 30
        )));
    }
    let mut unlocker = KeyslotUnlocker::new(Credential::Passphrase(passphrase), platform);
    // With two keyslots for one passphrase, removing one would revoke nothing.
    if let Some((slot, _)) = unlocker.find_matching_slot(&public.keyslots) {
        return Err(create_duplicate_key_error(slot));
    }
    let kdf_params = shared.unwrap_or_else(|| KdfParams { kdf, salt: platform.random() });
    Ok(EncryptedSeed::new(kdf_params, unlocker.derive_key(passphrase, kdf_params)?, platform))
}

fn create_duplicate_key_error(slot: &Keyslot) -> Error {
    Error::Exists(format!("the volume has that key already, labelled {:?}", slot.label))
}
