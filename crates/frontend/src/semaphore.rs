//! Acquires permits from semaphores that are never closed.

use std::sync::Arc;

use tokio::sync::{OwnedSemaphorePermit, Semaphore};

/// Waits for `permit_count` permits, in FIFO order. Panics if `semaphore` is closed.
pub async fn acquire_permits(
    semaphore: &Arc<Semaphore>,
    permit_count: usize,
) -> OwnedSemaphorePermit {
    let permits = Arc::clone(semaphore).acquire_many_owned(permit_count as u32);
    permits.await.expect("the semaphore is never closed")
}
