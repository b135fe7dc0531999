//! Copy-on-write updates of the tree, from the bottom up. Checkpoints and backups both use this.
//!
//! An update writes only to slots that the installed tree does not use, so a failed step can be repeated.

use std::collections::{BTreeMap, btree_map};
use std::mem;
use std::sync::Arc;

use sluicebox_format::cipher_usage::CipherUsage;
use sluicebox_format::keys::keycount::KeycountStore;
use sluicebox_format::keys::keyring::{CipherMetadata, Purpose};
use sluicebox_format::node::{
    EXTENTS_PER_PAGE, FANOUT, NodeId, Page, Pointer, ROOT_LEVEL, Roots, TreeKind,
};
use sluicebox_format::units::{BlockIndex, ExtentIndex, FlakeSet, NuggetIndex};

use super::{Node, Tree, TreeView};
use crate::error::{Error, Result};

/// What an update does when it must change an inner node that has no authentic copy.
#[derive(Clone, Copy, PartialEq)]
pub enum LostNodePolicy {
    /// Mark all children of the node as lost, and continue.
    MarkChildrenLost,
    Fail,
}

/// New pointers that are not yet in a written node.
#[derive(Clone, Default)]
struct PendingPointers {
    /// By parent and position. Within one tree, the order of `NodeId` puts children before parents.
    by_parent: BTreeMap<NodeId, BTreeMap<usize, Pointer>>,
    /// By `TreeKind`.
    roots: [Option<Pointer>; 2],
}

/// The difference between the installed tree and the next one.
///
/// Every method takes a `view` of the installed tree, which must not change during the update.
pub struct TreeUpdate {
    lost_node_policy: LostNodePolicy,
    keycounts: KeycountStore,
    pending: PendingPointers,
    /// The cipher metadata of the nodes that have a new version.
    pub replaced: Vec<CipherMetadata>,
    /// Whether a lost node hid some nuggets' extents, so that the free map marks unused extents as used.
    has_leaked_extents: bool,
}

impl TreeUpdate {
    pub fn new(lost_node_policy: LostNodePolicy) -> Self {
        Self {
            lost_node_policy,
            keycounts: KeycountStore::default(),
            pending: PendingPointers::default(),
            replaced: Vec::new(),
            has_leaked_extents: false,
        }
    }

    /// The number of inner nodes that have pending pointers.
    pub fn dirty_node_count(&self) -> usize {
        self.pending.by_parent.len()
    }

    /// Returns the pointer to `id` in the updated tree.
    pub fn get_pointer(&self, view: &TreeView<'_>, id: NodeId) -> Result<Pointer> {
        match (self.get_pending_pointer(id), id.parent()) {
            (Some(pointer), _) => Ok(pointer),
            (None, Some(parent)) => {
                Ok(self.read_inner_node(view, parent)?.get_child_pointer(id.position()))
            }
            (None, None) => view.get_pointer(id),
        }
    }

    fn get_pending_pointer(&self, id: NodeId) -> Option<Pointer> {
        match id.parent() {
            Some(parent) => self.pending.by_parent.get(&parent)?.get(&id.position()).copied(),
            None => self.pending.roots[id.kind as usize],
        }
    }

    /// Makes `pointer` the pointer to `id`. It writes nothing.
    pub fn set_pointer(&mut self, id: NodeId, pointer: Pointer) {
        match id.parent() {
            Some(parent) => {
                _ = self.pending.by_parent.entry(parent).or_default().insert(id.position(), pointer)
            }
            None => self.pending.roots[id.kind as usize] = Some(pointer),
        }
    }

    /// Writes the leaf of `nugget`, which is stored in `extent`, to the slot that `old` does not use.
    /// Returns the new pointer, which the caller passes to [`set_pointer`](Self::set_pointer).
    pub fn write_leaf(
        &mut self,
        view: &TreeView<'_>,
        nugget: NuggetIndex,
        old: &Pointer,
        extent: ExtentIndex,
        written: FlakeSet,
        leaf: Page,
    ) -> Result<Pointer> {
        let pointer = Pointer::for_extent(extent).with_flakes(written, &leaf);
        if written.is_empty() {
            return Ok(pointer);
        }
        let slot = old.extent() == Some(extent) && !old.slot();
        let block = view.tree.context.geometry().locate_leaf(extent, slot);
        let metadata =
            self.encrypt_and_write(view.tree, NodeId::leaf(nugget), old, leaf, &[block])?;
        Ok(pointer.with_leaf(metadata, slot))
    }

