//! Races between writes, commits, checkpoint write-back and reads, each forced at its critical
//! point.

use std::sync::Arc;

use sluicebox_sim::{DiskAccess, Fault, Machine};
use sluicebox_volume::Volume;

use crate::support::*;

/// Runs `action` during the next sync of `disk`, and then stops the machine.
fn run_during_sync_and_stop(
    machine: &Machine,
    disk: &sluicebox_sim::Disk,
    volume: &Arc<Volume>,
    action: fn(&Volume),
) {
    let (image, faults, volume) = (machine.image.clone(), machine.faults.clone(), volume.clone());
    let action = move || {
        action(&volume);
        sluicebox_block::Storage::sync(&image).unwrap();
        faults.schedule(0, Fault::Stop);
    };
    disk.set_hook(DiskAccess::Sync, action);
}

#[test]
fn flake_trimmed_in_a_pending_commit_is_not_overwritten_in_place() {
    let (machine, volume) = create_volume(NUGGET);
    let volume = Arc::new(volume);
    fill_range(&volume, 0..2 * FLAKE, 1);
    run_checkpoint(&volume);
    trim_range(&volume, flake_range(0));
    run_during_sync_and_stop(&machine, &machine.image, &volume, |volume| {
        fill_range(volume, flake_range(0), 2)
    });
    volume.flush().unwrap_err();
    machine.cut_power();
    // The second write is durable, and the trim's record is not.
    let records = find_record_blocks(&machine);
    records[records.len() - 2..].iter().for_each(|copy| flip_bit(&machine, copy.start));
    assert_filled(&reopen_volume(&machine), flake_range(0), 1);
}

#[test]
fn flake_first_written_in_a_pending_commit_is_not_overwritten_in_place() {
    let (machine, volume) = create_volume(NUGGET);
    let volume = Arc::new(volume);
    fill_range(&volume, flake_range(0), 1);
    run_during_sync_and_stop(&machine, &machine.counter, &volume, |volume| {
        fill_range(volume, flake_range(0), 2)
    });
    volume.flush().unwrap_err();
    // The counter's write persists despite the failed sync.
    machine.faults.clear();
    assert_filled(&reopen_volume(&machine), flake_range(0), 1);
}

#[test]
fn extent_is_not_reused_while_checkpoint_write_back_targets_it() {
    let (_machine, volume) = create_volume(2 * NUGGET);
    fill_range(&volume, nugget_range(0), 1);
    run_checkpoint(&volume);
    fill_range(&volume, flake_range(9), 2);
    volume.advance_checkpoint().unwrap();

    fill_range(&volume, nugget_range(0), 3);
    volume.flush().unwrap();
    fill_range(&volume, nugget_range(1), 4);
    (0..2).for_each(|_| volume.advance_checkpoint().unwrap());
    assert_filled(&volume, nugget_range(0), 3);
    assert_filled(&volume, nugget_range(1), 4);
}

#[test]
fn writer_that_outpaces_a_checkpoint_is_throttled_before_it_blocks() {
    let (_machine, volume) = create_volume(2 * NUGGET);
    fill_range(&volume, nugget_range(0), 1);
    assert!(volume.write_delay().is_zero());
    volume.advance_checkpoint().unwrap();

    let try_write_flake = |_: &_| volume.try_write(0, &mut [2; FLAKE as usize]).unwrap() > 0;
    let delays =
        Vec::from_iter((0..10_000).take_while(try_write_flake).map(|_| volume.write_delay()));
    assert!(delays.is_sorted() && delays[0].is_zero(), "{delays:?}");
    assert!(delays[delays.len() - 1].as_millis() >= 5, "{delays:?}");
    run_checkpoint(&volume);
    assert!(volume.write_delay().is_zero());
}

#[test]
fn writer_is_throttled_when_the_frozen_layer_fills_over_half_of_the_ring() {
    let (_machine, volume) = create_volume(2 * NUGGET);
    fill_range(&volume, nugget_range(0), 1);
    let measure_last_delay = || {
        let try_write_flake = |_: &_| volume.try_write(0, &mut [2; FLAKE as usize]).unwrap() > 0;
        (0..10_000).take_while(try_write_flake).map(|_| volume.write_delay()).last().unwrap()
    };
    assert!(measure_last_delay().as_millis() >= 5);
    // Only the commit of this checkpoint remains.
    (0..2).for_each(|_| volume.advance_checkpoint().unwrap());
    assert!(measure_last_delay().as_millis() >= 5);
}

#[test]
fn every_visible_change_updates_the_region_version() {
    let (_machine, volume) = create_volume(2 * NUGGET);
    let region = volume.add_region("other", NUGGET, parse_cipher("chacha20-poly1305")).unwrap();
    let changes: [&dyn Fn(); 6] = [
        &|| fill_range(&region, nugget_range(0), 1),
        &|| fill_range(&region, flake_range(0), 2),
        &|| fill_range(&region, 5..6, 3),
        &|| trim_range(&region, 5..6),
        &|| trim_range(&region, nugget_range(0)),
        &|| region.remove().unwrap(),
    ];
    for change in changes {
        let before = region.version();
        change();
        assert_ne!(region.version(), before);
    }
}

#[test]
fn read_of_a_concurrently_reused_block_reports_no_integrity_error() {
    let write_back: fn(&Volume) = |volume| {
        fill_range(volume, flake_range(0), 2);
        run_checkpoint(volume);
    };
    let reuse: fn(&Volume) = |volume| {
        fill_range(volume, nugget_range(0), 2);
        volume.flush().unwrap();
        fill_range(volume, nugget_range(1), 9);
    };
    let punch: fn(&Volume) = |volume| {
        trim_range(volume, nugget_range(0));
        volume.flush().unwrap();
    };
    for (racing_action, expected) in [(write_back, 2), (reuse, 2), (punch, 0)] {
        // With a cold cache, the race is with the read of a tree node.
        for is_cold in [false, true] {
            let (machine, mut volume) = create_volume(2 * NUGGET);
            fill_range(&volume, nugget_range(0), 1);
            run_checkpoint(&volume);
            if is_cold {
                volume = reopen_volume(&machine);
            }
            let (volume, image) = (&Arc::new(volume), &machine.image);
            let racing_volume = volume.clone();
            image.set_hook(DiskAccess::Read, move || racing_action(&racing_volume));
            assert_filled(volume, flake_range(0), expected);
            assert_eq!(volume.status().integrity_errors, 0);
        }
    }
}
