//! Regions and mirrors.

use anyhow::Result;
use indicatif::HumanBytes;
use sluicebox_bench_support::chart::Panel;
use sluicebox_bench_support::sampling::{collect_samples, measure_alternately};
use sluicebox_bench_support::volume::ServedVolume;

use crate::client::{Client, Command, Pattern, RANDOM, SEQUENTIAL};
use crate::comparison::{LatencyTable, SpeedTable, Target};
use crate::{Load, Options, RANDOM_READ, RANDOM_WRITE, READ, WRITE, fill_and_cache};

/// The number of batches per volume in each round.
const BATCH_COUNT: u32 = 24;
const LOADS: [(Load, Command, Pattern); 4] = [
    (READ, Command::Read, SEQUENTIAL),
    (RANDOM_READ, Command::Read, RANDOM),
    (WRITE, Command::Write, SEQUENTIAL),
    (RANDOM_WRITE, Command::Write, RANDOM),
];

pub fn measure_second_region(options: &Options) -> Result<Panel> {
    let table =
        SpeedTable::new("A second region", ["One region", "Two regions"], Target::Cost(3.0));
    compare_with_plain_volume(options, &LOADS, table, "up to 71%", || {
        let disk = options.create_filled_volume(&options.fast)?;
        disk.add_region("second", &options.slow)?;
        disk.fill("second").map(|_| disk)
    })
}

pub fn measure_mirrored_reads(options: &Options) -> Result<Panel> {
    let table = SpeedTable::new("Mirrored reads", ["No mirror", "Mirror"], Target::Cost(3.0));
    compare_with_plain_volume(options, &LOADS[..2], table, "25 to 55%", || {
        create_mirrored_volume(options, options.size)
    })
}

pub fn measure_panic(options: &Options) -> Result<Panel> {
    let mut table = LatencyTable::new("The panic command", 100.0);
    let sizes = [options.size, options.large];
    let latencies = collect_samples(options.rounds, |round| {
        measure_alternately(round, sizes, |size| {
            create_mirrored_volume(options, size)?.measure_panic_milliseconds()
        })
    })?;
    for (size, latencies) in sizes.into_iter().zip(latencies) {
        table.add_row(&format!("a volume of {}", HumanBytes(size)), &latencies, "about 3000");
    }
    Ok(table.into_panel())
}

fn create_mirrored_volume(options: &Options, size: u64) -> Result<ServedVolume> {
    let disk = ServedVolume::new(&options.common.directory, size, &options.slow)?;
    let disk = disk.with_span(options.size.min(size));
    disk.add_mirror(&options.fast)?;
    fill_and_cache(disk)
}

/// Compares the first region of a volume from `create_volume` with a single-region volume under the fast
/// cipher. Each round creates both again, because the speed varies with the pages that a volume gets.
fn compare_with_plain_volume(
    options: &Options,
    loads: &[(Load, Command, Pattern)],
    mut table: SpeedTable,
    published_result: &str,
    create_volume: impl Fn() -> Result<ServedVolume>,
) -> Result<Panel> {
    let mut speeds = vec![[Vec::new(), Vec::new()]; loads.len()];
    for round in 0..options.rounds {
        let disks = measure_alternately(round, [true, false], |is_plain| {
            if is_plain { options.create_filled_volume(&options.fast) } else { create_volume() }
        })?;
        // Lookups are faster in the memtable than in the tree. A conversion ends with a checkpoint,
        // so both volumes start with an empty memtable.
        for disk in &disks {
            disk.switch_and_wait(
                disk.get_first_region_status()?["cipher"].as_str().unwrap_or_default(),
            )?;
        }
        let mut clients = [Client::connect(&disks[0])?, Client::connect(&disks[1])?];
        for (&(_, command, pattern), speeds) in loads.iter().zip(&mut speeds) {
            let batch_speeds = collect_samples(BATCH_COUNT, |batch| {
                measure_alternately(batch, clients.each_mut(), |client| {
                    Ok(pattern.batch_size as f64
                        / 1e6
                        / client.run_batch(command, pattern, batch.into())?)
                })
            })?;
            speeds
                .iter_mut()
                .zip(batch_speeds)
                .for_each(|(all, batch_speeds)| all.extend(batch_speeds));
        }
    }
    for (((title, _), ..), [baseline, speeds]) in loads.iter().zip(&speeds) {
        table.add_row(title, [baseline, speeds], published_result);
    }
    Ok(table.into_panel())
}
