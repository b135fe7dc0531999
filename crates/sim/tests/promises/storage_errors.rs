//! Promises 4 and 6: a storage error is never reported as tampering, and never made permanent.

use std::ops::{ControlFlow, Range};

use sluicebox_sim::{Fault, Machine, start_rekey};
use sluicebox_volume::{Access, ConversionMode, Error, Volume};

use crate::support::*;

/// Asserts that `expected` is the only failing range, and that it fails as a storage error.
#[track_caller]
fn assert_only_unreadable(volume: &Volume, expected: Range<u64>) {
    assert!(matches!(read_range(volume, expected.clone()), Err(Error::Unreadable(_))));
    let report = verify_volume(volume);
    assert_eq!(report.unreadable.ranges, [("main".to_owned(), expected)]);
    assert_eq!((report.corrupt.byte_count, report.corrupt_copies), (0, 0));
    assert_eq!(volume.status().integrity_errors, 0);
}

fn mark_sector_unreadable(machine: &Machine, offset: u64) {
    machine.image.mark_unreadable(offset..offset + 512);
}

/// Wraps the journal and reuses every spare extent, with writes to nugget 1 that leave it filled
/// with 9.
fn reuse_all_space(volume: &Volume) {
    for byte in [5, 6, 7, 8, 9] {
        fill_range(volume, nugget_range(1), byte);
        (128..384).for_each(|index| fill_range(volume, flake_range(128 + index % 50), byte));
    }
}

/// Runs background tasks until one reports a storage error.
fn run_background_tasks_until_stalled(volume: &Volume) {
    let error = std::iter::repeat_with(|| volume.advance_background_task())
        .take(1000)
        .find_map(Result::err)
        .expect("no background task reported a storage error in 1000 steps");
    assert!(matches!(error, Error::Unreadable(_)), "{error}");
}

#[test]
fn bad_sector_fails_one_flake_although_the_cache_fails_its_whole_folio() {
    let machine = create_filled_volume(4);
    mark_sector_unreadable(&machine, locate_flake(&machine, 130).start + 1024);
    let volume = reopen_volume(&machine);
    assert_filled(&volume, 0..130 * FLAKE, 1);
    assert_filled(&volume, 131 * FLAKE..4 * NUGGET, 1);
    assert_only_unreadable(&volume, flake_range(130));
}

#[test]
fn conversion_mirror_build_and_rekey_skip_an_unreadable_nugget_and_finish_later() {
    let tasks: [fn(&Volume); 3] = [
        |volume| volume.switch(parse_cipher("chacha8"), ConversionMode::All).unwrap(),
        |volume| volume.add_mirror(parse_cipher("auto"), parse_cipher("chacha8")).unwrap(),
        |volume| start_rekey(volume).unwrap(),
    ];
    for (begin_task, is_leaf) in tasks.into_iter().flat_map(|it| [(it, false), (it, true)]) {
        let machine = create_filled_volume(3);
        let leaf = machine.read_geometry().unwrap().leaf_area_bytes(0).start + FLAKE;
        mark_sector_unreadable(
            &machine,
            if is_leaf { leaf } else { locate_flake(&machine, 130).start },
        );
        let volume = reopen_volume(&machine);
        begin_task(&volume);
        run_background_tasks_until_stalled(&volume);
        volume.close().unwrap();

        let volume = reopen_volume(&machine);
        run_background_tasks_until_stalled(&volume);
        assert_only_unreadable(&volume, if is_leaf { nugget_range(1) } else { flake_range(130) });
        machine.image.restore_readability();
        finish_background_tasks(&volume);
        let status = volume.status();
        assert!(status.rekey.is_none() && !status.regions[0].0.has_background_task);
        assert_filled(&volume, 0..3 * NUGGET, 1);
    }
}

