//! The Merkle tree: the state of the volume at its last checkpoint, paged in on demand.
//!
//! Each node is encrypted, and its parent holds the keycount and tag, so a root authenticates its whole
//! tree. A checkpoint writes each changed node to the slot that the installed tree does not use.
//! The cache is keyed by keycount and tag, which never repeat, so it cannot return a stale node.

mod erase;
pub mod update;

use std::collections::BTreeMap;
use std::hash::Hash;
use std::ops::Range;
use std::sync::Arc;

use foldhash::fast::FixedState;
use parking_lot::{Mutex, RwLock};
use quick_cache::UnitWeighter;
use quick_cache::sync::{Cache, DefaultLifecycle};
use sluicebox_format::cipher_usage::CipherUsage;
use sluicebox_format::geometry::MAX_SIZE;
use sluicebox_format::keys::keyring::{CipherMetadata, Purpose};
use sluicebox_format::node::{
    EXTENTS_PER_PAGE, FANOUT, NodeId, Page, Pointer, ROOT_LEVEL, Roots, TreeKind,
};
use sluicebox_format::units::{
    Block, BlockIndex, ExtentIndex, FLAKE_SIZE, FlakeSet, NUGGET_SIZE, NuggetIndex,
};

use crate::context::ImageContext;
use crate::device::Defect;
use crate::error::{Error, Result};
use crate::io_options::IoOptions;

/// The leaf parent cache is this many times smaller than the node cache.
const LEAF_PARENT_CACHE_DIVISOR: usize = 8;

const _: () = assert!((FANOUT as u64).pow(ROOT_LEVEL as u32) * NUGGET_SIZE >= MAX_SIZE);

/// The result of following a pointer.
pub enum Node {
    Empty,
    /// No copy is authentic.
    Lost,
    /// No readable copy is authentic, and one is unreadable. An inner node has this value only with
    /// `IoOptions::VERIFY`. Other callers get an error, because they might replace the node.
    Unreadable,
    Present(Arc<Page>),
}

impl Node {
    pub fn get_child_pointer(&self, position: usize) -> Pointer {
        match self {
            Self::Empty => Pointer::empty(),
            Self::Lost => Pointer::lost(),
            Self::Unreadable => Pointer::unreadable(),
            Self::Present(page) => page.pointers()[position],
        }
    }

    /// The inner children of this node, whose identity is `id`, that are stored in the image.
    pub fn stored_children(&self, id: NodeId) -> impl DoubleEndedIterator<Item = NodeId> {
        let positions = 0..FANOUT as usize;
        positions
            .filter(|&position| self.get_child_pointer(position).has_child())
            .map(move |position| id.child(position))
    }
}

type NodeCache<K> = Cache<K, Arc<Page>, UnitWeighter, FixedState>;

/// Keys are random and authenticated, so a fixed hash seed is safe. It makes simulations reproducible.
fn create_cache<K: Eq + Hash>(page_count: usize) -> NodeCache<K> {
    Cache::with(
        page_count,
        page_count as u64,
        UnitWeighter,
        FixedState::default(),
        DefaultLifecycle::default(),
    )
}

pub struct Tree {
    context: Arc<ImageContext>,
    roots: RwLock<Roots>,
    /// Inner nodes that the next checkpoint rewrites even if they are unchanged.
    forced_rewrites: Mutex<Vec<NodeId>>,
    node_cache: NodeCache<CipherMetadata>,
    /// Skips the upper four levels. The key is the root's cipher metadata and the leaf parent's index.
    leaf_parent_cache: NodeCache<(CipherMetadata, u32)>,
}

impl Tree {
    pub fn new(context: Arc<ImageContext>, roots: Roots, cache_bytes: usize) -> Self {
        let page_count = cache_bytes / FLAKE_SIZE;
        Self {
            context,
            roots: RwLock::new(roots),
            forced_rewrites: Mutex::default(),
            node_cache: create_cache(page_count),
            leaf_parent_cache: create_cache(page_count / LEAF_PARENT_CACHE_DIVISOR),
        }
    }

    pub fn set_cache_capacity(&self, cache_bytes: usize) {
        let page_count = cache_bytes / FLAKE_SIZE;
        self.node_cache.set_capacity(page_count as u64);
        self.leaf_parent_cache.set_capacity((page_count / LEAF_PARENT_CACHE_DIVISOR) as u64);
    }

