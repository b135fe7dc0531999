//! The data segment of an unlocked volume, as a block device.
//!
//! A request is split into chunks, each under one striped lock. A partial-sector write is a
//! read-modify-write, so without the lock two such writes could lose an update, and a read could
//! decrypt a half-written sector.

use std::io::{self, ErrorKind};
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use parking_lot::{Condvar, Mutex, RwLock};
use sluicebox_block::range::split_aligned;
use sluicebox_block::{BlockDevice, ExtentStatus, FailureLatch, Storage, is_media_error};

use crate::cipher::SectorCipher;
use crate::{MAX_SECTOR_SIZE, SECTOR_UNIT, Segment};

/// The bytes covered by one lock. This many stay in the CPU cache between the system call and the
/// cipher.
const STRIPE_SIZE: u64 = 256 << 10;
const LOCK_COUNT: usize = 251;
/// A write of part of a host page may block while the kernel reads the rest.
const PAGE_SIZE: u64 = 4096;
/// Only chunks of at least this size count towards [`WRITEBACK_THRESHOLD`].
const MIN_STREAM_CHUNK_SIZE: usize = 64 << 10;
/// Write-back starts each time this many bytes have been streamed.
const WRITEBACK_THRESHOLD: u64 = 8 << 20;
const MAX_PREFETCH_SIZE: u64 = 64 << 20;

/// An unlocked LUKS volume. It is thread-safe, and accepts byte ranges of any alignment.
pub struct Volume {
    storage: Arc<dyn Storage>,
    data: Range<u64>,
    sector_size: u64,
    iv_offset: u64,
    cipher: SectorCipher,
    writable: bool,
    locks: [RwLock<()>; LOCK_COUNT],
    /// Serializes syncs, because the kernel reports a write-back error to only one concurrent sync.
    sync_lock: Mutex<()>,
    failure: FailureLatch,
    streamed_bytes: AtomicU64,
    is_closed: Mutex<bool>,
    wakeup: Condvar,
}

/// Whole sectors within one lock stripe, or part of one sector.
struct Chunk {
    /// The device offset of the first sector.
    start: u64,
    /// The chunk's byte offset within the first sector.
    sector_offset: usize,
    /// The chunk's range in the request buffer.
    bytes: Range<usize>,
    is_sector_aligned: bool,
}

impl Volume {
    pub(crate) fn new(
        storage: Arc<dyn Storage>,
        data: Range<u64>,
        segment: &Segment,
        key: &[u8],
        writable: bool,
    ) -> Self {
        Self {
            storage,
            data,
            sector_size: segment.sector_size.into(),
            iv_offset: segment.iv_offset,
            cipher: SectorCipher::new(segment.mode, key, segment.sector_size as usize),
            writable,
            locks: [const { RwLock::new(()) }; _],
            sync_lock: Mutex::new(()),
            failure: FailureLatch::default(),
            streamed_bytes: AtomicU64::new(0),
            is_closed: Mutex::new(false),
            wakeup: Condvar::new(),
        }
    }

    /// Returns the first offset at or after `offset` that may have been written.
    pub fn find_next_written(&self, offset: u64) -> io::Result<Option<u64>> {
        let found = self.storage.find_next_data(self.data.start + offset)?;
        Ok(found.filter(|found| *found < self.data.end).map(|found| found - self.data.start))
    }

    /// Reads whole sectors, without locking: there must be no concurrent writer. A sector whose
    /// ciphertext is all zeros (unwritten or discarded) is returned as zeros instead of being
    /// decrypted.
    pub fn read_written(&self, offset: u64, sectors: &mut [u8]) -> io::Result<()> {
        self.check_range(offset, sectors.len() as u64)?;
        self.read_sectors(self.data.start + offset, sectors)?;
        let size = self.sector_size as usize;
        let is_all_zeros = |sector: &[u8]| *sector == [0; MAX_SECTOR_SIZE][..size];
        let mut start = 0;
        while start < sectors.len() {
            let written = sectors[start..].chunks(size).take_while(|it| !is_all_zeros(it)).count();
            let run = &mut sectors[start..][..written * size];
            self.cipher.decrypt(self.get_iv_sector(offset + start as u64), run);
            start += (written + 1) * size;
        }
        Ok(())
    }

    /// Starts write-back during streaming writes, which shortens the next flush. Blocks until the
    /// volume is closed, so run it on its own thread.
    pub fn run_maintenance(&self) {
        let mut is_closed = self.is_closed.lock();
        while !*is_closed {
            if self.streamed_bytes.load(Ordering::Relaxed) < WRITEBACK_THRESHOLD {
                self.wakeup.wait(&mut is_closed);
                continue;
            }
            self.streamed_bytes.store(0, Ordering::Relaxed);
            parking_lot::MutexGuard::unlocked(&mut is_closed, || self.storage.start_writeback());
        }
    }

