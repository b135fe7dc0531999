//! The write path: lock a shard, admit the batch, encrypt and store its flakes, and publish it.
//!
//! A batch changes several nuggets of one shard atomically: all of them are in one transaction, or none.
//! Its flakes go to blocks that no state needs, so nothing is visible until it is published.

use sluicebox_format::cipher_usage::CipherUsage;
use sluicebox_format::header::region::{NuggetMap, locate_expansions};
use sluicebox_format::keys::keycount::KeycountStore;
use sluicebox_format::keys::keyring::Expansion;
use sluicebox_format::record::{FlakeLocation, NuggetChange};
use sluicebox_format::units::{FlakeSet, NuggetIndex, split_into_runs, to_byte_range};

use super::Engine;
use crate::allocator::{AllocatedExtent, AllocationKind, RetiredExtent};
use crate::error::{Error, Result};
use crate::io_options::IoOptions;
use crate::journal::space::{DataReservation, JournalCost};
use crate::lookup::NuggetState;
use crate::maintenance::MaintenanceTask::RetryDeferredNuggets;
use crate::maintenance::WriteError;
use crate::memtable::ShardWriteState;
use crate::memtable::delta::NuggetAllocation;
use crate::placement::{Placement, WritePlan, WriteRequest, choose_placement};
use crate::replica::{Expansions, ReplicaSet, ReplicaView};

/// New flakes for one replica of a nugget.
#[derive(Clone, Copy)]
pub struct ReplicaWrite<'a> {
    /// The destination, with the cipher and key to use.
    pub replica: ReplicaView<'a>,
    /// The flakes to write.
    pub flakes: FlakeSet,
    /// The subset of `flakes` that has no valid plaintext, and must keep failing authentication.
    pub lost_flakes: FlakeSet,
    /// Whether the nugget should move to another extent. `flakes` must then cover all written flakes.
    pub relocate: bool,
}

impl<'a> ReplicaWrite<'a> {
    /// An ordinary write of `flakes` to `replica`.
    pub fn new(replica: ReplicaView<'a>, flakes: FlakeSet) -> Self {
        Self { replica, flakes, lost_flakes: FlakeSet::NONE, relocate: false }
    }

    fn has_expansions(&self) -> bool {
        self.replica.encryption_params.cipher.expansion() > 0
    }

    fn to_request(self, index: u32) -> WriteRequest {
        WriteRequest {
            nugget: self.replica.nugget_map.nugget(index),
            new_flakes: self.flakes,
            cipher: self.replica.encryption_params.encode_cipher(),
            zeroed_flakes: FlakeSet::NONE,
            provision: true,
            relocate: self.relocate,
        }
    }

    /// Returns the writes to both copies of the expansion area that this write needs, each with its
    /// index in that area and its first position.
    fn get_expansion_writes(self, index: u32) -> impl Iterator<Item = (Self, u32, usize)> {
        let area = self.replica.expansion_area().filter(|_| self.has_expansions());
        area.into_iter().flat_map(ReplicaSet::replicas).map(move |replica| {
            let (covering, (area_index, first)) =
                (Expansions::get_covering_flakes(self.flakes), locate_expansions(index));
            let positions = first + covering.start..first + covering.end;
            (Self::new(replica, FlakeSet::range(positions.clone())), area_index, positions.start)
        })
    }
}

impl Engine {
    /// Runs `write` under the lock of the shard for `index`, an index into any nugget map.
    ///
    /// If `write` needs maintenance, this releases the lock, which commits need, does that work, and
    /// calls `write` again. With [`IoOptions::NONBLOCKING`] it fails with [`Error::WouldBlock`] instead.
    pub fn write_with_retry<T>(
        &self,
        index: u32,
        options: IoOptions,
        mut write: impl FnMut(&mut ShardWriter<'_>) -> Result<T, WriteError>,
    ) -> Result<T> {
        if !options.may_block && self.context.device.is_congested() {
            return Err(Error::WouldBlock);
        }
        let mut has_retried_deferred = false;
        loop {
            let mut shard = self.memtable.lock_shard(NuggetIndex(index), options)?;
            self.check_writable()?;
            let result = write(&mut ShardWriter { engine: self, shard: &mut shard, index });
            drop(shard);
            match result {
                Ok(value) => return Ok(value),
                Err(WriteError::Failed(error)) => return Err(error),
                Err(WriteError::NeedsMaintenance(_)) if !options.may_block => {
                    return Err(Error::WouldBlock);
                }
                Err(WriteError::NeedsMaintenance(RetryDeferredNuggets)) if has_retried_deferred => {
                    let cause = "all spare extents are retained for nuggets with unreadable blocks";
                    return Err(Error::Unreadable(cause.into()));
                }
                Err(WriteError::NeedsMaintenance(task)) => {
                    has_retried_deferred |= task == RetryDeferredNuggets;
                    self.run_maintenance_task(task)?;
                }
            }
        }
    }
}

/// Writes the nuggets at one index of a region's replicas, under their shard's lock.
pub struct ShardWriter<'a> {
    engine: &'a Engine,
    shard: &'a mut ShardWriteState,
    index: u32,
}

