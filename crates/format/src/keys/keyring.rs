//! Authenticated encryption. Every ciphertext of a volume, data or metadata, is sealed and opened
//! here.
//!
//! Each message's key is derived from its generation's key, purpose, cipher and epoch. Its nonce is
//! the count within the epoch.

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU8, Ordering::SeqCst};

use arc_swap::ArcSwap;
use arrayvec::ArrayVec;
use borsh::{BorshDeserialize, BorshSerialize};
use sluicebox_cipher::{CipherId, Keystreams, MAX_EXPANSION, Message, Tag};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned};
use zeroize::Zeroizing;

use super::keycount::{Epoch, KeycountStore, Keycounts};
use super::keystream_cache::{KeystreamCache, MAX_PRECOMPUTED_FLAKES};
use super::secret::Key;
use crate::Platform;
use crate::units::{FLAKE_SIZE, FlakeIndex, FlakeSet, NUGGET_FLAKES, split_into_runs};
use sluicebox_cipher::run_on_locked_stack;

/// The index of a key in the header's key table. The keys are independent of each other.
pub type Generation = u8;

/// The type of a ciphertext. Each purpose has its own derived keys.
#[derive(Clone, Copy)]
pub enum Purpose {
    /// User data, or its expansions.
    Flake = 1,
    /// A node of either tree.
    Node = 2,
    /// A commit record.
    Record = 3,
    /// A secret section of the header, or a key change request.
    Header = 4,
    /// The seed of a passphrase keyslot.
    Keyslot = 5,
}

/// The cipher and key for new ciphertext.
#[derive(Clone, Copy, PartialEq)]
pub struct EncryptionParams {
    /// The cipher.
    pub cipher: CipherId,
    /// The key generation.
    pub generation: Generation,
    /// Whether the flakes belong to an expansion area.
    pub is_expansion_area: bool,
}

/// Set in the cipher number of an expansion area's flakes, which excludes them from the cipher
/// usage.
const EXPANSION_AREA_BIT: u8 = 0x80;

impl EncryptionParams {
    /// Returns the value of [`CipherMetadata::cipher`].
    pub fn encode_cipher(self) -> u8 {
        self.cipher.number() | if self.is_expansion_area { EXPANSION_AREA_BIT } else { 0 }
    }

    /// Returns metadata that identifies the derived key for `epoch`, with a zero tag and count.
    fn create_metadata_template(self, epoch: Epoch) -> CipherMetadata {
        CipherMetadata {
            epoch,
            generation: self.generation,
            ..CipherMetadata::lost(self.encode_cipher())
        }
    }
}

/// A buffer for the largest expansion of a flake. Each cipher uses a prefix of it.
pub type Expansion = [u8; MAX_EXPANSION];

/// The tag, keycount, cipher and generation of one ciphertext. With the key, they decrypt it.
#[derive(
    Clone,
    Copy,
    Debug,
    PartialEq,
    Eq,
    Hash,
    BorshSerialize,
    BorshDeserialize,
    FromBytes,
    IntoBytes,
    Immutable,
    KnownLayout,
    Unaligned,
)]
#[repr(C)]
pub struct CipherMetadata {
    tag: Tag,
    epoch: Epoch,
    count: [u8; 3],
    /// The cipher number, with the top bit set in an expansion area.
    pub cipher: u8,
    /// The key generation.
    pub generation: Generation,
}

impl CipherMetadata {
    /// A placeholder for lost metadata. It never authenticates, but still counts towards the usage
    /// of `cipher`.
    pub fn lost(cipher: u8) -> Self {
        Self { cipher, ..Self::new_zeroed() }
    }

    /// Whether this is the result of [`lost`](Self::lost) or [`invalidated`](Self::invalidated).
    pub fn is_lost(&self) -> bool {
        *self == self.invalidated()
    }

    /// Returns metadata with the same cipher and generation that never authenticates. It marks a
    /// rewritten flake whose source was damaged.
    pub fn invalidated(self) -> Self {
        Self { generation: self.generation, ..Self::lost(self.cipher) }
    }

    /// The cipher, or `None` if its number is unknown.
    pub fn cipher_id(&self) -> Option<CipherId> {
        CipherId::from_number(self.cipher & !EXPANSION_AREA_BIT)
    }

    /// Whether the cipher can use precomputed keystream.
    pub fn supports_precomputation(&self) -> bool {
        self.cipher_id().is_some_and(CipherId::supports_precomputation)
    }

    fn shares_key_with(&self, other: &Self) -> bool {
        (self.epoch, self.cipher, self.generation) == (other.epoch, other.cipher, other.generation)
    }

    fn count(&self) -> u32 {
        let [low, middle, high] = self.count;
        u32::from_le_bytes([low, middle, high, 0])
    }
}

/// One item per flake of a run within a nugget.
pub type PerFlake<T> = ArrayVec<T, NUGGET_FLAKES>;

