//! Forward switching: the switch itself, and the background conversion that may follow it.

use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Result, ensure};
use sluicebox_bench_support::chart::Panel;
use sluicebox_bench_support::process;
use sluicebox_bench_support::sampling::{collect_samples, compute_median, measure_alternately};
use sluicebox_bench_support::volume::{FIRST_REGION, ServedVolume};

use crate::client::{Client, Command, Pattern, RANDOM, SEQUENTIAL};
use crate::comparison::{LatencyTable, SpeedTable, Target};
use crate::{Options, RANDOM_READ, RANDOM_WRITE, READ, WRITE};

/// The time between switches, in which the client refills its queue.
const SWITCH_INTERVAL: Duration = Duration::from_millis(25);
/// fio's `ramp_time`, which is excluded from its statistics. The conversion starts within it.
const RAMP_TIME: Duration = Duration::from_millis(200);
/// The number of batches in the workload of `convert-none`.
const BATCH_COUNT: u64 = 8;

pub fn measure_switch_latency(options: &Options) -> Result<Panel> {
    let mut table = LatencyTable::new("Acknowledging a switch under load", 10.0);
    let disk = options.create_filled_volume(&options.fast)?;
    for (title, job) in [READ, RANDOM_READ, WRITE, RANDOM_WRITE] {
        reset_cipher(&disk, &options.fast)?;
        disk.server.wait_until_idle()?;
        let mut load =
            disk.start_load(&format!("{job} --time_based --runtime=1h --norandommap"))?;
        let (start, mut latencies) = (Instant::now(), Vec::new());
        for cipher in [&options.slow, &options.fast].into_iter().cycle() {
            sleep(SWITCH_INTERVAL);
            latencies.push(process::measure_seconds(|| disk.switch_cipher(cipher, "all"))? * 1e3);
            if start.elapsed() > options.time * options.rounds {
                break;
            }
        }
        ensure!(
            load.is_running()?,
            "fio exited during the switches: {:?}",
            load.wait_for_report().err()
        );
        table.add_row(title, &latencies, "-");
    }
    Ok(table.into_panel())
}

pub fn measure_convert_none(options: &Options) -> Result<Panel> {
    let mut table =
        SpeedTable::new("A switch with --convert none", ["No switch", "Switch"], Target::Cost(3.0));
    let disks = [
        options.create_filled_volume(&options.slow)?,
        options.create_filled_volume(&options.fast)?,
    ];
    for (title, pattern, published_result) in
        [("1M sequential", SEQUENTIAL, "8%"), ("4K random", RANDOM, "38 to 44%")]
    {
        for (fast_quarters, ratio) in [(1, "1:3"), (2, "1:1"), (3, "3:1")] {
            let [unswitched, switched] = collect_samples(3 * options.rounds, |round| {
                let seconds =
                    measure_split_workload(&disks, options, pattern, fast_quarters, round)?;
                Ok(seconds
                    .map(|seconds| (2 * BATCH_COUNT * pattern.batch_size) as f64 / 1e6 / seconds))
            })?;
            table.add_row(&format!("{title}, {ratio}"), [&unswitched, &switched], published_result);
        }
    }
    Ok(table.into_panel())
}

