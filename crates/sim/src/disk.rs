//! A simulated disk behind a page cache, with the worst behaviour that Linux permits.
//!
//! At a power cut, each sector that was written since the last sync keeps any one of the values
//! that it has had since then. A failed sync has the same effect on the disk, but leaves the new
//! values in the cache, marked clean. Write-back can also fail between syncs. A bad sector fails
//! every cached read of its folio.

use std::collections::BTreeMap;
use std::io;
use std::ops::Range;
use std::sync::Arc;

use parking_lot::Mutex;
use rand::{RngExt, SeedableRng};
use rangemap::RangeSet;
use sluicebox_block::Storage;
use sluicebox_counter::Medium;

use crate::faults::{Fault, FaultInjector};
use crate::rng::SimRng;

const BLOCK_SIZE: usize = 4096;
const SECTOR_SIZE: usize = 512;
/// The size of the largest folio in Linux's page cache.
const FOLIO_SIZE: u64 = 2 << 20;

/// The contents of a block. `None` is a hole.
type BlockVersion = Option<Arc<[u8; BLOCK_SIZE]>>;

/// The state of the host file system's free space.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
pub enum HostSpace {
    /// Every allocation succeeds.
    #[default]
    Available,
    /// Only blocks that are already written or reserved can be written.
    Full,
    /// Every write fails with ENOSPC, as on a full copy-on-write file system.
    Unwritable,
}

/// The disk operations that [`Disk::set_hook`] can intercept.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum DiskAccess {
    /// A blocking read through the cache.
    Read,
    /// A sync, or the sync part of a durable write.
    Sync,
}

/// The durable contents of a disk.
#[derive(Clone, Default, PartialEq, Eq)]
pub struct Snapshot {
    length: u64,
    blocks: BTreeMap<u64, Arc<[u8; BLOCK_SIZE]>>,
    allocated: RangeSet<u64>,
}

impl Snapshot {
    /// Iterates over the blocks that are not holes.
    pub fn blocks(&self) -> impl Iterator<Item = &[u8]> {
        self.blocks.values().map(|block| &block[..])
    }

    fn set_block(&mut self, block: u64, version: BlockVersion) {
        match version {
            Some(bytes) => self.blocks.insert(block, bytes),
            None => self.blocks.remove(&block),
        };
    }
}

struct DiskState {
    durable: Snapshot,
    /// The versions of each block since the last sync, oldest first.
    unsynced: BTreeMap<u64, Vec<BlockVersion>>,
    /// Blocks that the cache holds as clean, although the disk may not have them.
    cache_only_blocks: BTreeMap<u64, BlockVersion>,
    /// The byte ranges that were read or written since their last eviction.
    cached: RangeSet<u64>,
    unreadable: RangeSet<u64>,
    /// Whether the next write reports an earlier write-back error.
    fails_next_write: bool,
    /// Whether the next full sync reports an earlier write-back error.
    fails_next_sync: bool,
    host_space: HostSpace,
    can_reserve: bool,
    rng: SimRng,
}

impl DiskState {
    /// Returns the version of `block` that a cached read sees.
    fn get_visible_block(&self, block: u64) -> Option<&Arc<[u8; BLOCK_SIZE]>> {
        let cached = self
            .unsynced
            .get(&block)
            .and_then(|versions| versions.last())
            .or(self.cache_only_blocks.get(&block));
        cached.map_or(self.durable.blocks.get(&block), Option::as_ref)
    }

    fn read_cached(&mut self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        let end = offset + buffer.len() as u64;
        let folios = offset / FOLIO_SIZE * FOLIO_SIZE..end.next_multiple_of(FOLIO_SIZE);
        if end <= self.durable.length && !buffer.is_empty() && self.unreadable.overlaps(&folios) {
            return Err(Fault::Error.into());
        }
        self.read(offset, buffer)
    }

    fn read(&mut self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        let range = offset..offset + buffer.len() as u64;
        if range.end > self.durable.length {
            return Err(io::ErrorKind::UnexpectedEof.into());
        }
        if !range.is_empty() && self.unreadable.overlaps(&range) {
            return Err(Fault::Error.into());
        }
        self.cached.extend(Some(range.clone()).filter(|range| !range.is_empty()));
        for (block, block_part, range_part) in split_into_blocks(range) {
            match self.get_visible_block(block) {
                Some(bytes) => buffer[range_part].copy_from_slice(&bytes[block_part]),
                None => buffer[range_part].fill(0),
            }
        }
        Ok(())
    }

    fn write(&mut self, offset: u64, bytes: &[u8]) {
        let range = offset..offset + bytes.len() as u64;
        self.durable.length = self.durable.length.max(range.end);
        self.unreadable.remove(range.clone());
        self.cached.insert(range.clone());
        for (block, block_part, range_part) in split_into_blocks(range) {
            let mut version = self.get_visible_block(block).map_or([0; BLOCK_SIZE], |old| **old);
            version[block_part].copy_from_slice(&bytes[range_part]);
            self.unsynced.entry(block).or_default().push(Some(Arc::new(version)));
        }
    }

