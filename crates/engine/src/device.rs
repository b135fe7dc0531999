//! Block-addressed access to the image, with a failure latch.
//!
//! After a failed sync it is unknown which writes reached the device, and a second sync would
//! succeed without repeating them. So the first failure rejects all later writes and syncs.

use std::fmt::Display;
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use sluicebox_block::{FailureLatch, Storage, is_media_error};
use sluicebox_format::geometry::{HEADER_COPIES, find_last_matching};
use sluicebox_format::header::copies::{HeaderCopy, encode_erased};
use sluicebox_format::units::{Block, BlockIndex, FLAKE_SIZE, FlakeSet, to_byte_range};

use crate::error::{Error, Result};
use crate::io_options::IoOptions;

static ZEROS: [u8; 64 << 10] = [0; _];

/// The largest page-cache folio on Linux, in bytes.
const MAX_FOLIO_BYTES: u64 = 2 << 20;

/// Why a block cannot be used.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Defect {
    /// The block fails authentication.
    Corrupt,
    /// The storage cannot read the block. It may be intact, so references to it must be kept.
    Unreadable,
}

/// The result of reading both copies of a block.
pub struct RedundantCopies {
    /// The contents of a valid copy, if there is one.
    pub valid: Option<Block>,
    pub invalid: Vec<(BlockIndex, Defect)>,
}

pub struct Device {
    storage: Arc<dyn Storage>,
    /// Serializes syncs: the kernel reports a write-back error to only one of several concurrent ones.
    sync_lock: Mutex<()>,
    /// Keeps node writes from racing with the read-and-rewrite in `reserve_nodes`.
    node_write_lock: Mutex<()>,
    has_written: AtomicBool,
    can_reserve: AtomicBool,
    failure_latch: FailureLatch,
}

impl Device {
    pub fn new(storage: Arc<dyn Storage>) -> Self {
        Self {
            storage,
            sync_lock: Mutex::new(()),
            node_write_lock: Mutex::new(()),
            has_written: AtomicBool::new(false),
            can_reserve: AtomicBool::new(true),
            failure_latch: FailureLatch::default(),
        }
    }

    /// Fills `buffer` from block `first` on. Fails with [`Error::Unreadable`] if any block is unreadable.
    pub fn read(&self, first: BlockIndex, buffer: &mut [u8], options: IoOptions) -> Result<()> {
        match self.read_blocks(first, buffer, options)?.iter().next() {
            Some(index) => Err(Error::unreadable_block(first.add_blocks(index).offset())),
            None => Ok(()),
        }
    }

    /// Reads up to 128 blocks. Returns the indices of the unreadable ones, which are zeros in `buffer`.
    ///
    /// The page cache fails a whole folio for one bad sector, so a failed read is retried block by
    /// block, bypassing the cache.
    pub fn read_blocks(
        &self,
        first: BlockIndex,
        buffer: &mut [u8],
        options: IoOptions,
    ) -> Result<FlakeSet> {
        if !options.may_block {
            let is_read = self.storage.try_read(first.offset(), buffer);
            return is_read.then_some(FlakeSet::NONE).ok_or(Error::WouldBlock);
        }
        let is_tolerated_truncation = |error: &io::Error| {
            options.tolerates_truncation && error.kind() == io::ErrorKind::UnexpectedEof
        };
        match self.storage.read(first.offset(), buffer) {
            Ok(()) => return Ok(FlakeSet::NONE),
            Err(error) if is_media_error(&error) || is_tolerated_truncation(&error) => {}
            Err(error) => return Err(error.into()),
        }
        let mut unreadable = FlakeSet::NONE;
        for (index, block) in buffer.chunks_mut(FLAKE_SIZE).enumerate() {
            let image_offset = first.add_blocks(index).offset();
            let Err(error) = self.storage.read_uncached(image_offset, block) else { continue };
            block.fill(0);
            if is_media_error(&error) {
                self.check_storage_reachable()?;
                tracing::warn!(image_offset, %error, "storage error: a block is unreadable");
                unreadable |= FlakeSet::single(index);
            } else if !is_tolerated_truncation(&error) {
                return Err(error.into());
            }
        }
        Ok(unreadable)
    }

    /// Reads a header block, bypassing the cache. Returns the I/O error if both copies fail,
    /// so that the caller does not list every block as bad while the device is offline.
    fn check_storage_reachable(&self) -> Result<()> {
        let read =
            |copy: BlockIndex| self.storage.read_uncached(copy.offset(), &mut [0; FLAKE_SIZE]);
        Ok(read(HEADER_COPIES[0]).or_else(|_| read(HEADER_COPIES[1]))?)
    }

