//! The read path.
//!
//! A reader holds no lock during I/O, so a block may be reused between its lookup and its read. That
//! fails authentication, exactly like corruption. To tell them apart the reader repeats the lookup. Only
//! a checkpoint can bring back a replaced location, so if the location and the roots are both unchanged,
//! the block was in use throughout and is corrupt.

use std::ops::Range;

use sluicebox_format::header::region::{EXPANSION_FLAKES_PER_NUGGET, locate_expansions};
use sluicebox_format::units::{FLAKE_SIZE, NuggetIndex, to_byte_range};

use super::Engine;
use crate::context::ImageContext;
use crate::damage::FailedFlakes;
use crate::damage::ReplicaDamage;
use crate::error::{Error, Result};
use crate::flakes::{FlakeReader, FlakeSource};
use crate::io_options::IoOptions;
use crate::replica::{Expansions, ReplicaSet, ReplicaView};

impl Engine {
    /// Fills `buffer` with whole flakes of the nugget at `index` of `replica`, from position `first` on.
    /// Returns the flakes that fail, which are zeros in `buffer`.
    ///
    /// If `replica` has an expansion area, hold the [shard lock](Self::lock_shard) to exclude writers.
    pub fn read_flakes(
        &self,
        replica: ReplicaView<'_>,
        index: u32,
        first: usize,
        buffer: &mut [u8],
        options: IoOptions,
    ) -> Result<FailedFlakes> {
        let expansions = &self.read_expansions(replica, index, options)?;
        let (nugget, positions) =
            (replica.nugget_map.nugget(index), first..first + buffer.len() / FLAKE_SIZE);
        let ImageContext { device, keyring, .. } = &*self.context;
        let reader = FlakeReader { device, keyring, replica, nugget, expansions, options };
        self.read_with_retry(nugget, positions, options, |sources| {
            reader.read_sources(first, sources, buffer, None)
        })
    }

    /// Like [`read_flakes`](Self::read_flakes) on the main replica, but takes failed flakes from the mirror.
    /// With [`IoOptions::VERIFY`] it reads the mirror even if nothing failed.
    pub fn read_replicas(
        &self,
        replicas: ReplicaSet<'_>,
        index: u32,
        first: usize,
        buffer: &mut [u8],
        options: IoOptions,
    ) -> Result<ReplicaDamage> {
        let main = match self.read_flakes(replicas.main, index, first, buffer, options) {
            // The image may be truncated in the main replica only.
            Err(Error::Io(_)) if replicas.mirror.is_some() && options == IoOptions::BLOCKING => {
                return self.read_replicas(replicas, index, first, buffer, IoOptions::VERIFY);
            }
            result => result?,
        };
        let Some(mirror) =
            replicas.mirror.filter(|_| !main.all.is_empty() || options.checks_all_copies)
        else {
            return Ok(ReplicaDamage { main: main.all, mirror: None, unreadable: main.unreadable });
        };
        let mut mirror_buffer = vec![0; buffer.len()];
        let failed = self.read_flakes(mirror, index, first, &mut mirror_buffer, options)?;
        let unavailable =
            failed.all | self.lookup(options).get_unmirrored_flakes(replicas, index)?;
        for run in (main.all - unavailable).runs() {
            let bytes = to_byte_range(run.start - first..run.end - first);
            buffer[bytes.clone()].copy_from_slice(&mirror_buffer[bytes]);
        }
        Ok(ReplicaDamage {
            main: main.all,
            mirror: Some(unavailable),
            unreadable: main.unreadable | failed.unreadable,
        })
    }

    /// Calls `fetch` on the sources of `positions`. Retries if a flake fails and its source has changed.
    /// Returns the positions that fail at a stable source.
    pub(super) fn read_with_retry(
        &self,
        nugget: NuggetIndex,
        positions: Range<usize>,
        options: IoOptions,
        mut fetch: impl FnMut(&[FlakeSource]) -> Result<FailedFlakes>,
    ) -> Result<FailedFlakes> {
        let locate = || self.lookup(options).locate_flakes(nugget, positions.clone());
        if fetch(&locate()?)?.all.is_empty() {
            return Ok(FailedFlakes::default());
        }
        if !options.may_block {
            return Err(Error::WouldBlock);
        }
        loop {
            let (roots, before) = (self.tree.roots(), locate()?);
            let (failed, after) = (fetch(&before)?, locate()?);
            let is_unchanged =
                |position| before[position - positions.start] == after[position - positions.start];
            let is_stable = failed.all.iter().all(is_unchanged) && roots == self.tree.roots();
            if failed.all.is_empty() || is_stable {
                if failed.all != failed.unreadable {
                    self.context.device.check_no_write_lost()?;
                }
                return Ok(failed);
            }
        }
    }

    /// Reads the expansions of the nugget at `index`, if `replica` has an expansion area.
    ///
    /// Corrupt expansions read as zeros, so their flakes fail authentication. Unreadable ones are an
    /// error, because a writer would store those zeros in their place.
    pub(super) fn read_expansions(
        &self,
        replica: ReplicaView<'_>,
        index: u32,
        options: IoOptions,
    ) -> Result<Expansions> {
        let Some(area) = replica.expansion_area() else { return Ok(Expansions::default()) };
        let (area_index, first) = locate_expansions(index);
        let mut plaintext = vec![0; EXPANSION_FLAKES_PER_NUGGET * FLAKE_SIZE];
        let damage = self.read_replicas(area, area_index, first, &mut plaintext, options)?;
        if !damage.lost_flakes().unreadable.is_empty() {
            return Err(Error::Unreadable("no copy of a cipher's expansions can be read".into()));
        }
        if !options.checks_all_copies {
            damage.repairable_flakes().report_bad_copies(self.events(), "a cipher's expansions");
        }
        Ok(Expansions::decode(&plaintext))
    }
}
