//! Checks ciphers against published vectors, which are written in hexadecimal.

use crate::adapter::UnauthenticatedCipher;
use crate::aead::Aead;

/// Decodes hexadecimal digits, which white space may separate.
pub fn decode_hex(digits: &str) -> Vec<u8> {
    hex::decode(digits.split_whitespace().collect::<String>()).unwrap()
}

pub fn decode_hex_array<A: for<'a> TryFrom<&'a [u8]>>(digits: &str) -> A {
    A::try_from(&decode_hex(digits)).ok().expect("a vector of the right length")
}

/// Asserts that the keystream contains each of `parts` at its offset.
pub fn check_keystream<B: UnauthenticatedCipher>(key: &str, nonce: &str, parts: &[(usize, &str)]) {
    let cipher = B::new(&decode_hex_array(key));
    for &(offset, part) in parts {
        let expected = decode_hex(part);
        let mut text = vec![0; offset + expected.len()];
        cipher.encrypt(&decode_hex_array(nonce), &mut text, &mut []);
        assert_eq!(text[offset..], expected, "at byte {offset}");
    }
}

pub struct AeadVector<'a> {
    pub key: &'a str,
    pub nonce: &'a str,
    pub associated_data: &'a str,
    pub plaintext: &'a str,
    pub ciphertext: &'a str,
    pub tag: &'a str,
}

impl AeadVector<'_> {
    pub fn check<A: Aead>(&self) {
        let aead = A::new(&decode_hex_array(self.key));
        let mut nonce = A::Nonce::default();
        nonce.as_mut().copy_from_slice(&decode_hex(self.nonce));
        let (associated_data, mut text) =
            (decode_hex(self.associated_data), decode_hex(self.plaintext));

        let tag = aead.encrypt(&nonce, &associated_data, &mut text);
        assert_eq!((&text, &tag[..]), (&decode_hex(self.ciphertext), &decode_hex(self.tag)[..]));
        assert!(aead.decrypt(&nonce, &associated_data, &mut text, &tag));
        assert_eq!(text, decode_hex(self.plaintext));
    }
}
