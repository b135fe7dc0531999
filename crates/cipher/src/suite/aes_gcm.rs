//! AES-256-GCM, as in NIST SP 800-38D.

use super::ring_aead::{Algorithm, RingAead};

pub type AesGcm = RingAead<Gcm>;

pub struct Gcm;

impl Algorithm for Gcm {
    const RING: &ring::aead::Algorithm = &ring::aead::AES_256_GCM;
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::AeadVector;

    /// From McGrew and Viega, "The Galois/Counter Mode of Operation".
    #[test]
    fn matches_the_vector_of_its_designers() {
        AeadVector {
            key: "feffe9928665731c6d6a8f9467308308feffe9928665731c6d6a8f9467308308",
            nonce: "cafebabefacedbaddecaf888",
            associated_data: "feedfacedeadbeeffeedfacedeadbeefabaddad2",
            plaintext: "d9313225f88406e5a55909c5aff5269a86a7a9531534f7da2e4c303d8a318a72
                        1c3c0c95956809532fcf0e2449a6b525b16aedf5aa0de657ba637b39",
            ciphertext: "522dc1f099567d07f47f37a32a84427d643a8cdcbfe5c0c97598a2bd2555d1aa
                         8cb08e48590dbb3da7b08b1056828838c5f61e6393ba7a0abcc9f662",
            tag: "76fc6ece0f4e1768cddf8853bb2d551b",
        }
        .check::<AesGcm>();
    }
}