    /// Writes the inner node `id` with its pending pointers, which makes its parent dirty.
    pub fn write_inner_node(&mut self, view: &TreeView<'_>, id: NodeId) -> Result<()> {
        let old = self.read_inner_node(view, id)?;
        self.has_leaked_extents |= id.kind == TreeKind::Nuggets && matches!(old, Node::Lost);
        let (geometry, mut page) = (view.tree.context.geometry(), Page::ZERO);
        for position in
            (0..FANOUT as usize).filter(|&position| id.child(position).exists_in(&geometry))
        {
            page.pointers_mut()[position] = old.get_child_pointer(position);
        }
        for (&position, &pointer) in self.pending.by_parent.get(&id).into_iter().flatten() {
            page.pointers_mut()[position] = pointer;
        }
        self.write_page(view, id, page)?;
        self.pending.by_parent.remove(&id);
        Ok(())
    }

    /// Writes all dirty nodes of both trees, and returns the new roots.
    pub fn write_dirty_nodes(&mut self, view: &TreeView<'_>) -> Result<Roots> {
        self.write_levels(view, TreeKind::Nuggets, &[])?;
        self.write_levels(view, TreeKind::FreeMap, &[])?;
        Ok(self.get_roots(view))
    }

    /// Writes `pages` of the free map, by index, which makes their parents dirty.
    pub fn write_free_map_pages(
        &mut self,
        view: &TreeView<'_>,
        pages: BTreeMap<u32, Page>,
    ) -> Result<()> {
        pages
            .into_iter()
            .try_for_each(|(index, page)| self.write_page(view, NodeId::map_page(index), page))
    }

    /// Completes a checkpoint: writes the dirty and forced nodes, and the free map with
    /// `extent_changes` applied (true means used). Returns the new roots.
    ///
    /// If a lost node leaked extents, it recomputes the free map and `cipher_usage` instead.
    /// It can be called again if it or the caller's sync fails.
    pub fn finish_checkpoint(
        &mut self,
        view: &TreeView<'_>,
        extent_changes: &BTreeMap<ExtentIndex, bool>,
        cipher_usage: &mut CipherUsage,
    ) -> Result<Roots> {
        // Each attempt starts from the leaf parents, since it overwrites the previous attempt's nodes.
        let leaf_parents = self.pending.clone();
        let forced = mem::take(&mut *view.tree.forced_rewrites.lock());
        let mut attempt = || {
            self.write_levels(view, TreeKind::Nuggets, &forced)?;
            let pages = if self.has_leaked_extents {
                let summary =
                    view.tree.view_at(self.get_roots(view), view.options).compute_summary()?;
                *cipher_usage = summary.cipher_usage;
                rebuild_free_map(view, summary.free_map_pages, extent_changes)
            } else {
                apply_extent_changes(view, extent_changes)?
            };
            self.write_free_map_pages(view, pages)?;
            self.write_levels(view, TreeKind::FreeMap, &forced)?;
            Ok(self.get_roots(view))
        };
        let result = attempt();
        self.pending = leaf_parents;
        result
    }

    /// Writes one tree level by level: first the dirty nodes, then the `forced` ones that were not dirty.
    fn write_levels(
        &mut self,
        view: &TreeView<'_>,
        kind: TreeKind,
        forced: &[NodeId],
    ) -> Result<()> {
        for level in 1..=ROOT_LEVEL {
            let is_on_level = |id: &NodeId| (id.kind, id.level) == (kind, level);
            let dirty: Vec<_> =
                self.pending.by_parent.keys().copied().filter(is_on_level).collect();
            for id in dirty.into_iter().chain(forced.iter().copied().filter(is_on_level)) {
                let is_written = self.get_pending_pointer(id).is_some()
                    && !self.pending.by_parent.contains_key(&id);
                if is_written {
                    continue;
                } else if id == NodeId::map_page(id.index) {
                    self.write_page(view, id, view.get_free_map_page(id.index)?)?;
                } else {
                    self.write_inner_node(view, id)?;
                }
            }
        }
        Ok(())
    }

