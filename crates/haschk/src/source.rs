//! The input of a hash.

use std::io;

/// A file or device that is read by offset, from several threads.
pub trait Source: Sync {
    /// The current length in bytes.
    fn length(&self) -> io::Result<u64>;

    /// Fills `buffer` from `offset`.
    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()>;

    /// Returns the first offset at or after `offset` that is not in a hole, or `None` if there is none.
    fn find_next_data(&self, offset: u64) -> io::Result<Option<u64>>;

    /// Hints that a sequential scan has reached `offset`, so that earlier data need not stay cached.
    fn evict_behind(&self, _offset: u64) {}
}
