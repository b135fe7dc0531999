//! Promises 1, 3 and 4: a power cut never loses flushed data, tears a flake, causes an integrity
//! error or repeats a keystream.

use sluicebox_sim::{
    Fault, Machine, SimulationStats, simulate_exhaustive_power_cuts, simulate_random_faults,
};
use sluicebox_volume::{Access, ConversionMode, Error};

use crate::support::*;

#[test]
fn thousands_of_random_power_cuts_violate_no_promise() {
    let mut stats = SimulationStats::default();
    (0..30).for_each(|seed| stats += simulate_random_faults(seed, 100));
    let SimulationStats {
        power_cuts,
        recovery_power_cuts,
        process_kills,
        io_errors,
        no_space_errors,
        adoptions,
        keystreams,
        ..
    } = stats;
    assert!(
        stats.header_changes > 100 && stats.finished_conversions > 30 && stats.finished_rekeys > 10,
        "{stats:?}"
    );
    assert!(stats.finished_backups > 30 && stats.interrupted_backups > 30, "{stats:?}");
    assert!(stats.writeback_errors > 30 && stats.bad_sector_errors > 30, "{stats:?}");
    assert!(power_cuts >= 3000, "{stats:?}");
    assert!(
        [recovery_power_cuts, process_kills, io_errors, no_space_errors, adoptions, keystreams]
            .iter()
            .all(|&it| it > 100),
        "{stats:?}"
    );
}

#[test]
fn power_cut_at_any_operation_and_during_recovery_violates_no_promise() {
    for seed in 0..3 {
        let stats = simulate_exhaustive_power_cuts(seed, 100);
        assert!(stats.power_cuts > 100 && stats.recovery_power_cuts > 50, "{stats:?}");
    }
}

#[test]
fn same_seed_gives_the_same_run() {
    assert_eq!(simulate_random_faults(77, 60), simulate_random_faults(77, 60));
}

#[test]
fn repeated_crashes_during_recovery_do_not_exhaust_the_journal() {
    let (machine, volume) = create_volume(4 * NUGGET);
    fill_range(&volume, nugget_range(0), 1);
    volume.flush().unwrap();
    drop(volume);
    for attempt in 0..600 {
        machine.cut_power();
        machine.faults.schedule(attempt % 60, Fault::Stop);
        drop(machine.open(Access::ReadWrite));
    }
    machine.cut_power();
    assert_filled(&reopen_volume(&machine), nugget_range(0), 1);
}

#[test]
fn read_only_open_after_a_crash_sees_every_flush_and_writes_nothing() {
    let (machine, volume) = create_volume(4 * NUGGET);
    fill_range(&volume, nugget_range(0), 1);
    fill_range(&volume, flake_range(3), 2);
    volume.advance_checkpoint().unwrap();
    fill_range(&volume, flake_range(4), 3);
    volume.flush().unwrap();
    machine.cut_power();
    let before = (machine.image.snapshot(), machine.counter.snapshot());

    for volume in [machine.open(Access::ReadOnly), machine.unlock().unwrap().open_without_counter()]
    {
        let volume = volume.unwrap();
        [(2, 1), (3, 2), (4, 3)]
            .into_iter()
            .for_each(|(index, byte)| assert_filled(&volume, flake_range(index), byte));
        assert!(matches!(try_fill_range(&volume, flake_range(0), 9), Err(Error::ReadOnly)));
        assert!(matches!(volume.zero(0, 1, false), Err(Error::ReadOnly)));
        assert_eq!(verify_volume(&volume).corrupt.byte_count, 0);
        volume.flush().unwrap();
        volume.close().unwrap();
    }
    sluicebox_block::Storage::sync(&machine.image).unwrap();
    assert!(before == (machine.image.snapshot(), machine.counter.snapshot()));
}

#[test]
fn empty_flush_does_not_advance_the_counter() {
    let (_machine, volume) = create_volume(NUGGET);
    let before = volume.status().counter.unwrap();
    trim_range(&volume, nugget_range(0));
    volume.flush().unwrap();
    assert_eq!(volume.status().counter, Some(before));
    fill_range(&volume, flake_range(0), 1);
    (0..3).for_each(|_| volume.flush().unwrap());
    assert_eq!(volume.status().counter, Some(before + 1));
}

#[test]
fn power_cut_during_format_leaves_an_empty_volume_or_none() {
    for operation_count in 0.. {
        let machine = Machine::new(operation_count);
        machine.faults.schedule(operation_count, Fault::Stop);
        let is_formatted = machine.format(&Machine::format_options(NUGGET)).is_ok();
        machine.cut_power();
        match machine.open(Access::ReadWrite) {
            Ok(volume) => assert_filled(&volume, nugget_range(0), 0),
            Err(error) => assert!(
                !is_formatted
                    && matches!(error, Error::NotAVolume | Error::NoCounter | Error::Damaged(_)),
                "{error}"
            ),
        }
        if is_formatted {
            break;
        }
    }
}

#[test]
fn torn_copy_of_an_unconfirmed_record_is_not_reported_as_damage() {
    let (machine, volume) = create_volume(NUGGET);
    let before = machine.counter.snapshot();
    fill_range(&volume, flake_range(0), 1);
    volume.flush().unwrap();
    let after = machine.counter.snapshot();
    let records = find_record_blocks(&machine);
    flip_bit(&machine, records[records.len() - 1].start);
    machine.counter.restore(before);
    assert_eq!(verify_volume(&machine.open(Access::ReadOnly).unwrap()).count_bad_copies(), 0);

    // Recovery advances the counter to that record. A transient read error on its only intact copy
    // must then not be reported as a rollback.
    machine.counter.restore(after);
    for operation_count in 0..20 {
        machine.faults.schedule(operation_count, Fault::Error);
        assert!(!matches!(machine.open(Access::ReadOnly), Err(Error::RolledBack { .. })));
    }
}

#[test]
fn recovery_repairs_the_torn_copy_of_a_record_that_it_completes() {
    let (machine, volume) = create_volume(NUGGET);
    let counter = machine.counter.snapshot();
    fill_range(&volume, flake_range(0), 1);
    volume.flush().unwrap();
    let records = find_record_blocks(&machine);
    flip_bit(&machine, records[records.len() - 1].start);
    let image = machine.image.snapshot();
    for operation_count in 0.. {
        machine.image.restore(image.clone());
        machine.counter.restore(counter.clone());
        machine.faults.schedule(operation_count, Fault::Stop);
        let has_recovered = machine.open(Access::ReadWrite).is_ok();
        machine.cut_power();
        assert_eq!(verify_volume(&machine.open(Access::ReadOnly).unwrap()).count_bad_copies(), 0);
        if has_recovered {
            break;
        }
    }
}

#[test]
fn unconfirmed_header_change_tolerates_a_corrupt_copy() {
    let (machine, volume) = create_volume(NUGGET);
    fill_range(&volume, flake_range(0), 1);
    volume.flush().unwrap();
    let (counter, old) = (machine.counter.snapshot(), read_image(&machine, nugget_range(1)));
    volume.switch(parse_cipher("chacha8"), ConversionMode::None).unwrap();
    machine.counter.restore(counter);
    machine.image.modify_range(nugget_range(1), |second_copy| second_copy.copy_from_slice(&old));
    flip_bit(&machine, 200);
    assert_eq!(verify_volume(&machine.open(Access::ReadOnly).unwrap()).count_bad_copies(), 0);
    assert_filled(&reopen_volume(&machine), flake_range(0), 1);
}
