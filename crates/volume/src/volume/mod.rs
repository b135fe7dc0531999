//! An open volume.

mod key_management;

use std::ops::Deref;
use std::sync::Arc;

use parking_lot::Mutex;
use sluicebox_block::Storage;
use sluicebox_cipher::CipherId;
use sluicebox_counter::MonotonicCounter;
use sluicebox_engine::{Engine, Error, EventReceiver, Result};
use sluicebox_format::backup_version::BackupVersion;
use sluicebox_format::header::creation::add_region;
use sluicebox_format::header::region::RegionSpec;
use sluicebox_format::header::summary::RegionSummary;
use uuid::Uuid;

use crate::backup::{Backup, BackupKind, require_version_reached};
use crate::context::VolumeContext;
use crate::region::Region;
use crate::report::Report;
use crate::tasks::Progress;
use crate::tasks::rekey::{RekeyProgress, get_rekey_progress};
use crate::tasks::scheduler::Scheduler;
use crate::tasks::verify::verify_volume;

/// A snapshot of a volume's state.
#[derive(Clone, Debug)]
pub struct Status {
    /// The volume's identity.
    pub uuid: Uuid,
    /// The size of the first region in bytes.
    pub size: u64,
    /// The cipher of new writes to the first region.
    pub cipher: CipherId,
    /// Each region, and how many of its bytes its [background task](RegionSummary::has_background_task) has done.
    pub regions: Vec<(RegionSummary, u64)>,
    /// The number of flakes that hold data, in all regions and mirrors, for each cipher that has any.
    pub flakes_by_cipher: Vec<(CipherId, u64)>,
    /// The progress of the running rekey.
    pub rekey: Option<RekeyProgress>,
    /// The counter's count, if the volume was opened with a counter.
    pub counter: Option<u64>,
    /// How many times corruption was found since the open.
    pub integrity_errors: u64,
    /// How many times the storage could not read data or metadata since the open.
    pub storage_errors: u64,
    /// Whether writes are rejected, because the volume was opened read-only or is closed.
    pub read_only: bool,
    /// Whether a keyslot was removed since the last rekey.
    pub rekey_due: bool,
    /// The cause of the failure that ended all writing, if any.
    pub failure: Option<String>,
}

/// Encrypted, authenticated storage with one or more [`Region`]s. It dereferences to the first.
/// If it was opened with a key to one region, it has only that region.
///
/// Dropping it without [`close`](Self::close) is like a crash: only flushed writes are certain to survive.
pub struct Volume {
    pub(crate) context: Arc<VolumeContext>,
    scheduler: Scheduler,
    first_region: Region,
    /// A read-only volume holds its counter only to keep it locked.
    read_only_counter: Mutex<Option<Box<dyn MonotonicCounter>>>,
}

impl Deref for Volume {
    type Target = Region;
    fn deref(&self) -> &Region {
        &self.first_region
    }
}

impl Volume {
    pub(crate) fn new(
        engine: Engine,
        read_only_counter: Option<Box<dyn MonotonicCounter>>,
    ) -> Self {
        let context = Arc::new(VolumeContext::new(engine));
        let first_region = context
            .engine
            .header()
            .header
            .accessible_regions()
            .next()
            .map(|spec| Region::new(&context, spec));
        Self {
            context,
            scheduler: Scheduler::default(),
            first_region: first_region.expect("every key unlocks at least one region"),
            read_only_counter: Mutex::new(read_only_counter),
        }
    }

    /// The volume's identity.
    pub fn uuid(&self) -> Uuid {
        Uuid::from_bytes(self.context.engine.header().header.public.uuid)
    }

    /// The regions, oldest first.
    pub fn regions(&self) -> Vec<Region> {
        self.context
            .engine
            .header()
            .header
            .accessible_regions()
            .map(|spec| Region::new(&self.context, spec))
            .collect()
    }

    /// The region called `name`, ignoring letter case. The empty name selects the first region.
    pub fn region(&self, name: &str) -> Option<Region> {
        if name.is_empty() {
            return Some(self.first_region.clone());
        }
        let header = &self.context.engine.header().header;
        let spec = header.public.find_region(name).filter(|spec| header.has_region_keys(spec.id));
        spec.map(|spec| Region::new(&self.context, spec))
    }

    /// Adds an empty region with its own key, and grows the image to hold it.
    pub fn add_region(&self, name: &str, size: u64, cipher: CipherId) -> Result<Region> {
        let platform = &**self.context.engine.platform();
        self.context
            .update_header(|header| Ok(add_region(header, name, size, cipher, platform)?))?;
        self.region(name).ok_or(Error::Removed)
    }

