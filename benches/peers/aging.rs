//! An aged Sluicebox volume against a new one.
//!
//! Writes reduce the difference: random writes fragment the new volume, and sequential writes defragment
//! the aged one. So each round creates its own volumes, reads run first, and the sequential writes run
//! last, on disjoint ranges.

use anyhow::{Result, ensure};
use sluicebox_bench_support::fio;
use sluicebox_bench_support::sampling::{compute_median, measure_alternately};
use sluicebox_bench_support::server::Server;
use sluicebox_bench_support::server_kind::ServerKind;
use sluicebox_bench_support::table::{self, format_cell, format_verdict, print_row};

use crate::rows::{FILL, Row, RowSet, VolumeState};
use crate::sample::Run;
use crate::{Options, interleaved};

const OVERWRITE_COUNT: u64 = 3;
const TARGET_RATIO: f64 = 0.9;

pub fn run_comparison(options: &Options) -> Result<()> {
    let mut rows = Vec::from_iter(
        options
            .select_rows()
            .filter(|row| row.set == RowSet::Main && row.initial_state == VolumeState::Full),
    );
    ensure!(!rows.is_empty(), "--cliffs takes the rows of main, except the fill and the aged rows");
    rows.sort_by_key(|row| (is_sequential_write(row), row.has_writes()));
    let mut speeds = vec![Vec::new(); rows.len()];
    for number in 1..=options.rounds {
        speeds
            .iter_mut()
            .zip(run_round(options, &rows, number)?)
            .for_each(|(all, pair)| all.push(pair));
    }

    options.print_heading();
    table::print_header("MB/s", ["New", "Aged", "Share", "Range", "Target", "Met"]);
    for (row, pairs) in rows.iter().zip(speeds) {
        let [new, aged] =
            [0, 1].map(|side| compute_median(&Vec::from_iter(pairs.iter().map(|pair| pair[side]))));
        let ratios = pairs.iter().map(|[new, aged]| aged / new);
        let [low, high] =
            [f64::min, f64::max].map(|select| format_cell(ratios.clone().reduce(select), 2));
        let (ratio, range) = (aged / new, format!("{low} to {high}"));
        let result_cells = [
            format_cell(ratio, 2),
            range,
            format_cell(TARGET_RATIO, 1),
            format_verdict(ratio >= TARGET_RATIO),
        ];
        print_row(
            row.title,
            [format_cell(new, 1), format_cell(aged, 1)].into_iter().chain(result_cells),
        );
    }
    Ok(())
}

/// Returns the speeds of a new and an aged volume for each of `rows`, in MB/s.
fn run_round(options: &Options, rows: &[&Row], number: u32) -> Result<Vec<[f64; 2]>> {
    let (size, aged) = (options.size, create_filled_volume(options)?);
    let aging_options = format!("--size={size} --io_size={} --norandommap", OVERWRITE_COUNT * size);
    aged.run_fio("", &format!("{} {aging_options} --randseed={number}", fio::RANDOM_WRITE))?;
    aged.suspend()?;
    let (other_rows, sequential_writes) =
        rows.split_at(rows.partition_point(|row| !is_sequential_write(row)));
    let run =
        |index, row| Run { is_warm: true, ..options.create_run(row, number << 8 | index as u32) };
    let runs = [
        Vec::from_iter(other_rows.iter().enumerate().map(|(index, row)| run(index, *row))),
        Vec::from_iter(sequential_writes.iter().zip(0..).map(|(row, index)| {
            let length = size / sequential_writes.len() as u64;
            Run { span: index * length..(index + 1) * length, is_single_pass: true, ..run(0, *row) }
        })),
    ];
    let mut speeds = Vec::new();
    for runs in runs.iter().filter(|runs| !runs.is_empty()) {
        let new = create_filled_volume(options)?;
        for run in runs {
            let measure_speed = |server| Ok(run.measure(server)?.megabytes_per_second);
            speeds.push(measure_alternately(number, [&new, &aged], measure_speed)?);
        }
    }
    Ok(speeds)
}

fn create_filled_volume(options: &Options) -> Result<Server> {
    let server = options.start_server(ServerKind::Sluicebox)?;
    options.create_run(&FILL, 0).measure(&server)?;
    interleaved::warm_page_cache(&server, options.size)?;
    Ok(server)
}

fn is_sequential_write(row: &Row) -> bool {
    row.has_writes() && !row.is_random()
}