impl ShardWriter<'_> {
    /// Applies `writes`, which is `[main, mirror]`, atomically. `buffer` has the plaintext from position `first` on.
    ///
    /// `buffer` is encrypted in place, but only after the last point at which a retry can be needed.
    pub fn write_batch(
        &mut self,
        writes: [Option<ReplicaWrite<'_>>; 2],
        first: usize,
        buffer: &mut [u8],
        options: IoOptions,
    ) -> Result<(), WriteError> {
        let (engine, index) = (self.engine, self.index);
        let writes = writes.map(|write| write.filter(|write| !write.flakes.is_empty()));

        // 1. Read the expansions that share a flake with the new ones.
        let read_expansions =
            |write: Option<ReplicaWrite<'_>>| match write.filter(ReplicaWrite::has_expansions) {
                Some(write) => engine.read_expansions(write.replica, index, options),
                None => Ok(Expansions::default()),
            };
        let (main_expansions, mirror_expansions) =
            (read_expansions(writes[0])?, read_expansions(writes[1])?);

        // 2. Choose the blocks, and reserve extents and journal space.
        let requests = writes.iter().flatten().flat_map(|write| {
            let expansion_requests =
                write.get_expansion_writes(index).map(|(write, index, _)| write.to_request(index));
            std::iter::once(write.to_request(index)).chain(expansion_requests)
        });
        let mut batch = Batch::admit(engine, requests, options)?;

        // 3. Encrypt, and write the ciphertext to the page cache. The mirror gets a copy of the plaintext.
        let keycounts = &mut self.shard.keycounts;
        if let Some(write) = writes[1] {
            batch.store_replica(
                write,
                index,
                first,
                &mut buffer.to_vec(),
                mirror_expansions,
                keycounts,
            )?;
        }
        if let Some(write) = writes[0] {
            batch.store_replica(write, index, first, buffer, main_expansions, keycounts)?;
        }

        // 4. Make the flakes visible, and add them to the open transaction.
        batch.publish(self.shard);
        Ok(())
    }

    /// Atomically makes `flakes` read as zeros in each of `nugget_maps`, in that order.
    /// With `provision` each nugget keeps or gets an extent; without it an empty nugget gives its extent up.
    pub fn zero_flakes<'a>(
        &mut self,
        nugget_maps: impl IntoIterator<Item = &'a NuggetMap>,
        flakes: FlakeSet,
        provision: bool,
    ) -> Result<(), WriteError> {
        let requests = nugget_maps.into_iter().map(|nugget_map| {
            WriteRequest::for_zeroing(nugget_map.nugget(self.index), flakes, provision)
        });
        Batch::admit(self.engine, requests, IoOptions::BLOCKING)?.publish(self.shard);
        Ok(())
    }
}

/// An admitted change to one nugget.
struct BatchItem {
    request: WriteRequest,
    before: NuggetState,
    plan: WritePlan,
    new_extent: Option<AllocatedExtent>,
    /// Whether the extent is evicted from the page cache after the commit.
    should_evict: bool,
    cipher_usage_delta: CipherUsage,
    /// The index of the item's first block in the batch's `DataReservation`.
    reservation_index: usize,
    locations: Vec<FlakeLocation>,
}

/// Changes that have their extents and journal space. Dropping it unpublished frees the extents.
struct Batch<'a> {
    engine: &'a Engine,
    items: Vec<BatchItem>,
    reservation: DataReservation,
}

