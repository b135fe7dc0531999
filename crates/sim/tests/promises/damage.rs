//! Promises 2 and 6: corruption is always detected, and affects only a small range.

use std::ops::Range;

use sluicebox_block::Storage;
use sluicebox_sim::{Disk, Fault, Machine, Snapshot};
use sluicebox_volume::{Access, ConversionMode, Error, Volume};

use crate::support::*;

#[track_caller]
fn assert_only_corrupt(volume: &Volume, expected: Range<u64>) {
    assert_eq!(find_corrupt_ranges(volume), Vec::from([expected; 1]));
}

#[test]
fn corrupt_flake_fails_alone_and_is_repaired_by_a_write_or_trim() {
    let machine = create_filled_volume(2);
    [5, 7]
        .into_iter()
        .for_each(|index| flip_bit(&machine, locate_flake(&machine, index).start + 100));
    let volume = reopen_volume(&machine);
    assert_corrupt(&volume, flake_range(5));
    assert_eq!(volume.status().integrity_errors, 1);
    assert_corrupt(&volume, 5 * FLAKE + 4000..5 * FLAKE + 4001);
    assert!(matches!(volume.write(5 * FLAKE, &mut [2]), Err(Error::Damaged(_))));
    assert_eq!(volume.try_read(0, &mut [0; 6 * FLAKE as usize]), 0);
    [4, 6].into_iter().for_each(|index| assert_filled(&volume, flake_range(index), 1));
    assert_eq!(find_corrupt_ranges(&volume), [flake_range(5), flake_range(7)]);

    fill_range(&volume, flake_range(5), 2);
    trim_range(&volume, flake_range(7));
    assert_filled(&volume, flake_range(5), 2);
    assert_filled(&volume, flake_range(7), 0);
    assert_eq!(verify_volume(&volume).corrupt.byte_count, 0);
}

#[test]
fn corrupt_partial_last_flake_is_repaired_by_overwriting_it() {
    let (machine, volume) = create_volume(FLAKE + 512);
    fill_range(&volume, 0..FLAKE + 512, 1);
    flip_bit(&machine, locate_flake(&machine, 1).start);
    assert_only_corrupt(&volume, FLAKE..FLAKE + 512);
    fill_range(&volume, FLAKE..FLAKE + 512, 2);
    assert_filled(&volume, FLAKE..FLAKE + 512, 2);
}

#[test]
fn moved_zeroed_or_replayed_flake_is_never_returned() {
    let machine = create_filled_volume(1);
    let old = read_image(&machine, locate_flake(&machine, 0));
    let volume = reopen_volume(&machine);
    fill_range(&volume, flake_range(0), 2);
    volume.close().unwrap();

    let adjacent_block = read_image(&machine, locate_flake(&machine, 2));
    for (index, bytes) in [(0, old), (1, adjacent_block), (3, vec![0; FLAKE as usize])] {
        machine
            .image
            .modify_range(locate_flake(&machine, index), |block| block.copy_from_slice(&bytes));
    }
    assert_eq!(find_corrupt_ranges(&reopen_volume(&machine)), [0..2 * FLAKE, flake_range(3)]);
}

#[test]
fn corrupt_leaf_affects_one_nugget_and_does_not_block_checkpoints() {
    let machine = create_filled_volume(3);
    let leaves = find_nonzero_blocks(&machine, machine.read_geometry().unwrap().leaf_area_bytes(0));
    flip_bit(&machine, leaves[1].start);
    let volume = reopen_volume(&machine);
    assert_only_corrupt(&volume, nugget_range(1));

    fill_range(&volume, flake_range(128), 2);
    volume.close().unwrap();
    let volume = reopen_volume(&machine);
    assert_filled(&volume, flake_range(128), 2);
    assert_only_corrupt(&volume, NUGGET + FLAKE..2 * NUGGET);
    fill_range(&volume, nugget_range(1), 3);
    assert_eq!(verify_volume(&volume).corrupt.byte_count, 0);
    assert_eq!(volume.status().flakes_by_cipher[0].1, 3 * 128);
}

#[test]
fn corrupt_journal_block_stays_corrupt_after_write_back() {
    let machine = create_filled_volume(1);
    let volume = reopen_volume(&machine);
    fill_range(&volume, 0..3 * FLAKE, 2);
    volume.flush().unwrap();
    machine.cut_power();
    flip_bit(&machine, machine.read_geometry().unwrap().data_ring_bytes().start + FLAKE);

    let volume = reopen_volume(&machine);
    assert_only_corrupt(&volume, flake_range(1));
    [0, 2].into_iter().for_each(|index| assert_filled(&volume, flake_range(index), 2));
}

