//! Remote storage and serving over TLS: `cargo bench --bench remote -- --help`.

use std::ffi::OsStr;
use std::fs::{self, File};
use std::io::Write;
use std::path::Path;
use std::process::{Command, Stdio};

use anyhow::{Context, Result, ensure};
use clap::{Parser, ValueEnum, value_parser};
use procfs::process::Process;
use sluicebox_bench_support::fio::{self, Fio};
use sluicebox_bench_support::options::{CommonOptions, parse_volume_size};
use sluicebox_bench_support::process;
use sluicebox_bench_support::sampling::{collect_samples, compute_median, measure_alternately};
use sluicebox_bench_support::server_kind::ServerKind;
use sluicebox_bench_support::table::{format_cell, format_verdict, print_header, print_row};
use sluicebox_test_support::{KillOnDrop, get_program_path, get_source_path};
use tempfile::TempDir;

const OPEN_OPTIONS: &str = "--key-file key --counter counter";
const TARGET_RATIO: f64 = 0.8;

/// Each row's title and job, and whether it has the target.
const STORAGE_ROWS: [(&str, &str, bool); 6] = [
    ("write, 1M, depth 4", fio::WRITE, true),
    ("read, 1M, depth 4", fio::READ, true),
    ("write, 1M, depth 32", "--rw=write --bs=1M --iodepth=32", true),
    ("read, 1M, depth 32", "--rw=read --bs=1M --iodepth=32", true),
    ("random read, 4K, depth 32", "--rw=randread --bs=4K --iodepth=32 --runtime=1", false),
    ("random write, 4K, depth 32", "--rw=randwrite --bs=4K --iodepth=32 --runtime=2", false),
];

#[derive(Clone, Copy, PartialEq, ValueEnum)]
enum Part {
    /// A volume on nbdkit with added latency, against that nbdkit alone
    Storage,
    /// Serving over TLS, against nbdkit serving a plain file over TLS
    Tls,
    /// The memory of a server of 8 TiB on nbdkit, under many connections
    Memory,
}

/// Measures remote storage and TLS against nbdkit, and prints the medians as Markdown.
#[derive(Parser)]
#[command(bin_name = "cargo bench --bench remote --")]
struct Options {
    /// The parts to run, separated by commas
    #[arg(long, value_delimiter = ',', ignore_case = true, default_value = "storage,tls,memory")]
    parts: Vec<Part>,
    /// The size of each volume
    #[arg(long, default_value = "512M", value_parser = parse_volume_size)]
    size: u64,
    /// How many times each server runs each row
    #[arg(long, default_value_t = 3, value_parser = value_parser!(u32).range(1..))]
    rounds: u32,
    /// The milliseconds that the storage adds to each read, write and trim
    #[arg(long, default_value_t = 2)]
    latency: u32,
    #[command(flatten)]
    common: CommonOptions,
}

fn main() -> Result<()> {
    let options = Options::parse();
    options.common.run_benchmark(|| {
        options.parts.iter().try_for_each(|part| match part {
            Part::Storage => measure_storage(&options),
            Part::Tls => measure_tls(&options),
            Part::Memory => measure_memory(&options),
        })
    })
}

fn measure_storage(options: &Options) -> Result<()> {
    let Options { size, latency, .. } = options;
    let delays =
        ["read", "write", "trim"].map(|kind| format!("delay-{kind}={latency}ms")).join(" ");
    let start_nbdkit = |size| -> Result<ServerDirectory> {
        let mut directory = ServerDirectory::new(options)?;
        File::create(directory.path().join("image"))?.set_len(size)?;
        directory.start_server(
            "nbdkit",
            &format!("-f -P pid -U nbd --filter=delay file image {delays}"),
            "pid",
        )?;
        Ok(directory)
    };
    let (baseline_server, backend) = (start_nbdkit(*size)?, start_nbdkit(2 * size + (64 << 20))?);
    let frontend = serve_on_storage(&backend, *size, options)?;

    let run = |directory: &ServerDirectory, job: &str| {
        directory.sync()?;
        let report =
            Fio::start(directory.path(), "", &format!("--size={size} {job}"))?.wait_for_report()?;
        Ok(report.megabytes_per_second())
    };
    measure_alternately(1, [&baseline_server, &frontend], |directory| run(directory, fio::WRITE))?;
    let columns = ["nbdkit alone", "Sluicebox on it", "Share", "Target", "Met"];
    print_header(&format!("MB/s, with {latency} ms added"), columns);
    for (title, job, has_target) in STORAGE_ROWS {
        let measure = |round| {
            measure_alternately(round, [&baseline_server, &frontend], |directory| {
                run(directory, job)
            })
        };
        let [baseline, speed] =
            collect_samples(options.rounds, measure)?.map(|samples| compute_median(&samples));
        let cells =
            [format_cell(baseline, 0), format_cell(speed, 0), format_cell(speed / baseline, 2)];
        let met = if has_target {
            format_verdict(speed >= TARGET_RATIO * baseline)
        } else {
            format_cell(None, 0)
        };
        print_row(
            title,
            cells.into_iter().chain([format_cell(has_target.then_some(TARGET_RATIO), 2), met]),
        );
    }
    Ok(())
}