#[test]
fn stalled_conversion_converts_other_nuggets_and_finishes_after_an_overwrite() {
    let machine = create_filled_volume(3);
    mark_sector_unreadable(&machine, locate_flake(&machine, 5).start);
    let volume = reopen_volume(&machine);
    volume.switch(parse_cipher("chacha8"), ConversionMode::All).unwrap();
    run_background_tasks_until_stalled(&volume);
    assert!(volume.status().flakes_by_cipher.contains(&(parse_cipher("chacha8"), 256)));
    fill_range(&volume, flake_range(5), 2);
    finish_background_tasks(&volume);
    assert_eq!(volume.status().flakes_by_cipher, [(parse_cipher("chacha8"), 384)]);
}

/// Fills `changed` with 2, and makes a sector unreadable that the checkpoint needs for `failing`.
/// `find_sector` returns that sector's offset. Checks that the checkpoint defers the nugget.
fn check_deferral(changed: Range<u64>, failing: Range<u64>, find_sector: fn(&Machine) -> u64) {
    for is_overwritten in [false, true] {
        let machine = create_filled_volume(2);
        let volume = reopen_volume(&machine);
        fill_range(&volume, changed.clone(), 2);
        volume.flush().unwrap();
        mark_sector_unreadable(&machine, find_sector(&machine));
        machine.cut_power();

        for _ in 0..2 {
            let volume = reopen_volume(&machine);
            reuse_all_space(&volume);
            assert_only_unreadable(&volume, failing.clone());
            volume.close().unwrap();
        }
        let volume = reopen_volume(&machine);
        if is_overwritten {
            fill_range(&volume, nugget_range(0), 2);
        } else {
            machine.image.restore_readability();
        }
        reuse_all_space(&volume);
        volume.close().unwrap();

        let volume = reopen_volume(&machine);
        assert_filled(&volume, changed.clone(), 2);
        assert_filled(&volume, changed.end..NUGGET, if is_overwritten { 2 } else { 1 });
        assert_filled(&volume, nugget_range(1), 9);
        assert_eq!(verify_volume(&volume).unreadable.byte_count, 0);
        assert_eq!(volume.status().flakes_by_cipher[0].1, 256);
    }
}

#[test]
fn checkpoint_keeps_an_unreadable_flake_in_the_journal() {
    check_deferral(0..3 * FLAKE, flake_range(1), |machine| {
        machine.read_geometry().unwrap().data_ring_bytes().start + FLAKE
    });
}

#[test]
fn checkpoint_keeps_an_unreadable_flake_in_its_previous_extent() {
    check_deferral(0..100 * FLAKE, flake_range(120), |machine| locate_flake(machine, 120).start);
}

#[test]
fn checkpoint_keeps_an_unreadable_leaf() {
    for changed in [0..FLAKE, 0..100 * FLAKE] {
        check_deferral(changed.clone(), changed.end..NUGGET, |machine| {
            machine.read_geometry().unwrap().leaf_area_bytes(0).start
        });
    }
}

#[test]
fn power_cut_at_any_operation_of_a_deferral_loses_nothing() {
    let machine = create_filled_volume(2);
    let (image, counter) = (machine.image.snapshot(), machine.counter.snapshot());
    for operation_count in 0.. {
        machine.image.restore(image.clone());
        machine.counter.restore(counter.clone());
        let volume = reopen_volume(&machine);
        fill_range(&volume, 0..100 * FLAKE, 2);
        volume.flush().unwrap();
        mark_sector_unreadable(&machine, locate_flake(&machine, 120).start);
        machine.faults.schedule(operation_count, Fault::Stop);
        let is_finished = volume.close().is_ok() && !machine.faults.is_stopped();
        machine.cut_power();

        let volume = reopen_volume(&machine);
        (3..9).for_each(|byte| fill_range(&volume, nugget_range(1), byte));
        machine.image.restore_readability();
        assert_filled(&volume, 0..100 * FLAKE, 2);
        assert_filled(&volume, 100 * FLAKE..NUGGET, 1);
        if is_finished {
            break;
        }
    }
}

