//! Replacing every key of a volume.
//!
//! One header update puts new keys in force. The task then rewrites everything under a previous key,
//! a secure erase removes the old ciphertext, and a second header update destroys the previous keys.

use std::sync::Arc;

use sluicebox_cipher::CipherId;
use sluicebox_engine::{
    AllocatedNugget, Error, Event, FailedFlakes, FlakeSource, IoOptions, ReplicaDamage, ReplicaSet,
    ReplicaView, ReplicaWrite, Result, ScanCursor,
};
use sluicebox_format::header::region::{ConversionMode, NuggetMap, RegionSpec};
use sluicebox_format::keys::keyring::EncryptionParams;
use sluicebox_format::units::{FLAKE_SIZE, FlakeSet, NUGGET_FLAKES};

use super::{BackgroundTask, TaskResources, TaskStatus, skipped_nuggets_error};
use crate::context::VolumeContext;
use crate::nugget::{RegionNugget, RegionPart};
use crate::task_queue::TaskProgress;

/// The replicas of a region in the order of rewriting: a part, and whether its second replica is meant.
const REPLICA_ORDER: [(RegionPart, bool); 6] = [
    (RegionPart::Data, false),
    (RegionPart::Data, true),
    (RegionPart::MainExpansions, false),
    (RegionPart::MainExpansions, true),
    (RegionPart::MirrorExpansions, false),
    (RegionPart::MirrorExpansions, true),
];

/// How far a rekey has come.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub struct RekeyProgress {
    /// The bytes that are known to have new keys. The count restarts at each open. It is `None` if the
    /// volume is read-only or was opened with a region key, so that the rekey cannot run.
    pub done: Option<u64>,
    /// The bytes in use, in all regions and mirrors.
    pub total: u64,
    /// Whether all data has new keys, and the old ciphertext is being erased.
    pub is_erasing: bool,
}

/// Puts the new keys of `request` in force. Returns false, and changes nothing, if too many rekeys are unfinished.
pub fn begin_rekey(context: &VolumeContext, request: &[u8]) -> Result<bool> {
    match context
        .update_header(|header| Ok(header.begin_rekey(request, context.engine.platform())?))
    {
        Err(Error::WouldBlock) => return Ok(false),
        result => result?,
    }
    match context.rotate_counter_key() {
        Err(Error::Counter(error)) => {
            tracing::warn!(
                "the TPM keeps its previous key until the rekey task can update it: {error}"
            )
        }
        result => result?,
    }
    Ok(true)
}

/// Returns `None` if no rekey is running.
pub fn get_rekey_progress(context: &VolumeContext) -> Option<RekeyProgress> {
    let header = &context.engine.header().header;
    let TaskProgress { done_bytes, is_data_done } =
        context.task_queue.get_progress(header.public.rekey?);
    let can_run = context.engine.is_writable() && header.is_owner();
    let total = context.engine.cipher_usage().bytes();
    let done = if is_data_done { total } else { total.min(done_bytes) };
    Some(RekeyProgress { done: can_run.then_some(done), total, is_erasing: is_data_done })
}

#[derive(Clone, Copy, PartialEq)]
enum RekeyStage {
    Flakes,
    /// Waits until removed regions are trimmed. Their keys have left the header, but a user may have kept them.
    PendingTrims,
    Nodes,
    CounterKey,
    SecureErase,
}

/// The position of the pass over all flakes.
#[derive(Clone, Copy, Default)]
struct RekeyPosition {
    region_id: u64,
    /// An index into `REPLICA_ORDER`.
    replica_index: usize,
    cursor: ScanCursor,
    /// The data flakes before this position that have the new key.
    done_flakes: u64,
}

impl RekeyPosition {
    fn move_to_replica(&mut self, region_id: u64, replica_index: usize) {
        *self = Self { region_id, replica_index, cursor: ScanCursor::default(), ..*self };
    }
}

pub struct RekeyTask {
    revision: u64,
    stage: RekeyStage,
    position: RekeyPosition,
    /// The first nugget that this pass skipped because of an unreadable flake.
    first_skipped: Option<RekeyPosition>,
}

