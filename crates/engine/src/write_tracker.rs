//! Tracking the nuggets that change during a backup.
//!
//! Writers mark each nugget that they change. In a backup's final round they also wait until the backup
//! has read a nugget that is still due, which it then reads first. If the backup stalls, they continue,
//! and the round is no longer final.

use std::collections::VecDeque;
use std::mem;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use roaring::RoaringBitmap;
use sluicebox_format::units::NuggetIndex;

use crate::error::{Error, Result};
use crate::maintenance::MaintenanceTask;
use crate::memtable::{ShardWriteState, WriteBarrier};

/// How long a writer waits for a backup that makes no progress.
const STALL_TIMEOUT: Duration = Duration::from_secs(1);

#[derive(Default)]
struct TrackerState {
    /// The nuggets that this round has not read yet.
    due: RoaringBitmap,
    /// The nuggets for the next round.
    dirty: RoaringBitmap,
    /// Whether no due nugget has changed since the round began, and none may change.
    is_final_round: bool,
    /// The due nuggets that writers wait for.
    awaited: VecDeque<NuggetIndex>,
    read_count: u64,
}

impl TrackerState {
    fn blocks_writes_to(&self, nugget: NuggetIndex) -> bool {
        self.is_final_round && self.due.contains(nugget.0)
    }
}

/// The nuggets that the running backup must still read.
#[derive(Default)]
pub struct DirtyNuggetTracker {
    is_enabled: AtomicBool,
    state: Mutex<TrackerState>,
    nugget_read: Condvar,
}

impl DirtyNuggetTracker {
    /// Marks `nugget` as dirty, or returns the task that must come first. Every write calls this under its shard lock.
    pub(crate) fn admit_write(&self, nugget: NuggetIndex) -> Result<(), MaintenanceTask> {
        if !self.is_enabled.load(SeqCst) {
            return Ok(());
        }
        let mut state = self.state.lock();
        if !state.blocks_writes_to(nugget) {
            state.dirty.insert(nugget.0);
            return Ok(());
        }
        if !state.awaited.contains(&nugget) {
            state.awaited.push_back(nugget);
        }
        Err(MaintenanceTask::WaitForBackup(nugget))
    }

    /// Waits until `nugget` may be written. The caller must hold no shard lock.
    pub(crate) fn wait_until_writable(&self, nugget: NuggetIndex) {
        let mut state = self.state.lock();
        while state.blocks_writes_to(nugget) {
            let read_count = state.read_count;
            let is_stalled =
                |state: &mut TrackerState| state.is_final_round && state.read_count == read_count;
            self.nugget_read.wait_while_for(&mut state, is_stalled, STALL_TIMEOUT);
            if is_stalled(&mut state) {
                state.is_final_round = false;
                self.nugget_read.notify_all();
            }
        }
    }

    pub(crate) fn enable(&self) -> Result<()> {
        if self.is_enabled.swap(true, SeqCst) { Err(Error::BackupInProgress) } else { Ok(()) }
    }

    pub(crate) fn disable(&self) {
        *self.state.lock() = TrackerState::default();
        self.is_enabled.store(false, SeqCst);
        self.nugget_read.notify_all();
    }

    /// Makes the dirty nuggets due. `is_final` receives their number.
    pub(crate) fn begin_round(
        &self,
        _barrier: &WriteBarrier<'_>,
        is_final: impl FnOnce(u64) -> bool,
    ) {
        let mut state = self.state.lock();
        state.due = mem::take(&mut state.dirty);
        state.is_final_round = is_final(state.due.len());
        state.awaited.clear();
    }

    /// Clears the dirty mark of `nugget`. The shard lock shows that no write to it is in progress.
    pub(crate) fn mark_clean(&self, nugget: NuggetIndex, _shard: &ShardWriteState) {
        self.state.lock().dirty.remove(nugget.0);
    }

    /// Adds `nugget` to the next round.
    pub fn mark_dirty(&self, nugget: NuggetIndex) {
        self.state.lock().dirty.insert(nugget.0);
    }

    /// The nugget to read next: one that a writer waits for, or else the lowest due one.
    pub fn next_due(&self) -> Option<NuggetIndex> {
        let TrackerState { awaited, due, .. } = &mut *self.state.lock();
        awaited.retain(|nugget| due.contains(nugget.0));
        awaited.front().copied().or(due.min().map(NuggetIndex))
    }

    /// Lets writers change `nugget`, which the backup has read. Returns whether the round is still final.
    pub fn finish_read(&self, nugget: NuggetIndex) -> bool {
        let mut state = self.state.lock();
        state.due.remove(nugget.0);
        state.read_count += 1;
        self.nugget_read.notify_all();
        state.is_final_round
    }

    /// Whether writers wait for due nuggets, so that the round reads one consistent state.
    pub fn is_final_round(&self) -> bool {
        self.state.lock().is_final_round
    }

    /// The number of nuggets that this round has not read yet.
    pub fn due_count(&self) -> u64 {
        self.state.lock().due.len()
    }
}
