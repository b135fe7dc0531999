//! Each attack's change to the image or the counter. None of them uses a key.

use std::fs;
use std::ops::Range;

use sluicebox_test_support::{FLAKE_SIZE, NUGGET_SIZE, generate_bytes};

use super::disk_format::get_block_range;
use super::fixture::AttackFixture;
use super::history::{OVERWRITTEN_FLAKE, Snapshot, TRIMMED_FLAKE, TRIMMED_NUGGET};
use super::sluicebox::{CIPHER, OTHER_CIPHER};

/// A leaf has an entry for each flake, in which one byte names the cipher.
const ENTRY_SIZE: usize = 32;
const CIPHER_OFFSET_IN_ENTRY: usize = 30;
/// The offset of the free map's page within each quarter of a node area.
const FREE_MAP_PAGE_OFFSET: usize = 20 * FLAKE_SIZE;

fn get_node_area(fixture: &AttackFixture<'_>) -> Range<usize> {
    fixture.layout.nodes.clone().unwrap()
}

/// Returns the start offset of each slot of each copy of the nodes.
fn get_node_quarters(fixture: &AttackFixture<'_>) -> impl Iterator<Item = usize> {
    get_node_area(fixture).step_by(get_node_area(fixture).len() / 4)
}

fn find_last_record(fixture: &AttackFixture<'_>) -> [usize; 2] {
    fixture.find_last_flushed_blocks(fixture.layout.records.clone().unwrap()).try_into().unwrap()
}

fn find_last_journalled_flake(fixture: &AttackFixture<'_>) -> usize {
    let (journal, records) = (fixture.layout.journal.as_ref(), fixture.layout.records.as_ref());
    fixture.find_last_flushed_blocks(records.unwrap().end..journal.unwrap().end)[0]
}

/// Returns the ranges of the first nugget and of each slot of its leaf.
fn get_nugget_and_leaf_ranges(fixture: &AttackFixture<'_>) -> impl Iterator<Item = Range<usize>> {
    fixture
        .layout
        .get_leaf_ranges(0)
        .into_iter()
        .chain([fixture.layout.get_data_range(0, NUGGET_SIZE)])
}

fn splice_nugget(fixture: &AttackFixture<'_>, from: &Snapshot) {
    get_nugget_and_leaf_ranges(fixture).for_each(|range| fixture.copy_from_snapshot(from, range));
}

pub fn flip_flake(fixture: &AttackFixture<'_>) {
    fixture.flip_bytes([fixture.layout.data + OVERWRITTEN_FLAKE]);
}

pub fn flip_journalled_flake(fixture: &AttackFixture<'_>) {
    fixture.flip_bytes([find_last_journalled_flake(fixture)]);
}

pub fn flip_leaf(fixture: &AttackFixture<'_>) {
    fixture.flip_bytes(fixture.layout.leaf_slots.clone());
}

pub fn flip_first_nodes(fixture: &AttackFixture<'_>) {
    let area = get_node_area(fixture);
    fixture.flip_bytes((area.start..area.start.midpoint(area.end)).step_by(FLAKE_SIZE));
}

pub fn flip_all_nodes(fixture: &AttackFixture<'_>) {
    fixture.flip_bytes(get_node_area(fixture).step_by(FLAKE_SIZE));
}

pub fn flip_free_map(fixture: &AttackFixture<'_>) {
    for page in get_node_quarters(fixture).map(|quarter| quarter + FREE_MAP_PAGE_OFFSET) {
        assert!(
            fixture.read(&get_block_range(page)) != [0; FLAKE_SIZE],
            "the block at {page} is zero, expected the free map"
        );
        fixture.flip_bytes([page]);
    }
}

pub fn flip_last_record_once(fixture: &AttackFixture<'_>) {
    fixture.flip_bytes([find_last_record(fixture)[0]]);
}

pub fn flip_last_record(fixture: &AttackFixture<'_>) {
    fixture.flip_bytes(find_last_record(fixture));
}

pub fn flip_earlier_record(fixture: &AttackFixture<'_>) {
    fixture.flip_bytes(find_last_record(fixture).map(|copy| copy - 2 * FLAKE_SIZE));
}

