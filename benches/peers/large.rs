//! A full volume whose leaves do not fit Sluicebox's cache, with one server at a time.

use std::fs;
use std::process::Command;

use anyhow::Result;
use sluicebox_bench_support::process;
use sluicebox_bench_support::server::Server;
use sluicebox_bench_support::server_kind::ServerKind;

use crate::Options;
use crate::report::{self, RowResult};
use crate::rows::{FILL, OVERWRITE, RANDOM_READ, RANDOM_WRITE};

pub fn run_comparison(options: &Options) -> Result<()> {
    let mut results = [&RANDOM_READ, &RANDOM_WRITE, &OVERWRITE].map(|row| RowResult {
        row,
        target: Some(1.0),
        samples: Vec::new(),
    });
    let mut peak_rss = Vec::new();
    for &kind in &options.servers {
        let server = options.start_server(kind)?;
        fill_volume(&server, options)?;
        server.drop_cache()?;
        for (index, RowResult { row, samples, .. }) in (1..).zip(&mut results) {
            let run_round = |number| {
                let mut run = options.create_run(row, index * options.rounds + number);
                if !row.is_random() {
                    // Each sequential run starts at an offset that no earlier run has cached.
                    let mebibytes = (options.size >> 20) / u64::from(options.rounds);
                    run.span.start = (mebibytes * u64::from(number)) << 20;
                }
                run.measure(&server)
            };
            samples.push((0..options.rounds).map(run_round).collect::<Result<_>>()?);
        }
        peak_rss.push(server.read_peak_rss_mib()?);
    }
    options.print_heading();
    report::print_results(&options.servers, &results, &peak_rss);
    Ok(())
}

/// Fills the volume of `server`. A server without authentication accepts any ciphertext, so fio writes
/// directly to its image, which is several times faster.
fn fill_volume(server: &Server, options: &Options) -> Result<()> {
    if server.kind == ServerKind::Sluicebox {
        return options.create_run(&FILL, 0).measure(server).map(drop);
    }
    let image = server.image_path();
    let header_size = fs::metadata(&image)?.len() - options.size;
    process::run_command(
        Command::new("fio")
            .current_dir(image.with_file_name("."))
            .args(["--name=fill", "--filename=image", "--rw=write", "--bs=4M", "--end_fsync=1"])
            .args(["--ioengine=libaio", "--iodepth=4", "--direct=1"])
            .args([format!("--offset={header_size}"), format!("--size={}", options.size)]),
    )
}