/// Formats a volume of `size` bytes on the NBD server of `storage`, and serves it.
fn serve_on_storage(
    storage: &ServerDirectory,
    size: u64,
    options: &Options,
) -> Result<ServerDirectory> {
    let mut directory = ServerDirectory::new(options)?;
    std::os::unix::fs::symlink(storage.path().join("nbd"), directory.path().join("back"))?;
    fs::write(directory.path().join("key"), "benchmark")?;
    let image = format!("nbd+unix:///?socket=back {OPEN_OPTIONS}");
    let format = format!("format {image} --size {size} --kdf-memory 8M --kdf-iterations 1");
    process::run_command(&mut directory.create_command(get_program_path(), &format))?;
    directory.start_server(get_program_path(), &format!("serve {image} --socket nbd"), "nbd")?;
    Ok(directory)
}

/// Runs every load on the same server, so that its caches reach their maximum size.
fn measure_memory(options: &Options) -> Result<()> {
    const SIZE: u64 = 8 << 40;
    let mut storage = ServerDirectory::new(options)?;
    File::create(storage.path().join("image"))?.set_len(SIZE + SIZE / 32)?;
    storage.start_server("nbdkit", "-f -P pid -U nbd file image", "pid")?;
    let directory = serve_on_storage(&storage, SIZE, options)?;
    let server = Process::new(
        directory.server.as_ref().context("the server was not started")?.pid().as_raw_pid(),
    )?;

    print_header("MiB, 8 TiB on nbdkit", ["Peak", "Afterwards", "Threads", "Under 256"]);
    for connection_count in [14, 64, 124] {
        for (request_size, total_bytes) in [("4K", 128 << 20), ("16M", 2 << 30)] {
            let job = format!(
                "--rw=randwrite --bs={request_size} --iodepth=2 --size={SIZE} --norandommap \
                --io_size={} --numjobs={connection_count} --group_reporting {}",
                total_bytes / connection_count as u64,
                fio::READ_BACK
            );
            Fio::start(directory.path(), "", &job)?.wait_for_report()?;
            let status = server.status()?;
            let [peak, now] =
                [status.vmhwm, status.vmrss].map(|kib| kib.map(|kib| kib as f64 / 1024.0));
            let cells =
                [format_cell(peak, 0), format_cell(now, 0), format_cell(status.threads as f64, 0)];
            print_row(
                &format!("{connection_count} connections, {request_size}"),
                cells.into_iter().chain([format_verdict(peak.is_some_and(|peak| peak < 256.0))]),
            );
        }
    }
    Ok(())
}

