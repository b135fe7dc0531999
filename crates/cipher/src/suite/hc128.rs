//! HC-128, whose maintained implementation has the form of a random number generator.

use cipher::consts::U16;
use rand_core::{Rng, SeedableRng};
use rand_hc::Hc128Rng;
use zeroize::Zeroizing;

use crate::adapter::{CipherKey, Nonce, UnauthenticatedCipher, xor};

pub struct Hc128(Zeroizing<CipherKey<Self>>);

impl UnauthenticatedCipher for Hc128 {
    type KeySize = U16;
    type NonceSize = U16;
    const SUPPORTS_PRECOMPUTATION: bool = true;

    fn new(key: &CipherKey<Self>) -> Self {
        Self(Zeroizing::new(*key))
    }

    fn encrypt(&self, nonce: &Nonce<Self>, text: &mut [u8], _: &mut [u8]) {
        let mut generator = Hc128Rng::from_seed(self.0.concat(*nonce).into());
        // A whole number of words, because the generator discards the rest of a partly used word.
        let mut keystream = Zeroizing::new([0; 256]);
        for chunk in text.chunks_mut(keystream.len()) {
            generator.fill_bytes(&mut *keystream);
            xor(chunk, &*keystream);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::check_keystream;

    /// Set 6, vector 3, of the ECRYPT Stream Cipher Project's tests.
    #[test]
    fn matches_the_estream_vector() {
        check_keystream::<Hc128>(
            "0f62b5085bae0154a7fa4da0f34699ec",
            "288ff65dc42b92f960c72e95fc63ca31",
            &[
                (0, "1cd8aeddfe52e217e835d0b7e84e2922d04b1adbca53c4522b1aa604c42856a9"),
                (131_008, "43ef1adfe8265c46ff7fba43b78f899f22c3b9f069b786982145d601627cdc49"),
            ],
        );
    }
}
