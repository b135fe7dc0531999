//! The text format of a fingerprint with its leaves.
//!
//! A manifest is untrusted input: parsing uses less memory than the input has bytes, and the leaves
//! must hash to the stated root.

use std::collections::TryReserveError;
use std::io::{self, BufRead, Read, Write};

use hex::FromHex;

use crate::fingerprint::Fingerprint;
use crate::tree::{self, CHUNK_SIZE, Digest, Node};

const TITLE: &str = "sluicebox manifest 1";
const MAX_LINE_LENGTH: u64 = 256;
/// Linux's limit on the length of a file.
const MAX_LENGTH: u64 = i64::MAX as u64;

/// Why a manifest cannot be read.
#[derive(Debug, thiserror::Error)]
pub enum ManifestError {
    /// The first line is not that of a manifest.
    #[error("it does not start with `{TITLE}`")]
    NotAManifest,
    /// A line cannot be parsed, or is out of order.
    #[error("line {number} {problem}")]
    InvalidLine {
        /// The line number, from 1.
        number: u64,
        /// What is wrong with the line.
        problem: String,
    },
    /// The leaves do not hash to the stated root.
    #[error("its chunks do not hash to its root: it was truncated or changed")]
    RootMismatch,
    /// The leaves do not fit in memory.
    #[error(transparent)]
    OutOfMemory(#[from] TryReserveError),
    /// Reading the input failed.
    #[error(transparent)]
    Io(#[from] io::Error),
}

type Result<T> = std::result::Result<T, ManifestError>;

/// Writes the manifest of `fingerprint` to `output`.
pub fn write(fingerprint: &Fingerprint, mut output: impl Write) -> io::Result<()> {
    writeln!(output, "{TITLE}\nroot {}\nlength {}", fingerprint.format_root(), fingerprint.length)?;
    for (index, digest) in &fingerprint.leaves {
        writeln!(output, "{} {}", index * CHUNK_SIZE, hex::encode(digest))?;
    }
    output.flush()
}

/// Parses and validates the manifest in `input`.
pub fn read(input: impl BufRead) -> Result<Fingerprint> {
    let mut lines = LineReader { input, number: 0 };
    if lines.read_line()?.is_none_or(|line| line.trim_start_matches('\u{feff}') != TITLE) {
        return Err(ManifestError::NotAManifest);
    }
    let root = lines.read_field("root", |text| Digest::from_hex(text).ok())?;
    let length =
        lines.read_field("length", |text| text.parse().ok().filter(|&n| n <= MAX_LENGTH))?;

    let mut leaves: Vec<Node> = Vec::new();
    while let Some(line) = lines.read_line()? {
        let leaf = parse_leaf(&line, length)
            .filter(|(index, _)| leaves.last().is_none_or(|(previous, _)| previous < index))
            .ok_or_else(|| lines.build_error("is not the offset and hash of a later chunk"))?;
        leaves.try_reserve(1)?;
        leaves.push(leaf);
    }
    let fingerprint = Fingerprint::new(length, leaves);
    if fingerprint.root != root {
        return Err(ManifestError::RootMismatch);
    }
    Ok(fingerprint)
}

/// Rejects the digest of a zero chunk, which would not change the root but would be reported as a
/// difference.
fn parse_leaf(line: &str, length: u64) -> Option<Node> {
    let (offset, digest) = line.split_once(' ')?;
    let (offset, digest) = (offset.parse::<u64>().ok()?, Digest::from_hex(digest).ok()?);
    let is_valid =
        offset < length && offset.is_multiple_of(CHUNK_SIZE) && digest != *tree::ZERO_CHUNK_DIGEST;
    is_valid.then_some((offset / CHUNK_SIZE, digest))
}

struct LineReader<R> {
    input: R,
    number: u64,
}

impl<R: BufRead> LineReader<R> {
    /// Returns the next line that is not blank, trimmed.
    fn read_line(&mut self) -> Result<Option<String>> {
        loop {
            let mut line = Vec::new();
            self.number += 1;
            let read = self.input.by_ref().take(MAX_LINE_LENGTH).read_until(b'\n', &mut line);
            match read? as u64 {
                0 => return Ok(None),
                MAX_LINE_LENGTH => return Err(self.build_error("is too long for a manifest")),
                _ => {}
            }
            match String::from_utf8_lossy(&line).trim() {
                "" => {}
                line => return Ok(Some(line.to_owned())),
            }
        }
    }

    fn read_field<T>(&mut self, name: &str, parse: impl Fn(&str) -> Option<T>) -> Result<T> {
        let value = self.read_line()?.and_then(|line| parse(line.strip_prefix(name)?.trim_start()));
        value.ok_or_else(|| self.build_error(&format!("does not give the {name}")))
    }

    fn build_error(&self, problem: &str) -> ManifestError {
        ManifestError::InvalidLine { number: self.number, problem: problem.to_owned() }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    fn build_manifest(length: u64) -> (Fingerprint, String) {
        let fingerprint = Fingerprint::new(length, vec![(0, [0xab; 32]), (70, [2; 32])]);
        let mut text = Vec::new();
        write(&fingerprint, &mut text).unwrap();
        (fingerprint, String::from_utf8(text).unwrap())
    }

    #[test]
    fn line_endings_case_and_a_byte_order_mark_are_ignored() {
        for length in [70 * CHUNK_SIZE + 1, MAX_LENGTH] {
            let (fingerprint, text) = build_manifest(length);
            let edited = format!("\u{feff}{}\r\n", text.replace('\n', " \r\n"));
            for text in [&text, text.trim_end(), &edited, &text.replace("abab", "ABAB")] {
                assert_eq!(read(text.as_bytes()).unwrap(), fingerprint);
            }
        }
    }

    #[test]
    fn a_zero_or_duplicate_leaf_is_rejected() {
        let (_, text) = build_manifest(80 * CHUNK_SIZE);
        let zeros = hex::encode(*tree::ZERO_CHUNK_DIGEST);
        let duplicate = text.lines().last().unwrap();
        for extra in [&format!("{} {zeros}", 71 * CHUNK_SIZE), duplicate] {
            let error = read(format!("{text}{extra}").as_bytes()).unwrap_err();
            assert!(matches!(error, ManifestError::InvalidLine { number: 6, .. }), "{error:?}");
        }
    }

    #[test]
    fn an_unterminated_line_is_rejected() {
        assert!(read(io::BufReader::new(io::repeat(0))).is_err());
    }

    proptest! {
        #![proptest_config(crate::build_proptest_config())]

        #[test]
        fn an_edited_manifest_is_rejected_or_equivalent(
            start in 0..240_usize,
            removed_length in 0..80_usize,
            replacement in "[0-9]{0,20}|[ -~\n]{0,3}",
        ) {
            let (fingerprint, mut text) = build_manifest(80 * CHUNK_SIZE);
            text.replace_range(start..text.len().min(start + removed_length), &replacement);
            prop_assert!(read(text.as_bytes()).ok().is_none_or(|read| read == fingerprint));
        }
    }
}