#[test]
fn any_one_block_of_redundant_metadata_is_recovered_and_repaired() {
    let machine = create_filled_volume(2);
    let volume = reopen_volume(&machine);
    fill_range(&volume, flake_range(0), 2);
    volume.flush().unwrap();
    machine.cut_power();
    let (image, counter, geometry) =
        (machine.image.snapshot(), machine.counter.snapshot(), machine.read_geometry().unwrap());
    let areas = geometry
        .header_bytes()
        .into_iter()
        .chain([geometry.record_ring_bytes(), geometry.node_area_bytes(0)]);
    let blocks: Vec<_> = areas.flat_map(|area| find_nonzero_blocks(&machine, area)).collect();
    assert!(blocks.len() > 30);

    let mut detected_count = 0;
    for (block, is_unreadable) in blocks.iter().flat_map(|block| [(block, false), (block, true)]) {
        machine.image.restore(image.clone());
        machine.counter.restore(counter.clone());
        if is_unreadable {
            machine.image.mark_unreadable(block.clone())
        } else {
            flip_bit(&machine, block.start + 200)
        }
        detected_count +=
            verify_volume(&machine.open(Access::ReadOnly).unwrap()).count_bad_copies();

        let volume = reopen_volume(&machine);
        assert_filled(&volume, flake_range(0), 2);
        assert_filled(&volume, FLAKE..2 * NUGGET, 1);
        verify_volume(&volume);
        assert_eq!(verify_volume(&volume).count_bad_copies(), 0);
    }
    // Two copies each of two records and of five nodes in each of two trees, each made corrupt and
    // unreadable. A crash could explain a corrupt header copy, so each of those counts only when it
    // is unreadable.
    assert_eq!(detected_count, 2 * (2 + 10) * 2 + 2);
}

#[test]
fn corrupt_header_copy_of_a_closed_volume_is_reported() {
    for copy in [0, NUGGET] {
        let machine = create_filled_volume(1);
        flip_bit(&machine, copy + 200);
        assert_eq!(verify_volume(&machine.open(Access::ReadOnly).unwrap()).count_bad_copies(), 1);
    }
}

#[test]
fn overwrite_repairs_a_mixed_cipher_nugget_with_an_unreadable_leaf() {
    let machine = create_filled_volume(1);
    let volume = reopen_volume(&machine);
    volume.switch(parse_cipher("chacha8"), ConversionMode::None).unwrap();
    fill_range(&volume, flake_range(0), 2);
    volume.close().unwrap();
    machine.image.mark_unreadable(machine.read_geometry().unwrap().leaf_area_bytes(0));

    let volume = reopen_volume(&machine);
    read_range(&volume, flake_range(1)).unwrap_err();
    fill_range(&volume, nugget_range(0), 3);
    volume.close().unwrap();
    let volume = reopen_volume(&machine);
    assert_filled(&volume, nugget_range(0), 3);
    assert_eq!(volume.status().flakes_by_cipher, [(parse_cipher("chacha8"), 128)]);
}

/// Corrupts both copies of both versions of the node in `slot` of the first node area.
fn corrupt_node(machine: &Machine, slot: u64) {
    let area = machine.read_geometry().unwrap().node_area_bytes(0).start;
    (0..4).for_each(|copy| flip_bit(machine, area + (slot + 32 * copy) * FLAKE));
}

#[test]
fn corrupt_free_map_is_rebuilt_without_data_loss() {
    let machine = create_filled_volume(3);
    corrupt_node(&machine, 20);
    let volume = reopen_volume(&machine);
    (2..8).for_each(|byte| fill_range(&volume, nugget_range(1), byte));
    volume.close().unwrap();
    let volume = reopen_volume(&machine);
    [(0, 1), (1, 7), (2, 1)]
        .into_iter()
        .for_each(|(index, byte)| assert_filled(&volume, nugget_range(index), byte));
    assert_eq!(verify_volume(&volume).count_bad_copies(), 0);
}

#[test]
fn corrupt_leaf_parent_never_reads_as_zeros_and_its_space_is_reclaimed() {
    let machine = create_filled_volume(66);
    corrupt_node(&machine, 0);
    let volume = reopen_volume(&machine);
    assert_only_corrupt(&volume, 0..64 * NUGGET);
    assert!(!volume.runs(0, NUGGET, 1).unwrap()[0].zero);

    fill_range(&volume, nugget_range(0), 2);
    volume.close().unwrap();
    let volume = reopen_volume(&machine);
    assert_only_corrupt(&volume, NUGGET..64 * NUGGET);
    fill_range(&volume, NUGGET..64 * NUGGET, 2);
    volume.close().unwrap();
    let volume = reopen_volume(&machine);
    assert_filled(&volume, 0..64 * NUGGET, 2);
    assert_filled(&volume, 64 * NUGGET..66 * NUGGET, 1);
    assert_eq!(volume.status().flakes_by_cipher[0].1, 66 * 128);
}

