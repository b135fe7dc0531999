//! Updates the pin on a background thread, so that no commit blocks on the TPM.

use std::sync::Arc;
use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use parking_lot::Mutex;

use super::Result;
use super::index::NvIndex;
use super::pin::Pin;
use crate::PendingKeyRotation;

/// How far the pin lags behind the counter.
#[derive(Clone, Debug, Default)]
pub struct Status {
    /// The handle of the volume's NV index.
    pub index: u32,
    /// The count that the TPM holds.
    pub pinned: u64,
    /// The number of counter writes since the pinned count. Their rollback would go undetected.
    pub unpinned: u64,
    /// The time of the first unpinned write, if this process made it.
    pub unpinned_since: Option<Instant>,
    /// The error of the last pin update, if it failed.
    pub failure: Option<String>,
}

#[derive(Default)]
struct Shared {
    status: Status,
    /// The pin for the counter's last durable write, and the time of the first write since the last
    /// update attempt began.
    latest: Option<(Pin, Option<Instant>)>,
}

/// A handle to the [`Status`] of a [`Pinned`](super::Pinned) counter. It stays valid after the
/// counter is dropped.
#[derive(Clone, Default)]
pub struct Monitor(Arc<Mutex<Shared>>);

impl Monitor {
    /// The current status.
    pub fn status(&self) -> Status {
        self.0.lock().status.clone()
    }

    pub(super) fn reset(&self, index: &NvIndex, pinned: u64, count: u64) {
        let unpinned = count.saturating_sub(pinned);
        self.0.lock().status =
            Status { index: index.handle, pinned, unpinned, ..Status::default() };
    }

    /// Queues `pin` for the next update. Its state must be durable in the counter, or a power cut
    /// could leave the counter behind the pin.
    pub(super) fn record_durable(&self, pin: Pin) {
        let (mut shared, now) = (self.0.lock(), Instant::now());
        let since = shared.latest.and_then(|(_, since)| since).or(Some(now));
        shared.latest = Some((pin, since));
        shared.status.unpinned += 1;
        shared.status.unpinned_since.get_or_insert(now);
    }

    /// Returns the latest pin, unless the TPM already holds it.
    fn take_pending_pin(&self) -> Option<Pin> {
        let shared = &mut *self.0.lock();
        let (pin, since) = shared.latest.as_mut().filter(|_| shared.status.unpinned > 0)?;
        *since = None;
        Some(*pin)
    }

    fn pin_latest(&self, index: &mut NvIndex) {
        let Some(pin) = self.take_pending_pin() else { return };
        // A pin of another term belongs to a copy that was opened later, and must not be replaced.
        let result =
            index.replace(|stored| stored.is_some_and(|stored| stored.term == pin.term), &pin);
        let Shared { status, latest } = &mut *self.0.lock();
        status.failure = result.err().map(|error| error.to_string());
        match &status.failure {
            Some(failure) => tracing::warn!("the last commits are not pinned: {failure}"),
            None => {
                status.unpinned -= pin.count() - status.pinned;
                status.pinned = pin.count();
                status.unpinned_since = latest.and_then(|(_, since)| since);
            }
        }
    }
}

/// A thread that updates the pin at an interval, and once more on drop.
pub(super) struct PinUpdater {
    index: Arc<Mutex<NvIndex>>,
    stop: Sender<()>,
    thread: Option<JoinHandle<()>>,
}

impl PinUpdater {
    pub(super) fn start(index: NvIndex, monitor: Monitor, interval: Duration) -> Result<Self> {
        let (stop, stopped) = mpsc::channel();
        let index = Arc::new(Mutex::new(index));
        let shared = index.clone();
        let thread = thread::Builder::new().name("tpm".into()).spawn(move || {
            while stopped.recv_timeout(interval) == Err(RecvTimeoutError::Timeout) {
                monitor.pin_latest(&mut shared.lock());
            }
            monitor.pin_latest(&mut shared.lock());
        })?;
        Ok(Self { index, stop, thread: Some(thread) })
    }

    /// Returns a closure that switches to `next`, the same NV index with a new secret. If the TPM's
    /// response is lost, `next` detects which secret the index has.
    pub(super) fn prepare_key_rotation(&self, next: NvIndex) -> PendingKeyRotation {
        let index = self.index.clone();
        Box::new(move || {
            let mut index = index.lock();
            *index = next;
            Ok(index.rotate_secret()?)
        })
    }
}

impl Drop for PinUpdater {
    fn drop(&mut self) {
        let _ = self.stop.send(());
        let _ = self.thread.take().map(JoinHandle::join);
    }
}
