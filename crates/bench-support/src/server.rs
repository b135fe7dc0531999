//! A running server and its resource usage.

use std::fs::{self, File};
use std::io::{BufRead, BufReader};
use std::num::NonZero;
use std::os::unix::net::UnixStream;
use std::path::{Path, PathBuf};
use std::process::Stdio;
use std::thread::sleep;
use std::time::Duration;

use anyhow::{Context, Result, ensure};
use procfs::process::Process;
use rustix::fs::Advice;
use rustix::process::Signal;
use sluicebox_test_support::KillOnDrop;
use tempfile::TempDir;

use crate::fio::{Fio, Report};
use crate::process;
use crate::server_kind::ServerKind;

const IDLE_PERIOD: Duration = Duration::from_millis(200);
const READ_AHEAD_SIZE: u64 = 128 << 10;

/// The resources that a server process has used since its start.
#[derive(PartialEq)]
pub struct ResourceUsage {
    /// User and system time.
    pub cpu_seconds: f64,
    /// `rchar` of `/proc/PID/io`: the bytes returned by read system calls.
    pub read: u64,
    /// `wchar` of `/proc/PID/io`: the bytes passed to write system calls. `write_bytes` would
    /// count a whole large folio for a change to one block.
    pub written: u64,
}

/// An NBD server with its own image. Dropping it kills the server and deletes the image.
pub struct Server {
    /// The program and image format.
    pub kind: ServerKind,
    child: KillOnDrop,
    files: TempDir,
    /// Separate from `files`, because the length of a socket's path is limited.
    sockets: TempDir,
}

impl Server {
    /// Formats a volume of `size` bytes under `directory`, and serves it.
    pub fn start(kind: ServerKind, directory: &Path, size: u64, cipher: &str) -> Result<Self> {
        let (files, sockets) = (TempDir::with_prefix_in("bench-", directory)?, TempDir::new()?);
        kind.format(files.path(), size, cipher)?;
        let mut command = kind.create_serve_command(sockets.path());
        command
            .current_dir(&files)
            .env("XDG_RUNTIME_DIR", sockets.path())
            .stdout(Stdio::null())
            .stderr(File::create(files.path().join("log"))?);
        let child = KillOnDrop::new(process::spawn(&mut command)?);
        let mut server = Self { kind, child, files, sockets };
        server.wait_for_socket("nbd")?;
        Ok(server)
    }

    /// The path of `name` in the directory of the server's sockets.
    pub fn socket_path(&self, name: &str) -> PathBuf {
        self.sockets.path().join(name)
    }

    /// Waits until the socket `name` accepts connections.
    pub fn wait_for_socket(&mut self, name: &str) -> Result<()> {
        process::wait_until("the server to listen", || {
            ensure!(self.child.poll_exit_status().is_none(), "the server exited");
            Ok(UnixStream::connect(self.socket_path(name)).is_ok())
        })
        .with_context(|| self.describe_failure())
    }

    /// Runs the fio arguments `job` on `export` to completion.
    pub fn run_fio(&self, export: &str, job: &str) -> Result<Report> {
        self.start_fio(export, job)?.wait_for_report().with_context(|| self.describe_failure())
    }

    /// Resumes the server, and starts the fio arguments `job` on `export`.
    pub fn start_fio(&self, export: &str, job: &str) -> Result<Fio> {
        self.resume()?;
        Fio::start(self.sockets.path(), export, job)
    }

    /// Waits until the server has no background work and no dirty pages, and returns its usage.
    pub fn wait_until_idle(&self) -> Result<ResourceUsage> {
        process::wait_until(&format!("{} to become idle", self.kind.title()), || {
            let usage = self.read_usage()?;
            rustix::fs::syncfs(File::open(&self.files)?)?;
            sleep(IDLE_PERIOD);
            Ok(self.read_usage()? == usage)
        })?;
        self.read_usage()
    }

    /// Waits until the server is idle and sends SIGSTOP, so that it cannot disturb other servers.
    pub fn suspend(&self) -> Result<ResourceUsage> {
        self.wait_until_idle()?;
        self.suspend_now()
    }

    /// Sends SIGSTOP without waiting, and returns the usage. The server must have no background work.
    pub fn suspend_now(&self) -> Result<ResourceUsage> {
        self.child.send_signal(Signal::STOP)?;
        self.read_usage()
    }

    /// Sends SIGCONT.
    pub fn resume(&self) -> Result<()> {
        Ok(self.child.send_signal(Signal::CONT)?)
    }

    /// The path of the image.
    pub fn image_path(&self) -> PathBuf {
        self.files.path().join("image")
    }

    /// Evicts the image from the page cache. Dirty pages are not evicted, so the server must be idle.
    pub fn drop_cache(&self) -> Result<()> {
        Ok(rustix::fs::fadvise(File::open(self.image_path())?, 0, None, Advice::DontNeed)?)
    }

    /// Reads the whole image into the page cache. Some hosts evict pages within seconds.
    pub fn refill_cache(&self) -> Result<()> {
        let image = File::open(self.image_path())?;
        // The kernel's own read-ahead would create large folios, which make small writes slower.
        for offset in (0..image.metadata()?.len()).step_by(READ_AHEAD_SIZE as usize) {
            rustix::fs::fadvise(&image, offset, NonZero::new(READ_AHEAD_SIZE), Advice::WillNeed)?;
        }
        let mut image = BufReader::with_capacity(1 << 20, image);
        while let length @ 1.. = image.fill_buf()?.len() {
            image.consume(length);
        }
        Ok(())
    }

    /// Reads the resource usage from `/proc`.
    pub fn read_usage(&self) -> Result<ResourceUsage> {
        let process = self.open_procfs()?;
        let (stat, io) = (process.stat()?, process.io()?);
        let cpu_seconds = (stat.utime + stat.stime) as f64 / procfs::ticks_per_second() as f64;
        Ok(ResourceUsage { cpu_seconds, read: io.rchar, written: io.wchar })
    }

    /// Reads `VmHWM` from `/proc`, in MiB.
    pub fn read_peak_rss_mib(&self) -> Result<f64> {
        let kib = self.open_procfs()?.status()?.vmhwm.context("the server has exited")?;
        Ok(kib as f64 / 1024.0)
    }

    /// Opens the server's `/proc` directory.
    pub fn open_procfs(&self) -> Result<Process> {
        Ok(Process::new(self.child.pid().as_raw_pid())?)
    }

    fn describe_failure(&self) -> String {
        let log = fs::read_to_string(self.files.path().join("log")).unwrap_or_default();
        format!("{} failed; its log contains:\n{log}", self.kind.title())
    }
}
