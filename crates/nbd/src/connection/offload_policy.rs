//! Decides when large chunks go to worker threads, so that a slow cipher uses several cores.
//!
//! A chunk is normally processed inline, which is fastest while socket I/O dominates. After several
//! consecutive slow chunks, a batch of chunks is offloaded. Offloading helps only if the jobs run
//! concurrently, so a batch without concurrency raises the threshold for the next batch.

use std::mem;
use std::time::{Duration, Instant};

use crate::limits::SLOW_CHUNK_THRESHOLD;

const CHUNKS_PER_BATCH: u32 = 15;
/// The number of consecutive slow chunks that starts a batch.
const SLOW_CHUNKS_BEFORE_BATCH: u32 = 4;
/// The same number after a batch without concurrency.
const SLOW_CHUNKS_AFTER_SERIAL_BATCH: u32 = 256;

#[derive(Default)]
pub struct OffloadPolicy {
    remaining_batch_chunks: u32,
    /// Whether any chunk of the current batch was offloaded while another job was in flight.
    is_batch_concurrent: bool,
    was_last_batch_serial: bool,
    slow_chunk_count: u32,
}

impl OffloadPolicy {
    /// Calls and times `process_chunk`, and returns its result: the number of bytes processed.
    /// Returns zero without calling it if the whole chunk should become a job.
    pub fn try_inline(&mut self, has_jobs: bool, process_chunk: impl FnOnce() -> usize) -> usize {
        if self.should_offload(has_jobs) {
            return 0;
        }
        let start_time = Instant::now();
        let processed_bytes = process_chunk();
        self.record_duration(start_time.elapsed());
        processed_bytes
    }

    /// Counts one chunk against the current batch. Returns false if there is no batch.
    fn should_offload(&mut self, has_jobs: bool) -> bool {
        let Some(remaining) = self.remaining_batch_chunks.checked_sub(1) else { return false };
        self.remaining_batch_chunks = remaining;
        self.is_batch_concurrent |= has_jobs;
        if remaining == 0 {
            self.was_last_batch_serial = !mem::take(&mut self.is_batch_concurrent);
            // After a concurrent batch, one slow chunk starts the next batch.
            self.slow_chunk_count = SLOW_CHUNKS_BEFORE_BATCH - 1;
        }
        true
    }

    fn record_duration(&mut self, duration: Duration) {
        self.slow_chunk_count =
            if duration > SLOW_CHUNK_THRESHOLD { self.slow_chunk_count + 1 } else { 0 };
        let required_count = if self.was_last_batch_serial {
            SLOW_CHUNKS_AFTER_SERIAL_BATCH
        } else {
            SLOW_CHUNKS_BEFORE_BATCH
        };
        if self.slow_chunk_count >= required_count {
            self.remaining_batch_chunks = CHUNKS_PER_BATCH;
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Returns how many of 1000 chunks are offloaded if only every `fast_period`th is fast.
    fn count_offloaded_chunks(fast_period: u32, has_jobs: bool) -> usize {
        let mut policy = OffloadPolicy::default();
        let is_offloaded = |index: &u32| {
            let is_offloaded = policy.should_offload(has_jobs);
            if !is_offloaded {
                let is_slow = !index.is_multiple_of(fast_period);
                policy.record_duration(SLOW_CHUNK_THRESHOLD * if is_slow { 2 } else { 0 });
            }
            is_offloaded
        };
        (1..=1000).filter(is_offloaded).count()
    }

    #[test]
    fn chunks_are_offloaded_only_while_slow_and_concurrent() {
        assert!(count_offloaded_chunks(u32::MAX, true) > 900);
        assert!(count_offloaded_chunks(u32::MAX, false) < 100);
        assert_eq!(count_offloaded_chunks(SLOW_CHUNKS_BEFORE_BATCH, true), 0);
    }
}
