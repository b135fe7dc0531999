//! [`Engine`], with one file for each of its operations.
//!
//! # State
//!
//! A flake is looked up in three layers, in this order:
//!
//! 1. the *active* layer of the memtable, which takes writes;
//! 2. the *frozen* layer of the memtable, which a checkpoint commits and then writes into the tree;
//! 3. the tree.
//!
//! # Lock order
//!
//! 1. `checkpoint`
//! 2. the commit lock, in `committer`
//! 3. the shard locks, in `memtable`: one, or all in ascending order
//! 4. one of: the counter, the allocator, the journal space, the write tracker, a shard's layers
//! 5. the tree's roots and caches, the device's node write lock and sync lock, and other innermost locks
//!
//! A read of a single replica takes no lock of levels 1 to 3, and holds no lock during its I/O.

pub mod backup;
mod checkpoint;
mod commit;
pub mod erase;
mod header;
mod read;
pub mod recovery;
pub mod verify;
pub mod write;

use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::SeqCst;
use std::time::Duration;

use arc_swap::{ArcSwap, Guard};
use parking_lot::{MutexGuard, RwLock};
use sluicebox_format::Platform;
use sluicebox_format::cipher_usage::CipherUsage;
use sluicebox_format::header::Header;
use sluicebox_format::header::copies::HeaderCopy;
use sluicebox_format::header::region::RegionSpec;
use sluicebox_format::keys::keyring::EncryptionParams;
use sluicebox_format::units::NuggetIndex;

use crate::allocator::Allocator;
use crate::checkpoint::CheckpointJob;
use crate::committer::Committer;
use crate::context::ImageContext;
use crate::error::{Error, Result};
use crate::events::EventBus;
use crate::io_options::IoOptions;
use crate::journal::space::JournalSpace;
use crate::lookup::Lookup;
use crate::lookup::scan::Scan;
use crate::memtable::{Memtable, ShardWriteState};
use crate::page_cache::DropBehind;
use crate::placement::SequentialDetector;
use crate::tree::Tree;
use crate::write_tracker::DirtyNuggetTracker;

/// An open image.
///
/// | Purpose | Methods |
/// |---|---|
/// | Open | [`recover`](Self::recover), [`open_read_only`](Self::open_read_only) |
/// | Data | [`read_flakes`](Self::read_flakes), [`read_replicas`](Self::read_replicas), [`write_with_retry`](Self::write_with_retry), [`flush`](Self::flush) |
/// | Checkpoints | [`run_maintenance`](Self::run_maintenance), [`run_checkpoint_step`](Self::run_checkpoint_step), [`drain_journal`](Self::drain_journal) |
/// | Header and keys | [`header`](Self::header), [`update_header`](Self::update_header), [`destroy_mirror_keys`](Self::destroy_mirror_keys), [`rotate_counter_key`](Self::rotate_counter_key), [`erase_keys`](Self::erase_keys) |
/// | Passes | [`scan_allocated`](Self::scan_allocated), [`lookup`](Self::lookup), [`track_writes`](Self::track_writes), [`erase_unused`](Self::erase_unused), [`verify_metadata`](Self::verify_metadata), [`reencrypt_nodes`](Self::reencrypt_nodes) |
/// | Close | [`close`](Self::close), [`abort`](Self::abort) |
pub struct Engine {
    context: Arc<ImageContext>,
    /// Replaced only under the commit lock and all shard locks.
    header: ArcSwap<HeaderState>,
    tree: Tree,
    memtable: Memtable,
    allocator: Allocator,
    journal_space: JournalSpace,
    committer: Committer,
    /// The thread that runs a step holds the write lock. Threads that only wait for the step take the
    /// read lock, so that they all continue as soon as it ends.
    checkpoint: RwLock<Option<CheckpointJob>>,
    sequential_detector: SequentialDetector,
    drop_behind: DropBehind,
    write_tracker: DirtyNuggetTracker,
    is_writable: AtomicBool,
}

/// One version of the header.
#[derive(Clone)]
pub struct HeaderState {
    /// The decrypted header in force.
    pub header: Header,
    /// The stored form. It may still list mirrors whose keys are destroyed.
    pub copy: HeaderCopy,
}

impl HeaderState {
    /// Returns the region with this `id`, or [`Error::Removed`].
    pub fn get_region(&self, id: u64) -> Result<&RegionSpec> {
        self.header.public.regions.iter().find(|region| region.id == id).ok_or(Error::Removed)
    }
}

