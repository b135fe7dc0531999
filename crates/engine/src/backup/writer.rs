//! Building the next state of a backup image beside the committed one.
//!
//! A changed nugget gets an extent that the committed state does not use, and each changed node its
//! other slot. Nothing refers to either, so they can be rewritten freely until one record commits them.

use std::sync::Arc;

use roaring::RoaringBitmap;
use sluicebox_block::Storage;
use sluicebox_format::Platform;
use sluicebox_format::backup_version::BackupVersion;
use sluicebox_format::cipher_usage::CipherUsage;
use sluicebox_format::geometry::{Geometry, HEADER_COPIES};
use sluicebox_format::header::Header;
use sluicebox_format::header::copies::HeaderCopy;
use sluicebox_format::keys::keycount::KeycountStore;
use sluicebox_format::keys::keyring::EncryptionParams;
use sluicebox_format::node::{EXTENTS_PER_PAGE, NodeId, Page, Pointer, TreeKind};
use sluicebox_format::record::{AllocationDelta, CheckpointState, RecordRef};
use sluicebox_format::units::{ExtentIndex, FLAKE_SIZE, FlakeSet, NuggetIndex, to_byte_range};

use super::nugget::{BackupNugget, EncryptedNugget, NuggetContents};
use crate::context::ImageContext;
use crate::device::Device;
use crate::error::{Error, Result};
use crate::io_options::IoOptions;
use crate::journal::chain::{RecordBody, RecordChain};
use crate::journal::ring::{Durability, RecordRing, StoredRecord};
use crate::page_cache::{EvictionQueue, merge_adjacent};
use crate::tree::update::{LostNodePolicy, TreeUpdate};
use crate::tree::{Node, Tree, TreeSummary};

const OPTIONS: IoOptions = IoOptions::VERIFY;
const NODE_CACHE_BYTES: usize = 2 << 20;
/// The most changed inner nodes that stay in memory.
const MAX_DIRTY_NODES: usize = 256;
/// Write-back starts after this many copied bytes, and they are synced and evicted after `SYNC_BYTES`.
/// If a backup filled the page cache with dirty pages, the kernel would throttle the volume's writers too.
const WRITEBACK_BYTES: u64 = 4 << 20;
const SYNC_BYTES: u64 = 128 << 20;

/// The committed state of a backup that is about to be updated. All of it is in its tree.
pub struct PreviousBackup {
    /// The dimensions of the backup image.
    pub geometry: Geometry,
    /// Its only live record.
    pub last_record: StoredRecord,
    /// The indices of the header copies, in the order in which they can be overwritten.
    pub header_write_order: [usize; 2],
}

/// Writes nuggets to a backup image. If it is dropped before [`commit`](Self::commit), the image keeps its previous state.
pub struct BackupWriter {
    storage: Arc<dyn Storage>,
    /// Has the keys of the current round, even if the volume's change.
    context: Arc<ImageContext>,
    committed_tree: Tree,
    update: TreeUpdate,
    previous_record: RecordRef,
    record_position: u64,
    header_write_order: [usize; 2],
    /// Whether the new record may be in the image, so that the extents of both states must be kept.
    is_committing: bool,
    /// Every lower extent belongs to the committed state or the new one, or is in `freed_extents`.
    next_extent: u32,
    freed_extents: RoaringBitmap,
    keycounts: KeycountStore,
    evictions: EvictionQueue,
    copied_bytes: u64,
    copied_bytes_at_writeback: u64,
    copied_bytes_at_eviction: u64,
}

impl BackupWriter {
    /// Starts an update of `previous` in `storage`, or a full backup that overwrites `storage`.
    pub fn new(
        storage: Arc<dyn Storage>,
        header: &Header,
        previous: Option<PreviousBackup>,
        platform: Arc<dyn Platform>,
    ) -> Result<Self> {
        let context = Arc::new(ImageContext::new(storage.clone(), header, platform));
        let (roots, previous_record, record_position, header_write_order) = match previous {
            Some(PreviousBackup { geometry, last_record: last, header_write_order }) => {
                context.set_geometry(geometry);
                // An interrupted update may have left a record here, which must never become valid.
                RecordRing::new(&context, OPTIONS).erase_pair(last.end)?;
                context.device.sync()?;
                (last.record.checkpoint_state.roots, last.reference, last.end, header_write_order)
            }
            None => {
                initialize_image(&storage, &context, header)?;
                (CheckpointState::empty().roots, RecordRef::default(), 0, [0, 1])
            }
        };
        let mut update = TreeUpdate::new(LostNodePolicy::Fail);
        // `commit` computes the free map from scratch.
        update.set_pointer(NodeId::root(TreeKind::FreeMap), Pointer::empty());
        let writer = Self {
            committed_tree: Tree::new(context.clone(), roots, NODE_CACHE_BYTES),
            storage,
            context,
            update,
            previous_record,
            record_position,
            header_write_order,
            is_committing: false,
            next_extent: 0,
            freed_extents: RoaringBitmap::new(),
            keycounts: KeycountStore::default(),
            evictions: EvictionQueue::default(),
            copied_bytes: 0,
            copied_bytes_at_writeback: 0,
            copied_bytes_at_eviction: 0,
        };
        writer.set_header(header).map(|()| writer)
    }

