//! Breaks the deadlock between systemd's shutdown and a server that waits for an unmount.
//!
//! systemd treats a mount without `_netdev` as local, and unmounts it after the network has
//! stopped. A server with network storage holds the network until that unmount. Neither systemd's
//! dependencies nor the mount's can express the right order without a cycle, so the server unmounts
//! the file system itself once systemd has no other job that it can run. By then every service has
//! stopped that can stop before the network.

use std::process::Command;
use std::time::Duration;

use super::command::run_command;
use super::nbd_device::NbdDevice;
use super::systemd;
use crate::error::Result;

/// The time between two checks whether a device is still in use.
pub const POLL_INTERVAL: Duration = Duration::from_millis(500);
/// The names of the units whose stop jobs wait for an unmount: the scopes of `attach`, and
/// `sluicebox-attach@.service`.
const UNIT_PREFIX: &str = "sluicebox-";

/// Follows systemd's job queue during a shutdown.
#[derive(Default)]
pub struct ShutdownMonitor {
    previous_jobs: String,
}

#[derive(Debug, PartialEq, Eq)]
enum ShutdownState {
    NotStarted,
    Progressing,
    /// Every running job waits for an unmount.
    Blocked,
}

impl ShutdownMonitor {
    /// Unmounts the file systems on `devices` if the shutdown has been blocked since the previous
    /// call. Returns `false` if the system is not shutting down.
    pub fn poll(&mut self, devices: &[NbdDevice]) -> bool {
        if !systemd::is_running() {
            return false;
        }
        let result = self.check_jobs().and_then(|state| {
            if state == ShutdownState::Blocked {
                devices.iter().map(unmount_all).fold(Ok(()), Result::and)?;
            }
            Ok(state != ShutdownState::NotStarted)
        });
        // A file system that is busy, for instance with another volume's image, may soon be free.
        result.unwrap_or_else(|error| {
            tracing::warn!("{}", error.message);
            true
        })
    }

    fn check_jobs(&mut self) -> Result<ShutdownState> {
        let jobs =
            run_command(Command::new("systemctl").args(["list-jobs", "--no-legend", "--full"]))?;
        Ok(self.classify_jobs(jobs))
    }

    /// `jobs` has the columns JOB, UNIT, TYPE and STATE. One listing is not enough for `Blocked`,
    /// because systemd may answer between the end of one job and the start of the next.
    fn classify_jobs(&mut self, jobs: String) -> ShutdownState {
        let rows: Vec<Vec<_>> = jobs.lines().map(|row| row.split_whitespace().collect()).collect();
        let is_shutdown = rows
            .iter()
            .any(|row| matches!(row[..], [_, "shutdown.target" | "umount.target", "start", _]));
        let has_other_job = (rows.iter()).any(
            |row| matches!(row[..], [_, unit, _, "running"] if !unit.starts_with(UNIT_PREFIX)),
        );
        let state = if !is_shutdown {
            ShutdownState::NotStarted
        } else if has_other_job || jobs != self.previous_jobs {
            ShutdownState::Progressing
        } else {
            ShutdownState::Blocked
        };
        self.previous_jobs = jobs;
        state
    }
}

/// Unmounts `device`, its partitions and the devices stacked on them, in systemd's mount namespace.
fn unmount_all(device: &NbdDevice) -> Result<()> {
    let mut lsblk = Command::new("lsblk");
    lsblk
        .args(["--list", "--noheadings", "--paths", "--output=NAME,MOUNTPOINT"])
        .arg(device.path());
    let listing = run_command(&mut lsblk)?;
    let mounted: Vec<_> = (listing.lines())
        .filter_map(|row| row.split_once(' '))
        .filter_map(|(name, mount_point)| mount_point.trim().starts_with('/').then_some(name))
        .collect();
    if mounted.is_empty() {
        return Ok(());
    }
    tracing::info!("unmounting {}, since the shutdown is blocked", mounted.join(", "));
    let options = ["--namespace=1", "--all-targets", "--recursive"];
    run_command(Command::new("umount").args(options).args(mounted)).map(drop)
}

#[cfg(test)]
mod tests {
    use super::ShutdownState::{Blocked, NotStarted, Progressing};
    use super::*;

    const OWN_JOB: &str = "7 sluicebox-42.scope stop running\n";
    const SHUTDOWN_JOBS: &str = "1 shutdown.target start waiting\n9 mnt.mount stop waiting\n";

    fn classify_twice(jobs: &str) -> [ShutdownState; 2] {
        let mut monitor = ShutdownMonitor::default();
        [(); 2].map(|()| monitor.classify_jobs(jobs.to_owned()))
    }

    #[test]
    fn a_shutdown_is_blocked_when_only_sluicebox_jobs_run_in_two_listings() {
        assert_eq!(classify_twice(&format!("{SHUTDOWN_JOBS}{OWN_JOB}")), [Progressing, Blocked]);
    }

    #[test]
    fn another_running_job_is_progress() {
        let jobs = format!("{SHUTDOWN_JOBS}{OWN_JOB}8 postgresql.service stop running\n");
        assert_eq!(classify_twice(&jobs), [Progressing, Progressing]);
    }

    #[test]
    fn stopping_the_scope_alone_is_no_shutdown() {
        assert_eq!(classify_twice(OWN_JOB), [NotStarted, NotStarted]);
    }
}
