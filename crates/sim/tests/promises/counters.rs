//! Promise 5: an image that disagrees with its counter is refused, and adoption recovers the data.

use std::mem;

use sluicebox_sim::{Disk, Machine, Snapshot};
use sluicebox_volume::{Access, Error, FreshnessStatus, Image};

use crate::support::*;

/// Opens the volume, writes and flushes `byte` to flake 0 `flush_count` times, and closes the
/// volume.
fn run_write_session(machine: &Machine, byte: u8, flush_count: usize) {
    let volume = reopen_volume(machine);
    for _ in 0..flush_count {
        fill_range(&volume, flake_range(0), byte);
        volume.flush().unwrap();
    }
    volume.close().unwrap();
}

fn create_closed_volume() -> Machine {
    let (machine, volume) = create_volume(NUGGET);
    volume.close().unwrap();
    machine
}

fn get_freshness_status(machine: &Machine) -> FreshnessStatus {
    machine.examine().unwrap().report().freshness
}

#[test]
fn rollback_by_one_commit_is_refused() {
    let (machine, volume) = create_volume(NUGGET);
    fill_range(&volume, flake_range(0), 1);
    volume.flush().unwrap();
    let old = machine.image.snapshot();
    fill_range(&volume, flake_range(0), 2);
    volume.flush().unwrap();
    machine.image.restore(old);
    assert!(matches!(expect_open_error(&machine), Error::RolledBack { image: 2, counter: 3 }));
    assert!(matches!(machine.open(Access::ReadOnly), Err(Error::RolledBack { .. })));
    assert_filled(&machine.adopt().unwrap(), flake_range(0), 1);
}

#[test]
fn restored_counter_is_refused_and_adoption_keeps_all_data() {
    // 200 flushes wrap the record ring, which overwrites the record that the counter names.
    for flush_count in [1, 200] {
        let machine = create_closed_volume();
        let old = machine.counter.snapshot();
        run_write_session(&machine, 1, flush_count);
        machine.counter.restore(old);
        assert!(matches!(expect_open_error(&machine), Error::Ahead { .. }));
        machine.adopt().unwrap().close().unwrap();
        assert_filled(&reopen_volume(&machine), flake_range(0), 1);
    }
}

#[test]
fn history_discarded_by_adoption_is_a_rollback_even_if_longer() {
    let machine = create_closed_volume();
    let old = machine.image.snapshot();
    run_write_session(&machine, 1, 200);
    let discarded = machine.image.snapshot();
    machine.image.restore(old);
    machine.adopt().unwrap().close().unwrap();
    machine.image.restore(discarded);
    assert_eq!(get_freshness_status(&machine), FreshnessStatus::RolledBack);
}

#[test]
fn disk_moved_between_two_hosts_needs_only_one_adoption() {
    let mut machine = create_closed_volume();
    let mut other_counter = Disk::new(machine.faults.clone(), 0);
    mem::swap(&mut machine.counter, &mut other_counter);
    assert!(matches!(expect_open_error(&machine), Error::NoCounter));
    machine.adopt().unwrap().close().unwrap();
    for round in 1..6 {
        run_write_session(&machine, round, 50 * usize::from(round % 3));
        mem::swap(&mut machine.counter, &mut other_counter);
    }

    drop(reopen_volume(&machine));
    mem::swap(&mut machine.counter, &mut other_counter);
    assert!(matches!(expect_open_error(&machine), Error::InUseElsewhere { .. }));
    assert_filled(&machine.adopt().unwrap(), flake_range(0), 5);
}

#[test]
fn copy_that_diverged_on_another_host_cannot_replace_later_commits() {
    let mut machine = create_closed_volume();
    let copy = machine.image.snapshot();
    run_write_session(&machine, 1, 1);
    let original_counter = mem::replace(&mut machine.counter, Disk::new(machine.faults.clone(), 0));
    machine.image.restore(copy);
    machine.adopt().unwrap().close().unwrap();
    run_write_session(&machine, 2, 100);
    machine.counter = original_counter;
    assert!(matches!(expect_open_error(&machine), Error::RolledBack { .. }));
}

#[test]
fn old_header_is_refused() {
    let machine = create_closed_volume();
    let old = read_image(&machine, 0..2 * NUGGET);
    machine.counter.restore(Snapshot::default());
    machine.adopt().unwrap().close().unwrap();
    machine.image.modify_range(0..2 * NUGGET, |bytes| bytes.copy_from_slice(&old));
    assert!(matches!(expect_open_error(&machine), Error::Damaged(_)));
}

