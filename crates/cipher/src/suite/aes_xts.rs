//! XTS-AES-256, as in IEEE 1619. The tweak is the count, so an overwrite never repeats a block.

use aes::Aes256;
use cipher::KeyInit;
use cipher::consts::{U4, U32, U64};
use xts_mode::{Xts128, get_tweak_default};

use crate::adapter::{CipherKey, Nonce, UnauthenticatedCipher};

pub struct AesXts(Xts128<Aes256>);

impl UnauthenticatedCipher for AesXts {
    type KeySize = U64;
    type NonceSize = U4;

    fn new(key: &CipherKey<Self>) -> Self {
        let (data_key, tweak_key) = key.split_ref::<U32>();
        Self(Xts128::new(Aes256::new(data_key), Aes256::new(tweak_key)))
    }

    fn encrypt(&self, count: &Nonce<Self>, text: &mut [u8], _: &mut [u8]) {
        self.0.encrypt_sector(text, compute_tweak(count));
    }

    fn decrypt(&self, count: &Nonce<Self>, text: &mut [u8], _: &[u8]) -> bool {
        self.0.decrypt_sector(text, compute_tweak(count));
        true
    }
}

fn compute_tweak(count: &Nonce<AesXts>) -> aes::Block {
    get_tweak_default(u32::from_le_bytes(count.0).into())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{decode_hex, decode_hex_array};

    /// From IEEE 1619-2007, annex B, vector 10.
    #[test]
    fn matches_the_vector_of_ieee_1619() {
        let cipher = AesXts::new(&decode_hex_array(
            "2718281828459045235360287471352662497757247093699959574966967627
             3141592653589793238462643383279502884197169399375105820974944592",
        ));
        let ciphertext = decode_hex(
            "1c3b3a102f770386e4836c99e370cf9bea00803f5e482357a4ae12d414a3e63b
             5d31e276f8fe4a8d66b317f9ac683f44680a86ac35adfc3345befecb4bb188fd
             5776926c49a3095eb108fd1098baec70aaa66999a72a82f27d848b21d4a741b0
             c5cd4d5fff9dac89aeba122961d03a757123e9870f8acf1000020887891429ca
             2a3e7a7d7df7b10355165c8b9a6d0a7de8b062c4500dc4cd120c0f7418dae3d0
             b5781c34803fa75421c790dfe1de1834f280d7667b327f6c8cd7557e12ac3a0f
             93ec05c52e0493ef31a12d3d9260f79a289d6a379bc70c50841473d1a8cc81ec
             583e9645e07b8d9670655ba5bbcfecc6dc3966380ad8fecb17b6ba02469a020a
             84e18e8f84252070c13e9f1f289be54fbc481457778f616015e1327a02b140f1
             505eb309326d68378f8374595c849d84f4c333ec4423885143cb47bd71c5edae
             9be69a2ffeceb1bec9de244fbe15992b11b77c040f12bd8f6a975a44a0f90c29
             a9abc3d4d893927284c58754cce294529f8614dcd2aba991925fedc4ae74ffac
             6e333b93eb4aff0479da9a410e4450e0dd7ae4c6e2910900575da401fc07059f
             645e8b7e9bfdef33943054ff84011493c27b3429eaedb4ed5376441a77ed4385
             1ad77f16f541dfd269d50d6a5f14fb0aab1cbb4c1550be97f7ab4066193c4caa
             773dad38014bd2092fa755c824bb5e54c4f36ffda9fcea70b9c6e693e148c151",
        );
        let (count, plaintext) =
            (decode_hex_array("ff000000"), Vec::from_iter((0..=255).chain(0..=255)));

        let mut text = plaintext.clone();
        cipher.encrypt(&count, &mut text, &mut []);
        assert_eq!(text, ciphertext);
        assert!(cipher.decrypt(&count, &mut text, &[]));
        assert_eq!(text, plaintext);
    }
}
