//! Battery saver: a laptop is unplugged and plugged in again. CPU time is the proxy for energy.

use std::fs;
use std::process::Command;

use anyhow::{Result, ensure};
use sluicebox_bench_support::chart::Panel;
use sluicebox_bench_support::process;
use sluicebox_bench_support::sampling::{collect_samples, compute_median, measure_alternately};
use sluicebox_bench_support::table::{format_cell, print_header, print_row};
use sluicebox_bench_support::volume::{FIRST_REGION, ServedVolume};
use sluicebox_test_support::get_program_path;
use tempfile::TempDir;

use crate::{Options, write_and_read};

const HOOK: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/benches/cases/power-hook");
const PHASES: [&str; 2] = ["working on battery", "back on mains, idle"];

pub fn run_study(options: &Options) -> Result<Panel> {
    let metrics = collect_samples(options.rounds, |round| {
        let [without_hook, with_hook] = measure_alternately(round, [false, true], |has_hook| {
            measure_power_cycle(options, has_hook)
        })?;
        Ok([without_hook[0], with_hook[0], without_hook[1], with_hook[1]])
    })?;
    let (title, series) = ("Battery saver: server CPU seconds", ["No hook", "Hook"]);
    print_header(title, series);
    let mut rows = Vec::new();
    for (phase, pair) in PHASES.into_iter().zip(metrics.chunks(2)) {
        let seconds = Vec::from_iter(pair.iter().map(|samples| compute_median(samples)));
        print_row(phase, seconds.iter().map(|seconds| format_cell(*seconds, 2)));
        rows.push((phase.to_owned(), seconds));
    }
    Ok(Panel { title: title.to_owned(), series: series.into(), rows, reference: None })
}

/// Runs the workload on battery and then returns to mains power. Returns the CPU seconds of each phase.
fn measure_power_cycle(options: &Options, has_hook: bool) -> Result<[f64; 2]> {
    let (disk, supplies) = (options.create_volume(options.strong)?, MockPowerSupplies::new()?);
    let set_mains = |is_online| {
        supplies.set_attribute("AC/online", if is_online { "1" } else { "0" })?;
        if has_hook { supplies.run_hook(&disk, options, is_online) } else { Ok(()) }
    };
    let start = disk.server.read_usage()?.cpu_seconds;
    set_mains(false)?;
    write_and_read(&disk, FIRST_REGION, options.size)?;
    let on_battery = disk.server.wait_until_idle()?.cpu_seconds;
    set_mains(true)?;
    process::wait_until("the conversion to finish", || {
        Ok(disk.get_first_region_status()?["sweeping"] == false)
    })?;
    Ok([on_battery - start, disk.server.read_usage()?.cpu_seconds - on_battery])
}

/// A mock of a laptop's `/sys/class/power_supply`.
struct MockPowerSupplies(TempDir);

impl MockPowerSupplies {
    fn new() -> Result<Self> {
        let supplies = Self(TempDir::new()?);
        for (name, kind) in [("AC", "Mains"), ("BAT0", "Battery")] {
            fs::create_dir(supplies.0.path().join(name))?;
            supplies.set_attribute(&format!("{name}/type"), kind)?;
        }
        Ok(supplies)
    }

    fn set_attribute(&self, attribute: &str, value: &str) -> Result<()> {
        Ok(fs::write(self.0.path().join(attribute), format!("{value}\n"))?)
    }

    fn run_hook(&self, disk: &ServedVolume, options: &Options, is_online: bool) -> Result<()> {
        let [strong, fast] = [options.strong, options.fast].map(|cipher| cipher.to_string());
        process::run_command(
            Command::new(HOOK)
                .env("SLUICEBOX", get_program_path())
                .env("POWER_SUPPLIES", self.0.path())
                .arg(disk.server.socket_path("control"))
                .args([&strong, &fast, "--experimental"]),
        )?;
        let (region, expected) =
            (disk.get_first_region_status()?, if is_online { strong } else { fast });
        ensure!(
            region["cipher"] == expected,
            "the region is {region} after the hook, expected the cipher {expected}"
        );
        Ok(())
    }
}
