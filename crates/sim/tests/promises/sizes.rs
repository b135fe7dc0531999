//! Promise 7: cost depends on the data in use, not on the volume's size or age.

use sluicebox_block::ExtentStatus;
use sluicebox_sim::{Fault, Machine};
use sluicebox_volume::{Access, Error, MAX_SIZE};

use crate::support::*;

#[test]
fn largest_volume_opens_trims_and_verifies_in_few_operations() {
    let (machine, volume) = create_volume(MAX_SIZE);
    let offsets = [0, (1 << 32) + 1, (1 << 41) + 511, MAX_SIZE - 10];
    offsets.iter().for_each(|&offset| fill_range(&volume, offset..offset + 10, 1));
    volume.close().unwrap();

    machine.faults.schedule(300, Fault::Stop);
    let volume = machine.open(Access::ReadWrite).unwrap();
    offsets.iter().for_each(|&offset| assert_filled(&volume, offset..offset + 10, 1));
    assert_filled(&volume, nugget_range(1 << 27), 0);
    assert_eq!(verify_volume(&volume).checked, 4 * FLAKE);
    trim_range(&volume, 0..MAX_SIZE);
    assert_eq!(
        volume.runs(0, MAX_SIZE, 9).unwrap(),
        [ExtentStatus { length: MAX_SIZE, hole: true, zero: true }]
    );
    volume.close().unwrap();
    assert!(!machine.faults.is_stopped());
}

#[test]
fn unaligned_4_gib_trim_keeps_adjacent_data() {
    let (_machine, volume) = create_volume(5 << 30);
    let trimmed = 1001..1001 + (4 << 30) - 1;
    fill_range(&volume, 0..3 * FLAKE, 1);
    fill_range(&volume, trimmed.end - 3 * FLAKE..trimmed.end + FLAKE, 1);
    trim_range(&volume, trimmed.clone());
    assert_filled(&volume, 0..trimmed.start, 1);
    assert_filled(&volume, trimmed.start..3 * FLAKE, 0);
    assert_filled(&volume, trimmed.end - 3 * FLAKE..trimmed.end, 0);
    assert_filled(&volume, trimmed.end..trimmed.end + FLAKE, 1);
}

#[test]
fn sequential_overwrite_bypasses_the_journal() {
    let machine = Machine::new(0);
    let volume = machine.format(&Machine::format_options(1 << 30)).unwrap();
    fill_range(&volume, 0..20 * NUGGET, 1);
    for start in (0..20 * NUGGET).step_by(NUGGET as usize / 4) {
        fill_range(&volume, start..start + NUGGET / 4, 2);
    }
    // Detecting a sequential stream takes one nugget.
    assert_eq!(
        find_nonzero_blocks(&machine, machine.read_geometry().unwrap().data_ring_bytes()).len(),
        128
    );
    assert_filled(&volume, 0..20 * NUGGET, 2);
}

#[test]
fn block_status_describes_an_exact_prefix() {
    let (_machine, volume) = create_volume(3 * NUGGET);
    fill_range(&volume, NUGGET + FLAKE + 1..NUGGET + FLAKE + 2, 1);
    let extent = |length, hole, zero| ExtentStatus { length, hole, zero };
    let expected = [
        extent(NUGGET - 7, true, true),
        extent(FLAKE, false, true),
        extent(FLAKE, false, false),
        extent(NUGGET - 2 * FLAKE, false, true),
        extent(7, true, true),
    ];
    for limit in 1..=expected.len() {
        assert_eq!(volume.runs(7, 2 * NUGGET, limit).unwrap(), expected[..limit]);
    }
}

#[test]
fn out_of_bounds_sizes_and_ranges_are_rejected() {
    for size in [0, 513, MAX_SIZE + 512, u64::MAX] {
        assert!(matches!(
            Machine::format_options(size).check(),
            Err(sluicebox_volume::FormatError::Invalid(_))
        ));
    }
    let (_machine, volume) = create_volume(NUGGET);
    for offset in [NUGGET - 1, u64::MAX] {
        assert!(matches!(volume.read(offset, &mut [0; 2]), Err(Error::Invalid(_))));
        assert!(matches!(volume.write(offset, &mut [0; 2]), Err(Error::Invalid(_))));
        assert!(matches!(volume.zero(offset, 2, false), Err(Error::Invalid(_))));
    }
}
