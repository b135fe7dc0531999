//! AES-256 in counter mode: a 96-bit nonce, then a big-endian block counter from zero.

use aes::{Aes256Enc, Block};
use cipher::consts::{U12, U32};
use cipher::{InnerIvInit, KeyInit, StreamCipher};
use ctr::{Ctr32BE, CtrCore};

use crate::adapter::{CipherKey, Nonce, UnauthenticatedCipher};

pub type AesCtr = ChunkedAesCtr<{ usize::MAX }>;
/// The fallback for faulty VAES: on single blocks, the `aes` crate uses no vector instructions.
pub type ScalarAesCtr = ChunkedAesCtr<16>;

/// AES-CTR that processes `CHUNK_SIZE` bytes per call of the `aes` crate.
pub struct ChunkedAesCtr<const CHUNK_SIZE: usize>(Aes256Enc);

impl<const CHUNK_SIZE: usize> UnauthenticatedCipher for ChunkedAesCtr<CHUNK_SIZE> {
    type KeySize = U32;
    type NonceSize = U12;
    const SUPPORTS_PRECOMPUTATION: bool = true;

    fn new(key: &CipherKey<Self>) -> Self {
        Self(Aes256Enc::new(key))
    }

    fn encrypt(&self, nonce: &Nonce<Self>, text: &mut [u8], _: &mut [u8]) {
        let mut first = Block::default();
        first[..nonce.len()].copy_from_slice(nonce);
        let mut stream = Ctr32BE::from_core(CtrCore::inner_iv_init(&self.0, &first));
        text.chunks_mut(CHUNK_SIZE).for_each(|chunk| stream.apply_keystream(chunk));
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::check_keystream;

    /// From Housley, RFC 3686, vector 9, which starts at the second block.
    #[test]
    fn matches_the_vector_of_rfc_3686() {
        check_keystream::<AesCtr>(
            "ff7a617ce69148e4f1726e2f43581de2aa62d9f805532edff1eed687fb54153d",
            "001cc5b751a51d70a1c11148",
            &[(
                16,
                "eb6d5081190ebdf0c67c9e4d26c741a5a416cd95717ceb10ec95daae9fcb1900
                     3ee1c49b",
            )],
        );
    }
}
