//! Issues requests to a volume, and checks the results against the model.

use std::ops::{ControlFlow, Range};
use std::sync::Arc;

use parking_lot::Mutex;
use sluicebox_volume::{Error, FLAKE_SIZE, Region, Result, Volume};

use crate::disk::{Disk, DiskAccess};
use crate::key_holder::start_rekey;
use crate::machine::Machine;
use crate::model::{
    MAIN_REGION, Model, RegionSettings, SECOND_REGION, SECOND_REGION_OFFSET, get_covering_flakes,
};
use crate::workload::{HeaderChange, Operation, SECOND_REGION_MAX_SIZE};

/// A client of an open volume. Clones share the volume and the model.
#[derive(Clone)]
pub struct Client {
    pub volume: Arc<Volume>,
    pub model: Arc<Mutex<Model>>,
    pub image: Disk,
    /// Whether a write may run inside a read, on the same thread. That would deadlock if the read
    /// holds its nugget's lock, as it does to read cipher expansions or to repair a mirror.
    pub can_race_reads: bool,
}

impl Client {
    /// Executes `operation`. The unique `request_id` determines the written bytes, and selects
    /// among equivalent ways to issue the request.
    pub fn execute_operation(
        &self,
        operation: Operation,
        request_id: u64,
        machine: &Machine,
    ) -> Result<()> {
        let racing_client = self.clone();
        let result = match operation {
            Operation::Write(range) => self.write(range, request_id),
            Operation::Zero { range, provision } => self.zero(range, provision),
            Operation::Read(range) => self.read(range),
            Operation::Flush => self.flush(),
            Operation::BackgroundSteps(step_count) => {
                (0..step_count).try_for_each(|_| self.volume.advance_background_task().map(drop))
            }
            Operation::ChangeHeader(change) => self.change_header(change, machine),
            Operation::CheckpointStep => self.volume.advance_checkpoint(),
            Operation::FlushRacingWrite(range) => {
                let disk =
                    if request_id.is_multiple_of(2) { &machine.image } else { &machine.counter };
                disk.set_hook(DiskAccess::Sync, move || {
                    racing_client.write_during_sync(range, request_id);
                });
                self.flush()
            }
            Operation::ReadRacingWrite(range) => {
                let Some((region, offset)) = self.resolve_offset(range.start) else {
                    return Ok(());
                };
                let mut buffer = allocate_read_buffer(&range);
                if self.can_race_reads {
                    machine.image.set_hook(DiskAccess::Read, move || {
                        drop(racing_client.force_block_reuse(range, request_id));
                    });
                }
                region.read(offset, &mut buffer)
            }
        };
        machine.image.clear_hook();
        machine.counter.clear_hook();
        result
    }

    /// Maps `model_offset` to a region and an offset within it. Returns `None` if the region does
    /// not exist.
    pub fn resolve_offset(&self, model_offset: u64) -> Option<(Region, u64)> {
        let name = if model_offset < SECOND_REGION_OFFSET { MAIN_REGION } else { SECOND_REGION };
        Some((self.volume.region(name)?, model_offset % SECOND_REGION_OFFSET))
    }

    fn change_header(&self, change: HeaderChange, machine: &Machine) -> Result<()> {
        let expected = self.model.lock().region_settings.take();
        assert!(
            expected.is_none_or(|expected| expected == self.get_region_settings()),
            "the region settings changed without a request"
        );
        self.model.lock().keyslot_labels = None;
        let has_mirror = |name: &str| {
            self.get_region_settings().iter().any(|(region, _, _, mirror)| {
                mirror.is_some()
                    && (region == name || (name == MAIN_REGION && region != SECOND_REGION))
            })
        };
        match change {
            HeaderChange::SwitchCipher(name, cipher, convert) => {
                self.volume.region(name).map_or(Ok(()), |region| region.switch(cipher, convert))
            }
            HeaderChange::ToggleMirror(name, strong, fast) => match self.volume.region(name) {
                Some(region) if has_mirror(name) => region.remove_mirror(),
                Some(region) => region.add_mirror(strong, fast),
                None => Ok(()),
            },
            HeaderChange::ToggleSecondRegion(cipher) => match self.volume.region(SECOND_REGION) {
                Some(region) => region.remove(),
                None => {
                    self.model.lock().clear_second_region();
                    let size = SECOND_REGION_MAX_SIZE / 2;
                    self.volume.add_region(SECOND_REGION, size, cipher).map(drop)
                }
            },
            HeaderChange::Grow(name, max_size) => {
                self.volume.region(name).map_or(Ok(()), |region| {
                    // The first step ends the region inside a flake, and the second at `max_size`.
                    let unaligned_size = max_size - 3 * 512;
                    region.grow(if region.size() < unaligned_size {
                        unaligned_size
                    } else {
                        max_size
                    })
                })
            }
            HeaderChange::DestroyMirrorKeys
                if has_mirror(MAIN_REGION) || has_mirror(SECOND_REGION) =>
            {
                self.volume.destroy_mirror_keys().map(drop)
            }
            HeaderChange::DestroyMirrorKeys => Ok(()),
            HeaderChange::ToggleKeyslot(holder) => holder.toggle_keyslot(&self.volume),
            HeaderChange::Rekey => start_rekey(&self.volume).inspect(|()| {
                self.model.lock().rekey_seal_sequence = machine.platform.seal_sequence();
            }),
        }?;
        self.model.lock().keyslot_labels = Some(self.get_keyslot_labels());
        self.model.lock().region_settings = Some(self.get_region_settings());
        Ok(())
    }

