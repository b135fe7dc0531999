//! Operations on one nugget of a region, across its replicas.
//!
//! A writer loads the header under its shard lock, so it never acts on a stale one. A reader takes no
//! lock if it can avoid it, and checks afterwards that its header is still current.

use std::ops::Range;

use sluicebox_engine::{
    Error, FailedFlakes, IoOptions, ReplicaDamage, ReplicaSet, ReplicaView, ReplicaWrite, Result,
    ShardWriter, WriteError,
};
use sluicebox_format::header::region::{ConversionMode, RegionSpec};
use sluicebox_format::units::{FLAKE_SIZE, FlakeSet, NUGGET_SIZE, NuggetIndex, to_byte_range};

use crate::context::VolumeContext;

/// Selects one pair of replicas of a region.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum RegionPart {
    /// The main replica and the mirror.
    Data,
    /// The two copies of the main replica's expansion area.
    MainExpansions,
    /// The two copies of the mirror's expansion area.
    MirrorExpansions,
}

impl RegionPart {
    /// Returns this part of `region`, if it has one.
    pub fn select_replicas(self, region: &RegionSpec) -> Option<ReplicaSet<'_>> {
        let data = ReplicaSet::new(region);
        match self {
            Self::Data => Some(data),
            Self::MainExpansions => data.main.expansion_area(),
            Self::MirrorExpansions => data.mirror?.expansion_area(),
        }
    }
}

/// The nugget at `index`, counted from the start of a region.
#[derive(Clone, Copy)]
pub struct RegionNugget<'a> {
    pub context: &'a VolumeContext,
    pub region_id: u64,
    pub index: u32,
}