    /// The tree under `roots`, which are written but need not be installed.
    pub fn view_at(&self, roots: Roots, options: IoOptions) -> TreeView<'_> {
        TreeView { tree: self, roots, options }
    }

    /// The installed tree. The view stays readable until the checkpoint after the next one starts.
    pub fn view(&self, options: IoOptions) -> TreeView<'_> {
        self.view_at(self.roots(), options)
    }

    pub fn roots(&self) -> Roots {
        *self.roots.read()
    }

    /// Runs `query` on the installed tree, and repeats it if a checkpoint installed another meanwhile.
    pub fn query<T>(
        &self,
        options: IoOptions,
        mut query: impl FnMut(&TreeView<'_>) -> Result<T>,
    ) -> Result<T> {
        loop {
            let view = self.view(options);
            let result = query(&view);
            if view.is_installed() {
                return result;
            }
        }
    }

    /// Makes the next checkpoint re-encrypt the inner `nodes`. The request is dropped if that attempt fails.
    pub fn force_rewrite(&self, nodes: Vec<NodeId>) {
        *self.forced_rewrites.lock() = nodes;
    }

    /// Switches to the `roots` of a committed checkpoint, and evicts the `replaced` nodes from the cache.
    pub fn install(&self, roots: Roots, replaced: &[CipherMetadata]) {
        *self.roots.write() = roots;
        self.leaf_parent_cache.clear();
        for metadata in replaced {
            self.node_cache.remove(metadata);
        }
    }

    fn read_copy(
        &self,
        id: NodeId,
        pointer: &Pointer,
        copy: BlockIndex,
        options: IoOptions,
    ) -> Result<Node> {
        let mut page = Arc::new(Page::ZERO);
        let (device, block) = (&self.context.device, &mut Arc::make_mut(&mut page).0);
        if !device.read_blocks(copy, block, options)?.is_empty() {
            Ok(Node::Unreadable)
        } else if self.decrypt_node(id, pointer, block) {
            Ok(Node::Present(page))
        } else if !options.may_block {
            Err(Error::WouldBlock)
        } else {
            device.check_no_write_lost().map(|()| Node::Lost)
        }
    }

    /// Decrypts `block` in place. Returns whether it is the node `id` that `pointer` authenticates.
    pub fn decrypt_node(&self, id: NodeId, pointer: &Pointer, block: &mut Block) -> bool {
        self.context.keyring.open_metadata(Purpose::Node, &pointer.entry, id.address(), block)
    }
}

/// The free map and cipher usage, as computed from all leaf parents of a tree.
pub struct TreeSummary {
    /// The pages of the free map that have an extent in use, by index.
    pub free_map_pages: BTreeMap<u32, Page>,
    pub cipher_usage: CipherUsage,
    /// False if an unreadable leaf hides the ciphers of some flakes.
    pub is_exact: bool,
}

/// A snapshot of the tree under one pair of roots.
pub struct TreeView<'a> {
    tree: &'a Tree,
    roots: Roots,
    options: IoOptions,
}

