//! Writing a frozen layer into the tree, one leaf parent at a time.
//!
//! Only committed flakes are written back, over blocks that the committed state no longer reads, and
//! nodes go to slots that the committed tree does not use. So a checkpoint can stop at any point and
//! be repeated. The journal space and the old slots are free only after the new roots are committed.

pub mod deferral;
#[cfg(test)]
mod tests;

use std::collections::BTreeMap;

use sluicebox_format::cipher_usage::CipherUsage;
use sluicebox_format::keys::keyring::{CipherMetadata, PerFlake};
use sluicebox_format::node::{NodeId, Page, Pointer};
use sluicebox_format::record::{AllocationDelta, CheckpointState, NuggetLocation};
use sluicebox_format::units::{
    BlockIndex, ExtentIndex, FlakeSet, NUGGET_FLAKES, NUGGET_SIZE, NuggetIndex, split_into_runs,
    to_byte_range,
};

use self::deferral::Deferrals;
use crate::context::ImageContext;
use crate::error::Result;
use crate::io_options::IoOptions;
use crate::journal::space::JournalSpace;
use crate::memtable::FrozenDeltas;
use crate::memtable::delta::NuggetDelta;
use crate::tree::update::{LostNodePolicy, TreeUpdate};
use crate::tree::{Node, Tree, TreeView};

/// Leaves are prefetched this many nuggets ahead, and leaf parents twice as far.
const LEAF_PREFETCH_DISTANCE: usize = 64;
/// The distance for flakes in the data ring, of which one nugget may have 512 KiB.
const JOURNAL_PREFETCH_DISTANCE: usize = 16;
/// Write-back of the page cache starts after this many writes. The device queues that many without
/// blocking, and stores them while the next ones are copied.
const WRITEBACK_INTERVAL: usize = 64;

/// A memtable layer that takes no more changes.
pub struct FrozenLayer {
    pub deltas: FrozenDeltas,
    pub allocation_delta: AllocationDelta,
    /// The position of the first record after the layer, which becomes the journal's tail.
    pub end_position: u64,
}

/// The state of a running checkpoint. A step that fails leaves it ready for a retry.
pub struct CheckpointJob {
    layer: FrozenLayer,
    /// The nuggets of `layer`, in ascending order.
    nuggets: Vec<NuggetIndex>,
    /// How many of `nuggets` are written back.
    done_count: usize,
    /// The extents that the installed tree names for nuggets which have left them.
    ///
    /// The tree names such an extent for as long as a deferred nugget has flakes in it, so a free map page
    /// that is recomputed from the tree has it as used, although an earlier checkpoint freed it.
    superseded_extents: Vec<ExtentIndex>,
    update: TreeUpdate,
    buffer: Vec<u8>,
    pub deferrals: Deferrals,
    /// Whether all of `layer` is known to be committed.
    pub is_layer_committed: bool,
    /// The new state, once its tree is durable.
    pub result: Option<CheckpointState>,
}

/// A nugget whose flakes are copied to its extent, and whose leaf is still to be written.
pub struct CopiedNugget<'a> {
    nugget: NuggetIndex,
    delta: &'a NuggetDelta,
    old_pointer: Pointer,
    unreadable_flakes: FlakeSet,
}

impl CheckpointJob {
    pub fn new(layer: FrozenLayer) -> Self {
        Self {
            nuggets: layer.deltas.list_nuggets(),
            layer,
            done_count: 0,
            superseded_extents: Vec::new(),
            update: TreeUpdate::new(LostNodePolicy::MarkChildrenLost),
            buffer: vec![0; NUGGET_SIZE as usize],
            deferrals: Deferrals::default(),
            is_layer_committed: false,
            result: None,
        }
    }

    pub fn has_pending_nuggets(&self) -> bool {
        self.done_count < self.nuggets.len()
    }

    pub fn done_ratio(&self) -> f64 {
        self.done_count as f64 / self.nuggets.len() as f64
    }

    /// The cipher metadata of the nodes that the new tree replaces.
    pub fn replaced_nodes(&self) -> &[CipherMetadata] {
        &self.update.replaced
    }

    /// The extents that the checkpoint migrates flakes out of.
    pub fn list_previous_extents(&self) -> Vec<ExtentIndex> {
        self.locations().filter_map(|location| location.previous_extent).collect()
    }

    fn locations(&self) -> impl Iterator<Item = NuggetLocation> {
        self.nuggets.iter().map(|&nugget| self.layer.deltas.get_delta(nugget).allocation.location)
    }

