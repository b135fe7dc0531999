//! Compares Sluicebox with other NBD servers under fio: `cargo bench --bench peers -- --help`.

mod aging;
mod idle;
mod interleaved;
mod large;
mod report;
mod rows;
mod sample;

use std::env;
use std::os::unix::process::CommandExt;
use std::path::PathBuf;
use std::process::Command;

use anyhow::{Result, ensure};
use clap::builder::{PossibleValue, PossibleValuesParser};
use clap::{Parser, ValueEnum, value_parser};
use sluicebox_bench_support::options::{CommonOptions, parse_volume_size};
use sluicebox_bench_support::server::Server;
use sluicebox_bench_support::server_kind::ServerKind;
use sluicebox_cipher::CipherId;

use crate::rows::{ROWS, Row, RowSet, TRACE_DEVICE_SIZE};
use crate::sample::Run;

const DEFAULT_CHART_PATH: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/reference/peers.svg");
const SEQUENTIAL: &str = "sequential";

/// The environment for `--without-aes`. qemu-nbd uses Nettle's AES, and nbdkit falls back to Nettle
/// when GnuTLS sees no CPU features.
const WITHOUT_AES: [(&str, &str); 3] =
    [("GNUTLS_CPUID_OVERRIDE", "0x1"), ("NETTLE_FAT_OVERRIDE", "none"), ("SLUICEBOX_NO_AES", "1")];

/// Runs fio against Sluicebox and its peers in interleaved rounds, and prints the medians as Markdown.
#[derive(Parser)]
#[command(bin_name = "cargo bench --bench peers --")]
struct Options {
    /// The rows to run, or sets of them, separated by commas [default: main]
    #[arg(long, value_delimiter = ',', ignore_case = true, value_parser = create_row_name_parser())]
    rows: Vec<String>,
    /// The servers to compare, separated by commas [default: all but sluicebox-luks]
    #[arg(long, value_delimiter = ',', ignore_case = true)]
    servers: Vec<ServerKind>,
    /// The size of each server's volume
    #[arg(long, default_value = "1G", default_value_if("large", "true", "32G"))]
    #[arg(value_parser = parse_volume_size)]
    size: u64,
    /// How many times each server runs each row
    #[arg(long, default_value_t = 3, value_parser = value_parser!(u32).range(1..))]
    rounds: u32,
    /// The duration of a run in seconds; a fill, a copy or a replay runs to completion
    #[arg(long, default_value_t = 3.0, value_parser = parse_seconds)]
    seconds: f64,
    /// Sluicebox's cipher
    #[arg(long, default_value = "auto")]
    cipher: CipherId,
    /// Prevent every server from using the CPU's AES instructions
    #[arg(long, conflicts_with = "cipher")]
    without_aes: bool,
    /// Afterwards, measure the servers' CPU usage while idle
    #[arg(long, group = "mode")]
    idle: bool,
    /// Compare an aged Sluicebox volume with a new one instead
    #[arg(long, group = "mode", conflicts_with_all = ["servers", "chart"])]
    cliffs: bool,
    /// Run one server at a time, on a full volume of 32 GiB unless there is a --size
    #[arg(long, group = "mode", conflicts_with_all = ["rows", "chart"])]
    large: bool,
    /// Also draw the rows as SVG [default: docs/reference/peers.svg]
    #[arg(long, value_name = "PATH", num_args = 0..=1, default_missing_value = DEFAULT_CHART_PATH)]
    chart: Option<PathBuf>,
    #[command(flatten)]
    common: CommonOptions,
}

fn create_row_name_parser() -> PossibleValuesParser {
    let sets = RowSet::value_variants().iter().filter_map(RowSet::to_possible_value);
    let sequential = PossibleValue::new(SEQUENTIAL).help("The sequential rows of main");
    let rows = ROWS.iter().map(|row| PossibleValue::new(row.name).help(row.title));
    PossibleValuesParser::new(sets.chain([sequential]).chain(rows))
}

fn parse_seconds(text: &str) -> Result<f64> {
    let seconds = text.parse()?;
    ensure!(
        (0.01..=3600.0).contains(&seconds),
        "the duration is {seconds} s, expected 0.01 to 3600"
    );
    Ok(seconds)
}

impl Options {
    fn select_rows(&self) -> impl Iterator<Item = &'static Row> {
        let selects_row = |name: &str, row: &Row| {
            name.eq_ignore_ascii_case(row.name)
                || RowSet::from_str(name, true) == Ok(row.set)
                || (name.eq_ignore_ascii_case(SEQUENTIAL) && row.is_sequential())
        };
        ROWS.iter().filter(move |row| self.rows.iter().any(|name| selects_row(name, row)))
    }

    /// Serves a new volume, and suspends the server.
    fn start_server(&self, kind: ServerKind) -> Result<Server> {
        let server = Server::start(kind, &self.common.directory, self.size, self.cipher.name())?;
        server.suspend()?;
        Ok(server)
    }

    /// Returns a run of `row` over the whole volume.
    fn create_run<'a>(&self, row: &'a Row, seed: u32) -> Run<'a> {
        let (span, seconds) = (0..self.size, self.seconds);
        Run { row, span, seed, seconds, is_single_pass: false, is_warm: false, source: None }
    }

    fn print_heading(&self) {
        let Self { size, cipher, rounds, seconds, .. } = self;
        let aes = if self.without_aes { ", without AES instructions" } else { "" };
        let volumes = format!("Volumes of {} MiB, Sluicebox's under {cipher}{aes}", size >> 20);
        println!("{volumes}; medians of {rounds} runs of {seconds} s.");
    }
}

fn main() -> Result<()> {
    let mut options = Options::parse();
    if options.without_aes
        && WITHOUT_AES.iter().any(|(name, value)| env::var(name).as_deref() != Ok(value))
    {
        let mut command = Command::new(env::current_exe()?);
        return Err(command.args(env::args_os().skip(1)).envs(WITHOUT_AES).exec().into());
    }
    if options.servers.is_empty() {
        options.servers = ServerKind::value_variants().to_vec();
        options.servers.retain(|kind| *kind != ServerKind::SluiceboxLuks);
    }
    if options.rows.is_empty() {
        options.rows.push("main".to_owned());
    }
    ensure!(
        options.chart.is_none() || options.servers.iter().any(|kind| kind.is_luks()),
        "the chart is relative to LUKS; add nbdkit-luks or qemu-luks to --servers"
    );
    ensure!(
        options.size >= TRACE_DEVICE_SIZE
            || !options
                .select_rows()
                .any(|row| matches!(row.set, RowSet::Replay | RowSet::Strongbox)),
        "the replay and strongbox rows need a --size of at least {}M",
        TRACE_DEVICE_SIZE >> 20
    );
    options.common.run_benchmark(|| match options {
        Options { cliffs: true, .. } => aging::run_comparison(&options),
        Options { large: true, .. } => large::run_comparison(&options),
        _ => interleaved::run_comparison(&options),
    })
}
