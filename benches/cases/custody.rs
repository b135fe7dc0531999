//! Custody panic: a mirror's fast copy is destroyed while a client reads and checks its data.

use anyhow::{Result, ensure};
use sluicebox_bench_support::chart::Panel;
use sluicebox_bench_support::fio;
use sluicebox_bench_support::sampling::{collect_samples, compute_median};
use sluicebox_bench_support::table::{format_cell, print_header, print_row};
use sluicebox_bench_support::volume::FIRST_REGION;

use crate::Options;

pub fn run_study(options: &Options) -> Result<Panel> {
    let [before, milliseconds, after] =
        collect_samples(options.rounds, |_| measure_panic(options))?
            .map(|samples| compute_median(&samples));
    let title = "Custody panic";
    print_header(title, ["Reads before, MB/s", "`panic`, ms", "Reads after, MB/s"]);
    print_row(
        "no I/O error, all data verified",
        [format_cell(before, 0), format_cell(milliseconds, 1), format_cell(after, 0)],
    );
    Ok(Panel {
        title: format!("{title}, which takes {milliseconds:.0} ms"),
        series: vec!["Reads, MB/s"],
        rows: vec![
            ("before: the fast copy".to_owned(), vec![before]),
            ("after: the strong copy".to_owned(), vec![after]),
        ],
        reference: None,
    })
}

/// Returns the read speed before `sluicebox panic`, its duration in milliseconds, and the read speed after it.
fn measure_panic(options: &Options) -> Result<[f64; 3]> {
    let disk = options.create_volume(options.strong)?;
    let read = |fio_options| disk.run_fio(FIRST_REGION, &format!("{} {fio_options}", fio::READ));
    disk.add_mirror(&options.fast.to_string())?;
    disk.run_fio(FIRST_REGION, &format!("{} --verify=crc32c --do_verify=0", fio::WRITE))?;
    disk.server.wait_until_idle()?;
    let before = read("--time_based --runtime=300ms")?.megabytes_per_second();

    let mut load =
        disk.start_load(&format!("{} --verify=crc32c --time_based --runtime=1", fio::READ))?;
    let milliseconds = disk.measure_panic_milliseconds()?;
    let overlapped = load.is_running()?;
    load.wait_for_report()?;
    ensure!(overlapped, "fio exited before `sluicebox panic` returned");
    ensure!(
        disk.get_first_region_status()?["mirror"].is_null(),
        "the region still has a mirror after `sluicebox panic`"
    );

    disk.server.wait_until_idle()?;
    Ok([before, milliseconds, read("--verify=crc32c")?.megabytes_per_second()])
}