#[test]
fn corrupt_record_is_refused_and_adoption_keeps_earlier_commits() {
    let machine = create_filled_volume(1);
    let volume = reopen_volume(&machine);
    for index in 0..3 {
        fill_range(&volume, flake_range(index), 2);
        volume.flush().unwrap();
    }
    machine.cut_power();
    let records = find_record_blocks(&machine);
    records[records.len() - 4..][..2].iter().for_each(|copy| flip_bit(&machine, copy.start));

    assert!(matches!(expect_open_error(&machine), Error::Damaged(_)));
    assert_eq!(machine.examine().unwrap().report().losses.len(), 1);
    machine.adopt().unwrap().close().unwrap();
    let volume = reopen_volume(&machine);
    assert_filled(&volume, flake_range(0), 2);
    assert_filled(&volume, FLAKE..NUGGET, 1);
}

#[test]
fn loss_of_both_copies_of_the_last_record_is_reported_as_a_rollback() {
    let (machine, volume) = create_volume(NUGGET);
    fill_range(&volume, flake_range(0), 1);
    volume.flush().unwrap();
    let records = find_record_blocks(&machine);
    records[records.len() - 2..].iter().for_each(|copy| flip_bit(&machine, copy.start));
    assert!(matches!(expect_open_error(&machine), Error::RolledBack { image: 1, counter: 2 }));
}

#[test]
fn truncated_image_is_refused_and_adoption_recovers_the_rest() {
    let machine = create_filled_volume(3);
    machine.image.resize(locate_flake(&machine, 2 * 128 + 1).start).unwrap();
    assert!(matches!(expect_open_error(&machine), Error::Truncated { .. }));
    let volume = machine.adopt().unwrap();
    assert_only_corrupt(&volume, 2 * NUGGET + FLAKE..3 * NUGGET);
}

#[test]
fn change_to_any_header_byte_in_both_copies_is_detected() {
    let machine = create_filled_volume(1);
    let (image, copies) =
        (machine.image.snapshot(), machine.read_geometry().unwrap().header_bytes());
    let length =
        read_image(&machine, flake_range(0)).iter().rposition(|&byte| byte != 0).unwrap() as u64;
    for offset in 0..=length {
        machine.image.restore(image.clone());
        copies.iter().for_each(|copy| flip_bit(&machine, copy.start + offset));
        assert!(
            matches!(expect_open_error(&machine), Error::Damaged(_) | Error::NotAVolume),
            "{offset}"
        );
    }
}

#[test]
fn unreadable_pair_after_the_last_record_does_not_prevent_opening() {
    let machine = create_filled_volume(1);
    let end = find_record_blocks(&machine).pop().unwrap().end;
    machine.image.mark_unreadable(end..end + 2 * FLAKE);
    assert_filled(&reopen_volume(&machine), nugget_range(0), 1);
}

#[test]
fn adoption_without_a_counter_reports_a_discarded_last_commit_as_a_loss() {
    let (machine, volume) = create_volume(NUGGET);
    fill_range(&volume, 0..2 * FLAKE, 1);
    volume.flush().unwrap();
    flip_bit(&machine, locate_flake(&machine, 0).start);
    machine.counter.restore(Snapshot::default());
    assert_eq!(machine.examine().unwrap().report().losses.len(), 1);
}

#[test]
fn open_without_a_counter_keeps_the_last_commit_and_fails_only_its_corrupt_flake() {
    let (machine, volume) = create_volume(NUGGET);
    fill_range(&volume, 0..33 * FLAKE, 1);
    volume.flush().unwrap();
    flip_bit(&machine, locate_flake(&machine, 7).start);
    let volume = machine.unlock().unwrap().open_without_counter().unwrap();
    assert_only_corrupt(&volume, flake_range(7));
    assert_filled(&volume, 8 * FLAKE..33 * FLAKE, 1);
}

#[test]
fn power_cut_during_adoption_never_loses_the_only_current_header() {
    let mut machine = create_filled_volume(1);
    let old = read_image(&machine, flake_range(0));
    machine.counter.restore(Snapshot::default());
    machine.adopt().unwrap().close().unwrap();
    machine.image.modify_range(flake_range(0), |block| block.copy_from_slice(&old));
    flip_bit(&machine, NUGGET + 100);
    let image = machine.image.snapshot();
    for operation_count in 0..400 {
        machine.image.restore(image.clone());
        machine.counter = Disk::new(machine.faults.clone(), operation_count);
        machine.faults.schedule(operation_count, Fault::Stop);
        drop(machine.adopt());
        machine.cut_power();
        assert_filled(&machine.adopt().unwrap(), flake_range(0), 1);
    }
}