#[test]
fn unreadable_inner_node_is_reported_and_never_replaced() {
    let machine = create_filled_volume(66);
    let nodes = machine.read_geometry().unwrap().node_area_bytes(0).start;
    (0..4).for_each(|copy| mark_sector_unreadable(&machine, nodes + 32 * copy * FLAKE));
    let volume = reopen_volume(&machine);
    assert_only_unreadable(&volume, 0..64 * NUGGET);
    assert!(matches!(try_fill_range(&volume, nugget_range(0), 2), Err(Error::Unreadable(_))));
    fill_range(&volume, nugget_range(65), 2);
    volume.close().unwrap();
    machine.image.restore_readability();
    assert_filled(&reopen_volume(&machine), 0..65 * NUGGET, 1);
}

#[test]
fn lost_writes_are_a_storage_error_and_fail_the_flush() {
    for seed in 0..20 {
        let (machine, volume) = create_volume(NUGGET + seed * FLAKE);
        fill_range(&volume, 0..64 * FLAKE, 1);
        machine.image.fail_writeback();
        assert!(matches!(try_fill_range(&volume, flake_range(64), 1), Err(Error::NoSpace)));
        assert!(matches!(read_range(&volume, 0..64 * FLAKE), Ok(_) | Err(Error::Failed(_))));
        assert!(matches!(volume.flush(), Err(Error::Failed(_))));
        let result = volume.verify(&mut |_, _| ControlFlow::Continue(()));
        assert!(matches!(result, Err(Error::Failed(_))));
        assert_eq!(volume.status().integrity_errors, 0);
    }
}

#[test]
fn unreadable_newest_record_is_not_a_silent_rollback_without_a_counter() {
    let (machine, volume) = create_volume(NUGGET);
    fill_range(&volume, flake_range(0), 1);
    volume.flush().unwrap();
    let records = find_record_blocks(&machine);
    records[records.len() - 2..]
        .iter()
        .for_each(|copy| mark_sector_unreadable(&machine, copy.start));
    let opened = machine.unlock().unwrap().open_without_counter();
    assert!(matches!(opened, Err(Error::Unreadable(_))));
    assert!(matches!(machine.open(Access::ReadOnly), Err(Error::Unreadable(_))));
}

#[test]
fn adoption_reports_an_unreadable_pair_anywhere_in_the_live_records() {
    // The last record occupies several pairs, so the loop also covers its later parts.
    for index_from_end in 1..=4 {
        let (machine, volume) = create_volume(2 * NUGGET);
        for bytes in [flake_range(0), flake_range(1), FLAKE..2 * NUGGET - FLAKE] {
            fill_range(&volume, bytes, 1);
            volume.flush().unwrap();
        }
        let examine_without_counter = || machine.unlock().unwrap().examine(None).unwrap();
        assert_eq!(examine_without_counter().report().storage_error, None);

        let records = find_record_blocks(&machine);
        let pair = &records[records.len() - 2 * index_from_end..][..2];
        pair.iter().for_each(|copy| mark_sector_unreadable(&machine, copy.start));
        for adoption in [machine.examine().unwrap(), examine_without_counter()] {
            let report = adoption.report();
            assert!(report.storage_error.is_some(), "pair {index_from_end} from the end");
            assert!(!report.losses.concat().contains("tampered"));
        }
        let opened = machine.unlock().unwrap().open_without_counter();
        assert!(matches!(opened, Err(Error::Unreadable(_))), "pair {index_from_end} from the end");
    }
}

/// With this seed, deferred nuggets retain every spare extent of a full volume.
#[test]
fn a_write_that_needs_a_retained_extent_is_not_refused_for_space() {
    assert!(sluicebox_sim::simulate_random_faults(1043, 250).bad_sector_errors > 0);
}

/// With this seed, the free map is recomputed from the tree while a relocated nugget is deferred.
#[test]
fn a_rekey_erases_the_extent_that_a_deferred_nugget_has_left() {
    assert!(sluicebox_sim::simulate_random_faults(1192, 250).finished_rekeys > 0);
}
