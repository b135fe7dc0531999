//! Identifies what a file, block device or NBD export holds. Every command decides that here.

mod signature;

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::io;
use std::path::Path;

use sluicebox_block::Storage;
use sluicebox_block::range::{split_aligned, to_buffer_range};

use crate::error::{Error, ErrorCode, Result};
use crate::text::quote_for_shell;
pub use signature::{Container, Extraction, Format, Input, detect_format};

pub(crate) const LUKS_WARNING: &str = "LUKS has no integrity or rollback protection";
const BLOCK_SIZE: u64 = 4096;

/// Reads the signatures in `storage`. An unreadable block is an error only if no format matches,
/// so that a volume with a bad sector in its primary header is still identified.
pub(crate) fn identify_format(storage: &dyn Storage) -> io::Result<Format> {
    let input = BlockReader { storage, length: storage.length()?, blocks: RefCell::default() };
    let format = detect_format(&input);
    match input.blocks.into_inner().into_values().find_map(io::Result::err) {
        Some(error) if format == Format::Unknown => Err(error),
        _ => Ok(format),
    }
}

/// Fails if `storage` holds a known format other than `expected`, which is `Sluicebox` or `Luks`.
///
/// Call this before parsing a header: the parsers fall back to a secondary header, which may be
/// stale. They report unknown contents and read errors themselves.
pub(crate) fn reject_other_format(
    path: &Path,
    storage: &dyn Storage,
    expected: Format,
) -> Result<()> {
    let actual = identify_format(storage).unwrap_or(Format::Unknown);
    let hint = match actual {
        Format::Unknown => return Ok(()),
        _ if actual == expected => return Ok(()),
        Format::Luks => return Err(describe_unexpected_luks(path)),
        Format::Sluicebox => "a Sluicebox volume needs no --luks".to_owned(),
        Format::Container(container) => describe_extraction(container, path),
        Format::RawDisk(_) => "check the path; `sluicebox import` encrypts a raw disk. If this signature was written over a volume by mistake, erase it from a copy with `wipefs`".to_owned(),
    };
    let message = format!("this is not {expected}: it holds {actual}");
    Err(Error::new(ErrorCode::Unreadable, message).with_context(path.display()).with_hint(hint))
}

/// The error for a LUKS volume at `path`, in a command that was not given `--luks`.
pub(crate) fn describe_unexpected_luks(path: &Path) -> Error {
    let message = format!("this is not a Sluicebox volume but a LUKS one, and {LUKS_WARNING}");
    Error::new(ErrorCode::Unreadable, message).with_context(path.display()).with_hint(
        "serve and attach take --luks, and `sluicebox import` converts it; if you expected a Sluicebox volume, the image was replaced",
    )
}

/// The hint that explains how to extract the disk from the container at `path`.
pub(crate) fn describe_extraction(container: Container, path: &Path) -> String {
    let path = quote_for_shell(path);
    match container.extraction {
        Extraction::Qemu(format) => format!(
            "serve the disk in it with `qemu-nbd --read-only --persistent --format={format} --socket=SOCKET {path}`, and use the URI 'nbd+unix:///?socket=SOCKET'"
        ),
        Extraction::Decompress(program) => {
            format!("decompress it with `{program} -dc {path} >OUTPUT`, and use that file")
        }
        Extraction::Convert(program) => {
            format!("convert it to a raw image with `{program}`, and use that file")
        }
        Extraction::Archive => "use the disk image that it contains or refers to".to_owned(),
    }
}

/// Reads each block at most once, since a read may be remote or may retry a bad sector.
struct BlockReader<'a> {
    storage: &'a dyn Storage,
    length: u64,
    /// The result of reading each block, by offset.
    blocks: RefCell<BTreeMap<u64, io::Result<Vec<u8>>>>,
}

impl Input for BlockReader<'_> {
    fn length(&self) -> u64 {
        self.length
    }

    fn read(&self, offset: u64, length: usize) -> Option<Vec<u8>> {
        let end = offset.checked_add(length as u64).filter(|&end| end <= self.length)?;
        let (mut blocks, mut bytes) = (self.blocks.borrow_mut(), Vec::with_capacity(length));
        for chunk in split_aligned(offset..end, BLOCK_SIZE) {
            let start = chunk.start - chunk.start % BLOCK_SIZE;
            let block = blocks.entry(start).or_insert_with(|| {
                let mut block = vec![0; BLOCK_SIZE.min(self.length - start) as usize];
                self.storage.read(start, &mut block).map(|()| block)
            });
            bytes.extend_from_slice(&block.as_ref().ok()?[to_buffer_range(&chunk, start)]);
        }
        Some(bytes)
    }
}
