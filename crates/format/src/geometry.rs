//! The location of each structure in the image.
//!
//! ```text
//! image        = header A | header B | record ring | data ring | node group | node group | ...
//! node group   = node area | 8 × extent group
//! extent group = leaf area | 64 × extent
//! ```
//! Each part starts at a multiple of the 512 KiB allocation unit. Headers, areas and extents are
//! one unit each. The image ends with its last extent, so growth moves nothing.

use std::ops::Range;

use borsh::{BorshDeserialize, BorshSerialize};

use crate::error::{InvalidField, check_field, check_range};
use crate::units::{BlockIndex, ExtentIndex, FLAKE_SIZE, NUGGET_FLAKES, NUGGET_SIZE};
use crate::{Error, Result};

/// The maximum size of a volume in bytes: 128 TiB.
pub const MAX_SIZE: u64 = 1 << 47;
/// A volume's size is a multiple of this.
pub const SECTOR_SIZE: u64 = 512;

/// The number of blocks per allocation unit.
pub(crate) const ALLOCATION_UNIT_BLOCKS: usize = NUGGET_FLAKES;
/// The number of extents that share one leaf area.
pub const EXTENT_GROUP_SIZE: u32 = 64;
const EXTENT_GROUPS_PER_NODE_GROUP: u32 = 8;
/// The number of extents between two node areas.
pub const EXTENTS_PER_NODE_GROUP: u32 = EXTENT_GROUPS_PER_NODE_GROUP * EXTENT_GROUP_SIZE;
const UNITS_PER_EXTENT_GROUP: u64 = 1 + EXTENT_GROUP_SIZE as u64;
const UNITS_PER_NODE_GROUP: u64 = 1 + EXTENT_GROUPS_PER_NODE_GROUP as u64 * UNITS_PER_EXTENT_GROUP;

/// The first blocks of the two copies of the header.
pub const HEADER_COPIES: [BlockIndex; 2] =
    [BlockIndex(0), BlockIndex(ALLOCATION_UNIT_BLOCKS as u64)];

/// The capacity for changes that have not been checkpointed into the tree.
#[derive(Clone, Copy, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct JournalConfig {
    /// The number of block pairs in the journal's record ring.
    pub record_pairs: u32,
    /// The number of blocks in the journal's data ring.
    pub data_blocks: u32,
    /// The number of extents beyond one per nugget. Replacing a whole nugget needs a spare extent.
    pub spare_extents: u32,
}

impl JournalConfig {
    /// The minimum: enough to change one nugget with its mirror and expansion areas.
    pub const MIN: Self =
        Self { record_pairs: 12, data_blocks: 3 * NUGGET_FLAKES as u32, spare_extents: 2 };
    /// The maximum, which bounds memory use and recovery time.
    pub const MAX: Self = Self { record_pairs: 3072, data_blocks: 24576, spare_extents: 128 };

    /// Returns the default for a volume of `size` bytes.
    pub fn for_size(size: u64) -> Self {
        let unit_count = (size / NUGGET_SIZE / 16)
            .clamp(8, u64::from(Self::MAX.data_blocks) / ALLOCATION_UNIT_BLOCKS as u64)
            as u32;
        let data_blocks = unit_count * ALLOCATION_UNIT_BLOCKS as u32;
        Self {
            record_pairs: data_blocks / 8,
            data_blocks,
            spare_extents: unit_count.min(Self::MAX.spare_extents),
        }
    }

    fn validate(self) -> Result<(), InvalidField> {
        let (min, max) = (Self::MIN, Self::MAX);
        check_range("record_pairs", self.record_pairs, min.record_pairs..=max.record_pairs)?;
        check_range("data_blocks", self.data_blocks, min.data_blocks..=max.data_blocks)?;
        check_range("spare_extents", self.spare_extents, min.spare_extents..=max.spare_extents)
    }
}

/// The dimensions of an image, which determine the location of every structure.
#[derive(Clone, Copy, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Geometry {
    /// The journal's capacity.
    pub journal_config: JournalConfig,
    /// The size of the nugget address space that all regions share.
    pub nugget_count: u32,
    /// Normally one per mapped nugget, plus the spares. It is lower if the host limits the file
    /// size, and up to two per nugget in a backup that has been updated.
    pub extent_count: u32,
}

impl Geometry {
    /// The end offset of the two header copies, which is the same in every image.
    pub const HEADER_END: u64 = 2 * NUGGET_SIZE;

    /// Creates the geometry of a new volume of `size` bytes.
    pub fn new(size: u64, journal_config: JournalConfig) -> Result<Self> {
        check_size(size)?;
        journal_config
            .validate()
            .map_err(|error| Error::Invalid(format!("invalid journal size: {error}")))?;
        let nugget_count = size.div_ceil(NUGGET_SIZE) as u32;
        Ok(Self {
            journal_config,
            nugget_count,
            extent_count: nugget_count + journal_config.spare_extents,
        })
    }

