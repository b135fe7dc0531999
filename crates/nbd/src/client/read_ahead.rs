//! Read-ahead: detects sequential streams, and caches prefetched data until it is read.
//!
//! A read removes its bytes from the cache. The caller is responsible for caching them further.

use std::collections::VecDeque;
use std::ops::Range;
use std::sync::{Arc, OnceLock, Weak};

use bytes::Bytes;
use parking_lot::Condvar;
use rangemap::RangeMap;
use sluicebox_block::range::{intersect, to_buffer_range};

use super::buffer_cache::get_memory_cost;
use super::limits::{MAX_CACHE_BYTES, MAX_WINDOW_BYTES};
use super::reply_reader::{Reply, ReplyResult};
use crate::protocol::Command;

const MAX_STREAMS: usize = 32;
/// A read belongs to a stream if it starts within this many read lengths of the stream's end,
/// because several threads issue the reads of one stream out of order.
const REORDER_TOLERANCE: u64 = 8;
/// The number of reads after which a stream is read ahead. Two are often adjacent by chance.
const MIN_STREAM_READS: u64 = 3;

/// A read or block status request. It is sent only while a strong reference to it exists.
pub struct Fetch {
    pub command: Command,
    pub range: Range<u64>,
    pub result: OnceLock<ReplyResult>,
    /// Notified, under the session's mutex, when `result` is set.
    pub completed: Condvar,
}

impl Fetch {
    pub fn new(command: Command, range: Range<u64>) -> Arc<Self> {
        Arc::new(Self { command, range, result: OnceLock::new(), completed: Condvar::new() })
    }

    /// Returns the bytes of `part`, a subrange of `self.range`, from this fetch's `reply`.
    pub fn slice_reply(&self, reply: &Reply, part: &Range<u64>) -> Bytes {
        reply.data.slice(to_buffer_range(part, self.range.start))
    }
}

impl PartialEq for Fetch {
    fn eq(&self, other: &Self) -> bool {
        std::ptr::eq(self, other)
    }
}

impl Eq for Fetch {}

/// The prefetches, complete or not, whose bytes have not been read.
#[derive(Default)]
pub struct ReadAheadCache {
    ranges: RangeMap<u64, Arc<Fetch>>,
    /// Each fetch with its memory cost, oldest first. It may contain fetches that are consumed.
    eviction_queue: VecDeque<(Weak<Fetch>, usize)>,
    /// The sum of the costs in `eviction_queue`.
    memory_bytes: usize,
}

impl ReadAheadCache {
    pub fn insert(&mut self, fetch: Arc<Fetch>) {
        let cost = get_memory_cost((fetch.range.end - fetch.range.start) as usize);
        if self.memory_bytes + cost > MAX_CACHE_BYTES {
            self.evict_oldest();
        }
        self.memory_bytes += cost;
        self.eviction_queue.push_back((Arc::downgrade(&fetch), cost));
        self.ranges.insert(fetch.range.clone(), fetch);
    }

    pub fn remove(&mut self, range: Range<u64>) {
        if !range.is_empty() {
            self.ranges.remove(range);
        }
    }

    /// Returns the cached parts of `range`, each with its fetch.
    pub fn find_cached(
        &self,
        range: &Range<u64>,
    ) -> impl Iterator<Item = (Range<u64>, &Arc<Fetch>)> {
        self.ranges.overlapping(range).map(|(part, fetch)| (intersect(part, range), fetch))
    }

    /// Returns the parts of `range` that are not cached.
    pub fn find_gaps<'a>(&'a self, range: &'a Range<u64>) -> impl Iterator<Item = Range<u64>> {
        self.ranges.gaps(range)
    }

    /// Evicts fetches until the cache is at most three quarters full.
    fn evict_oldest(&mut self) {
        self.eviction_queue.retain(|(fetch, _)| fetch.strong_count() > 0);
        self.memory_bytes = self.eviction_queue.iter().map(|(_, cost)| cost).sum();
        while self.memory_bytes > MAX_CACHE_BYTES * 3 / 4
            && let Some((oldest, cost)) = self.eviction_queue.pop_front()
        {
            self.memory_bytes -= cost;
            let Some(oldest) = oldest.upgrade() else { continue };
            let parts = self.find_cached(&oldest.range).filter(|(_, fetch)| **fetch == oldest);
            for part in parts.map(|(part, _)| part).collect::<Vec<_>>() {
                self.ranges.remove(part);
            }
        }
    }
}

#[derive(Default)]
struct ReadStream {
    end_offset: u64,
    byte_count: u64,
    read_count: u64,
}

/// The last [`MAX_STREAMS`] streams of reads, most recent first.
#[derive(Default)]
pub struct StreamDetector(VecDeque<ReadStream>);

impl StreamDetector {
    /// Records `read`, and returns the range to read ahead, if any. Its length is twice the bytes
    /// that the stream has read, up to [`MAX_WINDOW_BYTES`].
    pub fn record_read(&mut self, read: &Range<u64>) -> Option<Range<u64>> {
        let length = read.end - read.start;
        let longest_nearby_index = (self.0.iter().enumerate())
            .filter(|(_, stream)| {
                read.start.abs_diff(stream.end_offset) <= REORDER_TOLERANCE * length
            })
            .max_by_key(|(_, stream)| stream.byte_count)
            .map(|(index, _)| index);
        let mut stream =
            longest_nearby_index.and_then(|index| self.0.remove(index)).unwrap_or_default();
        let has_advanced = read.end > stream.end_offset;
        if read.end != stream.end_offset {
            stream.end_offset = stream.end_offset.max(read.end);
            stream.byte_count += length;
            stream.read_count += 1;
        }
        let window = (has_advanced && stream.read_count >= MIN_STREAM_READS).then(|| {
            stream.end_offset..stream.end_offset + MAX_WINDOW_BYTES.min(2 * stream.byte_count)
        });
        self.0.truncate(MAX_STREAMS - 1);
        self.0.push_front(stream);
        window
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const MIB: u64 = 1 << 20;

    #[test]
    fn a_reordered_stream_is_read_ahead_and_random_reads_are_not() {
        let mut detector = StreamDetector::default();
        let mut window = None;
        for (step, chunk_index) in (0..).zip([1, 0, 2, 4, 3, 5]) {
            window = detector.record_read(&(chunk_index * MIB..(chunk_index + 1) * MIB));
            let distant_offset = (100 + step) * MIB;
            assert_eq!(detector.record_read(&(distant_offset..distant_offset + 4096)), None);
            assert_eq!(detector.record_read(&(900 * MIB..900 * MIB + 4096)), None);
        }
        assert_eq!(window, Some(6 * MIB..6 * MIB + MAX_WINDOW_BYTES));
    }

    #[test]
    fn a_full_cache_evicts_its_oldest_fetches() {
        let mut cache = ReadAheadCache::default();
        for start in (0..1000).map(|index| index * MIB) {
            cache.insert(Fetch::new(Command::Read, start..start + MIB / 2));
        }
        let offsets = Vec::from_iter(cache.find_cached(&(0..u64::MAX)).map(|(part, _)| part.start));
        assert!(offsets.len() as u64 * MIB / 2 <= MAX_CACHE_BYTES as u64);
        assert!(offsets.ends_with(&[999 * MIB]));
    }
}