    fn get_keyslot_labels(&self) -> Vec<String> {
        self.volume.keys().keyslots.into_iter().map(|slot| slot.label).collect()
    }

    fn get_region_settings(&self) -> RegionSettings {
        let regions = self.volume.status().regions.into_iter();
        regions
            .map(|(region, _)| {
                (region.name, region.size, region.cipher, region.mirror.map(|(cipher, _)| cipher))
            })
            .collect()
    }

    fn write(&self, range: Range<u64>, request_id: u64) -> Result<()> {
        let Some((region, offset)) = self.resolve_offset(range.start) else { return Ok(()) };
        let mut bytes = generate_pattern(&range, request_id);
        self.model.lock().record_write(range.start, &bytes);
        let nonblocking_result =
            if request_id.is_multiple_of(2) { region.try_write(offset, &mut bytes) } else { Ok(0) };
        let result = nonblocking_result
            .and_then(|written| region.write(offset + written as u64, &mut bytes[written..]));
        for _ in 0..request_id % 3 {
            region.prepare_write(bytes.len());
        }
        result.inspect_err(|_| self.resolve_failed_write(&range))
    }

    /// Writes as much of `range` as is possible without blocking. Runs on the syncing thread.
    fn write_during_sync(&self, range: Range<u64>, request_id: u64) {
        // After a write-back error, reading the range back can fail authentication. The engine then
        // syncs to rule out a lost write, which would deadlock on the sync that this thread is in.
        if self.image.has_writeback_error() {
            return;
        }
        let Some((region, offset)) = self.resolve_offset(range.start) else { return };
        let mut bytes = generate_pattern(&range, request_id);
        self.model.lock().record_write(range.start, &bytes);
        if region.try_write(offset, &mut bytes).ok() != Some(bytes.len()) {
            self.resolve_failed_write(&range);
        }
    }

    fn zero(&self, range: Range<u64>, provision: bool) -> Result<()> {
        let Some((region, offset)) = self.resolve_offset(range.start) else { return Ok(()) };
        self.model.lock().record_zeroing(range.clone());
        let result = region.zero(offset, range.end - range.start, provision);
        result.inspect_err(|_| self.resolve_failed_write(&range))
    }

    /// Overwrites `range` and checkpoints, so that its previous blocks are likely to be reused.
    fn force_block_reuse(&self, range: Range<u64>, request_id: u64) -> Result<()> {
        for round in 1..=2 {
            self.write(range.clone(), request_id + (round << 40))?;
            (0..4).try_for_each(|_| self.volume.advance_checkpoint())?;
        }
        Ok(())
    }

    fn read(&self, range: Range<u64>) -> Result<()> {
        let mut bytes = allocate_read_buffer(&range);
        let Some((region, offset)) = self.resolve_offset(range.start) else { return Ok(()) };
        let read_length = region.try_read(offset, &mut bytes);
        region.read(offset + read_length as u64, &mut bytes[read_length..])?;
        self.model.lock().check_read(range.start, &bytes);
        Ok(())
    }

    pub fn flush(&self) -> Result<()> {
        let sequence = self.model.lock().last_sequence();
        self.volume.flush()?;
        self.model.lock().record_flush(sequence);
        Ok(())
    }

    /// Reads `range` back, to record which flakes the last write or zeroing changed before it
    /// failed. If a flake cannot be read, the server has stopped, and both versions stay possible.
    fn resolve_failed_write(&self, range: &Range<u64>) {
        let mut model = self.model.lock();
        let (sequence, bad_sectors) = (model.last_sequence(), self.image.restore_readability());
        for flake in model.list_written_flakes(get_covering_flakes(range)) {
            let (region, offset) = self
                .resolve_offset(flake * FLAKE_SIZE as u64)
                .expect("the region of the failed write exists");
            let flake_range = offset..region.size().min(offset + FLAKE_SIZE as u64);
            let mut bytes = allocate_read_buffer(&flake_range);
            // A scheduled I/O error is injected once, so the retry cannot get it.
            match region.read(offset, &mut bytes).or_else(|_| region.read(offset, &mut bytes)) {
                Ok(()) => model.resolve_failed_write(flake, sequence, &bytes),
                Err(Error::Io(_) | Error::Failed(_)) => {}
                Err(error) => {
                    panic!("unexpected error reading flake {flake} after a failed write: {error}")
                }
            }
        }
        bad_sectors.into_iter().for_each(|sector| self.image.mark_unreadable(sector));
    }