    /// Checks a decoded value. The other methods may overflow on a geometry that fails this check.
    pub(crate) fn validate(&self) -> Result<(), InvalidField> {
        self.journal_config.validate().map_err(|error| error.within("journal_config"))?;
        check_range("nugget_count", self.nugget_count, 1..=(MAX_SIZE / NUGGET_SIZE) as u32)?;
        let max_extent_count = 2 * self.nugget_count + self.journal_config.spare_extents;
        check_range("extent_count", self.extent_count, self.min_extent_count()..=max_extent_count)
    }

    /// Returns a geometry with at least `nugget_count` nuggets, and with extents for `mapped_count`
    /// of them.
    pub fn grow_to(self, nugget_count: u32, mapped_count: u32) -> Result<Self> {
        if u64::from(nugget_count) * NUGGET_SIZE > MAX_SIZE {
            return Err(Error::Invalid(format!(
                "the total size of a volume's regions and mirrors must be at most {} TiB",
                MAX_SIZE >> 40
            )));
        }
        let grown = Self { nugget_count: nugget_count.max(self.nugget_count), ..self };
        Ok(Self {
            extent_count: grown.required_extent_count(mapped_count).max(self.extent_count),
            ..grown
        })
    }

    /// Returns the extents needed to store `mapped_count` nuggets, including the spares.
    pub(crate) fn required_extent_count(&self, mapped_count: u32) -> u32 {
        (mapped_count + self.journal_config.spare_extents).max(self.min_extent_count())
    }

    /// The lowest valid `extent_count`. The tree's nodes are in the first half of the node groups,
    /// so an image can omit the rest.
    pub fn min_extent_count(&self) -> u32 {
        (self.nugget_count - 1) / 1024 * EXTENTS_PER_NODE_GROUP + self.journal_config.spare_extents
    }

    /// The length of the image in bytes.
    pub fn image_length(&self) -> u64 {
        self.locate_extent(ExtentIndex(self.extent_count - 1))
            .add_blocks(ALLOCATION_UNIT_BLOCKS)
            .offset()
    }

    /// The byte range of each header copy.
    pub fn header_bytes(&self) -> [Range<u64>; 2] {
        HEADER_COPIES.map(|copy| copy.byte_range(ALLOCATION_UNIT_BLOCKS))
    }

    /// The byte range of the journal's record ring.
    pub fn record_ring_bytes(&self) -> Range<u64> {
        self.locate_record_pair(0).byte_range(2 * self.journal_config.record_pairs as usize)
    }

    /// The byte range of the journal's data ring.
    pub fn data_ring_bytes(&self) -> Range<u64> {
        self.locate_journal_block(0).byte_range(self.journal_config.data_blocks as usize)
    }

    /// The byte range of both journal rings.
    pub fn journal_bytes(&self) -> Range<u64> {
        self.record_ring_bytes().start..self.data_ring_bytes().end
    }

    /// The byte range of `extent`.
    pub fn extent_bytes(&self, extent: u32) -> Range<u64> {
        self.locate_extent(ExtentIndex(extent)).byte_range(ALLOCATION_UNIT_BLOCKS)
    }

    /// The byte range of the leaf area of the extent group that contains `extent`.
    pub fn leaf_area_bytes(&self, extent: u32) -> Range<u64> {
        self.locate_leaf_area(ExtentIndex(extent)).byte_range(ALLOCATION_UNIT_BLOCKS)
    }

    /// The byte range of the node area of node group `group`.
    pub fn node_area_bytes(&self, group: u32) -> Range<u64> {
        self.locate_node_area(group).byte_range(ALLOCATION_UNIT_BLOCKS)
    }

    /// The byte range of node group `group`.
    pub fn node_group_bytes(&self, group: u32) -> Range<u64> {
        self.locate_node_area(group)
            .byte_range(UNITS_PER_NODE_GROUP as usize * ALLOCATION_UNIT_BLOCKS)
    }

    /// The first block of the pair at `position` of the record ring. Positions increase
    /// monotonically and wrap around the ring.
    pub fn locate_record_pair(&self, position: u64) -> BlockIndex {
        BlockIndex(
            2 * ALLOCATION_UNIT_BLOCKS as u64
                + 2 * (position % u64::from(self.journal_config.record_pairs)),
        )
    }

    /// The block at `position` of the data ring. Positions increase monotonically and wrap around
    /// the ring.
    pub fn locate_journal_block(&self, position: u64) -> BlockIndex {
        let start = self.locate_record_pair(0).add_blocks(
            (2 * self.journal_config.record_pairs as usize)
                .next_multiple_of(ALLOCATION_UNIT_BLOCKS),
        );
        BlockIndex(start.0 + position % u64::from(self.journal_config.data_blocks))
    }

    /// Returns the index of `block` within the data ring, or `None` if it is outside.
    pub fn find_journal_index(&self, block: BlockIndex) -> Option<u64> {
        self.data_ring_bytes()
            .contains(&block.offset())
            .then(|| block.0 - self.locate_journal_block(0).0)
    }

