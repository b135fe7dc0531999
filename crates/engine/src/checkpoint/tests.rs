//! Checkpoints of layers that are built directly, without an engine. Block contents are marker bytes.

use sluicebox_format::geometry::JournalConfig;
use sluicebox_format::node::Roots;
use sluicebox_format::record::{FlakeLocation, NuggetChange};
use sluicebox_format::units::FLAKE_SIZE;

use super::*;
use crate::memtable::Memtable;
use crate::testing::TestImage;

const CONFIG: JournalConfig =
    JournalConfig { record_pairs: 64, data_blocks: 1024, spare_extents: 8 };

/// Writes `marker` to `block`, and returns a location whose cipher number is `marker` too.
fn write_flake(image: &TestImage, block: BlockIndex, marker: u8) -> FlakeLocation {
    image.context.device.write(block, &[marker; FLAKE_SIZE]).unwrap();
    FlakeLocation { entry: CipherMetadata::lost(marker), block }
}

/// A change that writes the flake at `position` to slot `marker` of the data ring.
fn journal_change(
    image: &TestImage,
    nugget: u32,
    extent: u32,
    position: usize,
    marker: u8,
) -> NuggetChange {
    let block = image.context.geometry().locate_journal_block(marker.into());
    NuggetChange {
        nugget: NuggetIndex(nugget),
        nugget_location: NuggetLocation {
            extent: Some(ExtentIndex(extent)),
            previous_extent: None,
            written: FlakeSet::below(position + 1),
        },
        new_flakes: FlakeSet::single(position),
        flake_locations: vec![write_flake(image, block, marker)],
    }
}

/// Runs a checkpoint of `changes` up to the point where it would be committed.
fn write_checkpoint(image: &TestImage, changes: &[NuggetChange]) -> (CheckpointJob, Roots) {
    let memtable = Memtable::new(CipherUsage::default());
    changes.iter().for_each(|change| memtable.replay_change(change));
    let deltas = memtable.block_writers().freeze_active_layer();
    let mut job = CheckpointJob::new(FrozenLayer {
        deltas,
        allocation_delta: AllocationDelta::default(),
        end_position: 0,
    });
    let space = JournalSpace::new(CONFIG, 0..0);
    while job.has_pending_nuggets() {
        job.write_next_leaf_parent(&image.context, &image.tree, &space, || {}).unwrap();
    }
    let roots = job.write_upper_levels(&image.tree, CipherUsage::default()).unwrap().0.roots;
    (job, roots)
}

/// Returns the marker in the leaf and in the block of each written flake of `nugget`, read without a cache.
fn read_markers(image: &TestImage, roots: Roots, nugget: u32) -> Vec<(u8, u8)> {
    let tree = Tree::new(image.context.clone(), roots, 1 << 20);
    let (view, id) = (tree.view(IoOptions::BLOCKING), NodeId::leaf(NuggetIndex(nugget)));
    let pointer = view.get_pointer(id).unwrap();
    let Node::Present(leaf) = view.get_node(id).unwrap() else { return Vec::new() };
    let first_block = image.context.geometry().locate_extent(pointer.extent().unwrap());
    let read_flake = |position| {
        let mut block = [0; FLAKE_SIZE];
        image
            .context
            .device
            .read(first_block.add_blocks(position), &mut block, IoOptions::BLOCKING)
            .unwrap();
        (leaf.entries()[position].cipher, block[0])
    };
    pointer.written().iter().map(read_flake).collect()
}

fn list_used_extents(image: &TestImage, roots: Roots) -> Vec<u32> {
    let page = image.tree.view_at(roots, IoOptions::BLOCKING).get_free_map_page(0).unwrap();
    (0..64).filter(|&extent| page.is_extent_used(ExtentIndex(extent))).collect()
}

