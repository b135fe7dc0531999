//! Promise 8: a full or failing host causes clean errors.

use sluicebox_block::Storage;
use sluicebox_sim::{DiskAccess, Fault, HostSpace, Machine};
use sluicebox_volume::{Access, Error};

use crate::support::*;

#[test]
fn full_host_rejects_allocating_writes_and_allows_other_requests() {
    let (machine, volume) = create_volume(1 << 40);
    let distant_nugget = nugget_range(1 << 20);
    fill_range(&volume, nugget_range(0), 1);
    fill_range(&volume, distant_nugget.start..distant_nugget.start + FLAKE, 1);
    machine.image.set_host_space(HostSpace::Full);

    assert!(matches!(try_fill_range(&volume, nugget_range(1), 2), Err(Error::NoSpace)));
    assert_filled(&volume, nugget_range(1), 0);
    fill_range(&volume, distant_nugget.clone(), 2);
    (2..20).for_each(|byte| fill_range(&volume, nugget_range(0), byte));
    trim_range(&volume, 100..FLAKE * 3);
    volume.close().unwrap();

    let volume = reopen_volume(&machine);
    assert_filled(&volume, distant_nugget, 2);
    assert_filled(&volume, FLAKE * 3..NUGGET, 19);
    machine.image.set_host_space(HostSpace::Available);
    fill_range(&volume, nugget_range(1), 2);
}

#[test]
fn host_that_rejects_overwrites_loses_nothing_and_recovers_when_space_is_freed() {
    let (machine, volume) = create_volume(NUGGET);
    fill_range(&volume, nugget_range(0), 1);
    machine.image.set_host_space(HostSpace::Unwritable);
    assert!(matches!(volume.flush(), Err(Error::NoSpace)));
    assert_filled(&volume, nugget_range(0), 1);
    machine.image.set_host_space(HostSpace::Available);
    volume.flush().unwrap();

    machine.cut_power();
    machine.image.set_host_space(HostSpace::Unwritable);
    assert!(matches!(machine.open(Access::ReadWrite), Err(Error::NoSpace)));
    assert_filled(&machine.open(Access::ReadOnly).unwrap(), nugget_range(0), 1);
}

#[test]
fn failed_image_or_counter_sync_is_latched_until_reopen() {
    for is_counter_failing in [false, true] {
        let (machine, volume) = create_volume(NUGGET);
        fill_range(&volume, flake_range(0), 1);
        volume.flush().unwrap();
        fill_range(&volume, flake_range(1), 2);
        let (disk, faults) = (
            if is_counter_failing { &machine.counter } else { &machine.image },
            machine.faults.clone(),
        );
        disk.set_hook(DiskAccess::Sync, move || faults.schedule(0, Fault::Error));

        for result in [
            volume.flush(),
            volume.flush(),
            try_fill_range(&volume, flake_range(2), 3),
            volume.zero(0, 1, false),
            volume.close(),
        ] {
            assert!(matches!(result, Err(Error::Failed(_))));
        }
        assert!(volume.status().failure.is_some());
        assert_filled(&volume, flake_range(0), 1);
        fill_range(&reopen_volume(&machine), flake_range(2), 3);
    }
}

#[test]
fn format_writes_every_journal_block_so_commits_never_allocate() {
    let (machine, _volume) = create_volume(NUGGET);
    let geometry = machine.read_geometry().unwrap();
    for ring in [geometry.record_ring_bytes(), geometry.data_ring_bytes()] {
        let is_written = |offset| machine.image.find_next_data(offset).unwrap() == Some(offset);
        assert!(ring.step_by(FLAKE as usize).all(is_written));
    }
}

