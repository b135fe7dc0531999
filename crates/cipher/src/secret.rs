//! A buffer for secret bytes.

use std::ops::{Deref, DerefMut, Range};

use zeroize::Zeroize;

use crate::memory_lock::KeyLock;

/// A byte buffer that is zeroized on drop, has no `Debug` implementation, and is locked in memory
/// if the limits allow.
pub struct Secret {
    // Declared first, so that the pages are unlocked before they are freed.
    _lock: KeyLock,
    pages: Vec<u8>,
    used: Range<usize>,
}

impl Secret {
    /// Creates a buffer of `length` zeros.
    pub fn zeroed(length: usize) -> Self {
        // `mlock` calls do not nest, so no two secrets may share a page.
        let page = region::page::size();
        let pages = vec![0; length.next_multiple_of(page) + page];
        let start = pages.as_ptr().align_offset(page);
        let lock = KeyLock::new(&pages[start..start + length]);
        Self { _lock: lock, pages, used: start..start + length }
    }

    /// Creates a copy of `bytes`.
    pub fn copy_of(bytes: &[u8]) -> Self {
        let mut secret = Self::zeroed(bytes.len());
        secret.copy_from_slice(bytes);
        secret
    }

    /// Shortens the buffer to `length` bytes, and zeroizes the rest.
    pub fn truncate(&mut self, length: usize) {
        if length < self.len() {
            self[length..].zeroize();
            self.used.end = self.used.start + length;
        }
    }
}

impl Deref for Secret {
    type Target = [u8];
    fn deref(&self) -> &[u8] {
        &self.pages[self.used.clone()]
    }
}

impl DerefMut for Secret {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.pages[self.used.clone()]
    }
}

impl Clone for Secret {
    fn clone(&self) -> Self {
        Self::copy_of(self)
    }
}

impl Drop for Secret {
    fn drop(&mut self) {
        self.truncate(0);
    }
}
