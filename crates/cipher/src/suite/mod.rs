//! The ciphers, each with its published vectors.

mod aegis;
mod aegis_scalar;
mod aes_ctr;
mod aes_gcm;
mod aes_xts;
mod chacha20_poly1305;
mod freestyle;
mod hc128;
mod ring_aead;
mod sosemanuk;
mod stream;

pub use aegis::Aegis;
pub use aegis_scalar::ScalarAegis;
pub use aes_ctr::{AesCtr, ScalarAesCtr};
pub use aes_gcm::AesGcm;
pub use aes_xts::AesXts;
pub use chacha20_poly1305::ChaCha20Poly1305;
pub use freestyle::Freestyle;
pub use hc128::Hc128;
pub use sosemanuk::Sosemanuk;
pub use stream::{ChaCha8, ChaCha12, Hc256, Rabbit, Salsa8, Salsa12, Salsa20};

/// Reads `bytes` as little-endian words.
fn read_le_words<const N: usize>(bytes: &[u8]) -> [u32; N] {
    let (words, _) = bytes.as_chunks();
    std::array::from_fn(|index| u32::from_le_bytes(words[index]))
}
