//! The interface to the storage that holds an image.

use std::io;
use std::ops::Range;

/// Untrusted byte storage. A write is durable only after [`sync`](Storage::sync).
///
/// A power cut may lose, reorder or tear any write since the last sync, in sectors of 512 bytes.
pub trait Storage: Send + Sync {
    /// The length in bytes.
    fn length(&self) -> io::Result<u64>;

    /// Sets the length to `length` bytes. Fixed-size storage only checks that it has at least that
    /// length.
    fn resize(&self, length: u64) -> io::Result<()>;

    /// Reads `buffer.len()` bytes at `offset`. With a cache, a bad sector up to 2 MiB away may fail
    /// the read.
    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()>;

    /// Reads like [`read`](Self::read), bypassing the cache. Only a bad sector in the 4 KiB blocks
    /// that are read fails the call.
    fn read_uncached(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.invalidate_cache(offset..offset + buffer.len() as u64)?;
        self.read(offset, buffer)
    }

    /// Reads like [`read`](Self::read) if that needs no device I/O. Returns whether `buffer` was
    /// filled.
    fn try_read(&self, offset: u64, buffer: &mut [u8]) -> bool;

    /// Writes all of `bytes` at `offset`.
    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()>;

    /// Writes all of `bytes` at `offset` durably, without flushing other writes. The caller must
    /// treat an error as a failed sync.
    fn write_durably(&self, offset: u64, bytes: &[u8]) -> io::Result<()>;

    /// Returns the first offset at or after `offset` that may hold nonzero data, like `SEEK_DATA`.
    fn find_next_data(&self, offset: u64) -> io::Result<Option<u64>>;

    /// Makes every completed write durable. After an error, those writes may be readable from the
    /// cache although the device lost them.
    ///
    /// Fails if any write since the last sync was lost, even if a later write already reported that
    /// error.
    fn sync(&self) -> io::Result<()>;

    /// Drops `range` from the cache, so that later reads return the device's contents.
    fn invalidate_cache(&self, range: Range<u64>) -> io::Result<()>;

    /// Calls [`invalidate_cache`](Self::invalidate_cache) on the whole storage. It may spawn
    /// threads, so call it only at start-up.
    fn evict_all(&self) -> io::Result<()> {
        self.invalidate_cache(0..self.length()?)
    }

    /// Allocates space for `range` and preserves its contents. Returns false if that is
    /// unsupported.
    fn reserve(&self, range: Range<u64>) -> io::Result<bool>;

    /// Deallocates `range` if that is supported. Its contents are then undefined.
    fn release(&self, range: Range<u64>);

    /// Hints that `range` is about to be read.
    fn read_ahead(&self, _range: Range<u64>) {}

    /// Starts writing dirty data without waiting, so that the next sync is shorter.
    fn start_writeback(&self);

    /// Whether every read takes a network round trip, even of bytes that were just written.
    fn is_remote(&self) -> bool {
        false
    }

    /// Whether a write may block behind earlier writes.
    fn is_congested(&self) -> bool {
        false
    }
}

/// Whether the read error `error` indicates a bad sector, as opposed to an outage or the end of the
/// image.
pub fn is_media_error(error: &io::Error) -> bool {
    matches!(error.raw_os_error(), Some(libc::EIO | libc::EBADMSG | libc::ENODATA))
}
