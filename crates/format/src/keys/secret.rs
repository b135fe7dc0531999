//! A key in locked memory.

use std::io;

use borsh::{BorshDeserialize, BorshSerialize};
use sluicebox_cipher::Secret;

use crate::Platform;

/// A 256-bit key in locked memory, zeroized on drop.
#[derive(Clone)]
pub struct Key(Secret);

impl Key {
    /// The size of a key in bytes.
    pub const SIZE: usize = 32;

    /// Creates a key that `fill` initializes in place, so that no copy exists outside locked
    /// memory.
    pub(crate) fn try_init<E>(fill: impl FnOnce(&mut [u8]) -> Result<(), E>) -> Result<Self, E> {
        let mut secret = Secret::zeroed(Self::SIZE);
        fill(&mut secret)?;
        Ok(Self(secret))
    }

    /// Generates a random key.
    pub fn random(platform: &dyn Platform) -> Self {
        let mut secret = Secret::zeroed(Self::SIZE);
        platform.fill_random(&mut secret);
        Self(secret)
    }

    /// Returns a key with the same first `prefix_length` bytes, and random bytes after them.
    pub(crate) fn with_random_suffix(&self, prefix_length: usize, platform: &dyn Platform) -> Self {
        let mut next = self.clone();
        platform.fill_random(&mut next.0[prefix_length..]);
        next
    }

    /// A one-way identifier of the key.
    pub fn digest(&self) -> [u8; 32] {
        blake3::derive_key("sluicebox key digest 1", self.bytes())
    }

    /// Derives a key that cannot be computed without both `self` and `share`.
    pub(crate) fn combine_with_share(&self, share: &Self) -> Self {
        // key = BLAKE3-keyed(this key, share)
        Self(Secret::copy_of(
            zeroize::Zeroizing::new(blake3::keyed_hash(self.bytes(), share.bytes())).as_bytes(),
        ))
    }

    /// The key material.
    pub fn bytes(&self) -> &[u8; Self::SIZE] {
        self.0.first_chunk().expect("a key always has SIZE bytes")
    }
}

impl BorshSerialize for Key {
    fn serialize<W: io::Write>(&self, writer: &mut W) -> io::Result<()> {
        writer.write_all(&self.0)
    }
}

impl BorshDeserialize for Key {
    fn deserialize_reader<R: io::Read>(reader: &mut R) -> io::Result<Self> {
        Self::try_init(|bytes| reader.read_exact(bytes))
    }
}