impl<'a> Batch<'a> {
    /// Plans `requests`, and reserves all that their commit needs. The caller holds their shard's lock.
    fn admit(
        engine: &'a Engine,
        requests: impl IntoIterator<Item = WriteRequest>,
        options: IoOptions,
    ) -> Result<Self, WriteError> {
        let mut batch = Self { engine, items: Vec::new(), reservation: DataReservation::default() };
        let (lookup, mut cost) = (engine.lookup(options), JournalCost::default());
        for request in requests {
            let (nugget, flake_count) = (request.nugget, request.new_flakes.len());
            engine.write_tracker.admit_write(nugget).map_err(WriteError::NeedsMaintenance)?;
            let before = lookup.get_state(nugget)?;
            let old_location = before.allocation.location;
            let replaced_flakes =
                (request.new_flakes | request.zeroed_flakes) & old_location.written;
            let mut cipher_usage_delta = lookup.count_removed_flakes(nugget, replaced_flakes)?;
            cipher_usage_delta.add(request.cipher, flake_count as i64);
            if !before.is_active
                && let Some(extent) = old_location.extent
            {
                engine.allocator.prepare_change(&engine.tree, nugget, extent, options)?;
            }

            let is_sequential = engine.sequential_detector.is_sequential(&request);
            let (plan, new_extent) =
                batch.plan_request(&request, &before.allocation, is_sequential, options)?;
            if flake_count == 0 && plan.after.location == old_location {
                continue;
            }
            let should_evict = match plan.placement {
                // A client fills unallocated space, as in an import. Its large requests may arrive out of order.
                Placement::FirstExtent => {
                    options.is_foreground && (is_sequential || request.new_flakes == FlakeSet::ALL)
                }
                // A background task rewrites the nugget.
                Placement::Relocate => request.relocate && engine.drop_behind.should_evict_next(),
                _ => false,
            };

            let reservation_index = cost.data_blocks;
            cost.record_bytes += NuggetChange::max_encoded_size(flake_count);
            cost.written_flakes += flake_count;
            cost.data_blocks += if plan.placement == Placement::Journal { flake_count } else { 0 };
            cost.new_nuggets += usize::from(!before.is_active);
            let locations = Vec::with_capacity(flake_count);
            batch.items.push(BatchItem {
                request,
                before,
                plan,
                new_extent,
                should_evict,
                cipher_usage_delta,
                reservation_index,
                locations,
            });
        }
        if !batch.items.is_empty() {
            batch.reservation =
                engine.journal_space.reserve(&cost).map_err(WriteError::NeedsMaintenance)?;
        }
        Ok(batch)
    }

    /// Chooses the placement of `request`, and allocates the extent that it needs.
    fn plan_request(
        &self,
        request: &WriteRequest,
        before: &NuggetAllocation,
        is_sequential: bool,
        options: IoOptions,
    ) -> Result<(WritePlan, Option<AllocatedExtent>), WriteError> {
        let Engine { allocator, tree, context, .. } = self.engine;
        let allocate =
            |kind| allocator.allocate(tree, request.nugget, kind, request.new_flakes, options);
        let (placement, new_extent) = match choose_placement(request, before, is_sequential) {
            Placement::FirstExtent => {
                (Placement::FirstExtent, Some(allocate(AllocationKind::First)?))
            }
            Placement::Relocate => match allocate(AllocationKind::Replacement) {
                Err(
                    WriteError::Failed(Error::NoSpace)
                    | WriteError::NeedsMaintenance(RetryDeferredNuggets),
                ) => (Placement::Journal, None),
                result => (Placement::Relocate, Some(result?)),
            },
            placement => (placement, None),
        };
        if placement == Placement::Journal
            && allocator.is_erasing()
            && let Some(extent) = before.location.extent
        {
            // These blocks become reserved without being overwritten, so the secure erase will skip them.
            context.erase_blocks(extent, request.new_flakes - before.reserved_blocks())?;
        }
        Ok((
            WritePlan::new(
                request,
                before,
                placement,
                new_extent.map(|allocated| allocated.extent),
            ),
            new_extent,
        ))
    }

    /// Stores the flakes of `write`, and then its updated `expansions` in both copies of the expansion area.
    fn store_replica(
        &mut self,
        write: ReplicaWrite<'_>,
        index: u32,
        first: usize,
        buffer: &mut [u8],
        mut expansions: Expansions,
        keycounts: &mut KeycountStore,
    ) -> Result<()> {
        self.encrypt_and_store(write, index, first, buffer, &mut expansions.0, keycounts)?;
        for (area_write, area_index, area_first) in write.get_expansion_writes(index) {
            let mut plaintext = expansions.encode(Expansions::get_covering_flakes(write.flakes));
            self.encrypt_and_store(
                area_write,
                area_index,
                area_first,
                &mut plaintext,
                &mut [],
                keycounts,
            )?;
        }
        Ok(())
    }

