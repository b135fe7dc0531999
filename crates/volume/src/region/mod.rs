//! Regions: the virtual disks of a volume, each with its own key and cipher.

mod admin;
mod chunks;
mod extent_status;

use std::ops::Range;
use std::sync::Arc;
use std::time::Duration;

use sluicebox_engine::{AllocatedNugget, Error, IoOptions, ReplicaSet, Result, ScanCursor};
use sluicebox_format::header::region::{ConversionMode, RegionSpec};
use sluicebox_format::units::{FLAKE_SIZE, NUGGET_SIZE, NuggetIndex};

use self::chunks::{Chunk, split_into_chunks};
use crate::context::VolumeContext;
use crate::nugget::RegionNugget;

/// The most bytes that one call of [`Region::prefetch`] reads.
const MAX_PREFETCH_BYTES: u64 = 64 << 20;

/// A virtual disk. Any number of threads may use it at once, with ranges of any alignment.
#[derive(Clone)]
pub struct Region {
    context: Arc<VolumeContext>,
    id: u64,
    name: Arc<str>,
    /// The size when this handle was created. A region never shrinks.
    initial_size: u64,
}

impl Region {
    pub(crate) fn new(context: &Arc<VolumeContext>, spec: &RegionSpec) -> Self {
        Self {
            context: context.clone(),
            id: spec.id,
            name: spec.name.as_str().into(),
            initial_size: spec.size,
        }
    }

    pub(crate) fn id(&self) -> u64 {
        self.id
    }

    /// The name that the region is exported under.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The size in bytes.
    pub fn size(&self) -> u64 {
        self.context.engine.header().get_region(self.id).map_or(self.initial_size, |spec| spec.size)
    }

    /// Whether writes are rejected.
    pub fn is_read_only(&self) -> bool {
        !self.context.engine.is_writable()
    }

    /// Fills `buffer` with the data at `offset`. After an error its contents are unspecified.
    pub fn read(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        split_into_chunks(self.begin_request(offset, buffer.len() as u64)?)
            .try_for_each(|chunk| self.read_chunk(&chunk, buffer, IoOptions::BLOCKING))
    }

    /// Like [`read`](Self::read), but evicts the data from the host's page cache. For a scan of the region.
    pub fn read_and_evict(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        split_into_chunks(self.check_range(offset, buffer.len() as u64)?).try_for_each(|chunk| {
            self.read_chunk(&chunk, buffer, IoOptions::BLOCKING)?;
            let header = self.context.engine.header();
            let nugget_map = ReplicaSet::new(header.get_region(self.id)?).read_replica().nugget_map;
            self.context
                .engine
                .caches()
                .evict_scanned_nugget(nugget_map.nugget(chunk.first_flake.nugget().0));
            Ok(())
        })
    }

    /// Fills the longest prefix of `buffer` that needs no waiting, and returns its length.
    pub fn try_read(&self, offset: u64, buffer: &mut [u8]) -> usize {
        let Ok(range) = self.begin_request(offset, buffer.len() as u64) else { return 0 };
        let failed = split_into_chunks(range)
            .find(|chunk| self.read_chunk(chunk, buffer, IoOptions::NONBLOCKING).is_err());
        failed.map_or(buffer.len(), |chunk| chunk.buffer_range.start)
    }

    fn read_chunk(&self, chunk: &Chunk, buffer: &mut [u8], options: IoOptions) -> Result<()> {
        let (nugget, first) =
            (self.get_nugget(chunk.first_flake.nugget()), chunk.first_flake.position());
        let buffer = &mut buffer[chunk.buffer_range.clone()];
        if chunk.is_aligned() {
            return nugget.read_flakes(first, buffer, options);
        }
        let mut flake = [0; FLAKE_SIZE];
        nugget.read_flakes(first, &mut flake, options)?;
        buffer.copy_from_slice(&flake[chunk.flake_offset..][..buffer.len()]);
        Ok(())
    }

    /// A number that increases before any change to the data returns.
    /// `None` if the region must not be read ahead: it is removed, or it converts what is read.
    pub fn version(&self) -> Option<u64> {
        let convert = self.context.engine.header().get_region(self.id).ok()?.convert;
        (!matches!(convert, ConversionMode::Reads { .. }))
            .then(|| self.context.engine.data_version())
    }

    /// Writes `buffer` at `offset`, encrypting it in place. After an error each flake is entirely old or entirely new.
    pub fn write(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        split_into_chunks(self.begin_request(offset, buffer.len() as u64)?)
            .try_for_each(|chunk| self.write_chunk(&chunk, buffer, IoOptions::BLOCKING))
    }

    /// Writes the longest prefix of `buffer` that needs no waiting, and returns its length.
    /// The rest of `buffer` is unchanged.
    pub fn try_write(&self, offset: u64, buffer: &mut [u8]) -> Result<usize> {
        for chunk in split_into_chunks(self.begin_request(offset, buffer.len() as u64)?) {
            match self.write_chunk(&chunk, buffer, IoOptions::NONBLOCKING) {
                Err(Error::WouldBlock) => return Ok(chunk.buffer_range.start),
                result => result?,
            }
        }
        Ok(buffer.len())
    }

