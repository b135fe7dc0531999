//! The Merkle tree's nodes: their identifiers, locations and encoding.

use std::ops::Range;

use borsh::{BorshDeserialize, BorshSerialize};
use zerocopy::little_endian::{U32, U64, U128};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::geometry::{ALLOCATION_UNIT_BLOCKS, Geometry};
use crate::keys::keyring::{CipherMetadata, Generation};
use crate::units::{
    Block, BlockIndex, ExtentIndex, FLAKE_SIZE, FlakeSet, NUGGET_FLAKES, NuggetIndex,
};

/// The number of children of an inner node.
pub const FANOUT: u32 = 64;
/// The level of a root. It is the same for every volume size, so growth never rebuilds a tree.
pub const ROOT_LEVEL: u8 = 5;
/// The number of extents that one page of the free map covers.
pub const EXTENTS_PER_PAGE: u32 = FLAKE_SIZE as u32 * 8;

/// The two trees of a volume.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub enum TreeKind {
    /// The tree of nugget metadata. Level 0 holds the leaves, and level 1 the leaf parents.
    Nuggets = 0,
    /// The tree of the free map. Level 1 holds the bitmap pages; there is no level 0.
    FreeMap = 1,
}

/// Identifies a node by its tree, level and index.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord)]
pub struct NodeId {
    /// The tree.
    pub kind: TreeKind,
    /// The height above the leaves, from 0 to [`ROOT_LEVEL`].
    pub level: u8,
    /// The index among the nodes of that level.
    pub index: u32,
}

impl NodeId {
    /// The root of the tree `kind`.
    pub fn root(kind: TreeKind) -> Self {
        Self { kind, level: ROOT_LEVEL, index: 0 }
    }

    /// The leaf of `nugget`.
    pub fn leaf(nugget: NuggetIndex) -> Self {
        Self { kind: TreeKind::Nuggets, level: 0, index: nugget.0 }
    }

    /// The free-map page `index`.
    pub fn map_page(index: u32) -> Self {
        Self { kind: TreeKind::FreeMap, level: 1, index }
    }

    /// The parent, or `None` for a root.
    pub fn parent(self) -> Option<Self> {
        (self.level < ROOT_LEVEL).then_some(Self {
            level: self.level + 1,
            index: self.index / FANOUT,
            ..self
        })
    }

    /// The child at `position`, which is below [`FANOUT`].
    pub fn child(self, position: usize) -> Self {
        Self { level: self.level - 1, index: self.index * FANOUT + position as u32, ..self }
    }

    /// The position of this node's pointer in its parent.
    pub fn position(self) -> usize {
        (self.index % FANOUT) as usize
    }

    /// The indices of this node's descendants at `level`.
    pub fn descendants(self, level: u8) -> Range<u32> {
        let width = FANOUT.pow(u32::from(self.level - level));
        self.index * width..(self.index + 1) * width
    }

    /// Whether the node covers at least one nugget or extent of `geometry`.
    pub fn exists_in(self, geometry: &Geometry) -> bool {
        match self.kind {
            TreeKind::Nuggets => self.descendants(0).start < geometry.nugget_count,
            TreeKind::FreeMap => {
                self.descendants(1).start < geometry.extent_count.div_ceil(EXTENTS_PER_PAGE)
            }
        }
    }

    /// The associated data that binds a node's ciphertext to its identifier.
    pub fn address(self) -> u64 {
        (self.kind as u64) << 40 | u64::from(self.level) << 32 | u64::from(self.index)
    }

    /// The node group whose node area stores this inner node. Each area stores 16 leaf parents.
    pub fn node_group(self) -> u32 {
        let first = self.descendants(1).start;
        match self.kind {
            TreeKind::Nuggets => first / 16,
            TreeKind::FreeMap => first * 32,
        }
    }

    /// Returns level-1 nodes whose paths to the roots include every node stored in `group`.
    pub fn level1_nodes_for_group(group: u32) -> impl Iterator<Item = Self> {
        let leaf_parent = |index| Self { kind: TreeKind::Nuggets, level: 1, index };
        (group * 16..(group + 1) * 16).map(leaf_parent).chain([Self::map_page(group / 32)])
    }

