//! Recovery keys: they have enough entropy to need no Argon2id, and are short enough to type.

use zeroize::Zeroizing;

use crate::Platform;
use crate::keys::secret::Key;
use sluicebox_cipher::Secret;

const KEY_SIZE: usize = 24;
/// The number of digits between two dashes.
const GROUP_DIGITS: usize = 6;

/// A randomly generated key of 192 bits.
pub struct RecoveryKey(Secret);

impl RecoveryKey {
    /// Generates a recovery key.
    pub fn random(platform: &dyn Platform) -> Self {
        let mut bytes = Secret::zeroed(KEY_SIZE);
        platform.fill_random(&mut bytes);
        Self(bytes)
    }

    /// The key as groups of hexadecimal digits separated by dashes. The user enters it as a
    /// passphrase.
    pub fn text(&self) -> Secret {
        let mut text =
            Secret::copy_of(&[b'-'; 2 * KEY_SIZE / GROUP_DIGITS * (GROUP_DIGITS + 1) - 1]);
        for (bytes, group) in self.0.chunks(GROUP_DIGITS / 2).zip(text.chunks_mut(GROUP_DIGITS + 1))
        {
            hex::encode_to_slice(bytes, &mut group[..GROUP_DIGITS])
                .expect("a byte takes two digits");
        }
        text
    }

    /// Parses `text`, ignoring letter case, dashes and whitespace.
    pub(super) fn parse(text: &[u8]) -> Option<Self> {
        let mut input = text.iter().filter(|&&byte| byte != b'-' && !byte.is_ascii_whitespace());
        let (mut digits, mut bytes) = (Secret::zeroed(2 * KEY_SIZE), Secret::zeroed(KEY_SIZE));
        digits.iter_mut().try_for_each(|digit| input.next().map(|byte| *digit = *byte))?;
        hex::decode_to_slice(&*digits, &mut bytes).ok()?;
        input.next().is_none().then_some(Self(bytes))
    }

    pub(super) fn derive_seed(&self) -> Key {
        let seed = Zeroizing::new(blake3::derive_key("sluicebox recovery key 1", &self.0));
        borsh::from_slice(&*seed).expect("a hash is as long as a key")
    }
}
