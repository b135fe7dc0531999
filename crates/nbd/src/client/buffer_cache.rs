//! Payload buffers. Large buffers are reused, because their page faults cost more than filling them.

use std::mem;
use std::sync::Arc;

use bytes::Bytes;
use parking_lot::Mutex;

use super::limits::{BLOCK_BYTES, MAX_CHUNK_BYTES, MAX_IDLE_BUFFERS};

/// Keeps up to [`MAX_IDLE_BUFFERS`] idle buffers of [`MAX_CHUNK_BYTES`].
#[derive(Clone, Default)]
pub struct BufferCache(Arc<Mutex<Vec<Vec<u8>>>>);

/// A buffer whose initial contents may be those of its previous use.
pub struct PayloadBuffer {
    bytes: Vec<u8>,
    length: usize,
    /// The cache to which `bytes` returns on drop.
    cache: Option<BufferCache>,
}

fn is_cacheable(length: usize) -> bool {
    (MAX_CHUNK_BYTES / 2 + 1..=MAX_CHUNK_BYTES).contains(&length)
}

/// Returns the number of bytes that a buffer of `length` bytes counts against a memory limit.
pub fn get_memory_cost(length: usize) -> usize {
    if is_cacheable(length) { MAX_CHUNK_BYTES } else { length.max(BLOCK_BYTES) }
}

impl BufferCache {
    pub fn take_buffer(&self, length: usize) -> PayloadBuffer {
        if !is_cacheable(length) {
            return PayloadBuffer { bytes: vec![0; length], length, cache: None };
        }
        let idle_buffer = self.0.lock().pop();
        let bytes = idle_buffer.unwrap_or_else(|| vec![0; MAX_CHUNK_BYTES]);
        PayloadBuffer { bytes, length, cache: Some(self.clone()) }
    }

    pub fn copy_bytes(&self, bytes: &[u8]) -> Bytes {
        let mut buffer = self.take_buffer(bytes.len());
        buffer.as_mut().copy_from_slice(bytes);
        Bytes::from_owner(buffer)
    }
}

impl AsRef<[u8]> for PayloadBuffer {
    fn as_ref(&self) -> &[u8] {
        &self.bytes[..self.length]
    }
}

impl AsMut<[u8]> for PayloadBuffer {
    fn as_mut(&mut self) -> &mut [u8] {
        &mut self.bytes[..self.length]
    }
}

impl Drop for PayloadBuffer {
    fn drop(&mut self) {
        if let Some(cache) = &self.cache
            && let mut idle_buffers = cache.0.lock()
            && idle_buffers.len() < MAX_IDLE_BUFFERS
        {
            idle_buffers.push(mem::take(&mut self.bytes));
        }
    }
}
