//! The adapter for AEADs: `count` is the nonce, and `address` is the associated data.

use crate::{Key, KeyedCipher, Message, Tag};

/// A standard AEAD, in the terms of its specification.
pub trait Aead {
    type Nonce: Default + AsMut<[u8]>;

    fn new(key: &Key) -> Self;
    fn encrypt(&self, nonce: &Self::Nonce, associated_data: &[u8], text: &mut [u8]) -> Tag;
    /// Returns whether the text is authentic.
    fn decrypt(
        &self,
        nonce: &Self::Nonce,
        associated_data: &[u8],
        text: &mut [u8],
        tag: &Tag,
    ) -> bool;
}

impl<A: Aead> KeyedCipher for A {
    fn new(key: &Key) -> Self {
        Aead::new(key)
    }

    fn seal(&self, message: &mut Message<'_>) -> Tag {
        self.encrypt(&build_nonce::<A>(message.count), &message.address.to_le_bytes(), message.text)
    }

    fn open(&self, message: &mut Message<'_>) -> bool {
        self.decrypt(
            &build_nonce::<A>(message.count),
            &message.address.to_le_bytes(),
            message.text,
            &message.tag,
        )
    }
}

/// Returns `count` in little-endian order, padded with zeros.
fn build_nonce<A: Aead>(count: u32) -> A::Nonce {
    let mut nonce = A::Nonce::default();
    nonce.as_mut()[..4].copy_from_slice(&count.to_le_bytes());
    nonce
}