    /// Checks the header and `areas` of a reopened volume, and records the recovered versions.
    pub fn check_recovered_state(&self, areas: &[Range<u64>]) {
        let mut model = self.model.lock();
        let expected = model.region_settings.replace(self.get_region_settings());
        assert!(
            expected.is_none() || expected == model.region_settings,
            "recovered region settings are {:?}, expected {expected:?}",
            model.region_settings
        );
        let expected = model.keyslot_labels.replace(self.get_keyslot_labels());
        assert!(
            expected.is_none() || expected == model.keyslot_labels,
            "recovered keyslots are {:?}, expected {expected:?}",
            model.keyslot_labels
        );
        for area in areas {
            let Some((region, offset)) = self.resolve_offset(area.start) else { continue };
            let mut bytes = allocate_read_buffer(area);
            region.read(offset, &mut bytes).expect("a read after recovery failed");
            get_covering_flakes(area)
                .zip(bytes.chunks(FLAKE_SIZE))
                .for_each(|(flake, actual)| model.resolve_crash(flake, actual));
        }
    }

    /// Verifies the volume before and after finishing its background tasks. Checks that the
    /// verified byte count and the cipher usage counts match the allocated data.
    pub fn check_consistency(&self) {
        let verify_volume = || {
            let report =
                self.volume.verify(&mut |_, _| ControlFlow::Continue(())).expect("verify failed");
            assert_eq!(
                (report.corrupt.byte_count, report.count_bad_copies()),
                (0, 0),
                "verify reports damage in an intact volume: {report:?}"
            );
            report
        };
        verify_volume();
        while self.volume.advance_background_task().expect("a background task failed") {}
        let (verified_bytes, status) = (verify_volume().checked, self.volume.status());
        let (mut expected_bytes, mut expected_flakes) = (0, 0);
        for (region, (summary, _)) in self.volume.regions().iter().zip(&status.regions) {
            let extents = region.runs(0, region.size(), usize::MAX).expect("block status failed");
            let data_bytes: u64 =
                extents.iter().filter(|extent| !extent.zero).map(|extent| extent.length).sum();
            let copy_count = 1 + u64::from(summary.mirror.is_some());
            expected_bytes += copy_count * data_bytes;
            expected_flakes += copy_count * data_bytes.div_ceil(FLAKE_SIZE as u64);
        }
        assert_eq!(
            verified_bytes, expected_bytes,
            "verify did not check exactly the allocated data"
        );
        assert_eq!(
            status.flakes_by_cipher.iter().map(|(_, flake_count)| flake_count).sum::<u64>(),
            expected_flakes,
            "flakes_by_cipher does not sum to the number of allocated flakes"
        );
    }
}

/// Returns a buffer for `range` that is filled with a nonzero byte, to expose an incomplete read.
fn allocate_read_buffer(range: &Range<u64>) -> Vec<u8> {
    vec![0xEE; (range.end - range.start) as usize]
}

/// Returns data for `range` in which each sector is unique to `request_id` and the sector's index.
fn generate_pattern(range: &Range<u64>, request_id: u64) -> Vec<u8> {
    let mut bytes = vec![request_id as u8 | 1; (range.end - range.start) as usize];
    for (index, sector) in (0_u64..).zip(bytes.chunks_mut(512)) {
        let marker = (request_id << 12 | index).to_le_bytes();
        sector.iter_mut().zip(marker).for_each(|(byte, marker)| *byte ^= marker);
    }
    bytes
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;
    use std::thread;
    use std::time::Duration;

    use super::*;
    use crate::test_utils::{FLAKE, NUGGET};

    const TEST_TIMEOUT: Duration = Duration::from_secs(60);

    /// Fails the write-back of 64 flakes, and then flushes while a racing write changes them.
    /// `seed` determines which flakes are lost.
    fn flush_after_writeback_error(seed: u64) -> Result<()> {
        let machine = Machine::new(seed);
        let client = Client {
            volume: Arc::new(machine.format(&Machine::format_options(NUGGET)).unwrap()),
            model: Arc::default(),
            image: machine.image.clone(),
            can_race_reads: true,
        };
        client.execute_operation(Operation::Write(0..64 * FLAKE), 1, &machine).unwrap();
        machine.image.fail_writeback();
        // This write consumes the error, so that the flush's own writes succeed and it syncs.
        let result =
            client.execute_operation(Operation::Write(64 * FLAKE..65 * FLAKE), 3, &machine);
        assert!(matches!(result, Err(Error::NoSpace)), "seed {seed}: {result:?}");
        assert!(machine.image.has_writeback_error());
        // An even request ID races the image's sync. The partial flakes have to be read first.
        client.execute_operation(Operation::FlushRacingWrite(1..64 * FLAKE - 1), 4, &machine)
    }

    #[test]
    fn flush_with_racing_write_after_writeback_error_fails_without_deadlock() {
        for seed in 0..20 {
            let (sender, receiver) = mpsc::channel();
            thread::spawn(move || sender.send(flush_after_writeback_error(seed)));
            let result = receiver
                .recv_timeout(TEST_TIMEOUT)
                .unwrap_or_else(|error| panic!("seed {seed}: the flush did not return: {error}"));
            assert!(matches!(result, Err(Error::Failed(_))), "seed {seed}: {result:?}");
        }
    }
}
