//! Backups are point-in-time copies, survive any power cut, and never open in place of their
//! volume.

use std::ops::ControlFlow;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU8, Ordering::SeqCst};
use std::thread;

use sluicebox_sim::{DiskAccess, Fault, HostSpace, Machine};
use sluicebox_volume::BackupKind::{self, Full, Incremental};
use sluicebox_volume::{
    Access, Backup, BackupReport, BackupVersion, Error, FreshnessStatus, Image, MAX_SIZE, Region,
    Volume,
};

use crate::support::*;

const BACKUP_SEED: u64 = 7;

fn begin_backup(volume: &Volume, destination: &Machine, kind: BackupKind) -> Result<Backup, Error> {
    volume.begin_backup(Arc::new(destination.image.clone()), kind)
}

fn finish_backup(backup: Backup) -> Result<BackupReport, Error> {
    backup.finish(&mut |_, _| ControlFlow::Continue(()))
}

fn run_backup(
    volume: &Volume,
    destination: &Machine,
    kind: BackupKind,
) -> Result<BackupReport, Error> {
    finish_backup(begin_backup(volume, destination, kind)?)
}

fn open_without_counter(destination: &Machine) -> Result<Volume, Error> {
    destination.unlock()?.open_without_counter()
}

/// Reads the backup version that `info` prints.
fn read_backup_version(destination: &Machine) -> Option<BackupVersion> {
    Image::peek(Arc::new(destination.image.clone())).ok()?.backup
}

/// Returns a volume that is filled with 1, its machine, and the machine of its full backup.
fn create_backed_up_volume(nugget_count: u64) -> (Machine, Volume, Machine) {
    let (machine, volume) = create_volume(nugget_count * NUGGET);
    fill_range(&volume, 0..volume.size(), 1);
    let destination = machine.create_backup_machine(BACKUP_SEED);
    assert_eq!(run_backup(&volume, &destination, Full).unwrap().copied, volume.size());
    (machine, volume, destination)
}

/// Writes a new byte value to both ends of `volume` before each step, until `backup` has its backup
/// point. Returns the last value.
fn step_to_backup_point(backup: &mut Backup, volume: &Volume) -> u8 {
    let mut bytes = 2..;
    loop {
        let byte = bytes.next().unwrap();
        fill_range(volume, flake_range(0), byte);
        fill_range(volume, volume.size() - FLAKE..volume.size(), byte);
        if backup.step().unwrap() && backup.is_in_final_round() {
            return byte;
        }
    }
}

#[test]
fn fault_at_any_operation_of_a_full_rewrite_leaves_the_old_or_the_new_backup() {
    let (machine, volume, destination) = create_backed_up_volume(6);
    let whole_volume = 0..volume.size();
    fill_range(&volume, whole_volume.clone(), 2);
    volume.close().unwrap();
    let (before, old) = (destination.image.snapshot(), read_backup_version(&destination).unwrap());
    machine.platform.set_time(old.time + 1);
    for fault in [Fault::Stop, Fault::Error] {
        let mut recovered_bytes = Vec::new();
        for operation_count in 0.. {
            destination.image.restore(before.clone());
            let errors = machine.faults.error_count();
            machine.faults.schedule(operation_count, fault);
            let is_done = run_backup(&volume, &destination, Incremental).is_ok();
            let had_fault = machine.faults.has_injected_since(errors);
            destination.image.cut_power();
            machine.cut_power();

            let recovered_byte =
                read_range(&open_without_counter(&destination).unwrap(), 0..1).unwrap()[0];
            assert_filled(
                &open_without_counter(&destination).unwrap(),
                whole_volume.clone(),
                recovered_byte,
            );
            assert!(recovered_byte == 2 || (recovered_byte == 1 && !is_done));
            let has_old_version = read_backup_version(&destination) == Some(old);
            assert!(if is_done {
                !has_old_version
            } else {
                has_old_version || recovered_byte == 2
            });
            recovered_bytes.push(recovered_byte);

            run_backup(&volume, &destination, Incremental).unwrap();
            assert_filled(&open_without_counter(&destination).unwrap(), whole_volume.clone(), 2);
            assert!(
                destination.image.allocated_bytes() < 11 * NUGGET,
                "the previous backup was not freed"
            );
            if !had_fault {
                break;
            }
        }
        assert!(recovered_bytes.iter().filter(|&&recovered_byte| recovered_byte == 1).count() > 30);
    }
}

