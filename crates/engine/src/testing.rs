//! An in-memory image for the unit tests of the engine's components.

use std::collections::{BTreeMap, BTreeSet};
use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use parking_lot::Mutex;
use sluicebox_block::Storage;
use sluicebox_format::geometry::{Geometry, JournalConfig};
use sluicebox_format::keys::keyring::Keyring;
use sluicebox_format::keys::secret::Key;
use sluicebox_format::record::CheckpointState;
use sluicebox_format::units::{Block, BlockIndex, FLAKE_SIZE, NUGGET_SIZE};
use sluicebox_format::{Platform, SystemPlatform};

use crate::context::ImageContext;
use crate::tree::Tree;

/// A `Storage` in memory, whose blocks can be made unreadable.
#[derive(Default)]
pub struct MemoryStorage {
    /// By block index. A missing block is a hole.
    blocks: Mutex<BTreeMap<u64, Block>>,
    pub unreadable_blocks: Mutex<BTreeSet<BlockIndex>>,
    pub released_ranges: Mutex<Vec<Range<u64>>>,
    /// Makes reservations fail with `StorageFull`.
    pub is_full: AtomicBool,
}

impl Storage for MemoryStorage {
    fn length(&self) -> io::Result<u64> {
        Ok(u64::MAX)
    }

    fn resize(&self, _length: u64) -> io::Result<()> {
        Ok(())
    }

    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        const EIO: i32 = 5;
        for (index, block) in (offset / FLAKE_SIZE as u64..).zip(buffer.chunks_mut(FLAKE_SIZE)) {
            if self.unreadable_blocks.lock().contains(&BlockIndex(index)) {
                return Err(io::Error::from_raw_os_error(EIO));
            }
            block.copy_from_slice(self.blocks.lock().get(&index).unwrap_or(&[0; FLAKE_SIZE]));
        }
        Ok(())
    }

    fn try_read(&self, offset: u64, buffer: &mut [u8]) -> bool {
        self.read(offset, buffer).is_ok()
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.blocks
            .lock()
            .extend((offset / FLAKE_SIZE as u64..).zip(bytes.as_chunks().0.iter().copied()));
        Ok(())
    }

    fn write_durably(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.write(offset, bytes)
    }

    fn find_next_data(&self, offset: u64) -> io::Result<Option<u64>> {
        let blocks = self.blocks.lock();
        Ok(blocks
            .range(offset / FLAKE_SIZE as u64..)
            .next()
            .map(|(&index, _)| BlockIndex(index).offset()))
    }

    fn sync(&self) -> io::Result<()> {
        Ok(())
    }

    fn invalidate_cache(&self, _range: Range<u64>) -> io::Result<()> {
        Ok(())
    }

    fn reserve(&self, _range: Range<u64>) -> io::Result<bool> {
        if self.is_full.load(Relaxed) { Err(io::ErrorKind::StorageFull.into()) } else { Ok(true) }
    }

    fn release(&self, range: Range<u64>) {
        self.released_ranges.lock().push(range);
    }

    fn start_writeback(&self) {}
}

/// An empty image with one key.
pub struct TestImage {
    pub storage: Arc<MemoryStorage>,
    pub context: Arc<ImageContext>,
    pub tree: Tree,
}

impl TestImage {
    pub fn new(nugget_count: u32, journal_config: JournalConfig) -> Self {
        let platform: Arc<dyn Platform> =
            Arc::new(SystemPlatform { host: String::new(), memory: 0 });
        let keyring = Keyring::with_single_key(&platform, Key::random(&*platform));
        let geometry =
            Geometry::new(u64::from(nugget_count) * NUGGET_SIZE, journal_config).unwrap();
        let storage = Arc::new(MemoryStorage::default());
        let context =
            Arc::new(ImageContext::from_parts(storage.clone(), geometry, keyring, platform));
        let tree = Tree::new(context.clone(), CheckpointState::empty().roots, 1 << 20);
        Self { storage, context, tree }
    }
}
