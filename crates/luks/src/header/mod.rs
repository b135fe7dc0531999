//! The validated contents of a LUKS1 or LUKS2 header.

mod json;
mod luks1;
mod luks2;

use std::ops::Range;

use sluicebox_block::Storage;
use uuid::Uuid;

use crate::error::check_header;
use crate::kdf::Derivation;
use crate::{Error, Hash, Kdf, MAX_SECTOR_SIZE, Mode, Result, SECTOR_UNIT};

const MAGIC: [u8; 6] = *b"LUKS\xba\xbe";
/// The magic number that cryptsetup writes while it re-encrypts a LUKS1 volume.
const REENCRYPTING_MAGIC: [u8; 6] = *b"LUKS\xde\xad";
/// cryptsetup always writes this stripe count.
const MAX_STRIPES: u32 = 4000;

/// A valid header whose data segment is supported. No field is authenticated.
#[derive(Clone, Debug)]
pub struct Header {
    /// The LUKS version: 1 or 2.
    pub version: u16,
    /// The UUID, or nil if the stored text does not parse.
    pub uuid: Uuid,
    /// The label, which may be empty.
    pub label: String,
    /// The location and cipher of the data.
    pub segment: Segment,
    /// The keyslots of the data segment's key, in the order in which they are tried.
    pub keyslots: Vec<Keyslot>,
    /// If one copy of a LUKS2 header was ignored, a message that says which and why.
    pub ignored_copy: Option<String>,
    pub(crate) digest: KeyDigest,
    /// The size of the header and the keyslot area in bytes.
    pub(crate) length: u64,
}

/// The data segment.
#[derive(Clone, Copy, Debug)]
pub struct Segment {
    /// The cipher mode.
    pub mode: Mode,
    /// The offset of the data in bytes.
    pub offset: u64,
    /// The encryption sector size in bytes.
    pub sector_size: u32,
    /// The size in bytes, or `None` if the data extends to the end of the storage.
    pub(crate) size: Option<u64>,
    /// The value added to each sector's IV number.
    pub(crate) iv_offset: u64,
}

/// A keyslot, which holds the volume key under one passphrase.
#[derive(Clone, Debug)]
pub struct Keyslot {
    /// The keyslot number that cryptsetup shows.
    pub number: u8,
    /// An error if this keyslot is unusable. The other keyslots are still tried.
    pub(crate) key_material: Result<KeyMaterial>,
}

/// The parameters of a keyslot's key material: the volume key, split into stripes and encrypted.
#[derive(Clone, Debug)]
pub struct KeyMaterial {
    pub derivation: Derivation,
    pub mode: Mode,
    pub offset: u64,
    pub key_size: usize,
    pub stripes: u32,
    pub hash: Hash,
}

/// The digest that verifies a candidate volume key.
#[derive(Clone, Debug)]
pub struct KeyDigest {
    pub derivation: Derivation,
    pub value: Vec<u8>,
}

impl Header {
    /// Reads the header at the start of `storage`. For LUKS2 it selects the newer valid copy.
    pub fn read(storage: &dyn Storage) -> Result<Self> {
        let mut start = [0; 8];
        let first = match storage.read(0, &mut start).map_err(Error::from) {
            Err(Error::Damaged(_)) => return Err(Error::NotLuks),
            Err(error) => Err(error),
            Ok(()) if start[..6] == REENCRYPTING_MAGIC => return Err(Error::Reencrypting),
            Ok(()) if start[..6] != MAGIC => Err(Error::NotLuks),
            Ok(()) => match u16::from_be_bytes([start[6], start[7]]) {
                1 => match luks1::read(storage) {
                    Ok(header) => return Ok(header),
                    // It may be a LUKS2 header with a damaged version.
                    Err(error) => Err(error),
                },
                2 => luks2::HeaderCopy::read(storage, 0),
                version => Err(Error::Unsupported(format!("version {version}"))),
            },
        };
        luks2::select_copy(storage, first)
    }

