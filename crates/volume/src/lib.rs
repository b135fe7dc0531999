//! An encrypted virtual disk that detects tampering and rollback.
//!
//! [`format()`] creates a volume. To open one, [`Image::read`] its header, [`unlock`](Image::unlock) it with
//! a key, and [`open`](UnlockedImage::open) it against its counter. The library is synchronous and thread-safe.
//! It does all its I/O through a [`Storage`](sluicebox_block::Storage), a
//! [`MonotonicCounter`](sluicebox_counter::MonotonicCounter) and a [`Platform`].
//!
//! This crate holds the policy: which image may be opened, regions and mirrors, background tasks and
//! backups. The data path is in [`sluicebox_engine`].

#![forbid(unsafe_code)]

#[cfg(shuttle)]
extern crate sluicebox_interleave as parking_lot;

mod backup;
mod context;
mod freshness;
mod image;
mod nugget;
mod open;
mod region;
mod report;
mod task_queue;
mod tasks;
mod volume;

pub use backup::{Backup, BackupKind, BackupReport};
pub use freshness::classify::FreshnessStatus;
pub use image::{Image, UnlockedImage};
pub use open::Access;
pub use open::adopt::{Adoption, AdoptionReport, LastCommit};
pub use open::format::{find_largest_size, format};
pub use region::Region;
pub use report::{RangeList, Report};
pub use sluicebox_engine::{Error, Event, EventReceiver, Result};
pub use sluicebox_format::backup_version::BackupVersion;
pub use sluicebox_format::geometry::{Geometry, JournalConfig, MAX_SIZE, SECTOR_SIZE};
pub use sluicebox_format::header::creation::FormatOptions;
pub use sluicebox_format::header::kdf::Kdf;
pub use sluicebox_format::header::key_manager::KeyManager;
pub use sluicebox_format::header::keyslot::KeyWrapper;
pub use sluicebox_format::header::keyslot_table::{AddedBy, NewKey};
pub use sluicebox_format::header::recovery_key::RecoveryKey;
pub use sluicebox_format::header::region::ConversionMode;
pub use sluicebox_format::header::signing_key::HeaderSigningKey;
pub use sluicebox_format::header::summary::{
    KeyKind, KeyList, KeyslotSummary, RegionSummary, Summary,
};
pub use sluicebox_format::header::unlocker::{Credential, Identity};
pub use sluicebox_format::units::{FLAKE_SIZE, NUGGET_SIZE};
pub use sluicebox_format::{Error as FormatError, Result as FormatResult};
pub use sluicebox_format::{Platform, SystemPlatform};
pub use tasks::Progress;
pub use tasks::rekey::RekeyProgress;
pub use volume::{Status, Volume};
