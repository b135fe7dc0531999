//! An attacker who records every key and every ciphertext's metadata, and tries them on a raw
//! image.

use std::collections::{BTreeSet, HashMap};
use std::sync::{Arc, Mutex};

use sluicebox_cipher::{Cipher, CipherId, Key, Message, Tag};
use sluicebox_sim::{AuditedPlatform, Machine, Snapshot};
use sluicebox_volume::Platform;

/// Key derivation inputs, from `docs/internals/format.md`.
const PURPOSES: [(u8, &str); 4] = [(1, "flake"), (2, "node"), (3, "record"), (4, "header")];
const EXPANSION_AREA_FLAG: u8 = 128;
const EPOCH_SIZE: usize = 11;

/// Everything that is needed to decrypt one ciphertext, except its location.
struct Ciphertext {
    cipher: CipherId,
    /// Used only to look up the matching candidate key.
    key: Key,
    prefix: [u8; 16],
    length: usize,
    count: u32,
    address: u64,
    expansion: Vec<u8>,
    tag: Tag,
}

type CiphertextLog = Arc<Mutex<Vec<Ciphertext>>>;

pub struct KeyRecorder {
    platform: Arc<AuditedPlatform>,
    random_outputs: Mutex<Vec<Vec<u8>>>,
    ciphers: Vec<RecordingCipher>,
    log: CiphertextLog,
}

impl KeyRecorder {
    pub fn new(machine: &Machine) -> Self {
        let (platform, log) = (machine.platform.clone(), CiphertextLog::default());
        let recording_cipher =
            |id| RecordingCipher { id, platform: platform.clone(), log: log.clone() };
        let ciphers = CipherId::all().map(recording_cipher).collect();
        Self { platform, random_outputs: Mutex::default(), ciphers, log }
    }

    /// Returns every key that has been generated so far.
    pub fn list_keys(&self) -> Vec<Key> {
        self.random_outputs.lock().unwrap().iter().flat_map(|bytes| bytes[..].try_into()).collect()
    }

    /// The number of ciphertexts that have been produced so far.
    pub fn ciphertext_count(&self) -> usize {
        self.log.lock().unwrap().len()
    }

    /// Searches every offset of `image` for the ciphertexts from index `first_index` on. Returns
    /// the kinds of those that `keys` decrypt.
    pub fn find_decryptable_kinds(
        &self,
        keys: &[Key],
        image: &Snapshot,
        first_index: usize,
    ) -> Vec<&'static str> {
        let log = &self.log.lock().unwrap()[first_index..];
        let derived =
            self.derive_subkeys(keys, log.iter().map(|ciphertext| ciphertext.cipher).collect());
        let by_prefix: HashMap<_, _> =
            log.iter().map(|ciphertext| (&ciphertext.prefix[..], ciphertext)).collect();
        let blocks = image.blocks().filter(|block| block.iter().any(|&byte| byte != 0));
        let bytes = blocks.collect::<Vec<_>>().concat();
        let try_decrypt = |(offset, prefix)| {
            let ciphertext = by_prefix.get(prefix)?;
            let (key, kind) = derived.get_key_value(&ciphertext.key)?;
            let message = Message {
                count: ciphertext.count,
                address: ciphertext.address,
                text: &mut bytes.get(offset..offset + ciphertext.length)?.to_vec(),
                expansion: &mut ciphertext.expansion.clone(),
                tag: ciphertext.tag,
            };
            ciphertext.cipher.cipher().open(key, &mut [message]).is_empty().then_some(*kind)
        };
        Vec::from_iter(
            bytes.windows(16).enumerate().filter_map(try_decrypt).collect::<BTreeSet<_>>(),
        )
    }

    /// Derives the subkeys of `keys` for every generated epoch. Includes each pair of keys combined
    /// as a mirror's key and share.
    fn derive_subkeys(
        &self,
        keys: &[Key],
        ciphers: BTreeSet<CipherId>,
    ) -> HashMap<Key, &'static str> {
        let keyed_hash = |key: &Key, input: &[u8]| Key::from(blake3::keyed_hash(key, input));
        let mut derivations = Vec::new();
        for key in keys {
            derivations.extend(PURPOSES.map(|(purpose, kind)| (*key, purpose, 0, kind)));
            derivations.push((*key, 1, EXPANSION_AREA_FLAG, "expansion"));
            derivations.extend(keys.iter().map(|share| (keyed_hash(key, share), 1, 0, "mirror")));
        }
        let mut derived = HashMap::new();
        for epoch in
            self.random_outputs.lock().unwrap().iter().filter(|bytes| bytes.len() == EPOCH_SIZE)
        {
            for cipher in &ciphers {
                derived.extend(derivations.iter().map(|(key, purpose, flag, kind)| {
                    (
                        keyed_hash(
                            key,
                            &[&[*purpose, cipher.number() | flag], &epoch[..]].concat(),
                        ),
                        *kind,
                    )
                }));
            }
        }
        derived
    }
}

impl Platform for KeyRecorder {
    fn fill_random(&self, bytes: &mut [u8]) {
        self.platform.fill_random(bytes);
        self.random_outputs.lock().unwrap().push(bytes.to_vec());
    }

    fn now(&self) -> u64 {
        0
    }

    fn host(&self) -> &str {
        "key-recorder"
    }

    fn memory(&self) -> u64 {
        u64::MAX
    }

    fn cipher(&self, id: CipherId) -> &dyn Cipher {
        self.ciphers.iter().find(|recording_cipher| recording_cipher.id == id).unwrap()
    }
}

struct RecordingCipher {
    id: CipherId,
    platform: Arc<AuditedPlatform>,
    log: CiphertextLog,
}

impl Cipher for RecordingCipher {
    fn seal(&self, key: &Key, batch: &mut [Message<'_>]) {
        self.platform.cipher(self.id).seal(key, batch);
        let describe = |message: &Message<'_>| {
            Some(Ciphertext {
                cipher: self.id,
                key: *key,
                prefix: *message.text.first_chunk()?,
                length: message.text.len(),
                count: message.count,
                address: message.address,
                expansion: message.expansion.to_vec(),
                tag: message.tag,
            })
        };
        self.log.lock().unwrap().extend(batch.iter().filter_map(describe));
    }

    fn open(&self, key: &Key, batch: &mut [Message<'_>]) -> Vec<usize> {
        self.id.cipher().open(key, batch)
    }
}
