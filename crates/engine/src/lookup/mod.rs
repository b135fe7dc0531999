//! Looking up a nugget in the active layer, the frozen layer and the tree, in that order.
//!
//! State only moves down, and a checkpoint installs its tree before it drops the frozen layer. So a
//! lookup from the top misses nothing, without a lock across the three.

pub mod scan;

use std::ops::Range;

use sluicebox_format::cipher_usage::CipherUsage;
use sluicebox_format::keys::keyring::PerFlake;
use sluicebox_format::node::{NodeId, Pointer};
use sluicebox_format::record::FlakeLocation;
use sluicebox_format::units::{FlakeSet, NuggetIndex};

use crate::context::ImageContext;
use crate::error::Result;
use crate::flakes::FlakeSource;
use crate::io_options::IoOptions;
use crate::memtable::Memtable;
use crate::memtable::delta::NuggetAllocation;
use crate::replica::{ReplicaSet, ReplicaView};
use crate::tree::{Node, Tree};

/// A nugget's current allocation, and the layers that have a delta for it.
pub struct NuggetState {
    pub allocation: NuggetAllocation,
    pub is_active: bool,
    pub is_frozen: bool,
}

/// Read-only queries on the metadata of an engine's nuggets.
#[derive(Clone, Copy)]
pub struct Lookup<'a> {
    pub(crate) context: &'a ImageContext,
    pub(crate) memtable: &'a Memtable,
    pub(crate) tree: &'a Tree,
    pub(crate) options: IoOptions,
}

impl Lookup<'_> {
    /// Returns the state of `nugget`. It does not read the leaf.
    pub(crate) fn get_state(self, nugget: NuggetIndex) -> Result<NuggetState> {
        let [active, frozen] = self
            .memtable
            .read_layers(nugget)
            .get_deltas(nugget)
            .map(|delta| delta.map(|delta| delta.allocation));
        let allocation = match active.or(frozen.map(NuggetAllocation::into_inherited)) {
            Some(allocation) => allocation,
            None => NuggetAllocation::from_pointer(&self.get_tree_pointer(nugget)?),
        };
        Ok(NuggetState { allocation, is_active: active.is_some(), is_frozen: frozen.is_some() })
    }

    fn get_tree_pointer(self, nugget: NuggetIndex) -> Result<Pointer> {
        self.tree.query(self.options, |view| view.get_pointer(NodeId::leaf(nugget)))
    }

    /// Returns the flakes that hold data in the nugget at `index` of `replica`.
    pub fn get_written_flakes(self, replica: ReplicaView<'_>, index: u32) -> Result<FlakeSet> {
        Ok(self.get_state(replica.nugget_map.nugget(index))?.allocation.location.written)
    }

    /// Returns the flakes of the nugget at `index` that a mirror which is not yet built lacks.
    pub fn get_unmirrored_flakes(self, replicas: ReplicaSet<'_>, index: u32) -> Result<FlakeSet> {
        let Some(mirror) = replicas.mirror.filter(|_| !replicas.is_mirror_built) else {
            return Ok(FlakeSet::NONE);
        };
        Ok(self.get_written_flakes(replicas.main, index)?
            - self.get_written_flakes(mirror, index)?)
    }

    /// Whether the nugget at `index` has a flake whose cipher is not the one that `replica` writes with.
    pub fn needs_conversion(self, replica: ReplicaView<'_>, index: u32) -> Result<bool> {
        let nugget = replica.nugget_map.nugget(index);
        let location = self.get_state(nugget)?.allocation.location;
        let mut other_ciphers = self.count_removed_flakes(nugget, location.written)?;
        other_ciphers.add(replica.encryption_params.encode_cipher(), location.written.len() as i64);
        Ok(location.extent.is_some() && other_ciphers != CipherUsage::default())
    }

    /// Returns false if no flake of the nugget at `index` can have a previous key of `replica`.
    /// It does not read the leaf.
    pub fn may_need_rekey(self, replica: ReplicaView<'_>, index: u32) -> Result<bool> {
        let nugget = replica.nugget_map.nugget(index);
        let NuggetState { allocation, is_active, is_frozen } = self.get_state(nugget)?;
        let is_tree_rekeyed =
            self.get_tree_pointer(nugget)?.generation == replica.encryption_params.generation;
        Ok(allocation.location.extent.is_some() && (is_active || is_frozen || !is_tree_rekeyed))
    }

    /// Returns the source of each flake of `nugget` at `positions`.
    pub fn locate_flakes(
        self,
        nugget: NuggetIndex,
        positions: Range<usize>,
    ) -> Result<PerFlake<FlakeSource>> {
        let mut sources: PerFlake<_> = positions.clone().map(|_| FlakeSource::Zeros).collect();
        let in_tree = self.visit_memtable(
            nugget,
            FlakeSet::range(positions.clone()),
            |position, location| {
                sources[position - positions.start] = FlakeSource::Stored(*location);
            },
        );
        if !in_tree.is_empty() {
            let id = NodeId::leaf(nugget);
            let (pointer, leaf) = self.tree.query(self.options, |view| {
                let pointer = view.get_pointer(id)?;
                let needs_leaf = !(in_tree & pointer.written()).is_empty();
                Ok((
                    pointer,
                    if needs_leaf { view.follow_pointer(id, &pointer)? } else { Node::Empty },
                ))
            })?;
            let first_block =
                pointer.extent().map(|extent| self.context.geometry().locate_extent(extent));
            for position in (in_tree & pointer.written()).iter() {
                sources[position - positions.start] = match (&leaf, first_block) {
                    (Node::Present(leaf), Some(first_block)) => {
                        FlakeSource::Stored(FlakeLocation {
                            entry: leaf.entries()[position],
                            block: first_block.add_blocks(position),
                        })
                    }
                    (Node::Unreadable, _) => FlakeSource::Unreadable,
                    _ => FlakeSource::Lost(pointer.entry),
                };
            }
        }
        Ok(sources)
    }

    /// Returns the change in cipher usage from removing the written `flakes` of `nugget`.
    pub(crate) fn count_removed_flakes(
        self,
        nugget: NuggetIndex,
        flakes: FlakeSet,
    ) -> Result<CipherUsage> {
        let mut delta = CipherUsage::default();
        let in_tree =
            self.visit_memtable(nugget, flakes, |_, location| delta.add(location.entry.cipher, -1));
        if !in_tree.is_empty() {
            let id = NodeId::leaf(nugget);
            delta += &self.tree.query(self.options, |view| {
                let mut delta = CipherUsage::default();
                view.count_ciphers(id, &view.get_pointer(id)?, in_tree, -1, &mut delta)
                    .map(|_| delta)
            })?;
        }
        Ok(delta)
    }

    /// Calls `visit` for each of `flakes` that the memtable has. Returns those to look up in the tree.
    fn visit_memtable(
        self,
        nugget: NuggetIndex,
        mut flakes: FlakeSet,
        mut visit: impl FnMut(usize, &FlakeLocation),
    ) -> FlakeSet {
        for delta in self.memtable.read_layers(nugget).get_deltas(nugget).into_iter().flatten() {
            delta.get_locations(flakes).for_each(|(position, location)| visit(position, location));
            flakes = flakes & delta.inherited_flakes();
        }
        flakes
    }
}
