//! Polling, for conditions that the kernel sends no notification for.

use std::thread;
use std::time::{Duration, Instant};

/// Calls `attempt` every `interval` for as long as `should_retry` accepts its result and `timeout`
/// has not passed. Returns the last result.
pub fn retry_while<T>(
    interval: Duration,
    timeout: Duration,
    mut attempt: impl FnMut() -> T,
    should_retry: impl Fn(&T) -> bool,
) -> T {
    let start = Instant::now();
    loop {
        let result = attempt();
        if !should_retry(&result) || start.elapsed() >= timeout {
            return result;
        }
        thread::sleep(interval);
    }
}

/// Polls `condition` every `interval`. Returns `false` if it is still false after `timeout`.
pub fn wait_until(interval: Duration, timeout: Duration, condition: impl FnMut() -> bool) -> bool {
    retry_while(interval, timeout, condition, |is_true| !is_true)
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retrying_ends_at_the_first_final_result_or_at_the_timeout() {
        let mut attempts = 1..;
        let last = retry_while(Duration::ZERO, Duration::MAX, || attempts.next(), |n| *n < Some(3));
        assert_eq!(last, Some(3));
        assert!(wait_until(Duration::MAX, Duration::ZERO, || true));
        assert!(!wait_until(Duration::MAX, Duration::ZERO, || false));
    }
}
