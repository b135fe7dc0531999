//! Freestyle (Babu and Thomas): ChaCha with a random number of rounds for each block.
//!
//! The expansion is the initial hashes, and then one hash for each block of a flake.
//! The algorithm was learnt from its authors' reference implementation.

mod block;
mod session;

use cipher::consts::{U12, U32, U64};
use zeroize::Zeroizing;

use crate::adapter::{CipherKey, Nonce, UnauthenticatedCipher, prf};
use crate::{FLAKE_SIZE, Key, MAX_EXPANSION};
use block::RoundSchedule;
use session::{BLOCK_SIZE, Parameters, Setup};

pub struct Freestyle<const MIN_ROUNDS: u8, const MAX_ROUNDS: u8, const INITIAL_HASHES: usize> {
    key: Zeroizing<Key>,
    /// Freestyle's random choices are a PRF of the nonce under this key. A nonce is used once, so
    /// the choices are indistinguishable from random without the key, and sealing stays
    /// deterministic.
    random_key: Zeroizing<Key>,
}

impl<const MIN: u8, const MAX: u8, const HASHES: usize> Freestyle<MIN, MAX, HASHES> {
    const PARAMETERS: Parameters = Parameters {
        schedule: RoundSchedule::new(MIN, MAX),
        pepper_bits: 8,
        initial_hashes: HASHES,
    };

    /// Returns a generator of pseudorandom words: one for the pepper, and one for each hash.
    fn create_generator(&self, nonce: &[u8]) -> impl FnMut() -> u32 {
        let mut random_words = Zeroizing::new([[0; 4]; 1 + MAX_EXPANSION]);
        prf(&self.random_key, nonce).fill(random_words.as_flattened_mut());
        let mut used = 0;
        move || {
            used += 1;
            u32::from_le_bytes(random_words[used - 1])
        }
    }
}

impl<const MIN: u8, const MAX: u8, const HASHES: usize> UnauthenticatedCipher
    for Freestyle<MIN, MAX, HASHES>
{
    type KeySize = U64;
    type NonceSize = U12;
    const SUPPORTS_PRECOMPUTATION: bool = true;
    const EXPANSION: usize = HASHES + FLAKE_SIZE / BLOCK_SIZE;

    fn new(key: &CipherKey<Self>) -> Self {
        let (key, random_key) = key.split_ref::<U32>();
        Self { key: Zeroizing::new(key.0), random_key: Zeroizing::new(random_key.0) }
    }

    fn encrypt(&self, nonce: &Nonce<Self>, text: &mut [u8], expansion: &mut [u8]) {
        assert!(text.len() <= FLAKE_SIZE, "the expansion has hashes for one flake");
        let (initial_hashes, hashes) = expansion.split_at_mut(HASHES);
        let mut next_random = self.create_generator(nonce);
        let setup = Setup::new(Self::PARAMETERS, &self.key, &nonce.0);
        setup.generate_initial_hashes(initial_hashes, &mut next_random);
        let mut session =
            setup.search_pepper(initial_hashes).expect("the generated pepper matches its hashes");
        hashes.fill(0);
        for (block, hash) in text.chunks_mut(BLOCK_SIZE).zip(hashes) {
            *hash = session.encrypt_block(block, next_random());
        }
    }

    fn decrypt(&self, nonce: &Nonce<Self>, text: &mut [u8], expansion: &[u8]) -> bool {
        let (initial_hashes, hashes) = expansion.split_at(HASHES);
        let setup = Setup::new(Self::PARAMETERS, &self.key, &nonce.0);
        setup.search_pepper(initial_hashes).is_some_and(|mut session| {
            (text.chunks_mut(BLOCK_SIZE).zip(hashes))
                .all(|(block, &hash)| session.decrypt_block(block, hash))
        })
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::decode_hex;

    #[test]
    fn decrypts_the_vectors_of_its_designers() {
        let parameters =
            Parameters { schedule: RoundSchedule::new(8, 32), pepper_bits: 16, initial_hashes: 7 };
        let (key, nonce) = (std::array::from_fn(|i| i as u8), std::array::from_fn(|i| i as u8));
        let setup = Setup::new(parameters, &key, &nonce);
        let file = include_str!("../../../vectors/freestyle.txt");
        let vectors: Vec<_> = file.lines().filter(|line| !line.starts_with('#')).collect();
        assert_eq!(vectors.len(), 30);
        for vector in vectors {
            let mut vector = decode_hex(vector);
            let (hashes, text) = vector.split_at_mut(8);
            assert!(setup.search_pepper(&hashes[..7]).unwrap().decrypt_block(text, hashes[7]));
            assert_eq!(text, b"abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789!@");
        }
    }
}
