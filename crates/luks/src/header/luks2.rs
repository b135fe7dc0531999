//! The two copies of a LUKS2 header. Each is a binary header followed by JSON, under one checksum.

use sluicebox_block::Storage;
use zerocopy::big_endian::{U16, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes};

use super::{Header, MAGIC, json, parse_text, parse_uuid, trim_at_nul};
use crate::error::check_header;
use crate::{Error, Hash, Result};

const SECOND_MAGIC: [u8; 6] = *b"SKUL\xba\xbe";
/// The valid sizes of a copy. The second copy begins where the first ends.
const COPY_SIZES: [u64; 9] =
    [16 << 10, 32 << 10, 64 << 10, 128 << 10, 256 << 10, 512 << 10, 1 << 20, 2 << 20, 4 << 20];

#[derive(FromBytes, IntoBytes, Immutable)]
#[repr(C)]
struct RawHeader {
    magic: [u8; 6],
    version: U16,
    size: U64,
    sequence: U64,
    label: [u8; 48],
    checksum_hash: [u8; 32],
    salt: [u8; 64],
    uuid: [u8; 40],
    subsystem: [u8; 48],
    offset: U64,
    reserved: [u8; 184],
    checksum: [u8; 64],
    padding: [u8; 7 * 512],
}

/// A header copy with a valid checksum and well-formed JSON.
pub struct HeaderCopy {
    size: u64,
    sequence: u64,
    /// An error here does not cause a fallback: an older copy must not hide that a re-encryption
    /// has begun.
    header: Result<Header>,
}

impl HeaderCopy {
    pub fn read(storage: &dyn Storage, offset: u64) -> Result<Self> {
        let mut raw = RawHeader::new_zeroed();
        storage.read(offset, raw.as_mut_bytes())?;
        if raw.magic != if offset == 0 { MAGIC } else { SECOND_MAGIC } {
            return Err(Error::NotLuks);
        }
        let size = raw.size.get();
        check_header(raw.version == 2, format_args!("version is {}, expected 2", raw.version))?;
        check_header(
            COPY_SIZES.contains(&size),
            format_args!("hdr_size is {size}, expected a power of two from 16 KiB to 4 MiB"),
        )?;
        check_header(
            raw.offset == offset,
            format_args!("hdr_offset is {}, expected {offset}", raw.offset),
        )?;
        check_header(
            [0, size].contains(&offset),
            format_args!("hdr_offset is {offset}, expected 0 or {size}"),
        )?;

        let mut area = vec![0; size as usize - size_of::<RawHeader>()];
        storage.read(offset + size_of::<RawHeader>() as u64, &mut area)?;
        let checksum = std::mem::replace(&mut raw.checksum, [0; _]);
        let computed =
            Hash::from_name(&parse_text(&raw.checksum_hash))?.digest(&[raw.as_bytes(), &area]);
        check_header(checksum.starts_with(&computed), "the checksum does not match")?;

        match json::parse(trim_at_nul(&area), size, parse_uuid(&raw.uuid), parse_text(&raw.label)) {
            Err(error @ Error::Damaged(_)) => Err(error),
            header => Ok(Self { size, sequence: raw.sequence.get(), header }),
        }
    }
}

/// Reads the second copy, and returns the valid copy with the higher sequence number.
pub fn select_copy(storage: &dyn Storage, first: Result<HeaderCopy>) -> Result<Header> {
    let (selected, ignored_copy) = match first {
        Ok(first) => match HeaderCopy::read(storage, first.size) {
            Ok(second) if second.sequence == first.sequence => (first, None),
            Ok(second) if second.sequence > first.sequence => (second, Some("first is older")),
            Ok(_) => (first, Some("second is older")),
            Err(_) => (first, Some("second is damaged")),
        },
        Err(Error::NotLuks) => (find_second_copy(storage)?, Some("first is missing")),
        Err(error) => (find_second_copy(storage).map_err(|_| error)?, Some("first is damaged")),
    };
    let ignored_copy =
        ignored_copy.map(|reason| format!("of the header's two copies, the {reason}"));
    selected.header.map(|header| Header { ignored_copy, ..header })
}

/// Tries each of [`COPY_SIZES`] as the second copy's offset, which only the first copy records.
fn find_second_copy(storage: &dyn Storage) -> Result<HeaderCopy> {
    let (length, mut last_error) = (storage.length()?, Error::NotLuks);
    for offset in COPY_SIZES.into_iter().take_while(|size| 2 * size <= length) {
        match HeaderCopy::read(storage, offset) {
            Ok(copy) => return Ok(copy),
            Err(Error::NotLuks) => {}
            Err(error) => last_error = error,
        }
    }
    Err(last_error)
}