    /// Stops [`run_maintenance`](Self::run_maintenance), and flushes.
    pub fn close(&self) -> io::Result<()> {
        *self.is_closed.lock() = true;
        self.wakeup.notify_all();
        self.flush()
    }

    /// Makes all further writes and flushes fail with `cause`.
    pub fn record_failure(&self, cause: &str) {
        self.failure.record_failure(cause);
    }

    /// The cause that stopped writes, if any.
    pub fn failure(&self) -> Option<&str> {
        self.failure.cause()
    }

    /// Retries a media error uncached, because the page cache fails a whole folio for one bad
    /// sector.
    fn read_sectors(&self, image_offset: u64, sectors: &mut [u8]) -> io::Result<()> {
        match self.storage.read(image_offset, sectors) {
            Err(error) if is_media_error(&error) => {
                self.storage.read_uncached(image_offset, sectors)
            }
            result => result,
        }
    }

    fn check_writable(&self) -> io::Result<()> {
        match self.failure() {
            Some(cause) => {
                Err(io::Error::other(format!("the volume takes no more writes: {cause}")))
            }
            None if self.writable => Ok(()),
            None => Err(ErrorKind::ReadOnlyFilesystem.into()),
        }
    }

    fn check_range(&self, offset: u64, length: u64) -> io::Result<()> {
        match offset.checked_add(length) {
            Some(end) if end <= self.size() => Ok(()),
            _ => Err(io::Error::new(
                ErrorKind::InvalidInput,
                format!("{length} bytes at offset {offset} exceed the size of {}", self.size()),
            )),
        }
    }

    fn get_iv_sector(&self, offset: u64) -> u64 {
        self.iv_offset.wrapping_add(offset / SECTOR_UNIT)
    }

    fn get_lock(&self, chunk: &Chunk) -> &RwLock<()> {
        &self.locks[(chunk.start / STRIPE_SIZE % LOCK_COUNT as u64) as usize]
    }

    fn split_request(&self, offset: u64, length: usize) -> io::Result<impl Iterator<Item = Chunk>> {
        self.check_range(offset, length as u64)?;
        let (end, sector_size) = (offset + length as u64, self.sector_size);
        let whole_start = offset.next_multiple_of(sector_size).min(end);
        let whole_end = (end - end % sector_size).max(whole_start);
        // A partial sector lies within one stripe, so it is never split.
        let ranges = [offset..whole_start, whole_start..whole_end, whole_end..end];
        Ok(ranges.into_iter().flat_map(|range| split_aligned(range, STRIPE_SIZE)).map(
            move |range| {
                let sector_offset = range.start % sector_size;
                Chunk {
                    start: range.start - sector_offset,
                    sector_offset: sector_offset as usize,
                    bytes: (range.start - offset) as usize..(range.end - offset) as usize,
                    is_sector_aligned: range.end - range.start >= sector_size,
                }
            },
        ))
    }

    /// Decrypts `chunk` into `request`. `fetch` reads the ciphertext while holding the chunk's
    /// lock.
    fn read_chunk<E>(
        &self,
        chunk: &Chunk,
        request: &mut [u8],
        fetch: impl FnOnce(u64, &mut [u8]) -> Result<(), E>,
    ) -> Result<(), E> {
        let load = |sectors: &mut [u8]| {
            fetch(self.data.start + chunk.start, sectors)?;
            self.cipher.decrypt(self.get_iv_sector(chunk.start), sectors);
            Ok(())
        };
        let output = &mut request[chunk.bytes.clone()];
        if chunk.is_sector_aligned {
            return load(output);
        }
        let sector = &mut [0; MAX_SECTOR_SIZE][..self.sector_size as usize];
        load(sector)?;
        output.copy_from_slice(&sector[chunk.sector_offset..][..output.len()]);
        Ok(())
    }

    /// Encrypts and writes `chunk` of `request`. The caller holds the chunk's lock exclusively.
    fn write_chunk(&self, chunk: &Chunk, request: &mut [u8]) -> io::Result<()> {
        let (image_offset, iv_sector) =
            (self.data.start + chunk.start, self.get_iv_sector(chunk.start));
        let store = |sectors: &mut [u8]| {
            self.cipher.encrypt(iv_sector, sectors);
            self.storage.write(image_offset, sectors)
        };
        let input = &mut request[chunk.bytes.clone()];
        if chunk.is_sector_aligned {
            return store(input).map(|()| self.count_streamed_bytes(input.len()));
        }
        let sector = &mut [0; MAX_SECTOR_SIZE][..self.sector_size as usize];
        self.read_sectors(image_offset, sector)?;
        self.cipher.decrypt(iv_sector, sector);
        sector[chunk.sector_offset..][..input.len()].copy_from_slice(input);
        store(sector)
    }

