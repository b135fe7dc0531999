//! System calls that have no safe wrapper in rustix or nix.

#![allow(unsafe_code)]

use std::fs::File;
use std::io;
use std::ops::Range;
use std::os::fd::AsRawFd;

use rustix::ioctl::{Opcode, Setter, ioctl, opcode};

/// Limits glibc's allocator to one arena. The volume's memory limit depends on this. Call it before
/// spawning any thread.
///
/// By default each thread has its own arena. Any thread may fill the caches, so every arena would
/// grow to the full cache size and never shrink.
pub fn limit_malloc_arenas() {
    #[cfg(target_env = "gnu")]
    // SAFETY: the call takes no pointers, and glibc reads the limit only when it would add an
    // arena.
    unsafe {
        libc::mallopt(libc::M_ARENA_MAX, 1);
    }
}

/// Starts write-back of the dirty pages of `file` without waiting. The next sync reports any error.
pub fn start_writeback(file: &File) {
    // SAFETY: the call takes no pointers, and the descriptor is open while `file` is borrowed.
    unsafe { libc::sync_file_range(file.as_raw_fd(), 0, 0, libc::SYNC_FILE_RANGE_WRITE) };
}

/// Returns a write-back error that has not yet been reported to the open file description of
/// `file`. It waits on a range past the end of the file, so it causes no I/O.
pub fn take_writeback_error(file: &File) -> io::Result<()> {
    let (past_the_end, flags) = (i64::MAX - 1, libc::SYNC_FILE_RANGE_WAIT_AFTER);
    // SAFETY: the call takes no pointers, and the descriptor is open while `file` is borrowed.
    match unsafe { libc::sync_file_range(file.as_raw_fd(), past_the_end, 1, flags) } {
        0 => Ok(()),
        _ => Err(io::Error::last_os_error()),
    }
}

/// Discards a byte range of a block device.
pub fn discard(device: &File, range: Range<u64>) -> io::Result<()> {
    const BLKDISCARD: Opcode = opcode::none(0x12, 119);
    let offset_and_length = [range.start, range.end - range.start];
    // SAFETY: BLKDISCARD reads two `u64` through its argument, and writes no memory.
    Ok(unsafe { ioctl(device, Setter::<BLKDISCARD, _>::new(offset_and_length)) }?)
}

/// Closes the open file description of `file`, which releases its locks and its `O_EXCL` claim,
/// even if a blocked thread still holds `file`. The descriptor stays valid: writes fail, and reads
/// return end of file.
pub fn release_descriptor(file: &File) -> io::Result<()> {
    let null = File::open("/dev/null")?;
    // SAFETY: both descriptors are open, and `dup3` replaces the second atomically, so its owner can still close it.
    match unsafe { libc::dup3(null.as_raw_fd(), file.as_raw_fd(), libc::O_CLOEXEC) } {
        -1 => Err(io::Error::last_os_error()),
        _ => Ok(()),
    }
}