#[test]
fn interrupted_first_backup_is_complete_or_does_not_open() {
    let (machine, volume, destination) = create_backed_up_volume(2);
    for operation_count in 0.. {
        destination.image.restore(Default::default());
        machine.faults.schedule(operation_count, Fault::Stop);
        let is_done = run_backup(&volume, &destination, Full).is_ok();
        destination.image.cut_power();
        machine.faults.clear();
        match open_without_counter(&destination) {
            Ok(backup) => assert_filled(&backup, 0..2 * NUGGET, 1),
            Err(error) => {
                assert!(!is_done, "{error}");
                assert!(matches!(
                    read_backup_version(&destination),
                    None | Some(BackupVersion::UNFINISHED)
                ));
            }
        }
        if is_done {
            break;
        }
    }
}

#[test]
fn incremental_backup_copies_only_changed_nuggets_and_frees_trimmed_ones() {
    let (_machine, volume, destination) = create_backed_up_volume(8);
    assert_eq!(run_backup(&volume, &destination, Incremental).unwrap().copied, 0);
    let allocated_before = destination.image.allocated_bytes();
    fill_range(&volume, flake_range(130), 2);
    trim_range(&volume, 4 * NUGGET..8 * NUGGET);
    volume.grow(MAX_SIZE).unwrap();
    fill_range(&volume, MAX_SIZE - FLAKE..MAX_SIZE, 3);
    let report = run_backup(&volume, &destination, Incremental).unwrap();
    assert_eq!((report.copied, report.stored), (NUGGET + FLAKE, 4 * NUGGET + FLAKE));
    assert!(destination.image.allocated_bytes() < allocated_before - 3 * NUGGET);

    let backup = open_without_counter(&destination).unwrap();
    assert_eq!(
        read_range(&backup, 0..8 * NUGGET).unwrap(),
        read_range(&volume, 0..8 * NUGGET).unwrap()
    );
    assert_filled(&backup, MAX_SIZE - FLAKE..MAX_SIZE, 3);
}

#[test]
fn dropped_backup_that_spilled_nodes_to_disk_leaves_the_previous_backup_intact() {
    let (machine, volume) = create_volume(1 << 40);
    let destination = machine.create_backup_machine(BACKUP_SEED);
    let ranges = || (0..300).map(|leaf_parent| flake_range(leaf_parent * 64 * 128 * 9));
    for (byte, kind) in [(1, Full), (2, Incremental)] {
        ranges().for_each(|range| fill_range(&volume, range, byte));
        run_backup(&volume, &destination, kind).unwrap();
    }
    ranges().for_each(|range| fill_range(&volume, range, 3));
    let mut dropped = begin_backup(&volume, &destination, Incremental).unwrap();
    while dropped.step().unwrap() {}
    drop(dropped);
    let backup = open_without_counter(&destination).unwrap();
    ranges().for_each(|range| assert_filled(&backup, range, 2));
}

#[test]
fn backup_to_a_full_destination_fails_and_keeps_the_previous_backup() {
    let (_machine, volume, destination) = create_backed_up_volume(2);
    fill_range(&volume, flake_range(0), 2);
    destination.image.set_host_space(HostSpace::Full);
    let error = run_backup(&volume, &destination, Incremental).unwrap_err();
    assert!(matches!(error, Error::InBackup(cause) if matches!(*cause, Error::NoSpace)));
    assert_filled(&open_without_counter(&destination).unwrap(), 0..2 * NUGGET, 1);
}

