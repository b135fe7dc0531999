//! Keyslots. Each holds a key that is wrapped for a public key, so an owner can give a new key to
//! every keyslot without its credential. A passphrase or recovery key protects the private key; a
//! recipient stores its own.

use std::sync::Arc;

use borsh::{BorshDeserialize, BorshSerialize};
use hpke::aead::ChaCha20Poly1305;
use hpke::kdf::HkdfSha256;
use hpke::kem::X25519HkdfSha256 as X25519;
use hpke::rand_core::{Infallible, TryCryptoRng, TryRng};
use hpke::{Deserializable, Kem, OpModeR, OpModeS, Serializable};
use zeroize::Zeroizing;

use super::kdf::KdfParams;
use crate::keys::keycount::KeycountStore;
use crate::keys::keyring::{CipherMetadata, Keyring, Purpose};
use crate::keys::secret::Key;
use crate::{Error, Platform, Result};
use sluicebox_cipher::Secret;

const HPKE_INFO: &[u8] = b"sluicebox keyslot 1";
const ENCAPSULATION_SIZE: usize = 32;

/// Encrypts keys for recipients, whose public keys are opaque strings to this crate.
pub trait KeyWrapper {
    /// Encrypts `key` so that only `recipient` can decrypt it.
    fn wrap(&self, recipient: &str, key: &[u8]) -> Result<Vec<u8>>;
}

/// The seed of a keyslot's key pair, encrypted under a key derived from a passphrase.
#[derive(Clone, BorshSerialize, BorshDeserialize)]
pub(super) struct EncryptedSeed {
    pub kdf_params: KdfParams,
    entry: CipherMetadata,
    sealed_seed: [u8; Key::SIZE],
}

impl EncryptedSeed {
    /// Generates a seed, and encrypts it under `derived_key`, the output of `kdf_params` for the
    /// passphrase. Also returns the seed.
    pub fn new(
        kdf_params: KdfParams,
        derived_key: Key,
        platform: &Arc<dyn Platform>,
    ) -> (Self, Key) {
        let seed = Key::random(&**platform);
        let mut sealed_seed = *seed.bytes();
        let entry = Keyring::with_single_key(platform, derived_key).seal_metadata(
            Purpose::Keyslot,
            &mut KeycountStore::default(),
            0,
            &mut sealed_seed,
        );
        (Self { kdf_params, entry, sealed_seed }, seed)
    }

    /// Returns the seed, or `None` if `derived_key` comes from a wrong passphrase.
    pub fn open(&self, derived_key: Key, platform: &Arc<dyn Platform>) -> Option<Key> {
        let (keyring, mut seed) =
            (Keyring::with_single_key(platform, derived_key), Secret::copy_of(&self.sealed_seed));
        keyring.open_metadata(Purpose::Keyslot, &self.entry, 0, &mut seed).then_some(())?;
        borsh::from_slice(&seed).ok()
    }
}

/// How a keyslot's private key is protected.
#[derive(Clone, BorshSerialize, BorshDeserialize)]
pub(super) enum KeyslotProtection {
    /// The seed is encrypted under a passphrase.
    Passphrase(EncryptedSeed),
    /// The seed is the hash of a recovery key.
    Recovery,
    /// The private key is stored outside the volume.
    Recipient,
}

/// The public part of a keyslot.
#[derive(Clone, BorshSerialize, BorshDeserialize)]
pub(super) struct Keyslot {
    /// The label, which is unique case-insensitively.
    pub label: String,
    /// For a tenant's keyslot, the id of the region that it opens.
    pub region: Option<u64>,
    pub protection: KeyslotProtection,
    /// The volume key or the region key, encrypted for the keyslot's public key.
    pub wrapped_key: Vec<u8>,
}

impl Keyslot {
    pub fn kdf_params(&self) -> Option<KdfParams> {
        match &self.protection {
            KeyslotProtection::Passphrase(encrypted_seed) => Some(encrypted_seed.kdf_params),
            KeyslotProtection::Recovery | KeyslotProtection::Recipient => None,
        }
    }

    /// Decrypts `wrapped_key` with the key pair derived from `seed`.
    pub fn unwrap_key(&self, seed: &Key) -> Option<Key> {
        let (encapsulation, sealed) = self.wrapped_key.split_at_checked(ENCAPSULATION_SIZE)?;
        let key = hpke::single_shot_open::<ChaCha20Poly1305, HkdfSha256, X25519>(
            &OpModeR::Base,
            &X25519::derive_keypair(seed.bytes()).0,
            &Deserializable::from_bytes(encapsulation).ok()?,
            HPKE_INFO,
            sealed,
            &[],
        );
        borsh::from_slice(&Zeroizing::new(key.ok()?)).ok()
    }
}

/// A keyslot's public key. It is stored in the owners' secret section.
#[derive(Clone, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub(super) enum KeyslotPublicKey {
    X25519([u8; 32]),
    Recipient(String),
}

impl KeyslotPublicKey {
    pub fn from_seed(seed: &Key) -> Self {
        Self::X25519(X25519::derive_keypair(seed.bytes()).1.to_bytes().into())
    }

    /// Encrypts `key` for this public key. `key_wrapper` is required only for a recipient.
    pub fn wrap(
        &self,
        key: &Key,
        key_wrapper: Option<&dyn KeyWrapper>,
        platform: &dyn Platform,
    ) -> Result<Vec<u8>> {
        let public = match self {
            Self::X25519(public) => public,
            Self::Recipient(recipient) => {
                return key_wrapper
                    .expect("a recipient requires a key_wrapper")
                    .wrap(recipient, key.bytes());
            }
        };
        let sealed = Deserializable::from_bytes(public).and_then(|public| {
            hpke::single_shot_seal_with_rng::<ChaCha20Poly1305, HkdfSha256, X25519>(
                &OpModeS::Base,
                &public,
                HPKE_INFO,
                key.bytes(),
                &[],
                &mut PlatformRng(platform),
            )
        });
        let (encapsulation, sealed) =
            sealed.map_err(|_| Error::Damaged("a keyslot's public key is not valid".into()))?;
        Ok([&encapsulation.to_bytes()[..], &sealed].concat())
    }
}

/// Generates HPKE's ephemeral key directly from the platform, so that no RNG seed remains in
/// memory.
struct PlatformRng<'a>(&'a dyn Platform);

impl TryRng for PlatformRng<'_> {
    type Error = Infallible;

    fn try_next_u32(&mut self) -> Result<u32, Infallible> {
        Ok(u32::from_le_bytes(self.0.random()))
    }

    fn try_next_u64(&mut self) -> Result<u64, Infallible> {
        Ok(u64::from_le_bytes(self.0.random()))
    }

    fn try_fill_bytes(&mut self, bytes: &mut [u8]) -> Result<(), Infallible> {
        self.0.fill_random(bytes);
        Ok(())
    }
}

impl TryCryptoRng for PlatformRng<'_> {}
