//! The stored form of the header.
//!
//! Owners sign the *signed payload*: the public header, a secret section for the owners, and one
//! for the tenants of each region. A tenant copies the signed payload unchanged, and writes only
//! the counter history.

use std::collections::BTreeMap;
use std::sync::Arc;

use borsh::{BorshDeserialize, BorshSerialize};
use uuid::Uuid;

use super::keyslot::Keyslot;
use super::signing_key::{HeaderSignature, verify_signature};
use super::{Digest, Header, PublicHeader, Role, Secrets, digest, encode};
use crate::keys::keycount::KeycountStore;
use crate::keys::keyring::{CipherMetadata, Keyring, Purpose};
use crate::keys::secret::Key;
use crate::{Error, InvalidField, Platform, Result};
use sluicebox_cipher::Secret;

/// The type of an encrypted blob. It is the associated data, so a blob cannot be substituted for
/// one of another type.
#[derive(Clone, Copy)]
pub(super) enum BlobKind {
    SecretSection = 0,
    CounterHistory = 1,
    KeyChangeRequest = 2,
}

/// A Borsh value that is encrypted under a single key.
#[derive(Clone, BorshSerialize, BorshDeserialize)]
pub(super) struct EncryptedBlob {
    entry: CipherMetadata,
    text: Vec<u8>,
}

impl EncryptedBlob {
    pub fn seal(
        kind: BlobKind,
        value: &impl BorshSerialize,
        key: &Key,
        platform: &Arc<dyn Platform>,
    ) -> Self {
        let mut text =
            Secret::zeroed(borsh::object_length(value).expect("a header is smaller than 4 GiB"));
        borsh::to_writer(&mut text[..], value).expect("the buffer has the measured length");
        let entry = Keyring::with_single_key(platform, key.clone()).seal_metadata(
            Purpose::Header,
            &mut KeycountStore::default(),
            kind as u64,
            &mut text,
        );
        Self { entry, text: text.to_vec() }
    }

    /// Returns `None` if the blob fails authentication or decoding.
    pub fn open<T: BorshDeserialize>(
        &self,
        kind: BlobKind,
        key: &Key,
        platform: &Arc<dyn Platform>,
    ) -> Option<T> {
        let mut text = Secret::copy_of(&self.text);
        let keyring = Keyring::with_single_key(platform, key.clone());
        keyring.open_metadata(Purpose::Header, &self.entry, kind as u64, &mut text).then_some(())?;
        borsh::from_slice(&text).ok()
    }
}

/// A header whose secrets are encrypted.
#[derive(Clone, BorshSerialize, BorshDeserialize)]
pub struct SealedHeader {
    /// The unencrypted fields.
    pub public: PublicHeader,
    owners: EncryptedBlob,
    /// The tenants' secret sections, by region id.
    tenants: BTreeMap<u64, EncryptedBlob>,
    signature: HeaderSignature,
    counter_history: EncryptedBlob,
}

impl SealedHeader {
    /// Whether an owner of the volume with this header's UUID signed the payload. It needs no key.
    pub(super) fn verify_signature(&self) -> bool {
        let signed_payload = encode_signed_payload(&self.public, &self.owners, &self.tenants);
        verify_signature(Uuid::from_bytes(self.public.uuid), &signed_payload, &self.signature)
    }

    /// Decrypts and validates the secrets with `key`, the key that `slot` wraps. The caller has
    /// verified the signature.
    pub(super) fn open(
        &self,
        slot: &Keyslot,
        key: &Key,
        platform: &Arc<dyn Platform>,
    ) -> Result<Header> {
        let header = self.decrypt(slot, key, platform).ok_or_else(create_authentication_error)?;
        header.validate_secrets().map_err(InvalidField::into_damaged_header)?;
        Ok(header)
    }