#[test]
fn backup_does_not_open_as_its_volume_until_adopted() {
    let (machine, volume, destination) = create_backed_up_volume(1);
    volume.close().unwrap();
    let original = machine.image.snapshot();
    machine.image.restore(destination.image.snapshot());
    assert!(matches!(expect_open_error(&machine), Error::IsBackup));
    assert!(matches!(machine.open(Access::ReadOnly), Err(Error::IsBackup)));
    assert_eq!(machine.examine().unwrap().report().freshness, FreshnessStatus::RolledBack);

    for operation_count in 0.. {
        machine.faults.schedule(operation_count, Fault::Stop);
        let is_adopted = machine.adopt().is_ok();
        machine.cut_power();
        if is_adopted {
            break;
        }
        assert_filled(&open_without_counter(&machine).unwrap(), nugget_range(0), 1);
    }
    assert_filled(&reopen_volume(&machine), nugget_range(0), 1);
    machine.image.restore(original);
    assert!(matches!(expect_open_error(&machine), Error::RolledBack { .. }));
}

#[test]
fn concurrent_backup_and_update_of_an_adopted_backup_are_rejected() {
    let (_machine, volume, destination) = create_backed_up_volume(1);
    let running = begin_backup(&volume, &destination, Incremental).unwrap();
    assert!(matches!(run_backup(&volume, &destination, Incremental), Err(Error::BackupInProgress)));
    drop(running);
    destination.adopt().unwrap().close().unwrap();
    assert!(matches!(
        run_backup(&volume, &destination, Incremental),
        Err(Error::NotBackupOfVolume(_))
    ));
    assert_filled(&reopen_volume(&destination), nugget_range(0), 1);
}

#[test]
fn corrupt_source_flake_is_reported_and_never_replaces_the_backup_copy() {
    let (machine, volume, destination) = create_backed_up_volume(2);
    corrupt_flake(&machine, 0, 5);
    fill_range(&volume, flake_range(6), 2);
    let actual = run_backup(&volume, &destination, Incremental).unwrap().damage;
    assert_eq!((actual.corrupt.byte_count, actual.count_bad_copies()), (0, 1));
    assert_filled(&open_without_counter(&destination).unwrap(), flake_range(5), 1);

    volume.close().unwrap();
    let volume = reopen_volume(&machine);
    fill_range(&volume, flake_range(130), 3);
    volume.close().unwrap();
    corrupt_flake(&machine, 1, 2);
    let error = run_backup(&volume, &destination, Incremental).unwrap_err();
    assert!(matches!(error, Error::OnlyInBackup { bytes, .. } if bytes == flake_range(130)));
    assert_filled(&open_without_counter(&destination).unwrap(), nugget_range(1), 1);

    for kind in [Full, Incremental] {
        let actual = run_backup(&volume, &destination, kind).unwrap().damage.corrupt.ranges;
        assert_eq!(
            actual,
            [flake_range(5), flake_range(130)].map(|bytes| ("main".to_owned(), bytes))
        );
        assert_eq!(
            find_corrupt_ranges(&open_without_counter(&destination).unwrap()),
            [flake_range(5), flake_range(130)]
        );
    }
}

#[test]
fn backup_stores_the_strong_copy_and_recovers_corrupt_flakes_from_the_mirror() {
    for strong in ["hc-256", "freestyle-fast"] {
        let (machine, volume) = create_volume(NUGGET);
        volume.add_mirror(parse_cipher(strong), parse_cipher("auto")).unwrap();
        finish_background_tasks(&volume);
        fill_range(&volume, 0..4 * FLAKE, 1);
        corrupt_flake(&machine, 0, 3);
        let destination = machine.create_backup_machine(BACKUP_SEED);
        let report = run_backup(&volume, &destination, Full).unwrap();
        assert_eq!((report.stored, report.damage.count_bad_copies()), (4 * FLAKE, 1));
        let restored = destination.adopt().unwrap();
        assert_filled(&restored, 0..4 * FLAKE, 1);
        assert_eq!(restored.status().regions[0].0.mirror, None);
    }
}

