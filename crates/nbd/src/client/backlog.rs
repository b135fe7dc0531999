//! The ordered log of changes that no successful flush has covered yet.
//!
//! - A change is kept until a flush succeeds that was sent after the change's reply, on the same
//!   connection. After a disconnect or a failed flush the server may have lost any unflushed change,
//!   so all are resent.
//! - A server may reorder the requests in flight, so overlapping changes are never in flight together.
//! - Reads take the bytes of unflushed writes from the backlog, whether or not they have been sent.

use std::collections::{BTreeMap, VecDeque};
use std::ops::Range;
use std::time::Instant;

use bytes::Bytes;
use rangemap::RangeMap;
use sluicebox_block::range::{intersect, overlaps, to_buffer_range};

use super::buffer_cache::get_memory_cost;
use super::limits::{BLOCK_BYTES, MAX_BACKLOG_BYTES, MAX_CHANGES_IN_FLIGHT};
use crate::protocol::Command;
use crate::protocol::constants::ENOSPC;
use crate::retry::compute_backoff;

const MAX_FLUSHED_SAMPLES: usize = 8;

/// A write, a trim, or a flush marker, which requests that all earlier changes become durable.
pub struct Change {
    pub command: Command,
    pub range: Range<u64>,
    pub data: Bytes,
}

impl Change {
    pub const FLUSH: Self = Self { command: Command::Flush, range: 0..0, data: Bytes::new() };
}

/// A request to send. Its result goes to [`Backlog::complete_request`].
pub struct BacklogRequest {
    pub command: Command,
    pub range: Range<u64>,
    pub payload: Vec<Bytes>,
    /// The sequence number of its first change. For a flush, that of the first change not covered.
    pub sequence: u64,
}

/// Consecutive changes that are sent as one request, and have not succeeded yet.
struct Batch {
    /// The sequence number after its last change.
    end_sequence: u64,
    range: Range<u64>,
    failure_count: u32,
    /// Whether its last error was `ENOSPC`.
    is_out_of_space: bool,
    /// `None` while the request is in flight.
    retry_time: Option<Instant>,
}

/// Changes have consecutive sequence numbers, from zero.
#[derive(Default)]
pub struct Backlog {
    changes: VecDeque<Change>,
    /// The sequence number of `changes[0]`. All earlier changes are durable.
    first_unflushed: u64,
    /// The sequence number of the first change that has not been sent.
    first_unsent: u64,
    /// The maximum that [`Self::first_unacknowledged`] has reached. A resend does not lower it.
    max_acknowledged: u64,
    /// Keyed by the sequence number of the batch's first change.
    batches: BTreeMap<u64, Batch>,
    /// Maps each written byte to the sequence number of its latest write.
    latest_writes: RangeMap<u64, u64>,
    /// The sequence numbers of the flush markers in `changes`.
    flush_markers: VecDeque<u64>,
    is_flush_in_flight: bool,
    flush_failure_count: u32,
    /// When to resend all changes, after a failed flush.
    resend_time: Option<Instant>,
    memory_bytes: usize,
    /// The memory cost of the changes after the last flush marker.
    bytes_since_marker: usize,
    flushed_samples: VecDeque<(Range<u64>, Vec<u8>)>,
}

impl Backlog {
    /// Appends `change`, and returns its sequence number. Also appends a flush marker if half of
    /// [`MAX_BACKLOG_BYTES`] has accumulated since the last marker.
    pub fn push(&mut self, change: Change) -> u64 {
        let sequence = self.next_sequence();
        let cost = get_memory_cost(change.data.len());
        self.memory_bytes += cost;
        self.bytes_since_marker += cost;
        self.flushed_samples.retain(|(range, _)| !overlaps(range, &change.range));
        match change.command {
            Command::Write => self.latest_writes.insert(change.range.clone(), sequence),
            Command::Flush => {
                self.flush_markers.push_back(sequence);
                self.bytes_since_marker = 0;
            }
            _ => {}
        }
        self.changes.push_back(change);
        if self.bytes_since_marker >= MAX_BACKLOG_BYTES / 2 {
            self.push(Change::FLUSH);
        }
        sequence
    }

    pub fn memory_bytes(&self) -> usize {
        self.memory_bytes
    }

