//! Polling with a timeout.

use std::thread;
use std::time::{Duration, Instant};

/// The time after which any operation counts as hung. No test measures speed.
pub const TEST_TIMEOUT: Duration = Duration::from_secs(120);
const POLL_INTERVAL: Duration = Duration::from_millis(10);

/// Calls `poll` until it returns a value. Panics with `description` after [`TEST_TIMEOUT`].
#[track_caller]
pub fn wait_for_value<T>(description: &str, mut poll: impl FnMut() -> Option<T>) -> T {
    let deadline = Instant::now() + TEST_TIMEOUT;
    loop {
        if let Some(value) = poll() {
            return value;
        }
        assert!(
            Instant::now() < deadline,
            "timed out after {TEST_TIMEOUT:?} waiting for {description}"
        );
        thread::sleep(POLL_INTERVAL);
    }
}

/// Calls `condition` until it returns true. Panics with `description` after [`TEST_TIMEOUT`].
#[track_caller]
pub fn wait_until(description: &str, mut condition: impl FnMut() -> bool) {
    wait_for_value(description, || condition().then_some(()));
}