#[test]
fn corrupt_backup_leaf_is_recopied_and_corrupt_node_is_reported() {
    let (_machine, volume, destination) = create_backed_up_volume(2);
    let geometry = destination.read_geometry().unwrap();
    flip_bit(&destination, geometry.leaf_area_bytes(0).start);
    assert_eq!(run_backup(&volume, &destination, Incremental).unwrap().copied, NUGGET);
    assert_filled(&open_without_counter(&destination).unwrap(), 0..2 * NUGGET, 1);

    let nodes = find_nonzero_blocks(&destination, geometry.node_area_bytes(0));
    nodes.iter().for_each(|block| flip_bit(&destination, block.start));
    let error = run_backup(&volume, &destination, Incremental).unwrap_err();
    assert!(matches!(error, Error::InBackup(cause) if matches!(*cause, Error::Damaged(_))));
}

#[test]
fn nugget_that_blocks_a_write_is_copied_next_without_that_write() {
    let (_machine, volume, destination) = create_backed_up_volume(3);
    let mut backup = begin_backup(&volume, &destination, Incremental).unwrap();
    let byte = step_to_backup_point(&mut backup, &volume);
    let last = volume.size() - FLAKE;
    let write = |offset| volume.try_write(offset, &mut [0xFF; FLAKE as usize]).unwrap() > 0;
    assert_eq!([write(NUGGET), write(last)], [true, false]);
    backup.step().unwrap();
    assert_eq!([write(last), write(0)], [true, false]);
    finish_backup(backup).unwrap();

    let backup = open_without_counter(&destination).unwrap();
    assert_filled(&backup, flake_range(0), byte);
    assert_filled(&backup, FLAKE..last, 1);
    assert_filled(&backup, last..last + FLAKE, byte);
}

#[test]
fn round_that_does_not_shrink_the_dirty_set_is_followed_by_the_final_round() {
    let (_machine, volume, destination) = create_backed_up_volume(8);
    let (mut backup, mut steps) = (begin_backup(&volume, &destination, Incremental).unwrap(), 0);
    while !backup.is_in_final_round() {
        (0..8).for_each(|index| fill_range(&volume, flake_range(index * NUGGET / FLAKE), 2));
        steps += u32::from(backup.step().unwrap());
    }
    assert_eq!(steps, 8 + 1);
}

#[test]
fn writes_during_the_sync_between_rounds_do_not_starve_the_backup() {
    let (_machine, volume, destination) = create_backed_up_volume(8);
    let mut backup = begin_backup(&volume, &destination, Incremental).unwrap();
    let has_ended = (0..40).any(|_| {
        let region = Region::clone(&volume);
        let write = move || (0..4).for_each(|index| fill_range(&region, nugget_range(index), 2));
        destination.image.set_hook(DiskAccess::Sync, write);
        fill_range(&volume, flake_range(0), 3);
        !backup.step().unwrap() || backup.is_in_final_round()
    });
    assert!(has_ended);
}

#[test]
fn many_scattered_writes_to_a_copied_nugget_recopy_the_whole_nugget() {
    for (changes, copied) in [(2, 2 * FLAKE), (40, NUGGET - FLAKE)] {
        let (machine, volume) = create_volume(NUGGET);
        fill_range(&volume, nugget_range(0), 1);
        let destination = machine.create_backup_machine(BACKUP_SEED);
        let mut backup = begin_backup(&volume, &destination, Full).unwrap();
        backup.step().unwrap();
        (0..changes).for_each(|index| fill_range(&volume, flake_range(2 * index), 2));
        let expected = read_range(&volume, nugget_range(0)).unwrap();
        // The backup already has this flake, and must keep its intact copy.
        corrupt_flake(&machine, 0, 101);
        let report = finish_backup(backup).unwrap();
        assert_eq!((report.copied, report.damage.corrupt.byte_count), (NUGGET + copied, 0));
        assert!(
            read_range(&open_without_counter(&destination).unwrap(), nugget_range(0)).unwrap()
                == expected
        );
    }
}