    pub fn is_durable(&self, sequence: u64) -> bool {
        sequence < self.first_unflushed
    }

    /// A measure of progress that only a change's first success raises. So a server that accepts
    /// resent changes and fails every flush cannot extend a timeout indefinitely.
    pub fn max_acknowledged(&self) -> u64 {
        self.max_acknowledged
    }

    pub fn next_sequence(&self) -> u64 {
        self.first_unflushed + self.changes.len() as u64
    }

    pub fn is_fully_acknowledged(&self) -> bool {
        self.first_unacknowledged() == self.next_sequence()
    }

    /// Whether a change has failed with `ENOSPC`, and has not succeeded since.
    pub fn is_out_of_space(&self) -> bool {
        self.batches.values().any(|batch| batch.is_out_of_space)
    }

    /// Whether a failed request waits for its retry time.
    pub fn has_scheduled_retry(&self) -> bool {
        self.resend_time.is_some() || self.batches.values().any(|batch| batch.retry_time.is_some())
    }

    /// Returns recently flushed blocks that no later change overlaps. A server must still have them
    /// after a reconnect.
    pub fn get_flushed_samples(&self) -> Vec<(Range<u64>, Vec<u8>)> {
        self.flushed_samples.iter().cloned().collect()
    }

    /// Returns the parts of `range` that have unflushed writes, with their latest bytes.
    pub fn find_written(&self, range: &Range<u64>) -> impl Iterator<Item = (Range<u64>, Bytes)> {
        self.latest_writes.overlapping(range).map(|(part, &sequence)| {
            let (part, write) = (intersect(part, range), self.get_change(sequence));
            let data = write.data.slice(to_buffer_range(&part, write.range.start));
            (part, data)
        })
    }