impl TreeView<'_> {
    fn is_installed(&self) -> bool {
        self.roots == *self.tree.roots.read()
    }

    /// Returns the pointer to `id` from its parent.
    pub fn get_pointer(&self, id: NodeId) -> Result<Pointer> {
        match id.parent() {
            None => Ok(self.roots.0[id.kind as usize]),
            Some(parent) => Ok(self.get_node(parent)?.get_child_pointer(id.position())),
        }
    }

    pub fn get_node(&self, id: NodeId) -> Result<Node> {
        if (id.kind, id.level) != (TreeKind::Nuggets, 1) {
            return self.follow_pointer(id, &self.get_pointer(id)?);
        }
        let key = (self.roots.0[id.kind as usize].entry, id.index);
        if let Some(page) = self.tree.leaf_parent_cache.get(&key) {
            return Ok(Node::Present(page));
        }
        let node = self.follow_pointer(id, &self.get_pointer(id)?)?;
        if let Node::Present(page) = &node {
            self.tree.leaf_parent_cache.insert(key, page.clone());
        }
        Ok(node)
    }

    /// Returns the node `id` that `pointer` refers to, from the cache or the image.
    pub fn follow_pointer(&self, id: NodeId, pointer: &Pointer) -> Result<Node> {
        if *pointer == Pointer::unreadable() {
            return Ok(Node::Unreadable);
        }
        if !pointer.has_child() {
            return Ok(if pointer.written().is_empty() { Node::Empty } else { Node::Lost });
        }
        let uses_cache = !self.options.checks_all_copies || id.level > 0;
        if uses_cache && let Some(page) = self.tree.node_cache.get(&pointer.entry) {
            return Ok(Node::Present(page));
        }
        let node = self.read_node(id, pointer)?;
        if uses_cache && let Node::Present(page) = &node {
            self.tree.node_cache.insert(pointer.entry, page.clone());
        }
        Ok(node)
    }

    /// Reads a leaf's only copy, or the first authentic copy of an inner node.
    fn read_node(&self, id: NodeId, pointer: &Pointer) -> Result<Node> {
        let geometry = &self.tree.context.geometry();
        let read = |copy| self.tree.read_copy(id, pointer, copy, self.options);
        if id.level == 0 {
            let leaf_block =
                pointer.extent().map(|extent| geometry.locate_leaf(extent, pointer.slot()));
            return leaf_block.map_or(Ok(Node::Lost), read);
        }
        let copies = id.copy_blocks(pointer.slot(), geometry);
        let first_defect = match read(copies[0])? {
            Node::Lost => Defect::Corrupt,
            Node::Unreadable => Defect::Unreadable,
            node => return Ok(node),
        };
        match (read(copies[1])?, first_defect) {
            (node @ Node::Present(_), _) => {
                if self.is_installed() {
                    self.tree.context.events.report_bad_copy("a node of the tree", first_defect);
                }
                Ok(node)
            }
            // The free map can be recomputed, so treating it as lost discards nothing.
            _ if id.kind == TreeKind::FreeMap => Ok(Node::Lost),
            (Node::Lost, Defect::Corrupt) => Ok(Node::Lost),
            _ if self.options.tolerates_unreadable_metadata => Ok(Node::Unreadable),
            _ => Err(Error::unreadable_node()),
        }
    }

    /// Returns the first of `nuggets` that has an extent or is lost. It skips empty subtrees.
    pub fn find_allocated(&self, nuggets: Range<NuggetIndex>) -> Result<Option<NuggetIndex>> {
        let mut next = nuggets.start;
        'descend: while next < nuggets.end {
            let mut id = NodeId::root(TreeKind::Nuggets);
            let mut node = self.get_node(id)?;
            loop {
                let nuggets_per_child = id.child(0).descendants(0).len() as u32;
                let first_position =
                    ((next.0 - id.descendants(0).start) / nuggets_per_child) as usize;
                let mut positions = first_position..FANOUT as usize;
                let Some(position) =
                    positions.find(|&position| !node.get_child_pointer(position).is_empty())
                else {
                    next = NuggetIndex(id.descendants(0).end);
                    continue 'descend;
                };
                id = id.child(position);
                next = next.max(NuggetIndex(id.descendants(0).start));
                if id.level == 0 || next >= nuggets.end {
                    return Ok(Some(next).filter(|next| *next < nuggets.end));
                }
                node = self.follow_pointer(id, &node.get_child_pointer(position))?;
            }
        }
        Ok(None)
    }

    /// Returns page `index` of the free map. A lost page is recomputed from the leaf parents.
    pub fn get_free_map_page(&self, index: u32) -> Result<Page> {
        Ok(match self.get_node(NodeId::map_page(index))? {
            Node::Empty => Page::ZERO,
            Node::Present(page) => Page::clone(&page),
            _ if !self.options.may_block => return Err(Error::WouldBlock),
            Node::Lost | Node::Unreadable => {
                self.compute_summary()?.free_map_pages.remove(&index).unwrap_or(Page::ZERO)
            }
        })
    }

    /// Adds `weight` to `usage` for the cipher of each of `flakes` under the leaf `id`.
    /// It reads the leaf only if the nugget mixes ciphers. Returns false if that leaf is unreadable.
    pub fn count_ciphers(
        &self,
        id: NodeId,
        pointer: &Pointer,
        flakes: FlakeSet,
        weight: i64,
        usage: &mut CipherUsage,
    ) -> Result<bool> {
        // The pointer names no cipher if the nugget mixes several.
        let leaf =
            if pointer.cipher == 0 { self.follow_pointer(id, pointer)? } else { Node::Empty };
        match &leaf {
            Node::Present(leaf) => flakes
                .iter()
                .for_each(|position| usage.add(leaf.entries()[position].cipher, weight)),
            _ => usage.add(pointer.cipher, weight * flakes.len() as i64),
        }
        Ok(!matches!(leaf, Node::Unreadable))
    }

    /// Reads every leaf parent, and computes the free map and the cipher usage.
    pub fn compute_summary(&self) -> Result<TreeSummary> {
        let mut summary = TreeSummary {
            free_map_pages: BTreeMap::new(),
            cipher_usage: CipherUsage::default(),
            is_exact: true,
        };
        let mut stack = vec![NodeId::root(TreeKind::Nuggets)];
        while let Some(id) = stack.pop() {
            let page = match self.get_node(id)? {
                Node::Present(page) => page,
                Node::Unreadable => return Err(Error::unreadable_node()),
                Node::Empty | Node::Lost => continue,
            };
            for (position, pointer) in page.pointers().iter().enumerate() {
                if let Some(extent) = pointer.extent() {
                    mark_extent_used(&mut summary.free_map_pages, extent);
                    let (leaf, usage) = (id.child(position), &mut summary.cipher_usage);
                    summary.is_exact &=
                        self.count_ciphers(leaf, pointer, pointer.written(), 1, usage)?;
                } else if pointer.has_child() && id.level > 1 {
                    stack.push(id.child(position));
                }
            }
        }
        Ok(summary)
    }
}

/// Sets the bit of `extent` in `free_map_pages`, adding its page if necessary.
fn mark_extent_used(free_map_pages: &mut BTreeMap<u32, Page>, extent: ExtentIndex) {
    free_map_pages
        .entry(extent.0 / EXTENTS_PER_PAGE)
        .or_insert(Page::ZERO)
        .set_extent_used(extent, true);
}
