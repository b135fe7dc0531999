//! Retries with exponential backoff.

use std::time::Duration;

use tokio::time::sleep;

/// The longest delay between two attempts.
pub const MAX_BACKOFF: Duration = Duration::from_millis(1024);

/// Returns the delay after `failure_count` consecutive failures: 1 ms, doubled for each failure, up
/// to [`MAX_BACKOFF`].
pub fn compute_backoff(failure_count: u32) -> Duration {
    Duration::from_millis(2_u64.saturating_pow(failure_count)).min(MAX_BACKOFF)
}

/// Calls `attempt` until it returns `Some`. Sleeps for `delay` after the first failure, and for
/// twice as long after each further failure, but never for longer than `max_delay`.
pub async fn retry_with_backoff<T, F: Future<Output = Option<T>>>(
    mut delay: Duration,
    max_delay: Duration,
    mut attempt: impl FnMut() -> F,
) -> T {
    loop {
        if let Some(value) = attempt().await {
            return value;
        }
        delay = delay.min(max_delay);
        sleep(delay).await;
        delay *= 2;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_backoff_doubles_up_to_its_maximum() {
        let delays = [0, 1, 9, 10, 11, u32::MAX].map(|count| compute_backoff(count).as_millis());
        assert_eq!(delays, [1, 2, 512, 1024, 1024, 1024]);
    }
}
