//! Sizes, and reproducible test data.

use rand::rngs::SmallRng;
use rand::{Rng, SeedableRng};

/// The size of a flake, and of a block of the image, in bytes.
pub const FLAKE_SIZE: usize = 4096;
/// The size of a nugget in bytes.
pub const NUGGET_SIZE: usize = 128 * FLAKE_SIZE;
/// One mebibyte.
pub const MIB: usize = 1 << 20;

/// Returns `length` pseudorandom bytes that depend only on `seed`.
pub fn generate_bytes(seed: u64, length: usize) -> Vec<u8> {
    let mut bytes = vec![0; length];
    SmallRng::seed_from_u64(seed).fill_bytes(&mut bytes);
    bytes
}
