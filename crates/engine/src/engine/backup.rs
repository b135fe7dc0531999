//! The source side of a backup: tracking writes, and reading authenticated ciphertext.

use std::sync::Arc;

use sluicebox_format::backup_version::BackupVersion;
use sluicebox_format::header::Digest;
use sluicebox_format::keys::keyring::PerFlake;
use sluicebox_format::record::FlakeLocation;
use sluicebox_format::units::{FlakeSet, NUGGET_FLAKES, NuggetIndex};

use super::{Engine, HeaderState};
use crate::backup::nugget::{BackupNugget, EncryptedNugget};
use crate::backup::writer::BackupWriter;
use crate::committer::CommitState;
use crate::context::ImageContext;
use crate::damage::FailedFlakes;
use crate::error::{Error, Result};
use crate::flakes::{FlakeReader, FlakeSource};
use crate::io_options::IoOptions;
use crate::replica::ReplicaView;
use crate::write_tracker::DirtyNuggetTracker;

const OPTIONS: IoOptions = IoOptions::VERIFY;

/// The exclusive right to back up an engine. Writes are tracked until it is dropped.
pub struct BackupGuard(Arc<Engine>);

impl Engine {
    /// Starts tracking writes for a backup. Fails with [`Error::BackupInProgress`] if another is running.
    pub fn track_writes(self: &Arc<Self>) -> Result<BackupGuard> {
        self.write_tracker.enable()?;
        Ok(BackupGuard(self.clone()))
    }

    /// The version that a backup would get now.
    pub fn backup_version(&self) -> BackupVersion {
        self.get_backup_version(&self.committer.lock())
    }

    fn get_backup_version(&self, state: &CommitState) -> BackupVersion {
        // Only a counter shows that the last commit is still the current state.
        let time = self.counter_value().map_or(state.chain.time, |_| self.platform().now());
        self.header()
            .header
            .public
            .backup
            .unwrap_or(BackupVersion { time, sequence: state.chain.sequence })
    }
}

impl Drop for BackupGuard {
    fn drop(&mut self) {
        self.0.write_tracker.disable();
    }
}

impl BackupGuard {
    /// The nuggets that the backup must still read.
    pub fn tracker(&self) -> &DirtyNuggetTracker {
        &self.0.write_tracker
    }

    /// Begins a round over the nuggets that are dirty. `is_final` receives their number.
    /// Returns the header and the version at that instant.
    pub fn begin_round(
        &self,
        is_final: impl FnOnce(u64) -> bool,
    ) -> (Arc<HeaderState>, BackupVersion) {
        let engine = &self.0;
        let state = engine.committer.lock();
        let (header, version) = (engine.header.load_full(), engine.get_backup_version(&state));
        engine.write_tracker.begin_round(&engine.memtable.block_writers(), is_final);
        (header, version)
    }

    /// Marks `nugget` as clean before it is read, if the header still has the round's `header_digest`.
    /// Under another header the nugget may belong to another replica, which only the next round knows.
    pub fn begin_read(&self, nugget: NuggetIndex, header_digest: Digest) -> Result<()> {
        let shard = self.0.memtable.lock_shard(nugget, IoOptions::BLOCKING)?;
        if self.0.header().copy.digest == header_digest {
            self.tracker().mark_clean(nugget, &shard);
        }
        Ok(())
    }

    /// Loads the nugget at `index` of `replica` into `buffer`: all its metadata, and the ciphertext that
    /// `in_backup` lacks, authenticated with the keys of `writer`. Returns the needed flakes that fail.
    pub fn read_from_volume(
        &self,
        replica: ReplicaView<'_>,
        index: u32,
        writer: &BackupWriter,
        in_backup: &BackupNugget,
        buffer: &mut EncryptedNugget,
    ) -> Result<FailedFlakes> {
        let (engine, nugget) = (&self.0, replica.nugget_map.nugget(index));
        let (device, keyring) = (&engine.context.device, &writer.context().keyring);
        engine.read_with_retry(nugget, 0..NUGGET_FLAKES, OPTIONS, |sources| {
            buffer.load_missing_flakes(
                sources,
                replica.encryption_params.encode_cipher(),
                in_backup,
                |buffer, flakes| {
                    let expansions = &engine.read_expansions(replica, index, OPTIONS)?;
                    buffer.read_flakes(
                        &FlakeReader {
                            device,
                            keyring,
                            replica,
                            nugget,
                            expansions,
                            options: OPTIONS,
                        },
                        sources,
                        flakes,
                    )
                },
            )
        })
    }

    /// Reads `flakes` of `in_backup` from the backup image into `buffer`, and authenticates them against
    /// the metadata in `buffer`. Returns the flakes that fail.
    pub fn read_from_backup(
        &self,
        replica: ReplicaView<'_>,
        index: u32,
        writer: &BackupWriter,
        in_backup: &BackupNugget,
        flakes: FlakeSet,
        buffer: &mut EncryptedNugget,
    ) -> Result<FlakeSet> {
        let Some(extent) = in_backup.pointer.extent().filter(|_| !flakes.is_empty()) else {
            return Ok(flakes);
        };
        let context @ ImageContext { device, keyring, .. } = writer.context();
        let first_block = context.geometry().locate_extent(extent);
        let to_source = |(position, &entry)| {
            FlakeSource::Stored(FlakeLocation { entry, block: first_block.add_blocks(position) })
        };
        let sources: PerFlake<_> =
            buffer.contents.leaf.entries().iter().enumerate().map(to_source).collect();
        let (nugget, expansions) =
            (replica.nugget_map.nugget(index), &self.0.read_expansions(replica, index, OPTIONS)?);
        let reader = FlakeReader { device, keyring, replica, nugget, expansions, options: OPTIONS };
        Ok(buffer.read_flakes(&reader, &sources, flakes).map_err(Error::in_backup)?.all)
    }
}