    /// Returns the byte range of the data in storage of `length` bytes. `has_header` says whether
    /// that storage also holds the header.
    pub fn data(&self, length: u64, has_header: bool) -> Result<Range<u64>> {
        let Segment { offset, size, sector_size, .. } = self.segment;
        if has_header && offset == 0 {
            return Err(Error::Detached);
        }
        check_header(
            !has_header || offset >= self.length,
            format_args!(
                "the data overlaps the keyslots: its offset is {offset}, expected at least {}",
                self.length
            ),
        )?;
        let sector = u64::from(sector_size);
        let expected = offset.saturating_add(size.unwrap_or(sector));
        if length < expected {
            return Err(Error::Truncated { expected, actual: length });
        }
        Ok(offset..offset + size.unwrap_or((length - offset) / sector * sector))
    }

    /// The size of the volume key in bits, if any keyslot can be used.
    pub fn key_bits(&self) -> Option<usize> {
        self.keyslots.iter().find_map(|slot| Some(slot.key_material.as_ref().ok()?.key_size * 8))
    }
}

impl Segment {
    fn validated(self) -> Result<Self> {
        let sector = u64::from(self.sector_size);
        if !sector.is_power_of_two() || !(SECTOR_UNIT..=MAX_SECTOR_SIZE as u64).contains(&sector) {
            return Err(Error::Unsupported(format!("sectors of {sector} bytes")));
        }
        check_header(
            self.offset.is_multiple_of(SECTOR_UNIT),
            format_args!(
                "the segment offset is {}, expected a multiple of {SECTOR_UNIT}",
                self.offset
            ),
        )?;
        if let Some(size) = self.size {
            check_header(
                size > 0 && size.is_multiple_of(sector),
                format_args!(
                    "the segment size is {size}, expected a positive multiple of {sector}"
                ),
            )?;
        }
        Ok(self)
    }
}

impl Keyslot {
    /// Returns the KDF, or the reason why this keyslot is unusable.
    pub fn kdf(&self) -> Result<Kdf> {
        self.key_material
            .as_ref()
            .map(|key_material| key_material.derivation.kdf)
            .map_err(Error::clone)
    }
}

impl KeyMaterial {
    /// The byte range of the sectors that hold the stripes.
    pub fn area(&self) -> Range<u64> {
        let length = (self.key_size as u64 * u64::from(self.stripes)).next_multiple_of(SECTOR_UNIT);
        self.offset..self.offset.saturating_add(length)
    }

    fn validated(self, keyslot_area: Range<u64>) -> Result<Self> {
        if !(1..=MAX_STRIPES).contains(&self.stripes) {
            return Err(Error::Unsupported(format!("a keyslot of {} stripes", self.stripes)));
        }
        let area = self.area();
        check_header(
            keyslot_area.start <= area.start && area.end <= keyslot_area.end,
            format_args!("the key material is at {area:?}, expected within {keyslot_area:?}"),
        )?;
        Ok(self)
    }
}

impl KeyDigest {
    fn new(hash: &str, iterations: u32, salt: &[u8], value: &[u8]) -> Result<Self> {
        // A short digest would accept a wrong key.
        let lengths = Hash::Sha1.size()..=Hash::Sha512.size();
        check_header(
            lengths.contains(&value.len()),
            format_args!(
                "the key digest's length is {}, expected {} to {}",
                value.len(),
                lengths.start(),
                lengths.end()
            ),
        )?;
        let kdf = Kdf::Pbkdf2 { hash: Hash::from_name(hash)?, iterations };
        Ok(Self { derivation: Derivation::new(kdf, salt, value.len())?, value: value.to_vec() })
    }
}

/// Returns the bytes of `field` before its first NUL.
fn trim_at_nul(field: &[u8]) -> &[u8] {
    field.split(|&byte| byte == 0).next().unwrap_or_default()
}

fn parse_text(field: &[u8]) -> String {
    String::from_utf8_lossy(trim_at_nul(field)).into_owned()
}

fn parse_uuid(field: &[u8]) -> Uuid {
    Uuid::try_parse_ascii(trim_at_nul(field)).unwrap_or_default()
}
