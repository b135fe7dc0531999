//! The extent allocator, and the host space behind the extents.
//!
//! An extent that its nugget has left is *retired* until that change is committed. It is *pinned* while
//! only a checkpoint can free it: it still holds unmigrated flakes, or the frozen layer may write back
//! into it. After that it is free.
//!
//! Invariant: a page of the free map is loaded before any of its extents is allocated or retired, and
//! stays loaded. So the tree is current for every page that is not loaded.

use std::collections::{BTreeMap, BTreeSet, btree_map};
use std::iter::successors;
use std::mem;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;

use parking_lot::{Mutex, MutexGuard};
use sluicebox_format::geometry::EXTENT_GROUP_SIZE;
use sluicebox_format::node::{EXTENTS_PER_PAGE, NodeId, Page};
use sluicebox_format::units::{ExtentIndex, FlakeSet, NuggetIndex};

use crate::context::ImageContext;
use crate::error::{Error, Result};
use crate::io_options::IoOptions;
use crate::maintenance::{MaintenanceTask, WriteError};
use crate::tree::Tree;

/// The capacity of `reserved_areas`. Forgetting an area only costs another reservation.
const MAX_RESERVED_AREAS: usize = 1 << 16;

#[derive(Clone, Copy, PartialEq)]
pub enum AllocationKind {
    /// The nugget has no extent.
    First,
    /// The nugget's previous extent stays allocated for a while, which uses up a spare extent.
    Replacement,
}

/// An extent that is allocated, and not yet assigned to its nugget.
#[derive(Clone, Copy)]
pub struct AllocatedExtent {
    pub extent: ExtentIndex,
    kind: AllocationKind,
    /// False if the extent gets its host space only by being written in full.
    has_host_space: bool,
}

/// An extent that its nugget has left.
#[derive(Clone, Copy)]
pub struct RetiredExtent {
    pub extent: ExtentIndex,
    /// Whether a trim retired it, so that its host space should be released.
    pub is_trimmed: bool,
    /// Whether its nugget was in the frozen layer.
    pub is_frozen: bool,
}

#[derive(Default)]
struct AllocatorState {
    /// The loaded pages of the free map. A set bit means in use, retired, pinned or in `preallocated_free`.
    pages: BTreeMap<u32, Box<Page>>,
    /// No bit below this extent is clear.
    lowest_free: u32,
    /// Free extents that still have their host space. They are the cheapest to write.
    preallocated_free: BTreeSet<ExtentIndex>,
    retired_count: usize,
    /// Extents that still hold unmigrated flakes of a relocated nugget.
    previous_extent_count: usize,
    /// Replacements that are allocated and not yet assigned.
    pending_replacement_count: usize,
    /// During a checkpoint, the committed retired extents that it may still write to.
    pinned_by_checkpoint: Option<Vec<RetiredExtent>>,
    /// The extents that the last checkpoint's deferred nuggets still need.
    retained: BTreeSet<ExtentIndex>,
    /// The members of `retained` that would otherwise be free.
    retained_free: Vec<RetiredExtent>,
    /// The offsets of node areas and leaf areas that are known to have host space.
    reserved_areas: BTreeSet<u64>,
}

impl AllocatorState {
    fn load_page(&mut self, tree: &Tree, index: u32, options: IoOptions) -> Result<&mut Page> {
        Ok(match self.pages.entry(index) {
            btree_map::Entry::Occupied(entry) => entry.into_mut(),
            btree_map::Entry::Vacant(entry) => {
                entry.insert(Box::new(tree.query(options, |view| view.get_free_map_page(index))?))
            }
        })
    }

    /// Sets and returns the lowest clear bit below `extent_count`.
    fn allocate_lowest(
        &mut self,
        tree: &Tree,
        extent_count: u32,
        options: IoOptions,
    ) -> Result<Option<ExtentIndex>> {
        while self.lowest_free < extent_count {
            let page_index = self.lowest_free / EXTENTS_PER_PAGE;
            let group = self.lowest_free % EXTENTS_PER_PAGE / EXTENT_GROUP_SIZE;
            if !self.pages.contains_key(&page_index)
                && tree
                    .query(options, |view| view.get_pointer(NodeId::map_page(page_index)))?
                    .is_full()
            {
                self.lowest_free = (page_index + 1) * EXTENTS_PER_PAGE;
                continue;
            }
            let page = self.load_page(tree, page_index, options)?;
            let used_count = page.extent_group_bitmaps()[group as usize].get().trailing_ones();
            let extent =
                ExtentIndex(page_index * EXTENTS_PER_PAGE + group * EXTENT_GROUP_SIZE + used_count);
            let is_free = used_count < EXTENT_GROUP_SIZE && extent.0 < extent_count;
            if is_free {
                page.set_extent_used(extent, true);
            }
            self.lowest_free = extent.0;
            if is_free {
                return Ok(Some(extent));
            }
        }
        Ok(None)
    }

