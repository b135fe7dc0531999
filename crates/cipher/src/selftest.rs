//! Known-answer tests for the AES-based ciphers, which run before each cipher's first use.
//!
//! A CPU can advertise instructions that it implements incorrectly, as QEMU 7.2 does 256-bit VAES.
//! A cipher that uses them still decrypts its own output, so no other check would detect the fault.

use std::sync::OnceLock;

use crate::adapter::EncryptThenMac;
use crate::suite::{ScalarAegis, ScalarAesCtr};
use crate::{Batched, Cipher, CipherId, FLAKE_SIZE, Key, Message, Tag};

/// The two ciphers without a fallback use no VAES under QEMU 7.2.
static TESTS: [KnownAnswerTest; 4] = [
    KnownAnswerTest::new(
        "aegis-256x",
        0xf50a9568d296fd8614607805fd3af7f2,
        Some(&Batched::<ScalarAegis>::CIPHER),
    ),
    KnownAnswerTest::new(
        "aes-256-ctr",
        0x56118cc2017e1de4611d5778314a4b35,
        Some(&Batched::<EncryptThenMac<ScalarAesCtr>>::CIPHER),
    ),
    KnownAnswerTest::new("aes-256-xts", 0x410831d12a40e896bd2b29e185a7419b, None),
    KnownAnswerTest::new("aes-256-gcm", 0xa1a6b90288d34686dc97adec1d56400e, None),
];

struct KnownAnswerTest {
    name: &'static str,
    /// The result of [`compute_digest`] on a correct CPU.
    expected_digest: u128,
    /// The same cipher without vector AES instructions.
    fallback: Option<&'static dyn Cipher>,
}

impl KnownAnswerTest {
    const fn new(
        name: &'static str,
        expected_digest: u128,
        fallback: Option<&'static dyn Cipher>,
    ) -> Self {
        Self { name, expected_digest, fallback }
    }

    /// Tests `primary`, and then the fallback.
    fn select(&self, primary: &'static dyn Cipher) -> Implementation {
        let passes = |cipher: &dyn Cipher| compute_digest(cipher) == Some(self.expected_digest);
        if passes(primary) {
            return Implementation::Primary;
        }
        self.fallback
            .filter(|fallback| passes(*fallback))
            .map_or(Implementation::Unavailable, Implementation::Fallback)
    }
}

/// The implementation of a cipher that passes its test on this CPU.
#[derive(Clone, Copy)]
pub enum Implementation {
    Primary,
    Fallback(&'static dyn Cipher),
    Unavailable,
}

/// Runs the test of `id`, if it has one, on the first call, and caches the result.
pub fn select_implementation(id: CipherId, primary: &'static dyn Cipher) -> Implementation {
    static SELECTIONS: [OnceLock<Implementation>; CipherId::NUMBER_LIMIT] =
        [const { OnceLock::new() }; _];
    *SELECTIONS[usize::from(id.number())].get_or_init(|| {
        let test = TESTS.iter().find(|test| test.name == id.name());
        test.map_or(Implementation::Primary, |test| test.select(primary))
    })
}

/// Returns the digest of one sealed flake, or `None` if the flake does not open. Published vectors
/// are too short to reach the widest SIMD code.
fn compute_digest(cipher: &dyn Cipher) -> Option<u128> {
    let key: Key = std::array::from_fn(|index| index as u8);
    let plain: [u8; FLAKE_SIZE] = std::array::from_fn(|index| (index % 251) as u8);
    let (text, expansion) = (&mut plain.clone(), &mut []);
    let mut batch = [Message { count: 1, address: 2, text, expansion, tag: Tag::default() }];
    cipher.seal(&key, &mut batch);
    let mut digest = [0; 16];
    let mut hasher = blake3::Hasher::new();
    hasher.update(batch[0].text).update(&batch[0].tag).finalize_xof().fill(&mut digest);
    let round_trips = cipher.open(&key, &mut batch).is_empty() && *batch[0].text == plain;
    round_trips.then_some(u128::from_be_bytes(digest))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_cipher_and_each_fallback_passes_its_known_answer_test() {
        for test in &TESTS {
            let chosen = test.name.parse::<CipherId>().unwrap().cipher();
            for cipher in test.fallback.into_iter().chain([chosen]) {
                assert_eq!(compute_digest(cipher), Some(test.expected_digest), "{}", test.name);
            }
        }
    }

    #[test]
    fn a_wrong_implementation_that_round_trips_is_never_selected() {
        let wrong = CipherId::CHACHA20_POLY1305.cipher();
        for test in &TESTS {
            let selection = test.select(wrong);
            assert!(matches!(
                (selection, test.fallback),
                (Implementation::Fallback(_), Some(_)) | (Implementation::Unavailable, None)
            ));
            let with_wrong_fallback = KnownAnswerTest { fallback: Some(wrong), ..*test };
            assert!(matches!(with_wrong_fallback.select(wrong), Implementation::Unavailable));
        }
    }
}
