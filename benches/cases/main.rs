//! SwitchCrypt's four case studies: `cargo bench --bench cases -- --help`.

mod battery;
mod custody;
mod failing_ssd;
mod regions;

use std::path::PathBuf;
use std::time::Instant;

use anyhow::Result;
use clap::{Parser, ValueEnum, value_parser};
use sluicebox_bench_support::chart::{self, Panel};
use sluicebox_bench_support::fio;
use sluicebox_bench_support::options::{CommonOptions, parse_volume_size};
use sluicebox_bench_support::volume::ServedVolume;
use sluicebox_cipher::CipherId;

/// Runs the case studies of docs/reference/performance.md, prints the medians as Markdown, and plots them.
#[derive(Parser)]
#[command(bin_name = "cargo bench --bench cases --")]
struct Options {
    /// The studies to run, separated by commas [default: all]
    #[arg(long, value_delimiter = ',', ignore_case = true)]
    cases: Vec<Case>,
    /// The cipher with the larger security margin
    #[arg(long, default_value = "freestyle-balanced")]
    strong: CipherId,
    /// The faster cipher
    #[arg(long, default_value = "chacha8")]
    fast: CipherId,
    /// The size of a region
    #[arg(long, default_value = "64M", value_parser = parse_volume_size)]
    size: u64,
    /// The number of samples of each metric
    #[arg(long, default_value_t = 3, value_parser = value_parser!(u32).range(1..))]
    rounds: u32,
    /// The path of the chart [default: docs/reference/case-studies.svg, if all studies run]
    #[arg(long, value_name = "PATH")]
    chart: Option<PathBuf>,
    #[command(flatten)]
    common: CommonOptions,
}

#[derive(Clone, Copy, Debug, ValueEnum)]
enum Case {
    /// A hook switches to the fast cipher on battery
    Battery,
    /// Only the region with the secrets uses the strong cipher
    Regions,
    /// A switch offsets part of a failing SSD's latency
    FailingSsd,
    /// A mirror's fast copy is destroyed under load
    Custody,
}

impl Options {
    fn create_volume(&self, cipher: CipherId) -> Result<ServedVolume> {
        ServedVolume::new(&self.common.directory, self.size, &cipher.to_string())
    }
}

/// The studies' workload: writes `length` bytes to `region`, flushes, and reads them back.
/// Returns the duration in seconds.
fn write_and_read(disk: &ServedVolume, region: &str, length: u64) -> Result<f64> {
    if length == 0 {
        return Ok(0.0);
    }
    let job = format!("--rw=write --bs=128K --iodepth=4 --io_size={length} {}", fio::READ_BACK);
    Ok(disk.run_fio(region, &job)?.seconds())
}

fn main() -> Result<()> {
    let mut options = Options::parse();
    if options.cases.is_empty() {
        options.cases = Case::value_variants().to_vec();
        let chart = concat!(env!("CARGO_MANIFEST_DIR"), "/docs/reference/case-studies.svg");
        options.chart.get_or_insert(chart.into());
    }
    options.common.run_benchmark(|| run_studies(&options))
}

fn run_studies(options: &Options) -> Result<()> {
    let Options { strong, fast, size, rounds, .. } = options;
    let mib = size >> 20;
    println!(
        "Strong: `{strong}`. Fast: `{fast}`. Regions of {mib} MiB; medians of {rounds} rounds."
    );
    let mut panels = Vec::new();
    for &case in &options.cases {
        let start = Instant::now();
        panels.push(run_study(case, options)?);
        eprintln!("{case:?} took {:.0?}", start.elapsed());
    }
    options.chart.iter().try_for_each(|path| chart::write_chart(path, &panels))
}

/// Prints the table of `case`, and returns its panel of the chart.
fn run_study(case: Case, options: &Options) -> Result<Panel> {
    match case {
        Case::Battery => battery::run_study(options),
        Case::Regions => regions::run_study(options),
        Case::FailingSsd => failing_ssd::run_study(options),
        Case::Custody => custody::run_study(options),
    }
}
