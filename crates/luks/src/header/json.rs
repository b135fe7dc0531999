//! The JSON metadata of LUKS2.
//!
//! An object's `type` determines which fields it has, so all fields have defaults. Object keys are
//! `u8` and unknown fields are skipped, which bounds the parser's memory.

use std::cmp::Reverse;
use std::collections::BTreeMap;
use std::ops::Range;

use base64ct::{Base64, Encoding};
use serde::Deserialize;
use serde::de::{DeserializeOwned, IgnoredAny};
use sluicebox_cipher::Argon2Variant;
use uuid::Uuid;

use super::{Header, KeyDigest, KeyMaterial, Keyslot, Segment};
use crate::error::check_header;
use crate::kdf::Derivation;
use crate::{Error, Hash, Kdf, Mode, Result};

const MAX_KEYSLOTS: usize = 32;
const MAX_SALT_SIZE: usize = 256;

/// The part that is parsed first: a mandatory requirement may change the meaning of the rest.
#[derive(Deserialize)]
struct ConfigOnly {
    config: Config,
}

#[derive(Deserialize)]
struct Config {
    keyslots_size: String,
    #[serde(default)]
    requirements: Requirements,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct Requirements {
    mandatory: Vec<String>,
}

#[derive(Deserialize)]
struct Metadata {
    keyslots: BTreeMap<u8, KeyslotObject>,
    segments: BTreeMap<u8, SegmentObject>,
    digests: BTreeMap<u8, DigestObject>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct SegmentObject {
    r#type: String,
    offset: String,
    size: String,
    iv_tweak: String,
    encryption: String,
    sector_size: u32,
    integrity: Option<IgnoredAny>,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct DigestObject {
    r#type: String,
    keyslots: Vec<String>,
    segments: Vec<String>,
    hash: String,
    iterations: u32,
    salt: String,
    digest: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct KeyslotObject {
    r#type: String,
    key_size: u32,
    priority: Option<u8>,
    area: AreaObject,
    af: SplitterObject,
    kdf: KdfObject,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct AreaObject {
    r#type: String,
    offset: String,
    encryption: String,
    key_size: u32,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct SplitterObject {
    r#type: String,
    stripes: u32,
    hash: String,
}

#[derive(Default, Deserialize)]
#[serde(default)]
struct KdfObject {
    r#type: String,
    salt: String,
    hash: String,
    iterations: u32,
    time: u32,
    memory: u32,
    cpus: u32,
}

/// Parses and validates `json`. `copy_size` is the size of each of the two header copies, which
/// precede the keyslot area.
pub fn parse(json: &[u8], copy_size: u64, uuid: Uuid, label: String) -> Result<Header> {
    let ConfigOnly { config } = parse_json(json)?;
    config.requirements.validate()?;
    let keyslot_area =
        2 * copy_size..parse_u64(&config.keyslots_size)?.saturating_add(2 * copy_size);

    let metadata: Metadata = parse_json(json)?;
    let (id, segment) = metadata.parse_single_segment()?;
    let digest = metadata.digests.values().find(|digest| contains_id(&digest.segments, id));
    let digest = digest.ok_or_else(|| Error::damaged("no digest lists the data segment"))?;
    expect_type("a digest of type", &digest.r#type, "pbkdf2")?;
    Ok(Header {
        version: 2,
        uuid,
        label,
        segment,
        keyslots: metadata.parse_keyslots(digest, segment.mode, &keyslot_area)?,
        ignored_copy: None,
        digest: KeyDigest::new(
            &digest.hash,
            digest.iterations,
            &decode_base64(&digest.salt)?,
            &decode_base64(&digest.digest)?,
        )?,
        length: keyslot_area.end,
    })
}

impl Requirements {
    fn validate(&self) -> Result<()> {
        match self.mandatory.first() {
            None => Ok(()),
            Some(name) if name.contains("-reencrypt") => Err(Error::Reencrypting),
            Some(name) => Err(Error::unsupported("the requirement", name)),
        }
    }
}

impl Metadata {
    fn parse_single_segment(&self) -> Result<(u8, Segment)> {
        if self.keyslots.values().any(|slot| slot.r#type == "reencrypt") {
            return Err(Error::Reencrypting);
        }
        match Vec::from_iter(&self.segments)[..] {
            [] => Err(Error::damaged("the segment count is 0, expected 1")),
            [(&id, segment)] => Ok((id, segment.validate()?)),
            ref all => Err(Error::Unsupported(format!("{} segments of data", all.len()))),
        }
    }

    fn parse_keyslots(
        &self,
        key: &DigestObject,
        mode: Mode,
        keyslot_area: &Range<u64>,
    ) -> Result<Vec<Keyslot>> {
        let count = self.keyslots.len();
        check_header(
            count <= MAX_KEYSLOTS,
            format_args!("the keyslot count is {count}, expected at most {MAX_KEYSLOTS}"),
        )?;
        let mut slots = Vec::from_iter(&self.keyslots);
        slots.retain(|(number, _)| contains_id(&key.keyslots, **number));
        slots.sort_by_key(|(_, slot)| Reverse(slot.priority.unwrap_or(1)));
        let validate =
            |(&number, slot): (&u8, &KeyslotObject)| match slot.validate(mode, keyslot_area) {
                // Any passphrase opens a keyslot with the null cipher, and its volume key is stored as
                // plaintext.
                Err(error) if Mode::is_null(&slot.area.encryption) => Err(error),
                key_material => Ok(Keyslot { number, key_material }),
            };
        slots.into_iter().map(validate).collect()
    }
}

impl SegmentObject {
    fn validate(&self) -> Result<Segment> {
        expect_type("a segment of type", &self.r#type, "crypt")?;
        if self.integrity.is_some() {
            return Err(Error::Unsupported("a segment with integrity (dm-integrity)".into()));
        }
        Segment {
            mode: Mode::from_name(&self.encryption)?,
            offset: parse_u64(&self.offset)?,
            sector_size: self.sector_size,
            size: (self.size != "dynamic").then(|| parse_u64(&self.size)).transpose()?,
            iv_offset: parse_u64(&self.iv_tweak)?,
        }
        .validated()
    }
}

impl KeyslotObject {
    fn validate(&self, data_mode: Mode, keyslot_area: &Range<u64>) -> Result<KeyMaterial> {
        expect_type("a keyslot of type", &self.r#type, "luks2")?;
        expect_type("a keyslot area of type", &self.area.r#type, "raw")?;
        let mode = Mode::from_name(&self.area.encryption)?;
        expect_type("a splitter of type", &self.af.r#type, "luks1")?;
        if self.priority == Some(0) {
            return Err(Error::unsupported("a keyslot with the priority", "ignore"));
        }
        KeyMaterial {
            derivation: self.kdf.validate(mode.check_key_size(self.area.key_size)?)?,
            mode,
            offset: parse_u64(&self.area.offset)?,
            key_size: data_mode.check_key_size(self.key_size)?,
            stripes: self.af.stripes,
            hash: Hash::from_name(&self.af.hash)?,
        }
        .validated(keyslot_area.clone())
    }
}

impl KdfObject {
    fn validate(&self, length: usize) -> Result<Derivation> {
        let (memory_kib, iterations, lanes) = (self.memory, self.time, self.cpus);
        let argon2 = |variant| Kdf::Argon2 { variant, memory_kib, iterations, lanes };
        let kdf = match &*self.r#type {
            "pbkdf2" => {
                Kdf::Pbkdf2 { hash: Hash::from_name(&self.hash)?, iterations: self.iterations }
            }
            "argon2i" => argon2(Argon2Variant::Argon2i),
            "argon2id" => argon2(Argon2Variant::Argon2id),
            name => return Err(Error::unsupported("the key derivation", name)),
        };
        Derivation::new(kdf, &decode_base64(&self.salt)?, length)
    }
}

fn parse_json<T: DeserializeOwned>(json: &[u8]) -> Result<T> {
    serde_json::from_slice(json)
        .map_err(|error| Error::damaged(format_args!("invalid JSON: {error}")))
}

fn expect_type(kind: &str, actual: &str, expected: &str) -> Result<()> {
    if actual == expected { Ok(()) } else { Err(Error::unsupported(kind, actual)) }
}

fn contains_id(names: &[String], number: u8) -> bool {
    names.contains(&number.to_string())
}

/// LUKS2 stores 64-bit integers as decimal strings.
fn parse_u64(text: &str) -> Result<u64> {
    text.parse()
        .map_err(|_| Error::damaged(format_args!("expected a 64-bit integer, found {text:?}")))
}

fn decode_base64(base64: &str) -> Result<Vec<u8>> {
    let mut buffer = [0; MAX_SALT_SIZE];
    let decoded = Base64::decode(base64, &mut buffer).map(<[u8]>::to_vec);
    decoded.map_err(|_| {
        Error::damaged(format_args!(
            "a salt or digest is not Base64 of at most {MAX_SALT_SIZE} bytes"
        ))
    })
}