pub fn flip_first_header(fixture: &AttackFixture<'_>) {
    fixture.flip_bytes([fixture.layout.headers[0].start]);
}

pub fn flip_all_headers(fixture: &AttackFixture<'_>) {
    fixture.flip_bytes(fixture.layout.headers.iter().map(|header| header.start));
}

/// The new byte is a letter, so that the base64 of a LUKS2 keyslot stays valid whatever its salt is.
pub fn flip_keyslot(fixture: &AttackFixture<'_>) {
    fixture.edit_headers(|header, copy| {
        let keyslot = fixture.history.find_keyslot_range(header);
        let byte = &mut copy[keyslot.start.midpoint(keyslot.end) - header.start];
        *byte = if *byte == b'A' { b'B' } else { b'A' };
    });
}

pub fn swap_flakes(fixture: &AttackFixture<'_>) {
    fixture.swap_ranges(
        fixture.layout.get_data_range(0, FLAKE_SIZE),
        fixture.layout.get_data_range(FLAKE_SIZE, FLAKE_SIZE),
    );
}

pub fn swap_nuggets(fixture: &AttackFixture<'_>) {
    fixture.swap_ranges(
        fixture.layout.get_data_range(0, NUGGET_SIZE),
        fixture.layout.get_data_range(NUGGET_SIZE, NUGGET_SIZE),
    );
    for (left, right) in fixture
        .layout
        .get_leaf_ranges(0)
        .into_iter()
        .zip(fixture.layout.get_leaf_ranges(NUGGET_SIZE))
    {
        fixture.swap_ranges(left, right);
    }
}

pub fn replay_flake(fixture: &AttackFixture<'_>) {
    fixture.copy_from_snapshot(
        &fixture.history.old,
        fixture.layout.get_data_range(OVERWRITTEN_FLAKE, FLAKE_SIZE),
    );
}

pub fn replay_flake_and_leaf(fixture: &AttackFixture<'_>) {
    fixture.replay_with_leaf(OVERWRITTEN_FLAKE, FLAKE_SIZE);
}

pub fn replay_journalled_flake(fixture: &AttackFixture<'_>) {
    let last = find_last_journalled_flake(fixture);
    fixture.write(last, &fixture.read(&get_block_range(last - FLAKE_SIZE)));
}

/// The whole of the old tree and its data, with each node in both of its slots.
pub fn replay_checkpoint(fixture: &AttackFixture<'_>) {
    let area = get_node_area(fixture);
    let old_nodes = &fixture.history.old.image[area.start..][..area.len() / 4];
    get_node_quarters(fixture).for_each(|quarter| fixture.write(quarter, old_nodes));
    (0..=TRIMMED_NUGGET)
        .step_by(NUGGET_SIZE)
        .for_each(|offset| fixture.replay_with_leaf(offset, NUGGET_SIZE));
}

pub fn replay_journal(fixture: &AttackFixture<'_>) {
    fixture.copy_from_snapshot(&fixture.history.old, fixture.layout.journal.clone().unwrap());
}

pub fn replay_first_header(fixture: &AttackFixture<'_>) {
    fixture.copy_from_snapshot(&fixture.history.with_old_header, fixture.layout.headers[0].clone());
}

pub fn replay_all_headers(fixture: &AttackFixture<'_>) {
    fixture.copy_from_snapshot(&fixture.history.with_old_header, 0..fixture.layout.headers_end);
}

/// Replays all headers and keyslots except the second header, because LUKS2 stores key material after it.
pub fn replay_first_keyslot(fixture: &AttackFixture<'_>) {
    replay_all_keyslots(fixture);
    fixture.copy_from_snapshot(&fixture.history.current, fixture.layout.headers[1].clone());
}

pub fn replay_all_keyslots(fixture: &AttackFixture<'_>) {
    fixture.copy_from_snapshot(&fixture.history.with_removed_key, 0..fixture.layout.headers_end);
}

pub fn replay_image(fixture: &AttackFixture<'_>) {
    fixture.history.old.restore_image(fixture.history.sandbox);
}

pub fn roll_back_one_commit(fixture: &AttackFixture<'_>) {
    fixture.get_first_flush_snapshot().restore_image(fixture.history.sandbox);
}

