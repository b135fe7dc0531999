//! Authenticated ciphers that seal and open batches of disk blocks in place, locked memory for
//! keys, and Argon2.
//!
//! The caller must never seal two messages with the same key and count.

#![forbid(unsafe_code)]

mod adapter;
mod aead;
mod kdf;
mod keystream;
mod measure;
mod memory_lock;
mod profile;
mod registry;
mod secret;
mod selftest;
mod suite;
#[cfg(test)]
mod testing;

pub use kdf::{Argon2Error, Argon2Params, Argon2Variant, check_argon2_memory, run_argon2};
pub use keystream::Keystreams;
pub use measure::Measurement;
pub use memory_lock::{KeyLock, are_keys_locked, lock_all_memory, run_on_locked_stack};
pub use profile::{Class, Scores};
pub use registry::{CipherId, UnknownCipher};
pub use secret::Secret;

use keystream::Keystream;

/// The maximum expansion of any cipher, in bytes per message.
pub const MAX_EXPANSION: usize = 76;

/// The size of a flake in bytes, and the maximum text length of a cipher with expansion.
const FLAKE_SIZE: usize = 4096;

/// A cipher key. A key must be used with only one cipher.
pub type Key = [u8; 32];

/// An authentication tag.
pub type Tag = [u8; 16];

/// One message of a batch.
pub struct Message<'a> {
    /// The nonce: unique among all messages under one key.
    pub count: u32,
    /// The associated data, which identifies the message's location. It is authenticated, but
    /// neither encrypted nor stored.
    pub address: u64,
    /// Plaintext before sealing and after opening; ciphertext otherwise.
    ///
    /// Every cipher accepts 16 to 4096 bytes. The ciphers that [`CipherId::auto`] selects accept
    /// any length.
    pub text: &'a mut [u8],
    /// Exactly [`CipherId::expansion`] bytes: an output of sealing and an input of opening.
    pub expansion: &'a mut [u8],
    /// Set by sealing, checked by opening.
    pub tag: Tag,
}

/// An authenticated cipher.
pub trait Cipher: Sync {
    /// Encrypts each message in place, and sets its `tag` and `expansion`.
    ///
    /// # Panics
    /// If `text` or `expansion` has a length that the cipher does not accept: see [`Message`].
    fn seal(&self, key: &Key, batch: &mut [Message<'_>]);

    /// Authenticates and decrypts each message in place. Returns the indices of the messages that
    /// fail authentication, and zeroes their `text`. Never panics.
    #[must_use]
    fn open(&self, key: &Key, batch: &mut [Message<'_>]) -> Vec<usize>;

    /// Appends one flake of keystream for each of `counts`. Does nothing unless
    /// [`CipherId::supports_precomputation`] is true.
    fn precompute_keystream(
        &self,
        _key: &Key,
        _counts: &mut dyn Iterator<Item = u32>,
        _: &mut Keystreams,
    ) {
    }

    /// Gives the same result as [`seal`](Self::seal), using precomputed keystream where it matches.
    fn seal_precomputed(&self, key: &Key, batch: &mut [Message<'_>], _: &mut Keystreams) {
        self.seal(key, batch);
    }

    /// Gives the same result as [`open`](Self::open), using precomputed keystream where it matches.
    #[must_use]
    fn open_precomputed(
        &self,
        key: &Key,
        batch: &mut [Message<'_>],
        _: &mut Keystreams,
    ) -> Vec<usize> {
        self.open(key, batch)
    }
}

/// A cipher instance with its key schedule. [`Batched`] turns it into a [`Cipher`].
trait KeyedCipher {
    const EXPANSION: usize = 0;
    /// Whether `precompute_keystream`, `seal_precomputed` and `open_precomputed` are implemented.
    const SUPPORTS_PRECOMPUTATION: bool = false;

    fn new(key: &Key) -> Self;
    fn seal(&self, message: &mut Message<'_>) -> Tag;
    /// Returns whether the message is authentic.
    fn open(&self, message: &mut Message<'_>) -> bool;

    fn precompute_keystream(&self, _zeros: &mut Keystream) {}

    fn seal_precomputed(&self, message: &mut Message<'_>, _: &Keystream) -> Tag {
        self.seal(message)
    }

    fn open_precomputed(&self, message: &mut Message<'_>, _: &Keystream) -> bool {
        self.open(message)
    }
}

/// Implements [`Cipher`] by constructing one `K` per batch.
struct Batched<K>(std::marker::PhantomData<fn() -> K>);

impl<K> Batched<K> {
    const CIPHER: Self = Self(std::marker::PhantomData);
}

impl<K: KeyedCipher> Cipher for Batched<K> {
    fn seal(&self, key: &Key, batch: &mut [Message<'_>]) {
        self.seal_precomputed(key, batch, &mut Keystreams::default());
    }

    fn open(&self, key: &Key, batch: &mut [Message<'_>]) -> Vec<usize> {
        self.open_precomputed(key, batch, &mut Keystreams::default())
    }

    fn precompute_keystream(
        &self,
        key: &Key,
        counts: &mut dyn Iterator<Item = u32>,
        precomputed: &mut Keystreams,
    ) {
        if K::SUPPORTS_PRECOMPUTATION {
            let keyed = K::new(key);
            counts.for_each(|count| keyed.precompute_keystream(precomputed.push(key, count)));
        }
    }

    fn seal_precomputed(&self, key: &Key, batch: &mut [Message<'_>], precomputed: &mut Keystreams) {
        let keyed = K::new(key);
        for message in batch {
            assert_eq!(message.expansion.len(), K::EXPANSION, "wrong expansion length");
            message.tag = match precomputed.take(key, message) {
                Some(keystream) => keyed.seal_precomputed(message, &keystream),
                None => keyed.seal(message),
            };
        }
    }

    fn open_precomputed(
        &self,
        key: &Key,
        batch: &mut [Message<'_>],
        precomputed: &mut Keystreams,
    ) -> Vec<usize> {
        let keyed = K::new(key);
        let mut failed_indices = Vec::new();
        for (index, message) in batch.iter_mut().enumerate() {
            let keystream = precomputed.take(key, message);
            let is_authentic = message.expansion.len() == K::EXPANSION
                && match keystream {
                    Some(keystream) => keyed.open_precomputed(message, &keystream),
                    None => keyed.open(message),
                };
            if !is_authentic {
                message.text.fill(0);
                failed_indices.push(index);
            }
        }
        failed_indices
    }
}