    /// Returns the parts of `range` that have no unflushed write.
    pub fn find_gaps<'a>(&'a self, range: &'a Range<u64>) -> impl Iterator<Item = Range<u64>> {
        self.latest_writes.gaps(range)
    }

    /// Marks every change as unsent. No request may be in flight.
    pub fn mark_all_unsent(&mut self) {
        self.batches.clear();
        self.first_unsent = self.first_unflushed;
        self.is_flush_in_flight = false;
        self.resend_time = None;
    }

    /// Returns the next request that may be sent at `now`: a flush, a retry, or new changes, of
    /// which adjacent writes are merged up to `max_length` bytes.
    pub fn take_next_request(&mut self, max_length: u64, now: Instant) -> Option<BacklogRequest> {
        if let Some(resend_time) = self.resend_time {
            if now < resend_time || self.batches.values().any(|batch| batch.retry_time.is_none()) {
                return None;
            }
            self.mark_all_unsent();
        }
        while self.first_unsent < self.next_sequence()
            && self.get_change(self.first_unsent).command == Command::Flush
        {
            self.first_unsent += 1;
        }
        let sequence = self.first_unacknowledged();
        if !self.is_flush_in_flight
            && self.flush_markers.front().is_some_and(|&marker| marker < sequence)
        {
            self.is_flush_in_flight = true;
            let (command, payload) = (Command::Flush, Vec::new());
            return Some(BacklogRequest { command, range: 0..0, payload, sequence });
        }
        let due_retry = self.batches.iter_mut().find_map(|(&sequence, batch)| {
            batch.retry_time.take_if(|retry_time| *retry_time <= now).map(|_| sequence)
        });
        let sequence = due_retry.or_else(|| self.start_batch(max_length))?;
        let Batch { end_sequence, range, .. } = &self.batches[&sequence];
        let changes = (sequence..*end_sequence).map(|sequence| self.get_change(sequence));
        Some(BacklogRequest {
            command: self.get_change(sequence).command,
            range: range.clone(),
            payload: changes.map(|change| change.data.clone()).collect(),
            sequence,
        })
    }

    /// Moves the first unsent changes into a new batch, and returns its key. Returns `None` if the
    /// first overlaps another batch, or if [`MAX_CHANGES_IN_FLIGHT`] batches exist.
    fn start_batch(&mut self, max_length: u64) -> Option<u64> {
        let has_conflict = |range| self.batches.values().any(|batch| overlaps(&batch.range, range));
        let sequence = self.first_unsent;
        let mut unsent = self.changes.range((sequence - self.first_unflushed) as usize..);
        let first = unsent.next().filter(|first| !has_conflict(&first.range))?;
        if self.batches.len() == MAX_CHANGES_IN_FLIGHT {
            return None;
        }
        let mut range = first.range.clone();
        for change in unsent {
            let can_merge = [first.command, change.command] == [Command::Write; 2]
                && change.range.start == range.end
                && change.range.end - range.start <= max_length
                && !has_conflict(&change.range);
            if !can_merge {
                break;
            }
            range.end = change.range.end;
            self.first_unsent += 1;
        }
        self.first_unsent += 1;
        let batch = Batch {
            end_sequence: self.first_unsent,
            range,
            failure_count: 0,
            is_out_of_space: false,
            retry_time: None,
        };
        self.batches.insert(sequence, batch);
        Some(sequence)
    }

    /// Records the `result`, which may be an NBD error code, of the [`BacklogRequest`] that has
    /// `command` and `sequence`.
    pub fn complete_request(
        &mut self,
        command: Command,
        sequence: u64,
        result: Result<(), u32>,
        now: Instant,
    ) {
        if command.modifies_device() {
            self.complete_batch(sequence, result, now);
        } else {
            self.complete_flush(sequence, result, now);
        }
    }

    fn complete_batch(&mut self, sequence: u64, result: Result<(), u32>, now: Instant) {
        match (result, self.batches.get_mut(&sequence)) {
            (Err(error_code), Some(batch)) => {
                batch.retry_time = Some(now + compute_backoff(batch.failure_count));
                batch.failure_count = batch.failure_count.saturating_add(1);
                batch.is_out_of_space = error_code == ENOSPC;
            }
            _ => drop(self.batches.remove(&sequence)),
        }
        self.max_acknowledged = self.max_acknowledged.max(self.first_unacknowledged());
    }

    /// Drops the changes before `end_sequence` on success, and schedules a resend on failure.
    fn complete_flush(&mut self, end_sequence: u64, result: Result<(), u32>, now: Instant) {
        self.is_flush_in_flight = false;
        if result.is_err() {
            self.resend_time = Some(now + compute_backoff(self.flush_failure_count));
            self.flush_failure_count = self.flush_failure_count.saturating_add(1);
            return;
        }
        self.flush_failure_count = 0;
        self.flush_markers.retain(|&marker| marker >= end_sequence);
        let flushed_count = (end_sequence - self.first_unflushed) as usize;
        self.save_flushed_sample(flushed_count);
        for (sequence, change) in (self.first_unflushed..).zip(self.changes.drain(..flushed_count))
        {
            self.memory_bytes -= get_memory_cost(change.data.len());
            let parts = (self.latest_writes.overlapping(&change.range))
                .filter(|(_, latest)| **latest == sequence);
            for part in parts.map(|(part, _)| part.clone()).collect::<Vec<_>>() {
                self.latest_writes.remove(part);
            }
        }
        self.first_unflushed = end_sequence;
    }

    /// Saves the first block of the last write in `changes[..flushed_count]`, unless a later change
    /// overlaps that block.
    fn save_flushed_sample(&mut self, flushed_count: usize) {
        let mut flushed = self.changes.range(..flushed_count);
        let Some(index) = flushed.rposition(|change| change.command == Command::Write) else {
            return;
        };
        let Change { range, data, .. } = &self.changes[index];
        let bytes = data[..data.len().min(BLOCK_BYTES)].to_vec();
        let range = range.start..range.start + bytes.len() as u64;
        if !self.changes.range(index + 1..).any(|later| overlaps(&later.range, &range)) {
            self.flushed_samples.truncate(MAX_FLUSHED_SAMPLES - 1);
            self.flushed_samples.push_front((range, bytes));
        }
    }

    /// The sequence number of the first change that has not succeeded since it was last marked unsent.
    fn first_unacknowledged(&self) -> u64 {
        self.batches.first_key_value().map_or(self.first_unsent, |(&sequence, _)| sequence)
    }

    fn get_change(&self, sequence: u64) -> &Change {
        &self.changes[(sequence - self.first_unflushed) as usize]
    }
}

#[cfg(test)]
mod tests;
