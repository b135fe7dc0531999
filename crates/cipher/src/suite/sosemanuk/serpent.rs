//! The parts of the Serpent block cipher that Sosemanuk uses, in bit-sliced form.

use zeroize::{Zeroize, ZeroizeOnDrop};

use crate::suite::read_le_words;

/// Thirty-two nibbles side by side: word `i` has bit `i` of each.
pub type Block = [u32; 4];

const ROUNDS: usize = 24;
const GOLDEN_RATIO: u32 = 0x9e37_79b9;

pub const S_BOXES: [SBox; 8] = [
    SBox::new([3, 8, 15, 1, 10, 6, 5, 11, 14, 13, 4, 2, 7, 0, 9, 12]),
    SBox::new([15, 12, 2, 7, 9, 0, 5, 10, 1, 11, 14, 8, 6, 13, 3, 4]),
    SBox::new([8, 6, 7, 9, 3, 12, 10, 15, 13, 1, 14, 4, 0, 11, 5, 2]),
    SBox::new([0, 15, 11, 8, 12, 9, 6, 3, 13, 1, 2, 4, 10, 7, 5, 14]),
    SBox::new([1, 15, 8, 3, 12, 0, 11, 6, 2, 5, 4, 10, 9, 14, 7, 13]),
    SBox::new([15, 5, 2, 11, 4, 10, 9, 12, 0, 3, 14, 8, 13, 6, 7, 1]),
    SBox::new([7, 2, 12, 5, 8, 4, 6, 11, 14, 9, 1, 15, 13, 3, 10, 0]),
    SBox::new([1, 13, 15, 0, 14, 8, 2, 11, 7, 4, 12, 10, 9, 3, 5, 6]),
];

/// An S-box as four polynomials over GF(2), so that no secret is used as an index. Entry `m` has
/// ones for the output bits whose polynomial holds the product of the input bits that `m` names.
pub struct SBox([Block; 16]);

impl SBox {
    /// A product's coefficient is the sum of the table over all subsets of its bits.
    const fn new(table: [u32; 16]) -> Self {
        let mut coefficients = [[0; 4]; 16];
        let mut index = 0;
        while index < 16 * 16 * 4 {
            let (product, input, bit) = (index / 64, index / 4 % 16, index % 4);
            if input & product == input {
                coefficients[product][bit] ^= (table[input] >> bit & 1).wrapping_neg();
            }
            index += 1;
        }
        Self(coefficients)
    }

    /// Inlined so that a constant S-box folds down to the terms that it has.
    #[inline(always)]
    pub fn apply(&self, [a, b, c, d]: Block) -> Block {
        let (low, high) = ([!0, a, b, a & b], [!0, c, d, c & d]);
        let mut output = [0; 4];
        for (high, coefficients) in high.into_iter().zip(self.0.as_chunks::<4>().0) {
            for (bit, output) in output.iter_mut().enumerate() {
                *output ^= high & (0..4).fold(0, |sum, m| sum ^ (low[m] & coefficients[m][bit]));
            }
        }
        output
    }
}

/// Serpent reduced to 24 rounds, the last of which keeps its linear transformation.
#[derive(Zeroize, ZeroizeOnDrop)]
pub struct Serpent24 {
    round_keys: [Block; ROUNDS + 1],
}

impl Serpent24 {
    pub fn new(key: &[u8; 32]) -> Self {
        // w[i] = (w[i-8] ^ w[i-5] ^ w[i-3] ^ w[i-1] ^ phi ^ i) <<< 11, where w[-8..0] is the key.
        let mut window: [u32; 8] = read_le_words(key);
        let mut prekey = |index: usize| {
            let sum = window[0] ^ window[3] ^ window[5] ^ window[7] ^ GOLDEN_RATIO ^ index as u32;
            window.copy_within(1.., 0);
            window[7] = sum.rotate_left(11);
            window[7]
        };
        // The key schedule uses the S-boxes in descending order, starting at S3.
        let round_keys = std::array::from_fn(|round| {
            let prekeys = std::array::from_fn(|word| prekey(4 * round + word));
            S_BOXES[(ROUNDS + 3 - round) % 8].apply(prekeys)
        });
        window.zeroize();
        Self { round_keys }
    }

    /// The block after 12 rounds, after 18 rounds, and fully encrypted.
    pub fn encrypt(&self, block: Block) -> [Block; 3] {
        let round = |block, round: usize| {
            diffuse(S_BOXES[round % 8].apply(add(block, self.round_keys[round])))
        };
        let after_12 = (0..12).fold(block, round);
        let after_18 = (12..18).fold(after_12, round);
        [after_12, after_18, add((18..ROUNDS).fold(after_18, round), self.round_keys[ROUNDS])]
    }
}

pub fn add(left: Block, right: Block) -> Block {
    std::array::from_fn(|word| left[word] ^ right[word])
}

/// Serpent's linear transformation.
fn diffuse([a, b, c, d]: Block) -> Block {
    let (a, c) = (a.rotate_left(13), c.rotate_left(3));
    let (b, d) = ((b ^ a ^ c).rotate_left(1), (d ^ c ^ (a << 3)).rotate_left(7));
    [(a ^ b ^ d).rotate_left(5), b, (c ^ d ^ (b << 7)).rotate_left(22), d]
}