    /// Returns the extent that contains `block`, if any.
    pub fn find_extent(&self, block: BlockIndex) -> Option<ExtentIndex> {
        find_last_matching(0..self.extent_count, |extent| {
            self.extent_bytes(extent).start <= block.offset()
        })
        .filter(|&extent| self.extent_bytes(extent).contains(&block.offset()))
        .map(ExtentIndex)
    }

    /// The first block of the node area of node group `group`.
    pub fn locate_node_area(&self, group: u32) -> BlockIndex {
        let start = self.locate_journal_block(0).add_blocks(
            (self.journal_config.data_blocks as usize).next_multiple_of(ALLOCATION_UNIT_BLOCKS),
        );
        BlockIndex(
            start.0 + u64::from(group) * UNITS_PER_NODE_GROUP * ALLOCATION_UNIT_BLOCKS as u64,
        )
    }

    fn locate_leaf_area(&self, extent: ExtentIndex) -> BlockIndex {
        let extent_group = extent.0 / EXTENT_GROUP_SIZE;
        let unit_count =
            1 + u64::from(extent_group % EXTENT_GROUPS_PER_NODE_GROUP) * UNITS_PER_EXTENT_GROUP;
        self.locate_node_area(extent_group / EXTENT_GROUPS_PER_NODE_GROUP)
            .add_blocks(unit_count as usize * ALLOCATION_UNIT_BLOCKS)
    }

    /// The block of leaf slot `slot` of `extent`. Checkpoints alternate between the two slots.
    pub fn locate_leaf(&self, extent: ExtentIndex, slot: bool) -> BlockIndex {
        self.locate_leaf_area(extent).add_blocks(
            (u32::from(slot) * EXTENT_GROUP_SIZE + extent.0 % EXTENT_GROUP_SIZE) as usize,
        )
    }

    /// The first block of `extent`.
    pub fn locate_extent(&self, extent: ExtentIndex) -> BlockIndex {
        self.locate_leaf_area(extent)
            .add_blocks((1 + extent.0 % EXTENT_GROUP_SIZE) as usize * ALLOCATION_UNIT_BLOCKS)
    }
}

/// Fails unless a volume or a region can have `size` bytes.
pub fn check_size(size: u64) -> Result<()> {
    validate_size(size).map_err(InvalidField::into_invalid_argument)
}

pub(crate) fn validate_size(size: u64) -> Result<(), InvalidField> {
    check_field(
        (1..=MAX_SIZE).contains(&size) && size.is_multiple_of(SECTOR_SIZE),
        "size",
        size,
        format_args!(
            "a multiple of {SECTOR_SIZE} bytes, from {SECTOR_SIZE} bytes to {} TiB",
            MAX_SIZE >> 40
        ),
    )
}

/// Binary search: returns the last value in `range` for which `predicate` is true. `predicate` must
/// be true on a prefix of `range`, and false on the rest.
pub fn find_last_matching(
    mut range: Range<u32>,
    mut predicate: impl FnMut(u32) -> bool,
) -> Option<u32> {
    let mut last = None;
    while !range.is_empty() {
        let middle = range.start.midpoint(range.end);
        if predicate(middle) {
            (last, range.start) = (Some(middle), middle + 1);
        } else {
            range.end = middle;
        }
    }
    last
}

const _: () = assert!(
    ALLOCATION_UNIT_BLOCKS * FLAKE_SIZE == 512 << 10
        && 2 * EXTENT_GROUP_SIZE as usize == ALLOCATION_UNIT_BLOCKS
);

#[cfg(test)]
mod tests {
    use super::*;

    fn create_default_geometry(size: u64) -> Geometry {
        Geometry::new(size, JournalConfig::for_size(size)).unwrap()
    }

    #[test]
    fn an_image_of_16_gib_or_more_is_at_most_3_percent_larger_than_its_volume() {
        for size in [16 << 30, (16 << 30) + 512, 100 << 30, 15 << 40, MAX_SIZE] {
            assert!(
                create_default_geometry(size).image_length() <= size + size * 3 / 100,
                "{size}"
            );
        }
    }

    #[test]
    fn no_two_parts_of_an_image_overlap() {
        let geometry = create_default_geometry(600 << 20);
        let mut parts = vec![geometry.record_ring_bytes(), geometry.data_ring_bytes()];
        parts.extend(geometry.header_bytes());
        parts.extend(
            (0..geometry.extent_count.div_ceil(512)).map(|group| geometry.node_area_bytes(group)),
        );
        for extent in (0..geometry.extent_count).map(ExtentIndex) {
            parts.push(geometry.extent_bytes(extent.0));
            parts
                .extend([false, true].map(|slot| geometry.locate_leaf(extent, slot).byte_range(1)));
        }
        parts.sort_by_key(|part| part.start);
        assert!(parts.is_sorted_by(|earlier, later| earlier.end <= later.start));
        assert_eq!(parts.last().unwrap().end, geometry.image_length());
    }
}