    fn count_streamed_bytes(&self, length: usize) {
        // After a missed wakeup, the next write notifies again.
        if length >= MIN_STREAM_CHUNK_SIZE
            && self.streamed_bytes.fetch_add(length as u64, Ordering::Relaxed)
                >= WRITEBACK_THRESHOLD
        {
            self.wakeup.notify_one();
        }
    }

    /// Calls `work` with the offset of each chunk of the range, and a scratch buffer of the chunk's
    /// length.
    fn for_each_chunk(
        &self,
        offset: u64,
        length: u64,
        work: impl Fn(u64, &mut [u8]) -> io::Result<()>,
    ) -> io::Result<()> {
        let mut buffer = vec![0; STRIPE_SIZE.min(length) as usize];
        self.split_request(offset, length as usize)?.try_for_each(|chunk| {
            work(offset + chunk.bytes.start as u64, &mut buffer[..chunk.bytes.len()])
        })
    }
}

impl BlockDevice for Volume {
    fn size(&self) -> u64 {
        self.data.end - self.data.start
    }

    fn is_read_only(&self) -> bool {
        !self.writable
    }

    /// A hole would decrypt to random data, and would reveal which sectors are in use.
    fn can_trim(&self) -> bool {
        false
    }

    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.split_request(offset, buffer.len())?.try_for_each(|chunk| {
            self.read_chunk(&chunk, buffer, |image_offset, sectors| {
                let _guard = self.get_lock(&chunk).read();
                self.read_sectors(image_offset, sectors)
            })
        })
    }

    fn try_read(&self, offset: u64, buffer: &mut [u8]) -> usize {
        let Ok(mut chunks) = self.split_request(offset, buffer.len()) else { return 0 };
        let first_miss = chunks.find(|chunk| {
            let fetch = |image_offset, sectors: &mut [u8]| {
                let _guard = self.get_lock(chunk).try_read().ok_or(())?;
                self.storage.try_read(image_offset, sectors).then_some(()).ok_or(())
            };
            self.read_chunk(chunk, buffer, fetch).is_err()
        });
        first_miss.map_or(buffer.len(), |chunk| chunk.bytes.start)
    }

    fn write(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.check_writable()?;
        self.split_request(offset, buffer.len())?.try_for_each(|chunk| {
            let _guard = self.get_lock(&chunk).write();
            self.write_chunk(&chunk, buffer)
        })
    }

    fn try_write(&self, offset: u64, buffer: &mut [u8]) -> io::Result<usize> {
        self.check_writable()?;
        for chunk in self.split_request(offset, buffer.len())? {
            let boundaries = [self.data.start + chunk.start, chunk.bytes.len() as u64];
            let is_page_aligned = chunk.is_sector_aligned
                && boundaries.iter().all(|edge| edge.is_multiple_of(PAGE_SIZE));
            let is_nonblocking = is_page_aligned && !self.storage.is_congested();
            let Some(_guard) = self.get_lock(&chunk).try_write().filter(|_| is_nonblocking) else {
                return Ok(chunk.bytes.start);
            };
            self.write_chunk(&chunk, buffer)?;
        }
        Ok(buffer.len())
    }

    fn flush(&self) -> io::Result<()> {
        if !self.writable {
            return Ok(());
        }
        let _guard = self.sync_lock.lock();
        self.check_writable()?;
        let synced = self.storage.sync();
        synced
            .inspect_err(|error| self.record_failure(&format!("syncing the image failed: {error}")))
    }

    fn zero(&self, offset: u64, length: u64, _provision: bool) -> io::Result<()> {
        self.for_each_chunk(offset, length, |offset, buffer| {
            buffer.fill(0);
            self.write(offset, buffer)
        })
    }

    fn prefetch(&self, offset: u64, length: u64) -> io::Result<()> {
        self.for_each_chunk(offset, length.min(MAX_PREFETCH_SIZE), |offset, buffer| {
            self.storage.read(self.data.start + offset, buffer)
        })
    }

    fn get_extent_status(
        &self,
        _offset: u64,
        length: u64,
        _limit: usize,
    ) -> io::Result<Vec<ExtentStatus>> {
        Ok(vec![ExtentStatus { length, hole: false, zero: false }])
    }
}
