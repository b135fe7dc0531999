//! The fingerprint of a file: the root of a Merkle tree over its chunks and its length.
//!
//! Chunks of zeros are not stored, so time and memory are proportional to the data, not the length.

use std::collections::BTreeSet;
use std::ops::Range;

use crate::tree::{self, CHUNK_SIZE, Digest, Node};

/// A file's Merkle root, with its leaves.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Fingerprint {
    /// The file's length in bytes.
    pub length: u64,
    /// The leaves of the chunks that are not all zeros, in order.
    pub(crate) leaves: Vec<Node>,
    pub(crate) root: Digest,
}

impl Fingerprint {
    pub(crate) fn new(length: u64, leaves: Vec<Node>) -> Self {
        Self { length, root: tree::compute_root(&leaves, length), leaves }
    }

    /// The root in hexadecimal.
    pub fn format_root(&self) -> String {
        hex::encode(self.root)
    }

    /// Returns the chunks that differ from `other`, and the bytes past the end of the shorter file.
    /// Adjacent ranges are merged.
    pub fn list_differences(&self, other: &Self) -> Vec<Range<u64>> {
        let (common, longest) = (self.length.min(other.length), self.length.max(other.length));
        let list_unmatched = |first: &Self, second: &Self| -> Vec<u64> {
            let leaves =
                first.leaves.iter().filter(|leaf| second.leaves.binary_search(leaf).is_err());
            leaves.map(|(index, _)| index * CHUNK_SIZE).collect()
        };
        let starts: BTreeSet<_> =
            list_unmatched(self, other).into_iter().chain(list_unmatched(other, self)).collect();
        let chunks = starts.into_iter().map(|start| start..common.min(start + CHUNK_SIZE));
        let mut ranges: Vec<_> = chunks.collect();
        ranges.push(common..longest);
        ranges.retain(|range| !range.is_empty());
        ranges.dedup_by(|next, last| {
            let is_adjacent = next.start == last.end;
            if is_adjacent {
                last.end = next.end;
            }
            is_adjacent
        });
        ranges
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn differences_are_merged_and_end_with_the_longer_file() {
        let build_fingerprint = |length, leaves: &[(u64, u8)]| {
            Fingerprint::new(
                length,
                leaves.iter().map(|&(index, byte)| (index, [byte; 32])).collect(),
            )
        };
        let original =
            build_fingerprint(9 * CHUNK_SIZE + 5, &[(0, 1), (1, 1), (4, 1), (8, 1), (9, 1)]);
        assert_eq!(original.list_differences(&original), []);

        let changed =
            build_fingerprint(9 * CHUNK_SIZE + 5, &[(0, 1), (1, 2), (2, 1), (4, 1), (8, 1)]);
        let expected = [CHUNK_SIZE..3 * CHUNK_SIZE, 9 * CHUNK_SIZE..9 * CHUNK_SIZE + 5];
        assert_eq!(original.list_differences(&changed), expected);

        let truncated = build_fingerprint(4 * CHUNK_SIZE + 7, &[(1, 1), (4, 2)]);
        let expected = [0..CHUNK_SIZE, 4 * CHUNK_SIZE..9 * CHUNK_SIZE + 5];
        assert_eq!(original.list_differences(&truncated), expected);
        assert_eq!(truncated.list_differences(&original), expected);
    }
}
