//! Verifying every allocated flake and all metadata against the storage, and repairing bad copies.

use std::collections::VecDeque;

use sluicebox_engine::{
    AllocatedNugget, Engine, Error, IoOptions, MetadataVerifier, ReplicaDamage, ReplicaSet, Result,
    ScanCursor,
};
use sluicebox_format::header::region::RegionSpec;
use sluicebox_format::units::{FlakeSet, NuggetIndex};

use super::{BackgroundTask, Progress, TaskResources, TaskStatus, run_to_completion};
use crate::context::VolumeContext;
use crate::nugget::{RegionNugget, RegionPart};
use crate::report::Report;

const OPTIONS: IoOptions = IoOptions::VERIFY;

/// Verifies the volume, and returns what it found. A writable volume is repaired where a valid copy exists.
pub fn verify_volume(context: &VolumeContext, progress: Progress<'_>) -> Result<Report> {
    let engine = &context.engine;
    let metadata_verifier = engine.verify_metadata()?;
    let total_bytes = engine.cipher_usage().bytes();
    // Only ids are kept, because holding the header would keep destroyed mirror keys in memory.
    let region_ids =
        Vec::from_iter(engine.header().header.accessible_regions().map(|region| region.id));
    // The expansions go first, so that they are repaired before the data needs them.
    let parts = [RegionPart::MainExpansions, RegionPart::MirrorExpansions, RegionPart::Data];
    let mut task = VerifyTask {
        pending_parts: region_ids.into_iter().flat_map(|id| parts.map(|part| (id, part))).collect(),
        cursor: ScanCursor::default(),
        metadata_verifier,
        report: Report::default(),
        has_failed_repair: false,
    };
    run_to_completion(&mut task, context, |task| {
        progress(task.report.checked, total_bytes.max(task.report.checked))
    })?;

    let (mut report, damage) = (task.report, task.metadata_verifier.damage());
    report.corrupt_copies += damage.corrupt_copies as u64;
    report.unreadable_copies += damage.unreadable_copies as u64;
    if report.count_bad_copies() > 0 && engine.is_writable() {
        task.metadata_verifier.persist_repairs()?;
        report.is_repaired = !task.has_failed_repair && !damage.has_lost_node;
    }
    Ok(report)
}

struct VerifyTask<'a> {
    /// Region ids with their parts. `cursor` is in the first.
    pending_parts: VecDeque<(u64, RegionPart)>,
    cursor: ScanCursor,
    metadata_verifier: MetadataVerifier<'a>,
    report: Report,
    has_failed_repair: bool,
}

/// A nugget that the scan has found and dropped from the page cache.
struct ScannedNugget {
    index: u32,
    /// Its index in the volume, for each replica.
    replica_nuggets: Vec<NuggetIndex>,
    /// The written flakes of each replica.
    written: [FlakeSet; 2],
    /// `None` if the nugget must still be read under its shard lock.
    damage: Option<ReplicaDamage>,
}

impl BackgroundTask for VerifyTask<'_> {
    fn run_step(
        &mut self,
        context: &VolumeContext,
        resources: &mut TaskResources,
    ) -> Result<TaskStatus> {
        while let Some(&(region_id, part)) = self.pending_parts.front() {
            match self.verify_next_nugget(context, region_id, part, resources.nugget_buffer()) {
                Ok(true) => return Ok(TaskStatus::Running),
                Ok(false) | Err(Error::Removed) => {}
                Err(error) => return Err(error),
            }
            self.pending_parts.pop_front();
            self.cursor = ScanCursor::default();
            if self.pending_parts.is_empty() {
                self.report.publish_ranges(context.engine.events());
            }
        }
        Ok(if self.metadata_verifier.verify_next()? {
            TaskStatus::Running
        } else {
            TaskStatus::Finished
        })
    }
}

impl VerifyTask<'_> {
    /// Verifies and repairs the next allocated nugget of `part`. Returns false if none is left.
    fn verify_next_nugget(
        &mut self,
        context: &VolumeContext,
        region_id: u64,
        part: RegionPart,
        buffer: &mut [u8],
    ) -> Result<bool> {
        let engine = &context.engine;
        let scan_next = |region: &RegionSpec| {
            part.select_replicas(region)
                .map_or(Ok(None), |replicas| self.scan_next_nugget(engine, replicas, buffer))
        };
        let Some(ScannedNugget { index, replica_nuggets, written, damage }) =
            context.query_region(region_id, scan_next)?
        else {
            return Ok(false);
        };
        let mut repair =
            || RegionNugget { context, region_id, index }.repair_from_mirror(part, buffer);
        let damage = damage.map_or_else(&mut repair, Ok)?;
        // A repair can fail, for example on a full host, so only a second read confirms it.
        if !damage.repairable_flakes().all.is_empty() && engine.is_writable() {
            self.has_failed_repair |= !repair()?.repairable_flakes().all.is_empty();
        }
        self.report.add_bad_copies(damage.repairable_flakes());
        // A lost expansion is reported as damage to its flake.
        if part == RegionPart::Data {
            // The region may have grown since the scan.
            let header = engine.header();
            let region = header.get_region(region_id)?;
            self.report.add_lost_flakes(region, index, damage.lost_flakes());
            let ranges =
                written.into_iter().flat_map(|flakes| region.get_byte_ranges(index, flakes));
            self.report.checked += ranges.map(|bytes| bytes.end - bytes.start).sum::<u64>();
        }
        replica_nuggets.into_iter().for_each(|nugget| engine.caches().evict_scanned_nugget(nugget));
        self.cursor.seek_to(index + 1);
        Ok(true)
    }

    /// Finds the next allocated nugget of `replicas`. It leaves the cursor unchanged, so it can be repeated.
    fn scan_next_nugget(
        &mut self,
        engine: &Engine,
        replicas: ReplicaSet<'_>,
        buffer: &mut [u8],
    ) -> Result<Option<ScannedNugget>> {
        let mut cursor = self.cursor;
        let Some(AllocatedNugget { index, written, .. }) =
            engine.scan_allocated(OPTIONS).next_nugget(replicas.main.nugget_map, &mut cursor)?
        else {
            return Ok(None);
        };
        let replica_nuggets =
            Vec::from_iter(replicas.replicas().map(|replica| replica.nugget_map.nugget(index)));
        replica_nuggets
            .iter()
            .try_for_each(|&nugget| self.metadata_verifier.invalidate_cached_nugget(nugget))?;
        let mirrored = replicas.mirror.map_or(Ok(FlakeSet::NONE), |mirror| {
            engine.lookup(OPTIONS).get_written_flakes(mirror, index)
        })?;
        // A single replica is read without the shard lock, so that commits do not wait for the read.
        let is_single = replicas.mirror.is_none() && replicas.main.expansion_area().is_none();
        let damage = is_single
            .then(|| engine.read_replicas(replicas, index, 0, buffer, OPTIONS))
            .transpose()?;
        Ok(Some(ScannedNugget { index, replica_nuggets, written: [written, mirrored], damage }))
    }
}