    /// The blocks of the two redundant copies of this inner node in `slot`.
    pub fn copy_blocks(self, slot: bool, geometry: &Geometry) -> [BlockIndex; 2] {
        let block_in_slot = match (self.kind, usize::from(self.level)) {
            (TreeKind::Nuggets, 1) => self.index as usize % 16,
            (TreeKind::Nuggets, level) => 14 + level,
            (TreeKind::FreeMap, level) => 19 + level,
        };
        let first = geometry
            .locate_node_area(self.node_group())
            .add_blocks(usize::from(slot) * ALLOCATION_UNIT_BLOCKS / 4 + block_in_slot);
        [first, first.add_blocks(ALLOCATION_UNIT_BLOCKS / 2)]
    }
}

/// A parent's entry for one child.
#[derive(Clone, Copy, PartialEq, Eq, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
pub struct Pointer {
    /// The child's cipher metadata, or zeros if there is no child.
    pub entry: CipherMetadata,
    /// The nugget's written flakes. All ones with a zero `entry` marks a lost child.
    written: U128,
    /// The nugget's extent index plus one, or zero if it has no extent.
    extent: U32,
    /// Which of its two slots holds the child.
    slot: u8,
    /// The cipher number that all written flakes of the nugget share, or zero if they differ.
    pub cipher: u8,
    /// 1 for a free-map page that has no free extent.
    full: u8,
    /// The key generation that all written flakes of the nugget share, or zero if they differ.
    pub generation: Generation,
    unused: [u8; 8],
}

impl Pointer {
    /// The pointer to a subtree that has never been written.
    pub fn empty() -> Self {
        Self::new_zeroed()
    }

    /// The pointer to a child that was lost to damage. Its flakes count as written, so reads fail
    /// instead of returning zeros.
    pub fn lost() -> Self {
        Self { written: FlakeSet::ALL.0.into(), ..Self::empty() }
    }

    /// A placeholder for a child of an unreadable node. Only read-only passes use it, so it is
    /// never stored.
    pub fn unreadable() -> Self {
        Self { slot: 1, ..Self::lost() }
    }

    /// The pointer to an inner node or free-map page that was sealed as `entry` into `slot`.
    pub fn for_node(entry: CipherMetadata, slot: bool, full: bool) -> Self {
        Self { entry, slot: slot.into(), full: full.into(), ..Self::empty() }
    }

    /// The pointer for a nugget that is stored in `extent` and has no leaf yet.
    pub fn for_extent(extent: ExtentIndex) -> Self {
        Self { extent: (extent.0 + 1).into(), ..Self::empty() }
    }

    /// Sets `written`, and the cipher and generation that those flakes of `leaf` share.
    pub fn with_flakes(self, written: FlakeSet, leaf: &Page) -> Self {
        let common = |field: fn(&CipherMetadata) -> u8| {
            let values = written.runs().flat_map(|run| &leaf.entries()[run]).map(field);
            values.reduce(|common, value| if common == value { common } else { 0 }).unwrap_or(0)
        };
        let (cipher, generation) = (common(|it| it.cipher), common(|it| it.generation));
        Self { written: written.0.into(), cipher, generation, ..self }
    }

    /// Sets the leaf's cipher metadata and slot.
    pub fn with_leaf(self, entry: CipherMetadata, slot: bool) -> Self {
        Self { entry, slot: slot.into(), ..self }
    }

    /// Whether this is [`empty`](Self::empty).
    pub fn is_empty(&self) -> bool {
        *self == Self::empty()
    }

    /// Whether a child node is stored.
    pub fn has_child(&self) -> bool {
        self.entry.cipher != 0
    }

    /// The nugget's written flakes.
    pub fn written(&self) -> FlakeSet {
        FlakeSet(self.written.get())
    }

    /// The nugget's extent.
    pub fn extent(&self) -> Option<ExtentIndex> {
        self.extent.get().checked_sub(1).map(ExtentIndex)
    }

    /// Which of its two slots holds the child.
    pub fn slot(&self) -> bool {
        self.slot != 0
    }

