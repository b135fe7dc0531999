//! One run of one row, and the resources that the server uses for it.
//!
//! A run with writes includes the server's background work after the last request. The server is then
//! suspended and its dirty pages are written, so the next server starts on an idle machine.

use std::ffi::OsStr;
use std::fs;
use std::io::Write;
use std::ops::Range;
use std::path::Path;
use std::process::Command;
use std::time::Instant;

use anyhow::{Context, Result};
use rand::Rng;
use sluicebox_bench_support::process;
use sluicebox_bench_support::server::Server;
use tempfile::NamedTempFile;

use crate::rows::{CONNECTION_COUNT, Row, RowSet, VolumeState, Workload};

pub const GIB: f64 = (1 << 30) as f64;
const URI: &str = "nbd+unix:///?socket=nbd";

/// The parameters that all servers share in one round. Equal values of `seed` give equal requests.
pub struct Run<'a> {
    pub row: &'a Row,
    pub span: Range<u64>,
    pub seed: u32,
    pub seconds: f64,
    /// Whether the job ends early instead of accessing a block twice.
    pub is_single_pass: bool,
    /// Whether the whole image is read into the page cache first.
    pub is_warm: bool,
    /// The source file of [`Workload::CopyIn`].
    pub source: Option<&'a Path>,
}

pub struct Sample {
    pub megabytes_per_second: f64,
    pub cpu_seconds_per_gib: f64,
    /// Bytes that the server wrote to its files per byte that the client wrote.
    pub amplification: Option<f64>,
    pub write_tail_milliseconds: Option<f64>,
}

/// The client's measurements. `read` and `written` are in bytes.
struct ClientResult {
    read: f64,
    written: f64,
    megabytes_per_second: f64,
    write_tail_milliseconds: Option<f64>,
}

impl Run<'_> {
    pub fn measure(&self, server: &Server) -> Result<Sample> {
        let (row, start) = (self.row, Instant::now());
        let reply_overhead =
            if row.is_mixed() { measure_reply_overhead(server, row)? } else { 0.0 };
        if row.set == RowSet::Cold {
            server.drop_cache()?;
        } else if self.is_warm {
            server.refill_cache()?;
            // The kernel's socket buffers cycle through up to 1 GiB of pages, which the hypervisor may
            // have reclaimed. This unmeasured run keeps those page faults out of the first server's result.
            if !row.has_writes() {
                self.run_client(server)?;
            }
        }
        let before = server.read_usage()?;
        let ClientResult { read, written, megabytes_per_second, write_tail_milliseconds } =
            self.run_client(server)?;
        let after = if row.has_writes() { server.suspend()? } else { server.suspend_now()? };

        let (name, title, duration) = (row.name, server.kind.title(), start.elapsed());
        eprintln!("{name}: {title}: {megabytes_per_second:.0} MB/s, after {duration:.1?}");
        let file_bytes = (after.written - before.written) as f64 - reply_overhead * read;
        Ok(Sample {
            megabytes_per_second,
            cpu_seconds_per_gib: (after.cpu_seconds - before.cpu_seconds) * GIB / (read + written),
            amplification: row.has_writes().then(|| file_bytes / written),
            write_tail_milliseconds,
        })
    }

    fn run_client(&self, server: &Server) -> Result<ClientResult> {
        let size = self.span.end - self.span.start;
        let job = match self.row.workload {
            Workload::Job(job) if self.row.set == RowSet::Connections => {
                let connection_size = size / CONNECTION_COUNT;
                let jobs =
                    format!("--numjobs={CONNECTION_COUNT} --offset_increment={connection_size}");
                format!(
                    "{job} {jobs} --group_reporting {}",
                    self.build_limit_options(connection_size)
                )
            }
            Workload::Job(job) => format!("{job} {}", self.build_limit_options(size)),
            Workload::File(job, size) => format!("{job} {}", self.build_limit_options(size)),
            Workload::Trace(trace) => {
                fs::write(server.socket_path("trace"), trace)?;
                "--read_iolog=trace".to_owned()
            }
            Workload::CopyIn => {
                let source = self.source.context("source is None, expected a file for nbdcopy")?;
                let copied = run_nbdcopy(
                    server,
                    size,
                    &["--flush".as_ref(), source.as_ref(), URI.as_ref()],
                )?;
                return Ok(ClientResult { read: 0.0, written: copied.read, ..copied });
            }
            Workload::CopyOut => return run_nbdcopy(server, size, &[URI, "null:"].map(OsStr::new)),
        };
        let report = server.run_fio("", &job)?;
        Ok(ClientResult {
            read: report.read.io_bytes,
            written: report.write.io_bytes,
            megabytes_per_second: report.megabytes_per_second(),
            write_tail_milliseconds: report.write.tail_milliseconds(),
        })
    }

    /// Returns the fio options for the range of `size` bytes and for the duration.
    /// A cold row reads no block twice, because the second read would hit the cache.
    fn build_limit_options(&self, size: u64) -> String {
        let range_options =
            format!("--offset={} --size={size} --randseed={}", self.span.start, self.seed);
        let runtime = format!("--runtime={:.0}ms", self.seconds * 1e3);
        match self.row.initial_state {
            VolumeState::Empty => range_options,
            _ if self.is_single_pass || self.row.set == RowSet::Cold => {
                format!("{range_options} {runtime}")
            }
            _ => format!("{range_options} {runtime} --time_based --norandommap"),
        }
    }
}

/// Times the whole of an `nbdcopy` command, and counts its bytes as read.
fn run_nbdcopy(server: &Server, size: u64, arguments: &[&OsStr]) -> Result<ClientResult> {
    let mut command = Command::new("nbdcopy");
    command.current_dir(server.socket_path(".")).args(arguments);
    server.resume()?;
    let megabytes_per_second =
        size as f64 / 1e6 / process::measure_seconds(|| process::run_command(&mut command))?;
    Ok(ClientResult {
        read: size as f64,
        written: 0.0,
        megabytes_per_second,
        write_tail_milliseconds: None,
    })
}

/// Creates a cached and synced file of `size` random bytes, so that `nbdcopy` finds no zeros to skip.
pub fn create_random_file(directory: &Path, size: u64) -> Result<NamedTempFile> {
    let (mut file, mut chunk) = (NamedTempFile::new_in(directory)?, vec![0; 1 << 20]);
    rand::rng().fill_bytes(&mut chunk);
    (0..size >> 20).try_for_each(|_| file.write_all(&chunk))?;
    file.as_file().sync_data()?;
    Ok(file)
}

/// Returns the increase in the server's `wchar` per byte that a client reads, with the block size of `row`.
/// The kernel counts a reply in `wchar` if the server sends it with `writev`, but not with `sendmsg`.
fn measure_reply_overhead(server: &Server, row: &Row) -> Result<f64> {
    let job = if let Workload::Job(job) = row.workload { job } else { "--bs=128K" };
    let before = server.read_usage()?;
    let report = server.run_fio("", &format!("{job} --rw=randread --size=4M"))?;
    Ok((server.suspend_now()?.written - before.written) as f64 / report.read.io_bytes)
}