impl BackgroundTask for RekeyTask {
    fn run_step(
        &mut self,
        context: &VolumeContext,
        resources: &mut TaskResources,
    ) -> Result<TaskStatus> {
        let header = &Arc::clone(&context.engine.header()).header;
        if header.public.rekey != Some(self.revision) {
            return Ok(TaskStatus::Finished);
        }
        match self.stage {
            RekeyStage::Flakes => {
                if self.rekey_next_nugget(context, &header.public.regions, resources)?
                    == TaskStatus::Finished
                {
                    if let Some(position) = self.first_skipped.take() {
                        self.position = position;
                        return Err(skipped_nuggets_error());
                    }
                    self.stage = RekeyStage::PendingTrims;
                }
            }
            RekeyStage::PendingTrims if header.public.pending_free_ranges.is_empty() => {
                self.stage = RekeyStage::Nodes
            }
            RekeyStage::PendingTrims | RekeyStage::SecureErase => {}
            RekeyStage::Nodes => {
                if !context.engine.reencrypt_nodes(header.secrets.metadata_generation)? {
                    self.stage = RekeyStage::CounterKey;
                }
            }
            RekeyStage::CounterKey => {
                context.rotate_counter_key()?;
                self.stage = RekeyStage::SecureErase;
            }
        }
        if self.stage == RekeyStage::SecureErase
            && resources.advance_secure_erase(&context.engine, self.revision)?
        {
            self.destroy_previous_keys(context)?;
            return Ok(TaskStatus::Finished);
        }
        Ok(TaskStatus::Running)
    }

    fn progress(&self) -> TaskProgress {
        TaskProgress {
            done_bytes: self.position.done_flakes * FLAKE_SIZE as u64,
            is_data_done: self.stage != RekeyStage::Flakes,
        }
    }
}

impl RekeyTask {
    pub fn new(revision: u64) -> Self {
        Self {
            revision,
            stage: RekeyStage::Flakes,
            position: RekeyPosition::default(),
            first_skipped: None,
        }
    }

    /// Advances by one scan step, or until it has rewritten one nugget. Returns `Finished` after the last region.
    /// A region that is added meanwhile has only new keys.
    fn rekey_next_nugget(
        &mut self,
        context: &VolumeContext,
        regions: &[RegionSpec],
        resources: &mut TaskResources,
    ) -> Result<TaskStatus> {
        let (mut scan, position) =
            (context.engine.scan_allocated(IoOptions::BACKGROUND), &mut self.position);
        let no_nuggets = NuggetMap(Vec::new());
        while !scan.is_exhausted() {
            let Some(region) = regions.iter().find(|region| region.id >= position.region_id) else {
                return Ok(TaskStatus::Finished);
            };
            if region.id != position.region_id {
                position.move_to_replica(region.id, 0);
            }
            let (replica_index, mut cursor) = (position.replica_index, position.cursor);
            let nugget_map = select_replica(region, replica_index)
                .map_or(&no_nuggets, |replicas| replicas.main.nugget_map);
            let Some(AllocatedNugget { index, written, .. }) =
                scan.next_nugget(nugget_map, &mut cursor)?
            else {
                match replica_index + 1 {
                    next if next < REPLICA_ORDER.len() => position.move_to_replica(region.id, next),
                    _ => position.move_to_replica(region.id + 1, 0),
                }
                continue;
            };

            let nugget = RegionNugget { context, region_id: region.id, index };
            let Some(mut damage) = rekey_nugget(nugget, replica_index, resources)? else {
                position.cursor = cursor;
                position.done_flakes += if REPLICA_ORDER[replica_index].0 == RegionPart::Data {
                    written.len() as u64
                } else {
                    0
                };
                continue;
            };
            // A flake that is corrupt in both replicas is reported once, for the main data replica.
            if replica_index > 0 {
                damage.main -= damage.lost_flakes().all - damage.unreadable;
            }
            // Unless the nugget was skipped, the next step visits it again for its flakes under other ciphers.
            match nugget.report_rewrite_damage(damage) {
                Err(Error::Unreadable(_)) => {
                    position.cursor.seek_to(index);
                    self.first_skipped.get_or_insert(*position);
                    position.cursor = cursor;
                }
                result => result?,
            }
            break;
        }
        Ok(TaskStatus::Running)
    }

