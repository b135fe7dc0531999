//! Verification bypasses the cache, and repairs commit records. The modules `damage` and `mirrors`
//! test the other redundant copies.

use std::ops::ControlFlow;

use crate::support::*;

#[test]
fn corruption_is_found_in_space_added_during_verification() {
    let (machine, volume) = create_volume(NUGGET);
    fill_range(&volume, nugget_range(0), 1);
    let report = volume.verify(&mut |_, _| {
        if volume.size() == NUGGET {
            volume.grow(2 * NUGGET).unwrap();
            fill_range(&volume, nugget_range(1), 2);
            flip_bit(&machine, machine.read_geometry().unwrap().extent_bytes(1).start);
        }
        ControlFlow::Continue(())
    });
    let report = report.unwrap();
    assert_eq!(report.corrupt.ranges, [("main".to_owned(), flake_range(128))]);
    assert_eq!(report.checked, 2 * NUGGET);
}

#[test]
fn record_part_from_another_history_is_detected_and_repaired() {
    let (machine, volume) = create_volume(NUGGET);
    volume.close().unwrap();
    let fork = (machine.image.snapshot(), machine.counter.snapshot());
    let commit = |byte| {
        let volume = reopen_volume(&machine);
        fill_range(&volume, flake_range(0), byte);
        volume.flush().unwrap();
        let records = find_record_blocks(&machine);
        (volume, records[records.len() - 1].clone())
    };
    let (_, block_range) = commit(1);
    let foreign = read_image(&machine, block_range.clone());
    machine.image.restore(fork.0);
    machine.counter.restore(fork.1);
    let (volume, second_block_range) = commit(2);
    assert_eq!(block_range, second_block_range);

    machine.image.modify_range(block_range.clone(), |block| block.copy_from_slice(&foreign));
    let report = verify_volume(&volume);
    assert_eq!((report.count_bad_copies(), report.is_repaired), (1, true));
    flip_bit(&machine, block_range.start - FLAKE);
    machine.cut_power();
    assert_filled(&reopen_volume(&machine), flake_range(0), 2);
}

#[test]
fn record_with_both_copies_corrupt_is_superseded_by_a_checkpoint() {
    let (machine, volume) = create_volume(NUGGET);
    for index in 0..2 {
        fill_range(&volume, flake_range(index), 1);
        volume.flush().unwrap();
    }
    let records = find_record_blocks(&machine);
    records[records.len() - 4..][..2].iter().for_each(|block| flip_bit(&machine, block.start));
    assert_eq!(verify_volume(&volume).count_bad_copies(), 2);
    machine.cut_power();
    assert_filled(&reopen_volume(&machine), 0..2 * FLAKE, 1);
}

#[test]
fn corruption_hidden_by_the_page_cache_is_found_in_every_group() {
    let (machine, volume) = create_volume(600 * NUGGET);
    (0..600).for_each(|index| fill_range(&volume, flake_range(index * 128), 1));
    volume.close().unwrap();
    let volume = reopen_volume(&machine);
    for extent in [0, 599] {
        let start = machine.read_geometry().unwrap().extent_bytes(extent).start;
        machine.image.drop_durable_blocks(start..start + FLAKE);
    }
    assert_filled(&volume, flake_range(599 * 128), 1);
    assert_eq!(find_corrupt_ranges(&volume), [flake_range(0), flake_range(599 * 128)]);
}
