//! Growing a region is atomic, takes a fixed number of operations, and moves no data.

use sluicebox_sim::{Fault, HostSpace, Machine};
use sluicebox_volume::{Error, MAX_SIZE, Volume};

use crate::support::*;

const OLD_SIZE: u64 = NUGGET + 512;
/// Larger than one row of an expansion area covers.
const NEW_SIZE: u64 = 3000 * NUGGET;

/// Returns a volume whose first region has all six nugget maps, none of which can grow in place.
fn create_fragmented_volume() -> (Machine, Volume) {
    let (machine, volume) = create_volume(OLD_SIZE);
    volume.add_mirror(parse_cipher("freestyle-fast"), parse_cipher("freestyle-fast")).unwrap();
    fill_range(
        &volume.add_region("behind", FLAKE, parse_cipher("auto")).unwrap(),
        flake_range(0),
        9,
    );
    fill_range(&volume, OLD_SIZE - FLAKE..OLD_SIZE, 1);
    finish_background_tasks(&volume);
    volume.flush().unwrap();
    (machine, volume)
}

#[test]
fn power_cut_during_growth_leaves_the_old_or_new_size_with_mirror_and_expansion_areas() {
    let (machine, volume) = create_fragmented_volume();
    volume.close().unwrap();
    let before = (machine.image.snapshot(), machine.counter.snapshot());
    for operation_count in 0.. {
        machine.image.restore(before.0.clone());
        machine.counter.restore(before.1.clone());
        let volume = reopen_volume(&machine);
        machine.faults.schedule(operation_count, Fault::Stop);
        let is_grown = volume.grow(NEW_SIZE).is_ok();
        machine.cut_power();

        let volume = reopen_volume(&machine);
        assert!(volume.size() == NEW_SIZE || (volume.size() == OLD_SIZE && !is_grown));
        volume.grow(NEW_SIZE).unwrap();
        assert_filled(&volume, OLD_SIZE..3 * NUGGET, 0);
        let ranges = [
            flake_range(129),
            flake_range(63 * 128),
            flake_range(64 * 128),
            NEW_SIZE - FLAKE..NEW_SIZE,
        ];
        ranges.iter().zip(2..).for_each(|(range, byte)| fill_range(&volume, range.clone(), byte));
        for _copy in ["fast", "strong"] {
            ranges
                .iter()
                .zip(2..)
                .for_each(|(range, byte)| assert_filled(&volume, range.clone(), byte));
            assert_filled(&volume, OLD_SIZE - FLAKE..OLD_SIZE, 1);
            assert_eq!(verify_volume(&volume).count_bad_copies(), 0);
            let _ = volume.destroy_mirror_keys();
        }
        assert_filled(&volume.region("behind").unwrap(), flake_range(0), 9);
        if is_grown {
            break;
        }
    }
}

#[test]
fn growing_to_the_maximum_size_takes_few_operations() {
    let (machine, volume) = create_volume(NUGGET);
    fill_range(&volume, nugget_range(0), 1);
    machine.faults.schedule(20, Fault::Stop);
    volume.grow(MAX_SIZE).unwrap();
    machine.faults.clear();
    fill_range(&volume, MAX_SIZE - 1..MAX_SIZE, 2);
    volume.close().unwrap();
    assert_filled(&reopen_volume(&machine), MAX_SIZE - 1..MAX_SIZE, 2);
}

#[test]
fn region_handle_from_before_growth_uses_the_new_size() {
    let (_machine, volume) = create_volume(OLD_SIZE);
    let old_handle = volume.region("").unwrap();
    volume.grow(2 * NUGGET).unwrap();
    fill_range(&old_handle, nugget_range(1), 1);
    fill_range(&old_handle, NUGGET..OLD_SIZE, 2);
    assert_filled(&volume, OLD_SIZE..2 * NUGGET, 1);
    trim_range(&old_handle, 0..OLD_SIZE);
    assert_filled(&volume, 0..OLD_SIZE, 0);
    assert_filled(&volume, OLD_SIZE..2 * NUGGET, 1);
}

#[test]
fn growth_beyond_host_or_header_capacity_is_rejected_and_changes_nothing() {
    let (machine, mut options) = (Machine::new(0), Machine::format_options(NUGGET));
    options.preallocate = true;
    let volume = machine.format(&options).unwrap();
    machine.image.set_host_space(HostSpace::Full);
    assert!(matches!(volume.grow(2 * NUGGET), Err(Error::Invalid(_))));
    assert_eq!(volume.size(), NUGGET);

    let (machine, volume) = create_fragmented_volume();
    let rejected_rows = (2..).find(|rows| volume.grow(rows * 64 * NUGGET).is_err()).unwrap();
    assert!(rejected_rows > 500, "{rejected_rows}");
    volume.close().unwrap();
    let volume = reopen_volume(&machine);
    assert_eq!(volume.size(), (rejected_rows - 1) * 64 * NUGGET);
    assert_filled(&volume, OLD_SIZE - FLAKE..OLD_SIZE, 1);
}
