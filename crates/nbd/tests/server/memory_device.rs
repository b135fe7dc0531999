//! An in-memory device with injectable cache misses, blocking and errors.

use std::io::{self, ErrorKind};
use std::ops::Range;
use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use sluicebox_block::{BlockDevice, ExtentStatus};

/// Counts calls, and blocks them while it is closed.
#[derive(Default)]
pub struct Gate {
    is_closed: Mutex<bool>,
    condvar: Condvar,
    call_count: AtomicUsize,
}

impl Gate {
    pub fn close(&self) {
        *self.is_closed.lock() = true;
    }

    pub fn open(&self) {
        *self.is_closed.lock() = false;
        self.condvar.notify_all();
    }

    pub fn call_count(&self) -> usize {
        self.call_count.load(SeqCst)
    }

    fn enter(&self) {
        let mut is_closed = self.is_closed.lock();
        self.call_count.fetch_add(1, SeqCst);
        self.condvar.wait_while(&mut is_closed, |is_closed| *is_closed);
    }
}

#[derive(Default)]
pub struct MemoryDevice {
    pub read_only: bool,
    pub provisions_by_writing: bool,
    pub bytes: Mutex<Vec<u8>>,
    /// `try_read` and `try_write` stop at the first byte in this range.
    pub uncached_range: Mutex<Range<u64>>,
    /// Calls that overlap the range fail with the error kind.
    pub fault: Mutex<Option<(Range<u64>, ErrorKind)>>,
    pub flush_error: Mutex<Option<ErrorKind>>,
    /// Gates `read` and `write` in `uncached_range`.
    ///
    /// Calls outside that range bypass the gate: the server makes them only when it offloads
    /// chunks that were slow, which depends on the machine's load.
    pub io_gate: Gate,
    pub flush_gate: Gate,
    /// Makes `write_delay` nonzero.
    pub has_backlog: AtomicBool,
    /// Writes increment it, but changes to these fields do not. So it is `None` unless a test sets it.
    pub version: Mutex<Option<u64>>,
    /// The `offset` argument of each call to `try_read` that has returned.
    pub try_read_offsets: Mutex<Vec<u64>>,
    /// The `provision` argument of each call to `zero`.
    pub provision_arguments: Mutex<Vec<bool>>,
    /// The `length` argument of each call to `prepare_write`, which always returns true.
    pub prepare_write_lengths: Mutex<Vec<usize>>,
}

/// Returns how many of `length` bytes from `offset` precede the first byte in `excluded`.
fn measure_prefix_before(offset: u64, length: usize, excluded: &Range<u64>) -> usize {
    if excluded.is_empty() || offset >= excluded.end {
        return length;
    }
    length.min(excluded.start.saturating_sub(offset) as usize)
}

impl MemoryDevice {
    pub fn new(size: usize) -> Self {
        Self { bytes: Mutex::new(vec![0; size]), ..Self::default() }
    }

    fn count_cached_bytes(&self, offset: u64, length: usize) -> usize {
        measure_prefix_before(offset, length, &self.uncached_range.lock())
    }

    fn enter_io_gate(&self, offset: u64, length: usize) {
        if self.count_cached_bytes(offset, length) < length {
            self.io_gate.enter();
        }
    }

    fn check_fault(&self, offset: u64, length: usize) -> io::Result<()> {
        match &*self.fault.lock() {
            Some((range, kind)) if measure_prefix_before(offset, length, range) < length => {
                Err((*kind).into())
            }
            _ => Ok(()),
        }
    }

    fn load_bytes(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.check_fault(offset, buffer.len())?;
        buffer.copy_from_slice(&self.bytes.lock()[offset as usize..][..buffer.len()]);
        Ok(())
    }

    fn store_bytes(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.check_fault(offset, buffer.len())?;
        self.bytes.lock()[offset as usize..][..buffer.len()].copy_from_slice(buffer);
        self.version.lock().iter_mut().for_each(|version| *version += 1);
        buffer.fill(0xee);
        Ok(())
    }
}

impl BlockDevice for MemoryDevice {
    fn size(&self) -> u64 {
        self.bytes.lock().len() as u64
    }

    fn is_read_only(&self) -> bool {
        self.read_only
    }

    fn can_provision_quickly(&self) -> bool {
        !self.provisions_by_writing
    }

    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.enter_io_gate(offset, buffer.len());
        self.load_bytes(offset, buffer)
    }

    fn try_read(&self, offset: u64, buffer: &mut [u8]) -> usize {
        let cached_bytes = self.count_cached_bytes(offset, buffer.len());
        let read_bytes =
            self.load_bytes(offset, &mut buffer[..cached_bytes]).map_or(0, |()| cached_bytes);
        self.try_read_offsets.lock().push(offset);
        read_bytes
    }

    fn version(&self) -> Option<u64> {
        *self.version.lock()
    }

    fn write(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.enter_io_gate(offset, buffer.len());
        self.store_bytes(offset, buffer)
    }

    fn try_write(&self, offset: u64, buffer: &mut [u8]) -> io::Result<usize> {
        let cached_bytes = self.count_cached_bytes(offset, buffer.len());
        self.store_bytes(offset, &mut buffer[..cached_bytes]).map(|()| cached_bytes)
    }

    fn write_delay(&self) -> Duration {
        Duration::from_millis(self.has_backlog.load(SeqCst).into())
    }

    fn prepare_write(&self, length: usize) -> bool {
        self.prepare_write_lengths.lock().push(length);
        true
    }

    fn flush(&self) -> io::Result<()> {
        self.flush_gate.enter();
        self.flush_error.lock().map_or(Ok(()), |kind| Err(kind.into()))
    }

    fn zero(&self, offset: u64, length: u64, provision: bool) -> io::Result<()> {
        self.provision_arguments.lock().push(provision);
        self.store_bytes(offset, &mut vec![0; length as usize])
    }

    fn prefetch(&self, offset: u64, length: u64) -> io::Result<()> {
        self.check_fault(offset, length as usize)
    }

    fn get_extent_status(
        &self,
        offset: u64,
        length: u64,
        limit: usize,
    ) -> io::Result<Vec<ExtentStatus>> {
        let bytes = self.bytes.lock();
        let groups =
            bytes[offset as usize..][..length as usize].chunk_by(|a, b| (*a == 0) == (*b == 0));
        let to_extent = |bytes: &[u8]| ExtentStatus {
            length: bytes.len() as u64,
            hole: bytes[0] == 0,
            zero: bytes[0] == 0,
        };
        Ok(groups.take(limit).map(to_extent).collect())
    }
}
