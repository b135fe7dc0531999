//! The result of a pass that checks a volume's data.

use std::ops::Range;

use sluicebox_engine::{Defect, EventBus, FailedFlakes};
use sluicebox_format::header::region::RegionSpec;

/// The most ranges that one list holds.
const MAX_RANGES: usize = 10_000;

/// The damage that a verification or a backup found.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Report {
    /// Bytes of data that were checked, in all regions and mirrors.
    pub checked: u64,
    /// The data that fails authentication.
    pub corrupt: RangeList,
    /// The data that the storage cannot read.
    pub unreadable: RangeList,
    /// Copies of metadata and of mirrored flakes that fail authentication.
    pub corrupt_copies: u64,
    /// Copies of metadata and of mirrored flakes that the storage cannot read.
    pub unreadable_copies: u64,
    /// Whether there were bad copies, and all were rewritten from valid ones. This needs a writable volume.
    pub is_repaired: bool,
}

/// Byte ranges of a volume's regions.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct RangeList {
    /// Each range with its region's name, in order; the first 10,000 if there are more.
    pub ranges: Vec<(String, Range<u64>)>,
    /// The total length of all ranges, listed or not.
    pub byte_count: u64,
}

impl RangeList {
    fn add_range(&mut self, region_name: &str, bytes: Range<u64>) {
        self.byte_count += bytes.end - bytes.start;
        let is_full = self.ranges.len() >= MAX_RANGES;
        match self.ranges.last_mut() {
            Some((name, last)) if name == region_name && last.end == bytes.start => {
                last.end = bytes.end
            }
            _ if is_full => {}
            _ => self.ranges.push((region_name.to_owned(), bytes)),
        }
    }
}

impl Report {
    /// The number of corrupt and unreadable copies.
    pub fn count_bad_copies(&self) -> u64 {
        self.corrupt_copies + self.unreadable_copies
    }

    /// Adds the `lost` flakes of the nugget at `index` of `region` to the range lists.
    pub(crate) fn add_lost_flakes(&mut self, region: &RegionSpec, index: u32, lost: FailedFlakes) {
        for (flakes, defect) in lost.group_by_defect() {
            let list = match defect {
                Defect::Corrupt => &mut self.corrupt,
                Defect::Unreadable => &mut self.unreadable,
            };
            region
                .get_byte_ranges(index, flakes)
                .for_each(|bytes| list.add_range(&region.name, bytes));
        }
    }

    /// Counts each of `flakes` as a bad copy.
    pub(crate) fn add_bad_copies(&mut self, flakes: FailedFlakes) {
        self.corrupt_copies += (flakes.all - flakes.unreadable).len() as u64;
        self.unreadable_copies += flakes.unreadable.len() as u64;
    }

    /// Sends each listed range to the log and to the subscribers of `events`.
    pub(crate) fn publish_ranges(&self, events: &EventBus) {
        for (list, defect) in
            [(&self.corrupt, Defect::Corrupt), (&self.unreadable, Defect::Unreadable)]
        {
            for (region_name, bytes) in &list.ranges {
                events.report_damage(region_name, bytes.clone(), defect);
            }
        }
    }
}
