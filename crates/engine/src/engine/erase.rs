//! Secure erase: zeroing the old ciphertext that a conversion or a rekey leaves behind.
//!
//! When it starts, every live flake has the new cipher or key. Old ciphertext can remain in the unused
//! blocks of an extent, in free extents and in the data ring. While it runs, writers erase each extent
//! that they allocate and each block that they newly reserve, so the parts that it has passed stay clean.

use sluicebox_format::header::region::{NuggetMap, NuggetRange};
use sluicebox_format::units::{FlakeSet, NUGGET_FLAKES};

use super::Engine;
use crate::error::{Error, Result};
use crate::io_options::IoOptions;
use crate::journal::space::JournalCost;
use crate::lookup::scan::{AllocatedNugget, ScanCursor};
use crate::maintenance::WriteError;
use crate::page_cache::merge_adjacent;

/// The most pairs of the record ring that one step erases while it holds the commit lock.
const PAIRS_PER_STEP: u64 = 64;

/// What a secure erase covers.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum EraseScope {
    /// Unused data blocks.
    Data,
    /// Also unused node slots and dead records. All live metadata must have the new key.
    DataAndMetadata,
}

/// The position of a secure erase, for [`Engine::erase_unused`]. The default is the start.
#[derive(Default)]
pub struct SecureErase(EraseStage);

#[derive(Clone, Copy, Default)]
enum EraseStage {
    #[default]
    Start,
    /// The unreserved blocks of each allocated extent.
    AllocatedExtents(ScanCursor),
    /// The unused leaf slots of each allocated extent.
    LeafSlots(ScanCursor),
    /// The unused slots of inner nodes, from this node group on.
    NodeSlots(u32),
    /// The record ring, from this pair on.
    Records(u32),
    /// The free extents, from this extent group on.
    FreeExtents(u32),
    /// The data ring, until its head reaches this position.
    DataRing(u64),
    Done,
}

impl Engine {
    /// Runs one bounded step of `erase`. Returns whether everything in `scope` is erased and synced.
    ///
    /// Only one secure erase may run at a time. End it with [`end_erase`](Self::end_erase).
    pub fn erase_unused(&self, erase: &mut SecureErase, scope: EraseScope) -> Result<bool> {
        let geometry = self.context.geometry();
        erase.0 = match erase.0 {
            EraseStage::Start => {
                self.begin_erase()?;
                EraseStage::AllocatedExtents(ScanCursor::default())
            }
            _ if !self.allocator.is_erasing() => EraseStage::Start,
            EraseStage::AllocatedExtents(cursor) if !cursor.is_finished() => {
                EraseStage::AllocatedExtents(self.erase_unreserved_blocks(cursor)?)
            }
            EraseStage::AllocatedExtents(_) if scope == EraseScope::DataAndMetadata => {
                EraseStage::LeafSlots(ScanCursor::default())
            }
            EraseStage::LeafSlots(cursor) => match self.erase_leaf_slots(cursor)? {
                cursor if cursor.is_finished() => EraseStage::NodeSlots(0),
                cursor => EraseStage::LeafSlots(cursor),
            },
            EraseStage::NodeSlots(group) => {
                let _checkpoint_lock = self.block_checkpoints()?;
                let next_group =
                    self.tree.view(IoOptions::BACKGROUND).erase_unused_node_slots(group)?;
                next_group.map_or(EraseStage::Records(0), EraseStage::NodeSlots)
            }
            EraseStage::Records(pair) if pair < geometry.journal_config.record_pairs => {
                EraseStage::Records(self.erase_dead_records(pair)?)
            }
            EraseStage::AllocatedExtents(_) | EraseStage::Records(_) => {
                // This frees every extent that a nugget left before the scan reached it.
                self.drain_journal()?;
                EraseStage::FreeExtents(0)
            }
            EraseStage::FreeExtents(group) => {
                match self.allocator.erase_free_extents(&self.tree, group)? {
                    Some(next_group) => EraseStage::FreeExtents(next_group),
                    None => EraseStage::DataRing(
                        self.journal_space.head().data
                            + u64::from(geometry.journal_config.data_blocks),
                    ),
                }
            }
            EraseStage::DataRing(end) if self.journal_space.head().data < end => {
                self.erase_data_ring_blocks().inspect_err(|_| erase.0 = EraseStage::Start)?;
                EraseStage::DataRing(end)
            }
            EraseStage::DataRing(_) | EraseStage::Done => {
                // Wait for the writers that have reserved blocks of the data ring to overwrite them.
                drop(self.memtable.block_writers());
                self.context.device.sync()?;
                if self.allocator.is_erasing() { EraseStage::Done } else { EraseStage::Start }
            }
        };
        Ok(matches!(erase.0, EraseStage::Done))
    }

