//! The units of the plaintext device and of the image, each with its own index type.

use std::ops::{BitAnd, BitOr, BitOrAssign, Range, Sub, SubAssign};

use borsh::{BorshDeserialize, BorshSerialize};

/// The size in bytes of a plaintext flake, and of an image block.
pub const FLAKE_SIZE: usize = 4096;
/// The number of flakes per nugget, and of blocks per extent.
pub const NUGGET_FLAKES: usize = 128;
/// The size of a nugget in bytes.
pub const NUGGET_SIZE: u64 = (FLAKE_SIZE * NUGGET_FLAKES) as u64;

/// The contents of one block or flake.
pub type Block = [u8; FLAKE_SIZE];

/// The index of a plaintext flake.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct FlakeIndex(pub u64);

impl FlakeIndex {
    /// Returns the flake that contains the byte at `offset`.
    pub fn containing(offset: u64) -> Self {
        Self(offset / FLAKE_SIZE as u64)
    }

    /// The byte offset of the flake.
    pub fn offset(self) -> u64 {
        self.0 * FLAKE_SIZE as u64
    }

    /// The nugget that contains the flake.
    pub fn nugget(self) -> NuggetIndex {
        NuggetIndex((self.0 / NUGGET_FLAKES as u64) as u32)
    }

    /// The flake's position within its nugget.
    pub fn position(self) -> usize {
        self.0 as usize % NUGGET_FLAKES
    }
}

/// The index of a plaintext nugget.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, BorshSerialize, BorshDeserialize)]
pub struct NuggetIndex(pub u32);

impl NuggetIndex {
    /// Returns the flake at `position` within this nugget.
    pub fn flake(self, position: usize) -> FlakeIndex {
        FlakeIndex(u64::from(self.0) * NUGGET_FLAKES as u64 + position as u64)
    }

    /// The following nugget.
    pub fn next(self) -> Self {
        Self(self.0 + 1)
    }

    /// Returns the part of `bytes` within this nugget. `bytes` must overlap the nugget.
    pub fn clip_range(self, bytes: &Range<u64>) -> Range<u64> {
        bytes.start.max(self.flake(0).offset())..bytes.end.min(self.next().flake(0).offset())
    }

    /// Returns the nuggets that overlap `bytes`.
    pub fn covering(bytes: &Range<u64>) -> Range<Self> {
        Self((bytes.start / NUGGET_SIZE) as u32)..Self(bytes.end.div_ceil(NUGGET_SIZE) as u32)
    }
}

/// The index of an extent: the image blocks that store one nugget.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, BorshSerialize, BorshDeserialize)]
pub struct ExtentIndex(pub u32);

/// The index of an image block.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, BorshSerialize, BorshDeserialize)]
pub struct BlockIndex(pub u64);

impl BlockIndex {
    /// The byte offset of the block in the image.
    pub fn offset(self) -> u64 {
        self.0 * FLAKE_SIZE as u64
    }

    /// Returns the block `block_count` blocks after this one.
    pub fn add_blocks(self, block_count: usize) -> Self {
        Self(self.0 + block_count as u64)
    }

    /// Returns the byte range of `block_count` blocks that start at this one.
    pub fn byte_range(self, block_count: usize) -> Range<u64> {
        self.offset()..self.add_blocks(block_count).offset()
    }
}

/// A set of flake positions within one nugget, as a bitmap.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct FlakeSet(pub u128);

impl FlakeSet {
    /// The empty set.
    pub const NONE: Self = Self(0);
    /// All positions of a nugget.
    pub const ALL: Self = Self(u128::MAX);

    /// Returns the positions `0..end`.
    pub fn below(end: usize) -> Self {
        Self(!u128::MAX.unbounded_shl(end as u32))
    }

    /// Returns the set of `positions`.
    pub fn range(positions: Range<usize>) -> Self {
        Self::below(positions.end) - Self::below(positions.start)
    }

    /// Returns the set that holds only `position`.
    pub fn single(position: usize) -> Self {
        Self(1 << position)
    }

    /// Whether the set has no position.
    pub fn is_empty(self) -> bool {
        self == Self::NONE
    }

    /// The number of positions.
    pub fn len(self) -> usize {
        self.0.count_ones() as usize
    }

    /// Whether the set holds `position`.
    pub fn contains(self, position: usize) -> bool {
        self.0 >> position & 1 == 1
    }

    /// The positions in ascending order.
    pub fn iter(mut self) -> impl Iterator<Item = usize> {
        std::iter::from_fn(move || {
            let position = (!self.is_empty()).then_some(self.0.trailing_zeros() as usize)?;
            self.0 &= self.0 - 1;
            Some(position)
        })
    }

    /// The maximal runs of consecutive positions, in ascending order.
    pub fn runs(mut self) -> impl Iterator<Item = Range<usize>> {
        std::iter::from_fn(move || {
            let start = self.iter().next()?;
            let end = start + (self.0 >> start).trailing_ones() as usize;
            self -= Self::below(end);
            Some(start..end)
        })
    }
}

impl FromIterator<usize> for FlakeSet {
    fn from_iter<I: IntoIterator<Item = usize>>(positions: I) -> Self {
        positions.into_iter().map(Self::single).fold(Self::NONE, BitOr::bitor)
    }
}

impl BitOr for FlakeSet {
    type Output = Self;
    fn bitor(self, other: Self) -> Self {
        Self(self.0 | other.0)
    }
}

impl BitOrAssign for FlakeSet {
    fn bitor_assign(&mut self, other: Self) {
        *self = *self | other;
    }
}

impl BitAnd for FlakeSet {
    type Output = Self;
    fn bitand(self, other: Self) -> Self {
        Self(self.0 & other.0)
    }
}

impl Sub for FlakeSet {
    type Output = Self;
    fn sub(self, other: Self) -> Self {
        Self(self.0 & !other.0)
    }
}

impl SubAssign for FlakeSet {
    fn sub_assign(&mut self, other: Self) {
        *self = *self - other;
    }
}

/// Converts a range of flake or block `positions` to byte offsets in a buffer.
pub fn to_byte_range(positions: Range<usize>) -> Range<usize> {
    positions.start * FLAKE_SIZE..positions.end * FLAKE_SIZE
}

/// Splits the indices of `items` into maximal runs in which `follows(previous, next)` holds.
pub fn split_into_runs<T>(
    items: &[T],
    follows: impl FnMut(&T, &T) -> bool,
) -> impl Iterator<Item = Range<usize>> {
    items.chunk_by(follows).scan(0, |end, run| {
        *end += run.len();
        Some(*end - run.len()..*end)
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn runs_include_the_first_and_last_position() {
        let set = FlakeSet::range(0..3) | FlakeSet::single(64) | FlakeSet::range(126..128);
        assert_eq!(set.runs().collect::<Vec<_>>(), [0..3, 64..65, 126..128]);
        assert_eq!(set.iter().collect::<Vec<_>>(), [0, 1, 2, 64, 126, 127]);
        assert_eq!(FlakeSet::ALL.runs().next(), Some(0..128));
        assert_eq!(FlakeSet::range(0..128), FlakeSet::ALL);
    }
}
