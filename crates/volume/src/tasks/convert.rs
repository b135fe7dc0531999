//! Converting a region to its current cipher, and building its mirror. One pass does both.

use std::sync::Arc;

use sluicebox_engine::{
    AllocatedNugget, Error, Event, FailedFlakes, IoOptions, ReplicaDamage, ReplicaSet,
    ReplicaWrite, Result, ScanCursor,
};
use sluicebox_format::header::PublicHeader;
use sluicebox_format::header::region::{ConversionMode, NuggetRange, RegionSpec};
use sluicebox_format::units::NUGGET_SIZE;

use super::{BackgroundTask, TaskResources, TaskStatus, skipped_nuggets_error};
use crate::context::VolumeContext;
use crate::nugget::RegionNugget;
use crate::task_queue::TaskProgress;

const OPTIONS: IoOptions = IoOptions::BACKGROUND;

/// Migrates every nugget of a region, marks its mirror as built, and erases the old ciphertext.
pub struct ConversionTask {
    region_id: u64,
    revision: u64,
    next_index: u32,
    /// The first index that this pass skipped because of an unreadable flake.
    first_skipped: Option<u32>,
}

impl ConversionTask {
    pub fn new(region_id: u64, revision: u64) -> Self {
        Self { region_id, revision, next_index: 0, first_skipped: None }
    }
}

impl BackgroundTask for ConversionTask {
    fn run_step(
        &mut self,
        context: &VolumeContext,
        resources: &mut TaskResources,
    ) -> Result<TaskStatus> {
        let header = Arc::clone(&context.engine.header());
        let region = header.get_region(self.region_id)?;
        if region.revision != self.revision || !region.needs_background_task() {
            return Ok(TaskStatus::Finished);
        }
        // The region may have grown since the previous step.
        let mut cursor = ScanCursor::new(self.next_index..region.nugget_count());
        if !cursor.is_finished() {
            let skipped = migrate_next_nugget(context, region, &mut cursor, resources)?;
            (self.next_index, self.first_skipped) =
                (cursor.next_index(), self.first_skipped.or(skipped));
        } else if let Some(index) = self.first_skipped.take() {
            self.next_index = index;
            return Err(skipped_nuggets_error());
        } else if region.mirror.as_ref().is_some_and(|mirror| !mirror.is_built) {
            let event = Event::MirrorBuilt { region: region.name.clone() };
            record_completion(context, region, event, |region, _| {
                region.mirror.iter_mut().for_each(|mirror| mirror.is_built = true);
            })?;
        } else if resources.advance_secure_erase(&context.engine, self.revision)? {
            let cipher = region.main.cipher();
            let event = Event::SwitchFinished { region: region.name.clone(), cipher };
            record_completion(context, region, event, |region, pending_free_ranges| {
                region.convert = ConversionMode::None;
                let unused_area = region.main.expansion_area.take_if(|_| cipher.expansion() == 0);
                pending_free_ranges
                    .extend(unused_area.into_iter().flatten().flat_map(|nugget_map| nugget_map.0));
            })?;
        }
        Ok(TaskStatus::Running)
    }

    fn progress(&self) -> TaskProgress {
        TaskProgress {
            done_bytes: u64::from(self.next_index) * NUGGET_SIZE,
            ..TaskProgress::default()
        }
    }
}

/// Migrates the nuggets that clients have read from a region with `ConversionMode::Reads`.
pub struct ConversionOnReadTask;

impl BackgroundTask for ConversionOnReadTask {
    fn run_step(
        &mut self,
        context: &VolumeContext,
        resources: &mut TaskResources,
    ) -> Result<TaskStatus> {
        let Some((region_id, indices)) = context.task_queue.pop_conversion() else {
            return Ok(TaskStatus::Finished);
        };
        let (header, mut cursor) =
            (Arc::clone(&context.engine.header()), ScanCursor::new(indices.clone()));
        migrate_next_nugget(context, header.get_region(region_id)?, &mut cursor, resources)?;
        if !cursor.is_finished() {
            context.task_queue.requeue_conversion(region_id, cursor.next_index()..indices.end);
        }
        Ok(TaskStatus::Running)
    }
}

