//! The plaintext block device that front ends serve.

use std::io;
use std::time::Duration;

/// The allocation status of a contiguous byte range.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ExtentStatus {
    /// The length in bytes; never zero.
    pub length: u64,
    /// Whether the range has no storage allocated.
    pub hole: bool,
    /// Whether the range reads as zeros.
    pub zero: bool,
}

/// A thread-safe block device. Byte ranges may have any alignment, and must lie within `size`.
///
/// The server calls the `try_` methods on the connection's thread, so they must not block on device
/// I/O. The other methods may block. Of those, only `flush` is ever called on that thread.
pub trait BlockDevice: Send + Sync + 'static {
    /// The size in bytes. It may grow, and connected clients can then use the new space.
    fn size(&self) -> u64;

    /// Whether the device rejects writes.
    fn is_read_only(&self) -> bool;

    /// Whether [`zero`](Self::zero) is faster than writing and deallocates storage. If not, the
    /// server advertises neither trim nor fast zeroing.
    fn can_trim(&self) -> bool {
        true
    }

    /// Whether [`zero`](Self::zero) is faster than writing even when `provision` is true. Never
    /// blocks.
    fn can_provision_quickly(&self) -> bool {
        true
    }

    /// Reads `buffer.len()` bytes at `offset`. After an error, `buffer` must not be sent to a
    /// client.
    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()>;

    /// Reads the longest prefix of `buffer` that is available without blocking. Returns its length.
    fn try_read(&self, offset: u64, buffer: &mut [u8]) -> usize;

    /// A value that identifies the device's contents, or `None` to disable the server's read-ahead.
    ///
    /// A call that changes the result of any read changes the version before returning. A replaced
    /// version is never reused.
    fn version(&self) -> Option<u64> {
        None
    }

    /// Writes `buffer` at `offset`. `buffer` may be overwritten, for example by in-place
    /// encryption.
    fn write(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()>;

    /// Writes the longest prefix of `buffer` that can be written without blocking. Returns its
    /// length. Only that prefix of `buffer` may be overwritten.
    fn try_write(&self, offset: u64, buffer: &mut [u8]) -> io::Result<usize>;

    /// How long the server should delay each write reply. This backpressure keeps deferred work
    /// from accumulating until writes stall.
    fn write_delay(&self) -> Duration {
        Duration::ZERO
    }

    /// Uses idle time to precompute for a write of `length` bytes, without blocking. Returns false
    /// if no work was left.
    fn prepare_write(&self, _length: usize) -> bool {
        false
    }

    /// Makes durable every write that completed before the call, on any connection.
    fn flush(&self) -> io::Result<()>;

    /// Makes `length` bytes at `offset` read as zeros. If [`can_trim`](Self::can_trim) is true,
    /// their storage is allocated when `provision` is true, and deallocated otherwise.
    fn zero(&self, offset: u64, length: u64, provision: bool) -> io::Result<()>;

    /// Loads `length` bytes at `offset` into the cache.
    fn prefetch(&self, offset: u64, length: u64) -> io::Result<()>;

    /// Returns at most `limit` consecutive extents that cover a non-empty prefix of the `length`
    /// bytes at `offset`.
    fn get_extent_status(
        &self,
        offset: u64,
        length: u64,
        limit: usize,
    ) -> io::Result<Vec<ExtentStatus>>;
}
