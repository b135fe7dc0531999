//! The memtable: the changes since the last checkpoint, in an active and a frozen layer.
//!
//! It is sharded by nugget index, so writers of different nuggets rarely contend. A nugget, its mirror
//! and their expansions are in the same shard.

pub mod delta;

use std::collections::BTreeMap;
use std::mem;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use parking_lot::{Condvar, Mutex, MutexGuard, RwLock, RwLockReadGuard};
use sluicebox_format::cipher_usage::CipherUsage;
use sluicebox_format::header::region::RANGE_ALIGNMENT;
use sluicebox_format::keys::keycount::KeycountStore;
use sluicebox_format::record::{AllocationDelta, FlakeLocation, NuggetChange};
use sluicebox_format::units::{FlakeSet, NuggetIndex};

use self::delta::{NuggetAllocation, NuggetDelta};
use crate::allocator::RetiredExtent;
use crate::error::{Error, Result};
use crate::io_options::IoOptions;
use crate::page_cache::EvictionQueue;

const SHARD_COUNT: usize = RANGE_ALIGNMENT as usize;
/// A nonblocking writer waits this long for a write barrier. Otherwise each commit would move every
/// queued write of a client to a worker thread.
const BARRIER_TIMEOUT: Duration = Duration::from_millis(1);

type Layer = BTreeMap<NuggetIndex, NuggetDelta>;

/// Both layers of one shard.
#[derive(Default)]
pub struct ShardLayers {
    active: Layer,
    frozen: Arc<Layer>,
}

impl ShardLayers {
    /// The delta of `nugget` in the active layer, and in the frozen layer.
    pub fn get_deltas(&self, nugget: NuggetIndex) -> [Option<&NuggetDelta>; 2] {
        [self.active.get(&nugget), self.frozen.get(&nugget)]
    }
}

/// The state behind a shard's write lock: its keycounts, and its part of the open transaction.
#[derive(Default)]
pub struct ShardWriteState {
    pub keycounts: KeycountStore,
    pub allocation_delta: AllocationDelta,
    pub retired_extents: Vec<RetiredExtent>,
    pub evictions: EvictionQueue,
    dirty_flakes: BTreeMap<NuggetIndex, FlakeSet>,
}

#[derive(Default)]
struct Shard {
    write_state: Mutex<ShardWriteState>,
    layers: RwLock<ShardLayers>,
}

/// Everything that changed between two commits.
#[derive(Default)]
pub struct Transaction {
    pub changes: Vec<NuggetChange>,
    pub allocation_delta: AllocationDelta,
    pub retired_extents: Vec<RetiredExtent>,
    /// The extents to evict from the page cache after the commit.
    pub evictions: EvictionQueue,
}

/// The frozen layer of every shard. It is immutable.
pub struct FrozenDeltas(Vec<Arc<Layer>>);

impl FrozenDeltas {
    /// The nuggets that have a delta, in ascending order.
    pub fn list_nuggets(&self) -> Vec<NuggetIndex> {
        let mut nuggets: Vec<_> = self.0.iter().flat_map(|layer| layer.keys().copied()).collect();
        nuggets.sort_unstable();
        nuggets
    }

    pub fn get_delta(&self, nugget: NuggetIndex) -> &NuggetDelta {
        &self.0[nugget.0 as usize % SHARD_COUNT][&nugget]
    }
}

pub struct Memtable {
    shards: Vec<Shard>,
    /// The total of both layers and the tree.
    cipher_usage: Mutex<CipherUsage>,
    /// The number of changes that have become visible.
    version: AtomicU64,
    /// True while a write barrier is up, until a nonblocking writer has timed out on it.
    should_wait_for_barrier: Mutex<bool>,
    barrier_released: Condvar,
    barrier_timeout: Duration,
}

impl Memtable {
    /// Creates an empty memtable above a tree with `cipher_usage`.
    pub fn new(cipher_usage: CipherUsage) -> Self {
        Self {
            shards: (0..SHARD_COUNT).map(|_| Shard::default()).collect(),
            cipher_usage: Mutex::new(cipher_usage),
            version: AtomicU64::new(0),
            should_wait_for_barrier: Mutex::new(false),
            barrier_released: Condvar::new(),
            barrier_timeout: BARRIER_TIMEOUT,
        }
    }

    fn get_shard(&self, nugget: NuggetIndex) -> &Shard {
        &self.shards[nugget.0 as usize % SHARD_COUNT]
    }

