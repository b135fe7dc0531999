//! Backups: a point-in-time copy of a volume, in an image of its own.
//!
//! Flakes are authenticated, and copied as ciphertext. Keycounts never repeat, so a nugget whose leaf
//! matches the backup's needs no copying. Each run reads back a rotating share of those nuggets, and
//! replaces any that is bad.
//!
//! The first round scans the whole volume while clients write freely. Each further round copies what
//! they changed meanwhile, until that stops shrinking. The start of the final round is the backup's
//! point in time: from then on, a nugget that is still due is read before it is changed.

mod reader;
mod rotation;

use std::sync::Arc;
use std::{io, mem};

use sluicebox_block::Storage;
use sluicebox_engine::{
    BackupGuard, BackupWriter, EncryptedNugget, Engine, Error, IoOptions, Result, ScanCursor,
};
use sluicebox_format::backup_version::BackupVersion;
use sluicebox_format::header::region::{NuggetMap, NuggetRange};
use sluicebox_format::header::{Digest, Header};
use sluicebox_format::units::{FLAKE_SIZE, NUGGET_SIZE, NuggetIndex};

use self::reader::NuggetReader;
use self::rotation::VerifyRotation;
use crate::context::VolumeContext;
use crate::image::previous_backup::{open_previous_backup, require_same_keys};
use crate::report::Report;
use crate::tasks::{BackgroundTask, Progress, TaskResources, TaskStatus, run_to_completion};

/// The most final rounds of one backup. A round stops being final when the backup stalls a writer.
const MAX_FINAL_ROUNDS: u32 = 8;

/// What to do with the contents of a backup's storage.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum BackupKind {
    /// Overwrite them.
    Full,
    /// Update the previous backup of this volume, which stays valid until the new one is committed.
    Incremental,
}

/// The result of a finished backup.
#[derive(Clone, Debug)]
pub struct BackupReport {
    /// Its point in time, in seconds since 1970.
    pub time: u64,
    /// Bytes of flakes that it contains.
    pub stored: u64,
    /// Bytes of flakes that were written to it.
    pub copied: u64,
    /// Bytes of flakes that the previous backup already had, and that were read back and verified.
    pub checked: u64,
    /// The part of `checked` that was copied again, because its nugget was bad in the backup.
    pub repaired: u64,
    /// The ranges that are damaged in the volume, and so in the backup. Its bad copies are the
    /// flakes that were taken from a mirror or from the previous backup instead.
    pub damage: Report,
}

/// The volume at the start of a round.
struct BackupPoint {
    /// The header that the backup has until its commit.
    header: Header,
    /// The digest of the volume's own header.
    volume_header_digest: Digest,
    version: BackupVersion,
}

impl BackupPoint {
    /// Begins a round. `is_final` receives the number of nuggets in it.
    fn begin_round(guard: &BackupGuard, is_final: impl FnOnce(u64) -> bool) -> Self {
        let (volume_header, version) = guard.begin_round(is_final);
        let mut header = volume_header.header.clone();
        // The shares of the mirrors' keys are only in the volume's counter.
        (0..header.public.regions.len()).for_each(|position| header.release_mirror(position));
        header.public.preallocated = false;
        // The source may be an updated backup, which is longer than the device that it came from.
        header.public.shrink_extents_to_fit();
        header.public.backup = Some(BackupVersion::UNFINISHED);
        Self { header, volume_header_digest: volume_header.copy.digest, version }
    }
}

/// A running backup. If it is dropped, the previous backup is unchanged.
pub struct Backup {
    // Declared before `writer`, so that blocked writers continue before that releases its host space.
    guard: BackupGuard,
    writer: BackupWriter,
    context: Arc<VolumeContext>,
    point: BackupPoint,
    /// The position of the first round. `None` in later rounds.
    cursor: Option<ScanCursor>,
    final_round_count: u32,
    /// The nuggets that this round has visited.
    visited_count: u64,
    buffer: EncryptedNugget,
    /// The damage that this round has found.
    damage: Report,
    /// The report of the earlier round with the most bad copies. Flakes that it replaced are not read again.
    earlier_damage: Report,
    rotation: VerifyRotation,
    done_bytes: u64,
    checked_bytes: u64,
    repaired_bytes: u64,
}

impl BackgroundTask for Backup {
    fn run_step(
        &mut self,
        _context: &VolumeContext,
        _resources: &mut TaskResources,
    ) -> Result<TaskStatus> {
        Ok(if self.step()? { TaskStatus::Running } else { TaskStatus::Finished })
    }

