//! Encrypt-then-MAC, for every unauthenticated cipher.
//!
//! The cipher receives only a key that BLAKE3 derives from the caller's key, and the MAC keys are
//! derived independently. So recovering the cipher's key does not help to forge a tag.

use constant_time_eq::constant_time_eq_16;
use hybrid_array::{Array, ArraySize};
use polyval::Polyval;
use polyval::universal_hash::UniversalHash;
use zeroize::Zeroizing;

use crate::keystream::Keystream;
use crate::{Key, KeyedCipher, Message, Tag};

/// Domain separators: the first byte of the PRF's input.
const CIPHER_DOMAIN: u8 = 0;
const MAC_DOMAIN: u8 = 1;

pub type CipherKey<B> = Array<u8, <B as UnauthenticatedCipher>::KeySize>;
pub type Nonce<B> = Array<u8, <B as UnauthenticatedCipher>::NonceSize>;

/// A cipher that encrypts without authenticating.
pub trait UnauthenticatedCipher: Sized {
    type KeySize: ArraySize;
    /// At least 4 bytes, for the count. No bit of the nonce may be part of the block counter.
    type NonceSize: ArraySize;
    const EXPANSION: usize = 0;
    /// Whether keystream may be precomputed. If so, `encrypt` must equal an XOR of `text` with the
    /// encryption of zeros.
    const SUPPORTS_PRECOMPUTATION: bool = false;

    fn new(key: &CipherKey<Self>) -> Self;
    fn encrypt(&self, nonce: &Nonce<Self>, text: &mut [u8], expansion: &mut [u8]);

    /// Returns whether `text` could be decrypted. The default is for a stream cipher, which is its
    /// own inverse.
    fn decrypt(&self, nonce: &Nonce<Self>, text: &mut [u8], _expansion: &[u8]) -> bool {
        self.encrypt(nonce, text, &mut []);
        true
    }
}

/// Adds a POLYVAL tag to the cipher `B`.
pub struct EncryptThenMac<B: UnauthenticatedCipher> {
    key: Zeroizing<Key>,
    cipher: B,
    /// Fills the nonce's bytes after the count. With zeros there, one guess at a 128-bit key could
    /// be tested against the same count under all of a volume's keys (a multi-key attack).
    salt: Zeroizing<Nonce<B>>,
}

impl<B: UnauthenticatedCipher> EncryptThenMac<B> {
    fn build_nonce(&self, count: u32) -> Nonce<B> {
        let mut nonce = (*self.salt).clone();
        nonce[..4].copy_from_slice(&count.to_le_bytes());
        nonce
    }

    /// Returns `POLYVAL(point, text | expansion | address, lengths) ^ mask`, with each part padded
    /// to 16 bytes. `point | mask = BLAKE3(key, MAC_DOMAIN | count)` is a one-time key.
    fn compute_tag(&self, message: &Message<'_>) -> Tag {
        let [a, b, c, d] = message.count.to_le_bytes();
        let one_time = Zeroizing::new(blake3::keyed_hash(&self.key, &[MAC_DOMAIN, a, b, c, d]));
        let (point, mask) = one_time.as_bytes().split_first_chunk::<16>().expect("32 bytes");
        let trailer = [message.address, message.text.len() as u64, message.expansion.len() as u64];

        let mut hash = Polyval::new(point.into());
        hash.update_padded(message.text);
        hash.update_padded(message.expansion);
        hash.update_padded(trailer.map(u64::to_le_bytes).as_flattened());
        let mut tag = Tag::from(hash.finalize());
        xor(&mut tag, mask);
        tag
    }
}

impl<B: UnauthenticatedCipher> KeyedCipher for EncryptThenMac<B> {
    const EXPANSION: usize = B::EXPANSION;
    const SUPPORTS_PRECOMPUTATION: bool = B::SUPPORTS_PRECOMPUTATION;

    fn new(key: &Key) -> Self {
        let mut cipher_key = Zeroizing::new(CipherKey::<B>::default());
        let mut salt = Zeroizing::new(Nonce::<B>::default());
        let mut derived = prf(key, &[CIPHER_DOMAIN]);
        derived.fill(&mut cipher_key);
        derived.fill(&mut salt[4..]);
        Self { key: Zeroizing::new(*key), cipher: B::new(&cipher_key), salt }
    }

    fn seal(&self, message: &mut Message<'_>) -> Tag {
        self.cipher.encrypt(&self.build_nonce(message.count), message.text, message.expansion);
        self.compute_tag(message)
    }

    fn open(&self, message: &mut Message<'_>) -> bool {
        constant_time_eq_16(&self.compute_tag(message), &message.tag)
            && self.cipher.decrypt(
                &self.build_nonce(message.count),
                message.text,
                message.expansion,
            )
    }

    fn precompute_keystream(&self, zeros: &mut Keystream) {
        let expansion = &mut zeros.expansion[..B::EXPANSION];
        self.cipher.encrypt(&self.build_nonce(zeros.count), &mut zeros.text, expansion);
    }

    fn seal_precomputed(&self, message: &mut Message<'_>, keystream: &Keystream) -> Tag {
        xor(message.text, &keystream.text);
        message.expansion.copy_from_slice(&keystream.expansion[..B::EXPANSION]);
        self.compute_tag(message)
    }

    fn open_precomputed(&self, message: &mut Message<'_>, keystream: &Keystream) -> bool {
        // A different expansion implies a different keystream.
        if *message.expansion != keystream.expansion[..B::EXPANSION] {
            return self.open(message);
        }
        let is_authentic = constant_time_eq_16(&self.compute_tag(message), &message.tag);
        if is_authentic {
            xor(message.text, &keystream.text);
        }
        is_authentic
    }
}

/// Returns the extendable output of keyed BLAKE3 over `input`.
pub fn prf(key: &Key, input: &[u8]) -> Zeroizing<blake3::OutputReader> {
    Zeroizing::new(Zeroizing::new(blake3::Hasher::new_keyed(key)).update(input).finalize_xof())
}

/// XORs `keystream` into `text`, up to the shorter of the two lengths.
pub fn xor(text: &mut [u8], keystream: &[u8]) {
    for (byte, mask) in text.iter_mut().zip(keystream) {
        *byte ^= mask;
    }
}

#[cfg(test)]
mod tests {
    use hybrid_array::sizes::{U8, U32};

    use super::*;

    /// A null cipher whose `decrypt` panics.
    struct NullCipher;

    impl UnauthenticatedCipher for NullCipher {
        type KeySize = U32;
        type NonceSize = U8;

        fn new(_: &CipherKey<Self>) -> Self {
            Self
        }

        fn encrypt(&self, _: &Nonce<Self>, _: &mut [u8], _: &mut [u8]) {}

        fn decrypt(&self, _: &Nonce<Self>, _: &mut [u8], _: &[u8]) -> bool {
            panic!("a forgery reached the cipher")
        }
    }

    #[test]
    fn the_tag_is_verified_before_decryption() {
        let adapted = EncryptThenMac::<NullCipher>::new(&[1; 32]);
        let (text, expansion) = (&mut [0; 64], &mut []);
        let mut message = Message { count: 1, address: 2, text, expansion, tag: Tag::default() };
        message.tag = adapted.seal(&mut message);
        message.text[63] = 1;
        assert!(!adapted.open(&mut message));
    }
}
