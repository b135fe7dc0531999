//! The commit path.
//!
//! A commit encodes the open transaction as a record, writes it, syncs the image, and then stores the
//! record's digest in the counter. That last step is the commit point. No later record is written before
//! it, so a crash leaves the image at the counter's record or exactly one past it.

use std::mem;
use std::sync::atomic::Ordering::SeqCst;

use sluicebox_format::header::Digest;

use super::Engine;
use crate::committer::{CommitState, PendingCommit};
use crate::counter::BoundCounter;
use crate::error::Result;
use crate::io_options::IoOptions;
use crate::journal::chain::RecordBody;
use crate::journal::ring::{Durability, RecordRing};
use crate::memtable::{Transaction, WriteBarrier};

#[derive(Clone, Copy, PartialEq)]
pub(super) enum CommitReason {
    /// The only reason that writes no record for an empty transaction.
    Flush,
    HeaderUpdate,
    Checkpoint,
    Close,
}

impl Engine {
    /// Commits every write that returned before this call. Concurrent callers share one commit.
    pub fn flush(&self) -> Result<()> {
        let closed_before_call = self.committer.closed_transaction_count();
        let mut state = self.committer.lock();
        // A record whose write failed goes before any other.
        self.persist_pending_commit(&mut state)?;
        if state.committed_transaction_number > closed_before_call {
            return Ok(());
        }
        self.commit_transaction(&mut state, CommitReason::Flush)
    }

    /// Commits the open transaction. Writers are blocked only while it is encoded.
    pub(super) fn commit_transaction(
        &self,
        state: &mut CommitState,
        reason: CommitReason,
    ) -> Result<()> {
        let barrier = self.prepare_commit(state, reason)?;
        drop(barrier);
        self.persist_pending_commit(state)
    }

    /// Blocks writers, and turns the open transaction into the pending record. Returns the barrier.
    pub(super) fn prepare_commit(
        &self,
        state: &mut CommitState,
        reason: CommitReason,
    ) -> Result<WriteBarrier<'_>> {
        let transaction_number = self.committer.close_transaction();
        let mut barrier = self.memtable.block_writers();
        let transaction = barrier.take_transaction();
        if transaction.changes.is_empty() && reason == CommitReason::Flush {
            self.journal_space.close_transaction(0);
            state.committed_transaction_number = transaction_number;
        } else {
            let header_digest = self.header().copy.digest;
            let allocate = |pairs| self.journal_space.close_transaction(pairs);
            self.encode_record(
                state,
                reason,
                header_digest,
                transaction,
                transaction_number,
                allocate,
            )?;
        }
        Ok(barrier)
    }

    /// Appends the record for `transaction` to the chain, and makes it the pending commit.
    /// `allocate` receives the record's length in pairs, and returns its position.
    pub(super) fn encode_record(
        &self,
        state: &mut CommitState,
        reason: CommitReason,
        header_digest: Digest,
        transaction: Transaction,
        transaction_number: u64,
        allocate: impl FnOnce(u64) -> u64,
    ) -> Result<()> {
        let counter_id = self.committer.lock_counter()?.id();
        let Transaction { changes, allocation_delta, retired_extents, evictions } = transaction;
        state.layer_allocation_delta.merge(&allocation_delta);
        let body = RecordBody {
            sequence: state.chain.sequence + 1,
            counter_id,
            time: self.platform().now(),
            is_closed: reason == CommitReason::Close,
            header_digest,
            changes,
            allocation_delta,
        };
        let record = state.chain.append(body, &**self.platform(), allocate);
        let durability = if reason == CommitReason::HeaderUpdate {
            Durability::Immediate
        } else {
            Durability::NextSync
        };
        state.pending = Some(PendingCommit {
            transaction_number,
            record,
            durability,
            retired_extents,
            evictions,
        });
        Ok(())
    }

    /// Commits the pending record, if there is one. If this fails, the record stays pending.
    pub(super) fn persist_pending_commit(&self, state: &mut CommitState) -> Result<()> {
        let device = &self.context.device;
        device.check_not_failed()?;
        let Some(pending) = &mut state.pending else { return Ok(()) };
        self.committer.require_counter()?;

        // 1. Write the record.
        RecordRing::new(&self.context, IoOptions::BLOCKING)
            .write_record(&pending.record, &mut state.keycounts, pending.durability)
            .inspect_err(|_| self.journal_space.schedule_commit_retry())?;

        // 2. Make the record and its flakes durable.
        if pending.durability == Durability::NextSync {
            device.sync()?;
        }

        // 3. Store the record's digest in the counter. This is the commit point.
        self.write_counter(|counter| {
            counter.advance(state.chain.sequence, pending.record.reference)
        })?;

        // 4. Free what only the previous state needed.
        self.allocator.free_retired(mem::take(&mut pending.retired_extents));
        pending.evictions.evict(&self.context);
        state.committed_transaction_number = pending.transaction_number;
        state.pending = None;
        Ok(())
    }

    /// Runs `write` on the counter, and keeps the count that it returns. A failure sets the failure latch.
    pub(super) fn write_counter(
        &self,
        write: impl FnOnce(&mut BoundCounter) -> Result<u64>,
    ) -> Result<()> {
        let mut counter = self
            .committer
            .lock_counter()
            .map_err(|error| self.check_writable().err().unwrap_or(error))?;
        let value =
            write(&mut counter).map_err(|error| self.context.device.record_failure(error))?;
        self.committer.set_counter_value(value);
        Ok(())
    }

    /// Rejects new writes, commits, empties the journal, marks the image as closed, and releases the counter.
    /// Reads still work afterwards.
    ///
    /// `wait_for_writers` runs after writes are rejected and before the first commit.
    pub fn close(&self, wait_for_writers: impl FnOnce()) -> Result<()> {
        self.journal_space.request_stop();
        let mut result = Ok(());
        if self.is_writable.swap(false, SeqCst) {
            wait_for_writers();
            result = self.write_final_records();
        }
        self.committer.release_counter();
        result
    }

    fn write_final_records(&self) -> Result<()> {
        self.flush()?;
        // All data is durable now. If the checkpoint fails, the next open repeats it.
        if let Err(error) = self.drain_journal() {
            self.context.device.check_not_failed()?;
            tracing::warn!("the journal could not be emptied: {error}");
            return Ok(());
        }
        self.allocator.punch_free_extents();
        let mut state = self.committer.lock();
        self.persist_pending_commit(&mut state)?;
        self.commit_transaction(&mut state, CommitReason::Close)
    }

    /// Sets the failure latch to `cause`, and releases the counter. It writes nothing.
    pub fn abort(&self, cause: &str) {
        self.context.device.record_failure(cause);
        self.committer.release_counter();
    }
}
