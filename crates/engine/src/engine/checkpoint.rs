//! The checkpoint path, and the maintenance loop that drives commits and checkpoints.

use std::mem;
use std::time::Duration;

use parking_lot::RwLockWriteGuard;
use sluicebox_format::keys::keyring::Generation;
use sluicebox_format::record::{CheckpointState, NuggetChange};

use super::Engine;
use super::commit::CommitReason;
use crate::checkpoint::deferral::{Deferrals, DeferredNugget};
use crate::checkpoint::{CheckpointJob, FrozenLayer};
use crate::committer::CommitState;
use crate::error::Result;
use crate::io_options::IoOptions;
use crate::journal::space::{JournalCost, JournalPosition};
use crate::lookup::NuggetState;
use crate::maintenance::{MaintenanceTask, WorkerStatus, run_worker_loop};
use crate::memtable::WriteBarrier;
use crate::memtable::delta::NuggetDelta;

/// The delay before the maintenance loop retries a failed task.
const RETRY_DELAY: Duration = Duration::from_secs(1);
/// The most inner nodes that one checkpoint rewrites only to change their key.
const MAX_REENCRYPTED_NODES: usize = 1024;

impl Engine {
    /// Runs commits and checkpoints as they become due, until the engine is closed or has failed.
    /// If no thread calls this, writers do that work when they run out of space.
    pub fn run_maintenance(&self) {
        let run_next_task = || match self.journal_space.wait_for_task() {
            Some(task) => self.run_maintenance_task(task).map(|()| WorkerStatus::Busy),
            None => Ok(WorkerStatus::Stopped),
        };
        let sleep = |delay| self.journal_space.sleep_unless_stopped(delay);
        run_worker_loop("background work failed", RETRY_DELAY..=RETRY_DELAY, run_next_task, sleep);
    }

    /// Does a bounded part of `task`. The caller must hold no lock of the engine.
    pub(super) fn run_maintenance_task(&self, task: MaintenanceTask) -> Result<()> {
        match task {
            MaintenanceTask::Commit => {
                // This shortens the sync, and so the time for which the commit lock is held.
                self.start_writeback();
                self.flush()
            }
            MaintenanceTask::Checkpoint => self.run_checkpoint_step(),
            MaintenanceTask::RetryDeferredNuggets => self.drain_journal(),
            MaintenanceTask::WaitForBackup(nugget) => {
                self.write_tracker.wait_until_writable(nugget);
                Ok(())
            }
        }
    }

    /// Starts write-back of the page cache, unless that would fill the device's queue ahead of a running commit.
    fn start_writeback(&self) {
        if !self.committer.is_locked() {
            self.context.device.start_writeback();
        }
    }

    /// Runs the next step of the running checkpoint, or starts one.
    /// If another thread is running a step, it waits for that step instead.
    pub fn run_checkpoint_step(&self) -> Result<()> {
        let Some(mut job) = self.checkpoint.try_write() else {
            drop(self.checkpoint.read());
            return Ok(());
        };
        self.advance_checkpoint(&mut job)?;
        // Without the lock, so that a waiting writer runs the next step during the write-back.
        drop(job);
        self.start_writeback();
        Ok(())
    }

    /// Moves every write that returned before this call into the tree, except for nuggets that need an
    /// unreadable block, which are deferred.
    pub fn drain_journal(&self) -> Result<()> {
        let mut job = self.block_checkpoints()?;
        loop {
            self.advance_checkpoint(&mut job)?;
            if job.is_none() {
                return Ok(());
            }
        }
    }