#[test]
fn trim_frees_host_space_unless_the_image_is_preallocated() {
    for preallocate in [false, true] {
        let machine = Machine::new(0);
        let mut options = Machine::format_options(40 * NUGGET);
        options.preallocate = preallocate;
        let volume = machine.format(&options).unwrap();
        let initial_allocation = machine.image.allocated_bytes();
        (1..3).for_each(|byte| fill_range(&volume, 0..40 * NUGGET, byte));
        trim_range(&volume, 0..40 * NUGGET);
        volume.flush().unwrap();
        // One node area stays allocated.
        assert_eq!(
            machine.image.allocated_bytes(),
            initial_allocation + if preallocate { 0 } else { NUGGET }
        );
        assert_eq!(
            preallocate,
            initial_allocation == machine.read_geometry().unwrap().image_length()
        );
    }
}

#[test]
fn zeroing_with_provision_reserves_space_for_later_writes() {
    let (machine, volume) = create_volume(4 * NUGGET);
    volume.zero(NUGGET - 1, NUGGET, true).unwrap();
    volume.close().unwrap();
    let volume = reopen_volume(&machine);
    machine.image.set_host_space(HostSpace::Full);
    let extents = volume.runs(0, 4 * NUGGET, 9).unwrap();
    assert_eq!(
        extents.iter().map(|extent| (extent.length, extent.hole, extent.zero)).collect::<Vec<_>>(),
        [(2 * NUGGET, false, true), (2 * NUGGET, true, true)]
    );
    fill_range(&volume, 0..2 * NUGGET, 1);
    volume.close().unwrap();
}

#[test]
fn acknowledged_writes_checkpoint_on_a_full_host_without_fallocate_or_after_a_sparse_copy() {
    for is_copy in [false, true] {
        let machine = Machine::new(0);
        if !is_copy {
            machine.image.disable_fallocate();
        }
        let mut volume = machine.format(&Machine::format_options(4 * NUGGET)).unwrap();
        fill_range(&volume, 0..2 * NUGGET + FLAKE, 1);
        if is_copy {
            volume.close().unwrap();
            machine.image.punch_zero_blocks();
            volume = reopen_volume(&machine);
        }
        fill_range(&volume, flake_range(0), 2);
        machine.image.set_host_space(HostSpace::Full);
        for round in 0..2000 {
            fill_range(&volume, flake_range(round % 200), 3);
        }
        trim_range(&volume, nugget_range(1));
        volume.close().unwrap();
        assert!(machine.examine().unwrap().report().last_commit.closed);
        assert_filled(&reopen_volume(&machine), nugget_range(0), 3);
    }
}

#[test]
fn storage_outage_during_a_checkpoint_loses_no_data() {
    let (machine, volume) = create_volume(NUGGET);
    fill_range(&volume, nugget_range(0), 1);
    fill_range(&volume, flake_range(0), 2);
    volume.advance_checkpoint().unwrap();
    let image = machine.image.snapshot();
    machine.image.mark_unreadable(0..u64::MAX);
    assert!(matches!(volume.advance_checkpoint(), Err(Error::Io(_))));
    machine.image.restore(image);
    volume.close().unwrap();
    assert_filled(&reopen_volume(&machine), flake_range(0), 2);
}

#[test]
fn partial_trim_of_a_provisioned_nugget_keeps_its_space() {
    let (_machine, volume) = create_volume(NUGGET - FLAKE);
    volume.zero(0, volume.size(), true).unwrap();
    trim_range(&volume, flake_range(0));
    assert!(!volume.runs(0, 1, 1).unwrap()[0].hole);
    trim_range(&volume, 0..volume.size());
    assert!(volume.runs(0, 1, 1).unwrap()[0].hole);
}

#[test]
fn extent_whose_first_write_failed_is_not_treated_as_reserved() {
    let machine = Machine::new(0);
    machine.image.disable_fallocate();
    let volume = machine.format(&Machine::format_options(4 * NUGGET)).unwrap();
    fill_range(&volume, flake_range(0), 1);
    machine.image.set_host_space(HostSpace::Full);
    assert!(matches!(try_fill_range(&volume, nugget_range(1), 2), Err(Error::NoSpace)));

    machine.image.set_host_space(HostSpace::Available);
    fill_range(&volume, flake_range(256), 3);
    machine.image.set_host_space(HostSpace::Full);
    fill_range(&volume, flake_range(257), 4);
    assert_filled(&volume, flake_range(257), 4);
}