    /// Switches to the keys of `header`, and grows the image to its geometry.
    pub fn set_header(&self, header: &Header) -> Result<()> {
        self.context.keyring.replace_keys(header.keys(), header.secrets.metadata_generation);
        self.grow_image(header.public.geometry)
    }

    fn grow_image(&self, minimum: Geometry) -> Result<()> {
        let current = self.context.geometry();
        let geometry = Geometry {
            nugget_count: current.nugget_count.max(minimum.nugget_count),
            extent_count: current.extent_count.max(minimum.extent_count),
            ..minimum
        };
        if self.storage.length()? < geometry.image_length() {
            self.storage.resize(geometry.image_length())?;
        }
        self.context.set_geometry(geometry);
        Ok(())
    }

    pub(crate) fn context(&self) -> &ImageContext {
        &self.context
    }

    /// The bytes of flakes written so far.
    pub fn copied_bytes(&self) -> u64 {
        self.copied_bytes
    }

    /// How many updates the backup has had, this one included. Zero for a full backup.
    pub fn update_count(&self) -> u64 {
        self.record_position
    }

    /// Returns the first nugget from `start` on that the committed state has.
    pub fn find_committed_nugget(&self, start: NuggetIndex) -> Result<Option<NuggetIndex>> {
        self.committed_tree
            .view(OPTIONS)
            .find_allocated(start..NuggetIndex(self.context.geometry().nugget_count))
    }

    /// Returns `nugget` as the new state has it.
    pub fn get_nugget(&self, nugget: NuggetIndex) -> Result<BackupNugget> {
        self.load_nugget(
            nugget,
            self.update.get_pointer(&self.committed_tree.view(OPTIONS), NodeId::leaf(nugget))?,
        )
    }

    /// Returns `nugget` as the committed state has it.
    pub fn get_committed_nugget(&self, nugget: NuggetIndex) -> Result<BackupNugget> {
        self.load_nugget(
            nugget,
            self.committed_tree.view(OPTIONS).get_pointer(NodeId::leaf(nugget))?,
        )
    }

    fn load_nugget(&self, nugget: NuggetIndex, pointer: Pointer) -> Result<BackupNugget> {
        let (view, id) = (self.committed_tree.view(OPTIONS), NodeId::leaf(nugget));
        let committed = view.get_pointer(id)?;
        if committed == Pointer::lost() {
            return Err(Error::lost_node());
        } else if committed == Pointer::unreadable() {
            return Err(Error::unreadable_node());
        }
        let contents = match view.follow_pointer(id, &pointer)? {
            Node::Present(leaf) => {
                NuggetContents { written: pointer.written(), leaf: Page::clone(&leaf) }
            }
            Node::Empty | Node::Lost | Node::Unreadable => NuggetContents::EMPTY,
        };
        let uncommitted_extent =
            pointer.extent().filter(|&extent| Some(extent) != committed.extent());
        Ok(BackupNugget { pointer, contents, uncommitted_extent })
    }

    /// Encrypts `flakes` of `buffer.plaintext` with new keycounts, and makes them part of `buffer`'s contents.
    /// The cipher of `encryption_params` must have no expansion.
    pub fn encrypt_flakes(
        &mut self,
        nugget: NuggetIndex,
        flakes: FlakeSet,
        encryption_params: EncryptionParams,
        buffer: &mut EncryptedNugget,
    ) {
        for position in flakes.iter() {
            let bytes = to_byte_range(position..position + 1);
            let flake = &mut buffer.ciphertext[bytes.clone()];
            flake.copy_from_slice(&buffer.plaintext[bytes]);
            let metadata = self.context.keyring.seal_flakes(
                encryption_params,
                &mut self.keycounts,
                nugget.flake(position),
                flake,
                &mut [],
            );
            buffer.contents.set_flake(position, metadata[0]);
        }
    }

