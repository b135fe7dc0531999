//! Finding the nodes that previous keys encrypt, and erasing the slots that the tree does not use.

use std::iter::successors;

use sluicebox_format::geometry::EXTENTS_PER_NODE_GROUP;
use sluicebox_format::keys::keyring::Generation;
use sluicebox_format::node::{NodeId, TreeKind};
use sluicebox_format::units::{FlakeSet, NuggetIndex};

use super::TreeView;
use crate::error::Result;

impl TreeView<'_> {
    /// Returns up to `limit` inner nodes whose key generation is not `current`. It reads no leaf parent.
    pub fn find_nodes_with_previous_key(
        &self,
        current: Generation,
        limit: usize,
    ) -> Result<Vec<NodeId>> {
        let mut nodes = Vec::new();
        let mut stack = vec![NodeId::root(TreeKind::Nuggets), NodeId::root(TreeKind::FreeMap)];
        while let Some(id) = stack.pop().filter(|_| nodes.len() < limit) {
            let pointer = self.get_pointer(id)?;
            if pointer.has_child() && pointer.entry.generation != current {
                nodes.push(id);
            }
            if id.level > 1 {
                stack.extend(self.follow_pointer(id, &pointer)?.stored_children(id));
            }
        }
        Ok(nodes)
    }

    /// Zeroes the leaf slots of `nugget`'s extent that its leaf is not in. No checkpoint may be running.
    pub fn erase_unused_leaf_slots(&self, nugget: NuggetIndex) -> Result<()> {
        let (context, pointer) = (&self.tree.context, self.get_pointer(NodeId::leaf(nugget))?);
        let Some(extent) = pointer.extent() else { return Ok(()) };
        [false, true]
            .into_iter()
            .filter(|&slot| !pointer.has_child() || slot != pointer.slot())
            .try_for_each(|slot| {
                context
                    .device
                    .erase_nodes(context.geometry().locate_leaf(extent, slot).byte_range(1))
            })
    }

    /// Zeroes the unused blocks in the node area of the first node group, from `first_group` on, that
    /// has data. Returns the next group, or `None` at the end. No checkpoint may be running.
    pub fn erase_unused_node_slots(&self, first_group: u32) -> Result<Option<u32>> {
        let (device, geometry) = (&self.tree.context.device, self.tree.context.geometry());
        let groups = first_group..geometry.extent_count.div_ceil(EXTENTS_PER_NODE_GROUP);
        let Some(group) = device
            .find_area_with_data(groups, |group| geometry.locate_node_area(group).offset())?
        else {
            return Ok(None);
        };
        let (area, mut unused) = (geometry.locate_node_area(group), FlakeSet::ALL);
        let paths = NodeId::level1_nodes_for_group(group)
            .flat_map(|id| successors(Some(id), |id| id.parent()));
        for id in paths.filter(|id| id.node_group() == group) {
            let pointer = self.get_pointer(id)?;
            if pointer.has_child() {
                for copy in id.copy_blocks(pointer.slot(), &geometry) {
                    unused -= FlakeSet::single((copy.0 - area.0) as usize);
                }
            }
        }
        unused.runs().try_for_each(|run| {
            device.erase_nodes(area.add_blocks(run.start).byte_range(run.len()))
        })?;
        Ok(Some(group + 1))
    }
}
