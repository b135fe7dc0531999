//! Puts a counter under the protection of a TPM.

use sluicebox_control::response::TpmReport;
use sluicebox_counter::MonotonicCounter;
use sluicebox_counter::tpm::{Monitor, Pinned, Tpm};

use crate::error::{Error, Result};

/// Observes the TPM of an open volume.
pub struct TpmMonitor {
    tpm: Tpm,
    monitor: Monitor,
}

/// Wraps `counter` with `wrap`, which is [`Tpm::wrap_verified`] or [`Tpm::wrap_enrolling`]. Without `tpm`, returns
/// `counter` unchanged.
pub fn wrap_counter(
    tpm: Option<&Tpm>,
    counter: Box<dyn MonotonicCounter>,
    wrap: fn(&Tpm, Box<dyn MonotonicCounter>) -> Pinned,
) -> (Box<dyn MonotonicCounter>, Option<TpmMonitor>) {
    let Some(tpm) = tpm else { return (counter, None) };
    let pinned = wrap(tpm, counter);
    let monitor = pinned.monitor();
    (Box::new(pinned), Some(TpmMonitor { tpm: tpm.clone(), monitor }))
}

impl TpmMonitor {
    /// Fails if the last attempt to pin the counter failed. Call it after the volume is closed.
    pub fn check_last_pin(&self) -> Result<()> {
        self.monitor.status().failure.map_or(Ok(()), |failure| {
            Err(Error::failure(format!("the last commits are not pinned: {failure}")).with_hint(
                "no data is lost; open the volume again to pin them, or to see what it needs",
            ))
        })
    }

    pub fn build_report(&self) -> TpmReport {
        let status = self.monitor.status();
        TpmReport {
            tcti: self.tpm.tcti.to_string(),
            index: format!("{:#010x}", status.index),
            interval_seconds: self.tpm.interval.as_secs(),
            pinned: status.pinned,
            unpinned_commits: status.unpinned,
            unpinned_seconds: status.unpinned_since.map(|since| since.elapsed().as_secs()),
            failure: status.failure,
        }
    }
}