    fn write_chunk(&self, chunk: &Chunk, buffer: &mut [u8], options: IoOptions) -> Result<()> {
        let (nugget, first) =
            (self.get_nugget(chunk.first_flake.nugget()), chunk.first_flake.position());
        let bytes = &mut buffer[chunk.buffer_range.clone()];
        if chunk.is_aligned() {
            nugget.write_flakes(first, bytes, options)
        } else {
            nugget.write_partial_flake(first, chunk.flake_offset, bytes, options)
        }
    }

    /// How long a writer should pause after each write. It grows as writes outpace the checkpoint.
    /// A writer that ignores it eventually has to run checkpoint steps itself.
    pub fn write_delay(&self) -> Duration {
        self.context.engine.write_delay()
    }

    /// Precomputes a little keystream for a next write of `length` bytes, without waiting.
    /// Returns false if there is nothing to compute.
    pub fn prepare_write(&self, length: usize) -> bool {
        let (engine, flake_count) = (&self.context.engine, length.div_ceil(FLAKE_SIZE));
        let precompute = |spec: &RegionSpec| {
            engine.caches().precompute_keystream(spec.main.encryption_params(), flake_count)
        };
        engine.header().get_region(self.id).is_ok_and(precompute)
    }

    /// Makes `length` bytes at `offset` read as zeros. Their host space is reserved if `provision` is true, and released if not.
    pub fn zero(&self, offset: u64, length: u64, provision: bool) -> Result<()> {
        let range = self.begin_request(offset, length)?;
        self.context.engine.check_writable()?;
        if range.is_empty() {
            return Ok(());
        }
        if provision {
            let Range { start, end } = NuggetIndex::covering(&range);
            return (start.0..end.0)
                .try_for_each(|index| self.zero_in_nugget(NuggetIndex(index), &range, true));
        }
        self.list_allocated(&range).try_for_each(|allocated| {
            self.zero_in_nugget(NuggetIndex(allocated?.index), &range, false)
        })
    }

    /// Whether [`zero`](Self::zero) can provision without writing the range. A host without `fallocate` cannot.
    pub fn can_provision_quickly(&self) -> bool {
        self.context.engine.can_reserve_space()
    }

    fn zero_in_nugget(
        &self,
        index: NuggetIndex,
        range: &Range<u64>,
        provision: bool,
    ) -> Result<()> {
        let (nugget, bytes) = (self.get_nugget(index), index.clip_range(range));
        for chunk in split_into_chunks(bytes.clone()).filter(|chunk| !chunk.is_aligned()) {
            nugget.zero_partial_flake(
                chunk.first_flake.position(),
                chunk.flake_offset..chunk.flake_offset + chunk.buffer_range.len(),
            )?;
        }
        nugget.zero_flakes(bytes, provision)
    }

    /// Commits every change to the volume that returned before this call. Those changes then survive a
    /// power cut, and cannot be rolled back undetected.
    pub fn flush(&self) -> Result<()> {
        self.context.engine.flush()
    }

    /// Reads up to 64 MiB at `offset` into the host's page cache.
    pub fn prefetch(&self, offset: u64, length: u64) -> Result<()> {
        let range = self.begin_request(offset, length.min(MAX_PREFETCH_BYTES))?;
        let mut buffer = vec![0; NUGGET_SIZE as usize];
        self.list_allocated(&range).try_for_each(|allocated| {
            let bytes = NuggetIndex(allocated?.index).clip_range(&range);
            self.read(bytes.start, &mut buffer[..(bytes.end - bytes.start) as usize])
        })
    }

    /// Lazily lists the allocated nuggets that hold any of `bytes`. The caller must stop at the first error.
    fn list_allocated(
        &self,
        bytes: &Range<u64>,
    ) -> impl Iterator<Item = Result<AllocatedNugget>> + use<'_> {
        let Range { start, end } = NuggetIndex::covering(bytes);
        let mut cursor = ScanCursor::new(start.0..end.0);
        std::iter::from_fn(move || {
            let before = cursor;
            let find_next = |spec: &RegionSpec| {
                cursor = before;
                self.context
                    .engine
                    .scan_allocated(IoOptions::BLOCKING)
                    .next_nugget(&spec.main.nugget_map, &mut cursor)
            };
            self.context.query_region(self.id, find_next).transpose()
        })
    }

    /// `index` counts from the start of the region.
    fn get_nugget(&self, index: NuggetIndex) -> RegionNugget<'_> {
        RegionNugget { context: &self.context, region_id: self.id, index: index.0 }
    }

    /// Records client activity for background tasks and the page cache, and checks the request's range.
    fn begin_request(&self, offset: u64, length: u64) -> Result<Range<u64>> {
        self.context.task_queue.record_client_request();
        self.context.engine.caches().suspend_eviction();
        self.check_range(offset, length)
    }

    fn check_range(&self, offset: u64, length: u64) -> Result<Range<u64>> {
        match offset.checked_add(length) {
            Some(end) if end <= self.initial_size || end <= self.size() => Ok(offset..end),
            _ => Err(Error::Invalid(format!(
                "{length} bytes at offset {offset} go past the end of the disk, which has {} bytes",
                self.size()
            ))),
        }
    }
}