/// The keys of a volume, and the operations that use them. It is thread-safe.
pub struct Keyring {
    platform: Arc<dyn Platform>,
    keys: ArcSwap<BTreeMap<Generation, Key>>,
    metadata_cipher: CipherId,
    metadata_generation: AtomicU8,
    keystream_cache: KeystreamCache,
}

impl Keyring {
    /// Creates a keyring. `metadata_generation` seals everything except flakes.
    pub fn new(
        platform: Arc<dyn Platform>,
        keys: BTreeMap<Generation, Key>,
        metadata_generation: Generation,
    ) -> Self {
        let (keys, metadata_cipher) = (ArcSwap::from_pointee(keys), CipherId::auto());
        Self {
            platform,
            keys,
            metadata_cipher,
            metadata_generation: metadata_generation.into(),
            keystream_cache: KeystreamCache::default(),
        }
    }

    /// Creates a keyring with `key` as generation 0, for data outside the key table.
    pub fn with_single_key(platform: &Arc<dyn Platform>, key: Key) -> Self {
        Self::new(platform.clone(), BTreeMap::from([(0, key)]), 0)
    }

    /// Replaces the key table. The removed keys are zeroized once no operation uses them.
    pub fn replace_keys(&self, keys: BTreeMap<Generation, Key>, metadata_generation: Generation) {
        self.keys.store(Arc::new(keys));
        // Stored after `keys`, so that a concurrent checkpoint finds the generation's key.
        self.metadata_generation.store(metadata_generation, SeqCst);
        self.keystream_cache.wipe_keystream();
    }

    /// Precomputes a few more flakes of keystream for the next write of `flake_count` flakes.
    /// Returns false if there was nothing to compute.
    pub fn precompute_write_keystream(&self, params: EncryptionParams, flake_count: usize) -> bool {
        let precompute = |epoch, mut counts: Range<u32>, keystreams: &mut Keystreams| {
            let cipher = self.platform.cipher(params.cipher);
            self.with_derived_key(Purpose::Flake, &params.create_metadata_template(epoch), |key| {
                cipher.precompute_keystream(key, &mut counts, keystreams)
            });
        };
        self.keystream_cache.precompute_keystream(params, flake_count, &*self.platform, precompute)
    }

    /// Precomputes the keystream for the longest prefix of `entries` that shares one derived key,
    /// up to `MAX_PRECOMPUTED_FLAKES`. `entries` must not be empty.
    pub fn precompute_read_keystream(&self, entries: &[CipherMetadata]) -> Keystreams {
        let (first, mut precomputed) = (&entries[0], Keystreams::default());
        if let Some(cipher) = first.cipher_id() {
            let run = entries
                .iter()
                .take(MAX_PRECOMPUTED_FLAKES)
                .take_while(|it| it.shares_key_with(first));
            self.with_derived_key(Purpose::Flake, first, |key| {
                self.platform.cipher(cipher).precompute_keystream(
                    key,
                    &mut run.map(CipherMetadata::count),
                    &mut precomputed,
                )
            });
        }
        precomputed
    }

    /// Seals the consecutive flakes in `text` in place, starting at flake `first`. `expansions` may
    /// be empty if the cipher has no expansion.
    pub fn seal_flakes(
        &self,
        params: EncryptionParams,
        store: &mut KeycountStore,
        first: FlakeIndex,
        text: &mut [u8],
        expansions: &mut [Expansion],
    ) -> PerFlake<CipherMetadata> {
        let batch = &mut create_messages(first.0, text, expansions);
        self.keystream_cache.with_keycounts(
            params,
            batch.len(),
            store,
            &*self.platform,
            |keycounts, precomputed| {
                self.seal(Purpose::Flake, params, keycounts, batch, precomputed)
            },
        )
    }

    /// Opens the consecutive flakes in `text` in place, starting at flake `first`. Returns the
    /// indices in `entries` that fail authentication. Those flakes are zeroed.
    #[must_use]
    pub fn open_flakes(
        &self,
        entries: &[CipherMetadata],
        first: FlakeIndex,
        text: &mut [u8],
        expansions: &[Expansion],
        mut precomputed: Keystreams,
    ) -> FlakeSet {
        let mut expansions = expansions[..expansions.len().min(entries.len())].to_vec();
        self.open(
            Purpose::Flake,
            entries,
            &mut create_messages(first.0, text, &mut expansions),
            &mut precomputed,
        )
    }

    /// Seals `text` in place under the metadata generation. `address` is the associated data.
    pub fn seal_metadata(
        &self,
        purpose: Purpose,
        store: &mut KeycountStore,
        address: u64,
        text: &mut [u8],
    ) -> CipherMetadata {
        let batch = &mut [create_message(address, text, &mut [])];
        let generation = self.metadata_generation.load(SeqCst);
        let params =
            EncryptionParams { cipher: self.metadata_cipher, generation, is_expansion_area: false };
        let keycounts = store.issue(1, &*self.platform);
        self.seal(purpose, params, keycounts, batch, &mut Keystreams::default())[0]
    }

