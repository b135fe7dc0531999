//! The device, keys and geometry of one unlocked image, shared by all components of the engine.

use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::{Acquire, Release};

use sluicebox_block::Storage;
use sluicebox_format::Platform;
use sluicebox_format::geometry::{EXTENT_GROUP_SIZE, Geometry, JournalConfig};
use sluicebox_format::header::Header;
use sluicebox_format::keys::keyring::Keyring;
use sluicebox_format::units::{BlockIndex, ExtentIndex, FlakeSet};

use crate::device::Device;
use crate::error::Result;
use crate::events::EventBus;

pub struct ImageContext {
    pub device: Device,
    pub keyring: Keyring,
    pub platform: Arc<dyn Platform>,
    pub events: EventBus,
    journal_config: JournalConfig,
    /// The fields of the geometry that can grow: `nugget_count` in the upper 32 bits, `extent_count` in the lower.
    capacity: AtomicU64,
}

impl ImageContext {
    pub fn new(storage: Arc<dyn Storage>, header: &Header, platform: Arc<dyn Platform>) -> Self {
        let keyring =
            Keyring::new(platform.clone(), header.keys(), header.secrets.metadata_generation);
        Self::from_parts(storage, header.public.geometry, keyring, platform)
    }

    pub fn from_parts(
        storage: Arc<dyn Storage>,
        geometry: Geometry,
        keyring: Keyring,
        platform: Arc<dyn Platform>,
    ) -> Self {
        let context = Self {
            device: Device::new(storage),
            keyring,
            platform,
            events: EventBus::default(),
            journal_config: geometry.journal_config,
            capacity: AtomicU64::new(0),
        };
        context.set_geometry(geometry);
        context
    }

    pub fn geometry(&self) -> Geometry {
        let capacity = self.capacity.load(Acquire);
        Geometry {
            journal_config: self.journal_config,
            nugget_count: (capacity >> 32) as u32,
            extent_count: capacity as u32,
        }
    }

    pub fn set_geometry(&self, geometry: Geometry) {
        self.capacity.store(
            u64::from(geometry.nugget_count) << 32 | u64::from(geometry.extent_count),
            Release,
        );
    }

    /// Zeroes the blocks of `extent` at `positions`.
    pub fn erase_blocks(&self, extent: ExtentIndex, positions: FlakeSet) -> Result<()> {
        let first = self.geometry().locate_extent(extent);
        positions.runs().try_for_each(|run| {
            self.device.erase(first.add_blocks(run.start).byte_range(run.len()))
        })
    }

    /// Zeroes an extent that no nugget uses, and both of its leaf slots.
    pub fn erase_extent(&self, extent: ExtentIndex) -> Result<()> {
        self.erase_blocks(extent, FlakeSet::ALL)?;
        let slots =
            [false, true].map(|slot| self.geometry().locate_leaf(extent, slot).byte_range(1));
        slots.into_iter().try_for_each(|slot| self.device.erase_nodes(slot))
    }

    /// Returns the first extent group, from `first_group` on, that is not entirely a hole, with its extents.
    pub fn find_extent_group_with_data(
        &self,
        first_group: u32,
    ) -> Result<Option<(u32, Range<u32>)>> {
        let geometry = self.geometry();
        let groups = first_group..geometry.extent_count.div_ceil(EXTENT_GROUP_SIZE);
        let start_offset = |group| geometry.leaf_area_bytes(group * EXTENT_GROUP_SIZE).start;
        let extents = |group| {
            group * EXTENT_GROUP_SIZE..geometry.extent_count.min((group + 1) * EXTENT_GROUP_SIZE)
        };
        Ok(self
            .device
            .find_area_with_data(groups, start_offset)?
            .map(|group| (group, extents(group))))
    }

    /// Starts read-ahead, in address order, for those of `blocks` that lie in the data ring.
    pub fn prefetch_journal_blocks(&self, blocks: impl Iterator<Item = BlockIndex>) {
        let ring = self.geometry().data_ring_bytes();
        let mut blocks: Vec<_> = blocks.filter(|block| ring.contains(&block.offset())).collect();
        blocks.sort_unstable_by_key(|block| block.0);
        for run in blocks.chunk_by(|earlier, later| earlier.add_blocks(1) == *later) {
            self.device.read_ahead(run[0].byte_range(run.len()));
        }
    }
}
