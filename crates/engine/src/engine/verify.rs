//! Verifying both copies of the header, the live records and the inner nodes, and repairing bad copies.

use std::mem;

use roaring::RoaringBitmap;
use sluicebox_format::geometry::{EXTENTS_PER_NODE_GROUP, HEADER_COPIES};
use sluicebox_format::node::{NodeId, TreeKind};
use sluicebox_format::record::RecordRef;
use sluicebox_format::units::NuggetIndex;

use super::Engine;
use crate::device::{Defect, RedundantCopies};
use crate::error::{Error, Result};
use crate::io_options::IoOptions;
use crate::journal::ring::RecordRing;

/// The bad copies of metadata that a verification has found.
#[derive(Clone, Copy, Default)]
pub struct MetadataDamage {
    /// Copies that fail authentication.
    pub corrupt_copies: usize,
    /// Copies that the storage cannot read.
    pub unreadable_copies: usize,
    /// Whether both copies of some node are bad.
    pub has_lost_node: bool,
}

enum VerifyStage {
    Header,
    /// The next record, going backwards, and the position after it.
    Records(RecordRef, u64),
    /// The stack of inner nodes to check.
    Nodes(Vec<NodeId>),
}

impl VerifyStage {
    fn all_nodes() -> Self {
        Self::Nodes(vec![NodeId::root(TreeKind::Nuggets), NodeId::root(TreeKind::FreeMap)])
    }
}

/// A running verification of an engine's metadata. It holds no lock between steps.
pub struct MetadataVerifier<'a> {
    engine: &'a Engine,
    stage: VerifyStage,
    /// The node groups that are already dropped from the page cache.
    invalidated_groups: RoaringBitmap,
    damage: MetadataDamage,
}

impl Engine {
    /// Begins a verification. It drops the headers and the journal from the page cache, so that reads reach the device.
    pub fn verify_metadata(&self) -> Result<MetadataVerifier<'_>> {
        // After a failed sync the image lacks blocks that the memtable refers to.
        self.context.device.check_not_failed()?;
        self.context.device.invalidate_cache(0..self.context.geometry().journal_bytes().end)?;
        Ok(MetadataVerifier {
            engine: self,
            stage: VerifyStage::Header,
            invalidated_groups: RoaringBitmap::new(),
            damage: MetadataDamage::default(),
        })
    }
}