    /// Clears the bit of `extent`. Returns whether its whole extent group is now free.
    fn clear_bit(&mut self, extent: ExtentIndex) -> bool {
        let page = self
            .pages
            .get_mut(&(extent.0 / EXTENTS_PER_PAGE))
            .expect("an extent's free map page is loaded before the extent is retired");
        page.set_extent_used(extent, false);
        self.lowest_free = self.lowest_free.min(extent.0);
        page.extent_group_bitmaps()[(extent.0 % EXTENTS_PER_PAGE / EXTENT_GROUP_SIZE) as usize] == 0
    }

    fn pinned_count(&self) -> usize {
        self.previous_extent_count + self.pinned_by_checkpoint.as_ref().map_or(0, Vec::len)
    }

    /// The error for a failed allocation: the task that frees the most extents, or `NoSpace`.
    fn exhaustion_error(&self) -> WriteError {
        match (self.retired_count, self.pinned_count()) {
            (0, 0) if !self.retained_free.is_empty() => {
                WriteError::NeedsMaintenance(MaintenanceTask::RetryDeferredNuggets)
            }
            (0, 0) => WriteError::Failed(Error::NoSpace),
            (retired, pinned) if retired > pinned => {
                WriteError::NeedsMaintenance(MaintenanceTask::Commit)
            }
            _ => WriteError::NeedsMaintenance(MaintenanceTask::Checkpoint),
        }
    }
}

pub struct Allocator {
    context: Arc<ImageContext>,
    /// Whether the image keeps all its host space.
    is_preallocated: bool,
    state: Mutex<AllocatorState>,
    /// Set during a secure erase, when every allocated or released extent must be erased too.
    /// Clearing it restarts the erase.
    is_erasing: AtomicBool,
}

impl Allocator {
    pub fn new(context: Arc<ImageContext>, is_preallocated: bool) -> Self {
        Self {
            context,
            is_preallocated,
            state: Mutex::default(),
            is_erasing: AtomicBool::new(false),
        }
    }

    /// Allocates an extent for `nugget`, with host space for it and for every node on its paths.
    /// `new_flakes` are about to be written to it.
    pub fn allocate(
        &self,
        tree: &Tree,
        nugget: NuggetIndex,
        kind: AllocationKind,
        new_flakes: FlakeSet,
        options: IoOptions,
    ) -> Result<AllocatedExtent, WriteError> {
        let (geometry, is_replacement) =
            (self.context.geometry(), kind == AllocationKind::Replacement);
        let mut state = self.state.lock();
        let spares_in_use =
            state.retired_count + state.pinned_count() + state.pending_replacement_count;
        if is_replacement && spares_in_use >= geometry.journal_config.spare_extents as usize {
            return Err(state.exhaustion_error());
        }
        let preallocated = state.preallocated_free.pop_first();
        let extent = match preallocated {
            Some(extent) => extent,
            None => state
                .allocate_lowest(tree, geometry.extent_count, options)?
                .ok_or_else(|| state.exhaustion_error())?,
        };
        state.pending_replacement_count += usize::from(is_replacement);

        let reserve_host_space = || {
            self.reserve_node_areas(state, nugget, extent)?;
            let (device, bytes) = (&self.context.device, geometry.extent_bytes(extent.0));
            let has_host_space = match preallocated {
                Some(_) => true,
                // If the storage cannot reserve, the full write allocates the space.
                None if new_flakes == FlakeSet::ALL => device.reserve(bytes)?,
                None => device.reserve_unused(bytes).map(|()| true)?,
            };
            if self.is_erasing() {
                self.context.erase_extent(extent)?;
            }
            Ok(AllocatedExtent { extent, kind, has_host_space })
        };
        reserve_host_space().map_err(|error| {
            self.punch_extents(vec![extent]);
            let mut state = self.state.lock();
            state.pending_replacement_count -= usize::from(is_replacement);
            if matches!(error, Error::NoSpace) { state.exhaustion_error() } else { error.into() }
        })
    }

