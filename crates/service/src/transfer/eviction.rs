//! Evicts the data behind a sequential scan from the page cache.
//!
//! The scan then reuses a few pages. Allocating new pages would be most of its cost.

use std::sync::Arc;

use sluicebox_block::Storage;

use super::source::Source;
use crate::error::Result;

/// Eviction runs once per this many bytes, and stays this far behind, where no other thread works.
const EVICTION_INTERVAL: u64 = 16 << 20;
/// How far back each eviction starts. Pages that were dirty at one eviction are covered by the
/// next.
const EVICTION_WINDOW: u64 = 256 << 20;

/// Reports that a sequential scan of `storage` has reached `offset`. A failure to evict is ignored.
pub fn evict_behind(storage: &dyn Storage, offset: u64) {
    if offset > EVICTION_INTERVAL && offset.is_multiple_of(EVICTION_INTERVAL) {
        let _ = storage
            .invalidate_cache(offset.saturating_sub(EVICTION_WINDOW)..offset - EVICTION_INTERVAL);
    }
}

/// A source that evicts the pages of `storage` behind its reads.
pub struct EvictingSource {
    pub source: Box<dyn Source>,
    pub storage: Arc<dyn Storage>,
}

impl Source for EvictingSource {
    fn size(&self) -> u64 {
        self.source.size()
    }

    fn find_next_data(&self, offset: u64) -> Result<Option<u64>> {
        self.source.find_next_data(offset)
    }

    fn read(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        evict_behind(&*self.storage, offset);
        self.source.read(offset, buffer)
    }
}
