//! A volume's identity: a signing key that only its owners hold. The UUID is a hash of the public
//! key.
//!
//! Anyone can encrypt a header to a keyslot's public key, but only an owner can sign a header for a
//! given UUID.

use std::fmt;

use borsh::{BorshDeserialize, BorshSerialize};
use ed25519_dalek::{Signature, Signer, SigningKey, VerifyingKey};
use uuid::{Builder, Uuid};

use crate::Platform;
use crate::keys::secret::Key;

/// The key that signs a volume's headers.
#[derive(Clone, BorshSerialize, BorshDeserialize)]
pub struct HeaderSigningKey(Key);

impl HeaderSigningKey {
    /// Generates a signing key, and so a new UUID.
    pub fn random(platform: &dyn Platform) -> Self {
        Self(Key::random(platform))
    }

    /// The UUID of the volume that this key signs for.
    pub fn uuid(&self) -> Uuid {
        derive_uuid(SigningKey::from_bytes(self.0.bytes()).verifying_key().as_bytes())
    }

    /// Returns the Ed25519 verifying key, and the signature of `message`.
    pub fn sign(&self, message: &[u8]) -> ([u8; 32], [u8; 64]) {
        let key = SigningKey::from_bytes(self.0.bytes());
        (key.verifying_key().to_bytes(), key.sign(message).to_bytes())
    }
}

impl fmt::Debug for HeaderSigningKey {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(formatter, "HeaderSigningKey({})", self.uuid())
    }
}

/// An Ed25519 verifying key and a signature.
pub(super) type HeaderSignature = ([u8; 32], [u8; 64]);

/// Whether the signature is valid for `message`, and its verifying key hashes to `uuid`.
pub(super) fn verify_signature(
    uuid: Uuid,
    message: &[u8],
    (verifying_key, signature): &HeaderSignature,
) -> bool {
    uuid == derive_uuid(verifying_key)
        && VerifyingKey::from_bytes(verifying_key)
            .and_then(|key| key.verify_strict(message, &Signature::from_bytes(signature)))
            .is_ok()
}

fn derive_uuid(verifying_key: &[u8; 32]) -> Uuid {
    let hash = blake3::derive_key("sluicebox uuid 1", verifying_key);
    Builder::from_custom_bytes(*hash.first_chunk().expect("a hash has 32 bytes")).into_uuid()
}