    /// Writers wait for the backup in its final round, so sleeping would delay them.
    fn yields_to_clients(&self) -> bool {
        false
    }
}

impl Backup {
    pub(crate) fn begin(
        context: &Arc<VolumeContext>,
        storage: Arc<dyn Storage>,
        kind: BackupKind,
    ) -> Result<Self> {
        let engine = &context.engine;
        engine.header().header.require_owner()?;
        let guard = engine.track_writes()?;
        let point = BackupPoint::begin_round(&guard, |_| false);
        let previous = (kind == BackupKind::Incremental)
            .then(|| open_previous_backup(&storage, &point.header, engine.platform()))
            .transpose()
            .map_err(Error::in_backup)?;
        let writer = BackupWriter::new(storage, &point.header, previous, engine.platform().clone())
            .map_err(Error::in_backup)?;
        Ok(Self {
            rotation: VerifyRotation::new(engine.cipher_usage().bytes(), writer.update_count()),
            guard,
            writer,
            context: context.clone(),
            point,
            cursor: Some(ScanCursor::default()),
            final_round_count: 0,
            visited_count: 0,
            buffer: EncryptedNugget::default(),
            damage: Report::default(),
            earlier_damage: Report::default(),
            done_bytes: 0,
            checked_bytes: 0,
            repaired_bytes: 0,
        })
    }

    /// Whether the backup is in its final round, and so includes nothing that is written from now on.
    pub fn is_in_final_round(&self) -> bool {
        self.guard.tracker().is_final_round()
    }

    /// Copies one nugget, or begins a round. Returns false if everything is copied.
    /// For callers that schedule the work themselves.
    pub fn step(&mut self) -> Result<bool> {
        match self.find_next_nugget()? {
            Some(nugget) => self.copy_nugget(nugget)?,
            None if self.is_in_final_round() => return Ok(false),
            None => self.begin_next_round()?,
        }
        Ok(true)
    }

    /// Copies all that is left, and commits the backup.
    pub fn finish(mut self, progress: Progress<'_>) -> Result<BackupReport> {
        let context = self.context.clone();
        run_to_completion(&mut self, &context, |backup| {
            progress(backup.done_bytes, backup.estimate_total_bytes())
        })?;

        let Self {
            guard: _guard,
            mut writer,
            point,
            mut damage,
            earlier_damage,
            checked_bytes,
            repaired_bytes,
            ..
        } = self;
        damage.corrupt_copies = damage.corrupt_copies.max(earlier_damage.corrupt_copies);
        damage.unreadable_copies = damage.unreadable_copies.max(earlier_damage.unreadable_copies);
        for list in [&mut damage.corrupt, &mut damage.unreadable] {
            list.ranges.sort_by_key(|(region, bytes)| (region.clone(), bytes.start));
        }
        damage.publish_ranges(context.engine.events());
        let cipher_usage = writer.commit(point.header, point.version).map_err(Error::in_backup)?;
        Ok(BackupReport {
            time: point.version.time,
            stored: cipher_usage.bytes(),
            copied: writer.copied_bytes(),
            checked: checked_bytes,
            repaired: repaired_bytes,
            damage,
        })
    }

    fn estimate_total_bytes(&self) -> u64 {
        match self.cursor {
            Some(_) => self.done_bytes.max(self.context.engine.cipher_usage().bytes()),
            None => self.done_bytes + self.guard.tracker().due_count() * NUGGET_SIZE,
        }
    }

    /// The first round visits each nugget that the volume or the previous backup has. Later rounds visit the due ones.
    fn find_next_nugget(&mut self) -> Result<Option<NuggetIndex>> {
        let Some(cursor) = &mut self.cursor else { return Ok(self.guard.tracker().next_due()) };
        let nugget_count = self.point.header.public.geometry.nugget_count;
        let (all_nuggets, mut volume_cursor) =
            (NuggetMap(vec![NuggetRange { start: 0, nugget_count }]), *cursor);
        let in_volume = self
            .context
            .engine
            .scan_allocated(IoOptions::VERIFY)
            .next_nugget(&all_nuggets, &mut volume_cursor)?;
        let in_backup = self
            .writer
            .find_committed_nugget(NuggetIndex(cursor.next_index()))
            .map_err(Error::in_backup)?;
        let next = in_volume.map(|allocated| allocated.nugget).into_iter().chain(in_backup).min();
        Ok(next.inspect(|nugget| cursor.seek_to(nugget.next().0)))
    }

