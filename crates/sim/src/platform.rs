//! Seeded randomness, and the keystream audit.

use std::collections::{BTreeMap, HashMap};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use parking_lot::Mutex;
use rand::{Rng, SeedableRng};
use rangemap::RangeSet;
use sluicebox_cipher::{Cipher, CipherId, Key, Keystreams, Message};
use sluicebox_volume::Platform;

use crate::disk::Snapshot;
use crate::rng::SimRng;

/// The keycounts that each key has encrypted with, under any cipher.
type UsedKeycounts = Arc<Mutex<HashMap<Key, RangeSet<u32>>>>;

/// The offset of a record's ciphertext in its block. A flake's or a node's is at offset 0.
const RECORD_CIPHERTEXT_OFFSET: usize = 32;

/// A platform that panics if data or metadata is encrypted with a key and keycount that were used
/// before, or if a ciphertext is not bound to its address.
///
/// One instance outlives crashes, restores and clones, so the audit covers all of them.
pub struct AuditedPlatform {
    rng: Mutex<SimRng>,
    ciphers: BTreeMap<CipherId, AuditedCipher>,
    used_keycounts: UsedKeycounts,
    seal_sequence: Arc<AtomicU64>,
    now: AtomicU64,
}

impl AuditedPlatform {
    /// Creates a platform whose random bytes are determined by `seed`.
    pub fn new(seed: u64) -> Self {
        let (used_keycounts, seal_sequence) =
            (UsedKeycounts::default(), Arc::<AtomicU64>::default());
        let ciphers = CipherId::all()
            .map(|id| {
                let (used_keycounts, seal_sequence) =
                    (used_keycounts.clone(), seal_sequence.clone());
                (
                    id,
                    AuditedCipher {
                        cipher: id.cipher(),
                        used_keycounts,
                        seal_sequence,
                        ciphertext_prefixes: Mutex::default(),
                    },
                )
            })
            .collect();
        let now = AtomicU64::new(1_800_000_000);
        Self {
            rng: Mutex::new(SimRng::seed_from_u64(seed)),
            ciphers,
            used_keycounts,
            seal_sequence,
            now,
        }
    }

    /// Sets the wall clock to `seconds` since the Unix epoch. It never advances by itself.
    pub fn set_time(&self, seconds: u64) {
        self.now.store(seconds, Relaxed);
    }

    /// A sequence number that increases with each encrypted batch.
    pub fn seal_sequence(&self) -> u64 {
        self.seal_sequence.load(Relaxed)
    }

    /// Returns the ciphers of the flakes, nodes and records in `image`, including unreferenced
    /// ones.
    pub fn find_ciphers(&self, image: &Snapshot) -> Vec<CipherId> {
        self.find_ciphers_sealed_before(u64::MAX, image)
    }

    /// Like [`find_ciphers`](Self::find_ciphers), but only for ciphertext that was produced before
    /// [`seal_sequence`](Self::seal_sequence) reached `sequence`.
    pub fn find_ciphers_sealed_before(&self, sequence: u64, image: &Snapshot) -> Vec<CipherId> {
        let is_in_image = |audited: &AuditedCipher| {
            let ciphertext_prefixes = audited.ciphertext_prefixes.lock();
            !ciphertext_prefixes.is_empty()
                && image
                    .blocks()
                    .flat_map(|block| [block, &block[RECORD_CIPHERTEXT_OFFSET..]])
                    .filter_map(|text| ciphertext_prefixes.get(text.first_chunk()?))
                    .any(|&sealed_at| sealed_at < sequence)
        };
        self.ciphers.iter().filter(|(_, audited)| is_in_image(audited)).map(|(id, _)| *id).collect()
    }

    /// The number of distinct keystreams used so far.
    pub fn keystream_count(&self) -> u64 {
        self.used_keycounts
            .lock()
            .values()
            .flat_map(RangeSet::iter)
            .map(|counts| counts.len() as u64)
            .sum()
    }
}

impl Platform for AuditedPlatform {
    fn fill_random(&self, bytes: &mut [u8]) {
        self.rng.lock().fill_bytes(bytes);
    }

    fn now(&self) -> u64 {
        self.now.load(Relaxed)
    }

    fn host(&self) -> &str {
        "simulator"
    }

    fn memory(&self) -> u64 {
        1 << 30
    }

    fn cipher(&self, id: CipherId) -> &dyn Cipher {
        &self.ciphers[&id]
    }
}

/// Wraps a cipher, and audits each encryption.
struct AuditedCipher {
    cipher: &'static dyn Cipher,
    used_keycounts: UsedKeycounts,
    seal_sequence: Arc<AtomicU64>,
    /// Maps the first 16 bytes of each ciphertext to its seal sequence number.
    ciphertext_prefixes: Mutex<HashMap<[u8; 16], u64>>,
}

impl Cipher for AuditedCipher {
    fn seal(&self, key: &Key, batch: &mut [Message<'_>]) {
        self.seal_precomputed(key, batch, &mut Keystreams::default());
    }

    fn precompute_keystream(
        &self,
        key: &Key,
        counts: &mut dyn Iterator<Item = u32>,
        precomputed: &mut Keystreams,
    ) {
        self.cipher.precompute_keystream(key, counts, precomputed);
    }

    fn seal_precomputed(&self, key: &Key, batch: &mut [Message<'_>], precomputed: &mut Keystreams) {
        let mut used_keycounts = self.used_keycounts.lock();
        let counts = used_keycounts.entry(*key).or_default();
        let is_first_use = counts.is_empty();
        for message in &*batch {
            let count = message.count;
            assert!(!counts.contains(&count), "keystream reuse: keycount {count} is used twice");
            counts.insert(count..count + 1);
        }
        drop(used_keycounts);
        assert!(
            batch.is_sorted_by(|left, right| left.address < right.address),
            "the addresses in an encrypted batch are not strictly increasing"
        );
        self.cipher.seal_precomputed(key, batch, precomputed);
        let sequence = self.seal_sequence.fetch_add(1, Relaxed);
        self.ciphertext_prefixes.lock().extend(
            batch.iter().filter_map(|message| Some((*message.text.first_chunk()?, sequence))),
        );
        if is_first_use
            && let Some(Message { count, address, text, expansion, tag }) = batch.first()
        {
            let relocated = Message {
                count: *count,
                address: address ^ 1,
                text: &mut text.to_vec(),
                expansion: &mut expansion.to_vec(),
                tag: *tag,
            };
            assert_eq!(
                self.cipher.open(key, &mut [relocated]),
                [0],
                "a ciphertext authenticates at another address"
            );
        }
    }

    fn open(&self, key: &Key, batch: &mut [Message<'_>]) -> Vec<usize> {
        self.cipher.open(key, batch)
    }

    fn open_precomputed(
        &self,
        key: &Key,
        batch: &mut [Message<'_>],
        precomputed: &mut Keystreams,
    ) -> Vec<usize> {
        self.cipher.open_precomputed(key, batch, precomputed)
    }
}
