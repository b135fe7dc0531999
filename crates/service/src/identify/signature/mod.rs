//! Decides the format of a file or device from its signatures. This module does no I/O.
//!
//! Formatting a disk rarely erases all of the previous format, and a disk can store any file, so
//! several signatures may be present. They are checked in this order:
//!
//! 1. the primary header of a Sluicebox or LUKS volume, unless another format has overwritten a part of it;
//! 2. the header or footer of a container;
//! 3. a partition table, a file system or another format of a raw disk;
//! 4. the secondary header of a Sluicebox or LUKS2 volume.

mod container;
mod disk;

use std::fmt;
use std::ops::Range;

pub use container::{Container, Extraction};

const SLUICEBOX_MAGIC: &[u8] = b"SLUICEBX";
const SLUICEBOX_MAX_HEADER_LENGTH: u64 = 256 << 10;
const SLUICEBOX_SECONDARY_OFFSET: u64 = 512 << 10;

/// cryptsetup writes the second value while it re-encrypts a LUKS1 volume.
const LUKS_MAGICS: [&[u8]; 2] = [b"LUKS\xba\xbe", b"LUKS\xde\xad"];
const LUKS2_SECONDARY_MAGIC: &[u8] = b"SKUL\xba\xbe";
/// The bytes of each header version that cryptsetup always writes, after the free-text fields.
const LUKS1_HEADER_BYTES: Range<u64> = 256..592;
const LUKS2_HEADER_BYTES: Range<u64> = 256..16 << 10;

/// The contents of a file or device.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Format {
    /// A Sluicebox volume.
    Sluicebox,
    /// A LUKS1 or LUKS2 volume.
    Luks,
    /// A file whose bytes are not those of the disk that it stores.
    Container(Container),
    /// A raw disk, with the description of its contents.
    RawDisk(&'static str),
    /// No known signature matches.
    Unknown,
}

/// A noun phrase with its article, such as "a LUKS volume".
impl fmt::Display for Format {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(match self {
            Self::Sluicebox => "a Sluicebox volume",
            Self::Luks => "a LUKS volume",
            Self::Container(container) => container.description,
            Self::RawDisk(description) => description,
            Self::Unknown => "data of an unknown format",
        })
    }
}

/// The bytes to classify.
pub trait Input {
    /// The length in bytes.
    fn length(&self) -> u64;

    /// Returns `length` bytes at `offset`, or `None` if any of them is unreadable or past the end.
    fn read(&self, offset: u64, length: usize) -> Option<Vec<u8>>;

    /// Like [`read`](Self::read), for `N` bytes.
    fn read_array<const N: usize>(&self, offset: u64) -> Option<[u8; N]> {
        self.read(offset, N)?.try_into().ok()
    }

    /// Whether the bytes at `offset` are readable and equal to `expected`.
    fn has_bytes(&self, offset: u64, expected: &[u8]) -> bool {
        self.read(offset, expected.len()).is_some_and(|bytes| bytes == expected)
    }
}

/// Returns the format of the highest-priority signature in `input`.
pub fn detect_format(input: &impl Input) -> Format {
    detect_primary_header(input)
        .or_else(|| container::detect_container(input).map(Format::Container))
        .or_else(|| disk::detect_contents(input, 0..u64::MAX).map(Format::RawDisk))
        .or_else(|| detect_secondary_header(input))
        .unwrap_or(Format::Unknown)
}

/// Partitioning tools and some `mkfs` programs preserve the first bytes of a disk as boot code, so
/// a magic number at offset 0 is stale if a signature of another format lies inside its header.
fn detect_primary_header(input: &impl Input) -> Option<Format> {
    if input.has_bytes(0, SLUICEBOX_MAGIC) {
        if has_valid_sluicebox_checksum(input) == Some(true) {
            return Some(Format::Sluicebox);
        }
        let contents = disk::detect_contents(input, 0..SLUICEBOX_MAX_HEADER_LENGTH);
        return Some(contents.map_or(Format::Sluicebox, Format::RawDisk));
    }
    LUKS_MAGICS.iter().any(|magic| input.has_bytes(0, magic)).then(|| {
        let is_luks2 = input.has_bytes(6, &2_u16.to_be_bytes());
        let header_bytes = if is_luks2 { LUKS2_HEADER_BYTES } else { LUKS1_HEADER_BYTES };
        disk::detect_contents(input, header_bytes).map_or(Format::Luks, Format::RawDisk)
    })
}

/// Every format version has a 16-byte prefix that ends with the body's length, and a digest after the body.
fn has_valid_sluicebox_checksum(input: &impl Input) -> Option<bool> {
    let covered_length = 16 + u64::from(u32::from_le_bytes(input.read_array(12)?));
    if covered_length > SLUICEBOX_MAX_HEADER_LENGTH {
        return Some(false);
    }
    let digest = blake3::hash(&input.read(0, covered_length as usize)?);
    Some(input.has_bytes(covered_length, digest.as_bytes()))
}

fn detect_secondary_header(input: &impl Input) -> Option<Format> {
    // An image that is embedded at this offset has its own secondary header at twice the offset.
    if input.has_bytes(SLUICEBOX_SECONDARY_OFFSET, SLUICEBOX_MAGIC)
        && !input.has_bytes(2 * SLUICEBOX_SECONDARY_OFFSET, SLUICEBOX_MAGIC)
    {
        return Some(Format::Sluicebox);
    }
    // A LUKS2 header stores its own offset, which differs if the volume is embedded.
    let is_luks2_header = |offset: u64| {
        input.has_bytes(offset, LUKS2_SECONDARY_MAGIC)
            && input.has_bytes(offset + 256, &offset.to_be_bytes())
    };
    // The possible offsets are the powers of two from 16 KiB to 4 MiB.
    (14..=22).any(|exponent| is_luks2_header(1 << exponent)).then_some(Format::Luks)
}