    /// Verifies all data and metadata against the storage, and repairs bad copies from valid ones.
    /// Clients can use the volume meanwhile.
    pub fn verify(&self, progress: Progress<'_>) -> Result<Report> {
        verify_volume(&self.context, progress)
    }

    /// Fails if a backup with `version` has a later state than this volume, so that it must not be replaced.
    pub fn require_version_reached(&self, version: BackupVersion) -> Result<()> {
        require_version_reached(&self.context.engine, version)
    }

    /// Starts a backup into `storage`. Clients can use the volume meanwhile. Only one backup runs at a time.
    pub fn begin_backup(&self, storage: Arc<dyn Storage>, kind: BackupKind) -> Result<Backup> {
        Backup::begin(&self.context, storage, kind)
    }

    /// The volume's current state.
    pub fn status(&self) -> Status {
        let engine = &self.context.engine;
        let header = &engine.header().header;
        let regions = Vec::from_iter(header.accessible_regions());
        Status {
            uuid: self.uuid(),
            size: regions[0].size,
            cipher: regions[0].main.cipher(),
            regions: regions
                .iter()
                .map(|spec| (RegionSummary::from_spec(spec), self.get_converted_bytes(spec)))
                .collect(),
            flakes_by_cipher: engine.cipher_usage().by_cipher(),
            rekey: get_rekey_progress(&self.context),
            counter: engine.counter_value(),
            integrity_errors: engine.events().integrity_error_count(),
            storage_errors: engine.events().storage_error_count(),
            read_only: self.is_read_only(),
            rekey_due: header.public.rekey_due,
            failure: engine.failure().map(str::to_owned),
        }
    }

    fn get_converted_bytes(&self, spec: &RegionSpec) -> u64 {
        self.context.task_queue.get_progress(spec.revision).done_bytes.min(spec.size)
    }

    /// Subscribes to the events from now on. A subscriber that leaves more than 1024 unread is disconnected.
    pub fn subscribe(&self) -> EventReceiver {
        self.context.engine.events().subscribe()
    }

    /// Runs commits and checkpoints on this thread, until the volume is closed or has failed.
    /// If no thread calls this, writers do that work when they run out of journal space.
    pub fn run_maintenance(&self) {
        self.context.engine.run_maintenance();
        self.context.task_queue.request_stop();
    }

    /// Runs conversions, mirror builds, rekeys and trims on this thread, until the volume is closed or has failed.
    pub fn run_background_tasks(&self) {
        self.scheduler.run_until_stopped(&self.context);
    }

    /// Sets the capacity of the node cache to `bytes`.
    pub fn set_cache_capacity(&self, bytes: usize) {
        self.context.engine.caches().set_node_cache_capacity(bytes);
    }

    /// Runs one step of the running checkpoint, or starts one. For callers that schedule the work themselves.
    pub fn advance_checkpoint(&self) -> Result<()> {
        self.context.engine.check_writable()?;
        self.context.engine.run_checkpoint_step()
    }

    /// Runs one step of a background task. Returns false if there is none.
    /// For callers that schedule the work themselves.
    pub fn advance_background_task(&self) -> Result<bool> {
        self.scheduler.run_step(&self.context)
    }

    /// Runs background tasks on this thread until `region` is converted and its mirror is built, yielding to clients.
    /// `progress` receives the bytes done and the region's size.
    pub fn wait_for_conversion(&self, region: &Region, progress: Progress<'_>) -> Result<()> {
        self.run_tasks_while_pending(progress, || {
            let header = self.context.engine.header();
            let spec = header.get_region(region.id())?;
            Ok(spec.needs_background_task().then(|| (self.get_converted_bytes(spec), spec.size)))
        })
    }

    /// Runs scheduler steps while `get_pending` returns the bytes done and the total, which go to `progress`.
    fn run_tasks_while_pending(
        &self,
        progress: Progress<'_>,
        get_pending: impl Fn() -> Result<Option<(u64, u64)>>,
    ) -> Result<()> {
        while let Some((done, total)) = get_pending()? {
            if progress(done, total).is_break() {
                return Err(Error::Interrupted);
            }
            self.scheduler.run_step_and_yield(&self.context)?;
        }
        Ok(())
    }

    /// Rejects all further writes with `cause`, as after a failed sync, and unlocks the counter.
    /// For a caller that knows that the storage is gone.
    pub fn abort(&self, cause: &str) {
        self.context.engine.abort(cause);
        *self.read_only_counter.lock() = None;
    }

    /// Commits everything, empties the journal, marks the volume as closed, and unlocks the counter. Reads still work.
    pub fn close(&self) -> Result<()> {
        self.context.task_queue.request_stop();
        let result = self.context.engine.close(|| self.scheduler.wait_for_running_step());
        *self.read_only_counter.lock() = None;
        result
    }
}