pub fn splice_nugget_of_clone(fixture: &AttackFixture<'_>) {
    splice_nugget(fixture, &fixture.history.clone);
}

pub fn splice_records_of_clone(fixture: &AttackFixture<'_>) {
    fixture.copy_from_snapshot(&fixture.history.clone, fixture.layout.records.clone().unwrap());
}

pub fn substitute_clone(fixture: &AttackFixture<'_>) {
    fixture.history.clone.restore_image(fixture.history.sandbox);
}

pub fn splice_nugget_of_other(fixture: &AttackFixture<'_>) {
    splice_nugget(fixture, &fixture.history.other);
}

pub fn splice_header_of_other(fixture: &AttackFixture<'_>) {
    fixture.copy_from_snapshot(&fixture.history.other, 0..fixture.layout.headers_end);
}

pub fn substitute_other(fixture: &AttackFixture<'_>) {
    fixture.history.other.restore_image(fixture.history.sandbox);
}

pub fn zero_flake(fixture: &AttackFixture<'_>) {
    fixture.write(fixture.layout.data + OVERWRITTEN_FLAKE, &[0; FLAKE_SIZE]);
}

pub fn punch_nugget(fixture: &AttackFixture<'_>) {
    get_nugget_and_leaf_ranges(fixture).for_each(|range| fixture.punch_hole(range));
}

pub fn replay_trimmed_flake(fixture: &AttackFixture<'_>) {
    fixture.replay_with_leaf(TRIMMED_FLAKE, FLAKE_SIZE);
}

pub fn replay_trimmed_nugget(fixture: &AttackFixture<'_>) {
    fixture.replay_with_leaf(TRIMMED_NUGGET, NUGGET_SIZE);
}

pub fn truncate(fixture: &AttackFixture<'_>) {
    fixture.truncate(fixture.layout.data + NUGGET_SIZE);
}

/// A leaf is sealed with a stream cipher, so flipping bits of it flips the same bits of the label.
pub fn relabel_flake(fixture: &AttackFixture<'_>) {
    let label = OVERWRITTEN_FLAKE / FLAKE_SIZE * ENTRY_SIZE + CIPHER_OFFSET_IN_ENTRY;
    for leaf in fixture.layout.get_leaf_ranges(OVERWRITTEN_FLAKE) {
        fixture.edit_range(&leaf, |leaf| leaf[label] ^= CIPHER.number() ^ OTHER_CIPHER.number());
    }
}

pub fn relabel_header(fixture: &AttackFixture<'_>) {
    let history = fixture.history;
    fixture.edit_headers(|_, copy| history.disk_format.relabel_cipher(history.sandbox, copy));
}

pub fn delete_counter(fixture: &AttackFixture<'_>) {
    fs::remove_file(fixture.history.sandbox.path(fixture.get_counter_path())).unwrap();
}

/// Flips a byte of the count in both slots, because either may be the latest.
pub fn flip_counter(fixture: &AttackFixture<'_>) {
    [24, FLAKE_SIZE + 24]
        .into_iter()
        .for_each(|offset| fixture.history.sandbox.flip_byte(fixture.get_counter_path(), offset));
}

pub fn randomize_counter(fixture: &AttackFixture<'_>) {
    let (sandbox, counter_path) = (fixture.history.sandbox, fixture.get_counter_path());
    sandbox.write_file(counter_path, &generate_bytes(5, sandbox.read_file(counter_path).len()));
}

pub fn swap_counter_with_other(fixture: &AttackFixture<'_>) {
    let history = fixture.history;
    fixture.overwrite_counter(&history.other, history.other_identity.as_ref().unwrap());
}

pub fn swap_counter_with_clone(fixture: &AttackFixture<'_>) {
    fixture.restore_counter(&fixture.history.clone);
}

pub fn restore_counter(fixture: &AttackFixture<'_>) {
    fixture.restore_counter(&fixture.history.old);
}

pub fn restore_counter_by_one(fixture: &AttackFixture<'_>) {
    fixture.restore_counter(fixture.get_first_flush_snapshot());
}

pub fn restore_image_and_counter(fixture: &AttackFixture<'_>) {
    fixture.history.old.restore(fixture.history.sandbox);
}
