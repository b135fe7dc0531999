//! Classifies the result of writing to a disk and reading it.

use std::fmt;

use sluicebox_test_support::{FLAKE_SIZE, NUGGET_SIZE, generate_bytes};

use super::disk_format::Disk;
use super::history::UNWRITTEN_NUGGET;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum Outcome {
    CorrectData,
    /// This number of flakes is unreadable, and the others are correct.
    Eio(usize),
    /// The volume does not open, with this exit status.
    Rejected(i32),
    /// A read succeeds, and does not return the latest write.
    WrongData,
    RemovedKeyWorks,
}

impl fmt::Display for Outcome {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::CorrectData => write!(formatter, "right"),
            Self::Eio(flake_count) => write!(formatter, "EIO x{flake_count}"),
            Self::Rejected(status) => write!(formatter, "refused ({status})"),
            Self::WrongData => write!(formatter, "WRONG DATA"),
            Self::RemovedKeyWorks => write!(formatter, "KEY WORKS"),
        }
    }
}

/// Writes to unused space, which uses the free map and a commit. Then compares every flake with
/// `contents`.
pub fn probe_disk(disk: &mut dyn Disk, contents: &[u8]) -> Outcome {
    let new_flake = generate_bytes(99, FLAKE_SIZE);
    let is_stored = disk.write_and_flush(UNWRITTEN_NUGGET, &new_flake).is_ok();
    let is_correct = |offset, actual: &[u8]| {
        let is_old = actual == &contents[offset..][..FLAKE_SIZE];
        if offset == UNWRITTEN_NUGGET {
            actual == new_flake || (is_old && !is_stored)
        } else {
            is_old
        }
    };
    let mut unreadable_count = 0;
    for nugget in (0..contents.len()).step_by(NUGGET_SIZE) {
        let whole = disk.read(nugget, NUGGET_SIZE);
        for offset in (nugget..nugget + NUGGET_SIZE).step_by(FLAKE_SIZE) {
            let flake = match &whole {
                Ok(whole) => Ok(whole[offset - nugget..][..FLAKE_SIZE].to_vec()),
                Err(_) => disk.read(offset, FLAKE_SIZE),
            };
            match flake {
                Ok(actual) if is_correct(offset, &actual) => {}
                Ok(_) => return Outcome::WrongData,
                Err(_) => unreadable_count += 1,
            }
        }
    }
    if unreadable_count == 0 { Outcome::CorrectData } else { Outcome::Eio(unreadable_count) }
}
