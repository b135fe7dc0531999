//! The subset of `parking_lot` and `arc_swap` that the engine uses, implemented on shuttle.
//!
//! With `--cfg shuttle`, a crate imports this crate under both those names. Its source is
//! unchanged, but every lock becomes a scheduling point, and the code runs only inside a shuttle
//! test. Without that flag, this crate is empty.

#![cfg(shuttle)]
#![forbid(unsafe_code)]

use std::sync::Arc;
use std::time::Duration;

pub use shuttle;
use shuttle::rand::{Rng, thread_rng};
pub use shuttle_parking_lot::*;

/// An `Arc` that can be replaced atomically while it is shared.
pub struct ArcSwap<T>(Mutex<Arc<T>>);

/// What [`ArcSwap::load`] returns.
pub type Guard<T> = T;

impl<T> ArcSwap<T> {
    /// Creates an `ArcSwap` that holds `value`.
    pub fn from_pointee(value: T) -> Self {
        Self(Mutex::new(Arc::new(value)))
    }

    /// Returns the current value.
    pub fn load(&self) -> Arc<T> {
        self.0.lock().clone()
    }

    /// The same as [`load`](Self::load).
    pub fn load_full(&self) -> Arc<T> {
        self.load()
    }

    /// Replaces the value, and yields with a probability of 50%. Races are likely just after a
    /// store, and that window is too short for a random schedule to hit reliably.
    pub fn store(&self, value: Arc<T>) {
        *self.0.lock() = value;
        if thread_rng().gen_bool(0.5) {
            shuttle::thread::yield_now();
        }
    }
}

/// The result of a wait with a timeout.
pub struct WaitTimeoutResult(bool);

impl WaitTimeoutResult {
    /// Whether the wait ended because its timeout elapsed.
    pub fn timed_out(&self) -> bool {
        self.0
    }
}

/// A condition variable whose waits always end in a spurious wakeup. It cannot detect a lost
/// wakeup.
#[derive(Default)]
pub struct Condvar(());

impl Condvar {
    /// The same as [`default`](Self::default).
    pub fn new() -> Self {
        Self(())
    }

    /// Does nothing, because no waiter blocks.
    pub fn notify_one(&self) {}

    /// Does nothing, because no waiter blocks.
    pub fn notify_all(&self) {}

    /// Releases the lock, yields, and reacquires the lock.
    pub fn wait<T>(&self, guard: &mut MutexGuard<'_, T>) {
        MutexGuard::unlocked(guard, shuttle::thread::yield_now);
    }

    /// Waits once. Shuttle has no clock, so any timeout may have elapsed.
    pub fn wait_for<T>(&self, guard: &mut MutexGuard<'_, T>, _: Duration) -> WaitTimeoutResult {
        self.wait(guard);
        WaitTimeoutResult(true)
    }

    /// Waits until `condition` returns false.
    pub fn wait_while<T>(&self, guard: &mut MutexGuard<'_, T>, condition: impl Fn(&mut T) -> bool) {
        while condition(guard) {
            self.wait(guard);
        }
    }

    /// Waits once, if `condition` returns true.
    pub fn wait_while_for<T>(
        &self,
        guard: &mut MutexGuard<'_, T>,
        condition: impl Fn(&mut T) -> bool,
        timeout: Duration,
    ) -> WaitTimeoutResult {
        if condition(guard) { self.wait_for(guard, timeout) } else { WaitTimeoutResult(false) }
    }
}