    /// Returns `None` if a section fails authentication or belongs to another public header.
    fn decrypt(&self, slot: &Keyslot, key: &Key, platform: &Arc<dyn Platform>) -> Option<Header> {
        let (public_digest, secrets, role): (Digest, Secrets, _) = match slot.region {
            None => {
                let (digest, secrets, signing_key, keyslot_table) =
                    self.owners.open(BlobKind::SecretSection, key, platform)?;
                (digest, secrets, Role::Owner { signing_key, keyslot_table })
            }
            Some(region) => {
                let (digest, secrets) =
                    self.tenants.get(&region)?.open(BlobKind::SecretSection, key, platform)?;
                (digest, secrets, Role::Tenant { region, sealed: Arc::new(self.clone()) })
            }
        };
        // The digest prevents moving a secret section into a header that someone else has signed.
        if public_digest != digest(&encode(&self.public)) {
            return None;
        }
        let counter_history =
            self.counter_history.open(BlobKind::CounterHistory, &secrets.counter_key, platform)?;
        Some(Header {
            public: self.public.clone(),
            secrets,
            shares: Vec::new(),
            role,
            counter_history,
            opened_by: slot.label.clone(),
            has_public_key_mismatch: false,
        })
    }
}

pub(super) fn create_authentication_error() -> Error {
    Error::Damaged("the key is right, but the header is not authentic".into())
}

fn encode_signed_payload(
    public: &PublicHeader,
    owners: &EncryptedBlob,
    tenants: &BTreeMap<u64, EncryptedBlob>,
) -> Vec<u8> {
    encode(&(public, owners, tenants))
}

impl Header {
    fn validate_secrets(&self) -> Result<(), InvalidField> {
        if let Role::Owner { keyslot_table, .. } = &self.role {
            keyslot_table.validate(&self.public)?;
        }
        self.validate_keys()?;
        self.counter_history.validate()
    }

    /// Opens `other`, another header of the same volume, if it has the same volume key.
    pub fn open_other(&self, other: &SealedHeader, platform: &Arc<dyn Platform>) -> Option<Self> {
        let slot = other.public.keyslots.iter().find(|slot| slot.region.is_none())?;
        other.verify_signature().then_some(())?;
        other.open(slot, &self.keyslot_table().ok()?.volume_key, platform).ok()
    }