    /// Does nothing if another rekey has begun since this one.
    fn destroy_previous_keys(&self, context: &VolumeContext) -> Result<()> {
        let (counter_id, mut is_current) = (context.engine.counter_id(), false);
        context.update_header(|header| {
            is_current = header.public.rekey == Some(self.revision);
            if is_current {
                header.end_rekey(counter_id);
            }
            Ok(())
        })?;
        if is_current {
            context.engine.events().send(Event::RekeyFinished);
        }
        Ok(())
    }
}

/// Returns entry `replica_index` of `REPLICA_ORDER` as the main replica, with its counterpart as the mirror.
fn select_replica(region: &RegionSpec, replica_index: usize) -> Option<ReplicaSet<'_>> {
    let (part, is_second) = REPLICA_ORDER[replica_index];
    let replicas = part.select_replicas(region)?;
    if is_second {
        Some(ReplicaSet {
            main: replicas.mirror?,
            mirror: Some(replicas.main),
            is_mirror_built: true,
        })
    } else {
        Some(replicas)
    }
}

/// Rewrites the flakes of `nugget` under one cipher, among which some have a previous key.
///
/// Returns the damage that it met, or `None` if all flakes have the new key. A corrupt flake is
/// rewritten as lost. If a flake is unreadable, it changes nothing.
fn rekey_nugget(
    nugget: RegionNugget<'_>,
    replica_index: usize,
    resources: &mut TaskResources,
) -> Result<Option<ReplicaDamage>> {
    let (engine, index) = (&nugget.context.engine, nugget.index);
    nugget.with_writer(IoOptions::BLOCKING, |writer, region| {
        let Some(replicas) = select_replica(region, replica_index) else { return Ok(None) };
        let (lookup, mut replica) = (engine.lookup(IoOptions::BACKGROUND), replicas.main);
        if !lookup.may_need_rekey(replica, index)? {
            return Ok(None);
        }
        let sources = lookup.locate_flakes(replica.nugget_map.nugget(index), 0..NUGGET_FLAKES)?;
        let Some((cipher, flakes)) = select_flakes_to_rekey(&sources, replica, region.convert)
        else {
            return Ok(None);
        };

        let buffer = resources.nugget_buffer();
        let mut damage = engine.read_replicas(replicas, index, 0, buffer, IoOptions::BACKGROUND)?;
        damage.main = damage.main & flakes;
        let FailedFlakes { all: lost_flakes, unreadable } = damage.lost_flakes();
        if unreadable.is_empty() {
            replica.encryption_params.cipher = cipher;
            let relocate = flakes.len()
                == sources.iter().filter(|source| **source != FlakeSource::Zeros).count();
            writer.write_batch(
                [Some(ReplicaWrite { replica, flakes, lost_flakes, relocate }), None],
                0,
                buffer,
                IoOptions::BLOCKING,
            )?;
        }
        Ok(Some(damage))
    })
}

/// Finds the first flake under a previous key. Returns its target cipher, and all flakes with that target.
///
/// A flake keeps its cipher, unless the region is being converted or has no place for its expansion.
fn select_flakes_to_rekey(
    sources: &[FlakeSource],
    replica: ReplicaView<'_>,
    convert: ConversionMode,
) -> Option<(CipherId, FlakeSet)> {
    let EncryptionParams { cipher: default_cipher, generation, .. } = replica.encryption_params;
    let can_keep = |cipher: &CipherId| {
        convert != ConversionMode::All
            && (cipher.expansion() == 0 || replica.expansion_area().is_some())
    };
    let get_target_cipher = |source: &FlakeSource| match source {
        FlakeSource::Zeros => None,
        FlakeSource::Lost(_) | FlakeSource::Unreadable => Some(default_cipher),
        FlakeSource::Stored(location) => {
            Some(location.entry.cipher_id().filter(can_keep).unwrap_or(default_cipher))
        }
    };
    let has_new_key = |source: &FlakeSource| matches!(source, FlakeSource::Stored(location) if location.entry.generation == generation);
    let cipher =
        sources.iter().filter(|source| !has_new_key(source)).find_map(get_target_cipher)?;
    Some((
        cipher,
        (0..sources.len())
            .filter(|&position| get_target_cipher(&sources[position]) == Some(cipher))
            .collect(),
    ))
}
