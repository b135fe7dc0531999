//! Decides when an idle connection polls its socket instead of sleeping.
//!
//! A thread wakeup takes longer than a cached request. So a connection polls for up to
//! [`BUSY_POLL_TIMEOUT`] if its client is serial: it sends one request at a time, each within that
//! timeout. For a client that pipelines requests, sleeping is faster, because it forms batches.

use std::time::Instant;

use crate::limits::BUSY_POLL_TIMEOUT;

/// The number of consecutive serial requests that enables busy polling.
const SERIAL_REQUEST_THRESHOLD: u32 = 8;

#[derive(Default)]
pub struct BusyPoll {
    idle_since: Option<Instant>,
    serial_request_count: u32,
}

impl BusyPoll {
    /// Records that input arrived at `now`. The previous input had `request_count` request headers.
    pub fn record_input(&mut self, request_count: usize, now: Instant) {
        let is_pipelined = request_count > 1;
        let is_late = self.idle_since.take().is_some_and(|since| now - since >= BUSY_POLL_TIMEOUT);
        self.serial_request_count = if is_pipelined || is_late {
            0
        } else {
            SERIAL_REQUEST_THRESHOLD.min(self.serial_request_count + 1)
        };
    }

    /// Records that the connection is idle at `now`. Returns false if it should sleep.
    pub fn should_poll_again(&mut self, now: Instant) -> bool {
        now - *self.idle_since.get_or_insert(now) < BUSY_POLL_TIMEOUT && self.is_client_serial()
    }

    pub fn is_client_serial(&self) -> bool {
        self.serial_request_count == SERIAL_REQUEST_THRESHOLD
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    /// Simulates 100 batches of `batch_size` requests, `interval` apart. Returns whether the
    /// connection then polls again immediately, and after the timeout.
    fn simulate_client(batch_size: usize, interval: Duration) -> [bool; 2] {
        let (mut busy_poll, mut now) = (BusyPoll::default(), Instant::now());
        for _ in 0..100 {
            busy_poll.should_poll_again(now);
            now += interval;
            busy_poll.record_input(batch_size, now);
        }
        [now, now + BUSY_POLL_TIMEOUT].map(|now| busy_poll.should_poll_again(now))
    }

    #[test]
    fn busy_polling_needs_a_serial_client_and_ends_at_the_timeout() {
        assert_eq!(simulate_client(1, BUSY_POLL_TIMEOUT / 2), [true, false]);
        assert_eq!(simulate_client(2, BUSY_POLL_TIMEOUT / 2), [false, false]);
        assert_eq!(simulate_client(1, BUSY_POLL_TIMEOUT * 2), [false, false]);
    }
}
