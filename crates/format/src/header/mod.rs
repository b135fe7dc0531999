//! The header: a volume's description and its keys.
//!
//! The public part needs no key. An *owner's* keyslot opens all secrets, and a *tenant's* keyslot
//! only the keys that one region needs.

pub mod copies;
mod counter_history;
pub mod creation;
pub mod kdf;
pub mod key_manager;
pub mod keyslot;
pub mod keyslot_table;
pub mod layout;
pub mod recovery_key;
pub mod region;
mod rekey;
mod sealed;
pub mod signing_key;
pub mod summary;
pub mod unlocker;

use std::collections::BTreeMap;
use std::sync::Arc;

use borsh::{BorshDeserialize, BorshSerialize};

use crate::backup_version::BackupVersion;
use crate::error::{InvalidField, check_range, check_sequence, validate_each};
use crate::geometry::Geometry;
use crate::keys::keyring::Generation;
use crate::keys::secret::Key;
use crate::{Error, Platform, Result};
use counter_history::CounterHistory;
use keyslot::Keyslot;
use keyslot_table::{KeyslotTable, NewKey};
use region::{MAX_REGIONS, NuggetRange, RegionSpec, Replica};
pub use sealed::SealedHeader;
use signing_key::HeaderSigningKey;

/// The number of mirror key shares that fit in the counter's payload with the last commit.
pub const MAX_SHARES: usize = 12;
/// The length of the counter key's prefix that identifies the volume. A rekey preserves it.
pub const COUNTER_KEY_PREFIX_SIZE: usize = 8;
pub use counter_history::{
    MAX_PREVIOUS_COUNTER_DIGESTS, MAX_PREVIOUS_COUNTER_KEYS, PreviousCounter,
};

/// The format version that this library reads and writes.
pub const VERSION: u32 = 1;

/// The label of a new volume's keyslot.
const FIRST_KEYSLOT: &str = "first";

/// A BLAKE3 hash.
pub type Digest = [u8; 32];

/// Distinguishes the counters of one volume. It is generated randomly when a counter adopts the
/// volume.
pub type CounterId = [u8; 16];

/// Returns the BLAKE3 hash of `bytes`.
pub fn digest(bytes: &[u8]) -> Digest {
    blake3::hash(bytes).into()
}

/// Returns the Borsh encoding of `value`.
pub fn encode(value: &impl BorshSerialize) -> Vec<u8> {
    borsh::to_vec(value).expect("writing to a vector does not fail")
}

/// The unencrypted part of the header. Owners sign it.
#[derive(Clone, BorshSerialize, BorshDeserialize)]
pub struct PublicHeader {
    /// The volume's UUID, a hash of the public signing key.
    pub uuid: [u8; 16],
    /// The Unix time in seconds at which the volume was formatted.
    pub created: u64,
    /// The image's dimensions.
    pub geometry: Geometry,
    /// Whether the image keeps all of its host space allocated.
    pub preallocated: bool,
    /// Whether the volume opens only with a counter that is pinned in a TPM.
    pub tpm: bool,
    /// The backup's version, if this image is a backup that has not been adopted.
    pub backup: Option<BackupVersion>,
    /// The regions, oldest first. Never empty.
    pub regions: Vec<RegionSpec>,
    /// The nugget ranges that no longer belong to a region, and have not been trimmed yet.
    pub pending_free_ranges: Vec<NuggetRange>,
    /// The last value that [`next_revision`](Self::next_revision) returned.
    pub revision: u64,
    /// Whether a keyslot has been removed since the keys were last replaced.
    pub rekey_due: bool,
    /// The revision of the rekey in progress.
    pub rekey: Option<u64>,
    /// The keyslots, oldest first.
    keyslots: Vec<Keyslot>,
}

impl PublicHeader {
    /// Checks each field against its limits. Call it before sizing or computing anything from a
    /// decoded header. Each step relies on the steps before it.
    pub fn validate(&self) -> Result<(), InvalidField> {
        self.geometry.validate().map_err(|error| error.within("geometry"))?;
        check_range("region_count", self.regions.len(), 1..=MAX_REGIONS)?;
        self.validate_nugget_ranges()?;
        validate_each("regions", &self.regions, RegionSpec::validate)?;
        check_sequence("revision", self.revision)?;
        self.validate_keyslots()?;
        self.validate_generations()
    }

    /// Finds the region named `name`, case-insensitively.
    pub fn find_region(&self, name: &str) -> Option<&RegionSpec> {
        self.regions.iter().find(|region| region.name.to_lowercase() == name.to_lowercase())
    }

    /// Returns a new number, for use as a region id, a region revision or a rekey revision.
    pub fn next_revision(&mut self) -> u64 {
        self.revision += 1;
        self.revision
    }
}

/// The keys that both owners and tenants need.
#[derive(Clone, BorshSerialize, BorshDeserialize)]
pub struct Secrets {
    /// The key of each generation. A tenant has only its region's and the metadata's.
    pub keys: BTreeMap<Generation, Key>,
    /// The generation that encrypts new nodes and records.
    pub metadata_generation: Generation,
    /// Authenticates the frames exchanged with the counter.
    pub counter_key: Key,
    /// The counter key from before each unfinished rekey, newest first.
    pub previous_counter_keys: Vec<Key>,
}

