//! Group commit for the flush requests of one connection.
//!
//! Invariant: a request completes only with a device flush that began after the request was queued.
//! At most one flush is in progress, and all requests that are queued meanwhile share the next.

use std::mem;

/// The requests, of type `R`, that wait for a device flush.
pub struct FlushBatcher<R> {
    /// The requests that the flush in progress covers.
    current_batch: Vec<R>,
    /// The requests that were queued after that flush began.
    next_batch: Vec<R>,
}

impl<R> Default for FlushBatcher<R> {
    fn default() -> Self {
        Self { current_batch: Vec::new(), next_batch: Vec::new() }
    }
}

impl<R> FlushBatcher<R> {
    /// Queues `request` for the next flush. Its own device calls must have returned.
    pub fn push(&mut self, request: R) {
        self.next_batch.push(request);
    }

    /// The number of requests in both batches.
    pub fn request_count(&self) -> usize {
        self.current_batch.len() + self.next_batch.len()
    }

    /// Returns true if requests are queued and no flush is in progress. The caller must then flush
    /// the device and call [`finish_flush`](Self::finish_flush).
    pub fn begin_flush(&mut self) -> bool {
        let is_due = self.current_batch.is_empty() && !self.next_batch.is_empty();
        if is_due {
            mem::swap(&mut self.current_batch, &mut self.next_batch);
        }
        is_due
    }

    /// Removes and returns the requests that the finished flush covers.
    pub fn finish_flush(&mut self) -> impl Iterator<Item = R> {
        self.current_batch.drain(..)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn requests_queued_during_a_flush_share_the_next_flush() {
        let mut batcher = FlushBatcher::default();
        assert!(!batcher.begin_flush());
        batcher.push(1);
        assert!(batcher.begin_flush());
        batcher.push(2);
        batcher.push(3);
        assert!(!batcher.begin_flush());
        assert_eq!(batcher.request_count(), 3);
        assert_eq!(Vec::from_iter(batcher.finish_flush()), [1]);
        assert!(batcher.begin_flush());
        assert_eq!(Vec::from_iter(batcher.finish_flush()), [2, 3]);
        assert!(!batcher.begin_flush());
    }
}
