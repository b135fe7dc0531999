//! The stream ciphers that RustCrypto provides. Each keeps its block counter apart from its nonce.

use cipher::{KeyIvInit, StreamCipher};
use zeroize::Zeroizing;

use crate::adapter::{CipherKey, Nonce, UnauthenticatedCipher};

pub type ChaCha8 = Stream<chacha20::ChaCha8>;
pub type ChaCha12 = Stream<chacha20::ChaCha12>;
pub type Salsa8 = Stream<salsa20::Salsa8>;
pub type Salsa12 = Stream<salsa20::Salsa12>;
pub type Salsa20 = Stream<salsa20::Salsa20>;
pub type Hc256 = Stream<hc_256::Hc256>;
pub type Rabbit = Stream<rabbit::Rabbit>;

pub struct Stream<C: KeyIvInit>(Zeroizing<cipher::Key<C>>);

impl<C: KeyIvInit + StreamCipher> UnauthenticatedCipher for Stream<C> {
    type KeySize = C::KeySize;
    type NonceSize = C::IvSize;
    const SUPPORTS_PRECOMPUTATION: bool = true;

    fn new(key: &CipherKey<Self>) -> Self {
        Self(Zeroizing::new(key.clone()))
    }

    fn encrypt(&self, nonce: &Nonce<Self>, text: &mut [u8], _: &mut [u8]) {
        C::new(&self.0, nonce).apply_keystream(text);
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::check_keystream;

    /// The random key of Strömbergson's "Test Vectors for the Stream Cipher ChaCha". Its nonces
    /// have 64 bits; the four zero bytes before them are the high half of its block counter.
    #[test]
    fn chacha_matches_the_published_vectors() {
        check_keystream::<ChaCha8>(
            "c46ec1b18ce8a878725a37e780dfb7351f68ed2e194c79fbc6aebee1a667975d",
            "000000001ada31d5cf688221",
            &[
                (0, "838751b42d8ddd8a3d77f48825a2ba752cf4047cb308a5978ef274973be374c9"),
                (64, "16f2fda170cc18a4b58a2667ed962774af792a6e7f3c77992540711a7a136d7e"),
            ],
        );
        check_keystream::<ChaCha12>(
            "c46ec1b18ce8a878725a37e780dfb7351f68ed2e194c79fbc6aebee1a667975d",
            "000000001ada31d5cf688221",
            &[
                (0, "1482072784bc6d06b4e73bdc118bc0103c7976786ca918e06986aa251f7e9cc1"),
                (64, "d94b116bc1ebdb329b9e4f620db695544a8e3d9b68473d0c975a46ad966ed631"),
            ],
        );
    }

    /// Set 6, vector 3, of the ECRYPT Stream Cipher Project's tests.
    #[test]
    fn salsa_matches_the_estream_vectors() {
        check_keystream::<Salsa8>(
            "0f62b5085bae0154a7fa4da0f34699ec3f92e5388bde3184d72a7dd02376c91c",
            "288ff65dc42b92f9",
            &[
                (0, "36ceb42e23ce2fed61d1a4e5a6e0a600dcca12ce4f1316c175c0bde0825d9097"),
                (131_008, "70abff26a28d19ce894ee592e8cfbe7acd7200ef317c6d7847c31cd3630a87fa"),
            ],
        );
        check_keystream::<Salsa12>(
            "0f62b5085bae0154a7fa4da0f34699ec3f92e5388bde3184d72a7dd02376c91c",
            "288ff65dc42b92f9",
            &[
                (0, "99db33ad11ce0ccb3bfdbf8d0c18160452d014cde989b4c411a559ff7c20a169"),
                (131_008, "0ebf6cc3cbcbe74e6ee807471b492a6739a52f571131a250bcdfa076a26590d7"),
            ],
        );
        check_keystream::<Salsa20>(
            "0f62b5085bae0154a7fa4da0f34699ec3f92e5388bde3184d72a7dd02376c91c",
            "288ff65dc42b92f9",
            &[
                (0, "5e5e71f90199340304abb22a37b6625bf883fb89ce3b21f54a10b81066ef87da"),
                (131_008, "1ba89dbd3f98839728f56791d5b7ce235036de843cccab0390b8b5862f1e4596"),
            ],
        );
    }

    /// The three vectors of Hongjun Wu, its designer.
    #[test]
    fn hc_256_matches_the_published_vectors() {
        check_keystream::<Hc256>(
            "0000000000000000000000000000000000000000000000000000000000000000",
            "0000000000000000000000000000000000000000000000000000000000000000",
            &[(0, "5b078985d8f6f30d42c5c02fa6b6795153f06534801f89f24e74248b720b4818")],
        );
        check_keystream::<Hc256>(
            "0000000000000000000000000000000000000000000000000000000000000000",
            "0100000000000000000000000000000000000000000000000000000000000000",
            &[(0, "afe2a2bf4f17cee9fec2058bd1b18bb15fc042ee712b3101dd501fc60b082a50")],
        );
        check_keystream::<Hc256>(
            "5500000000000000000000000000000000000000000000000000000000000000",
            "0000000000000000000000000000000000000000000000000000000000000000",
            &[(0, "1c404afe4fe25fed958f9ad1ae36c06f88a65a3cc0abe223aeb3902f420ed3a8")],
        );
    }

    /// Set 6, vector 3, of the ECRYPT Stream Cipher Project's tests.
    #[test]
    fn rabbit_matches_the_estream_vector() {
        check_keystream::<Rabbit>(
            "0f62b5085bae0154a7fa4da0f34699ec",
            "288ff65dc42b92f9",
            &[
                (0, "613cb0ba96aff6cacf2a459a102a7f78ca985cf8fdd1474018758e36ae9923f5"),
                (131_008, "79037775e485c71704f308611ad1fe545b77cffd982af1fe0edd3e926931aa54"),
            ],
        );
    }
}