    fn begin_next_round(&mut self) -> Result<()> {
        self.writer.sync_and_evict().map_err(Error::in_backup)?;
        // Writers wait in the final round, so another round pays off only while each leaves a quarter fewer nuggets.
        let visited_count = mem::take(&mut self.visited_count);
        let point = BackupPoint::begin_round(&self.guard, |due_count| {
            let is_final = due_count == 0 || due_count * 4 >= visited_count * 3;
            self.final_round_count += u32::from(is_final);
            is_final
        });
        if self.final_round_count > MAX_FINAL_ROUNDS {
            let cause = format!(
                "its storage stalled the volume's writers in {MAX_FINAL_ROUNDS} final rounds"
            );
            return Err(Error::in_backup(io::Error::other(cause).into()));
        }
        require_same_keys(&self.point.header, &point.header)?;
        self.writer.set_header(&point.header).map_err(Error::in_backup)?;
        (self.point, self.cursor) = (point, None);
        let damage = mem::take(&mut self.damage);
        if damage.count_bad_copies() > self.earlier_damage.count_bad_copies() {
            self.earlier_damage = damage;
        }
        Ok(())
    }

    fn copy_nugget(&mut self, nugget: NuggetIndex) -> Result<()> {
        let Self { guard, writer, context, point, buffer, .. } = self;
        let tracker = guard.tracker();
        self.visited_count += 1;
        let mut in_backup = writer.get_nugget(nugget).map_err(Error::in_backup)?;
        guard.begin_read(nugget, point.volume_header_digest)?;
        let Some(reader) = NuggetReader::new(context, guard, &point.header, nugget) else {
            tracker.finish_read(nugget);
            return writer.remove_nugget(nugget, &in_backup).map_err(Error::in_backup);
        };
        let mut damaged = reader.read_missing_flakes(writer, &in_backup, buffer)?;

        // Only the first round reads the backup back: in the final one, writers would wait for that.
        if self.cursor.is_some()
            && self.rotation.is_due(nugget)
            && in_backup.is_committed_copy_of(&buffer.contents)
        {
            let byte_count = (buffer.contents.written.len() * FLAKE_SIZE) as u64;
            self.checked_bytes += byte_count;
            if reader.is_intact_in_backup(writer, &in_backup, buffer)? {
                writer.rewrite_ancestors(nugget, &in_backup).map_err(Error::in_backup)?;
            } else {
                self.repaired_bytes += byte_count;
                in_backup.invalidate();
                damaged = reader.read_missing_flakes(writer, &in_backup, buffer)?;
            }
        }

        let is_damaged = !damaged.all.is_empty();
        let replacement = (is_damaged && tracker.is_final_round())
            .then(|| reader.replace_damaged_flakes(writer, buffer, damaged, &mut self.damage));
        let were_writers_blocked = tracker.finish_read(nugget);
        if is_damaged {
            // Even a final round may be followed by another, whose report starts empty.
            tracker.mark_dirty(nugget);
            // Unless writers were blocked, the failure may come from a concurrent write.
            if !were_writers_blocked {
                return Ok(());
            }
        }
        replacement.transpose()?;

        if in_backup.get_missing_flakes(&buffer.contents) == buffer.contents.written {
            context.engine.caches().evict_scanned_nugget(nugget);
        }
        self.done_bytes += (buffer.contents.written.len() * FLAKE_SIZE) as u64;
        writer.write_nugget(nugget, &in_backup, buffer).map_err(Error::in_backup)?;
        writer.limit_dirty_pages(!tracker.is_final_round()).map_err(Error::in_backup)
    }
}

/// Fails with `BackupIsLater` if a backup with `version` has a later state than `engine`.
pub(crate) fn require_version_reached(engine: &Engine, version: BackupVersion) -> Result<()> {
    let own = engine.backup_version();
    // A restore forks the history, and only the clock can order two forks. It is not consulted for a
    // volume that its counter confirms, or for equal sequence numbers.
    let is_backup = engine.header().header.public.backup.is_some();
    let needs_clock =
        is_backup || (engine.counter_value().is_none() && version.sequence != own.sequence);
    if version.sequence > own.sequence || (needs_clock && version.time > own.time) {
        return Err(Error::BackupIsLater);
    }
    Ok(())
}
