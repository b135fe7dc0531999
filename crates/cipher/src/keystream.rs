//! Keystream that is computed before the text is available.
//!
//! It is only a cache: an entry is used only for the key and count that it was computed for. The
//! ciphertext is the same with or without it, so unique counts alone prevent keystream reuse.

use std::collections::VecDeque;

use zeroize::optimization_barrier;

use crate::{FLAKE_SIZE, Key, MAX_EXPANSION, Message};

/// The encryption of one flake of zeros. It is zeroized on drop.
pub struct Keystream {
    /// Identifies the key, which must not be copied to the heap.
    key_digest: blake3::Hash,
    pub count: u32,
    pub text: [u8; FLAKE_SIZE],
    pub expansion: [u8; MAX_EXPANSION],
}

impl Drop for Keystream {
    fn drop(&mut self) {
        self.text.fill(0);
        optimization_barrier(&self.text);
    }
}

/// A queue of keystreams for the next flakes. Each is zeroized when it is dequeued or dropped.
#[derive(Default)]
pub struct Keystreams(VecDeque<Box<Keystream>>);

impl Keystreams {
    /// The number of flakes whose keystream is queued.
    pub fn flakes(&self) -> usize {
        self.0.len()
    }

    /// Appends an entry of zeros, which the caller encrypts in place.
    pub(crate) fn push(&mut self, key: &Key, count: u32) -> &mut Keystream {
        let blank =
            Keystream { key_digest: blake3::hash(key), count, text: [0; _], expansion: [0; _] };
        self.0.push_back_mut(Box::new(blank))
    }

    /// Dequeues the first entry. Returns it only if it matches `key` and `message`.
    pub(crate) fn take(&mut self, key: &Key, message: &Message<'_>) -> Option<Box<Keystream>> {
        self.0.pop_front().filter(|next| {
            next.key_digest == blake3::hash(key)
                && next.count == message.count
                && message.text.len() == FLAKE_SIZE
        })
    }
}