/// The rights of the keyslot that opened the header.
#[derive(Clone)]
enum Role {
    Owner {
        signing_key: HeaderSigningKey,
        keyslot_table: KeyslotTable,
    },
    /// May read and write the region with id `region`. A tenant cannot sign, so it rewrites the
    /// signed payload of `sealed` unchanged.
    Tenant {
        region: u64,
        sealed: Arc<SealedHeader>,
    },
}

const NOT_AN_OWNER: Error = Error::NeedsOwner("cannot administer it");

/// An authenticated and decrypted header.
#[derive(Clone)]
pub struct Header {
    /// The unencrypted fields.
    pub public: PublicHeader,
    /// The decrypted keys.
    pub secrets: Secrets,
    /// The mirrors' key shares. They are stored in the counter, never in the image.
    pub shares: Vec<Key>,
    role: Role,
    counter_history: CounterHistory,
    /// The label of the keyslot that opened the header.
    opened_by: String,
    /// Whether the keyslot table's public key for that keyslot differs from the key pair that
    /// opened it.
    has_public_key_mismatch: bool,
}

impl Header {
    /// Creates a header with one keyslot, which `key` opens. `public` must have no keyslots.
    fn new(
        mut public: PublicHeader,
        secrets: Secrets,
        signing_key: HeaderSigningKey,
        key: NewKey<'_>,
        platform: &Arc<dyn Platform>,
    ) -> Result<Self> {
        let mut keyslot_table = KeyslotTable::empty(&**platform);
        keyslot_table.add(&mut public, (FIRST_KEYSLOT, None), key, None, platform)?;
        let (role, counter_history) =
            (Role::Owner { signing_key, keyslot_table }, CounterHistory::default());
        Ok(Self {
            public,
            secrets,
            shares: Vec::new(),
            role,
            counter_history,
            opened_by: FIRST_KEYSLOT.into(),
            has_public_key_mismatch: false,
        })
    }

    /// Returns the generations needed to use `region`. Its tenants receive exactly these keys.
    fn list_required_generations(&self, region: &RegionSpec) -> Vec<Generation> {
        let replicas = region.replicas().flat_map(Replica::generations);
        replicas.chain(self.metadata_generations()).collect()
    }

    /// Returns the effective key of each generation. A mirror's key is omitted if its share is
    /// missing.
    pub fn keys(&self) -> BTreeMap<Generation, Key> {
        let mut keys = self.secrets.keys.clone();
        for mirror in self.public.regions.iter().filter_map(|region| region.mirror.as_ref()) {
            let share = self.shares.iter().find(|share| share.digest() == mirror.share_digest);
            for generation in mirror.replica.generations() {
                let key_and_share = keys.remove(&generation).zip(share);
                keys.extend(
                    key_and_share.map(|(key, share)| (generation, key.combine_with_share(share))),
                );
            }
        }
        keys
    }

    /// Whether an owner's keyslot opened the header.
    pub fn is_owner(&self) -> bool {
        matches!(self.role, Role::Owner { .. })
    }

    /// Fails with [`Error::NeedsOwner`] unless an owner's keyslot opened the header.
    pub fn require_owner(&self) -> Result<()> {
        self.keyslot_table().map(drop)
    }

    /// Whether the header holds the keys of the region `id`.
    pub fn has_region_keys(&self, id: u64) -> bool {
        !matches!(self.role, Role::Tenant { region, .. } if region != id)
    }

    /// The regions whose keys the header holds. There is at least one.
    pub fn accessible_regions(&self) -> impl Iterator<Item = &RegionSpec> {
        self.public.regions.iter().filter(|region| self.has_region_keys(region.id))
    }

    /// Turns this into the header of a new volume, with the UUID of `new_signing_key`, a new
    /// counter key and no counter history.
    pub fn change_identity(
        &mut self,
        new_signing_key: HeaderSigningKey,
        platform: &dyn Platform,
    ) -> Result<()> {
        let Role::Owner { signing_key, .. } = &mut self.role else { return Err(NOT_AN_OWNER) };
        (self.public.uuid, *signing_key) = (new_signing_key.uuid().into_bytes(), new_signing_key);
        self.secrets.counter_key = Key::random(platform);
        self.secrets.previous_counter_keys.clear();
        self.counter_history = CounterHistory::default();
        Ok(())
    }

    /// Removes the tenant keyslots of the region `id`.
    pub fn remove_tenant_keyslots(&mut self, id: u64) -> Result<()> {
        let (keyslot_table, public) = self.get_keyslots_mut()?;
        while let Some(position) = public.keyslots.iter().position(|it| it.region == Some(id)) {
            keyslot_table.remove(public, position);
        }
        Ok(())
    }

    fn keyslot_table(&self) -> Result<&KeyslotTable> {
        match &self.role {
            Role::Owner { keyslot_table, .. } => Ok(keyslot_table),
            Role::Tenant { .. } => Err(NOT_AN_OWNER),
        }
    }

    fn get_keyslots_mut(&mut self) -> Result<(&mut KeyslotTable, &mut PublicHeader)> {
        match &mut self.role {
            Role::Owner { keyslot_table, .. } => Ok((keyslot_table, &mut self.public)),
            Role::Tenant { .. } => Err(NOT_AN_OWNER),
        }
    }
}
