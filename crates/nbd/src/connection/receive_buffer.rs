//! The bytes that a connection has received and not yet dispatched.

use std::io;

use memmap2::MmapMut;

use crate::limits::INLINE_BUFFER_BYTES;

/// `bytes[start..end]` are unread.
pub struct ReceiveBuffer {
    bytes: MmapMut,
    start: usize,
    end: usize,
}

impl ReceiveBuffer {
    pub fn new() -> io::Result<Self> {
        Ok(Self { bytes: MmapMut::map_anon(INLINE_BUFFER_BYTES)?, start: 0, end: 0 })
    }

    pub fn unread_bytes(&mut self) -> &mut [u8] {
        &mut self.bytes[self.start..self.end]
    }

    /// Removes and returns up to `length` unread bytes.
    pub fn consume(&mut self, length: usize) -> &[u8] {
        let start = self.start;
        self.start = self.end.min(start + length);
        &self.bytes[start..self.start]
    }

    /// Moves the unread bytes, which are at most one partial request, to the front. Returns the
    /// space after them.
    pub fn get_free_space(&mut self) -> &mut [u8] {
        if self.start > 0 {
            self.bytes.copy_within(self.start..self.end, 0);
            self.end -= self.start;
            self.start = 0;
        }
        &mut self.bytes[self.end..]
    }

    /// Appends the first `length` bytes of the free space to the unread bytes.
    pub fn commit_received(&mut self, length: usize) {
        self.end += length;
    }
}
