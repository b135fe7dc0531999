//! Running fio's `nbd` engine.

use std::collections::HashMap;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::{Child, Command};

use anyhow::{Context, Result, ensure};
use rustix::process::{Pid, Signal, kill_process};
use serde::Deserialize;

use crate::process;

/// Sequential 1 MiB reads at queue depth 4.
pub const READ: &str = "--rw=read --bs=1M --iodepth=4";
/// Sequential 1 MiB writes at queue depth 4.
pub const WRITE: &str = "--rw=write --bs=1M --iodepth=4";
/// Random 4 KiB reads at queue depth 32.
pub const RANDOM_READ: &str = "--rw=randread --bs=4K --iodepth=32";
/// Random 4 KiB writes at queue depth 32.
pub const RANDOM_WRITE: &str = "--rw=randwrite --bs=4K --iodepth=32";
/// Makes a write job read its blocks back afterwards, without verifying them.
pub const READ_BACK: &str = "--verify=null --do_verify=1";

#[derive(Deserialize)]
struct FioOutput {
    jobs: [Report; 1],
}

/// fio's statistics for one job.
#[derive(Deserialize)]
pub struct Report {
    /// The statistics of the reads.
    pub read: DirectionReport,
    /// The statistics of the writes.
    pub write: DirectionReport,
}

/// The statistics of either the reads or the writes of a job.
#[derive(Deserialize)]
pub struct DirectionReport {
    /// The number of bytes transferred.
    pub io_bytes: f64,
    bw_bytes: f64,
    /// In milliseconds.
    runtime: f64,
    clat_ns: Latency,
}

#[derive(Deserialize)]
struct Latency {
    #[serde(default)]
    percentile: HashMap<String, f64>,
}

impl Report {
    /// The read and write bandwidth together, in 10^6 bytes per second.
    pub fn megabytes_per_second(&self) -> f64 {
        (self.read.bw_bytes + self.write.bw_bytes) / 1e6
    }

    /// The duration of a job whose reads and writes do not overlap.
    pub fn seconds(&self) -> f64 {
        (self.read.runtime + self.write.runtime) / 1e3
    }
}

impl DirectionReport {
    /// The 99.9th percentile of the completion latency.
    pub fn tail_milliseconds(&self) -> Option<f64> {
        self.clat_ns.percentile.get("99.900000").map(|nanoseconds| nanoseconds / 1e6)
    }
}

/// A running fio process. Dropping it sends SIGTERM.
pub struct Fio {
    child: Child,
    directory: PathBuf,
}

impl Fio {
    /// Starts fio with the arguments `job`, on `export` of the socket `nbd` in `directory`.
    /// A write job ends with a flush.
    pub fn start(directory: &Path, export: &str, job: &str) -> Result<Self> {
        let log = File::create(directory.join("fio.log"))?;
        let mut command = Command::new("fio");
        command
            .current_dir(directory)
            .args(["--output-format=json", "--output=fio.json", "--name=job"])
            .args(["--ioengine=nbd", &format!("--uri=nbd+unix:///{export}?socket=nbd")])
            .args(["--verify_state_save=0", "--end_fsync=1"])
            .args(job.split_whitespace())
            .stdout(log.try_clone()?)
            .stderr(log);
        let child = process::spawn(&mut command)?;
        Ok(Self { child, directory: directory.to_owned() })
    }

    /// Waits for fio to exit, and returns its report. Fails if any request failed.
    pub fn wait_for_report(mut self) -> Result<Report> {
        let status = self.child.wait()?;
        process::fail_if_interrupted()?;
        let read = |name| fs::read_to_string(self.directory.join(name));
        ensure!(status.success(), "fio failed ({status}): {}", read("fio.log")?);
        let output = read("fio.json")?;
        let FioOutput { jobs: [report] } = serde_json::from_str(&output)
            .with_context(|| format!("cannot parse fio's output: {output}"))?;
        Ok(report)
    }

    /// Returns whether fio is still running. Does not block.
    pub fn is_running(&mut self) -> Result<bool> {
        Ok(self.child.try_wait()?.is_none())
    }
}

impl Drop for Fio {
    // SIGKILL would orphan fio's worker processes.
    fn drop(&mut self) {
        if self.is_running().unwrap_or(false) {
            let _ = kill_process(Pid::from_child(&self.child), Signal::TERM);
            let _ = self.child.wait();
        }
    }
}
