//! Starting an engine on a committed state. Every open takes this path, after a crash or not.

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use arc_swap::ArcSwap;
use parking_lot::RwLock;
use sluicebox_format::geometry::HEADER_COPIES;
use sluicebox_format::header::copies::HeaderCopy;
use sluicebox_format::header::{Digest, Header};

use super::{Engine, HeaderState};
use crate::allocator::Allocator;
use crate::checkpoint::CheckpointJob;
use crate::committer::{CommitState, Committer};
use crate::context::ImageContext;
use crate::counter::BoundCounter;
use crate::error::{Error, Result};
use crate::image::ImageSource;
use crate::io_options::IoOptions;
use crate::journal::chain::RecordChain;
use crate::journal::ring::{RecordRing, StoredRecord};
use crate::journal::space::{JournalPosition, JournalSpace};
use crate::memtable::Memtable;
use crate::page_cache::DropBehind;
use crate::placement::SequentialDetector;
use crate::tree::Tree;
use crate::write_tracker::DirtyNuggetTracker;

/// The state of an image that an engine starts from.
pub struct CommittedState {
    /// The header to continue with.
    pub header: Header,
    /// The stored form of `header`. Recovery writes it if the image does not have it.
    pub header_copy: HeaderCopy,
    /// The digest of the copy in the image that `header` was derived from.
    pub source_header_digest: Digest,
    /// From the tail to the last commit. Empty only for an image that is being formatted.
    pub records: Vec<StoredRecord>,
    /// Whether `records` are followed by a record that did not reach its commit point.
    pub has_uncommitted_record: bool,
    /// Whether the last of `records` is complete, but a crash kept it from the counter.
    pub is_past_counter: bool,
}

impl Engine {
    /// Replays `state` in memory. It writes nothing. `counter_value` is the counter's count, if one was read.
    pub fn open_read_only(
        source: &ImageSource,
        state: &CommittedState,
        counter_value: Option<u64>,
    ) -> Result<Self> {
        let engine = Self::new(source, state, None, counter_value);
        engine.replay_records(&state.records)?;
        Ok(engine)
    }

    /// Replays `state`, completes or discards an interrupted commit, and empties the journal into the tree.
    ///
    /// Each record that this writes moves the tail, so no number of crashes during recovery can fill the ring.
    pub fn recover(
        source: &ImageSource,
        state: &CommittedState,
        mut counter: BoundCounter,
    ) -> Result<Self> {
        counter.set_shares(&state.header.shares);
        let engine = Self::new(source, state, Some(counter), None);
        engine.replay_records(&state.records)?;
        engine.resolve_last_commit(state)?;
        engine.reserve_journal()?;

        // The checkpoint's records name the new header, so `drain_journal` runs between the writes of the two copies.
        let [first_copy, second_copy] = source.get_header_write_order(state.source_header_digest);
        engine.write_header_if_stale(source, state, first_copy)?;
        engine.prefetch_journal(&state.records);
        engine.drain_journal()?;
        engine.write_header_if_stale(source, state, second_copy)?;

        engine.punch_freed_extents(&state.records)?;
        Ok(engine)
    }

    /// Creates an engine with an empty memtable above the last checkpoint of `state`.
    fn new(
        source: &ImageSource,
        state: &CommittedState,
        counter: Option<BoundCounter>,
        counter_value: Option<u64>,
    ) -> Self {
        let context = Arc::new(ImageContext::new(
            source.storage.clone(),
            &state.header,
            source.platform.clone(),
        ));
        let chain = RecordChain::resume(&state.records);
        let live_records = chain.checkpoint.tail..state.records.last().map_or(0, |last| last.end);
        // `recover` commits before it returns, so the counter then confirms the last record.
        let is_counter_confirmed =
            counter.is_some() || (counter_value.is_some() && !state.is_past_counter);
        Self {
            header: ArcSwap::from_pointee(HeaderState {
                header: state.header.clone(),
                copy: state.header_copy.clone(),
            }),
            tree: Tree::new(context.clone(), chain.checkpoint.roots, source.cache_bytes),
            memtable: Memtable::new(chain.checkpoint.cipher_usage.clone()),
            allocator: Allocator::new(context.clone(), state.header.public.preallocated),
            journal_space: JournalSpace::new(context.geometry().journal_config, live_records),
            checkpoint: RwLock::default(),
            sequential_detector: SequentialDetector::default(),
            drop_behind: DropBehind::default(),
            write_tracker: DirtyNuggetTracker::default(),
            is_writable: AtomicBool::new(counter.is_some()),
            committer: Committer::new(
                chain,
                is_counter_confirmed,
                counter,
                counter_value.unwrap_or(0),
            ),
            context,
        }
    }

