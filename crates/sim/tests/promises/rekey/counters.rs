//! A rekey replaces the counter's key, without changing any freshness status.

use std::mem;

use sluicebox_counter::{AuthKey, Error as CounterError};
use sluicebox_sim::{Disk, Fault, Machine, start_rekey};
use sluicebox_volume::{Access, Error, FreshnessStatus, Volume};

use crate::support::*;

fn read_counter_keys(machine: &Machine) -> Vec<AuthKey> {
    machine.examine().unwrap().counter_keys().into_iter().copied().collect()
}

fn rekey_and_close(volume: &Volume) {
    start_rekey(volume).unwrap();
    finish_background_tasks(volume);
    volume.close().unwrap();
}

#[test]
fn old_counter_key_is_rejected_at_once_and_removed_from_the_header_at_the_end() {
    let (machine, volume) = create_volume(NUGGET);
    let old = read_counter_keys(&machine)[0];
    start_rekey(&volume).unwrap();
    assert!(matches!(machine.open_counter().read(&old), Err(CounterError::KeyMismatch)));
    finish_background_tasks(&volume);
    assert!(!read_counter_keys(&machine).contains(&old));
}

#[test]
fn image_from_before_a_rekey_is_an_adoptable_rollback() {
    let (machine, volume) = create_volume(NUGGET);
    fill_range(&volume, flake_range(0), 1);
    volume.flush().unwrap();
    let old = machine.image.snapshot();
    rekey_and_close(&volume);
    let new = machine.image.snapshot();

    machine.image.restore(old);
    assert!(matches!(expect_open_error(&machine), Error::RolledBack { .. }));
    machine.adopt().unwrap().close().unwrap();
    assert_filled(&reopen_volume(&machine), flake_range(0), 1);
    machine.image.restore(new);
    assert!(matches!(expect_open_error(&machine), Error::Counter(CounterError::KeyMismatch)));
}

#[test]
fn counter_from_before_a_rekey_is_rejected_and_adoption_loses_nothing() {
    let (machine, volume) = create_volume(NUGGET);
    let old = machine.counter.snapshot();
    fill_range(&volume, flake_range(0), 1);
    rekey_and_close(&volume);
    machine.counter.restore(old);
    assert!(matches!(expect_open_error(&machine), Error::Counter(CounterError::KeyMismatch)));
    machine.adopt().unwrap().close().unwrap();
    assert_filled(&reopen_volume(&machine), flake_range(0), 1);
}

#[test]
fn image_that_continued_under_the_old_keys_is_never_ahead() {
    let (machine, volume) = create_volume(NUGGET);
    let (image, counter) = (machine.image.snapshot(), machine.counter.snapshot());
    rekey_and_close(&volume);
    let rekeyed = machine.counter.snapshot();
    machine.image.restore(image);
    machine.counter.restore(counter);
    let volume = reopen_volume(&machine);
    (0..100).for_each(|_| run_checkpoint(&volume));
    machine.counter.restore(rekeyed);
    assert_eq!(machine.examine().unwrap().report().freshness, FreshnessStatus::RolledBack);
}

#[test]
fn counter_written_with_the_old_key_is_rejected() {
    let (machine, volume) = create_volume(NUGGET);
    let old = read_counter_keys(&machine)[0];
    rekey_and_close(&volume);
    let mut counter = machine.open_counter();
    counter.accept_any_volume_key();
    let reading = counter.read(&old).unwrap().unwrap();
    counter.advance(&old, reading.count, &reading.data).unwrap();
    assert!(matches!(expect_open_error(&machine), Error::Counter(CounterError::KeyMismatch)));
}

