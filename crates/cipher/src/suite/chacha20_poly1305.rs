//! ChaCha20-Poly1305, as in RFC 8439.

use super::ring_aead::{Algorithm, RingAead};

pub type ChaCha20Poly1305 = RingAead<Rfc8439>;

pub struct Rfc8439;

impl Algorithm for Rfc8439 {
    const RING: &ring::aead::Algorithm = &ring::aead::CHACHA20_POLY1305;
}

#[cfg(test)]
mod tests {
    use chacha20poly1305::{AeadInOut, KeyInit};

    use super::*;
    use crate::aead::Aead;
    use crate::testing::AeadVector;

    /// From Nir and Langley, RFC 8439, section 2.8.2.
    #[test]
    fn matches_the_vector_of_rfc_8439() {
        AeadVector {
            key: "808182838485868788898a8b8c8d8e8f909192939495969798999a9b9c9d9e9f",
            nonce: "070000004041424344454647",
            associated_data: "50515253c0c1c2c3c4c5c6c7",
            plaintext: &hex::encode(
                "Ladies and Gentlemen of the class of '99: If I could offer you only one tip \
                 for the future, sunscreen would be it.",
            ),
            ciphertext: "d31a8d34648e60db7b86afbc53ef7ec2a4aded51296e08fea9e2b5a736ee62d6
                         3dbea45e8ca9671282fafb69da92728b1a71de0a9e060b2905d6a5b67ecd3b36
                         92ddbd7f2d778b8c9803aee328091b58fab324e4fad675945585808b4831d7bc
                         3ff4def08e4b7a9de576d26586cec64b6116",
            tag: "1ae10b594f09e26a7e902ecbd0600691",
        }
        .check::<ChaCha20Poly1305>();
    }

    /// The vector is too short to reach the code that ring runs on a whole flake.
    #[test]
    fn matches_an_independent_implementation_at_every_length() {
        let (key, nonce, associated_data) = ([7; 32], [9; 12], [3; 8]);
        let cipher = ChaCha20Poly1305::new(&key);
        let reference = chacha20poly1305::ChaCha20Poly1305::new(&key.into());
        for length in (0..1100).chain([crate::FLAKE_SIZE]) {
            let mut text: Vec<_> = (0..length).map(|index| index as u8).collect();
            let mut expected = text.clone();
            let tag = reference
                .encrypt_inout_detached(
                    &nonce.into(),
                    &associated_data,
                    expected[..].as_mut().into(),
                )
                .unwrap();
            assert_eq!(
                cipher.encrypt(&nonce, &associated_data, &mut text),
                tag.0,
                "{length} bytes"
            );
            assert_eq!(text, expected);
        }
    }
}
