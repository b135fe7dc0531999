//! The state that clients share with the background scheduler: wake-ups, requests and progress.

use std::collections::BTreeMap;
use std::ops::Bound::{Excluded, Unbounded};
use std::ops::Range;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};

/// While clients are active, a background task sleeps this many times as long as it has worked.
const SLEEP_FACTOR: u32 = 20;
const MAX_SLEEP: Duration = Duration::from_millis(500);
/// How long after a request its client still counts as active.
const CLIENT_IDLE_TIMEOUT: Duration = Duration::from_millis(20);
/// The capacity of the conversion queue. A range that does not fit is queued when it is read again.
const MAX_QUEUED_CONVERSIONS: usize = 4096;

/// How far a background task has come.
#[derive(Clone, Copy, Default)]
pub struct TaskProgress {
    pub done_bytes: u64,
    /// Whether the task has rewritten all data, and only metadata or the secure erase is left.
    pub is_data_done: bool,
}

#[derive(Default)]
struct QueueState {
    /// Nuggets to convert because they were read. Maps a region id and a first index to the end index.
    conversions: BTreeMap<(u64, u32), u32>,
    last_conversion: (u64, u32),
    /// By the header revision that requested the task.
    progress: BTreeMap<u64, TaskProgress>,
    last_client_request: Option<Instant>,
    is_woken: bool,
    is_stopped: bool,
}

#[derive(Default)]
pub struct TaskQueue {
    state: Mutex<QueueState>,
    wakeup: Condvar,
    has_client_request: AtomicBool,
}

impl TaskQueue {
    /// Makes background tasks yield to clients. It takes no lock.
    pub fn record_client_request(&self) {
        // Loading first keeps the cache line shared between clients.
        if !self.has_client_request.load(Relaxed) {
            self.has_client_request.store(true, Relaxed);
        }
    }

    /// Sleeps in proportion to the work since `step_start`, if clients are active.
    pub fn yield_to_clients(&self, step_start: Instant) {
        let mut state = self.state.lock();
        if self.has_client_request.swap(false, Relaxed) {
            state.last_client_request = Some(Instant::now());
        }
        if state.last_client_request.is_some_and(|time| time.elapsed() < CLIENT_IDLE_TIMEOUT) {
            let duration = MAX_SLEEP.min(step_start.elapsed() * SLEEP_FACTOR);
            self.wakeup.wait_while_for(&mut state, |state| !state.is_stopped, duration);
        }
    }

    /// Queues the nuggets at `indices` of a region for conversion, unless the queue is full.
    pub fn push_conversion(&self, region_id: u64, indices: Range<u32>) {
        let mut state = self.state.lock();
        if state.conversions.len() < MAX_QUEUED_CONVERSIONS
            && state.conversions.insert((region_id, indices.start), indices.end).is_none()
        {
            state.is_woken = true;
            self.wakeup.notify_all();
        }
    }

    /// Takes the next queued range in round-robin order, so that a frequently read range does not starve the rest.
    pub fn pop_conversion(&self) -> Option<(u64, Range<u32>)> {
        let QueueState { conversions, last_conversion, .. } = &mut *self.state.lock();
        *last_conversion = *conversions
            .range((Excluded(*last_conversion), Unbounded))
            .chain(&*conversions)
            .next()?
            .0;
        conversions
            .remove_entry(last_conversion)
            .map(|((region_id, start), end)| (region_id, start..end))
    }

    /// Puts back the unfinished part of a range from [`pop_conversion`](Self::pop_conversion).
    pub fn requeue_conversion(&self, region_id: u64, indices: Range<u32>) {
        let mut state = self.state.lock();
        let end = state.conversions.entry((region_id, indices.start)).or_default();
        *end = indices.end.max(*end);
    }

    pub fn has_conversions(&self) -> bool {
        !self.state.lock().conversions.is_empty()
    }

    /// Returns the progress of the task for `revision`, which is zero before its first step.
    pub fn get_progress(&self, revision: u64) -> TaskProgress {
        self.state.lock().progress.get(&revision).copied().unwrap_or_default()
    }

    pub fn set_progress(&self, revision: u64, progress: TaskProgress) {
        self.state.lock().progress.insert(revision, progress);
    }

    pub fn remove_progress(&self, revision: u64) {
        self.state.lock().progress.remove(&revision);
    }

    pub fn wake_scheduler(&self) {
        self.state.lock().is_woken = true;
        self.wakeup.notify_all();
    }

    /// Waits until the scheduler is woken or stopped, or `timeout` has passed.
    pub fn wait_for_wakeup(&self, timeout: Option<Duration>) {
        let mut state = self.state.lock();
        let is_idle = |state: &mut QueueState| !state.is_woken && !state.is_stopped;
        match timeout {
            Some(timeout) => _ = self.wakeup.wait_while_for(&mut state, is_idle, timeout),
            None => self.wakeup.wait_while(&mut state, is_idle),
        }
        state.is_woken = false;
    }

    pub fn request_stop(&self) {
        self.state.lock().is_stopped = true;
        self.wakeup.notify_all();
    }

    pub fn is_stopped(&self) -> bool {
        self.state.lock().is_stopped
    }
}
