//! The retry loop for a TPM that is busy. Neither the TPM nor its driver signals when it is ready.

use std::thread;
use std::time::{Duration, Instant};

const RETRY_INTERVAL: Duration = Duration::from_millis(20);

/// The outcome of one attempt.
pub(super) enum Attempt<T> {
    /// A success or a permanent failure.
    Done(T),
    /// A transient failure.
    Retry(T),
}

/// Calls `attempt` every [`RETRY_INTERVAL`] until it is done. Returns the last transient failure if
/// the next call would start after `deadline`.
pub(super) fn retry_until<T>(deadline: Instant, mut attempt: impl FnMut() -> Attempt<T>) -> T {
    loop {
        match attempt() {
            Attempt::Retry(_) if Instant::now() + RETRY_INTERVAL < deadline => {
                thread::sleep(RETRY_INTERVAL)
            }
            Attempt::Retry(result) | Attempt::Done(result) => return result,
        }
    }
}