    /// Fails if the storage has lost any write since the open. Call it before reporting a block as
    /// corrupt: a lost write also fails authentication, and only a sync reveals it.
    pub fn check_no_write_lost(&self) -> Result<()> {
        if self.has_written.load(Relaxed) { self.sync() } else { Ok(()) }
    }

    /// Reads two copies of a block, and tests each with `is_valid`.
    pub fn read_redundant_copies(
        &self,
        copies: [BlockIndex; 2],
        is_valid: impl Fn(Block) -> bool,
    ) -> Result<RedundantCopies> {
        let mut result = RedundantCopies { valid: None, invalid: Vec::new() };
        for copy in copies {
            let mut block = [0; FLAKE_SIZE];
            if !self.read_blocks(copy, &mut block, IoOptions::VERIFY)?.is_empty() {
                result.invalid.push((copy, Defect::Unreadable));
            } else if is_valid(block) {
                result.valid = Some(block);
            } else {
                self.check_no_write_lost()?;
                result.invalid.push((copy, Defect::Corrupt));
            }
        }
        Ok(result)
    }

    /// Reads and decodes the copy of the header that starts at block `first`.
    pub fn read_header(&self, first: BlockIndex) -> Result<HeaderCopy> {
        HeaderCopy::decode(|block, buffer| {
            self.read(first.add_blocks(block), buffer, IoOptions::VERIFY)
        })
    }

    /// Durably writes `copy` at block `first`, and zeroes the rest of `previous`. If `previous` is
    /// `None`, it zeroes up to the maximum length of a header.
    pub fn write_header(
        &self,
        first: BlockIndex,
        copy: &HeaderCopy,
        previous: Option<&HeaderCopy>,
    ) -> Result<()> {
        self.write_durably(first, &copy.encode_over(previous))
    }

    /// Durably overwrites both copies of the header with the erasure marker.
    pub fn erase_headers(&self) -> Result<()> {
        let bytes = encode_erased();
        HEADER_COPIES.into_iter().try_for_each(|first| self.write_durably(first, &bytes))
    }

    pub fn write(&self, first: BlockIndex, bytes: &[u8]) -> Result<()> {
        self.check_not_failed()?;
        // Loading first keeps the cache line shared between writers.
        if !self.has_written.load(Relaxed) {
            self.has_written.store(true, Relaxed);
        }
        Ok(self.storage.write(first.offset(), bytes)?)
    }

    pub fn write_node(&self, block: BlockIndex, bytes: &[u8]) -> Result<()> {
        let _guard = self.node_write_lock.lock();
        self.write(block, bytes)
    }

    /// Writes `bytes` durably without waiting for other writes. The caller must hold the commit lock, unless
    /// no other thread uses the engine, because this call can consume a write-back error that a commit's sync should report.
    pub fn write_durably(&self, first: BlockIndex, bytes: &[u8]) -> Result<()> {
        self.check_not_failed()?;
        self.storage
            .write_durably(first.offset(), bytes)
            .map_err(|error| self.record_sync_failure(error))?;
        // Conversely, a concurrent checkpoint's sync may have consumed this write's error.
        drop(self.sync_lock.lock());
        self.check_not_failed()
    }

    pub fn sync(&self) -> Result<()> {
        let _guard = self.sync_lock.lock();
        self.check_not_failed()?;
        self.storage.sync().map_err(|error| self.record_sync_failure(error))
    }

    /// Overwrites the nonzero parts of `bytes` with zeros. Holes stay holes, even if the storage cannot list them.
    pub fn erase(&self, mut bytes: Range<u64>) -> Result<()> {
        while let Some(start) = self.find_next_data(bytes.start)?.filter(|start| *start < bytes.end)
        {
            bytes.start = bytes.end.min(start + ZEROS.len() as u64);
            let mut contents = vec![0; (bytes.start - start) as usize];
            if self.storage.read(start, &mut contents).is_err()
                || contents != ZEROS[..contents.len()]
            {
                self.write_zeros(start..bytes.start)?;
            }
        }
        Ok(())
    }

    /// Like [`erase`](Self::erase), for `bytes` in a node area or leaf area.
    pub fn erase_nodes(&self, bytes: Range<u64>) -> Result<()> {
        let _guard = self.node_write_lock.lock();
        self.erase(bytes)
    }

    pub fn write_zeros(&self, bytes: Range<u64>) -> Result<()> {
        self.check_not_failed()?;
        for offset in bytes.clone().step_by(ZEROS.len()) {
            self.storage.write(offset, &ZEROS[..ZEROS.len().min((bytes.end - offset) as usize)])?;
        }
        Ok(())
    }