/// Keeps writers and header updates out of one shard.
#[must_use]
pub struct ShardLock<'a> {
    _guard: MutexGuard<'a, ShardWriteState>,
}

impl Engine {
    /// The current header. It cannot change while the caller holds a shard lock.
    pub fn header(&self) -> Guard<Arc<HeaderState>> {
        self.header.load()
    }

    /// The source of randomness, time and ciphers.
    pub fn platform(&self) -> &Arc<dyn Platform> {
        &self.context.platform
    }

    /// The events and error counts.
    pub fn events(&self) -> &EventBus {
        &self.context.events
    }

    /// Queries on nugget metadata, which read the tree with `options`.
    pub fn lookup(&self, options: IoOptions) -> Lookup<'_> {
        Lookup { context: &self.context, memtable: &self.memtable, tree: &self.tree, options }
    }

    /// Begins one bounded step of a pass over the allocated nuggets.
    pub fn scan_allocated(&self, options: IoOptions) -> Scan<'_> {
        Scan::new(self.lookup(options))
    }

    /// Hints for the node cache, the keystream cache and the host's page cache.
    pub fn caches(&self) -> CacheControl<'_> {
        CacheControl(self)
    }

    /// Locks the shard of the nuggets at `index` of every replica, to read several of them consistently.
    pub fn lock_shard(&self, index: u32, options: IoOptions) -> Result<ShardLock<'_>> {
        Ok(ShardLock { _guard: self.memtable.lock_shard(NuggetIndex(index), options)? })
    }

    /// Whether the image was opened for writing, and is not closed or erased.
    pub fn is_writable(&self) -> bool {
        self.is_writable.load(SeqCst)
    }

    /// Fails if the engine is read-only or has failed.
    pub fn check_writable(&self) -> Result<()> {
        self.context.device.check_not_failed()?;
        self.is_writable().then_some(()).ok_or(Error::ReadOnly)
    }

    /// The cause of the failure that ended all writing, if any.
    pub fn failure(&self) -> Option<&str> {
        self.context.device.failure()
    }

    /// The counter's count, if the image was opened with a counter.
    pub fn counter_value(&self) -> Option<u64> {
        self.committer.counter_value()
    }

    /// The number of flakes under each cipher, in all replicas.
    pub fn cipher_usage(&self) -> CipherUsage {
        self.memtable.cipher_usage()
    }

    /// A number that increases before any write or trim returns.
    pub fn data_version(&self) -> u64 {
        self.memtable.version()
    }

    /// How long a writer should pause after each write, so that checkpoints keep up.
    pub fn write_delay(&self) -> Duration {
        self.journal_space.write_delay()
    }

    /// Whether the storage can reserve space without writing it.
    pub fn can_reserve_space(&self) -> bool {
        self.context.device.can_reserve()
    }

    /// Encrypts later metadata under `generation`, to forge what a removed user could write.
    #[cfg(feature = "testing")]
    pub fn forge_metadata_generation(
        &self,
        generation: sluicebox_format::keys::keyring::Generation,
    ) {
        self.context.keyring.replace_keys(self.header().header.keys(), generation);
    }
}

/// Hints that affect only speed and memory use.
pub struct CacheControl<'a>(&'a Engine);

impl CacheControl<'_> {
    /// Sets the capacity of the node cache to `bytes`.
    pub fn set_node_cache_capacity(&self, bytes: usize) {
        self.0.tree.set_cache_capacity(bytes);
    }

    /// Precomputes a little keystream for a write of `flake_count` flakes, without blocking.
    /// Returns false if there is nothing to compute.
    pub fn precompute_keystream(
        &self,
        encryption_params: EncryptionParams,
        flake_count: usize,
    ) -> bool {
        self.0.context.keyring.precompute_write_keystream(encryption_params, flake_count)
    }

    /// Suspends eviction for the next 1 GiB that scans pass. Call it for each client read or write.
    pub fn suspend_eviction(&self) {
        self.0.drop_behind.suspend();
    }

    /// Evicts `nugget`, which a scan has read, from the page cache, unless eviction is suspended.
    pub fn evict_scanned_nugget(&self, nugget: NuggetIndex) {
        let engine = self.0;
        if engine.drop_behind.should_evict_next()
            && let Ok(state) = engine.lookup(IoOptions::NONBLOCKING).get_state(nugget)
            && let Some(extent) = state.allocation.location.extent
        {
            engine.drop_behind.evict_in_batch(&engine.context, extent);
        }
    }
}
