//! AEGIS-256X4 on single AES rounds: the fallback for a CPU with faulty vector AES instructions.
//!
//! The `aegis` crate cannot disable those instructions at run time. This follows Denis and Lucas,
//! "The AEGIS Family of Authenticated Encryption Algorithms". Blocks are little-endian integers.

use constant_time_eq::constant_time_eq_16;
use zeroize::Zeroizing;

use crate::aead::Aead;
use crate::{Key, Tag};

const LANES: usize = 4;
/// The bytes that one update absorbs.
const RATE: usize = 16 * LANES;
const C0: u128 = 0x0001_0102_0305_080d_1522_3759_90e9_7962_u128.swap_bytes();
const C1: u128 = 0xdb3d_1855_6dc2_2ff1_2011_3142_73b5_28dd_u128.swap_bytes();

pub struct ScalarAegis(Zeroizing<Key>);

impl Aead for ScalarAegis {
    type Nonce = [u8; 32];

    fn new(key: &Key) -> Self {
        Self(Zeroizing::new(*key))
    }

    fn encrypt(&self, nonce: &Self::Nonce, associated_data: &[u8], text: &mut [u8]) -> Tag {
        let mut state = State::new(&self.0, nonce, associated_data);
        for chunk in text.chunks_mut(RATE) {
            let plain = load_blocks(chunk);
            state.apply_keystream(chunk);
            state.update(plain);
        }
        state.finalize(associated_data.len(), text.len())
    }

    fn decrypt(
        &self,
        nonce: &Self::Nonce,
        associated_data: &[u8],
        text: &mut [u8],
        tag: &Tag,
    ) -> bool {
        let mut state = State::new(&self.0, nonce, associated_data);
        for chunk in text.chunks_mut(RATE) {
            state.apply_keystream(chunk);
            state.update(load_blocks(chunk));
        }
        constant_time_eq_16(&state.finalize(associated_data.len(), text.len()), tag)
    }
}

/// Six blocks for each lane.
struct State(Zeroizing<[[u128; 6]; LANES]>);

impl State {
    fn new(key: &Key, nonce: &[u8; 32], associated_data: &[u8]) -> Self {
        let ([k0, k1, ..], [n0, n1, ..]) = (load_blocks(key), load_blocks(nonce));
        let mut state = Self(Zeroizing::new([[k0 ^ n0, k1 ^ n1, C1, C0, k0 ^ C0, k1 ^ C1]; LANES]));
        for &block in [[k0, k1, k0 ^ n0, k1 ^ n1]; 4].as_flattened() {
            for (index, lane) in state.0.iter_mut().enumerate() {
                let context = (index | (LANES - 1) << 8) as u128;
                lane[3] ^= context;
                lane[5] ^= context;
            }
            state.update([block; LANES]);
        }
        associated_data.chunks(RATE).for_each(|chunk| state.update(load_blocks(chunk)));
        state
    }

    /// `V[j] = AESRound(V[j - 1], V[j])`, with the message added to `V[0]`.
    fn update(&mut self, message: [u128; LANES]) {
        for (lane, block) in self.0.iter_mut().zip(message) {
            *lane = std::array::from_fn(|j| aes_round(lane[(j + 5) % 6], lane[j]));
            lane[0] ^= block;
        }
    }

    fn apply_keystream(&self, chunk: &mut [u8]) {
        let keystream = self.0.map(|v| (v[1] ^ v[4] ^ v[5] ^ (v[2] & v[3])).to_le_bytes());
        crate::adapter::xor(chunk, keystream.as_flattened());
    }

    fn finalize(mut self, associated_data: usize, text: usize) -> Tag {
        let bits = 8 * (associated_data as u128 | (text as u128) << 64);
        let message = self.0.map(|lane| lane[3] ^ bits);
        (0..7).for_each(|_| self.update(message));
        self.0.as_flattened().iter().fold(0, |sum, block| sum ^ block).to_le_bytes()
    }
}

fn aes_round(block: u128, key: u128) -> u128 {
    let mut block = block.to_le_bytes().into();
    aes::hazmat::cipher_round(&mut block, &key.to_le_bytes().into());
    u128::from_le_bytes(block.into())
}

/// Splits `bytes` into one block per lane, padded with zeros.
fn load_blocks(bytes: &[u8]) -> [u128; LANES] {
    let mut padded = [[0; 16]; LANES];
    padded.as_flattened_mut()[..bytes.len()].copy_from_slice(bytes);
    padded.map(u128::from_le_bytes)
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::suite::Aegis;

    #[test]
    fn matches_the_aegis_crate_at_every_length_and_rejects_a_wrong_tag() {
        let [key, nonce] = [0, 100].map(|start| std::array::from_fn(|index| start + index as u8));
        let (cipher, reference) = (ScalarAegis::new(&key), Aegis::new(&key));
        for length in (0..300).chain([crate::FLAKE_SIZE]) {
            let plain: Vec<_> = (0..length).map(|index| (index % 251) as u8).collect();
            let associated_data = &plain[..length * 7 % 150 % (length + 1)];
            let (mut text, mut expected) = (plain.clone(), plain.clone());
            let mut tag = reference.encrypt(&nonce, associated_data, &mut expected);
            assert_eq!(cipher.encrypt(&nonce, associated_data, &mut text), tag, "{length} bytes");
            assert_eq!(text, expected);

            assert!(cipher.decrypt(&nonce, associated_data, &mut text, &tag));
            assert_eq!(text, plain);
            tag[length % 16] ^= 1;
            assert!(!cipher.decrypt(&nonce, associated_data, &mut expected, &tag));
        }
    }
}