#[test]
fn stalled_backup_releases_its_backup_point_and_unblocks_writers() {
    let (_machine, volume, destination) = create_backed_up_volume(2);
    let mut backup = begin_backup(&volume, &destination, Incremental).unwrap();
    step_to_backup_point(&mut backup, &volume);
    fill_range(&volume, 0..2 * NUGGET, 0xFF);
    assert!(!backup.is_in_final_round());
    finish_backup(backup).unwrap();
    assert_filled(&open_without_counter(&destination).unwrap(), 0..2 * NUGGET, 0xFF);
}

#[test]
fn corruption_found_before_a_backup_point_was_released_is_still_reported() {
    let (machine, volume) = create_volume(3 * NUGGET);
    fill_range(&volume, 0..3 * NUGGET, 1);
    corrupt_flake(&machine, 0, 5);
    let (destination, last) =
        (machine.create_backup_machine(BACKUP_SEED), volume.size() - FLAKE..volume.size());
    let mut backup = begin_backup(&volume, &destination, Full).unwrap();
    step_to_backup_point(&mut backup, &volume);
    backup.step().unwrap();
    fill_range(&volume, last, 0xFF);
    assert!(!backup.is_in_final_round());
    assert_eq!(
        finish_backup(backup).unwrap().damage.corrupt.ranges,
        [("main".to_owned(), flake_range(5))]
    );
    assert_eq!(find_corrupt_ranges(&open_without_counter(&destination).unwrap()), [flake_range(5)]);
}

#[test]
fn copy_of_an_updated_backup_has_the_original_geometry_and_is_writable() {
    let (machine, volume, destination) = create_backed_up_volume(8);
    fill_range(&volume, 0..8 * NUGGET, 2);
    run_backup(&volume, &destination, Incremental).unwrap();
    let original = machine.read_geometry().unwrap();
    assert!(destination.read_geometry().unwrap().image_length() > original.image_length());

    let copy = machine.create_backup_machine(BACKUP_SEED);
    run_backup(&open_without_counter(&destination).unwrap(), &copy, Full).unwrap();
    assert_eq!(copy.read_geometry().unwrap(), original);
    let restored = copy.adopt().unwrap();
    assert_filled(&restored, 0..8 * NUGGET, 2);
    fill_range(&restored, 0..8 * NUGGET, 3);
    restored.close().unwrap();
    assert_filled(&reopen_volume(&copy), 0..8 * NUGGET, 3);
}

#[test]
fn backup_time_is_current_only_with_a_counter_and_older_state_never_replaces_newer() {
    let (machine, volume, first) = create_backed_up_volume(1);
    let start = read_backup_version(&first).unwrap().time;
    let is_refused = |source: &Volume, destination| {
        let result = source.require_version_reached(read_backup_version(destination).unwrap());
        matches!(result, Err(Error::BackupIsLater))
    };
    machine.platform.set_time(start + 1);
    volume.close().unwrap();
    machine.platform.set_time(start + 2);
    let (second, third) =
        (machine.create_backup_machine(BACKUP_SEED), machine.create_backup_machine(BACKUP_SEED));
    let (unconfirmed, confirmed) =
        (open_without_counter(&machine).unwrap(), machine.open(Access::ReadOnly).unwrap());
    assert_eq!(run_backup(&unconfirmed, &second, Full).unwrap().time, start + 1);
    assert_eq!(run_backup(&confirmed, &third, Full).unwrap().time, start + 2);
    assert!(!is_refused(&unconfirmed, &first) && !is_refused(&unconfirmed, &third));
    assert!(is_refused(&open_without_counter(&first).unwrap(), &second));
    assert!(!is_refused(&open_without_counter(&third).unwrap(), &second));

    machine.platform.set_time(start - 1);
    assert!(
        !is_refused(&confirmed, &third),
        "the backup was rejected after the clock was set back"
    );

    // A restored volume has fewer commits than the old history, but a later time.
    drop(confirmed);
    (0..5).for_each(|_| reopen_volume(&machine).close().unwrap());
    run_backup(&reopen_volume(&machine), &third, Incremental).unwrap();
    machine.platform.set_time(start + 3);
    let restored = first.adopt().unwrap();
    assert!(is_refused(&restored, &third));
    run_backup(&restored, &second, Incremental).unwrap();
    assert!(is_refused(&open_without_counter(&machine).unwrap(), &second));
}