    pub fn read_layers(&self, nugget: NuggetIndex) -> RwLockReadGuard<'_, ShardLayers> {
        self.get_shard(nugget).layers.read()
    }

    /// Takes the write lock of `nugget`'s shard.
    pub fn lock_shard(
        &self,
        nugget: NuggetIndex,
        options: IoOptions,
    ) -> Result<MutexGuard<'_, ShardWriteState>> {
        let write_state = &self.get_shard(nugget).write_state;
        if options.may_block {
            return Ok(write_state.lock());
        }
        let retry_after_barrier = || {
            let mut should_wait = self.should_wait_for_barrier.lock();
            self.barrier_released.wait_while_for(
                &mut should_wait,
                |should_wait| *should_wait,
                self.barrier_timeout,
            );
            *should_wait = false;
            write_state.try_lock()
        };
        write_state.try_lock().or_else(retry_after_barrier).ok_or(Error::WouldBlock)
    }

    /// Makes a change visible to readers, and adds it to the open transaction.
    /// Returns the flakes of `nugget` that the active layer now has.
    pub fn publish_change(
        &self,
        shard: &mut ShardWriteState,
        nugget: NuggetIndex,
        allocation: NuggetAllocation,
        new_flakes: FlakeSet,
        locations: &[FlakeLocation],
    ) -> FlakeSet {
        *shard.dirty_flakes.entry(nugget).or_default() |= new_flakes;
        self.apply_change(nugget, allocation, new_flakes, locations)
    }

    /// Makes a committed `change` visible. Records do not store the used blocks, so all count as used.
    pub fn replay_change(&self, change: &NuggetChange) {
        let allocation = NuggetAllocation {
            location: change.nugget_location,
            used_blocks: FlakeSet::ALL,
            ..NuggetAllocation::default()
        };
        self.apply_change(change.nugget, allocation, change.new_flakes, &change.flake_locations);
    }

    fn apply_change(
        &self,
        nugget: NuggetIndex,
        allocation: NuggetAllocation,
        new_flakes: FlakeSet,
        locations: &[FlakeLocation],
    ) -> FlakeSet {
        let mut layers = self.get_shard(nugget).layers.write();
        let delta = layers.active.entry(nugget).or_default();
        delta.apply_change(allocation, new_flakes, locations);
        // Under the lock, so that a reader that sees the change also sees the new version.
        self.version.fetch_add(1, SeqCst);
        delta.present_flakes()
    }

    pub fn version(&self) -> u64 {
        self.version.load(SeqCst)
    }

    pub fn cipher_usage(&self) -> CipherUsage {
        self.cipher_usage.lock().clone()
    }

    pub fn add_cipher_usage(&self, delta: &CipherUsage) {
        *self.cipher_usage.lock() += delta;
    }

    /// Takes the write lock of every shard, in ascending order.
    pub fn block_writers(&self) -> WriteBarrier<'_> {
        *self.should_wait_for_barrier.lock() = true;
        let shards = self.shards.iter().map(|shard| (shard, shard.write_state.lock())).collect();
        WriteBarrier { shards, memtable: self }
    }

    /// Drops the frozen layer. The tree that contains it must be installed first.
    pub fn drop_frozen_layer(&self) {
        let empty = Arc::default();
        for shard in &self.shards {
            shard.layers.write().frozen = Arc::clone(&empty);
        }
    }

    /// Returns the first of `nuggets` that has a delta in either layer.
    pub fn find_changed(&self, nuggets: Range<NuggetIndex>) -> Option<NuggetIndex> {
        let find_in =
            |layer: &Layer| layer.range(nuggets.clone()).next().map(|(nugget, _)| *nugget);
        let candidates = self.shards.iter().flat_map(|shard| {
            let layers = shard.layers.read();
            [find_in(&layers.active), find_in(&layers.frozen)]
        });
        candidates.flatten().min()
    }
}

/// Holds every shard's write lock, so no write is in progress.
pub struct WriteBarrier<'a> {
    shards: Vec<(&'a Shard, MutexGuard<'a, ShardWriteState>)>,
    memtable: &'a Memtable,
}

impl Drop for WriteBarrier<'_> {
    fn drop(&mut self) {
        self.shards.clear();
        *self.memtable.should_wait_for_barrier.lock() = false;
        self.memtable.barrier_released.notify_all();
    }
}

impl WriteBarrier<'_> {
    /// Collects the open transaction from all shards, and starts an empty one.
    pub fn take_transaction(&mut self) -> Transaction {
        let mut transaction = Transaction::default();
        for (shard, state) in
            self.shards.iter_mut().filter(|(_, state)| !state.dirty_flakes.is_empty())
        {
            let layers = shard.layers.read();
            let to_change = |(nugget, flakes)| layers.active[&nugget].to_change(nugget, flakes);
            transaction
                .changes
                .extend(mem::take(&mut state.dirty_flakes).into_iter().map(to_change));
            transaction.allocation_delta.merge(&mem::take(&mut state.allocation_delta));
            transaction.retired_extents.append(&mut state.retired_extents);
            transaction.evictions.append(&mut state.evictions);
        }
        transaction
    }

    /// Freezes the active layer, and starts an empty one. The transaction and the frozen layer must be empty.
    pub fn freeze_active_layer(&mut self) -> FrozenDeltas {
        let freeze = |(shard, state): &(&Shard, MutexGuard<'_, ShardWriteState>)| {
            let mut layers = shard.layers.write();
            assert!(state.dirty_flakes.is_empty() && layers.frozen.is_empty());
            layers.frozen = Arc::new(mem::take(&mut layers.active));
            layers.frozen.clone()
        };
        FrozenDeltas(self.shards.iter().map(freeze).collect())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn can_lock_without_blocking(memtable: &Memtable) -> bool {
        memtable.lock_shard(NuggetIndex(0), IoOptions::NONBLOCKING).is_ok()
    }

    #[test]
    fn nonblocking_writer_waits_for_a_short_barrier() {
        let memtable = Memtable {
            barrier_timeout: Duration::from_secs(60),
            ..Memtable::new(CipherUsage::default())
        };
        let barrier = memtable.block_writers();
        std::thread::scope(|scope| {
            let writer = scope.spawn(|| can_lock_without_blocking(&memtable));
            std::thread::sleep(Duration::from_millis(50));
            drop(barrier);
            assert!(writer.join().unwrap());
        });
    }

    #[test]
    fn only_the_first_nonblocking_writer_waits_for_a_long_barrier() {
        let memtable = Memtable::new(CipherUsage::default());
        let barrier = memtable.block_writers();
        assert!(!can_lock_without_blocking(&memtable));
        assert!(!*memtable.should_wait_for_barrier.lock());
        drop(barrier);
        assert!(can_lock_without_blocking(&memtable));
    }
}
