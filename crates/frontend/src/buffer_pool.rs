//! The payload buffers that all connections share.
//!
//! Buffers are anonymous mappings, so that the allocator retains no memory. They are reused without
//! being cleared. Invariant: the mappings, in use or idle, total at most [`BufferPool::CAPACITY`].
//!
//! | Requested length | Permits acquired, in order |
//! |---|---|
//! | up to 4 MiB | the next power of two from the connection's quota, and from the small class |
//! | up to 32 MiB | the whole large class, so that it delays only other large requests |
//! | up to 64 MiB | the whole large class, and the whole small class |

use std::io;
use std::ops::{Deref, DerefMut};
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use futures_util::FutureExt;
use futures_util::future::BoxFuture;
use memmap2::MmapMut;
use parking_lot::Mutex;
use tokio::sync::{OwnedSemaphorePermit, Semaphore};

use crate::gauge::Gauge;
use crate::semaphore::acquire_permits;

const MIN_MAPPING_BYTES: usize = 4096;
/// The most bytes of the small class that one connection holds.
const CONNECTION_QUOTA_BYTES: usize = 4 << 20;
const SMALL_CLASS_BYTES: usize = 32 << 20;
const LARGE_CLASS_BYTES: usize = 32 << 20;

/// A bounded pool of payload buffers.
pub struct BufferPool {
    small_class: Arc<SizeClass>,
    large_class: Arc<SizeClass>,
    mappings: Arc<Mutex<MappingCache>>,
}

impl Default for BufferPool {
    fn default() -> Self {
        let idle = (0..=Self::CAPACITY.ilog2()).map(|_| Vec::new()).collect();
        Self {
            small_class: SizeClass::new(SMALL_CLASS_BYTES),
            large_class: SizeClass::new(LARGE_CLASS_BYTES),
            mappings: Arc::new(Mutex::new(MappingCache { idle, unmapped_bytes: Self::CAPACITY })),
        }
    }
}

impl BufferPool {
    /// The total size of all buffers in bytes, which is also the maximum length of one buffer.
    pub const CAPACITY: usize = SMALL_CLASS_BYTES + LARGE_CLASS_BYTES;

    /// Returns a handle for one connection, with a quota of its own.
    pub fn create_handle(&self) -> PoolHandle {
        PoolHandle {
            quota: Arc::new(Semaphore::new(CONNECTION_QUOTA_BYTES)),
            small_class: self.small_class.clone(),
            large_class: self.large_class.clone(),
            mappings: self.mappings.clone(),
            pending_acquire: None,
        }
    }
}

/// One connection's access to a [`BufferPool`].
pub struct PoolHandle {
    /// One permit for each byte of the small class that the connection may hold.
    quota: Arc<Semaphore>,
    small_class: Arc<SizeClass>,
    large_class: Arc<SizeClass>,
    mappings: Arc<Mutex<MappingCache>>,
    pending_acquire: Option<BoxFuture<'static, io::Result<PooledBuffer>>>,
}

impl PoolHandle {
    /// Acquires a buffer of `length` bytes, at most [`BufferPool::CAPACITY`], in FIFO order.
    ///
    /// Permits accumulate while the result is `Pending`, so the caller must poll again with the
    /// same `length`, or call [`cancel_acquire`](Self::cancel_acquire).
    pub fn poll_acquire(
        &mut self,
        cx: &mut Context<'_>,
        length: usize,
    ) -> Poll<io::Result<PooledBuffer>> {
        let pending_acquire = self.pending_acquire.get_or_insert_with(|| {
            let (quota, mappings) = (self.quota.clone(), self.mappings.clone());
            let (small_class, large_class) = (self.small_class.clone(), self.large_class.clone());
            acquire_buffer(length, quota, small_class, large_class, mappings).boxed()
        });
        let buffer = ready!(pending_acquire.poll_unpin(cx));
        self.pending_acquire = None;
        Poll::Ready(buffer)
    }

    /// Releases the permits that a pending [`poll_acquire`](Self::poll_acquire) has accumulated.
    pub fn cancel_acquire(&mut self) {
        self.pending_acquire = None;
    }

    /// Whether the last [`poll_acquire`](Self::poll_acquire) returned `Pending`.
    pub fn is_acquiring(&self) -> bool {
        self.pending_acquire.is_some()
    }
}

async fn acquire_buffer(
    length: usize,
    quota: Arc<Semaphore>,
    small_class: Arc<SizeClass>,
    large_class: Arc<SizeClass>,
    mappings: Arc<Mutex<MappingCache>>,
) -> io::Result<PooledBuffer> {
    let (size, quota_permit, permits) = match length.next_power_of_two().max(MIN_MAPPING_BYTES) {
        size @ ..=CONNECTION_QUOTA_BYTES => {
            let quota_permit = acquire_permits(&quota, size).await;
            (size, Some(quota_permit), [Some(small_class.acquire_bytes(size).await), None])
        }
        ..=LARGE_CLASS_BYTES => {
            let large_permit = large_class.acquire_bytes(LARGE_CLASS_BYTES).await;
            (LARGE_CLASS_BYTES, None, [Some(large_permit), None])
        }
        _ => {
            let large_permit = large_class.acquire_bytes(LARGE_CLASS_BYTES).await;
            let small_permit = small_class.acquire_bytes(SMALL_CLASS_BYTES).await;
            (BufferPool::CAPACITY, None, [Some(large_permit), Some(small_permit)])
        }
    };
    let mapping = Some(mappings.lock().take_mapping(size)?);
    Ok(PooledBuffer { mapping, length, mappings, permits, _quota_permit: quota_permit })
}

