//! The work that a write may have to wait for, and the retry loop of background threads.

use std::ops::RangeInclusive;
use std::time::Duration;

use sluicebox_format::units::NuggetIndex;

use crate::error::{Error, Result};

/// Work that frees a resource that writes need.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MaintenanceTask {
    /// Commit the open transaction, which frees its retired extents.
    Commit,
    /// Run a checkpoint step, which eventually frees journal space and pinned extents.
    Checkpoint,
    /// Run a whole checkpoint, which frees the extents of deferred nuggets if their blocks are readable again.
    RetryDeferredNuggets,
    /// Wait until the running backup has read this nugget.
    WaitForBackup(NuggetIndex),
}

/// Why a write was not applied. In both cases the visible state is unchanged.
#[derive(Debug)]
pub enum WriteError {
    /// The write can be retried after this task.
    NeedsMaintenance(MaintenanceTask),
    /// The write cannot succeed.
    Failed(Error),
}

impl From<Error> for WriteError {
    fn from(error: Error) -> Self {
        Self::Failed(error)
    }
}

/// The result of one successful iteration of [`run_worker_loop`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum WorkerStatus {
    /// The iteration did some work.
    Busy,
    /// No work was pending. This resets the retry delay.
    Idle,
    /// The worker was asked to stop.
    Stopped,
}

/// Calls `iterate` until it returns `Stopped`, or the volume has failed or is read-only.
///
/// After any other error it logs `failure_message` and calls `sleep` with a delay that doubles within
/// `retry_delays`. `sleep` should return early when the worker is asked to stop.
pub fn run_worker_loop(
    failure_message: &str,
    retry_delays: RangeInclusive<Duration>,
    mut iterate: impl FnMut() -> Result<WorkerStatus>,
    mut sleep: impl FnMut(Duration),
) {
    let mut delay = *retry_delays.start();
    loop {
        match iterate() {
            Ok(WorkerStatus::Busy) => {}
            Ok(WorkerStatus::Idle) => delay = *retry_delays.start(),
            Ok(WorkerStatus::Stopped) | Err(Error::Failed(_) | Error::ReadOnly) => return,
            Err(error) => {
                tracing::warn!("{failure_message}, and will be tried again: {error}");
                sleep(delay);
                delay = (delay * 2).min(*retry_delays.end());
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn retry_delay_doubles_up_to_the_maximum_and_resets_when_idle() {
        let failure = || Err(Error::NoSpace);
        let (busy, idle) = (Ok(WorkerStatus::Busy), Ok(WorkerStatus::Idle));
        let mut results =
            [failure(), failure(), busy, failure(), idle, failure(), Err(Error::ReadOnly)]
                .into_iter();
        let mut delays = Vec::new();
        let retry_delays = Duration::from_secs(1)..=Duration::from_secs(3);
        run_worker_loop(
            "test",
            retry_delays,
            || results.next().unwrap(),
            |delay| delays.push(delay.as_secs()),
        );
        assert_eq!(delays, [1, 2, 3, 1]);
    }
}