    fn allocate(&mut self, range: Range<u64>) -> io::Result<()> {
        if range.is_empty() {
            return Ok(());
        }
        if self.host_space != HostSpace::Available
            && self.durable.allocated.gaps(&range).next().is_some()
        {
            return Err(io::ErrorKind::StorageFull.into());
        }
        self.durable.allocated.insert(range);
        Ok(())
    }

    /// Writes a random, possibly torn, version of each unsynced block to the disk.
    fn persist_random_versions(&mut self) {
        // Most bugs appear only if nearly all writes persist, or nearly none.
        let persist_probability = [0.0, 0.1, 0.5, 0.9, 0.98, 1.0][self.rng.random_range(0..6)];
        for (block, mut versions) in std::mem::take(&mut self.unsynced) {
            let version = if self.rng.random_bool(persist_probability) {
                versions.pop().flatten()
            } else {
                versions.push(self.durable.blocks.get(&block).cloned());
                self.tear_block(&versions)
            };
            self.durable.set_block(block, version);
        }
    }

    /// Returns one of `versions`, or a block whose sectors come from random ones.
    fn tear_block(&mut self, versions: &[BlockVersion]) -> BlockVersion {
        if self.rng.random_bool(0.5) {
            return versions[self.rng.random_range(0..versions.len())].clone();
        }
        let mut torn = [0; BLOCK_SIZE];
        for start in (0..BLOCK_SIZE).step_by(SECTOR_SIZE) {
            if let Some(bytes) = &versions[self.rng.random_range(0..versions.len())] {
                torn[start..][..SECTOR_SIZE].copy_from_slice(&bytes[start..][..SECTOR_SIZE]);
            }
        }
        Some(Arc::new(torn))
    }
}

/// Splits `range` at block boundaries. Yields each block's index, and the overlap relative to the
/// block and relative to `range`.
fn split_into_blocks(range: Range<u64>) -> impl Iterator<Item = (u64, Range<usize>, Range<usize>)> {
    let size = BLOCK_SIZE as u64;
    (range.start / size..range.end.div_ceil(size)).map(move |block| {
        let (start, end) = (range.start.max(block * size), range.end.min((block + 1) * size));
        let relative_to = |origin: u64| (start - origin) as usize..(end - origin) as usize;
        (block, relative_to(block * size), relative_to(range.start))
    })
}

type Hook = (DiskAccess, Box<dyn FnOnce() + Send>);

/// A simulated disk. Clones are handles to the same disk.
#[derive(Clone)]
pub struct Disk {
    state: Arc<Mutex<DiskState>>,
    faults: Arc<FaultInjector>,
    hook: Arc<Mutex<Option<Hook>>>,
}

impl Disk {
    /// Creates an empty disk. `seed` determines which writes are lost or torn.
    pub fn new(faults: Arc<FaultInjector>, seed: u64) -> Self {
        let state = DiskState {
            durable: Snapshot::default(),
            unsynced: BTreeMap::new(),
            cache_only_blocks: BTreeMap::new(),
            cached: RangeSet::new(),
            unreadable: RangeSet::new(),
            fails_next_write: false,
            fails_next_sync: false,
            host_space: HostSpace::Available,
            can_reserve: true,
            rng: SimRng::seed_from_u64(seed),
        };
        Self { state: Arc::new(Mutex::new(state)), faults, hook: Arc::default() }
    }

    /// Loses, reorders and tears the unsynced writes, and empties the cache.
    pub fn cut_power(&self) {
        let mut state = self.state.lock();
        state.persist_random_versions();
        state.cache_only_blocks.clear();
        (state.fails_next_write, state.fails_next_sync) = (false, false);
    }

    /// Loses random unsynced writes from both disk and cache, as NFS does when its server is full.
    /// The next write fails with ENOSPC. The next sync fails too, as [`Storage::sync`] requires.
    pub fn fail_writeback(&self) {
        let mut state = self.state.lock();
        state.persist_random_versions();
        (state.fails_next_write, state.fails_next_sync) = (true, true);
        self.faults.count_error();
    }

    /// Whether write-back has failed, and no sync has reported that yet.
    pub fn has_writeback_error(&self) -> bool {
        self.state.lock().fails_next_sync
    }

    /// Returns a copy of the durable contents.
    pub fn snapshot(&self) -> Snapshot {
        self.state.lock().durable.clone()
    }

    /// Replaces the contents with `snapshot`, and discards unsynced writes and bad sectors.
    pub fn restore(&self, snapshot: Snapshot) {
        let mut state = self.state.lock();
        (state.durable, state.unsynced, state.cache_only_blocks) =
            (snapshot, BTreeMap::new(), BTreeMap::new());
        state.unreadable.clear();
    }

