//! The two copies of the header in the image.
//!
//! A header change writes and syncs the first copy, commits its digest, and then writes and syncs
//! the second. So one copy always matches the committed digest, and an open selects that copy.

use borsh::BorshDeserialize;
use zerocopy::little_endian::U32;
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout, Unaligned};

use super::{Digest, SealedHeader, VERSION, digest, encode};
use crate::error::{InvalidField, check_equal, check_range};
use crate::units::FLAKE_SIZE;
use crate::{Error, Result};

const MAGIC: [u8; 8] = *b"SLUICEBX";
/// The maximum encoded size of one copy.
const MAX_LENGTH: usize = 256 << 10;

/// The start of a copy. Every format version keeps this, and the digest that follows the body.
#[derive(FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Prefix {
    magic: [u8; 8],
    version: U32,
    body_length: U32,
}

/// Returns the prefix, `body` and their digest concatenated, and that digest.
fn encode_frame(body: &[u8]) -> (Vec<u8>, Digest) {
    let prefix =
        Prefix { magic: MAGIC, version: VERSION.into(), body_length: (body.len() as u32).into() };
    let mut bytes = [prefix.as_bytes(), body].concat();
    let digest = digest(&bytes);
    bytes.extend(digest);
    (bytes, digest)
}

/// Returns the bytes that overwrite a whole copy when a volume is erased. An empty body marks the
/// erasure.
pub fn encode_erased() -> Vec<u8> {
    let (mut bytes, _) = encode_frame(&[]);
    bytes.resize(MAX_LENGTH, 0);
    bytes
}

/// One header copy with a valid checksum. It is not yet authenticated.
#[derive(Clone)]
pub struct HeaderCopy {
    /// The decoded body.
    pub header: SealedHeader,
    /// The checksum, by which commit records refer to this copy.
    pub digest: Digest,
    bytes: Vec<u8>,
}

impl HeaderCopy {
    /// Encodes `header`. The limits on keyslots and previous counters keep it within the maximum
    /// size, unless an owner has padded it.
    pub fn new(header: SealedHeader) -> Result<Self> {
        let (bytes, digest) = encode_frame(&encode(&header));
        if bytes.len() > MAX_LENGTH {
            return Err(Error::Damaged(format!(
                "the changed header has {} bytes, expected at most {MAX_LENGTH}",
                bytes.len()
            )));
        }
        Ok(Self { header, digest, bytes })
    }

    /// Decodes and validates a copy. `read(block, buffer)` fills `buffer`, starting at block
    /// `block` of the copy.
    pub fn decode<E: From<Error>>(
        read: impl Fn(usize, &mut [u8]) -> Result<(), E>,
    ) -> Result<Self, E> {
        let damaged = |message: &str| E::from(Error::Damaged(message.into()));
        let mut bytes = vec![0; FLAKE_SIZE];
        read(0, &mut bytes)?;
        let (prefix, _) =
            Prefix::read_from_prefix(&bytes).expect("a block is longer than the prefix");
        if prefix.magic != MAGIC {
            return Err(Error::NotAVolume.into());
        }
        let body_length = prefix.body_length.get() as usize;
        check_range(
            "body_length",
            body_length,
            0..=MAX_LENGTH - size_of::<Prefix>() - size_of::<Digest>(),
        )
        .map_err(InvalidField::into_damaged_header)?;
        let end = size_of::<Prefix>() + body_length;
        bytes.resize(end + size_of::<Digest>(), 0);
        if let Some(rest) = bytes.get_mut(FLAKE_SIZE..) {
            read(1, rest)?;
        }
        let digest = digest(&bytes[..end]);
        if bytes[end..] != digest {
            return Err(damaged("the header does not match its checksum"));
        }
        if prefix.version.get() > VERSION {
            return Err(Error::NewerFormat(prefix.version.get()).into());
        }
        if body_length == 0 {
            return Err(Error::Erased.into());
        }
        check_equal("version", prefix.version.get(), VERSION)
            .map_err(InvalidField::into_damaged_header)?;
        let header = SealedHeader::try_from_slice(&bytes[size_of::<Prefix>()..end])
            .map_err(|error| damaged(&format!("invalid header: malformed body: {error}")))?;
        header.public.validate().map_err(InvalidField::into_damaged_header)?;
        Ok(Self { header, digest, bytes })
    }

    /// Returns this copy in whole blocks, padded with zeros to overwrite all of `previous`. If
    /// `previous` is `None`, it pads to the maximum size of a copy.
    pub fn encode_over(&self, previous: Option<&Self>) -> Vec<u8> {
        let length = previous.map_or(MAX_LENGTH, |previous| previous.bytes.len());
        let mut padded = self.bytes.clone();
        padded.resize(length.max(padded.len()).next_multiple_of(FLAKE_SIZE), 0);
        padded
    }
}
