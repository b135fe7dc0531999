//! Nuggets that a checkpoint cannot finish because a block that they need is unreadable.
//!
//! The block may be intact, so the checkpoint must not mark its flakes as lost, and one bad sector must
//! not stop all writes. So the checkpoint *defers* the nugget: it keeps the nugget's pointer in the
//! tree, and logs the nugget's flakes again in the active layer for the next checkpoint to retry.
//!
//! Until then the blocks that could not be copied are *retained*: their extents are not freed, and
//! writers skip them in the data ring. This is not stored, because an open runs a checkpoint before
//! it allocates anything.

use std::collections::BTreeSet;

use sluicebox_format::geometry::Geometry;
use sluicebox_format::node::Pointer;
use sluicebox_format::record::{FlakeLocation, NuggetChange};
use sluicebox_format::units::{ExtentIndex, FlakeSet, NuggetIndex};

use super::CopiedNugget;
use crate::error::{Error, Result};
use crate::journal::space::JournalSpace;

#[derive(Clone)]
pub struct DeferredNugget {
    pub nugget: NuggetIndex,
    /// The position and current location of each flake that the frozen layer has.
    pub flakes: Vec<(usize, FlakeLocation)>,
}

/// The nuggets that one checkpoint has deferred.
#[derive(Clone, Default)]
pub struct Deferrals {
    pub nuggets: Vec<DeferredNugget>,
    pub retained_extents: BTreeSet<ExtentIndex>,
    /// Slots of the data ring.
    pub retained_journal_blocks: BTreeSet<u64>,
    record_bytes: usize,
}

impl Deferrals {
    /// Defers a nugget whose readable flakes are copied to `extent`, and returns its pointer for the new tree.
    /// Fails, which stalls the checkpoint, if the journal has no space to log it again.
    pub fn defer_nugget(
        &mut self,
        geometry: Geometry,
        space: &JournalSpace,
        copied: &CopiedNugget<'_>,
        extent: ExtentIndex,
    ) -> Result<Pointer> {
        // An extent that the nugget has left, and inherits nothing from, may already belong to another nugget.
        let is_old_pointer_stale = copied.old_pointer.extent() != Some(extent)
            && copied.delta.inherited_flakes().is_empty();
        let pointer = if is_old_pointer_stale { Pointer::empty() } else { copied.old_pointer };
        self.retained_extents.extend(pointer.extent().into_iter().chain([extent]));
        let mut flakes = Vec::new();
        for (position, &location) in copied.delta.get_locations(FlakeSet::ALL) {
            if copied.unreadable_flakes.contains(position) {
                self.retained_extents.extend(geometry.find_extent(location.block));
                self.retained_journal_blocks.extend(geometry.find_journal_index(location.block));
                flakes.push((position, location));
            } else {
                let block = geometry.locate_extent(extent).add_blocks(position);
                flakes.push((position, FlakeLocation { block, ..location }));
            }
        }
        self.record_bytes += NuggetChange::max_encoded_size(flakes.len());
        self.nuggets.push(DeferredNugget { nugget: copied.nugget, flakes });
        if !space.can_defer(self.record_bytes, self.retained_journal_blocks.len()) {
            return Err(Error::Unreadable(format!(
                "the journal cannot be emptied, since {} nuggets in it need unreadable blocks",
                self.nuggets.len()
            )));
        }
        Ok(pointer)
    }
}