    /// The first offset from `offset` on that is not in a hole.
    pub fn find_next_data(&self, offset: u64) -> Result<Option<u64>> {
        Ok(self.storage.find_next_data(offset)?)
    }

    /// Returns the first of `areas` that is not entirely a hole. `start_offset` maps an area to its
    /// byte offset, and must be increasing.
    pub fn find_area_with_data(
        &self,
        areas: Range<u32>,
        start_offset: impl Fn(u32) -> u64,
    ) -> Result<Option<u32>> {
        if areas.is_empty() {
            return Ok(None);
        }
        let data_offset = self.find_next_data(start_offset(areas.start))?;
        Ok(data_offset
            .and_then(|offset| find_last_matching(areas, |area| start_offset(area) <= offset)))
    }

    /// Durably extends the image by the byte range `added`, which nothing refers to yet.
    pub fn grow(&self, added: Range<u64>, is_preallocated: bool) -> Result<()> {
        self.storage.resize(added.end)?;
        if is_preallocated {
            self.reserve_unused(added.clone()).inspect_err(|_| self.release(added))?;
        }
        self.sync()
    }

    /// Reserves host space for `bytes`. Returns false if the storage does not support that.
    pub fn reserve(&self, bytes: Range<u64>) -> Result<bool> {
        let is_reserved = self.storage.reserve(bytes)?;
        self.can_reserve.store(is_reserved, Relaxed);
        Ok(is_reserved)
    }

    /// The last result of [`reserve`](Self::reserve), which every writable open calls.
    pub fn can_reserve(&self) -> bool {
        self.can_reserve.load(Relaxed)
    }

    /// Reserves host space for `bytes`, whose contents are not needed. Falls back to writing zeros.
    pub fn reserve_unused(&self, bytes: Range<u64>) -> Result<()> {
        if self.reserve(bytes.clone())? { Ok(()) } else { self.write_zeros(bytes) }
    }

    /// Reserves host space for a node area or leaf area. Falls back to rewriting its readable blocks.
    pub fn reserve_nodes(&self, area: Range<u64>) -> Result<()> {
        if self.reserve(area.clone())? {
            return Ok(());
        }
        let _guard = self.node_write_lock.lock();
        let mut contents = vec![0; (area.end - area.start) as usize];
        let first = BlockIndex(area.start / FLAKE_SIZE as u64);
        let unreadable = self.read_blocks(first, &mut contents, IoOptions::BLOCKING)?;
        (FlakeSet::below(contents.len() / FLAKE_SIZE) - unreadable).runs().try_for_each(|run| {
            self.write(first.add_blocks(run.start), &contents[to_byte_range(run)])
        })
    }

    /// Returns the host space of `bytes`, if the storage can punch holes.
    pub fn release(&self, bytes: Range<u64>) {
        self.storage.release(bytes);
    }

    /// Makes later reads of `bytes` come from the device, except where a write is pending.
    pub fn invalidate_cache(&self, bytes: Range<u64>) -> Result<()> {
        // Linux keeps a folio that lies only partly in the range.
        let start = bytes.start / MAX_FOLIO_BYTES * MAX_FOLIO_BYTES;
        Ok(self.storage.invalidate_cache(start..bytes.end.next_multiple_of(MAX_FOLIO_BYTES))?)
    }

    /// Hints that `bytes` will not be read again soon.
    pub fn evict_from_cache(&self, bytes: Range<u64>) {
        let _ = self.storage.invalidate_cache(bytes);
    }

    pub fn read_ahead(&self, bytes: Range<u64>) {
        self.storage.read_ahead(bytes);
    }

    pub fn is_remote(&self) -> bool {
        self.storage.is_remote()
    }

    pub fn is_congested(&self) -> bool {
        self.storage.is_congested()
    }

    pub fn start_writeback(&self) {
        self.storage.start_writeback();
    }

    /// Sets the failure latch, and returns the error that all later writes get.
    pub fn record_failure(&self, cause: impl Display) -> Error {
        Error::Failed(self.failure_latch.record_failure(cause).to_owned())
    }

    fn record_sync_failure(&self, error: io::Error) -> Error {
        self.record_failure(format_args!("syncing the image failed: {error}"))
    }

    pub fn failure(&self) -> Option<&str> {
        self.failure_latch.cause()
    }

    pub fn check_not_failed(&self) -> Result<()> {
        self.failure().map_or(Ok(()), |cause| Err(Error::Failed(cause.to_owned())))
    }
}
