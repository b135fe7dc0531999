//! Splitting a byte range into the chunks that one nugget operation handles.

use std::ops::Range;

use sluicebox_block::range::{split_aligned, to_buffer_range};
use sluicebox_format::units::{FLAKE_SIZE, FlakeIndex, NUGGET_SIZE};

/// Either whole flakes of one nugget, or a part of one flake.
#[derive(Debug, PartialEq)]
pub struct Chunk {
    pub first_flake: FlakeIndex,
    /// The offset within `first_flake`. Zero for whole flakes.
    pub flake_offset: usize,
    /// The chunk's bytes, counted from the start of the range.
    pub buffer_range: Range<usize>,
}

impl Chunk {
    pub fn is_aligned(&self) -> bool {
        self.buffer_range.len().is_multiple_of(FLAKE_SIZE)
    }
}

/// Splits `range` into a partial flake at each unaligned end, and whole flakes up to each nugget boundary.
pub fn split_into_chunks(range: Range<u64>) -> impl Iterator<Item = Chunk> {
    let Range { start, end } = range;
    let aligned_start = start.next_multiple_of(FLAKE_SIZE as u64).min(end);
    let aligned_end = FlakeIndex::containing(end).offset().max(aligned_start);
    [start..aligned_start, aligned_start..aligned_end, aligned_end..end]
        .into_iter()
        .flat_map(|part| split_aligned(part, NUGGET_SIZE))
        .map(move |bytes| Chunk {
            first_flake: FlakeIndex::containing(bytes.start),
            flake_offset: bytes.start as usize % FLAKE_SIZE,
            buffer_range: to_buffer_range(&bytes, start),
        })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn range_is_split_at_unaligned_ends_and_nugget_boundaries() {
        let chunk = |flake, flake_offset, buffer_range| Chunk {
            first_flake: FlakeIndex(flake),
            flake_offset,
            buffer_range,
        };
        assert_eq!(
            Vec::from_iter(split_into_chunks(NUGGET_SIZE - 4097..NUGGET_SIZE + 8200)),
            [
                chunk(126, 4095, 0..1),
                chunk(127, 0, 1..4097),
                chunk(128, 0, 4097..12289),
                chunk(130, 0, 12289..12297)
            ]
        );
        assert_eq!(Vec::from_iter(split_into_chunks(5..9)), [chunk(0, 5, 0..4)]);
        assert_eq!(
            Vec::from_iter(split_into_chunks(5..4101)),
            [chunk(0, 5, 0..4091), chunk(1, 0, 4091..4096)]
        );
        assert_eq!(split_into_chunks(4096..4096).count(), 0);
    }
}
