//! Events for subscribers, and the counts of integrity and storage errors.

use std::cell::RefCell;
use std::ops::Range;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::mpsc::{RecvTimeoutError, TryRecvError};
use std::sync::{Arc, OnceLock};
use std::task::{Context, Poll, Wake, Waker};
use std::thread;
use std::time::{Duration, Instant};

use sluicebox_cipher::CipherId;
use tokio::sync::broadcast;

use crate::device::Defect;
use crate::error::{Error, Result};

/// A subscriber that leaves more events than this unread is disconnected.
const CHANNEL_CAPACITY: usize = 1024;

/// Something that happened to an open volume.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Event {
    /// Data failed authentication in every replica.
    IntegrityError {
        /// The region's name.
        region: String,
        /// The byte range of the region that cannot be read.
        bytes: Range<u64>,
    },
    /// One of two redundant copies failed authentication.
    DamagedCopy {
        /// Describes the structure that the copy belongs to.
        what: &'static str,
    },
    /// All flakes of a region have the new cipher, and the old ciphertext is erased.
    SwitchFinished {
        /// The region's name.
        region: String,
        /// The new cipher.
        cipher: CipherId,
    },
    /// A mirror is in sync, and now serves reads.
    MirrorBuilt {
        /// The region's name.
        region: String,
    },
    /// Nothing in the image is encrypted under the previous keys, and they are destroyed.
    RekeyFinished,
}

/// Broadcasts a volume's events, and logs and counts its damage.
#[derive(Default)]
pub struct EventBus {
    /// Created by the first subscriber, because the channel allocates its whole capacity.
    sender: OnceLock<broadcast::Sender<Event>>,
    integrity_error_count: AtomicU64,
    storage_error_count: AtomicU64,
}

impl EventBus {
    /// Returns a receiver for the events from now on.
    pub fn subscribe(&self) -> EventReceiver {
        let sender = self.sender.get_or_init(|| broadcast::Sender::new(CHANNEL_CAPACITY));
        EventReceiver(RefCell::new(Some(sender.subscribe())))
    }

    /// Sends `event` to all subscribers. It never blocks.
    pub fn send(&self, event: Event) {
        if let Some(sender) = self.sender.get() {
            // The only error is that no subscriber is left.
            let _ = sender.send(event);
        }
    }

    /// How many times corruption was reported since the open.
    pub fn integrity_error_count(&self) -> u64 {
        self.integrity_error_count.load(Relaxed)
    }

    /// How many times an unreadable block was reported since the open.
    pub fn storage_error_count(&self) -> u64 {
        self.storage_error_count.load(Relaxed)
    }

    /// Logs and counts that `bytes` of `region` cannot be returned. Returns the error for the reader.
    pub fn report_damage(&self, region: &str, bytes: Range<u64>, defect: Defect) -> Error {
        let (offset, length) = (bytes.start, bytes.end - bytes.start);
        if defect == Defect::Unreadable {
            self.storage_error_count.fetch_add(1, Relaxed);
            tracing::error!(offset, length, region, "storage error: data cannot be read");
            return Error::Unreadable(format!(
                "{length} bytes at offset {offset} of the region {region:?} cannot be read"
            ));
        }
        self.integrity_error_count.fetch_add(1, Relaxed);
        tracing::error!(
            offset,
            length,
            region,
            "integrity error: data is damaged or was tampered with"
        );
        self.send(Event::IntegrityError { region: region.to_owned(), bytes });
        Error::Damaged(format!("{length} bytes at offset {offset} fail authentication"))
    }

    /// Logs and counts that one of the two copies of `what` has `defect`.
    pub fn report_bad_copy(&self, what: &'static str, defect: Defect) {
        if defect == Defect::Unreadable {
            self.storage_error_count.fetch_add(1, Relaxed);
            return tracing::warn!("storage error: one copy of {what} cannot be read");
        }
        self.integrity_error_count.fetch_add(1, Relaxed);
        tracing::warn!("integrity error: one copy of {what} is damaged");
        self.send(Event::DamagedCopy { what });
    }
}

/// A subscription to a volume's events, with the interface of [`std::sync::mpsc::Receiver`].
///
/// It is disconnected when the volume is dropped, or when more than 1024 events are unread, so a
/// subscriber cannot miss an event without noticing. Dropping it unsubscribes.
pub struct EventReceiver(RefCell<Option<broadcast::Receiver<Event>>>);

impl EventReceiver {
    /// Returns the next event without waiting.
    pub fn try_recv(&self) -> Result<Event, TryRecvError> {
        self.recv_timeout(Duration::ZERO).map_err(|error| match error {
            RecvTimeoutError::Timeout => TryRecvError::Empty,
            RecvTimeoutError::Disconnected => TryRecvError::Disconnected,
        })
    }

    /// Iterates over the pending events without waiting.
    pub fn try_iter(&self) -> impl Iterator<Item = Event> {
        std::iter::from_fn(|| self.try_recv().ok())
    }

    /// Waits at most `timeout` for the next event.
    pub fn recv_timeout(&self, timeout: Duration) -> Result<Event, RecvTimeoutError> {
        let mut slot = self.0.borrow_mut();
        let receiver = slot.as_mut().ok_or(RecvTimeoutError::Disconnected)?;
        let result = block_on(receiver.recv(), timeout).ok_or(RecvTimeoutError::Timeout)?;
        result.map_err(|_lagged_or_closed| {
            *slot = None;
            RecvTimeoutError::Disconnected
        })
    }
}

struct ThreadWaker(thread::Thread);

impl Wake for ThreadWaker {
    fn wake(self: Arc<Self>) {
        self.0.unpark();
    }
}

/// Polls `future` on this thread. Returns `None` if it is not ready after `timeout`.
fn block_on<T>(future: impl Future<Output = T>, timeout: Duration) -> Option<T> {
    let waker = Waker::from(Arc::new(ThreadWaker(thread::current())));
    let (mut future, start) = (std::pin::pin!(future), Instant::now());
    loop {
        if let Poll::Ready(value) = future.as_mut().poll(&mut Context::from_waker(&waker)) {
            return Some(value);
        }
        thread::park_timeout(timeout.checked_sub(start.elapsed())?);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn lagging_subscriber_is_disconnected_and_others_are_not() {
        let bus = EventBus::default();
        let (lagging, current) = (bus.subscribe(), bus.subscribe());
        for _ in 0..=CHANNEL_CAPACITY {
            bus.send(Event::RekeyFinished);
            assert_eq!(current.try_recv(), Ok(Event::RekeyFinished));
        }
        assert_eq!(current.try_recv(), Err(TryRecvError::Empty));
        for _ in 0..2 {
            assert_eq!(lagging.try_recv(), Err(TryRecvError::Disconnected));
        }
    }

    #[test]
    fn waiting_subscriber_receives_the_event_and_then_the_disconnect() {
        let bus = EventBus::default();
        let receiver = bus.subscribe();
        let timeout = Duration::from_secs(60);
        assert_eq!(receiver.recv_timeout(Duration::from_millis(1)), Err(RecvTimeoutError::Timeout));
        thread::spawn(move || bus.send(Event::RekeyFinished));
        assert_eq!(receiver.recv_timeout(timeout), Ok(Event::RekeyFinished));
        assert_eq!(receiver.recv_timeout(timeout), Err(RecvTimeoutError::Disconnected));
    }
}