    /// Replaces `old` with `new`, which must have the ciphertext of the flakes that `old` lacks.
    pub fn write_nugget(
        &mut self,
        nugget: NuggetIndex,
        old: &BackupNugget,
        new: &EncryptedNugget,
    ) -> Result<()> {
        let contents = &new.contents;
        if contents.written.is_empty() {
            return self.remove_nugget(nugget, old);
        } else if old.has_contents(contents) {
            return Ok(());
        }
        let extent = old.uncommitted_extent.map_or_else(|| self.allocate_extent(), Ok)?;
        let first_block = self.context.geometry().locate_extent(extent);
        let flakes =
            (old.get_missing_flakes(contents) | new.padding_flakes) & contents.stored_flakes();
        for run in flakes.runs() {
            self.context
                .device
                .write(first_block.add_blocks(run.start), &new.ciphertext[to_byte_range(run)])?;
        }
        self.copied_bytes += (flakes.len() * FLAKE_SIZE) as u64;
        self.evictions.push(extent);
        let (view, leaf) = (self.committed_tree.view(OPTIONS), contents.leaf.clone());
        let pointer = self.update.write_leaf(
            &view,
            nugget,
            &Pointer::empty(),
            extent,
            contents.written,
            leaf,
        )?;
        self.set_leaf_pointer(nugget, pointer)
    }

    /// Removes `nugget`, whose state is `old`.
    pub fn remove_nugget(&mut self, nugget: NuggetIndex, old: &BackupNugget) -> Result<()> {
        if old.has_contents(&NuggetContents::EMPTY) {
            return Ok(());
        }
        self.freed_extents.extend(old.uncommitted_extent.map(|extent| extent.0));
        self.set_leaf_pointer(nugget, Pointer::empty())
    }

    /// Rewrites both copies of every node above `nugget`, whose state is `current`. That repairs a bad copy.
    pub fn rewrite_ancestors(&mut self, nugget: NuggetIndex, current: &BackupNugget) -> Result<()> {
        self.set_leaf_pointer(nugget, current.pointer)
    }

    fn set_leaf_pointer(&mut self, nugget: NuggetIndex, pointer: Pointer) -> Result<()> {
        self.update.set_pointer(NodeId::leaf(nugget), pointer);
        // The new tree is never installed, so this list would only grow.
        self.update.replaced.clear();
        if self.update.dirty_node_count() > MAX_DIRTY_NODES {
            self.update.write_dirty_nodes(&self.committed_tree.view(OPTIONS))?;
        }
        Ok(())
    }

    /// Returns the lowest extent that neither state uses. So both together need at most two for each nugget.
    fn allocate_extent(&mut self) -> Result<ExtentIndex> {
        if let Some(extent) = self.freed_extents.min() {
            self.freed_extents.remove(extent);
            return Ok(ExtentIndex(extent));
        }
        let view = self.committed_tree.view(OPTIONS);
        loop {
            let page_index = self.next_extent / EXTENTS_PER_PAGE;
            let (page, end) =
                (view.get_free_map_page(page_index)?, (page_index + 1) * EXTENTS_PER_PAGE);
            let free = (self.next_extent..end)
                .map(ExtentIndex)
                .find(|&extent| !page.is_extent_used(extent));
            self.next_extent = free.map_or(end, |extent| extent.0 + 1);
            if let Some(extent) = free {
                self.grow_image(Geometry {
                    extent_count: self.next_extent,
                    ..self.context.geometry()
                })?;
                return Ok(extent);
            }
        }
    }

    /// Starts write-back or evicts, if enough was copied. It syncs only if `may_wait`.
    pub fn limit_dirty_pages(&mut self, may_wait: bool) -> Result<()> {
        if self.copied_bytes - self.copied_bytes_at_eviction >= SYNC_BYTES {
            if may_wait { self.sync_and_evict()? } else { self.evict_copied() }
        } else if self.copied_bytes - self.copied_bytes_at_writeback >= WRITEBACK_BYTES {
            self.context.device.start_writeback();
            self.copied_bytes_at_writeback = self.copied_bytes;
        }
        Ok(())
    }

    /// Makes all writes so far durable, and evicts them from the page cache.
    pub fn sync_and_evict(&mut self) -> Result<()> {
        self.context.device.sync().map(|()| self.evict_copied())
    }