impl RegionNugget<'_> {
    /// Fills `buffer` with whole flakes from position `first` on. If some fail, it tries the other replica.
    pub fn read_flakes(self, first: usize, buffer: &mut [u8], options: IoOptions) -> Result<()> {
        let VolumeContext { engine, task_queue, .. } = self.context;
        let (result, has_mirror) = self.context.query_region(self.region_id, |region| {
            let replica = ReplicaSet::new(region).read_replica();
            // A flake and its expansion must come from the same write.
            let _shard_lock = replica
                .expansion_area()
                .map(|_| engine.lock_shard(self.index, options))
                .transpose()?;
            if let ConversionMode::Reads { ahead } = region.convert {
                task_queue.push_conversion(
                    self.region_id,
                    self.index..region.nugget_count().min(self.index + 1 + ahead),
                );
            }
            Ok((
                engine.read_flakes(replica, self.index, first, buffer, options),
                region.mirror.is_some(),
            ))
        })?;
        match result {
            Ok(failed) if failed.all.is_empty() => Ok(()),
            Ok(_) | Err(Error::Io(_)) if has_mirror => {
                let positions = first..first + buffer.len() / FLAKE_SIZE;
                let mut whole_nugget = vec![0; NUGGET_SIZE as usize];
                let damage = self.repair_from_mirror(RegionPart::Data, &mut whole_nugget)?;
                buffer.copy_from_slice(&whole_nugget[to_byte_range(positions.clone())]);
                self.require_no_failures(
                    damage.lost_flakes().restrict_to(FlakeSet::range(positions)),
                )
            }
            result => self.require_no_failures(result?),
        }
    }

    /// Writes whole flakes from position `first` on to every replica.
    /// `buffer` is encrypted in place, unless the result is `WouldBlock`.
    pub fn write_flakes(self, first: usize, buffer: &mut [u8], options: IoOptions) -> Result<()> {
        self.with_writer(options, |writer, region| {
            writer.write_batch(write_to_all_replicas(region, first, buffer), first, buffer, options)
        })
    }

    /// Writes `bytes` at `offset` within the flake at `position`.
    pub fn write_partial_flake(
        self,
        position: usize,
        offset: usize,
        bytes: &[u8],
        options: IoOptions,
    ) -> Result<()> {
        self.with_writer(options, |writer, region| {
            self.read_modify_write(writer, region, position, offset, bytes, options)
        })
    }

    /// Zeroes `bytes` within the flake at `position`, if that flake holds data.
    pub fn zero_partial_flake(self, position: usize, bytes: Range<usize>) -> Result<()> {
        let options = IoOptions::BLOCKING;
        self.with_writer(options, |writer, region| {
            let written = self
                .context
                .engine
                .lookup(options)
                .get_written_flakes(ReplicaView::new(&region.main), self.index)?;
            if !written.contains(position) {
                return Ok(());
            }
            self.read_modify_write(
                writer,
                region,
                position,
                bytes.start,
                &[0; FLAKE_SIZE][bytes.clone()],
                options,
            )
        })
    }

    /// Makes the flakes that lie entirely within the region's byte range `bytes` read as zeros.
    pub fn zero_flakes(self, bytes: Range<u64>, provision: bool) -> Result<()> {
        self.with_writer(IoOptions::BLOCKING, |writer, region| {
            let start = bytes.start - self.get_offset(0);
            // Only under the lock is it certain that the region has not grown past `bytes`.
            let end =
                if bytes.end == region.size { NUGGET_SIZE } else { bytes.end - self.get_offset(0) };
            let flakes =
                FlakeSet::range((start as usize).div_ceil(FLAKE_SIZE)..end as usize / FLAKE_SIZE);
            // The main replica goes last: a concurrent trim that finds it empty returns, and reads use the mirror.
            writer.zero_flakes(
                region.replicas().rev().map(|replica| &replica.nugget_map),
                flakes,
                provision,
            )
        })
    }

    /// Reads the whole nugget of `part` from both replicas into `buffer`, and repairs each from the other.
    /// Returns the damage before the repair. A failed repair is only logged.
    pub fn repair_from_mirror(self, part: RegionPart, buffer: &mut [u8]) -> Result<ReplicaDamage> {
        let engine = &self.context.engine;
        let find_damage = |replicas: ReplicaSet<'_>, buffer: &mut [u8]| {
            let mut damage =
                engine.read_replicas(replicas, self.index, 0, buffer, IoOptions::VERIFY)?;
            // A flake that the mirror does not have yet is not damaged.
            let unmirrored =
                engine.lookup(IoOptions::VERIFY).get_unmirrored_flakes(replicas, self.index)?
                    - damage.main;
            damage.mirror = damage.mirror.map(|failed| failed - unmirrored);
            Ok::<_, Error>(damage)
        };
        let damage = {
            let _shard_lock = engine.lock_shard(self.index, IoOptions::BLOCKING)?;
            let header = engine.header();
            let Some(replicas) = part.select_replicas(header.get_region(self.region_id)?) else {
                return Ok(ReplicaDamage::default());
            };
            find_damage(replicas, buffer)?
        };
        if damage.repairable_flakes().all.is_empty() {
            return Ok(damage);
        }
        damage.repairable_flakes().report_bad_copies(engine.events(), "mirrored data");
        let result = self.with_writer(IoOptions::BLOCKING, |writer, region| {
            let Some(replicas) = part.select_replicas(region) else { return Ok(()) };
            let mut buffer = vec![0; NUGGET_SIZE as usize];
            let damage = find_damage(replicas, &mut buffer)?;
            let repair =
                |replica, failed| ReplicaWrite::new(replica, failed - damage.lost_flakes().all);
            let mirror =
                replicas.mirror.zip(damage.mirror).map(|(replica, failed)| repair(replica, failed));
            writer.write_batch(
                [Some(repair(replicas.main, damage.main)), mirror],
                0,
                &mut buffer,
                IoOptions::BLOCKING,
            )
        });
        if let Err(error) = result {
            tracing::warn!("the damaged copy is not repaired: {error}");
        }
        Ok(damage)
    }

    /// Reports the `damage` that a background rewrite met. Fails if a flake was unreadable, in which case
    /// the rewrite was skipped.
    pub fn report_rewrite_damage(self, damage: ReplicaDamage) -> Result<()> {
        let lost = damage.lost_flakes();
        self.require_no_failures(lost.restrict_to(lost.unreadable))?;
        damage
            .repairable_flakes()
            .restrict_to(damage.main)
            .report_bad_copies(self.context.engine.events(), "mirrored data");
        // Corrupt flakes were rewritten as lost, so the task continues.
        let _ = self.require_no_failures(lost);
        Ok(())
    }

    /// Runs `write` under the shard lock, with the region's current description. It may run more than once.
    pub fn with_writer<T>(
        self,
        options: IoOptions,
        mut write: impl FnMut(&mut ShardWriter<'_>, &RegionSpec) -> Result<T, WriteError>,
    ) -> Result<T> {
        let engine = &self.context.engine;
        engine.write_with_retry(self.index, options, |writer| {
            write(writer, engine.header().get_region(self.region_id)?)
        })
    }

    fn read_modify_write(
        self,
        writer: &mut ShardWriter<'_>,
        region: &RegionSpec,
        position: usize,
        offset: usize,
        bytes: &[u8],
        options: IoOptions,
    ) -> Result<(), WriteError> {
        let mut flake = [0; FLAKE_SIZE];
        // A write that covers all of a region's short last flake needs no read, so it can replace a damaged one.
        if self.get_offset(position) + bytes.len() as u64 != region.size {
            let damage = self.context.engine.read_replicas(
                ReplicaSet::new(region),
                self.index,
                position,
                &mut flake,
                options,
            )?;
            self.require_no_failures(damage.lost_flakes())?;
        }
        flake[offset..][..bytes.len()].copy_from_slice(bytes);
        writer.write_batch(
            write_to_all_replicas(region, position, &flake),
            position,
            &mut flake,
            options,
        )
    }

    /// Reports each run of `failed` flakes, and returns the error for the first.
    fn require_no_failures(self, failed: FailedFlakes) -> Result<()> {
        if failed.all.is_empty() {
            return Ok(());
        }
        let (header, events) = (self.context.engine.header(), self.context.engine.events());
        let region = header.get_region(self.region_id)?;
        let errors = failed.group_by_defect().flat_map(|(flakes, defect)| {
            flakes.runs().map(move |run| {
                events.report_damage(
                    &region.name,
                    self.get_offset(run.start)..self.get_offset(run.end),
                    defect,
                )
            })
        });
        Err(errors.reduce(|first, _| first).expect("`failed` is not empty"))
    }

    /// Returns the byte offset within the region of the flake at `position`.
    fn get_offset(self, position: usize) -> u64 {
        NuggetIndex(self.index).flake(position).offset()
    }
}

/// Returns the writes that store `buffer` from position `first` on in the main replica and the mirror.
fn write_to_all_replicas<'a>(
    region: &'a RegionSpec,
    first: usize,
    buffer: &[u8],
) -> [Option<ReplicaWrite<'a>>; 2] {
    let (replicas, flakes) =
        (ReplicaSet::new(region), FlakeSet::range(first..first + buffer.len() / FLAKE_SIZE));
    [Some(replicas.main), replicas.mirror]
        .map(|replica| replica.map(|replica| ReplicaWrite::new(replica, flakes)))
}