    /// Loads the free map page of `extent` and reserves the node areas, before `nugget` changes or leaves it.
    pub fn prepare_change(
        &self,
        tree: &Tree,
        nugget: NuggetIndex,
        extent: ExtentIndex,
        options: IoOptions,
    ) -> Result<()> {
        let mut state = self.state.lock();
        state.load_page(tree, extent.0 / EXTENTS_PER_PAGE, options)?;
        // A sparse copy of the image has lost its reservations. A trim must work even if the host is full.
        match self.reserve_node_areas(state, nugget, extent) {
            Err(Error::NoSpace) => Ok(()),
            result => result,
        }
    }

    /// Reserves host space for the leaf in `extent`'s leaf area, and for the inner nodes above `nugget`
    /// and above `extent`'s free map page. It releases `state` before any I/O.
    fn reserve_node_areas(
        &self,
        state: MutexGuard<'_, AllocatorState>,
        nugget: NuggetIndex,
        extent: ExtentIndex,
    ) -> Result<()> {
        let geometry = self.context.geometry();
        let lowest_nodes =
            [NodeId::leaf(nugget).parent(), Some(NodeId::map_page(extent.0 / EXTENTS_PER_PAGE))];
        let nodes = lowest_nodes.into_iter().flat_map(|first| successors(first, |id| id.parent()));
        let areas = nodes
            .map(|id| geometry.node_area_bytes(id.node_group()))
            .chain([geometry.leaf_area_bytes(extent.0)]);
        let unreserved: BTreeMap<_, _> = areas
            .filter(|area| !state.reserved_areas.contains(&area.start))
            .map(|area| (area.start, area.end))
            .collect();
        drop(state);
        for (start, end) in unreserved {
            self.context.device.reserve_nodes(start..end)?;
            let reserved_areas = &mut self.state.lock().reserved_areas;
            if reserved_areas.len() == MAX_RESERVED_AREAS {
                reserved_areas.clear();
            }
            reserved_areas.insert(start);
        }
        Ok(())
    }

    /// Frees an extent whose write failed.
    pub fn cancel_allocation(&self, allocated: AllocatedExtent) {
        if allocated.has_host_space {
            self.state.lock().preallocated_free.insert(allocated.extent);
        } else {
            self.punch_extents(vec![allocated.extent]);
        }
        self.record_change(Some(allocated), 0, 0);
    }

    /// Accounts for a published change: the extent that it `assigned`, the number that it retired, and
    /// the change in the number of previous extents.
    pub fn record_change(
        &self,
        assigned: Option<AllocatedExtent>,
        retired_count: usize,
        previous_extent_delta: isize,
    ) {
        let replacement_count =
            usize::from(assigned.is_some_and(|extent| extent.kind == AllocationKind::Replacement));
        if (replacement_count, retired_count, previous_extent_delta) != (0, 0, 0) {
            let mut state = self.state.lock();
            state.pending_replacement_count -= replacement_count;
            state.retired_count += retired_count;
            state.previous_extent_count =
                state.previous_extent_count.strict_add_signed(previous_extent_delta);
        }
    }

    /// Frees the `extents` that a committed transaction retired, except those that the checkpoint pins.
    pub fn free_retired(&self, mut extents: Vec<RetiredExtent>) {
        if extents.is_empty() {
            return;
        }
        if let AllocatorState { pinned_by_checkpoint: Some(pinned), retired_count, .. } =
            &mut *self.state.lock()
        {
            pinned.extend(
                extents.extract_if(.., |extent| extent.is_frozen).inspect(|_| *retired_count -= 1),
            );
        }
        let count = extents.len();
        self.free_extents(extents);
        self.state.lock().retired_count -= count;
    }

    pub fn begin_checkpoint(&self) {
        self.state.lock().pinned_by_checkpoint = Some(Vec::new());
    }

    /// Frees what the checkpoint pinned, and the `previous_extents` that it migrated the last flakes from.
    /// Extents in `retained` stay allocated until the end of a checkpoint that does not retain them.
    pub fn end_checkpoint(
        &self,
        previous_extents: &[ExtentIndex],
        retained: &BTreeSet<ExtentIndex>,
    ) {
        let mut state = self.state.lock();
        let mut extents = state.pinned_by_checkpoint.take().unwrap_or_default();
        extents.append(&mut state.retained_free);
        state.retained.clone_from(retained);
        // They count as pinned until they are free, so that a writer waits instead of getting `NoSpace`.
        state.previous_extent_count += extents.len();
        // During recovery no page is loaded, and the new tree already has these extents as free.
        let loaded = previous_extents
            .iter()
            .filter(|extent| state.pages.contains_key(&(extent.0 / EXTENTS_PER_PAGE)));
        extents.extend(loaded.map(|&extent| RetiredExtent {
            extent,
            is_trimmed: false,
            is_frozen: true,
        }));
        drop(state);
        let count = extents.len();
        self.free_extents(extents);
        self.state.lock().previous_extent_count -= count;
    }