    fn evict_copied(&mut self) {
        self.evictions.evict(&self.context);
        self.copied_bytes_at_eviction = self.copied_bytes;
    }

    /// Commits the new state with `header` and `version`, in the order of a header update.
    /// Returns the cipher usage of the backup.
    pub fn commit(&mut self, mut header: Header, version: BackupVersion) -> Result<CipherUsage> {
        let context = self.context.clone();
        let (device, platform) = (&context.device, &context.platform);
        let open_tree = |roots| Tree::new(context.clone(), roots, NODE_CACHE_BYTES);

        let view = self.committed_tree.view(OPTIONS);
        let roots = self.update.write_dirty_nodes(&view)?;
        let TreeSummary { free_map_pages, cipher_usage, .. } =
            open_tree(roots).view(OPTIONS).compute_summary()?;
        self.update.write_free_map_pages(&view, free_map_pages)?;
        let roots = self.update.write_dirty_nodes(&view)?;
        self.sync_and_evict()?;

        (header.public.geometry, header.public.backup) = (context.geometry(), Some(version));
        let copy = HeaderCopy::new(header.seal(platform))?;
        let checkpoint = CheckpointState {
            roots,
            cipher_usage: cipher_usage.clone(),
            tail: self.record_position,
        };
        let mut chain =
            RecordChain { last: self.previous_record, checkpoint, ..RecordChain::empty() };
        let body = RecordBody {
            sequence: version.sequence,
            // No counter has this identifier.
            counter_id: platform.random(),
            time: version.time,
            is_closed: true,
            header_digest: copy.digest,
            changes: Vec::new(),
            allocation_delta: AllocationDelta::default(),
        };
        let record = chain.append(body, &**platform, |_| self.record_position);

        let [first_copy, second_copy] = self.header_write_order.map(|index| HEADER_COPIES[index]);
        device.write_header(first_copy, &copy, None)?;
        self.is_committing = true;
        RecordRing::new(&context, OPTIONS).write_record(
            &record,
            &mut KeycountStore::default(),
            Durability::Immediate,
        )?;
        device.write_header(second_copy, &copy, None)?;
        punch_unused_extents(&context, &open_tree(roots))?;
        device.sync().map(|()| cipher_usage)
    }
}

impl Drop for BackupWriter {
    fn drop(&mut self) {
        if !self.is_committing
            && let Err(error) = punch_unused_extents(&self.context, &self.committed_tree)
        {
            tracing::debug!(%error, "cannot release the host space of an unfinished backup");
        }
    }
}

/// Writes an image with a header and no record. It does not open, but is recognized as this volume's backup.
fn initialize_image(
    storage: &Arc<dyn Storage>,
    context: &ImageContext,
    header: &Header,
) -> Result<()> {
    let device = Device::new(storage.clone());
    // A block device cannot be truncated, and a previous backup on it may be under revoked keys.
    let has_previous_image = HEADER_COPIES.iter().any(|&first| device.read_header(first).is_ok());
    storage.resize(0)?;
    storage.resize(context.geometry().image_length())?;
    let record_ring = context.geometry().record_ring_bytes();
    device.erase(
        record_ring.start..if has_previous_image { storage.length()? } else { record_ring.end },
    )?;
    device.sync()?;
    let copy = HeaderCopy::new(header.seal(&context.platform))?;
    HEADER_COPIES.iter().try_for_each(|&first| device.write_header(first, &copy, None))
}

/// Releases the host space of every extent that `tree` does not use, and the leaf areas of empty extent groups.
fn punch_unused_extents(context: &ImageContext, tree: &Tree) -> Result<()> {
    let (geometry, view, mut next_group) = (context.geometry(), tree.view(OPTIONS), 0);
    while let Some((group, extents)) = context.find_extent_group_with_data(next_group)? {
        let page = view.get_free_map_page(extents.start / EXTENTS_PER_PAGE)?;
        let free = extents.clone().filter(|&extent| !page.is_extent_used(ExtentIndex(extent)));
        let mut unused: Vec<_> = free.map(|extent| geometry.extent_bytes(extent)).collect();
        if unused.len() == extents.len() {
            unused.insert(0, geometry.leaf_area_bytes(extents.start));
        }
        merge_adjacent(&unused).for_each(|bytes| context.device.release(bytes));
        next_group = group + 1;
    }
    Ok(())
}