    /// Applies `modify` to `range`, both on the disk and in the cache, without the engine's
    /// knowledge.
    pub fn modify_range(&self, range: Range<u64>, modify: impl FnOnce(&mut [u8])) {
        let mut state = self.state.lock();
        let mut bytes = vec![0; (range.end - range.start) as usize];
        state.read(range.start, &mut bytes).expect("the range to modify must be readable");
        modify(&mut bytes);
        state.write(range.start, &bytes);
        for (block, ..) in split_into_blocks(range) {
            let version =
                state.unsynced.remove(&block).and_then(|mut versions| versions.pop()).flatten();
            state.durable.set_block(block, version);
        }
    }

    /// Removes the synced blocks of `range` from the disk, and keeps them in the cache.
    pub fn drop_durable_blocks(&self, range: Range<u64>) {
        let mut state = self.state.lock();
        for (block, ..) in split_into_blocks(range) {
            let version = state.durable.blocks.remove(&block);
            state.cache_only_blocks.insert(block, version);
        }
    }

    /// Makes reads of `range` fail until it is written.
    pub fn mark_unreadable(&self, range: Range<u64>) {
        self.state.lock().unreadable.insert(range);
    }

    /// Makes the first sector of each data block outside `excluded` unreadable with `probability`.
    pub fn mark_random_blocks_unreadable(&self, probability: f64, excluded: Range<u64>) {
        let DiskState { durable, unreadable, rng, .. } = &mut *self.state.lock();
        for offset in durable.blocks.keys().map(|block| block * BLOCK_SIZE as u64) {
            if !excluded.contains(&offset) && rng.random_bool(probability) {
                unreadable.insert(offset..offset + SECTOR_SIZE as u64);
            }
        }
    }

    /// Makes every sector readable again, with its previous contents. Returns the ranges that were
    /// unreadable.
    pub fn restore_readability(&self) -> Vec<Range<u64>> {
        std::mem::take(&mut self.state.lock().unreadable).into_iter().collect()
    }

    /// Sets the state of the host's free space.
    pub fn set_host_space(&self, host_space: HostSpace) {
        self.state.lock().host_space = host_space;
    }

    /// Simulates a file system that can neither reserve space nor punch holes.
    pub fn disable_fallocate(&self) {
        self.state.lock().can_reserve = false;
    }

    /// Turns every block of zeros into a hole, as a sparse copy does.
    pub fn punch_zero_blocks(&self) {
        let Snapshot { blocks, allocated, .. } = &mut self.state.lock().durable;
        blocks.retain(|_, block| **block != [0; BLOCK_SIZE]);
        *allocated = blocks
            .keys()
            .map(|block| block * BLOCK_SIZE as u64..(block + 1) * BLOCK_SIZE as u64)
            .collect();
    }

    /// The host space that the disk occupies, in bytes.
    pub fn allocated_bytes(&self) -> u64 {
        self.state.lock().durable.allocated.iter().map(|range| range.end - range.start).sum()
    }

    /// The number of bytes that were read or written since their last eviction from the cache.
    pub fn cached_bytes(&self) -> u64 {
        self.state.lock().cached.iter().map(|range| range.end - range.start).sum()
    }

    /// Runs `hook` once, just before the next `access`, to simulate another thread. Replaces any
    /// earlier hook.
    pub fn set_hook(&self, access: DiskAccess, hook: impl FnOnce() + Send + 'static) {
        *self.hook.lock() = Some((access, Box::new(hook)));
    }

    /// Removes the hook, if it has not run.
    pub fn clear_hook(&self) {
        *self.hook.lock() = None;
    }

    /// Runs the hook for `access`, counts the operation, and returns the fault to inject.
    fn begin_access(&self, access: DiskAccess) -> Option<Fault> {
        let hook = self.hook.lock().take_if(|(hooked_access, _)| *hooked_access == access);
        if let Some((_, callback)) = hook {
            callback();
        }
        self.faults.count_operation()
    }

    fn sync_blocks(&self, blocks: Range<u64>) -> io::Result<()> {
        let fault = self.begin_access(DiskAccess::Sync);
        if fault == Some(Fault::Stop) {
            return Err(Fault::Stop.into());
        }
        let mut state = self.state.lock();
        let blocks = if fault.is_some() { 0..u64::MAX } else { blocks };
        let has_lost_writes = blocks.end == u64::MAX && std::mem::take(&mut state.fails_next_sync);
        state.fails_next_write &= !has_lost_writes;
        let latest: Vec<_> = state
            .unsynced
            .range(blocks)
            .map(|(&block, _)| (block, state.get_visible_block(block).cloned()))
            .collect();
        if let Some(fault) = fault {
            state.cache_only_blocks.extend(latest);
            state.persist_random_versions();
            return Err(fault.into());
        }
        for (block, version) in latest {
            state.unsynced.remove(&block);
            state.cache_only_blocks.remove(&block);
            state.durable.set_block(block, version);
        }
        if has_lost_writes { Err(io::ErrorKind::StorageFull.into()) } else { Ok(()) }
    }