#[test]
fn journal_flakes_are_written_back_under_every_leaf_parent() {
    let image = TestImage::new(5000, CONFIG);
    let changes = [journal_change(&image, 0, 3, 0, 1), journal_change(&image, 4999, 5, 0, 2)];
    let (_, roots) = write_checkpoint(&image, &changes);
    assert_eq!(
        [0, 1, 4999].map(|nugget| read_markers(&image, roots, nugget)),
        [vec![(1, 1)], vec![], vec![(2, 2)]]
    );
    assert_eq!(list_used_extents(&image, roots), [3, 5]);
}

#[test]
fn relocation_migrates_inherited_flakes_and_leaves_the_installed_tree_intact() {
    let image = TestImage::new(16, CONFIG);
    let (job, old_roots) = write_checkpoint(&image, &[journal_change(&image, 0, 3, 0, 1)]);
    image.tree.install(old_roots, job.replaced_nodes());
    let mut change = journal_change(&image, 0, 4, 1, 2);
    change.nugget_location.previous_extent = Some(ExtentIndex(3));

    let (mut job, _) = write_checkpoint(&image, &[change]);
    // The last step is repeated if the sync after it fails.
    let roots = job.write_upper_levels(&image.tree, CipherUsage::default()).unwrap().0.roots;
    assert_eq!(read_markers(&image, roots, 0), [(1, 1), (2, 2)]);
    assert_eq!(
        (list_used_extents(&image, roots), job.list_previous_extents()),
        (vec![4], vec![ExtentIndex(3)])
    );
    assert_eq!(read_markers(&image, old_roots, 0), [(1, 1)]);
}

#[test]
fn nugget_with_an_unreadable_block_is_deferred_and_its_sibling_is_not() {
    let image = TestImage::new(16, CONFIG);
    let changes = [journal_change(&image, 0, 3, 0, 1), journal_change(&image, 1, 4, 0, 2)];
    image.storage.unreadable_blocks.lock().insert(changes[0].flake_locations[0].block);
    let (job, roots) = write_checkpoint(&image, &changes);
    assert_eq!([0, 1].map(|nugget| read_markers(&image, roots, nugget)), [vec![], vec![(2, 2)]]);
    let Deferrals { nuggets, retained_extents, retained_journal_blocks, .. } = job.deferrals;
    assert!(nuggets.len() == 1 && nuggets[0].flakes == [(0, changes[0].flake_locations[0])]);
    assert_eq!((retained_extents, retained_journal_blocks), ([ExtentIndex(3)].into(), [1].into()));
}

#[test]
fn extent_that_only_the_old_tree_names_is_freed() {
    let image = TestImage::new(16, CONFIG);
    let (job, roots) = write_checkpoint(&image, &[journal_change(&image, 0, 3, 0, 1)]);
    image.tree.install(roots, job.replaced_nodes());
    // A nugget that was deferred is logged again without its previous extent.
    let (_, roots) = write_checkpoint(&image, &[journal_change(&image, 0, 4, 0, 2)]);
    assert_eq!(list_used_extents(&image, roots), [4]);
}

#[test]
fn deferred_nugget_does_not_free_its_former_extent_under_a_new_owner() {
    let image = TestImage::new(16, CONFIG);
    let install_checkpoint = |changes: &[NuggetChange]| {
        let (job, roots) = write_checkpoint(&image, changes);
        image.tree.install(roots, job.replaced_nodes());
        roots
    };
    install_checkpoint(&[journal_change(&image, 0, 3, 0, 1)]);
    let relocation = journal_change(&image, 0, 4, 0, 2);
    image.storage.unreadable_blocks.lock().insert(relocation.flake_locations[0].block);
    install_checkpoint(&[relocation, journal_change(&image, 1, 3, 0, 3)]);

    image.storage.unreadable_blocks.lock().clear();
    let roots = install_checkpoint(&[journal_change(&image, 0, 4, 0, 2)]);
    assert_eq!(list_used_extents(&image, roots), [3, 4]);
    assert_eq!([0, 1].map(|nugget| read_markers(&image, roots, nugget)), [[(2, 2)], [(3, 3)]]);
}