    /// Writes back the next nuggets that share a leaf parent, then their leaves, then that parent.
    /// It calls `start_writeback` after every `WRITEBACK_INTERVAL` data writes.
    pub fn write_next_leaf_parent(
        &mut self,
        context: &ImageContext,
        tree: &Tree,
        space: &JournalSpace,
        start_writeback: impl Fn(),
    ) -> Result<()> {
        let view = tree.view(IoOptions::BACKGROUND);
        let get_parent = |nugget| NodeId::leaf(nugget).parent().expect("a leaf has a parent");
        let pending = &self.nuggets[self.done_count..];
        let parent = get_parent(pending[0]);
        let siblings = &pending[..pending.partition_point(|&nugget| get_parent(nugget) == parent)];

        let (mut copied, mut write_count) = (Vec::with_capacity(siblings.len()), 0);
        for (index, &nugget) in (self.done_count..).zip(siblings) {
            self.prefetch_inputs(context, tree, index);
            let (delta, old_pointer) =
                (self.layer.deltas.get_delta(nugget), view.get_pointer(NodeId::leaf(nugget))?);
            let unreadable_flakes = write_back_nugget(
                context,
                delta,
                &old_pointer,
                &mut self.buffer,
                &mut write_count,
            )?;
            if write_count >= WRITEBACK_INTERVAL {
                start_writeback();
                write_count = 0;
            }
            copied.push(CopiedNugget { nugget, delta, old_pointer, unreadable_flakes });
        }

        // The leaves are written together because they are adjacent, so the kernel merges the writes.
        // The step may fail and be repeated, so new deferrals take effect only at its end.
        let mut new_deferrals = None;
        for copied in &copied {
            let CopiedNugget { nugget, delta, old_pointer, unreadable_flakes } = *copied;
            let NuggetLocation { extent, written, .. } = delta.allocation.location;
            self.superseded_extents.extend(old_pointer.extent().filter(|&old| Some(old) != extent));
            let pointer = match extent {
                None => Pointer::empty(),
                Some(extent) => match merge_leaf(&view, copied)?
                    .filter(|_| unreadable_flakes.is_empty())
                {
                    Some(leaf) => self.update.write_leaf(
                        &view,
                        nugget,
                        &old_pointer,
                        extent,
                        written,
                        leaf,
                    )?,
                    None => {
                        let deferrals = new_deferrals.get_or_insert_with(|| self.deferrals.clone());
                        deferrals.defer_nugget(context.geometry(), space, copied, extent)?
                    }
                },
            };
            self.update.set_pointer(NodeId::leaf(nugget), pointer);
        }
        self.update.write_inner_node(&view, parent)?;
        self.done_count += copied.len();
        if let Some(deferrals) = new_deferrals {
            self.deferrals = deferrals;
        }
        Ok(())
    }

    /// Starts the reads for the nuggets after number `index`. A nonblocking read that fails still
    /// starts the I/O, so the reads of many nodes overlap.
    fn prefetch_inputs(&self, context: &ImageContext, tree: &Tree, index: usize) {
        let (view, deltas) = (tree.view(IoOptions::NONBLOCKING), &self.layer.deltas);
        if let Some(&nugget) = self.nuggets.get(index + 2 * LEAF_PREFETCH_DISTANCE) {
            let _ = view.get_pointer(NodeId::leaf(nugget));
        }
        if let Some(&nugget) = self.nuggets.get(index + LEAF_PREFETCH_DISTANCE)
            && !deltas.get_delta(nugget).inherited_flakes().is_empty()
        {
            let _ = view.get_node(NodeId::leaf(nugget));
        }
        // Local storage still has the data ring in its page cache.
        if context.device.is_remote() {
            let last = index + JOURNAL_PREFETCH_DISTANCE;
            let nuggets =
                self.nuggets.iter().take(last + 1).skip(if index == 0 { 0 } else { last });
            let locations =
                nuggets.flat_map(|&nugget| deltas.get_delta(nugget).get_locations(FlakeSet::ALL));
            context.prefetch_journal_blocks(locations.map(|(_, location)| location.block));
        }
    }

