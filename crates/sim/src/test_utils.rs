//! Volume operations for tests. All but the `try_` and `read_` functions panic on an error.

use std::ops::Range;

use sluicebox_volume::{Region, Result, Volume};

/// The size of a flake, in bytes.
pub const FLAKE: u64 = sluicebox_volume::FLAKE_SIZE as u64;
/// The size of a nugget, in bytes.
pub const NUGGET: u64 = sluicebox_volume::NUGGET_SIZE;

/// The byte range of flake `index`.
pub fn flake_range(index: u64) -> Range<u64> {
    index * FLAKE..(index + 1) * FLAKE
}

/// The byte range of nugget `index`.
pub fn nugget_range(index: u64) -> Range<u64> {
    index * NUGGET..(index + 1) * NUGGET
}

/// Writes `byte` to all of `range`, and returns the result.
pub fn try_fill_range(region: &Region, range: Range<u64>, byte: u8) -> Result<()> {
    region.write(range.start, &mut vec![byte; (range.end - range.start) as usize])
}

/// Writes `byte` to all of `range`.
#[track_caller]
pub fn fill_range(region: &Region, range: Range<u64>, byte: u8) {
    try_fill_range(region, range, byte).unwrap();
}

/// Zeroes `range` without provisioning it.
#[track_caller]
pub fn trim_range(region: &Region, range: Range<u64>) {
    region.zero(range.start, range.end - range.start, false).unwrap();
}

/// Reads `range` into a new buffer.
pub fn read_range(region: &Region, range: Range<u64>) -> Result<Vec<u8>> {
    let mut bytes = vec![0xEE; (range.end - range.start) as usize];
    region.read(range.start, &mut bytes).map(|()| bytes)
}

/// Asserts that every byte of `range` reads as `expected`.
#[track_caller]
pub fn assert_filled(region: &Region, range: Range<u64>, expected: u8) {
    let bytes = read_range(region, range.clone()).unwrap();
    if let Some(index) = bytes.iter().position(|&byte| byte != expected) {
        panic!("byte {index} of {range:?} is {}, expected {expected}", bytes[index]);
    }
}

/// Runs conversions, mirror builds and rekeys until no work is left.
#[track_caller]
pub fn finish_background_tasks(volume: &Volume) {
    while volume.advance_background_task().unwrap() {}
}

/// Runs one complete checkpoint. `volume` must have changes under at most one leaf parent.
pub fn run_checkpoint(volume: &Volume) {
    (0..3).for_each(|_| volume.advance_checkpoint().unwrap());
}