    /// Whether the last checkpoint deferred any nugget.
    pub fn has_retained_extents(&self) -> bool {
        !self.state.lock().retained.is_empty()
    }

    /// Punches those of `extents` that are free, which a crash may have prevented.
    /// Retained extents that the tree has as free stay allocated.
    pub fn punch_after_recovery(
        &self,
        tree: &Tree,
        mut extents: BTreeSet<ExtentIndex>,
    ) -> Result<()> {
        let mut free = Vec::new();
        extents.extend(&self.state.lock().retained);
        for extent in extents {
            let mut state = self.state.lock();
            let page = state.load_page(tree, extent.0 / EXTENTS_PER_PAGE, IoOptions::BACKGROUND)?;
            if !page.is_extent_used(extent) {
                page.set_extent_used(extent, true);
                if state.retained.contains(&extent) {
                    state.retained_free.push(RetiredExtent {
                        extent,
                        is_trimmed: false,
                        is_frozen: true,
                    });
                } else {
                    free.push(extent);
                }
            }
        }
        self.punch_extents(free);
        Ok(())
    }

    /// Releases the host space of all free extents.
    pub fn punch_free_extents(&self) {
        let extents = mem::take(&mut self.state.lock().preallocated_free);
        self.punch_extents(extents.into_iter().collect());
    }

    pub fn set_erasing(&self, is_erasing: bool) {
        self.is_erasing.store(is_erasing, SeqCst);
    }

    pub fn is_erasing(&self) -> bool {
        self.is_erasing.load(SeqCst)
    }

    /// Erases the free extents of the first extent group, from `first_group` on, that has data.
    /// Returns the next group, or `None` at the end.
    pub fn erase_free_extents(&self, tree: &Tree, first_group: u32) -> Result<Option<u32>> {
        let Some((group, extents)) = self.context.find_extent_group_with_data(first_group)? else {
            return Ok(None);
        };
        for extent in extents.map(ExtentIndex) {
            let mut state = self.state.lock();
            let page = state.load_page(tree, extent.0 / EXTENTS_PER_PAGE, IoOptions::BACKGROUND)?;
            if !page.is_extent_used(extent) || state.preallocated_free.contains(&extent) {
                self.context.erase_extent(extent)?;
            }
        }
        Ok(Some(group + 1))
    }

    /// Keeps up to `spare_extents` free extents preallocated, or none after a trim, and punches the rest.
    fn free_extents(&self, mut extents: Vec<RetiredExtent>) {
        let mut state = self.state.lock();
        let AllocatorState { retained, retained_free, preallocated_free, .. } = &mut *state;
        retained_free.extend(extents.extract_if(.., |retired| retained.contains(&retired.extent)));
        let has_trim = extents.iter().any(|retired| retired.is_trimmed);
        preallocated_free.extend(extents.iter().map(|retired| retired.extent));
        let keep_count = if has_trim {
            0
        } else {
            self.context.geometry().journal_config.spare_extents as usize
        };
        let surplus = (keep_count..preallocated_free.len())
            .filter_map(|_| preallocated_free.pop_last())
            .collect();
        drop(state);
        self.punch_extents(surplus);
    }

