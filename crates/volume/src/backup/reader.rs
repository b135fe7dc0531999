//! Reading one nugget for a backup, and replacing its damaged flakes from a mirror or the previous backup.

use sluicebox_cipher::CipherId;
use sluicebox_engine::{
    BackupGuard, BackupNugget, BackupWriter, Defect, EncryptedNugget, Error, FailedFlakes,
    IoOptions, ReplicaView, Result,
};
use sluicebox_format::header::Header;
use sluicebox_format::header::region::RegionSpec;
use sluicebox_format::units::{FlakeSet, NuggetIndex};

use crate::context::VolumeContext;
use crate::nugget::RegionPart;
use crate::report::Report;

/// A nugget that backups include: one of a region's main replica, or of that replica's expansion area.
pub struct NuggetReader<'a> {
    context: &'a VolumeContext,
    guard: &'a BackupGuard,
    region: &'a RegionSpec,
    replica: ReplicaView<'a>,
    nugget: NuggetIndex,
    /// The index of `nugget` within `replica`.
    index: u32,
}

impl<'a> NuggetReader<'a> {
    /// Returns `None` if `nugget` is in no main replica or expansion area of `header`.
    pub fn new(
        context: &'a VolumeContext,
        guard: &'a BackupGuard,
        header: &'a Header,
        nugget: NuggetIndex,
    ) -> Option<Self> {
        header.public.regions.iter().find_map(|region| {
            ReplicaView::new(&region.main).with_expansion_area().find_map(|replica| {
                Some(Self {
                    context,
                    guard,
                    region,
                    replica,
                    nugget,
                    index: replica.nugget_map.index_of(nugget)?,
                })
            })
        })
    }

    /// Loads the flakes that `in_backup` lacks into `buffer`, and returns those that fail.
    pub fn read_missing_flakes(
        &self,
        writer: &BackupWriter,
        in_backup: &BackupNugget,
        buffer: &mut EncryptedNugget,
    ) -> Result<FailedFlakes> {
        self.guard.read_from_volume(self.replica, self.index, writer, in_backup, buffer)
    }

    /// Reads the backup's copy of an unchanged nugget, and returns whether all of it is authentic.
    pub fn is_intact_in_backup(
        &self,
        writer: &BackupWriter,
        in_backup: &BackupNugget,
        buffer: &mut EncryptedNugget,
    ) -> Result<bool> {
        let flakes = buffer.contents.stored_flakes();
        Ok(self
            .guard
            .read_from_backup(self.replica, self.index, writer, in_backup, flakes, buffer)?
            .is_empty())
    }

    /// Replaces each `damaged` flake in `buffer` from another copy, or marks it as lost, and adds it to `report`.
    pub fn replace_damaged_flakes(
        &self,
        writer: &mut BackupWriter,
        buffer: &mut EncryptedNugget,
        damaged: FailedFlakes,
        report: &mut Report,
    ) -> Result<()> {
        let from_mirror = self.recover_from_mirror(writer, buffer, damaged.all)?;
        report.add_bad_copies(damaged.restrict_to(from_mirror));
        let damaged = damaged.restrict_to(damaged.all - from_mirror);

        let from_backup = self.recover_from_backup(writer, buffer, damaged)?;
        report.add_bad_copies(damaged.restrict_to(from_backup));
        let lost = damaged.restrict_to(damaged.all - from_backup);

        buffer.contents.mark_lost(lost.all);
        // A lost expansion is reported as damage to its flake.
        if !self.replica.encryption_params.is_expansion_area {
            report.add_lost_flakes(self.region, self.index, lost);
        }
        Ok(())
    }

    /// Re-encrypts those of `damaged` that the second replica has, and returns them.
    fn recover_from_mirror(
        &self,
        writer: &mut BackupWriter,
        buffer: &mut EncryptedNugget,
        damaged: FlakeSet,
    ) -> Result<FlakeSet> {
        let mut encryption_params = self.replica.encryption_params;
        let part = if encryption_params.is_expansion_area {
            RegionPart::MainExpansions
        } else {
            RegionPart::Data
        };
        let lost = self.context.query_region(self.region.id, |region| {
            let Some(replicas) = part.select_replicas(region) else { return Ok(FlakeSet::ALL) };
            let damage = self.context.engine.read_replicas(
                replicas,
                self.index,
                0,
                &mut buffer.plaintext,
                IoOptions::VERIFY,
            )?;
            Ok(damage.lost_flakes().all)
        })?;
        // The expansion area is copied unchanged, so it cannot take a new expansion.
        if encryption_params.cipher.expansion() > 0 {
            encryption_params.cipher = CipherId::auto();
        }
        writer.encrypt_flakes(self.nugget, damaged - lost, encryption_params, buffer);
        Ok(damaged - lost)
    }

    /// Reads those of `damaged` that the previous backup has in the same version, and returns them.
    /// Fails if it has an older version of one, because that may be the last copy of the data.
    fn recover_from_backup(
        &self,
        writer: &BackupWriter,
        buffer: &mut EncryptedNugget,
        damaged: FailedFlakes,
    ) -> Result<FlakeSet> {
        let previous = writer.get_committed_nugget(self.nugget).map_err(Error::in_backup)?;
        let in_backup = damaged.all & previous.contents.stored_flakes();
        let older = in_backup & buffer.contents.get_differing_flakes(&previous.contents);
        if !self.replica.encryption_params.is_expansion_area
            && let Some((flakes, defect)) = damaged.restrict_to(older).group_by_defect().next()
            && let Some(bytes) = self.region.get_byte_ranges(self.index, flakes).next()
        {
            let region = self.region.name.clone();
            self.context.engine.events().report_damage(&region, bytes.clone(), defect);
            return Err(Error::OnlyInBackup {
                region,
                bytes,
                is_unreadable: defect == Defect::Unreadable,
            });
        }
        let identical = in_backup - older;
        Ok(identical
            - self.guard.read_from_backup(
                self.replica,
                self.index,
                writer,
                &previous,
                identical,
                buffer,
            )?)
    }
}
