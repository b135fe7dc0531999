//! AEGIS-256X4 with a 128-bit tag. The output is the same on every CPU.

use aegis::aegis256x4::Aegis256X4;
use zeroize::Zeroizing;

use crate::aead::Aead;
use crate::{Key, Tag};

pub struct Aegis(Zeroizing<Key>);

impl Aead for Aegis {
    type Nonce = [u8; 32];

    fn new(key: &Key) -> Self {
        Self(Zeroizing::new(*key))
    }

    fn encrypt(&self, nonce: &Self::Nonce, associated_data: &[u8], text: &mut [u8]) -> Tag {
        Aegis256X4::new(&self.0, nonce).encrypt_in_place(text, associated_data)
    }

    fn decrypt(
        &self,
        nonce: &Self::Nonce,
        associated_data: &[u8],
        text: &mut [u8],
        tag: &Tag,
    ) -> bool {
        Aegis256X4::new(&self.0, nonce).decrypt_in_place(text, tag, associated_data).is_ok()
    }
}

impl Aegis {
    /// Whether this CPU has the AES instructions that make AEGIS fast and constant-time.
    pub fn has_hardware_support() -> bool {
        cfg_select! {
            any(target_arch = "x86", target_arch = "x86_64") => {
                is_x86_feature_detected!("aes") && is_x86_feature_detected!("avx")
            }
            target_arch = "aarch64" => std::arch::is_aarch64_feature_detected!("aes"),
            _ => false,
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::AeadVector;

    /// From Denis and Lucas, "The AEGIS Family of Authenticated Encryption Algorithms".
    #[test]
    fn matches_the_vectors_of_the_cfrg_specification() {
        let empty = AeadVector {
            key: "000102030405060708090a0b0c0d0e0f101112131415161718191a1b1c1d1e1f",
            nonce: "101112131415161718191a1b1c1d1e1f202122232425262728292a2b2c2d2e2f",
            associated_data: "",
            plaintext: "",
            ciphertext: "",
            tag: "3b7fee6cee7bf17888ad11ed2397beb4",
        };
        empty.check::<Aegis>();
        AeadVector {
            associated_data: "0102030401020304",
            plaintext: &"04050607".repeat(30),
            ciphertext: "bfc2085b7e8017da99b0b6d646ae4d01f4ba8f2e7dfca1d759ae48a135139b9a
                         aac6b4f5db810d426be1fdaff4e1454153a34b11da78ed7e418ee2ee9853042e
                         95536aecbb694cea1b16a478eb0d4d1bf6509b1ce652a45af58e0e46ffccfa2d
                         0426e702391d2ff5813808b81748a490dd656465fed61f09",
            tag: "b63b611b13975e2f3dc3cb6c2397bfcd",
            ..empty
        }
        .check::<Aegis>();
    }
}
