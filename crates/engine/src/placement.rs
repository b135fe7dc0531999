//! Choosing where new flakes go: the cheapest location that overwrites nothing that recovery may need.
//!
//! The decision is pure. The caller allocates the extent or the journal blocks that it asks for.

use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use sluicebox_format::record::NuggetLocation;
use sluicebox_format::units::{ExtentIndex, FlakeSet, NUGGET_FLAKES, NuggetIndex};

use crate::memtable::delta::NuggetAllocation;

/// Predicts the nuggets that sequential writers enter next. A wrong prediction costs only speed.
#[derive(Default)]
pub struct SequentialDetector([AtomicU32; 32]);

impl SequentialDetector {
    /// Records a write of `new_flakes` to `nugget`, after which the active layer has `present_flakes`.
    pub fn record_write(
        &self,
        nugget: NuggetIndex,
        new_flakes: FlakeSet,
        present_flakes: FlakeSet,
    ) {
        if present_flakes == FlakeSet::ALL && new_flakes.contains(NUGGET_FLAKES - 1) {
            self.get_slot(nugget.next()).store(nugget.next().0, Relaxed);
        }
        if new_flakes.contains(0) {
            let _ = self.get_slot(nugget).compare_exchange(nugget.0, 0, Relaxed, Relaxed);
        }
    }

    /// Whether `request` starts the nugget after one that was just written in full.
    pub fn is_sequential(&self, request: &WriteRequest) -> bool {
        let nugget = request.nugget;
        nugget.0 != 0
            && request.new_flakes.contains(0)
            && self.get_slot(nugget).load(Relaxed) == nugget.0
    }

    fn get_slot(&self, nugget: NuggetIndex) -> &AtomicU32 {
        &self.0[nugget.0 as usize % self.0.len()]
    }
}

/// A change to one nugget.
#[derive(Clone, Copy)]
pub struct WriteRequest {
    pub nugget: NuggetIndex,
    pub new_flakes: FlakeSet,
    /// The cipher of `new_flakes`, as encoded in their metadata.
    pub cipher: u8,
    pub zeroed_flakes: FlakeSet,
    /// Whether the nugget keeps or gets an extent even if it ends up empty.
    pub provision: bool,
    /// Whether the nugget should move to another extent. `new_flakes` must then cover all written flakes.
    pub relocate: bool,
}

impl WriteRequest {
    pub fn for_zeroing(nugget: NuggetIndex, zeroed_flakes: FlakeSet, provision: bool) -> Self {
        Self {
            nugget,
            new_flakes: FlakeSet::NONE,
            cipher: 0,
            zeroed_flakes,
            provision,
            relocate: false,
        }
    }