    /// Encrypts and signs the header. For a tenant, only changes to the counter history are kept.
    pub fn seal(&self, platform: &Arc<dyn Platform>) -> SealedHeader {
        let counter_history = EncryptedBlob::seal(
            BlobKind::CounterHistory,
            &self.counter_history,
            &self.secrets.counter_key,
            platform,
        );
        let (signing_key, keyslot_table) = match &self.role {
            Role::Owner { signing_key, keyslot_table } => (signing_key, keyslot_table),
            Role::Tenant { sealed, .. } => {
                return SealedHeader { counter_history, ..(**sealed).clone() };
            }
        };
        let public_digest = digest(&encode(&self.public));
        let contents = (public_digest, &self.secrets, signing_key, keyslot_table);
        let owners = EncryptedBlob::seal(
            BlobKind::SecretSection,
            &contents,
            &keyslot_table.volume_key,
            platform,
        );
        let mut tenants = BTreeMap::new();
        for region in &self.public.regions {
            let Some(key) = keyslot_table.region_keys.get(&region.id) else { continue };
            let (mut secrets, generations) =
                (self.secrets.clone(), self.list_required_generations(region));
            secrets.keys.retain(|generation, _| generations.contains(generation));
            let contents = (public_digest, secrets);
            tenants.insert(
                region.id,
                EncryptedBlob::seal(BlobKind::SecretSection, &contents, key, platform),
            );
        }
        let signature = signing_key.sign(&encode_signed_payload(&self.public, &owners, &tenants));
        SealedHeader { public: self.public.clone(), owners, tenants, signature, counter_history }
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::SystemPlatform;
    use crate::header::copies::HeaderCopy;
    use crate::header::creation::{FormatOptions, add_region, create_header};
    use crate::header::kdf::Kdf;
    use crate::header::key_manager::KeyManager;
    use crate::header::keyslot::KeyWrapper;
    use crate::header::keyslot::KeyslotPublicKey;
    use crate::header::keyslot_table::NewKey;
    use crate::header::recovery_key::RecoveryKey;
    use crate::header::signing_key::HeaderSigningKey;
    use crate::header::unlocker::Identity;
    use crate::header::unlocker::{Credential, KeyslotUnlocker};
    use crate::units::{FLAKE_SIZE, NUGGET_SIZE};

    fn create_platform() -> Arc<dyn Platform> {
        Arc::new(SystemPlatform { host: String::new(), memory: 1 << 30 })
    }

    /// Returns a header with an owner and two tenants. Each passphrase equals its keyslot's label.
    fn create_shared_header() -> Header {
        let (platform, kdf) = (create_platform(), Kdf::new(32 << 10, 1).unwrap());
        let options = FormatOptions::new(HeaderSigningKey::random(&*platform), NUGGET_SIZE, kdf);
        let mut header = create_header(&options, false, b"first", &platform).unwrap();
        for name in ["left", "right"] {
            add_region(&mut header, name, NUGGET_SIZE, options.cipher, &*platform).unwrap();
            let ((keyslot_table, public), key) =
                (header.get_keyslots_mut().unwrap(), NewKey::Passphrase(name.as_bytes(), kdf));
            keyslot_table.add(public, (name, Some(name)), key, None, &platform).unwrap();
        }
        header
    }

    fn open(sealed: &SealedHeader, passphrase: &str) -> Result<Header> {
        let platform = create_platform();
        let mut unlocker =
            KeyslotUnlocker::new(Credential::Passphrase(passphrase.as_bytes()), &platform);
        unlocker.open(sealed).ok_or(unlocker.failure)
    }

    #[test]
    fn a_tenant_gets_the_key_of_no_other_region() {
        let header = create_shared_header();
        let other = open(&header.seal(&create_platform()), "left").unwrap();
        for region in &header.public.regions {
            let has_key = other.secrets.keys.contains_key(&region.main.generation);
            assert_eq!(has_key, region.name == "left");
        }
    }

    #[test]
    fn keyslots_with_the_same_cost_share_a_salt() {
        let slots = create_shared_header().public.keyslots;
        assert!(slots.iter().all(|slot| slot.kdf_params() == slots[0].kdf_params()));
    }

    #[test]
    fn only_an_owner_can_change_or_sign_the_payload() {
        let sealed = create_shared_header().seal(&create_platform());
        let forger = HeaderSigningKey::random(&*create_platform());
        let sign = |it: &mut SealedHeader| {
            it.signature = forger.sign(&encode_signed_payload(&it.public, &it.owners, &it.tenants));
        };
        let forgeries: [&dyn Fn(&mut SealedHeader); 4] = [
            &|it| it.public.regions[0].main.generation = it.public.regions[1].main.generation,
            &|it| drop(it.tenants.pop_first()),
            &sign,
            &|it| {
                it.public.uuid = forger.uuid().into_bytes();
                sign(it);
            },
        ];
        for forge in forgeries {
            let mut forged = sealed.clone();
            forge(&mut forged);
            for key in ["first", "right"] {
                assert!(matches!(open(&forged, key), Err(Error::Damaged(_))));
            }
        }
    }

    /// A wrapped key is the recipient's name followed by the plaintext key.
    struct MockKeyWrapper(&'static str);

    impl KeyWrapper for MockKeyWrapper {
        fn wrap(&self, recipient: &str, key: &[u8]) -> Result<Vec<u8>> {
            Ok([recipient.as_bytes(), key].concat())
        }
    }

    impl Identity for MockKeyWrapper {
        fn unwrap(&self, wrapped_key: &[u8]) -> Result<Option<Secret>> {
            Ok(wrapped_key.strip_prefix(self.0.as_bytes()).map(Secret::copy_of))
        }
    }

    #[test]
    fn a_signed_header_outside_the_limits_is_rejected_with_the_field_name() {
        type Edit = fn(&mut Header);
        let cases: [(&str, Edit); _] = [
            ("region_count is 40, expected 1 to 32", |it| {
                it.public.regions.resize(40, it.public.regions[0].clone());
            }),
            ("geometry.nugget_count is 0", |it| it.public.geometry.nugget_count = 0),
            ("geometry.extent_count is 0", |it| it.public.geometry.extent_count = 0),
            ("geometry.journal_config.record_pairs is 0", |it| {
                it.public.geometry.journal_config.record_pairs = 0;
            }),
            ("nugget_ranges[1].start is 0", |it| {
                it.public.regions[1].main.nugget_map.0[0].start = 0
            }),
            ("nugget_ranges[2].nugget_count is 4294967295", |it| {
                it.public.regions[2].main.nugget_map.0[0].nugget_count = u32::MAX;
            }),
            ("regions[1].size is 100", |it| it.public.regions[1].size = 100),
            (r#"regions[1].name is "a\n""#, |it| it.public.regions[1].name = "a\n".into()),
            ("regions[2].replicas[0].cipher is 99", |it| it.public.regions[2].main.cipher = 99),
            (r#"keyslots[1].label is "FIRST""#, |it| it.public.keyslots[1].label = "FIRST".into()),
            ("keyslots[1].region is 99", |it| it.public.keyslots[1].region = Some(99)),
            ("keyslot_bytes is", |it| it.public.keyslots[1].wrapped_key.resize(200 << 10, 0)),
            ("keyslots[1].has_recipient_key is true", |it| {
                it.get_keyslots_mut().unwrap().0.keyslot_metadata[1].public_key =
                    KeyslotPublicKey::Recipient("plugin".into());
            }),
            ("is_rekeying is true", |it| it.public.rekey = Some(1)),
            ("is_rekeying is false", |it| {
                let generation = it.generate_key(&*create_platform());
                it.public.regions[0].main.previous_generations.push(generation);
            }),
            ("metadata_key_count is 2", |it| _ = it.generate_key(&*create_platform())),
            ("previous_counter_key_count is 1", |it| {
                it.secrets.previous_counter_keys.push(it.secrets.counter_key.clone());
            }),
            ("generation is 3", |it| it.public.regions[1].main.generation = 3),
            ("metadata_generation is 2", |it| it.secrets.metadata_generation = 2),
        ];
        for (expected, edit) in cases {
            let mut header = create_shared_header();
            edit(&mut header);
            let bytes = HeaderCopy::new(header.seal(&create_platform())).unwrap().encode_over(None);
            let decoded = HeaderCopy::decode(|block, buffer| {
                buffer.copy_from_slice(&bytes[block * FLAKE_SIZE..][..buffer.len()]);
                Ok(())
            });
            let Err(Error::Damaged(message)) = decoded.and_then(|copy| open(&copy.header, "first"))
            else {
                panic!("no Damaged error for {expected}");
            };
            assert!(message.starts_with(&format!("invalid header: {expected}")), "{message}");
        }
    }

    #[test]
    fn an_oversized_header_is_an_error() {
        let mut sealed = create_shared_header().seal(&create_platform());
        sealed.owners.text.resize(256 << 10, 0);
        assert!(matches!(HeaderCopy::new(sealed), Err(Error::Damaged(_))));
    }

    #[test]
    fn rewrap_fails_if_the_callers_public_key_was_replaced() {
        let (mut header, platform) = (create_shared_header(), create_platform());
        let recovery = RecoveryKey::random(&*platform);
        let (keyslot_table, public) = header.get_keyslots_mut().unwrap();
        for (label, key) in [
            ("paper", NewKey::Recovery(&recovery)),
            ("bob", NewKey::Recipient("bob", &MockKeyWrapper(""))),
        ] {
            keyslot_table.add(public, (label, None), key, None, &platform).unwrap();
        }
        let (text, other) =
            (recovery.text(), KeyslotPublicKey::from_seed(&Key::random(&*platform)));
        for (position, credential, public_key) in [
            (0, Credential::Passphrase(b"first"), other.clone()),
            (3, Credential::Passphrase(&text), other),
            (
                4,
                Credential::Identity(&MockKeyWrapper("bob")),
                KeyslotPublicKey::Recipient("eve".into()),
            ),
        ] {
            let rewrap = |header: &Header| {
                let sealed = encode(&header.seal(&platform));
                let manager = KeyManager::unlock(&sealed, credential, platform.clone()).unwrap();
                manager.with_identity(MockKeyWrapper("bob")).rewrap(&MockKeyWrapper(""))
            };
            assert!(rewrap(&header).is_ok());
            let mut forged = header.clone();
            forged.get_keyslots_mut().unwrap().0.keyslot_metadata[position].public_key = public_key;
            assert!(rewrap(&forged).unwrap_err().to_string().contains("someone else"));
        }
    }

    #[test]
    fn after_a_rewrap_every_keyslot_opens_the_header_and_no_previous_key_does() {
        let (mut header, platform) = (create_shared_header(), create_platform());
        let old = header.keyslot_table().unwrap().clone();
        let request =
            KeyManager::from_header(&header, platform.clone()).unwrap().rewrap(&MockKeyWrapper(""));
        header.begin_rekey(&request.unwrap(), &platform).unwrap();
        let sealed = header.seal(&platform);
        for slot in &sealed.public.keyslots {
            assert!(open(&sealed, &slot.label).is_ok());
            let key = slot.region.map_or(&old.volume_key, |id| &old.region_keys[&id]);
            assert!(sealed.open(slot, key, &platform).is_err());
        }
    }
}