/// Advances `cursor` by one scan step, or until it has migrated one nugget.
/// Returns that nugget's index if it was skipped because of an unreadable flake.
fn migrate_next_nugget(
    context: &VolumeContext,
    region: &RegionSpec,
    cursor: &mut ScanCursor,
    resources: &mut TaskResources,
) -> Result<Option<u32>> {
    let (engine, replicas) = (&context.engine, ReplicaSet::new(region));
    let (lookup, mut scan) = (engine.lookup(OPTIONS), engine.scan_allocated(OPTIONS));
    while let Some(AllocatedNugget { index, .. }) =
        scan.next_nugget(&region.main.nugget_map, cursor)?
    {
        // Without the lock, a write between the lookups could make the nugget look finished.
        let shard_lock = engine.lock_shard(index, OPTIONS)?;
        let needs_conversion = region.convert != ConversionMode::None
            && lookup.needs_conversion(replicas.main, index)?;
        if needs_conversion || !lookup.get_unmirrored_flakes(replicas, index)?.is_empty() {
            drop(shard_lock);
            return match migrate_nugget(
                RegionNugget { context, region_id: region.id, index },
                resources.nugget_buffer(),
            ) {
                Err(Error::Unreadable(_)) => Ok(Some(index)),
                result => result.map(|()| None),
            };
        }
    }
    Ok(None)
}

/// Converts `nugget` if its region asks for that, and copies the flakes that its mirror lacks.
/// A corrupt flake is rewritten as lost. If a flake is unreadable, it changes nothing and fails.
fn migrate_nugget(nugget: RegionNugget<'_>, buffer: &mut [u8]) -> Result<()> {
    let (engine, index) = (&nugget.context.engine, nugget.index);
    let damage = nugget.with_writer(IoOptions::BLOCKING, |writer, region| {
        let (lookup, replicas) = (engine.lookup(OPTIONS), ReplicaSet::new(region));
        let needs_conversion = region.convert != ConversionMode::None
            && lookup.needs_conversion(replicas.main, index)?;
        let unmirrored = lookup.get_unmirrored_flakes(replicas, index)?;
        if !needs_conversion && unmirrored.is_empty() {
            return Ok(ReplicaDamage::default());
        }
        let damage = engine.read_replicas(replicas, index, 0, buffer, OPTIONS)?;
        let FailedFlakes { all: lost_flakes, unreadable } = damage.lost_flakes();
        if !unreadable.is_empty() {
            return Ok(damage);
        }
        let flakes = if needs_conversion {
            lookup.get_written_flakes(replicas.main, index)?
        } else {
            damage.main - lost_flakes
        };
        let main = ReplicaWrite {
            replica: replicas.main,
            flakes,
            lost_flakes,
            relocate: needs_conversion,
        };
        let mirror = replicas.mirror.map(|replica| ReplicaWrite {
            replica,
            flakes: unmirrored,
            lost_flakes,
            relocate: false,
        });
        writer.write_batch([Some(main), mirror], 0, buffer, OPTIONS)?;
        Ok(damage)
    })?;
    nugget.report_rewrite_damage(damage)
}

/// Moves the task's writes into the tree, where a lost record cannot undo them. Then, if the region still
/// equals `expected`, applies `mark_done` to it and to the pending free ranges, and sends `event`.
fn record_completion(
    context: &VolumeContext,
    expected: &RegionSpec,
    event: Event,
    mark_done: impl Fn(&mut RegionSpec, &mut Vec<NuggetRange>),
) -> Result<()> {
    context.engine.drain_journal()?;
    let mut is_unchanged = false;
    context.update_region(expected.id, |header, position| {
        let PublicHeader { regions, pending_free_ranges, .. } = &mut header.public;
        is_unchanged = regions[position] == *expected;
        if is_unchanged {
            mark_done(&mut regions[position], pending_free_ranges);
        }
        Ok(())
    })?;
    if is_unchanged {
        context.engine.events().send(event);
    }
    Ok(())
}
