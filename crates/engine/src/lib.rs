//! The storage engine of Sluicebox: authenticated flakes in a journal and a Merkle tree.
//!
//! [`Engine`] is the entry point. It is synchronous and thread-safe, starts no thread, and does all its
//! I/O through a `Storage`, a `MonotonicCounter` and a `Platform`. The `sluicebox-volume` crate adds
//! the policy: which image may be opened, regions and mirrors, background tasks and backups.
//!
//! The `engine` module has one file for each operation. The other modules are its components: none of
//! them imports `Engine`, so each can be tested without a volume.

#![forbid(unsafe_code)]

#[cfg(shuttle)]
extern crate sluicebox_interleave as arc_swap;
#[cfg(shuttle)]
extern crate sluicebox_interleave as parking_lot;

mod allocator;
mod backup;
mod checkpoint;
mod committer;
mod context;
mod counter;
mod damage;
mod device;
mod engine;
mod error;
mod events;
mod flakes;
mod image;
mod io_options;
mod journal;
mod lookup;
mod maintenance;
mod memtable;
mod page_cache;
mod placement;
mod replica;
#[cfg(test)]
mod testing;
mod tree;
mod write_tracker;

pub use backup::nugget::{BackupNugget, EncryptedNugget, NuggetContents};
pub use backup::writer::{BackupWriter, PreviousBackup};
pub use counter::{BoundCounter, CounterPayload};
pub use damage::{FailedFlakes, ReplicaDamage};
pub use device::Defect;
pub use engine::backup::BackupGuard;
pub use engine::erase::{EraseScope, SecureErase};
pub use engine::recovery::CommittedState;
pub use engine::verify::{MetadataDamage, MetadataVerifier};
pub use engine::write::{ReplicaWrite, ShardWriter};
pub use engine::{CacheControl, Engine, HeaderState, ShardLock};
pub use error::{Error, Result};
pub use events::{Event, EventBus, EventReceiver};
pub use flakes::FlakeSource;
pub use image::{ImageSource, erase_header_copies, initialize_journal, read_header_copies};
pub use io_options::IoOptions;
pub use journal::reader::{JournalReader, LiveRecords};
pub use journal::ring::StoredRecord;
pub use lookup::Lookup;
pub use lookup::scan::{AllocatedNugget, Scan, ScanCursor};
pub use maintenance::{MaintenanceTask, WorkerStatus, WriteError, run_worker_loop};
pub use replica::{ReplicaSet, ReplicaView};
pub use write_tracker::DirtyNuggetTracker;