    /// Counts an operation, and fails if a fault is injected into it.
    fn check_fault(&self) -> io::Result<()> {
        self.faults.count_operation().map_or(Ok(()), |fault| Err(fault.into()))
    }
}

impl Storage for Disk {
    fn length(&self) -> io::Result<u64> {
        Ok(self.state.lock().durable.length)
    }

    fn resize(&self, length: u64) -> io::Result<()> {
        self.check_fault()?;
        let mut state = self.state.lock();
        let end = length.div_ceil(BLOCK_SIZE as u64);
        state.durable.length = length;
        state.durable.blocks.split_off(&end);
        state.unsynced.split_off(&end);
        state.durable.allocated.remove(length..u64::MAX);
        Ok(())
    }

    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        match self.begin_access(DiskAccess::Read) {
            Some(fault) => Err(fault.into()),
            None => self.state.lock().read_cached(offset, buffer),
        }
    }

    fn read_uncached(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.invalidate_cache(offset..offset + buffer.len() as u64)?;
        self.state.lock().read(offset, buffer)
    }

    fn try_read(&self, offset: u64, buffer: &mut [u8]) -> bool {
        let mut state = self.state.lock();
        !self.faults.is_stopped()
            && state.rng.random_bool(0.9)
            && state.read_cached(offset, buffer).is_ok()
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let was_stopped = self.faults.is_stopped();
        let fault = self.faults.count_operation();
        let mut state = self.state.lock();
        if state.host_space == HostSpace::Unwritable || std::mem::take(&mut state.fails_next_write)
        {
            return Err(io::ErrorKind::StorageFull.into());
        }
        let length = match fault {
            None => bytes.len(),
            Some(_) if was_stopped => 0,
            Some(_) => state.rng.random_range(0..=bytes.len() / SECTOR_SIZE) * SECTOR_SIZE,
        };
        state.allocate(offset..offset + length as u64)?;
        if length > 0 {
            state.write(offset, &bytes[..length]);
        }
        fault.map_or(Ok(()), |fault| Err(fault.into()))
    }

    fn write_durably(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.write(offset, bytes)?;
        self.sync_blocks(
            offset / BLOCK_SIZE as u64..(offset + bytes.len() as u64).div_ceil(BLOCK_SIZE as u64),
        )
    }

    fn find_next_data(&self, offset: u64) -> io::Result<Option<u64>> {
        let (state, first) = (self.state.lock(), offset / BLOCK_SIZE as u64);
        let durable = state.durable.blocks.range(first..).map(|(block, _)| *block).next();
        let unsynced = state.unsynced.range(first..).map(|(block, _)| *block).next();
        let next = durable.into_iter().chain(unsynced).min();
        Ok(next.map(|block| offset.max(block * BLOCK_SIZE as u64)))
    }

    fn sync(&self) -> io::Result<()> {
        self.sync_blocks(0..u64::MAX)
    }

    fn invalidate_cache(&self, range: Range<u64>) -> io::Result<()> {
        self.check_fault()?;
        let mut state = self.state.lock();
        state.cache_only_blocks.retain(|block, _| !range.contains(&(block * BLOCK_SIZE as u64)));
        if !range.is_empty() {
            state.cached.remove(range);
        }
        Ok(())
    }

    fn reserve(&self, range: Range<u64>) -> io::Result<bool> {
        self.check_fault()?;
        let mut state = self.state.lock();
        if state.can_reserve { state.allocate(range).map(|()| true) } else { Ok(false) }
    }

    fn release(&self, range: Range<u64>) {
        if self.check_fault().is_err() || !self.state.lock().can_reserve {
            return;
        }
        let mut state = self.state.lock();
        for (block, ..) in split_into_blocks(range.clone()) {
            if state.get_visible_block(block).is_some() {
                state.unsynced.entry(block).or_default().push(None);
            }
        }
        state.durable.allocated.remove(range);
    }

    fn start_writeback(&self) {}
}

impl Medium for Disk {
    fn read_durable(&mut self) -> io::Result<Vec<u8>> {
        Storage::sync(self)?;
        self.invalidate_cache(0..u64::MAX)?;
        let mut bytes = vec![0; self.length()? as usize];
        self.read(0, &mut bytes)?;
        Ok(bytes)
    }

    fn write_at(&mut self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.write(offset, bytes)
    }

    fn sync(&mut self) -> io::Result<()> {
        Storage::sync(self)
    }
}