    /// Releases the host space of `extents`, and only then clears their bits, so that no writer reuses one meanwhile.
    fn punch_extents(&self, mut extents: Vec<ExtentIndex>) {
        let release = |bytes| {
            if !self.is_preallocated {
                self.context.device.release(bytes);
            }
        };
        let geometry = &self.context.geometry();
        extents.sort_unstable();
        for run in extents
            .chunk_by(|earlier, later| earlier.0 + 1 == later.0 && later.0 % EXTENT_GROUP_SIZE != 0)
        {
            let (first, last) = (run[0].0, run[run.len() - 1].0);
            release(geometry.extent_bytes(first).start..geometry.extent_bytes(last).end);
            // A secure erase skips these extents because their bits are set. If this fails, it must restart.
            if self.is_erasing()
                && run.iter().any(|&extent| self.context.erase_extent(extent).is_err())
            {
                self.set_erasing(false);
            }
            let mut state = self.state.lock();
            for &extent in run {
                if state.clear_bit(extent) {
                    state.reserved_areas.remove(&geometry.leaf_area_bytes(first).start);
                    release(geometry.leaf_area_bytes(first));
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use sluicebox_format::geometry::JournalConfig;

    use super::*;
    use crate::testing::TestImage;

    /// An allocator for 4 nuggets and 2 spare extents.
    struct Fixture {
        image: TestImage,
        allocator: Allocator,
    }

    impl Fixture {
        fn new() -> Self {
            let image = TestImage::new(4, JournalConfig::MIN);
            Self { allocator: Allocator::new(image.context.clone(), false), image }
        }

        fn allocate(&self, kind: AllocationKind) -> Result<AllocatedExtent, WriteError> {
            self.allocator.allocate(
                &self.image.tree,
                NuggetIndex(0),
                kind,
                FlakeSet::ALL,
                IoOptions::BLOCKING,
            )
        }

        /// Allocates until that fails. Returns the extents and the task that the error names.
        fn allocate_all(&self, kind: AllocationKind) -> (Vec<u32>, Option<MaintenanceTask>) {
            let mut extents = Vec::new();
            loop {
                match self.allocate(kind) {
                    Ok(allocated) => extents.push(allocated.extent.0),
                    Err(WriteError::NeedsMaintenance(task)) => return (extents, Some(task)),
                    Err(WriteError::Failed(Error::NoSpace)) => return (extents, None),
                    Err(error) => panic!("unexpected error: {error:?}"),
                }
            }
        }

        fn retire(&self, extent: u32, is_trimmed: bool, is_frozen: bool) -> Vec<RetiredExtent> {
            self.allocator.record_change(None, 1, 0);
            vec![RetiredExtent { extent: ExtentIndex(extent), is_trimmed, is_frozen }]
        }
    }

    #[test]
    fn extents_are_allocated_in_order_until_no_space_is_left() {
        assert_eq!(
            Fixture::new().allocate_all(AllocationKind::First),
            (vec![0, 1, 2, 3, 4, 5], None)
        );
    }

    #[test]
    fn replacements_are_limited_to_the_spare_extents() {
        let fixture = Fixture::new();
        let cancelled = fixture.allocate(AllocationKind::Replacement).unwrap();
        assert_eq!(fixture.allocate_all(AllocationKind::Replacement), (vec![1], None));
        fixture.allocator.cancel_allocation(cancelled);
        assert_eq!(fixture.allocate_all(AllocationKind::Replacement), (vec![0], None));
    }

    #[test]
    fn retired_extent_is_reused_only_after_the_commit() {
        let fixture = Fixture::new();
        fixture.allocate_all(AllocationKind::First);
        let retired = fixture.retire(3, false, false);
        assert_eq!(
            fixture.allocate_all(AllocationKind::First),
            (vec![], Some(MaintenanceTask::Commit))
        );
        fixture.allocator.free_retired(retired);
        assert_eq!(fixture.allocate_all(AllocationKind::First), (vec![3], None));
        assert!(fixture.image.storage.released_ranges.lock().is_empty());
    }

    #[test]
    fn extent_of_a_frozen_nugget_is_reused_only_after_a_checkpoint_that_does_not_retain_it() {
        let fixture = Fixture::new();
        let allocator = &fixture.allocator;
        fixture.allocate_all(AllocationKind::First);
        allocator.begin_checkpoint();
        allocator.free_retired(fixture.retire(2, false, true));
        assert_eq!(
            fixture.allocate_all(AllocationKind::First),
            (vec![], Some(MaintenanceTask::Checkpoint))
        );
        allocator.end_checkpoint(&[], &BTreeSet::from([ExtentIndex(2)]));
        assert_eq!(
            fixture.allocate_all(AllocationKind::First),
            (vec![], Some(MaintenanceTask::RetryDeferredNuggets))
        );
        allocator.begin_checkpoint();
        allocator.end_checkpoint(&[], &BTreeSet::new());
        assert_eq!(fixture.allocate_all(AllocationKind::First), (vec![2], None));
    }

    #[test]
    fn trim_releases_host_space_and_the_leaf_area_of_an_empty_group() {
        let fixture = Fixture::new();
        fixture.allocate(AllocationKind::First).unwrap();
        fixture.allocator.free_retired(fixture.retire(0, true, false));
        let geometry = fixture.image.context.geometry();
        assert_eq!(
            *fixture.image.storage.released_ranges.lock(),
            [geometry.extent_bytes(0), geometry.leaf_area_bytes(0)]
        );
    }

    #[test]
    fn failed_reservation_leaks_no_extent() {
        let fixture = Fixture::new();
        fixture.image.storage.is_full.store(true, SeqCst);
        assert_eq!(fixture.allocate_all(AllocationKind::Replacement), (vec![], None));
        fixture.image.storage.is_full.store(false, SeqCst);
        assert_eq!(fixture.allocate_all(AllocationKind::Replacement), (vec![0, 1], None));
    }
}
