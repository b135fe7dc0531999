//! Scanning the allocated nuggets of a nugget map. Every pass over a volume uses this cursor.

use std::ops::Range;

use sluicebox_format::header::region::NuggetMap;
use sluicebox_format::record::NuggetLocation;
use sluicebox_format::units::{FlakeSet, NuggetIndex};

use super::{Lookup, NuggetState};
use crate::error::Result;
use crate::tree::TreeView;

/// The most nuggets that one [`Scan`] visits. It bounds a step of a background task.
const NUGGETS_PER_SCAN: usize = 64;

/// The indices of a nugget map that a pass has not visited yet. It holds no lock and no reference.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ScanCursor {
    next: u32,
    end: u32,
}

impl Default for ScanCursor {
    /// A cursor over a whole nugget map, however much that grows.
    fn default() -> Self {
        Self::new(0..u32::MAX)
    }
}

impl ScanCursor {
    /// A cursor over `indices`.
    pub fn new(indices: Range<u32>) -> Self {
        Self { next: indices.start, end: indices.end }
    }

    /// The lowest index that has not been visited.
    pub fn next_index(self) -> u32 {
        self.next
    }

    /// Whether no index is left.
    pub fn is_finished(self) -> bool {
        self.next >= self.end
    }

    /// Continues at `index`, which may be before or after the current position.
    pub fn seek_to(&mut self, index: u32) {
        self.next = index;
    }

    /// Continues after `index`, or finishes if that is `None`.
    fn advance_past(&mut self, index: Option<u32>) {
        self.next = index.map_or(self.end, |index| index + 1);
    }
}

/// A nugget that has an extent, or whose metadata is lost.
#[derive(Clone, Copy)]
pub struct AllocatedNugget {
    /// The index within the nugget map.
    pub index: u32,
    /// The index within the volume.
    pub nugget: NuggetIndex,
    /// The flakes that hold data.
    pub written: FlakeSet,
}

/// One step of a pass, which visits at most 64 nuggets.
pub struct Scan<'a> {
    lookup: Lookup<'a>,
    remaining_count: usize,
}

impl<'a> Scan<'a> {
    pub(crate) fn new(lookup: Lookup<'a>) -> Self {
        Self { lookup, remaining_count: NUGGETS_PER_SCAN }
    }

    /// Whether this step has reached its limit.
    pub fn is_exhausted(&self) -> bool {
        self.remaining_count == 0
    }

    /// Returns the next allocated nugget of `nugget_map`, and moves `cursor` past it. The cost does not
    /// depend on the number of unallocated nuggets in between.
    ///
    /// Returns `None` if the step is exhausted, or if no nugget is left, which finishes `cursor`.
    pub fn next_nugget(
        &mut self,
        nugget_map: &NuggetMap,
        cursor: &mut ScanCursor,
    ) -> Result<Option<AllocatedNugget>> {
        let Some(remaining_count) = self.remaining_count.checked_sub(1) else { return Ok(None) };
        self.remaining_count = remaining_count;
        let allocated = self.find_allocated(nugget_map, *cursor)?;
        cursor.advance_past(allocated.map(|allocated| allocated.index));
        Ok(allocated)
    }

    /// Like [`next_nugget`](Self::next_nugget), over all nuggets of `view`, ignoring the memtable.
    pub(crate) fn next_tree_nugget(
        &mut self,
        view: &TreeView<'_>,
        cursor: &mut ScanCursor,
    ) -> Result<Option<NuggetIndex>> {
        let Some(remaining_count) = self.remaining_count.checked_sub(1) else { return Ok(None) };
        self.remaining_count = remaining_count;
        let end = cursor.end.min(self.lookup.context.geometry().nugget_count);
        let nugget = view.find_allocated(NuggetIndex(cursor.next)..NuggetIndex(end))?;
        cursor.advance_past(nugget.map(|nugget| nugget.0));
        Ok(nugget)
    }

    fn find_allocated(
        &self,
        nugget_map: &NuggetMap,
        cursor: ScanCursor,
    ) -> Result<Option<AllocatedNugget>> {
        let Lookup { memtable, tree, options, .. } = self.lookup;
        for (first_index, range) in nugget_map.nugget_ranges() {
            let to_nugget = |index: u32| {
                NuggetIndex(
                    range.start + index.clamp(first_index, first_index + range.nugget_count)
                        - first_index,
                )
            };
            let (mut nugget, end) = (to_nugget(cursor.next), to_nugget(cursor.end));
            while nugget < end {
                let NuggetState { allocation, is_active, is_frozen } =
                    self.lookup.get_state(nugget)?;
                let NuggetLocation { extent, written, .. } = allocation.location;
                if extent.is_some() || !written.is_empty() {
                    return Ok(Some(AllocatedNugget {
                        index: first_index + nugget.0 - range.start,
                        nugget,
                        written,
                    }));
                }
                nugget = nugget.next();
                if !is_active && !is_frozen {
                    let changed = memtable.find_changed(nugget..end).unwrap_or(end);
                    nugget = tree
                        .query(options, |view| view.find_allocated(nugget..changed))?
                        .unwrap_or(changed);
                }
            }
        }
        Ok(None)
    }
}