    /// Whether the free-map page has no free extent.
    pub fn is_full(&self) -> bool {
        self.full != 0
    }
}

impl BorshSerialize for Pointer {
    fn serialize<W: std::io::Write>(&self, writer: &mut W) -> std::io::Result<()> {
        writer.write_all(self.as_bytes())
    }
}

impl BorshDeserialize for Pointer {
    fn deserialize_reader<R: std::io::Read>(reader: &mut R) -> std::io::Result<Self> {
        Ok(zerocopy::transmute!(<[u8; 64]>::deserialize_reader(reader)?))
    }
}

/// A node's authenticated plaintext. Its tree and level determine whether it holds pointers, leaf
/// entries or a bitmap.
#[derive(Clone)]
pub struct Page(pub Block);

impl Page {
    /// The contents of a node that has never been written.
    pub const ZERO: Self = Self([0; FLAKE_SIZE]);

    /// The child pointers of an inner node.
    pub fn pointers(&self) -> &[Pointer; FANOUT as usize] {
        zerocopy::transmute_ref!(&self.0)
    }

    /// The child pointers of an inner node, for modification.
    pub fn pointers_mut(&mut self) -> &mut [Pointer; FANOUT as usize] {
        zerocopy::transmute_mut!(&mut self.0)
    }

    /// The per-flake entries of a leaf.
    pub fn entries(&self) -> &[CipherMetadata; NUGGET_FLAKES] {
        zerocopy::transmute_ref!(&self.0)
    }

    /// The per-flake entries of a leaf, for modification.
    pub fn entries_mut(&mut self) -> &mut [CipherMetadata; NUGGET_FLAKES] {
        zerocopy::transmute_mut!(&mut self.0)
    }

    /// The words of a free-map page: one per extent group, with a set bit for each used extent.
    pub fn extent_group_bitmaps(&self) -> &[U64; FLAKE_SIZE / 8] {
        zerocopy::transmute_ref!(&self.0)
    }

    /// Whether this free-map page marks `extent` as used.
    pub fn is_extent_used(&self, extent: ExtentIndex) -> bool {
        let bit = extent.0 % EXTENTS_PER_PAGE;
        self.0[bit as usize / 8] >> (bit % 8) & 1 == 1
    }

    /// Sets the bit of `extent` in this free-map page to `used`.
    pub fn set_extent_used(&mut self, extent: ExtentIndex, used: bool) {
        let bit = extent.0 % EXTENTS_PER_PAGE;
        let (byte, mask) = (&mut self.0[bit as usize / 8], 1 << (bit % 8));
        *byte = if used { *byte | mask } else { *byte & !mask };
    }
}

/// The pointers to both roots, indexed by [`TreeKind`].
#[derive(Clone, Copy, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Roots(pub [Pointer; 2]);

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::geometry::JournalConfig;

    #[test]
    fn inner_nodes_have_distinct_blocks_within_the_shortest_image() {
        for size in [512, 1 << 30, (257 << 30) + 4096, 2 << 40] {
            let mut geometry = Geometry::new(size, JournalConfig::for_size(size)).unwrap();
            let mut blocks = BTreeSet::new();
            for extents in [geometry.extent_count, geometry.min_extent_count()] {
                geometry.extent_count = extents;
                blocks.clear();
                let mut nodes =
                    vec![NodeId::root(TreeKind::Nuggets), NodeId::root(TreeKind::FreeMap)];
                while let Some(node) = nodes.pop() {
                    for block in
                        [false, true].into_iter().flat_map(|slot| node.copy_blocks(slot, &geometry))
                    {
                        assert!(blocks.insert(block), "{node:?} shares a block");
                        assert!(
                            geometry.node_area_bytes(node.node_group()).contains(&block.offset())
                        );
                        assert!(
                            block.offset() < geometry.image_length(),
                            "{node:?} lies past the end"
                        );
                    }
                    if node.level > 1 {
                        nodes.extend(
                            (0..64)
                                .map(|child| node.child(child))
                                .filter(|child| child.exists_in(&geometry)),
                        );
                    }
                }
            }
        }
    }
}
