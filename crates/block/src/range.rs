//! Arithmetic on byte ranges.

use std::iter;
use std::ops::Range;

use crate::device::ExtentStatus;

/// Returns the bytes that are in both `first` and `second`. The result is empty if there are none.
pub fn intersect(first: &Range<u64>, second: &Range<u64>) -> Range<u64> {
    first.start.max(second.start)..first.end.min(second.end)
}

/// Whether any byte is in both `first` and `second`.
pub fn overlaps(first: &Range<u64>, second: &Range<u64>) -> bool {
    !intersect(first, second).is_empty()
}

/// Splits `range` at every multiple of `chunk_size`. No chunk is empty.
pub fn split_aligned(mut range: Range<u64>, chunk_size: u64) -> impl Iterator<Item = Range<u64>> {
    iter::from_fn(move || {
        let chunk = range.start..range.end.min((range.start / chunk_size + 1) * chunk_size);
        range.start = chunk.end;
        (!chunk.is_empty()).then_some(chunk)
    })
}

/// Returns the indices of `range` in a buffer whose first byte is at `buffer_offset`.
pub fn to_buffer_range(range: &Range<u64>, buffer_offset: u64) -> Range<usize> {
    (range.start - buffer_offset) as usize..(range.end - buffer_offset) as usize
}

/// Returns the non-empty parts of `extents` within `range`. The extents are contiguous from `offset`.
pub fn clip_extents(
    extents: impl IntoIterator<Item = ExtentStatus>,
    mut offset: u64,
    range: &Range<u64>,
) -> Vec<ExtentStatus> {
    let clip_extent = |extent: ExtentStatus| {
        let part = intersect(&(offset..offset + extent.length), range);
        offset += extent.length;
        (!part.is_empty()).then(|| ExtentStatus { length: part.end - part.start, ..extent })
    };
    extents.into_iter().filter_map(clip_extent).collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn only_the_first_and_last_chunk_are_unaligned() {
        assert_eq!(Vec::from_iter(split_aligned(3..21, 8)), [3..8, 8..16, 16..21]);
        assert_eq!(split_aligned(8..8, 8).count(), 0);
    }

    #[test]
    fn extents_are_clipped_at_both_ends() {
        let create_extent = |(length, zero)| ExtentStatus { length, hole: zero, zero };
        let extents = [(2, true), (4, false), (4, true), (4, false)].map(create_extent);
        assert_eq!(
            clip_extents(extents, 10, &(13..18)),
            [(3, false), (2, true)].map(create_extent)
        );
    }
}
