//! The workloads, in the order in which they run.

use clap::ValueEnum;
use sluicebox_bench_support::fio;

pub struct Row {
    pub name: &'static str,
    pub title: &'static str,
    pub set: RowSet,
    /// The target speed with the default cipher, as a multiple of the better LUKS server's speed.
    /// For a cold row, the baseline is nbdkit without encryption.
    pub target: Option<f64>,
    pub initial_state: VolumeState,
    pub workload: Workload,
}

#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum RowSet {
    /// The rows that have targets against LUKS
    Main,
    /// Four connections at once
    Connections,
    /// nbdcopy, in and out
    Copy,
    /// Synchronous requests to files of four sizes
    Strongbox,
    /// What f2fs and ext4 sent for StrongBox's workload
    Replay,
    /// Reads of an image that is not in the page cache
    Cold,
}

/// The state of the volume when a row begins.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
pub enum VolumeState {
    Empty,
    Full,
    /// Full, and then overwritten at random.
    Aged,
}

#[derive(Clone, Copy)]
pub enum Workload {
    /// Arguments for fio.
    Job(&'static str),
    /// Arguments for fio, and the number of bytes at the start of the disk that the job uses.
    File(&'static str, u64),
    /// A log of requests, in fio's format.
    Trace(&'static str),
    CopyIn,
    CopyOut,
}

/// The size of the disk that the traces were recorded on.
pub const TRACE_DEVICE_SIZE: u64 = 256 << 20;
pub const CONNECTION_COUNT: u64 = 4;

impl Row {
    pub fn has_writes(&self) -> bool {
        self.job().contains("write") || self.is_mixed() || matches!(self.workload, Workload::CopyIn)
    }

    pub fn is_mixed(&self) -> bool {
        self.job().contains("randrw") || self.set == RowSet::Replay
    }

    pub fn is_random(&self) -> bool {
        self.job().contains("rand")
    }

    pub fn is_sequential(&self) -> bool {
        self.set == RowSet::Main && !self.is_random()
    }

    /// Returns the minimum state of a volume after this row.
    pub fn get_resulting_state(&self) -> VolumeState {
        if self.job().contains("randwrite") { VolumeState::Aged } else { VolumeState::Full }
    }

    fn job(&self) -> &'static str {
        if let Workload::Job(job) | Workload::File(job, _) = self.workload { job } else { "" }
    }
}

pub const FILL: Row =
    define_main_row("fill", "first fill, 1M, depth 4", 3.0, VolumeState::Empty, fio::WRITE);
pub const OVERWRITE: Row =
    define_main_row("overwrite", "overwrite, 1M, depth 4", 3.0, VolumeState::Full, fio::WRITE);
pub const RANDOM_READ: Row = define_main_row(
    "randread",
    "random read, 4K, depth 32",
    2.5,
    VolumeState::Full,
    fio::RANDOM_READ,
);
pub const RANDOM_WRITE: Row = define_main_row(
    "randwrite",
    "random write, 4K, depth 32",
    2.0,
    VolumeState::Full,
    fio::RANDOM_WRITE,
);

const READ_FILE: &str = "--rw=read --bs=128K";
const WRITE_FILE: &str = "--rw=write --bs=128K --fsync=1";
const RANDOM_READ_FILE: &str = "--rw=randread --bs=128K";
const RANDOM_WRITE_FILE: &str = "--rw=randwrite --bs=128K --fsync=1";

#[rustfmt::skip]
pub static ROWS: &[Row] = &[
    FILL,
    OVERWRITE,
    define_main_row("read", "read, 1M, depth 4", 4.0, VolumeState::Full, fio::READ),
    define_main_row("write-128k", "write, 128K, depth 1", 2.5, VolumeState::Full, "--rw=write --bs=128K --iodepth=1"),
    define_main_row("read-128k", "read, 128K, depth 1", 4.0, VolumeState::Full, "--rw=read --bs=128K --iodepth=1"),
    RANDOM_READ,
    define_main_row("randread-1", "random read, 4K, depth 1", 1.5, VolumeState::Full, "--rw=randread --bs=4K --iodepth=1"),
    RANDOM_WRITE,
    define_main_row("mixed", "70/30 random, 8K, depth 16", 2.5, VolumeState::Full, "--rw=randrw --rwmixread=70 --bs=8K --iodepth=16"),
    define_main_row("flush-1", "4K write, then flush", 0.8, VolumeState::Full, "--rw=randwrite --bs=4K --iodepth=1 --fsync=1"),
    define_main_row("flush-32", "32 random writes, then flush", 1.5, VolumeState::Full, "--rw=randwrite --bs=4K --iodepth=32 --fsync=32"),
    define_main_row("aged-read", "aged read, 1M", 4.0, VolumeState::Aged, fio::READ),
    define_main_row("aged-write", "aged write, 1M", 3.0, VolumeState::Aged, fio::WRITE),

    define_connections_row("shared-read", "4 connections: read, 1M, depth 4", fio::READ),
    define_connections_row("shared-write", "4 connections: write, 1M, depth 4", fio::WRITE),
    define_connections_row("shared-randread", "4 connections: random read, 4K, depth 32", fio::RANDOM_READ),
    define_connections_row("shared-randwrite", "4 connections: random write, 4K, depth 32", fio::RANDOM_WRITE),

    define_row(RowSet::Copy, "copy-in", "nbdcopy in", Workload::CopyIn),
    define_row(RowSet::Copy, "copy-out", "nbdcopy out", Workload::CopyOut),

    define_row(RowSet::Replay, "f2fs", "replay of f2fs", Workload::Trace(include_str!("../traces/f2fs.log"))),
    define_row(RowSet::Replay, "ext4", "replay of ext4", Workload::Trace(include_str!("../traces/ext4.log"))),

    // A 4 KiB file takes one request, so it has no random rows.
    define_file_row("4k-write", "4 KiB file, write", "--rw=write --bs=4K --fsync=1", 4 << 10),
    define_file_row("4k-read", "4 KiB file, read", "--rw=read --bs=4K", 4 << 10),
    define_file_row("512k-write", "512 KiB file, write", WRITE_FILE, 512 << 10),
    define_file_row("512k-read", "512 KiB file, read", READ_FILE, 512 << 10),
    define_file_row("512k-randwrite", "512 KiB file, random write", RANDOM_WRITE_FILE, 512 << 10),
    define_file_row("512k-randread", "512 KiB file, random read", RANDOM_READ_FILE, 512 << 10),
    define_file_row("5m-write", "5 MiB file, write", WRITE_FILE, 5 << 20),
    define_file_row("5m-read", "5 MiB file, read", READ_FILE, 5 << 20),
    define_file_row("5m-randwrite", "5 MiB file, random write", RANDOM_WRITE_FILE, 5 << 20),
    define_file_row("5m-randread", "5 MiB file, random read", RANDOM_READ_FILE, 5 << 20),
    define_file_row("40m-write", "40 MiB file, write", WRITE_FILE, 40 << 20),
    define_file_row("40m-read", "40 MiB file, read", READ_FILE, 40 << 20),
    define_file_row("40m-randwrite", "40 MiB file, random write", RANDOM_WRITE_FILE, 40 << 20),
    define_file_row("40m-randread", "40 MiB file, random read", RANDOM_READ_FILE, 40 << 20),

    // These come last, since they leave the cache cold.
    define_cold_row("cold-read", "cold read, 1M, depth 4", fio::READ),
    define_cold_row("cold-randread", "cold random read, 4K, depth 32", fio::RANDOM_READ),
];

const fn define_connections_row(name: &'static str, title: &'static str, job: &'static str) -> Row {
    define_row(RowSet::Connections, name, title, Workload::Job(job))
}

const fn define_file_row(
    name: &'static str,
    title: &'static str,
    job: &'static str,
    size: u64,
) -> Row {
    define_row(RowSet::Strongbox, name, title, Workload::File(job, size))
}

const fn define_cold_row(name: &'static str, title: &'static str, job: &'static str) -> Row {
    Row { target: Some(0.8), ..define_row(RowSet::Cold, name, title, Workload::Job(job)) }
}

const fn define_row(
    set: RowSet,
    name: &'static str,
    title: &'static str,
    workload: Workload,
) -> Row {
    Row { name, title, set, target: None, initial_state: VolumeState::Full, workload }
}

const fn define_main_row(
    name: &'static str,
    title: &'static str,
    target: f64,
    initial_state: VolumeState,
    job: &'static str,
) -> Row {
    Row {
        target: Some(target),
        initial_state,
        ..define_row(RowSet::Main, name, title, Workload::Job(job))
    }
}