#[test]
fn copy_with_a_new_uuid_does_not_affect_the_original_or_its_counter() {
    let mut machine = create_closed_volume();
    run_write_session(&machine, 1, 1);
    let original = machine.image.snapshot();
    let counter = mem::replace(&mut machine.counter, Disk::new(machine.faults.clone(), 0));
    let signing_key = sluicebox_volume::HeaderSigningKey::random(&*machine.platform);
    let adoption = machine.unlock().unwrap().examine(None).unwrap();
    let copy = adoption.accept(machine.open_counter(), Some(signing_key.clone())).unwrap();
    copy.close().unwrap();
    assert_eq!(reopen_volume(&machine).uuid(), signing_key.uuid());
    assert_filled(&copy, flake_range(0), 1);

    machine.counter = counter;
    assert!(matches!(
        expect_open_error(&machine),
        Error::Counter(sluicebox_counter::Error::WrongVolume)
    ));
    machine.image.restore(original);
    assert_filled(&reopen_volume(&machine), flake_range(0), 1);
}

#[test]
fn copy_with_a_new_uuid_is_never_accepted_as_the_moved_original() {
    let mut machine = create_closed_volume();
    let [first, second] = machine.read_geometry().unwrap().header_bytes();
    let header = read_image(&machine, first.clone());
    let counter = mem::replace(&mut machine.counter, Disk::new(machine.faults.clone(), 0));
    let signing_key = sluicebox_volume::HeaderSigningKey::random(&*machine.platform);
    machine
        .examine()
        .unwrap()
        .accept(machine.open_counter(), Some(signing_key))
        .unwrap()
        .close()
        .unwrap();
    run_write_session(&machine, 1, 1);

    machine.counter = counter;
    let clone = machine.image.snapshot();
    for copies in [vec![&first], vec![&second], vec![&first, &second]] {
        machine.image.restore(clone.clone());
        for copy in copies {
            machine.image.modify_range(copy.clone(), |bytes| bytes.copy_from_slice(&header));
        }
        assert!(matches!(
            expect_open_error(&machine),
            Error::Counter(sluicebox_counter::Error::WrongVolume) | Error::RolledBack { .. }
        ));
    }
}

#[test]
fn wrong_key_is_not_reported_as_corruption() {
    let machine = create_closed_volume();
    let image = Image::read(std::sync::Arc::new(machine.image.clone())).unwrap();
    assert!(matches!(image.unlock(b"wrong", machine.platform.clone()), Err(Error::WrongKey)));
}

#[test]
fn power_cut_at_the_first_open_after_a_move_is_not_a_restored_counter() {
    let mut machine = create_closed_volume();
    let (original_counter, other_counter) =
        (machine.counter.clone(), Disk::new(machine.faults.clone(), 0));
    machine.counter = other_counter.clone();
    machine.adopt().unwrap().close().unwrap();
    machine.counter = original_counter.clone();
    run_write_session(&machine, 1, 1);

    machine.counter = other_counter.clone();
    let saved_counter = other_counter.snapshot();
    drop(reopen_volume(&machine));
    other_counter.restore(saved_counter);
    machine.counter = original_counter;
    machine.adopt().unwrap().close().unwrap();
    machine.counter = other_counter;
    assert_filled(&reopen_volume(&machine), flake_range(0), 1);
}

#[test]
fn longer_history_branched_under_a_copy_of_the_counter_is_a_rollback() {
    let machine = create_closed_volume();
    let (image, counter) = (machine.image.snapshot(), machine.counter.snapshot());
    run_write_session(&machine, 1, 1);
    let current_counter = machine.counter.snapshot();
    machine.image.restore(image);
    machine.counter.restore(counter);
    run_write_session(&machine, 2, 10);
    machine.counter.restore(current_counter);
    assert_eq!(get_freshness_status(&machine), FreshnessStatus::RolledBack);
}

#[test]
fn counter_that_loses_its_last_write_loses_no_flushed_data() {
    let (machine, volume) = create_volume(NUGGET);
    let before = machine.counter.snapshot();
    fill_range(&volume, flake_range(0), 1);
    volume.flush().unwrap();
    machine.counter.restore(before);
    assert_filled(&reopen_volume(&machine), flake_range(0), 1);
}

#[test]
fn corrupt_record_after_the_confirmed_one_does_not_hide_later_records() {
    let machine = create_closed_volume();
    let (old, end) = (machine.counter.snapshot(), find_record_blocks(&machine).pop().unwrap().end);
    run_write_session(&machine, 1, 3);
    machine.counter.restore(old);
    [end, end + FLAKE].into_iter().for_each(|copy| flip_bit(&machine, copy));
    assert!(matches!(expect_open_error(&machine), Error::Ahead { .. }));
}

#[test]
fn transient_read_error_on_the_only_current_header_is_not_corruption() {
    let machine = create_closed_volume();
    let old = read_image(&machine, flake_range(0));
    reopen_volume(&machine)
        .switch(parse_cipher("salsa20"), sluicebox_volume::ConversionMode::None)
        .unwrap();
    machine.image.modify_range(flake_range(0), |block| block.copy_from_slice(&old));
    for operation_count in 0..10 {
        machine.faults.schedule(operation_count, sluicebox_sim::Fault::Error);
        assert!(!matches!(machine.open(Access::ReadOnly), Err(Error::Damaged(_))));
    }
}
