//! Reporting which parts of a region are holes, zeros or data.

use std::ops::Range;

use sluicebox_block::ExtentStatus;
use sluicebox_engine::{AllocatedNugget, Result};
use sluicebox_format::units::{NUGGET_FLAKES, NuggetIndex};

use super::Region;

struct StatusBuilder {
    extents: Vec<ExtentStatus>,
    /// The bytes that are not described yet.
    remaining: Range<u64>,
}

impl StatusBuilder {
    /// Describes the remaining bytes before `end`, merging them into the last extent if it has the same status.
    fn extend_to(&mut self, end: u64, hole: bool, zero: bool) {
        let length = end.min(self.remaining.end).saturating_sub(self.remaining.start);
        self.remaining.start += length;
        match self.extents.last_mut() {
            _ if length == 0 => {}
            Some(last) if (last.hole, last.zero) == (hole, zero) => last.length += length,
            _ => self.extents.push(ExtentStatus { length, hole, zero }),
        }
    }
}

impl Region {
    /// Describes a prefix of the `length` bytes at `offset`, in at most `limit` extents.
    pub fn runs(&self, offset: u64, length: u64, limit: usize) -> Result<Vec<ExtentStatus>> {
        // This reads no data, so it does not suspend page-cache eviction.
        self.context.task_queue.record_client_request();
        let range = self.check_range(offset, length)?;
        let mut builder = StatusBuilder { extents: Vec::new(), remaining: range.clone() };
        for allocated in self.list_allocated(&range) {
            let AllocatedNugget { index, written, .. } = allocated?;
            let get_offset = |position| NuggetIndex(index).flake(position).offset();
            builder.extend_to(get_offset(0), true, true);
            for run in written.runs() {
                builder.extend_to(get_offset(run.start), false, true);
                builder.extend_to(get_offset(run.end), false, false);
            }
            builder.extend_to(get_offset(NUGGET_FLAKES), false, true);
            if builder.extents.len() > limit {
                break;
            }
        }
        // If the loop ended early, this extends only an extent that is truncated away.
        builder.extend_to(u64::MAX, true, true);
        builder.extents.truncate(limit);
        Ok(builder.extents)
    }
}