    /// Whether `entry`, which describes metadata, uses a generation that a rekey is replacing.
    pub fn uses_previous_key(&self, entry: &CipherMetadata) -> bool {
        entry.generation != self.metadata_generation.load(SeqCst)
    }

    /// Opens `text` in place. Returns whether it is authentic for `purpose` and `address`.
    #[must_use]
    pub fn open_metadata(
        &self,
        purpose: Purpose,
        entry: &CipherMetadata,
        address: u64,
        text: &mut [u8],
    ) -> bool {
        // `entry` may be unauthenticated, so it must not be able to select a weaker cipher.
        let is_strong = [CipherId::AEGIS_256X, CipherId::CHACHA20_POLY1305]
            .map(CipherId::number)
            .contains(&entry.cipher);
        let batch = &mut [create_message(address, text, &mut [])];
        is_strong && self.open(purpose, &[*entry], batch, &mut Keystreams::default()).is_empty()
    }

    fn seal(
        &self,
        purpose: Purpose,
        params: EncryptionParams,
        keycounts: Keycounts,
        batch: &mut [Message<'_>],
        precomputed: &mut Keystreams,
    ) -> PerFlake<CipherMetadata> {
        let (epoch, counts) = keycounts.into_parts();
        assert_eq!(counts.len(), batch.len(), "each message needs its own keycount");
        let template = params.create_metadata_template(epoch);
        batch
            .iter_mut()
            .zip(counts)
            .for_each(|(message, count)| init_message(message, params.cipher, count));
        let cipher = self.platform.cipher(params.cipher);
        self.with_derived_key(purpose, &template, |key| {
            cipher.seal_precomputed(key, batch, precomputed)
        })
        .expect("the header has the key of each generation in use");
        let entry = |message: &Message<'_>| {
            let [low, middle, high, _] = message.count.to_le_bytes();
            CipherMetadata { tag: message.tag, count: [low, middle, high], ..template }
        };
        batch.iter().map(entry).collect()
    }

    fn open(
        &self,
        purpose: Purpose,
        entries: &[CipherMetadata],
        batch: &mut [Message<'_>],
        precomputed: &mut Keystreams,
    ) -> FlakeSet {
        let mut failed_flakes = FlakeSet::NONE;
        for run in split_into_runs(entries, CipherMetadata::shares_key_with) {
            let (entries, batch) = (&entries[run.clone()], &mut batch[run.clone()]);
            let failed = entries[0].cipher_id().and_then(|cipher| {
                for (message, entry) in batch.iter_mut().zip(entries) {
                    init_message(message, cipher, entry.count());
                    message.tag = entry.tag;
                }
                self.with_derived_key(purpose, &entries[0], |key| {
                    self.platform.cipher(cipher).open_precomputed(key, batch, precomputed)
                })
            });
            match failed {
                Some(indices) => {
                    failed_flakes |= indices.into_iter().map(|it| run.start + it).collect()
                }
                None => {
                    batch.iter_mut().for_each(|message| message.text.fill(0));
                    failed_flakes |= FlakeSet::range(run);
                }
            }
        }
        failed_flakes
    }

    /// Calls `work` on a locked stack, with the derived key for `purpose` and `entry`. Returns
    /// `None` if the keyring has no key for the entry's generation.
    fn with_derived_key<T>(
        &self,
        purpose: Purpose,
        entry: &CipherMetadata,
        work: impl FnOnce(&sluicebox_cipher::Key) -> T,
    ) -> Option<T> {
        // key = BLAKE3-keyed(generation's key, purpose || cipher || epoch)
        let mut input = [0; 2 + size_of::<Epoch>()];
        input[..2].copy_from_slice(&[purpose as u8, entry.cipher]);
        input[2..].copy_from_slice(&entry.epoch);
        let keys = self.keys.load();
        let key = keys.get(&entry.generation)?;
        Some(run_on_locked_stack(|| {
            work(&Zeroizing::new(blake3::keyed_hash(key.bytes(), &input).into()))
        }))
    }
}

fn create_message<'a>(address: u64, text: &'a mut [u8], expansion: &'a mut [u8]) -> Message<'a> {
    Message { count: 0, address, text, expansion, tag: Tag::default() }
}

fn create_messages<'a>(
    first: u64,
    text: &'a mut [u8],
    expansions: &'a mut [Expansion],
) -> PerFlake<Message<'a>> {
    let mut expansions = expansions.iter_mut();
    let mut expansion = || expansions.next().map_or(&mut [][..], |buffer| &mut buffer[..]);
    text.chunks_mut(FLAKE_SIZE)
        .zip(first..)
        .map(|(text, address)| create_message(address, text, expansion()))
        .collect()
}

fn init_message(message: &mut Message<'_>, cipher: CipherId, count: u32) {
    message.count = count;
    message.expansion =
        std::mem::take(&mut message.expansion).get_mut(..cipher.expansion()).unwrap_or_default();
}