/// A share of the pool's capacity, with a FIFO queue of its own.
struct SizeClass {
    free_bytes: Arc<Semaphore>,
    waiters: Gauge,
}

/// The bytes of `class` that one buffer holds.
struct SizeClassPermit {
    class: Arc<SizeClass>,
    _permit: OwnedSemaphorePermit,
}

impl SizeClass {
    fn new(capacity: usize) -> Arc<Self> {
        let free_bytes = Arc::new(Semaphore::new(capacity));
        Arc::new(Self { free_bytes, waiters: Gauge::default() })
    }

    async fn acquire_bytes(self: Arc<Self>, byte_count: usize) -> SizeClassPermit {
        let _waiter = self.waiters.increment();
        let permit = acquire_permits(&self.free_bytes, byte_count).await;
        SizeClassPermit { class: self, _permit: permit }
    }
}

struct MappingCache {
    /// One stack for each base-2 logarithm of the size. The mapping that was returned last is the
    /// most likely to be in the CPU cache.
    idle: Vec<Vec<MmapMut>>,
    /// The part of the pool's capacity that no mapping uses.
    unmapped_bytes: usize,
}

impl MappingCache {
    /// Returns a mapping of `size` bytes, a power of two for which the caller holds permits.
    /// Unmaps idle mappings of other sizes if the capacity requires it.
    fn take_mapping(&mut self, size: usize) -> io::Result<MmapMut> {
        if let Some(mapping) = self.idle[size.ilog2() as usize].pop() {
            return Ok(mapping);
        }
        while self.unmapped_bytes < size {
            let evicted = self.idle.iter_mut().rev().find_map(Vec::pop);
            self.unmapped_bytes +=
                evicted.expect("the bytes of the caller's permits are idle or unmapped").len();
        }
        let mapping = MmapMut::map_anon(size)?;
        self.unmapped_bytes -= size;
        Ok(mapping)
    }

    fn return_mapping(&mut self, mapping: MmapMut) {
        self.idle[mapping.len().ilog2() as usize].push(mapping);
    }
}

/// A buffer that returns to its pool when dropped. Its initial contents are another request's
/// payload, and must never be sent to a client.
pub struct PooledBuffer {
    /// `None` only during `drop`.
    mapping: Option<MmapMut>,
    length: usize,
    mappings: Arc<Mutex<MappingCache>>,
    permits: [Option<SizeClassPermit>; 2],
    _quota_permit: Option<OwnedSemaphorePermit>,
}

impl PooledBuffer {
    /// Shortens the buffer to at most `length` bytes. It keeps all of its permits.
    pub fn truncate(&mut self, length: usize) {
        self.length = self.length.min(length);
    }

    /// Whether any connection is waiting for a size class of which this buffer holds bytes.
    pub fn is_contended(&self) -> bool {
        self.permits.iter().flatten().any(|permit| permit.class.waiters.count() > 0)
    }
}

impl Deref for PooledBuffer {
    type Target = [u8];

    fn deref(&self) -> &[u8] {
        &self.mapping.as_deref().unwrap_or_default()[..self.length]
    }
}

impl DerefMut for PooledBuffer {
    fn deref_mut(&mut self) -> &mut [u8] {
        &mut self.mapping.as_deref_mut().unwrap_or_default()[..self.length]
    }
}

impl Drop for PooledBuffer {
    // The permits are released after this returns, so their next holder finds the mapping idle.
    fn drop(&mut self) {
        if let Some(mapping) = self.mapping.take() {
            self.mappings.lock().return_mapping(mapping);
        }
    }
}

#[cfg(test)]
mod tests {
    use std::task::Waker;

    use super::*;

    fn try_acquire(handle: &mut PoolHandle, length: usize) -> Option<PooledBuffer> {
        match handle.poll_acquire(&mut Context::from_waker(Waker::noop()), length) {
            Poll::Ready(buffer) => Some(buffer.unwrap()),
            Poll::Pending => None,
        }
    }

    #[test]
    fn an_exhausted_quota_blocks_only_its_own_connection() {
        let pool = BufferPool::default();
        let mut handle = pool.create_handle();
        let buffer = try_acquire(&mut handle, CONNECTION_QUOTA_BYTES).unwrap();
        assert!(try_acquire(&mut handle, 1).is_none() && !buffer.is_contended());
        assert!(try_acquire(&mut pool.create_handle(), 1).is_some());
        drop(buffer);
        assert_eq!(try_acquire(&mut handle, 1).unwrap().len(), 1);
    }

    #[test]
    fn a_maximum_length_buffer_waits_for_all_other_buffers() {
        let pool = BufferPool::default();
        let small_buffer = try_acquire(&mut pool.create_handle(), 1).unwrap();
        let mut handle = pool.create_handle();
        assert!(try_acquire(&mut handle, BufferPool::CAPACITY).is_none());
        assert!(small_buffer.is_contended());
        drop(small_buffer);
        assert!(try_acquire(&mut handle, BufferPool::CAPACITY).is_some());
    }
}
