//! Evicting extents from the host's page cache behind a scan or a sequential write.
//!
//! A pass over the volume then reuses a few pages instead of displacing the whole cache. Allocating
//! new pages would also be most of its CPU time.

use std::mem;
use std::ops::Range;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use sluicebox_format::units::ExtentIndex;

use crate::context::ImageContext;

/// Client I/O suspends eviction for this many scanned nuggets: 1 GiB.
const SUSPENSION_NUGGETS: u32 = 2048;
/// Scanned extents are evicted in batches of this size. Batches overlap by half, because a folio
/// can span several extents and is evicted only if the range covers all of it.
const BATCH_EXTENTS: usize = 16;

/// Extents to evict. The owner of written extents calls [`evict`](Self::evict) after its sync,
/// because dirty pages cannot be evicted.
#[derive(Clone, Default)]
pub struct EvictionQueue(Vec<ExtentIndex>);

impl EvictionQueue {
    pub fn push(&mut self, extent: ExtentIndex) {
        self.0.push(extent);
    }

    pub fn append(&mut self, other: &mut Self) {
        self.0.append(&mut other.0);
    }

    /// Evicts the queued extents, with one call for each contiguous range, and empties the queue.
    pub fn evict(&mut self, context: &ImageContext) {
        let mut extents = mem::take(&mut self.0);
        extents.sort_unstable();
        extents.dedup();
        let ranges: Vec<_> =
            extents.iter().map(|extent| context.geometry().extent_bytes(extent.0)).collect();
        merge_adjacent(&ranges).for_each(|bytes| context.device.evict_from_cache(bytes));
    }
}

/// Joins consecutive `ranges` where one ends at the start of the next.
pub fn merge_adjacent(ranges: &[Range<u64>]) -> impl Iterator<Item = Range<u64>> {
    ranges
        .chunk_by(|earlier, later| earlier.end == later.start)
        .map(|run| run[0].start..run[run.len() - 1].end)
}

/// The eviction policy for scans. Client I/O suspends it, since clients may need the same pages.
#[derive(Default)]
pub struct DropBehind {
    /// How many more nuggets are scanned before eviction resumes.
    suspended_nuggets: AtomicU32,
    scanned: Mutex<EvictionQueue>,
}

impl DropBehind {
    pub fn suspend(&self) {
        // Loading first keeps the cache line shared between clients.
        if self.suspended_nuggets.load(Relaxed) != SUSPENSION_NUGGETS {
            self.suspended_nuggets.store(SUSPENSION_NUGGETS, Relaxed);
        }
    }

    /// Counts one nugget as scanned. Returns whether to evict it.
    pub fn should_evict_next(&self) -> bool {
        self.suspended_nuggets.try_update(Relaxed, Relaxed, |count| count.checked_sub(1)).is_err()
    }

    /// Queues a scanned `extent`, and evicts the batch if that is full.
    pub fn evict_in_batch(&self, context: &ImageContext, extent: ExtentIndex) {
        let mut scanned = self.scanned.lock();
        scanned.push(extent);
        if scanned.0.len() == BATCH_EXTENTS {
            let mut batch = scanned.clone();
            scanned.0.drain(..BATCH_EXTENTS / 2);
            drop(scanned);
            batch.evict(context);
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_client_request_suspends_eviction_for_a_fixed_nugget_count() {
        let policy = DropBehind::default();
        let count_kept =
            || (0..2 * SUSPENSION_NUGGETS).filter(|_| !policy.should_evict_next()).count() as u32;
        assert_eq!(count_kept(), 0);
        for _ in 0..2 {
            policy.suspend();
            assert_eq!(count_kept(), SUSPENSION_NUGGETS);
        }
    }
}