/// Writes and reads back `fast_quarters` quarters of the workload under the fast cipher, and the rest
/// under the slow cipher. Returns two durations in seconds: with the rest on the volume `slow`, and
/// with a switch and the rest on the volume `switched`.
fn measure_split_workload(
    [slow, switched]: &[ServedVolume; 2],
    options: &Options,
    pattern: Pattern,
    fast_quarters: u64,
    round: u32,
) -> Result<[f64; 2]> {
    reset_cipher(slow, &options.slow)?;
    reset_cipher(switched, &options.fast)?;
    let (mut clients, mut seconds) =
        ([Client::connect(slow)?, Client::connect(switched)?], [0.0; 2]);
    let first_slow_batch = BATCH_COUNT / 4 * fast_quarters;
    for batch in 0..BATCH_COUNT {
        if batch == first_slow_batch {
            seconds[1] +=
                process::measure_seconds(|| switched.switch_cipher(&options.slow, "none"))?;
        }
        let batch_index = u64::from(round) * BATCH_COUNT + batch;
        // Both volumes run the batches before the switch, so that their journals are equally full.
        let [unswitched, switched] =
            measure_alternately(round + batch as u32, clients.each_mut(), |client| {
                Ok(client.run_batch(Command::Write, pattern, batch_index)?
                    + client.run_batch(Command::Read, pattern, batch_index)?)
            })?;
        seconds[0] += if batch < first_slow_batch { switched } else { unswitched };
        seconds[1] += switched;
    }
    Ok(seconds)
}

pub fn measure_busy_sweep(options: &Options) -> Result<Panel> {
    let mut table =
        SpeedTable::new("A client during a sweep", ["No sweep", "Sweep"], Target::Share(70.0));
    let disk = options.create_filled_volume(&options.fast)?;
    for (title, job) in [READ, RANDOM_READ, RANDOM_WRITE] {
        let mut was_converting = true;
        let [without_conversion, with_conversion] = collect_samples(options.rounds, |round| {
            // Both runs switch, so that they use the same ciphers and only the conversion differs.
            measure_alternately(round, ["none", "all"], |convert| {
                reset_cipher(&disk, &options.fast)?;
                let job = format!(
                    "{} --ramp_time={}ms",
                    options.build_timed_job(job, round),
                    RAMP_TIME.as_millis()
                );
                let load = disk.start_load(&job)?;
                let end = Instant::now() + RAMP_TIME + options.time.mul_f64(0.9);
                disk.switch_cipher(&options.slow, convert)?;
                sleep(end.saturating_duration_since(Instant::now()));
                was_converting &=
                    convert == "none" || disk.get_first_region_status()?["sweeping"] == true;
                Ok(load.wait_for_report()?.megabytes_per_second())
            })
        })?;
        let note = if was_converting { "" } else { " (the sweep ended early: raise `--size`)" };
        table.add_row(&format!("{title}{note}"), [&without_conversion, &with_conversion], "-");
    }
    Ok(table.into_panel())
}

pub fn measure_idle_sweep(options: &Options) -> Result<Panel> {
    let mut table =
        SpeedTable::new("An idle sweep", ["Slower cipher's writes", "Sweep"], Target::Share(50.0));
    let disk = options.create_filled_volume(&options.fast)?;
    let write_then_convert = |cipher| -> Result<[f64; 2]> {
        let write = disk.fill(FIRST_REGION)?.megabytes_per_second();
        disk.server.wait_until_idle()?;
        Ok([
            write,
            options.size as f64 / 1e6 / process::measure_seconds(|| disk.switch_and_wait(cipher))?,
        ])
    };
    let [fast_write, to_slow, slow_write, to_fast] = collect_samples(options.rounds, |_| {
        let [fast_write, to_slow] = write_then_convert(&options.slow)?;
        let [slow_write, to_fast] = write_then_convert(&options.fast)?;
        Ok([fast_write, to_slow, slow_write, to_fast])
    })?;
    let slower = if compute_median(&slow_write) < compute_median(&fast_write) {
        slow_write
    } else {
        fast_write
    };
    table.add_row(&format!("to {}", options.slow), [&slower, &to_slow], "-");
    table.add_row(&format!("to {}", options.fast), [&slower, &to_fast], "-");
    Ok(table.into_panel())
}

/// Ends any conversion, and rewrites every flake with `cipher`.
fn reset_cipher(disk: &ServedVolume, cipher: &str) -> Result<()> {
    disk.switch_cipher(cipher, "none")?;
    disk.fill(FIRST_REGION).map(drop)
}