#[test]
fn counter_last_used_300_rekeys_ago_is_accepted_and_gets_the_new_key() {
    let (mut machine, volume) = create_volume(NUGGET);
    fill_range(&volume, flake_range(0), 1);
    volume.close().unwrap();
    let (first_key, mut other_counter) =
        (read_counter_keys(&machine)[0], Disk::new(machine.faults.clone(), 2));
    mem::swap(&mut machine.counter, &mut other_counter);
    let volume = machine.adopt().unwrap();
    (0..300).for_each(|_| start_rekey(&volume).unwrap());
    rekey_and_close(&volume);

    mem::swap(&mut machine.counter, &mut other_counter);
    let (image, counter) = (machine.image.snapshot(), machine.counter.snapshot());
    for operation_count in 0.. {
        machine.image.restore(image.clone());
        machine.counter.restore(counter.clone());
        machine.faults.schedule(operation_count, Fault::Stop);
        let has_opened = machine.open(Access::ReadWrite).is_ok();
        machine.cut_power();
        assert_filled(&reopen_volume(&machine), flake_range(0), 1);
        assert!(matches!(machine.open_counter().read(&first_key), Err(CounterError::KeyMismatch)));
        if has_opened {
            break;
        }
    }
    rekey_and_close(&reopen_volume(&machine));
    assert!(!read_counter_keys(&machine).contains(&first_key));
    mem::swap(&mut machine.counter, &mut other_counter);
    assert_filled(&reopen_volume(&machine), flake_range(0), 1);
}

#[test]
fn counter_left_by_a_crash_at_the_start_of_a_rekey_still_accepts_the_volume() {
    for operation_count in 0.. {
        let (mut machine, volume) = create_volume(NUGGET);
        machine.faults.schedule(operation_count, Fault::Stop);
        let has_started = start_rekey(&volume).is_ok();
        machine.cut_power();
        let original_counter =
            mem::replace(&mut machine.counter, Disk::new(machine.faults.clone(), 2));
        rekey_and_close(&machine.adopt().unwrap());
        machine.counter = original_counter;
        assert_eq!(machine.examine().unwrap().report().freshness, FreshnessStatus::Current);
        if has_started {
            break;
        }
    }
}

#[test]
fn authentic_new_header_does_not_validate_an_image_under_the_old_keys() {
    let (machine, volume) = create_volume(NUGGET);
    let (image, counter) = (machine.image.snapshot(), machine.counter.snapshot());
    rekey_and_close(&volume);
    let copies = machine.read_geometry().unwrap().header_bytes();
    let (authentic_header, rekeyed) =
        (read_image(&machine, copies[0].clone()), machine.counter.snapshot());
    for copy in copies {
        machine.image.restore(image.clone());
        machine.counter.restore(counter.clone());
        let volume = reopen_volume(&machine);
        (0..100).for_each(|_| run_checkpoint(&volume));
        volume.close().unwrap();
        machine.image.modify_range(copy, |bytes| bytes.copy_from_slice(&authentic_header));
        machine.counter.restore(rekeyed.clone());
        assert_eq!(machine.examine().unwrap().report().freshness, FreshnessStatus::RolledBack);
        assert!(machine.open(Access::ReadOnly).is_err());
        assert!(machine.unlock().unwrap().key_manager(&mut *machine.open_counter()).is_err());
    }
}

#[test]
fn moved_volume_with_unfinished_rekeys_keeps_every_key_that_its_tpm_may_have() {
    for rekey_count in 1..=9 {
        let (mut machine, volume) = create_volume(NUGGET);
        (0..rekey_count).for_each(|_| start_rekey(&volume).unwrap());
        volume.close().unwrap();
        let outstanding = read_counter_keys(&machine);
        machine.counter = Disk::new(machine.faults.clone(), 2);
        rekey_and_close(&machine.adopt().unwrap());
        assert_eq!(read_counter_keys(&machine)[1..], outstanding);
    }
}

#[test]
fn crash_at_the_start_of_a_rekey_on_another_host_is_not_a_rollback() {
    for operation_count in 0.. {
        let (mut machine, volume) = create_volume(NUGGET);
        volume.close().unwrap();
        let original_counter =
            mem::replace(&mut machine.counter, Disk::new(machine.faults.clone(), 2));
        let volume = machine.adopt().unwrap();
        machine.faults.schedule(operation_count, Fault::Stop);
        let has_started = start_rekey(&volume).is_ok();
        machine.cut_power();
        machine.counter = original_counter;
        assert_eq!(machine.examine().unwrap().report().freshness, FreshnessStatus::InUseElsewhere);
        if has_started {
            break;
        }
    }
}