    /// Encrypts the flakes of `write` in `buffer`, which starts at position `first`, and writes them to their planned blocks.
    fn encrypt_and_store(
        &mut self,
        write: ReplicaWrite<'_>,
        index: u32,
        first: usize,
        buffer: &mut [u8],
        expansions: &mut [Expansion],
        keycounts: &mut KeycountStore,
    ) -> Result<()> {
        let Engine { context, allocator, .. } = self.engine;
        let (geometry, nugget) = (context.geometry(), write.replica.nugget_map.nugget(index));
        let item = self
            .items
            .iter_mut()
            .find(|item| item.request.nugget == nugget)
            .expect("only admitted nuggets are stored");
        let extent_start = geometry.locate_extent(
            item.plan.after.location.extent.expect("a nugget with flakes has an extent"),
        );
        for run in write.flakes.runs() {
            let bytes = &mut buffer[to_byte_range(run.start - first..run.end - first)];
            let expansions = expansions.get_mut(run.clone()).unwrap_or_default();
            let metadata = context.keyring.seal_flakes(
                write.replica.encryption_params,
                keycounts,
                nugget.flake(run.start),
                bytes,
                expansions,
            );

            let stored_count = item.locations.len();
            item.locations.extend(metadata.iter().enumerate().map(|(offset, &metadata)| {
                FlakeLocation {
                    entry: if write.lost_flakes.contains(run.start + offset) {
                        metadata.invalidated()
                    } else {
                        metadata
                    },
                    block: if item.plan.placement == Placement::Journal {
                        geometry.locate_journal_block(
                            self.reservation
                                .get_position(item.reservation_index + stored_count + offset),
                        )
                    } else {
                        extent_start.add_blocks(run.start + offset)
                    },
                }
            }));
            let locations = &item.locations[stored_count..];
            for contiguous in split_into_runs(locations, |earlier, later| {
                earlier.block.add_blocks(1) == later.block
            }) {
                // A secure erase relies on this write to replace the old contents, so a failure restarts it.
                context
                    .device
                    .write(locations[contiguous.start].block, &bytes[to_byte_range(contiguous)])
                    .inspect_err(|_| allocator.set_erasing(false))?;
            }
        }
        Ok(())
    }

    /// Makes the changes visible, and adds them to the open transaction of `shard`.
    fn publish(mut self, shard: &mut ShardWriteState) {
        let engine = self.engine;
        for item in self.items.drain(..) {
            let WriteRequest { nugget, new_flakes, .. } = item.request;
            assert_eq!(item.locations.len(), new_flakes.len());
            item.record_allocation(engine, shard);
            let present_flakes = engine.memtable.publish_change(
                shard,
                nugget,
                item.plan.after,
                new_flakes,
                &item.locations,
            );
            engine.sequential_detector.record_write(nugget, new_flakes, present_flakes);
        }
    }
}

impl Drop for Batch<'_> {
    fn drop(&mut self) {
        for allocated in self.items.drain(..).filter_map(|item| item.new_extent) {
            self.engine.allocator.cancel_allocation(allocated);
        }
    }
}

impl BatchItem {
    /// Adds the item's changes in cipher usage and extents to the transaction of `shard`, and to the totals.
    fn record_allocation(&self, engine: &Engine, shard: &mut ShardWriteState) {
        if self.cipher_usage_delta != CipherUsage::default() {
            shard.allocation_delta.cipher_usage += &self.cipher_usage_delta;
            engine.memtable.add_cipher_usage(&self.cipher_usage_delta);
        }
        if let Some(AllocatedExtent { extent, .. }) = self.new_extent {
            shard.allocation_delta.extents.insert(extent, true);
            if self.should_evict {
                shard.evictions.push(extent);
            }
        }
        let (before, after) = (self.before.allocation.location, self.plan.after.location);
        let retired = self.plan.retired_extents.iter().flatten();
        for &extent in retired.clone() {
            shard.allocation_delta.extents.insert(extent, false);
            shard.retired_extents.push(RetiredExtent {
                extent,
                is_trimmed: after.extent.is_none(),
                is_frozen: self.before.is_frozen,
            });
        }
        let previous_extent_delta = isize::from(after.previous_extent.is_some())
            - isize::from(before.previous_extent.is_some());
        engine.allocator.record_change(self.new_extent, retired.count(), previous_extent_delta);
    }
}
