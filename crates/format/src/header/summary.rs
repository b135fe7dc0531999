//! Read-only views of a header, for reports.

use sluicebox_cipher::CipherId;
use uuid::Uuid;

use super::kdf::Kdf;
use super::keyslot::{Keyslot, KeyslotProtection, KeyslotPublicKey};
use super::keyslot_table::AddedBy;
use super::region::{ConversionMode, RegionSpec};
use super::{Header, PublicHeader, VERSION};
use crate::backup_version::BackupVersion;
use crate::geometry::Geometry;

/// The header fields that are readable without a key.
#[derive(Clone, Debug)]
pub struct Summary {
    /// The format version.
    pub version: u32,
    /// The volume's UUID.
    pub uuid: Uuid,
    /// The size of the first region in bytes.
    pub size: u64,
    /// The cipher of new writes to the first region.
    pub cipher: CipherId,
    /// The Unix time in seconds at which the volume was formatted.
    pub created: u64,
    /// Whether the image keeps all of its host space allocated.
    pub preallocated: bool,
    /// Whether the volume opens only with a counter that a TPM pins.
    pub tpm: bool,
    /// The backup's version, if the image is a backup that has not been adopted.
    pub backup: Option<BackupVersion>,
    /// The length of the image in bytes.
    pub image_length: u64,
    /// The image's dimensions.
    pub geometry: Geometry,
    /// The regions, oldest first.
    pub regions: Vec<RegionSummary>,
    /// The keys that open the volume.
    pub keyslots: Vec<KeyslotSummary>,
    /// Whether a keyslot has been removed since the keys were last replaced.
    pub rekey_due: bool,
    /// Whether a rekey has begun and not finished.
    pub is_rekeying: bool,
}

impl Summary {
    /// Summarizes a validated `header`.
    pub fn from_header(header: &PublicHeader) -> Self {
        Self {
            version: VERSION,
            uuid: Uuid::from_bytes(header.uuid),
            size: header.regions[0].size,
            cipher: header.regions[0].main.cipher(),
            created: header.created,
            preallocated: header.preallocated,
            tpm: header.tpm,
            backup: header.backup,
            image_length: header.geometry.image_length(),
            geometry: header.geometry,
            regions: header.regions.iter().map(RegionSummary::from_spec).collect(),
            keyslots: header
                .keyslots
                .iter()
                .map(|slot| KeyslotSummary::from_keyslot(slot, header))
                .collect(),
            rekey_due: header.rekey_due,
            is_rekeying: header.rekey.is_some(),
        }
    }
}

/// The public fields of one region.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct RegionSummary {
    /// The region's name.
    pub name: String,
    /// The size in bytes.
    pub size: u64,
    /// The cipher of new writes to the main replica.
    pub cipher: CipherId,
    /// When flakes under other ciphers are re-encrypted. [`ConversionMode::All`] changes to
    /// [`ConversionMode::None`] on completion.
    pub convert: ConversionMode,
    /// The mirror's cipher, and whether the mirror is built.
    pub mirror: Option<(CipherId, bool)>,
    /// Whether a conversion or a mirror build is unfinished.
    pub has_background_task: bool,
}

impl RegionSummary {
    /// Summarizes `region`.
    pub fn from_spec(region: &RegionSpec) -> Self {
        Self {
            name: region.name.clone(),
            size: region.size,
            cipher: region.main.cipher(),
            convert: region.convert,
            mirror: region.mirror.as_ref().map(|mirror| (mirror.replica.cipher(), mirror.is_built)),
            has_background_task: region.needs_background_task(),
        }
    }
}

/// The description of one keyslot.
#[derive(Clone, Debug)]
pub struct KeyslotSummary {
    /// The keyslot's label.
    pub label: String,
    /// The type of its credential.
    pub kind: KeyKind,
    /// For a tenant's keyslot, the name of the region that it opens.
    pub region: Option<String>,
    /// The recipient's public key. Set only if an owner opened the header.
    pub recipient: Option<String>,
    /// The keyslot that added this one. Set only if an owner opened the header.
    pub added_by: Option<AddedBy>,
}

/// The type of a keyslot's credential.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum KeyKind {
    /// A passphrase or key file, with its Argon2id cost.
    Passphrase(Kdf),
    /// A recovery key.
    Recovery,
    /// A recipient's private key.
    Recipient,
}

impl KeyKind {
    /// The Argon2id cost, for a passphrase.
    pub fn kdf(self) -> Option<Kdf> {
        if let Self::Passphrase(kdf) = self { Some(kdf) } else { None }
    }
}

impl KeyslotSummary {
    fn from_keyslot(slot: &Keyslot, header: &PublicHeader) -> Self {
        let kind = match &slot.protection {
            KeyslotProtection::Passphrase(encrypted_seed) => {
                KeyKind::Passphrase(encrypted_seed.kdf_params.kdf)
            }
            KeyslotProtection::Recovery => KeyKind::Recovery,
            KeyslotProtection::Recipient => KeyKind::Recipient,
        };
        let region = header.regions.iter().find(|region| Some(region.id) == slot.region);
        let region = region.map(|region| region.name.clone());
        Self { label: slot.label.clone(), kind, region, recipient: None, added_by: None }
    }
}

/// The keyslots of an unlocked volume.
#[derive(Clone, Debug)]
pub struct KeyList {
    /// The keyslots, oldest first.
    pub keyslots: Vec<KeyslotSummary>,
    /// Whether a keyslot has been removed since the keys were last replaced.
    pub rekey_due: bool,
    /// Whether a rekey has begun and not finished.
    pub is_rekeying: bool,
}

impl KeyList {
    /// Lists the keyslots of `header`, with the owner-only fields if an owner opened it.
    pub fn from_header(header: &Header) -> Self {
        let Summary { mut keyslots, rekey_due, is_rekeying, .. } =
            Summary::from_header(&header.public);
        let keyslot_metadata = header
            .keyslot_table()
            .into_iter()
            .flat_map(|keyslot_table| &keyslot_table.keyslot_metadata);
        for (slot, metadata) in keyslots.iter_mut().zip(keyslot_metadata) {
            slot.added_by = metadata.added_by.clone();
            if let KeyslotPublicKey::Recipient(recipient) = &metadata.public_key {
                slot.recipient = Some(recipient.clone());
            }
        }
        Self { keyslots, rekey_due, is_rekeying }
    }
}
