//! Helpers that several test modules use.

use std::ops::{ControlFlow, Range};

use sluicebox_block::Storage;
use sluicebox_cipher::CipherId;
use sluicebox_sim::Machine;
pub use sluicebox_sim::test_utils::*;
use sluicebox_volume::{Access, Error, JournalConfig, Region, Report, Volume};

/// Formats a volume of `size` bytes with a small journal.
pub fn create_volume(size: u64) -> (Machine, Volume) {
    let machine = Machine::new(size);
    let mut options = Machine::format_options(size);
    options.journal_config =
        Some(JournalConfig { record_pairs: 64, data_blocks: 512, spare_extents: 4 });
    let volume = machine.format(&options).unwrap();
    (machine, volume)
}

pub fn reopen_volume(machine: &Machine) -> Volume {
    machine.open(Access::ReadWrite).unwrap()
}

/// Asserts that a writable open fails and changes neither image nor counter. Returns the error.
pub fn expect_open_error(machine: &Machine) -> Error {
    let before = (machine.image.snapshot(), machine.counter.snapshot());
    let error =
        machine.open(Access::ReadWrite).err().expect("the open succeeded, expected an error");
    machine.image.sync().unwrap();
    assert!(
        before == (machine.image.snapshot(), machine.counter.snapshot()),
        "a refused open changed the image or the counter"
    );
    error
}

#[track_caller]
pub fn assert_corrupt(volume: &Region, range: Range<u64>) {
    assert!(matches!(read_range(volume, range), Err(Error::Damaged(_))));
}

pub fn verify_volume(volume: &Volume) -> Report {
    volume.verify(&mut |_, _| ControlFlow::Continue(())).unwrap()
}

/// Returns the corrupt ranges that verification reports. All must be in the first region.
pub fn find_corrupt_ranges(volume: &Volume) -> Vec<Range<u64>> {
    let assert_in_first_region =
        |(region, bytes): (String, _)| (region == volume.name()).then_some(bytes).unwrap();
    verify_volume(volume).corrupt.ranges.into_iter().map(assert_in_first_region).collect()
}

pub fn parse_cipher(name: &str) -> CipherId {
    name.parse().unwrap()
}

/// Returns a machine with a closed volume that is filled with 1. Nugget `n` is in extent `n`.
pub fn create_filled_volume(nugget_count: u64) -> Machine {
    let (machine, volume) = create_volume(nugget_count * NUGGET);
    fill_range(&volume, 0..nugget_count * NUGGET, 1);
    volume.close().unwrap();
    machine
}

/// Returns the image range that stores flake `index` of a [`create_filled_volume`].
pub fn locate_flake(machine: &Machine, index: u64) -> Range<u64> {
    let start = machine.read_geometry().unwrap().extent_bytes((index / 128) as u32).start
        + index % 128 * FLAKE;
    start..start + FLAKE
}

pub fn read_image(machine: &Machine, range: Range<u64>) -> Vec<u8> {
    let mut bytes = vec![0; (range.end - range.start) as usize];
    machine.image.read_uncached(range.start, &mut bytes).unwrap();
    bytes
}

/// Returns the blocks in `range` of the image that are not all zeros.
pub fn find_nonzero_blocks(machine: &Machine, range: Range<u64>) -> Vec<Range<u64>> {
    let blocks = (range.start / FLAKE..range.end / FLAKE).map(flake_range);
    blocks
        .filter(|block| read_image(machine, block.clone()).iter().any(|&byte| byte != 0))
        .collect()
}

pub fn flip_bit(machine: &Machine, offset: u64) {
    machine.image.modify_range(offset..offset + 1, |byte| byte[0] ^= 1);
}

/// Flips a bit in the ciphertext of flake `flake_index` of `extent`.
pub fn corrupt_flake(machine: &Machine, extent: u32, flake_index: u64) {
    flip_bit(
        machine,
        machine.read_geometry().unwrap().extent_bytes(extent).start + flake_index * FLAKE,
    );
}

/// Returns the blocks of the record ring that have been written. Each record part has two copies.
pub fn find_record_blocks(machine: &Machine) -> Vec<Range<u64>> {
    find_nonzero_blocks(machine, machine.read_geometry().unwrap().record_ring_bytes())
}
