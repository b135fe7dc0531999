//! Sosemanuk (Berbain et al.), with a 256-bit key: a linear feedback shift register and a small
//! state machine, seeded and filtered by parts of Serpent.
//!
//! The algorithm was learnt from Lucas Clemente Vella's libestream.

mod field;
mod serpent;

use cipher::consts::{U16, U32};
use zeroize::{Zeroize, ZeroizeOnDrop};

use super::read_le_words;
use crate::adapter::{CipherKey, Nonce, UnauthenticatedCipher, xor};
use serpent::{Block, S_BOXES, Serpent24};

pub struct Sosemanuk(Serpent24);

impl UnauthenticatedCipher for Sosemanuk {
    type KeySize = U32;
    type NonceSize = U16;
    const SUPPORTS_PRECOMPUTATION: bool = true;

    fn new(key: &CipherKey<Self>) -> Self {
        Self(Serpent24::new(&key.0))
    }

    fn encrypt(&self, nonce: &Nonce<Self>, text: &mut [u8], _: &mut [u8]) {
        let mut generator = Generator::new(self.0.encrypt(read_le_words(nonce)));
        let (blocks, rest) = text.as_chunks_mut::<16>();
        for block in blocks {
            xor(block, generator.next_block().map(u32::to_le_bytes).as_flattened());
        }
        xor(rest, generator.next_block().map(u32::to_le_bytes).as_flattened());
    }
}

#[derive(Zeroize, ZeroizeOnDrop)]
struct Generator {
    /// The shift register, from its oldest word.
    register: [u32; 10],
    r1: u32,
    r2: u32,
}

impl Generator {
    fn new([[s9, s8, s7, s6], [r1, s4, r2, s5], [s3, s2, s1, s0]]: [Block; 3]) -> Self {
        Self { register: [s0, s1, s2, s3, s4, s5, s6, s7, s8, s9], r1, r2 }
    }

    /// Returns the state machine's output, and the word that leaves the register.
    #[inline(always)]
    fn step(&mut self) -> (u32, u32) {
        let [s0, s1, s2, s3, s4, s5, s6, s7, s8, s9] = self.register;
        // The lowest bit of r1 chooses between s1 and s1 ^ s8.
        let chosen = s1 ^ (s8 & (self.r1 & 1).wrapping_neg());
        (self.r1, self.r2) =
            (self.r2.wrapping_add(chosen), self.r1.wrapping_mul(0x5465_5307).rotate_left(7));
        let s10 = s9 ^ field::divide_by_alpha(s3) ^ field::multiply_by_alpha(s0);
        self.register = [s1, s2, s3, s4, s5, s6, s7, s8, s9, s10];
        (s9.wrapping_add(self.r1) ^ self.r2, s0)
    }

    #[inline(always)]
    fn next_block(&mut self) -> Block {
        let steps = [self.step(), self.step(), self.step(), self.step()];
        serpent::add(S_BOXES[2].apply(steps.map(|step| step.0)), steps.map(|step| step.1))
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::check_keystream;

    /// Set 6, vector 3, of the ECRYPT Stream Cipher Project's tests.
    #[test]
    fn matches_the_estream_vector() {
        check_keystream::<Sosemanuk>(
            "0f62b5085bae0154a7fa4da0f34699ec3f92e5388bde3184d72a7dd02376c91c",
            "288ff65dc42b92f960c72e95fc63ca31",
            &[
                (0, "1fc4f2e266b21c24fddb3492d40a3fa6de32cdf13908511e84420abdfa1d3b0f"),
                (131_008, "bb05cd11cb6fedbe32f46cf8d27f8b88bfc27840419118bbee9c0af1c325c8c2"),
            ],
        );
    }
}
