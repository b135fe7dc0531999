//! A region as a [`BlockDevice`].

use std::io;
use std::time::Duration;

use sluicebox_block::{BlockDevice, ExtentStatus};
use sluicebox_volume::Region;

pub struct RegionDevice(pub Region);

impl BlockDevice for RegionDevice {
    fn size(&self) -> u64 {
        self.0.size()
    }

    fn is_read_only(&self) -> bool {
        self.0.is_read_only()
    }

    fn can_provision_quickly(&self) -> bool {
        self.0.can_provision_quickly()
    }

    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        Ok(self.0.read(offset, buffer)?)
    }

    fn try_read(&self, offset: u64, buffer: &mut [u8]) -> usize {
        self.0.try_read(offset, buffer)
    }

    fn version(&self) -> Option<u64> {
        self.0.version()
    }

    fn write(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        Ok(self.0.write(offset, buffer)?)
    }

    fn try_write(&self, offset: u64, buffer: &mut [u8]) -> io::Result<usize> {
        Ok(self.0.try_write(offset, buffer)?)
    }

    fn write_delay(&self) -> Duration {
        self.0.write_delay()
    }

    fn prepare_write(&self, length: usize) -> bool {
        self.0.prepare_write(length)
    }

    fn flush(&self) -> io::Result<()> {
        Ok(self.0.flush()?)
    }

    fn zero(&self, offset: u64, length: u64, provision: bool) -> io::Result<()> {
        Ok(self.0.zero(offset, length, provision)?)
    }

    fn prefetch(&self, offset: u64, length: u64) -> io::Result<()> {
        Ok(self.0.prefetch(offset, length)?)
    }

    fn get_extent_status(
        &self,
        offset: u64,
        length: u64,
        limit: usize,
    ) -> io::Result<Vec<ExtentStatus>> {
        let runs = self.0.runs(offset, length, limit)?.into_iter();
        Ok(runs
            .map(|run| ExtentStatus { length: run.length, hole: run.hole, zero: run.zero })
            .collect())
    }
}
