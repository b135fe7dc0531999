//! The changes to one nugget in one layer of the memtable.

use sluicebox_format::node::Pointer;
use sluicebox_format::record::{FlakeLocation, NuggetChange, NuggetLocation};
use sluicebox_format::units::{FlakeSet, NuggetIndex};

/// The extents of a nugget, and which blocks of its extent must not be overwritten.
#[derive(Clone, Copy, Default)]
pub struct NuggetAllocation {
    pub location: NuggetLocation,
    /// Blocks of the extent that this layer has used, or that hold a flake once the layer below is in the tree.
    pub used_blocks: FlakeSet,
    /// Blocks of the extent that are needed until the layer below is in the tree.
    pub pinned_blocks: FlakeSet,
    /// Flakes that keep the previous extent allocated.
    pub unmigrated_flakes: FlakeSet,
}

impl NuggetAllocation {
    /// The allocation of a nugget that is only in the tree.
    pub fn from_pointer(pointer: &Pointer) -> Self {
        let location = NuggetLocation {
            extent: pointer.extent(),
            previous_extent: None,
            written: pointer.written(),
        };
        Self { location, used_blocks: location.written, ..Self::default() }
    }

    /// The blocks of the extent that some state, committed or not, may need, or that a checkpoint may
    /// write back to. The others can be written in place.
    pub fn reserved_blocks(&self) -> FlakeSet {
        self.used_blocks | self.pinned_blocks
    }

    /// Converts a frozen allocation to what the active layer inherits: the checkpoint will write every
    /// flake back to the extent, and free the previous extent.
    pub fn into_inherited(self) -> Self {
        let location = NuggetLocation { previous_extent: None, ..self.location };
        Self {
            location,
            used_blocks: location.written,
            pinned_blocks: self.used_blocks,
            unmigrated_flakes: FlakeSet::NONE,
        }
    }
}

/// A nugget's allocation, and the flakes that were written in this layer.
#[derive(Default)]
pub struct NuggetDelta {
    pub allocation: NuggetAllocation,
    present_flakes: FlakeSet,
    /// One for each of `present_flakes`, in order.
    locations: Vec<FlakeLocation>,
}

impl NuggetDelta {
    /// The flakes that were written in this layer.
    pub fn present_flakes(&self) -> FlakeSet {
        self.present_flakes
    }

    /// The written flakes that a lower layer has.
    pub fn inherited_flakes(&self) -> FlakeSet {
        self.allocation.location.written - self.present_flakes
    }

    /// The position and location of each present flake among `flakes`, in order.
    pub fn get_locations(&self, flakes: FlakeSet) -> impl Iterator<Item = (usize, &FlakeLocation)> {
        (self.present_flakes & flakes)
            .iter()
            .map(|position| (position, &self.locations[self.count_before(position)]))
    }

    /// Sets the allocation, drops the flakes that it no longer has, and adds `new_flakes` at `locations`.
    pub fn apply_change(
        &mut self,
        allocation: NuggetAllocation,
        new_flakes: FlakeSet,
        locations: &[FlakeLocation],
    ) {
        self.allocation = allocation;
        for run in (self.present_flakes - allocation.location.written).runs() {
            self.locations.drain(self.count_before(run.start)..self.count_before(run.end));
            self.present_flakes -= FlakeSet::range(run);
        }
        let mut locations = locations.iter().copied();
        for run in new_flakes.runs() {
            let replaced = self.count_before(run.start)..self.count_before(run.end);
            self.locations.splice(replaced, locations.by_ref().take(run.len()));
            self.present_flakes |= FlakeSet::range(run);
        }
        if self.locations.is_empty() {
            self.locations.shrink_to_fit();
        }
    }

    /// Returns the record entry for a transaction that wrote `dirty_flakes` of `nugget`.
    pub fn to_change(&self, nugget: NuggetIndex, dirty_flakes: FlakeSet) -> NuggetChange {
        NuggetChange {
            nugget,
            nugget_location: self.allocation.location,
            new_flakes: self.present_flakes & dirty_flakes,
            flake_locations: self
                .get_locations(dirty_flakes)
                .map(|(_, location)| *location)
                .collect(),
        }
    }

    /// The number of present flakes below `position`, which is its index in `locations`.
    fn count_before(&self, position: usize) -> usize {
        (self.present_flakes & FlakeSet::below(position)).len()
    }
}
