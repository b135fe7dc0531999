//! The state that commits share: the record chain, the pending record and the counter.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::SeqCst;

use parking_lot::{MappedMutexGuard, Mutex, MutexGuard};
use sluicebox_format::keys::keycount::KeycountStore;
use sluicebox_format::record::AllocationDelta;

use crate::allocator::RetiredExtent;
use crate::counter::BoundCounter;
use crate::error::{Error, Result};
use crate::journal::chain::RecordChain;
use crate::journal::ring::{Durability, EncodedRecord};
use crate::page_cache::EvictionQueue;

/// A record that has its position in the ring, and is not yet committed.
pub struct PendingCommit {
    /// The number of the last transaction that it covers.
    pub transaction_number: u64,
    pub record: EncodedRecord,
    /// `Immediate` for a record that refers to no other write, and so needs no sync of the image.
    pub durability: Durability,
    pub retired_extents: Vec<RetiredExtent>,
    pub evictions: EvictionQueue,
}

/// The state behind the commit lock.
pub struct CommitState {
    pub chain: RecordChain,
    /// False if no counter confirms that the last record was synced, so that one of its copies may be torn.
    pub is_counter_confirmed: bool,
    /// The allocation changes in the active layer's records.
    pub layer_allocation_delta: AllocationDelta,
    /// Whether a layer is frozen whose checkpoint has no record yet.
    pub needs_checkpoint_record: bool,
    pub keycounts: KeycountStore,
    /// It stays here if its write fails, and is retried before any other record.
    pub pending: Option<PendingCommit>,
    /// The number of the last committed transaction.
    pub committed_transaction_number: u64,
}

pub struct Committer {
    state: Mutex<CommitState>,
    /// Never held across I/O on the image, so that mirror keys can be destroyed while the image hangs.
    counter: Mutex<Option<BoundCounter>>,
    closed_transaction_count: AtomicU64,
    /// The counter's count; zero without a counter.
    counter_value: AtomicU64,
}

impl Committer {
    pub fn new(
        chain: RecordChain,
        is_counter_confirmed: bool,
        counter: Option<BoundCounter>,
        counter_value: u64,
    ) -> Self {
        let state = CommitState {
            chain,
            is_counter_confirmed,
            layer_allocation_delta: AllocationDelta::default(),
            needs_checkpoint_record: false,
            keycounts: KeycountStore::default(),
            pending: None,
            committed_transaction_number: 0,
        };
        Self {
            state: Mutex::new(state),
            counter: Mutex::new(counter),
            closed_transaction_count: AtomicU64::new(0),
            counter_value: AtomicU64::new(counter_value),
        }
    }

    /// Takes the commit lock.
    pub fn lock(&self) -> MutexGuard<'_, CommitState> {
        self.state.lock()
    }

    pub fn is_locked(&self) -> bool {
        self.state.try_lock().is_none()
    }

    /// Fails with `ReadOnly` if there is no counter, or it was released.
    pub fn lock_counter(&self) -> Result<MappedMutexGuard<'_, BoundCounter>> {
        MutexGuard::try_map(self.counter.lock(), Option::as_mut).map_err(|_| Error::ReadOnly)
    }

    pub fn require_counter(&self) -> Result<()> {
        self.lock_counter().map(drop)
    }

    /// Waits for the running commit, and drops the counter, which unlocks it. Later commits fail.
    pub fn release_counter(&self) {
        let _commit_lock = self.lock();
        *self.counter.lock() = None;
    }

    /// The number of transactions that have been closed. A write that has returned is in one of those, or the next.
    pub fn closed_transaction_count(&self) -> u64 {
        self.closed_transaction_count.load(SeqCst)
    }

    /// Counts the open transaction as closed, and returns its number.
    pub fn close_transaction(&self) -> u64 {
        self.closed_transaction_count.fetch_add(1, SeqCst) + 1
    }

    pub fn counter_value(&self) -> Option<u64> {
        Some(self.counter_value.load(SeqCst)).filter(|&value| value > 0)
    }

    pub fn set_counter_value(&self, value: u64) {
        self.counter_value.store(value, SeqCst);
    }
}