impl MetadataVerifier<'_> {
    /// The bad copies found so far.
    pub fn damage(&self) -> MetadataDamage {
        self.damage
    }

    /// Makes the next read of `nugget` and its leaf reach the device.
    pub fn invalidate_cached_nugget(&mut self, nugget: NuggetIndex) -> Result<()> {
        let location = self.engine.lookup(IoOptions::VERIFY).get_state(nugget)?.allocation.location;
        let mut extents = location.extent.into_iter().chain(location.previous_extent);
        extents.try_for_each(|extent| self.invalidate_node_group(extent.0 / EXTENTS_PER_NODE_GROUP))
    }

    /// Each group is dropped only when the pass reaches it, so that clients do not lose their whole cache at once.
    fn invalidate_node_group(&mut self, group: u32) -> Result<()> {
        let context = &self.engine.context;
        if self.invalidated_groups.insert(group) {
            context.device.invalidate_cache(context.geometry().node_group_bytes(group))?;
        }
        Ok(())
    }

    /// Checks the next record or inner node; the first call also checks the header. A writable engine
    /// rewrites bad copies. Returns false if nothing was left to check.
    pub fn verify_next(&mut self) -> Result<bool> {
        loop {
            match &mut self.stage {
                VerifyStage::Header => {
                    self.verify_header()?;
                    self.stage = self.find_last_record();
                }
                &mut VerifyStage::Records(record, end) => match self.verify_record(record, end)? {
                    Some(previous) => {
                        self.stage = VerifyStage::Records(previous, record.position);
                        return Ok(true);
                    }
                    None => self.stage = VerifyStage::all_nodes(),
                },
                VerifyStage::Nodes(stack) => {
                    let Some(id) = stack.pop() else { return Ok(false) };
                    let mut stack = mem::take(stack);
                    self.invalidate_node_group(id.node_group())?;
                    self.verify_node(id, &mut stack)?;
                    self.stage = VerifyStage::Nodes(stack);
                    return Ok(true);
                }
            }
        }
    }

    /// Makes the repairs of metadata and data durable.
    pub fn persist_repairs(&self) -> Result<()> {
        self.engine.context.device.sync()?;
        self.engine.flush()
    }

    fn verify_header(&mut self) -> Result<()> {
        let (engine, device) = (self.engine, &self.engine.context.device);
        let state = engine.committer.lock();
        let current = engine.header();
        for first in HEADER_COPIES {
            // Until a writable open, a crash may have left one copy stale or torn.
            let defect = match device.read_header(first) {
                Ok(copy) if copy.digest == current.copy.digest || !engine.is_writable() => continue,
                Err(error @ Error::Io(_)) => return Err(error),
                Err(Error::Unreadable(_)) => Defect::Unreadable,
                Err(_) if !engine.is_writable() && !state.chain.is_closed => {
                    tracing::info!(
                        "one copy of the header is torn, which a crash can cause; serving the volume repairs it"
                    );
                    continue;
                }
                _ => Defect::Corrupt,
            };
            self.record_bad_copy("the header", defect);
            if engine.is_writable() {
                device.write_header(first, &current.copy, None)?;
            }
        }
        Ok(())
    }

    /// The copies of the last record are checked only if it is known to be synced.
    fn find_last_record(&self) -> VerifyStage {
        let state = self.engine.committer.lock();
        let is_synced = state.pending.is_none() && state.is_counter_confirmed;
        let end = if is_synced {
            self.engine.journal_space.head().records
        } else {
            state.chain.last.position
        };
        VerifyStage::Records(state.chain.last, end)
    }

    /// Checks the parts of `record` before position `end`. Returns the previous record, if there is one to check.
    fn verify_record(&mut self, record: RecordRef, end: u64) -> Result<Option<RecordRef>> {
        let engine = self.engine;
        let ring = RecordRing::new(&engine.context, IoOptions::VERIFY);
        let state = engine.committer.lock();
        if record.position < state.chain.checkpoint.tail {
            return Ok(None);
        }
        for position in record.position..end {
            self.repair_copies("a commit record", ring.read_part_copies(record, position)?)?;
        }
        let stored = ring.read_record(record)?;
        drop(state);
        if stored.is_none() && engine.is_writable() && record.position < end {
            // Both copies are bad, but the memtable has the changes. After a checkpoint no open needs the record.
            engine.drain_journal()?;
        }
        Ok(stored.filter(|_| record.position > 0).map(|stored| stored.record.previous))
    }

    /// Checks both copies of the inner node `id`, and pushes its inner children on `stack`.
    fn verify_node(&mut self, id: NodeId, stack: &mut Vec<NodeId>) -> Result<()> {
        let Engine { checkpoint, tree, context, .. } = self.engine;
        let _checkpoint_lock = checkpoint.write();
        let view = tree.view(IoOptions::VERIFY);
        let pointer = view.get_pointer(id)?;
        if !pointer.has_child() {
            return Ok(());
        }
        let blocks = id.copy_blocks(pointer.slot(), &context.geometry());
        let copies = context.device.read_redundant_copies(blocks, |mut block| {
            tree.decrypt_node(id, &pointer, &mut block)
        })?;
        self.damage.has_lost_node |= copies.valid.is_none();
        self.repair_copies("a node of the tree", copies)?;
        if id.level > 1 {
            stack.extend(view.follow_pointer(id, &pointer)?.stored_children(id).rev());
        }
        Ok(())
    }

    /// Reports the invalid `copies` of `what`, and rewrites them from the valid one if the engine is writable.
    fn repair_copies(&mut self, what: &'static str, copies: RedundantCopies) -> Result<()> {
        for (block, defect) in copies.invalid {
            self.record_bad_copy(what, defect);
            if let Some(valid) = copies.valid.filter(|_| self.engine.is_writable()) {
                self.engine.context.device.write_node(block, &valid)?;
            }
        }
        Ok(())
    }

    fn record_bad_copy(&mut self, what: &'static str, defect: Defect) {
        self.engine.events().report_bad_copy(what, defect);
        match defect {
            Defect::Corrupt => self.damage.corrupt_copies += 1,
            Defect::Unreadable => self.damage.unreadable_copies += 1,
        }
    }
}