/// fio cannot be given certificates, so the client is nbdcopy.
fn measure_tls(options: &Options) -> Result<()> {
    let (nbdkit, sluicebox) = (ServerDirectory::new(options)?, ServerDirectory::new(options)?);
    ServerKind::Nbdkit.format(nbdkit.path(), options.size, "auto")?;
    ServerKind::Sluicebox.format(sluicebox.path(), options.size, "auto")?;
    process::run_command(
        &mut sluicebox.create_command(get_source_path("tests/certificates"), "pki"),
    )?;
    let mut source = File::create(sluicebox.path().join("source"))?;
    (0..options.size >> 20).try_for_each(|_| source.write_all(&[0x5a; 1 << 20]))?;

    let (mut nbdkit, mut sluicebox) = (nbdkit, sluicebox);
    std::os::unix::fs::symlink(sluicebox.path().join("pki"), nbdkit.path().join("pki"))?;
    let (nbdkit_port, sluicebox_port) = (find_free_port()?, find_free_port()?);
    let tls_options = "--tls=require --tls-certificates=pki --tls-verify-peer";
    nbdkit.start_server(
        "nbdkit",
        &format!("-f -P pid -i 127.0.0.1 -p {nbdkit_port} {tls_options} file image"),
        "pid",
    )?;
    let listen =
        format!("--listen 127.0.0.1:{sluicebox_port} --tls-certificates pki --control control");
    sluicebox.start_server(
        get_program_path(),
        &format!("serve image {OPEN_OPTIONS} {listen}"),
        "control",
    )?;

    let copy = |port, arguments: &str| {
        let uri = format!("nbds://127.0.0.1:{port}/?tls-certificates=pki");
        let mut nbdcopy = sluicebox.create_command("nbdcopy", &arguments.replace("URI", &uri));
        sluicebox.sync()?;
        Ok(options.size as f64
            / 1e6
            / process::measure_seconds(|| process::run_command(&mut nbdcopy))?)
    };
    measure_alternately(1, [nbdkit_port, sluicebox_port], |port| copy(port, "--flush source URI"))?;
    print_header("MB/s, over TLS", ["nbdkit, plain", "Sluicebox", "Times nbdkit"]);
    for (title, arguments) in [
        ("write, 4 connections", "--connections=4 --threads=4 --flush source URI"),
        ("read, 4 connections", "--connections=4 --threads=4 URI null:"),
        ("write, 1 connection", "--connections=1 --flush source URI"),
        ("read, 1 connection", "--connections=1 URI null:"),
    ] {
        let measure = |round| {
            measure_alternately(round, [nbdkit_port, sluicebox_port], |port| copy(port, arguments))
        };
        let [baseline, speed] =
            collect_samples(options.rounds, measure)?.map(|samples| compute_median(&samples));
        print_row(
            title,
            [format_cell(baseline, 0), format_cell(speed, 0), format_cell(speed / baseline, 2)],
        );
    }
    Ok(())
}

fn find_free_port() -> Result<u16> {
    Ok(std::net::TcpListener::bind("127.0.0.1:0")?.local_addr()?.port())
}

/// A directory in which commands run, and the server that was started there.
struct ServerDirectory {
    server: Option<KillOnDrop>,
    /// Has a path that is short enough for sockets. Its `image` is a symlink into `images`.
    directory: TempDir,
    images: TempDir,
}

impl ServerDirectory {
    fn new(options: &Options) -> Result<Self> {
        let images = TempDir::with_prefix_in("bench-", &options.common.directory)?;
        let directory = Self { server: None, directory: TempDir::new()?, images };
        File::create(directory.images.path().join("image"))?;
        std::os::unix::fs::symlink(
            directory.images.path().join("image"),
            directory.path().join("image"),
        )?;
        Ok(directory)
    }

    fn path(&self) -> &Path {
        self.directory.path()
    }

    fn create_command(&self, program: impl AsRef<OsStr>, arguments: &str) -> Command {
        let mut command = Command::new(program);
        command.current_dir(self.path()).env("XDG_RUNTIME_DIR", self.path());
        command.args(arguments.split_whitespace());
        command
    }

    /// Starts `program`, and waits until it has created `ready_file`.
    fn start_server(
        &mut self,
        program: impl AsRef<OsStr>,
        arguments: &str,
        ready_file: &str,
    ) -> Result<()> {
        let (mut command, ready_file) =
            (self.create_command(program, arguments), self.path().join(ready_file));
        let log = self.path().join("log");
        command.stdout(Stdio::null()).stderr(File::create(&log)?);
        let server = self.server.insert(KillOnDrop::new(process::spawn(&mut command)?));
        process::wait_until("the server to listen", || {
            ensure!(
                server.poll_exit_status().is_none(),
                "{command:?} exited: {}",
                fs::read_to_string(&log)?
            );
            Ok(ready_file.exists())
        })
    }

    /// Writes back dirty pages, so that they do not slow the next run.
    fn sync(&self) -> Result<()> {
        Ok(rustix::fs::syncfs(File::open(&self.images)?)?)
    }
}