    /// Writes the free map and the remaining inner nodes. It does not sync.
    ///
    /// `tree_usage` is the cipher usage of the installed tree. Returns the new state, and the correction
    /// to the memtable's cipher usage, which is nonzero only if damage forced a recount.
    pub fn write_upper_levels(
        &mut self,
        tree: &Tree,
        tree_usage: CipherUsage,
    ) -> Result<(CheckpointState, CipherUsage)> {
        let mut extent_changes =
            BTreeMap::from_iter(self.superseded_extents.iter().map(|&extent| (extent, false)));
        extent_changes.extend(&self.layer.allocation_delta.extents);
        extent_changes
            .extend(self.locations().filter_map(|location| Some((location.extent?, true))));
        extent_changes
            .extend(self.list_previous_extents().into_iter().map(|extent| (extent, false)));
        let mut expected_usage = tree_usage;
        expected_usage += &self.layer.allocation_delta.cipher_usage;

        let mut cipher_usage = expected_usage.clone();
        let roots = self.update.finish_checkpoint(
            &tree.view(IoOptions::BACKGROUND),
            &extent_changes,
            &mut cipher_usage,
        )?;
        if cipher_usage.needs_recount() && self.deferrals.nuggets.is_empty() {
            let summary = tree.view_at(roots, IoOptions::BACKGROUND).compute_summary()?;
            if summary.is_exact {
                cipher_usage = summary.cipher_usage;
            }
        }
        let correction = cipher_usage.subtract(&expected_usage);
        Ok((CheckpointState { roots, cipher_usage, tail: self.layer.end_position }, correction))
    }
}

/// Copies the ciphertext that is in the data ring or the previous extent to the nugget's extent, and
/// adds the number of writes to `write_count`. Returns the flakes that could not be read.
///
/// It does not decrypt, so a corrupt flake stays corrupt and still fails authentication.
fn write_back_nugget(
    context: &ImageContext,
    delta: &NuggetDelta,
    old_pointer: &Pointer,
    buffer: &mut [u8],
    write_count: &mut usize,
) -> Result<FlakeSet> {
    let Some(extent) = delta.allocation.location.extent else { return Ok(FlakeSet::NONE) };
    let geometry = context.geometry();
    let first_block = geometry.locate_extent(extent);
    let mut source_blocks = [None; NUGGET_FLAKES];
    if let Some(previous_extent) = old_pointer.extent().filter(|&old| old != extent) {
        for position in delta.inherited_flakes().iter() {
            source_blocks[position] =
                Some(geometry.locate_extent(previous_extent).add_blocks(position));
        }
    }
    for (position, location) in delta.get_locations(FlakeSet::ALL) {
        source_blocks[position] =
            Some(location.block).filter(|&block| block != first_block.add_blocks(position));
    }
    let mut unreadable = FlakeSet::NONE;
    for run in
        split_into_runs(&source_blocks, |earlier, later| earlier.is_some() == later.is_some())
    {
        let blocks: PerFlake<BlockIndex> =
            source_blocks[run.clone()].iter().flatten().copied().collect();
        for contiguous in split_into_runs(&blocks, |earlier, later| earlier.add_blocks(1) == *later)
        {
            let positions = run.start + contiguous.start..run.start + contiguous.end;
            let bytes = &mut buffer[to_byte_range(positions.clone())];
            let failed = context.device.read_blocks(
                blocks[contiguous.start],
                bytes,
                IoOptions::BACKGROUND,
            )?;
            unreadable |= FlakeSet(failed.0 << positions.start);
        }
        for positions in (FlakeSet::range(run.start..run.start + blocks.len()) - unreadable).runs()
        {
            context.device.write(
                first_block.add_blocks(positions.start),
                &buffer[to_byte_range(positions)],
            )?;
            *write_count += 1;
        }
    }
    Ok(unreadable)
}

/// Returns the nugget's new leaf. It reads the old leaf only if flakes are inherited from it, and
/// returns `None` if that is unreadable.
fn merge_leaf(view: &TreeView<'_>, copied: &CopiedNugget<'_>) -> Result<Option<Page>> {
    let CopiedNugget { nugget, delta, old_pointer, .. } = copied;
    let inherited = delta.inherited_flakes();
    let old_leaf = if inherited.is_empty() {
        Node::Empty
    } else {
        view.follow_pointer(NodeId::leaf(*nugget), old_pointer)?
    };
    match old_leaf {
        Node::Unreadable => return Ok(None),
        Node::Lost => tracing::error!(
            offset = nugget.flake(0).offset(),
            "integrity error: a leaf is lost, and with it up to 512 KiB"
        ),
        Node::Empty | Node::Present(_) => {}
    }
    let mut leaf = Page::ZERO;
    for run in inherited.runs() {
        let entries = &mut leaf.entries_mut()[run.clone()];
        match &old_leaf {
            Node::Present(old_leaf) => entries.copy_from_slice(&old_leaf.entries()[run]),
            _ => entries.fill(CipherMetadata::lost(old_pointer.cipher)),
        }
    }
    for (position, location) in delta.get_locations(FlakeSet::ALL) {
        leaf.entries_mut()[position] = location.entry;
    }
    Ok(Some(leaf))
}
