//! The command line for long simulator runs.

use std::num::NonZero;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::thread;

use clap::Parser;
use parking_lot::Mutex;
use sluicebox_sim::{SimulationStats, simulate_exhaustive_power_cuts, simulate_random_faults};

/// The number of power cuts per volume. Each seed formats a new volume.
const CUTS_PER_SEED: u64 = 250;

/// Injects power cuts and faults into simulated volumes, and stops at the first violated promise.
#[derive(Parser)]
struct Arguments {
    /// The first seed
    #[arg(long, default_value_t = 0)]
    seed: u64,
    /// The minimum number of power cuts
    #[arg(long, default_value_t = 10_000)]
    cuts: u64,
    /// Cut one short run at each of its operations, and every STRIDEth recovery at each of its own
    #[arg(long, value_name = "STRIDE", conflicts_with = "cuts")]
    everywhere: Option<NonZero<u64>>,
    /// The number of threads [default: one per core]
    #[arg(long)]
    threads: Option<NonZero<usize>>,
}

fn main() -> std::io::Result<()> {
    let arguments = Arguments::parse();
    let stats = match arguments.everywhere {
        Some(stride) => simulate_exhaustive_power_cuts(arguments.seed, stride.get()),
        None => {
            run_seeds(&arguments, arguments.threads.map_or_else(thread::available_parallelism, Ok)?)
        }
    };
    println!("every promise held: {stats:#?}");
    Ok(())
}

/// Runs consecutive seeds on `thread_count` threads. Exits the process when a seed fails.
fn run_seeds(arguments: &Arguments, thread_count: NonZero<usize>) -> SimulationStats {
    let (next_index, total) = (AtomicU64::new(0), Mutex::new(SimulationStats::default()));
    let run_worker = || {
        loop {
            let index = next_index.fetch_add(1, Relaxed);
            let cuts = arguments.cuts.saturating_sub(index * CUTS_PER_SEED).min(CUTS_PER_SEED);
            if cuts == 0 {
                return;
            }
            let Ok(stats) = std::panic::catch_unwind(|| {
                simulate_random_faults(arguments.seed.wrapping_add(index), cuts)
            }) else {
                std::process::exit(1);
            };
            *total.lock() += stats;
        }
    };
    thread::scope(|scope| (0..thread_count.get()).for_each(|_| drop(scope.spawn(run_worker))));
    total.into_inner()
}