    /// Ends `erase`, finished or not, so that writers no longer erase what they allocate.
    pub fn end_erase(&self, _erase: SecureErase) {
        self.allocator.set_erasing(false);
    }

    fn begin_erase(&self) -> Result<()> {
        self.allocator.set_erasing(true);
        // A block stays reserved for up to two checkpoints after its flake is replaced.
        self.drain_journal()?;
        self.drain_journal()?;
        if self.allocator.has_retained_extents() {
            return Err(Error::Unreadable(
                "old ciphertext cannot be erased while changes in the journal need unreadable blocks".into(),
            ));
        }
        Ok(())
    }

    /// Covers all regions, because an extent may have belonged to another region before. Returns the advanced `cursor`.
    fn erase_unreserved_blocks(&self, mut cursor: ScanCursor) -> Result<ScanCursor> {
        let all_nuggets = &NuggetMap(vec![NuggetRange {
            start: 0,
            nugget_count: self.context.geometry().nugget_count,
        }]);
        let mut scan = self.scan_allocated(IoOptions::BACKGROUND);
        while let Some(AllocatedNugget { nugget, .. }) =
            scan.next_nugget(all_nuggets, &mut cursor)?
        {
            let _shard_lock = self.memtable.lock_shard(nugget, IoOptions::BLOCKING)?;
            let allocation = self.lookup(IoOptions::BACKGROUND).get_state(nugget)?.allocation;
            if let Some(extent) = allocation.location.extent {
                self.context.erase_blocks(extent, FlakeSet::ALL - allocation.reserved_blocks())?;
            }
        }
        Ok(cursor)
    }

    /// Scans only the tree: an extent that it does not know yet was erased when it was allocated.
    /// Returns the advanced `cursor`.
    fn erase_leaf_slots(&self, mut cursor: ScanCursor) -> Result<ScanCursor> {
        let _checkpoint_lock = self.block_checkpoints()?;
        let (view, mut scan) =
            (self.tree.view(IoOptions::BACKGROUND), self.scan_allocated(IoOptions::BACKGROUND));
        while let Some(nugget) = scan.next_tree_nugget(&view, &mut cursor)? {
            view.erase_unused_leaf_slots(nugget)?;
        }
        Ok(cursor)
    }

    /// Erases the pairs outside the live records, among the next ones from `first_pair` on. Returns the next pair.
    fn erase_dead_records(&self, first_pair: u32) -> Result<u32> {
        // With no checkpoint running, the tail is a committed one.
        let _checkpoint_lock = self.block_checkpoints()?;
        let state = self.committer.lock();
        let (tail, head) = (state.chain.checkpoint.tail, self.journal_space.head().records);
        let geometry = self.context.geometry();
        let ring_size = u64::from(geometry.journal_config.record_pairs);
        let pairs = u64::from(first_pair)..ring_size.min(u64::from(first_pair) + PAIRS_PER_STEP);
        let is_dead = |pair: &u64| (pair + ring_size - tail % ring_size) % ring_size >= head - tail;
        let dead: Vec<_> = pairs
            .clone()
            .filter(is_dead)
            .map(|pair| geometry.locate_record_pair(pair).byte_range(2))
            .collect();
        merge_adjacent(&dead).try_for_each(|bytes| self.context.device.erase(bytes))?;
        Ok(pairs.end as u32)
    }

    /// Reserves blocks of the data ring as a writer does, and erases them. Other writers overwrite the rest.
    fn erase_data_ring_blocks(&self) -> Result<()> {
        self.write_with_retry(0, IoOptions::BLOCKING, |_| {
            let cost = JournalCost { data_blocks: NUGGET_FLAKES, ..JournalCost::default() };
            let reservation =
                self.journal_space.reserve(&cost).map_err(WriteError::NeedsMaintenance)?;
            let geometry = self.context.geometry();
            let get_bytes = |index| {
                geometry.locate_journal_block(reservation.get_position(index)).byte_range(1)
            };
            let blocks: Vec<_> = (0..NUGGET_FLAKES).map(get_bytes).collect();
            Ok(merge_adjacent(&blocks).try_for_each(|bytes| self.context.device.erase(bytes))?)
        })
    }
}
