//! Measures what switches, regions and mirrors cost: `cargo bench --bench switching -- --help`.

mod client;
mod comparison;
mod forward;
mod regions;

use std::path::PathBuf;
use std::time::{Duration, Instant};

use anyhow::Result;
use clap::{Parser, ValueEnum, value_parser};
use sluicebox_bench_support::chart::{self, Panel};
use sluicebox_bench_support::fio;
use sluicebox_bench_support::options::{CommonOptions, parse_volume_size};
use sluicebox_bench_support::volume::{FIRST_REGION, ServedVolume};
use sluicebox_cipher::CipherId;

/// A title, and arguments for fio.
type Load = (&'static str, &'static str);

const READ: Load = ("read, 1M, depth 4", fio::READ);
const WRITE: Load = ("write, 1M, depth 4", fio::WRITE);
const RANDOM_READ: Load = ("random read, 4K, depth 32", fio::RANDOM_READ);
const RANDOM_WRITE: Load = ("random write, 4K, depth 32", fio::RANDOM_WRITE);

/// Measures cipher switching against its targets, and prints the medians as Markdown.
#[derive(Parser)]
#[command(bin_name = "cargo bench --bench switching --")]
struct Options {
    /// The parts to run, separated by commas [default: all]
    #[arg(long, value_delimiter = ',', ignore_case = true)]
    parts: Vec<Part>,
    /// The faster of the two ciphers
    #[arg(long, default_value = "aegis-256x", value_parser = parse_cipher_name)]
    fast: String,
    /// The slower of the two ciphers
    #[arg(long, default_value = "chacha20-poly1305", value_parser = parse_cipher_name)]
    slow: String,
    /// The size of a region
    #[arg(long, default_value = "256M", value_parser = parse_volume_size)]
    size: u64,
    /// The size of the large volume in `panic`; its sparse image is over twice as long
    #[arg(long, default_value = "4T", value_parser = parse_volume_size)]
    large: u64,
    /// The number of samples of each metric
    #[arg(long, default_value_t = 3, value_parser = value_parser!(u32).range(1..))]
    rounds: u32,
    /// The duration of each time-based run
    #[arg(long, default_value = "500ms", value_parser = humantime::parse_duration)]
    time: Duration,
    /// The path of the chart [default: docs/reference/switching.svg, if all parts run]
    #[arg(long, value_name = "PATH")]
    chart: Option<PathBuf>,
    #[command(flatten)]
    common: CommonOptions,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Part {
    /// The time to acknowledge a switch under load
    Acknowledge,
    /// The cost of a switch that converts nothing
    ConvertNone,
    /// A client's speed during a sweep
    BusySweep,
    /// A sweep's speed with no client
    IdleSweep,
    /// The cost of a second region
    Region,
    /// The cost of reading a mirrored region
    Mirror,
    /// The time that `panic` takes
    Panic,
}

fn parse_cipher_name(text: &str) -> Result<String> {
    Ok(text.parse::<CipherId>()?.to_string())
}

/// Fills the first region twice, because only the second fill stays in the page cache.
fn fill_and_cache(disk: ServedVolume) -> Result<ServedVolume> {
    disk.fill(FIRST_REGION)?;
    disk.fill(FIRST_REGION)?;
    disk.server.wait_until_idle()?;
    Ok(disk)
}

impl Options {
    fn create_filled_volume(&self, cipher: &str) -> Result<ServedVolume> {
        fill_and_cache(ServedVolume::new(&self.common.directory, self.size, cipher)?)
    }

    /// Returns `job` with the duration of `--time`, and with `round` as its random seed.
    fn build_timed_job(&self, job: &str, round: u32) -> String {
        let time = self.time.as_millis();
        format!("{job} --time_based --runtime={time}ms --norandommap --randseed={round}")
    }
}

fn main() -> Result<()> {
    let mut options = Options::parse();
    if options.parts.is_empty() {
        options.parts = Part::value_variants().to_vec();
        options.chart.get_or_insert(
            concat!(env!("CARGO_MANIFEST_DIR"), "/docs/reference/switching.svg").into(),
        );
    }
    options.common.run_benchmark(|| run_parts(&options))
}

fn run_parts(options: &Options) -> Result<()> {
    let Options { fast, slow, size, rounds, time, .. } = options;
    let (mib, time) = (size >> 20, humantime::format_duration(*time));
    println!("`{fast}` and `{slow}`; regions of {mib} MiB; medians of {rounds} rounds of {time}.");
    let mut panels = Vec::new();
    for &part in &options.parts {
        let start = Instant::now();
        panels.push(run_part(part, options)?);
        eprintln!("{part:?} took {:.0?}", start.elapsed());
    }
    options.chart.iter().try_for_each(|path| chart::write_chart(path, &panels))
}

/// Prints the table of `part`, and returns its panel of the chart.
fn run_part(part: Part, options: &Options) -> Result<Panel> {
    match part {
        Part::Acknowledge => forward::measure_switch_latency(options),
        Part::ConvertNone => forward::measure_convert_none(options),
        Part::BusySweep => forward::measure_busy_sweep(options),
        Part::IdleSweep => forward::measure_idle_sweep(options),
        Part::Region => regions::measure_second_region(options),
        Part::Mirror => regions::measure_mirrored_reads(options),
        Part::Panic => regions::measure_panic(options),
    }
}