    /// Rebuilds the memtable from `records`. An interrupted checkpoint is set up to run again.
    fn replay_records(&self, records: &[StoredRecord]) -> Result<()> {
        let mut job = self.checkpoint.write();
        let mut state = self.committer.lock();
        for StoredRecord { reference, record, .. } in records {
            if record.layer != state.chain.layer {
                if job.is_some() {
                    return Err(Error::Damaged(format!(
                        "the journal holds more than two layers: commit {} begins a third",
                        record.sequence
                    )));
                }
                let end = JournalPosition { records: reference.position, data: 0 };
                let layer = self.freeze_layer(&mut state, &mut self.memtable.block_writers(), end);
                *job = Some(CheckpointJob::new(layer));
                state.chain.layer = record.layer;
            }
            record.changes.iter().for_each(|change| self.memtable.replay_change(change));
            state.layer_allocation_delta.merge(&record.allocation_delta);
            self.memtable.add_cipher_usage(&record.allocation_delta.cipher_usage);
        }
        Ok(())
    }

    /// Makes the last record of `state` durable, the newest in the image, and the one that the counter names.
    fn resolve_last_commit(&self, state: &CommittedState) -> Result<()> {
        let ring = RecordRing::new(&self.context, IoOptions::BLOCKING);
        if state.has_uncommitted_record {
            // Otherwise a later adoption could accept it after its blocks have been reused.
            ring.erase_pair(self.journal_space.head().records)?;
        }
        if let Some(last) = state.records.last() {
            // The record may never have been synced, so one of its copies may be torn.
            ring.repair_record(last)?;
        }
        self.context.device.sync()?;
        if state.is_past_counter {
            tracing::info!("completing the commit that a crash interrupted");
            let CommitState { chain, .. } = &*self.committer.lock();
            self.committer.lock_counter()?.advance(chain.sequence, chain.last)?;
        }
        Ok(())
    }

    /// Renews the journal's host space, which a sparse copy of the image has lost. A full host is not an error.
    fn reserve_journal(&self) -> Result<()> {
        match self.context.device.reserve(self.context.geometry().journal_bytes()) {
            Err(Error::NoSpace) => Ok(()),
            result => result.map(drop),
        }
    }

    /// Writes the header of `state` to copy number `index`, unless that copy already has it.
    fn write_header_if_stale(
        &self,
        source: &ImageSource,
        state: &CommittedState,
        index: usize,
    ) -> Result<()> {
        let stored_digest = source.header_digests[index];
        if stored_digest == Some(state.header_copy.digest) {
            return Ok(());
        }
        if !state.records.is_empty() && stored_digest != Some(state.source_header_digest) {
            tracing::warn!(
                "one copy of the header is damaged or out of date, and is being replaced"
            );
        }
        self.context.device.write_header(HEADER_COPIES[index], &state.header_copy, None)
    }

    /// Reads the data ring ahead. The checkpoint reads it in nugget order, which is random access.
    fn prefetch_journal(&self, records: &[StoredRecord]) {
        let locations = records
            .iter()
            .flat_map(|stored| &stored.record.changes)
            .flat_map(|change| &change.flake_locations);
        self.context.prefetch_journal_blocks(locations.map(|location| location.block));
    }

    /// Releases the host space of the extents that `records` freed. A crash may have prevented that.
    fn punch_freed_extents(&self, records: &[StoredRecord]) -> Result<()> {
        let extents = records.iter().flat_map(|StoredRecord { record, .. }| {
            let previous_extents =
                record.changes.iter().filter_map(|change| change.nugget_location.previous_extent);
            record.allocation_delta.extents.keys().copied().chain(previous_extents)
        });
        self.allocator.punch_after_recovery(&self.tree, extents.collect())
    }
}
