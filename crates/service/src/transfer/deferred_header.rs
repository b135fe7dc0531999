//! Storage that defers the writes of the header until the volume is complete.
//!
//! The header has the only copy of the keys. It stays in memory, and zeros are written instead, so
//! a crash leaves nothing on a device that `adopt` could accept as a volume.

use std::io;
use std::ops::Range;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use sluicebox_block::Storage;
use sluicebox_volume::Geometry;

pub struct DeferredHeaderStorage {
    storage: Arc<dyn Storage>,
    header_writes: Mutex<Vec<(u64, Vec<u8>)>>,
}

impl DeferredHeaderStorage {
    pub fn new(storage: Arc<dyn Storage>) -> Self {
        Self { storage, header_writes: Mutex::default() }
    }

    /// Writes the header durably. Call it after the volume is closed.
    pub fn write_header(&self) -> io::Result<()> {
        self.lock_writes()
            .iter()
            .try_for_each(|(offset, bytes)| self.storage.write(*offset, bytes))?;
        self.storage.sync()
    }

    fn lock_writes(&self) -> MutexGuard<'_, Vec<(u64, Vec<u8>)>> {
        self.header_writes.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// If `offset` is in the header, stores `bytes` and returns the zeros to write instead.
    fn defer_if_header(&self, offset: u64, bytes: &[u8]) -> Option<Vec<u8>> {
        (offset < Geometry::HEADER_END).then(|| {
            self.lock_writes().push((offset, bytes.to_vec()));
            vec![0; bytes.len()]
        })
    }
}

impl Storage for DeferredHeaderStorage {
    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.storage.write(offset, self.defer_if_header(offset, bytes).as_deref().unwrap_or(bytes))
    }

    fn write_durably(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.storage
            .write_durably(offset, self.defer_if_header(offset, bytes).as_deref().unwrap_or(bytes))
    }

    fn length(&self) -> io::Result<u64> {
        self.storage.length()
    }

    fn resize(&self, length: u64) -> io::Result<()> {
        self.storage.resize(length)
    }

    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.storage.read(offset, buffer)
    }

    fn read_uncached(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.storage.read_uncached(offset, buffer)
    }

    fn try_read(&self, offset: u64, buffer: &mut [u8]) -> bool {
        self.storage.try_read(offset, buffer)
    }

    fn find_next_data(&self, offset: u64) -> io::Result<Option<u64>> {
        self.storage.find_next_data(offset)
    }

    fn sync(&self) -> io::Result<()> {
        self.storage.sync()
    }

    fn invalidate_cache(&self, range: Range<u64>) -> io::Result<()> {
        self.storage.invalidate_cache(range)
    }

    fn reserve(&self, range: Range<u64>) -> io::Result<bool> {
        self.storage.reserve(range)
    }

    fn release(&self, range: Range<u64>) {
        self.storage.release(range);
    }

    fn start_writeback(&self) {
        self.storage.start_writeback();
    }

    fn read_ahead(&self, range: Range<u64>) {
        self.storage.read_ahead(range);
    }

    fn is_remote(&self) -> bool {
        self.storage.is_remote()
    }

    fn is_congested(&self) -> bool {
        self.storage.is_congested()
    }
}
