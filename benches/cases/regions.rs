//! Variable security regions: one workload, with an increasing fraction in a strongly encrypted region.

use anyhow::Result;
use sluicebox_bench_support::chart::Panel;
use sluicebox_bench_support::sampling::{collect_samples, compute_median};
use sluicebox_bench_support::table::{format_cell, print_header, print_row};
use sluicebox_bench_support::volume::FIRST_REGION;

use crate::{Options, write_and_read};

/// For each row, the strong region's fraction of the data in sixteenths, and the title.
const SECRET_FRACTIONS: [(u64, &str); 4] =
    [(0, "no secrets"), (1, "1/16 secret"), (4, "1/4 secret"), (16, "all under the strong cipher")];

pub fn run_study(options: &Options) -> Result<Panel> {
    let seconds = collect_samples(options.rounds, |_| {
        let mut seconds = [0.0; SECRET_FRACTIONS.len()];
        for (seconds, (sixteenths, _)) in seconds.iter_mut().zip(SECRET_FRACTIONS) {
            let (disk, secret_bytes) =
                (options.create_volume(options.fast)?, options.size / 16 * sixteenths);
            disk.add_region("secrets", &options.strong.to_string())?;
            *seconds = write_and_read(&disk, FIRST_REGION, options.size - secret_bytes)?
                + write_and_read(&disk, "secrets", secret_bytes)?;
        }
        Ok(seconds)
    })?
    .map(|samples| compute_median(&samples));

    let (title, [.., all_strong]) = ("Variable security regions", seconds);
    print_header(title, ["Seconds", "Times as fast as all strong"]);
    let mut rows = Vec::new();
    for ((_, row_title), seconds) in SECRET_FRACTIONS.into_iter().zip(seconds) {
        print_row(row_title, [format_cell(seconds, 2), format_cell(all_strong / seconds, 1)]);
        rows.push((row_title.to_owned(), vec![seconds]));
    }
    Ok(Panel { title: title.to_owned(), series: vec!["Seconds"], rows, reference: None })
}