    /// Finishes the running checkpoint. No other starts while the guard lives.
    pub(super) fn block_checkpoints(&self) -> Result<RwLockWriteGuard<'_, Option<CheckpointJob>>> {
        let mut job = self.checkpoint.write();
        while job.is_some() {
            self.advance_checkpoint(&mut job)?;
        }
        Ok(job)
    }

    /// Drains the journal, and then makes the next checkpoint rewrite some inner nodes whose key is not
    /// `generation`. Returns false if no such node is left.
    pub fn reencrypt_nodes(&self, generation: Generation) -> Result<bool> {
        // This gives each rewritten nugget a new leaf, and rewrites the nodes that the previous call found.
        self.drain_journal()?;
        let nodes = self.tree.query(IoOptions::BACKGROUND, |view| {
            view.find_nodes_with_previous_key(generation, MAX_REENCRYPTED_NODES)
        })?;
        let has_nodes = !nodes.is_empty();
        self.tree.force_rewrite(nodes);
        Ok(has_nodes)
    }

    /// Runs one step of the checkpoint in `slot`. A step that fails is repeated by the next call.
    fn advance_checkpoint(&self, slot: &mut Option<CheckpointJob>) -> Result<()> {
        // 1. Freeze the active layer, and commit its last changes.
        let job = match slot {
            Some(job) => job,
            None => slot.insert(self.begin_checkpoint()?),
        };
        if !job.is_layer_committed {
            self.flush()?;
            job.is_layer_committed = true;
            return Ok(());
        }

        // 2. Write back the nuggets, one leaf parent in each step.
        if job.has_pending_nuggets() {
            job.write_next_leaf_parent(&self.context, &self.tree, &self.journal_space, || {
                self.start_writeback()
            })?;
            self.journal_space.set_checkpoint_progress(job.done_ratio());
            return Ok(());
        }

        // 3. Write the rest of the tree, and sync before the record, so that a complete record has a complete tree.
        let new_state = match &job.result {
            Some(new_state) => new_state.clone(),
            None => {
                let tree_usage = self.committer.lock().chain.checkpoint.cipher_usage.clone();
                let (new_state, usage_correction) =
                    job.write_upper_levels(&self.tree, tree_usage)?;
                self.context.device.sync()?;
                self.memtable.add_cipher_usage(&usage_correction);
                self.log_deferred_nuggets(&job.deferrals)?;
                job.result.insert(new_state).clone()
            }
        };

        // 4. Commit the new roots and tail.
        self.commit_checkpoint(&new_state)?;

        // 5. Switch readers to the new tree, and free what only the old state needed.
        self.tree.install(new_state.roots, job.replaced_nodes());
        self.memtable.drop_frozen_layer();
        self.journal_space.end_checkpoint(&job.deferrals.retained_journal_blocks);
        self.allocator
            .end_checkpoint(&job.list_previous_extents(), &job.deferrals.retained_extents);
        *slot = None;
        Ok(())
    }

    /// Freezes the active layer. Its last changes become the pending commit.
    fn begin_checkpoint(&self) -> Result<CheckpointJob> {
        let mut state = self.committer.lock();
        self.persist_pending_commit(&mut state)?;
        self.committer.require_counter()?;
        let mut barrier = self.prepare_commit(&mut state, CommitReason::Flush)?;
        let layer = self.freeze_layer(&mut state, &mut barrier, self.journal_space.head());
        drop(barrier);
        drop(state);
        Ok(CheckpointJob::new(layer))
    }

    /// Freezes the active layer, whose records and data ring blocks end at `end`.
    pub(super) fn freeze_layer(
        &self,
        state: &mut CommitState,
        barrier: &mut WriteBarrier<'_>,
        end: JournalPosition,
    ) -> FrozenLayer {
        state.chain.layer += 1;
        state.needs_checkpoint_record = true;
        self.journal_space.begin_checkpoint(end);
        self.allocator.begin_checkpoint();
        FrozenLayer {
            deltas: barrier.freeze_active_layer(),
            allocation_delta: mem::take(&mut state.layer_allocation_delta),
            end_position: end.records,
        }
    }

    /// Commits `new_state`, whose tree is durable. A call after a failure only retries the pending record.
    fn commit_checkpoint(&self, new_state: &CheckpointState) -> Result<()> {
        let mut state = self.committer.lock();
        self.persist_pending_commit(&mut state)?;
        if !mem::take(&mut state.needs_checkpoint_record) {
            return Ok(());
        }
        state.chain.checkpoint = new_state.clone();
        self.commit_transaction(&mut state, CommitReason::Checkpoint)
    }

    /// Adds the deferred flakes that the active layer has not replaced to the open transaction.
    /// Call it once, before the checkpoint's record is encoded.
    fn log_deferred_nuggets(&self, deferrals: &Deferrals) -> Result<()> {
        for &DeferredNugget { nugget, ref flakes } in &deferrals.nuggets {
            let mut shard = self.memtable.lock_shard(nugget, IoOptions::BLOCKING)?;
            let NuggetState { allocation, is_active, .. } =
                self.lookup(IoOptions::BLOCKING).get_state(nugget)?;
            let inherited = self.memtable.read_layers(nugget).get_deltas(nugget)[0]
                .map_or(allocation.location.written, NuggetDelta::inherited_flakes);
            let (positions, locations): (Vec<_>, Vec<_>) = flakes
                .iter()
                .copied()
                .filter(|(position, _)| inherited.contains(*position))
                .unzip();
            self.journal_space.reserve_deferred(&JournalCost {
                record_bytes: NuggetChange::max_encoded_size(locations.len()),
                new_nuggets: usize::from(!is_active),
                ..JournalCost::default()
            });
            self.memtable.publish_change(
                &mut shard,
                nugget,
                allocation,
                positions.into_iter().collect(),
                &locations,
            );
        }
        if !deferrals.nuggets.is_empty() {
            // A secure erase skips retained blocks, so it must restart.
            self.allocator.set_erasing(false);
            tracing::warn!(
                nugget_count = deferrals.nuggets.len(),
                "storage error: changes stay in the journal until their unreadable blocks can be read, or are overwritten"
            );
        }
        Ok(())
    }
}