    fn get_written_after(&self, before: &NuggetAllocation) -> FlakeSet {
        (before.location.written - self.zeroed_flakes) | self.new_flakes
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Placement {
    /// The flakes, if any, go to unreserved blocks of the nugget's extent.
    InPlace,
    /// The flakes go to the data ring, and a checkpoint writes them back.
    Journal,
    /// The nugget has no extent, and gets one.
    FirstExtent,
    /// The nugget moves to a new extent, and a checkpoint migrates the remaining flakes.
    Relocate,
    /// The nugget becomes empty, and gives up its extent.
    Deallocate,
}

pub fn choose_placement(
    request: &WriteRequest,
    before: &NuggetAllocation,
    is_sequential: bool,
) -> Placement {
    let WriteRequest { new_flakes, zeroed_flakes, provision, relocate, .. } = *request;
    if request.get_written_after(before).is_empty() && !provision {
        // An empty, provisioned nugget keeps its extent unless the trim covers all of it.
        let deallocates = zeroed_flakes == FlakeSet::ALL || !before.location.written.is_empty();
        return if deallocates { Placement::Deallocate } else { Placement::InPlace };
    }
    if before.location.extent.is_none() {
        return Placement::FirstExtent;
    }
    if (new_flakes & before.reserved_blocks()).is_empty() {
        return Placement::InPlace;
    }
    // From half a nugget on, migrating the rest costs no more than writing these flakes twice.
    let is_relocation_cheaper = new_flakes.len() >= NUGGET_FLAKES / 2 || is_sequential;
    // A nugget has at most one previous extent, so it relocates again only if nothing is left in that one.
    let replaces_all = relocate || new_flakes == FlakeSet::ALL;
    if replaces_all || (is_relocation_cheaper && before.location.previous_extent.is_none()) {
        Placement::Relocate
    } else {
        Placement::Journal
    }
}

/// The effect of a request on a nugget's extents.
pub struct WritePlan {
    pub placement: Placement,
    pub after: NuggetAllocation,
    /// The extents that the nugget no longer needs.
    pub retired_extents: [Option<ExtentIndex>; 2],
}

impl WritePlan {
    /// `new_extent` is required for `FirstExtent` and `Relocate`, and `None` otherwise.
    pub fn new(
        request: &WriteRequest,
        before: &NuggetAllocation,
        placement: Placement,
        new_extent: Option<ExtentIndex>,
    ) -> Self {
        let (mut after, mut retired_extents) = (*before, [None; 2]);
        if !matches!(placement, Placement::InPlace | Placement::Journal) {
            let NuggetLocation { extent, previous_extent, written } = before.location;
            let location = NuggetLocation { extent: new_extent, previous_extent: extent, written };
            after = NuggetAllocation {
                location,
                unmigrated_flakes: written,
                ..NuggetAllocation::default()
            };
            retired_extents[0] = previous_extent;
        }
        after.location.written = request.get_written_after(before);
        after.used_blocks |= request.new_flakes;
        after.unmigrated_flakes -= request.new_flakes | request.zeroed_flakes;
        if after.unmigrated_flakes.is_empty() {
            retired_extents[1] = after.location.previous_extent.take();
        }
        Self { placement, after, retired_extents }
    }
}

#[cfg(test)]
mod tests {
    use std::ops::Range;

    use super::*;

    const EXTENT: Option<ExtentIndex> = Some(ExtentIndex(1));
    const NEW_EXTENT: Option<ExtentIndex> = Some(ExtentIndex(2));

    fn write_request(flakes: Range<usize>) -> WriteRequest {
        WriteRequest {
            new_flakes: FlakeSet::range(flakes),
            ..WriteRequest::for_zeroing(NuggetIndex(1), FlakeSet::NONE, true)
        }
    }

    fn trim_request(flakes: Range<usize>) -> WriteRequest {
        WriteRequest::for_zeroing(NuggetIndex(1), FlakeSet::range(flakes), false)
    }

    fn allocation_with(flakes: Range<usize>) -> NuggetAllocation {
        let location = NuggetLocation {
            extent: EXTENT,
            previous_extent: None,
            written: FlakeSet::range(flakes),
        };
        NuggetAllocation { location, used_blocks: location.written, ..NuggetAllocation::default() }
    }

    #[test]
    fn placement_table() {
        use Placement::*;
        let full = allocation_with(0..128);
        let migrating = WritePlan::new(&write_request(0..64), &full, Relocate, NEW_EXTENT).after;
        let trimmed = WritePlan::new(&trim_request(0..8), &full, InPlace, None).after;
        let forced = WriteRequest { relocate: true, ..write_request(0..1) };
        #[rustfmt::skip]
        let cases = [
            ("first write",                      write_request(0..1),   NuggetAllocation::default(), false, FirstExtent),
            ("unused block",                     write_request(8..9),   allocation_with(0..8),       false, InPlace),
            ("small overwrite",                  write_request(0..63),  full,                        false, Journal),
            ("half a nugget",                    write_request(0..64),  full,                        false, Relocate),
            ("sequential overwrite",             write_request(0..1),   full,                        true,  Relocate),
            ("forced relocation",                forced,                allocation_with(0..1),       false, Relocate),
            ("rest of a relocated nugget",       write_request(64..65), migrating,                   false, InPlace),
            ("second partial relocation",        write_request(0..64),  migrating,                   true,  Journal),
            ("second full relocation",           write_request(0..128), migrating,                   false, Relocate),
            ("trimmed block",                    write_request(0..1),   trimmed,                     false, Journal),
            ("trimmed block, frozen layer",      write_request(0..1),   trimmed.into_inherited(),    false, Journal),
            ("partial trim",                     trim_request(0..4),    allocation_with(0..8),       false, InPlace),
            ("trim of the last flakes",          trim_request(0..8),    allocation_with(0..8),       false, Deallocate),
            ("partial trim, provisioned nugget", trim_request(0..8),    allocation_with(0..0),       false, InPlace),
            ("full trim, provisioned nugget",    trim_request(0..128),  allocation_with(0..0),       false, Deallocate),
        ];
        for (name, request, before, is_sequential, expected) in cases {
            assert_eq!(choose_placement(&request, &before, is_sequential), expected, "{name}");
        }
    }

    #[test]
    fn previous_extent_is_retired_with_its_last_flake() {
        let relocated = WritePlan::new(
            &write_request(0..64),
            &allocation_with(0..128),
            Placement::Relocate,
            NEW_EXTENT,
        );
        assert_eq!(
            (relocated.after.location.previous_extent, relocated.retired_extents),
            (EXTENT, [None; 2])
        );
        let completed =
            WritePlan::new(&write_request(64..128), &relocated.after, Placement::InPlace, None);
        assert_eq!(
            (completed.after.location.previous_extent, completed.retired_extents),
            (None, [None, EXTENT])
        );
        let trimmed =
            WritePlan::new(&trim_request(0..128), &relocated.after, Placement::Deallocate, None);
        assert_eq!(
            (trimmed.after.location.extent, trimmed.retired_extents),
            (None, [EXTENT, NEW_EXTENT])
        );
    }

    #[test]
    fn write_after_a_full_nugget_is_sequential_once() {
        let (detector, request) = (SequentialDetector::default(), write_request(0..1));
        detector.record_write(NuggetIndex(0), FlakeSet::single(127), FlakeSet::range(1..128));
        assert!(!detector.is_sequential(&request));
        detector.record_write(NuggetIndex(0), FlakeSet::single(127), FlakeSet::ALL);
        assert!(detector.is_sequential(&request) && !detector.is_sequential(&write_request(1..2)));
        detector.record_write(request.nugget, request.new_flakes, request.new_flakes);
        assert!(!detector.is_sequential(&request));
    }
}