    fn get_roots(&self, view: &TreeView<'_>) -> Roots {
        Roots([0, 1].map(|kind| self.pending.roots[kind].unwrap_or(view.roots.0[kind])))
    }

    /// Returns the last written version of `id`, without its pending pointers.
    fn read_inner_node(&self, view: &TreeView<'_>, id: NodeId) -> Result<Node> {
        let mut path = std::iter::successors(Some(id), |id| id.parent());
        let node = if path.any(|id| self.get_pending_pointer(id).is_some()) {
            view.follow_pointer(id, &self.get_pointer(view, id)?)?
        } else {
            // This can use the leaf parent cache.
            view.get_node(id)?
        };
        match node {
            Node::Lost if self.lost_node_policy == LostNodePolicy::Fail => Err(Error::lost_node()),
            Node::Unreadable => Err(Error::unreadable_node()),
            node => Ok(node),
        }
    }

    /// Writes both copies of an inner node to the slot that `view` does not use, and sets the pointer
    /// to it. A page of zeros is not stored.
    fn write_page(&mut self, view: &TreeView<'_>, id: NodeId, page: Page) -> Result<()> {
        let mut pointer = Pointer::empty();
        if page.0 != Page::ZERO.0 {
            let is_full =
                id == NodeId::map_page(id.index) && page.0.iter().all(|&byte| byte == u8::MAX);
            let old = view.get_pointer(id)?;
            let slot = old.has_child() && !old.slot();
            let copies = id.copy_blocks(slot, &view.tree.context.geometry());
            pointer = Pointer::for_node(
                self.encrypt_and_write(view.tree, id, &old, page, &copies)?,
                slot,
                is_full,
            );
        }
        self.set_pointer(id, pointer);
        Ok(())
    }

    fn encrypt_and_write(
        &mut self,
        tree: &Tree,
        id: NodeId,
        old: &Pointer,
        page: Page,
        blocks: &[BlockIndex],
    ) -> Result<CipherMetadata> {
        let mut ciphertext = page.0;
        let metadata = tree.context.keyring.seal_metadata(
            Purpose::Node,
            &mut self.keycounts,
            id.address(),
            &mut ciphertext,
        );
        for &block in blocks {
            tree.context.device.write_node(block, &ciphertext)?;
        }
        tree.node_cache.insert(metadata, Arc::new(page));
        self.replaced.push(old.entry);
        Ok(metadata)
    }
}

/// Returns the free map pages of `view` that `extent_changes` touch, with those changes applied.
fn apply_extent_changes(
    view: &TreeView<'_>,
    extent_changes: &BTreeMap<ExtentIndex, bool>,
) -> Result<BTreeMap<u32, Page>> {
    let mut pages = BTreeMap::new();
    for (&extent, &is_used) in extent_changes {
        let index = extent.0 / EXTENTS_PER_PAGE;
        let page = match pages.entry(index) {
            btree_map::Entry::Occupied(entry) => entry.into_mut(),
            btree_map::Entry::Vacant(entry) => entry.insert(view.get_free_map_page(index)?),
        };
        page.set_extent_used(extent, is_used);
    }
    Ok(pages)
}

/// Extends the recomputed `pages` to the whole free map.
fn rebuild_free_map(
    view: &TreeView<'_>,
    mut pages: BTreeMap<u32, Page>,
    extent_changes: &BTreeMap<ExtentIndex, bool>,
) -> BTreeMap<u32, Page> {
    for index in 0..view.tree.context.geometry().extent_count.div_ceil(EXTENTS_PER_PAGE) {
        pages.entry(index).or_insert(Page::ZERO);
    }
    // The tree refers to the old extent of a deferred nugget, and not to the new one.
    for (&extent, &is_used) in extent_changes {
        pages
            .entry(extent.0 / EXTENTS_PER_PAGE)
            .or_insert(Page::ZERO)
            .set_extent_used(extent, is_used);
    }
    pages
}