#[test]
fn backups_concurrent_with_a_writer_each_contain_a_prefix_of_its_writes() {
    const NUGGET_COUNT: u64 = 12;
    let (_machine, volume, destination) = create_backed_up_volume(NUGGET_COUNT);
    // The writes go in the reverse of copy order, so a backup that is not point-in-time is
    // detected.
    let ranges = || (0..NUGGET_COUNT).rev().map(|index| flake_range(index * 128 + index));
    let (completed_passes, is_done) = (AtomicU8::new(1), AtomicBool::new(false));
    let check_backups_are_prefixes = || {
        (0..12).all(|_| {
            let before = completed_passes.load(SeqCst);
            run_backup(&volume, &destination, Incremental).unwrap();
            let backup = open_without_counter(&destination).unwrap();
            let actual: Vec<_> =
                ranges().map(|range| read_range(&backup, range).unwrap()[0]).collect();
            let oldest = actual[actual.len() - 1];
            actual.is_sorted_by(|a, b| a >= b) && actual[0] - oldest <= 1 && oldest >= before
        })
    };
    thread::scope(|scope| {
        scope.spawn(|| {
            for pass in (2..=u8::MAX).take_while(|_| !is_done.load(SeqCst)) {
                ranges().for_each(|range| fill_range(&volume, range, pass));
                completed_passes.store(pass, SeqCst);
            }
        });
        let result = check_backups_are_prefixes();
        is_done.store(true, SeqCst);
        assert!(result);
    });
}

#[test]
fn incremental_backup_repairs_its_own_bad_flakes_leaves_and_nodes() {
    let (_machine, volume, destination) = create_backed_up_volume(4);
    let geometry = destination.read_geometry().unwrap();
    flip_bit(&destination, locate_flake(&destination, 5).start);
    flip_bit(&destination, geometry.leaf_area_bytes(0).start + FLAKE);
    flip_bit(&destination, find_nonzero_blocks(&destination, geometry.node_area_bytes(0))[0].start);
    destination.image.mark_unreadable(locate_flake(&destination, 300));

    let report = run_backup(&volume, &destination, Incremental).unwrap();
    assert_eq!([report.checked, report.repaired, report.copied], [3, 2, 3].map(|it| it * NUGGET));
    let copy = open_without_counter(&destination).unwrap();
    assert_filled(&copy, 0..4 * NUGGET, 1);
    assert_eq!(verify_volume(&copy).count_bad_copies(), 0);
    let report = run_backup(&volume, &destination, Incremental).unwrap();
    assert_eq!([report.checked, report.repaired, report.copied], [4 * NUGGET, 0, 0]);
}

#[test]
fn flake_unreadable_during_one_backup_is_copied_by_the_next() {
    let machine = create_filled_volume(2);
    machine.image.mark_unreadable(locate_flake(&machine, 5));
    let (volume, destination) =
        (reopen_volume(&machine), machine.create_backup_machine(BACKUP_SEED));
    let damage = run_backup(&volume, &destination, Full).unwrap().damage;
    assert_eq!((damage.unreadable.byte_count, damage.corrupt.byte_count), (FLAKE, 0));
    assert_eq!(volume.status().integrity_errors, 0);

    machine.image.restore_readability();
    run_backup(&volume, &destination, Incremental).unwrap();
    assert_filled(&open_without_counter(&destination).unwrap(), 0..2 * NUGGET, 1);
}
