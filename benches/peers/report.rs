//! The results, as Markdown tables of medians and as a chart.

use std::path::Path;

use anyhow::Result;
use sluicebox_bench_support::chart::{self, Panel};
use sluicebox_bench_support::sampling::compute_median;
use sluicebox_bench_support::server_kind::ServerKind;
use sluicebox_bench_support::table::{self, format_cell, format_verdict, print_row};

use crate::rows::{RANDOM_WRITE, Row, RowSet};
use crate::sample::{GIB, Sample};

/// The samples of one row. `samples` has one list per server, in the order of `--servers`.
pub struct RowResult {
    pub row: &'static Row,
    pub target: Option<f64>,
    pub samples: Vec<Vec<Sample>>,
}

impl RowResult {
    fn compute_medians(
        &self,
        get_metric: fn(&Sample) -> Option<f64>,
    ) -> impl Iterator<Item = Option<f64>> {
        self.samples.iter().map(move |samples| {
            samples
                .iter()
                .map(get_metric)
                .collect::<Option<Vec<_>>>()
                .as_deref()
                .map(compute_median)
        })
    }

    fn compute_median_speeds(&self) -> impl Iterator<Item = Option<f64>> {
        self.compute_medians(|sample| Some(sample.megabytes_per_second))
    }

    /// Returns the speed of `server` divided by that of the fastest server for which `is_baseline` is true.
    fn compute_ratio(
        &self,
        kinds: &[ServerKind],
        server: ServerKind,
        is_baseline: fn(ServerKind) -> bool,
    ) -> Option<f64> {
        let find_best_speed = |is_selected: &dyn Fn(ServerKind) -> bool| {
            let selected = kinds
                .iter()
                .zip(self.compute_median_speeds())
                .filter(|(kind, _)| is_selected(**kind));
            selected.filter_map(|(_, speed)| speed).reduce(f64::max)
        };
        Some(find_best_speed(&|kind| kind == server)? / find_best_speed(&is_baseline)?)
    }
}

pub fn print_results(kinds: &[ServerKind], results: &[RowResult], peak_rss: &[f64]) {
    let select_rows = |is_selected: fn(&Row) -> bool| {
        Vec::from_iter(results.iter().filter(|result| is_selected(result.row)))
    };
    print_speed_table(
        kinds,
        &select_rows(|row| row.set != RowSet::Cold),
        "Times LUKS",
        ServerKind::is_luks,
    );
    print_speed_table(
        kinds,
        &select_rows(|row| row.set == RowSet::Cold),
        "Times plain nbdkit",
        |kind| kind == ServerKind::Nbdkit,
    );
    if kinds.contains(&ServerKind::SluiceboxLuks) {
        table::print_header(ServerKind::SluiceboxLuks.title(), ["Times LUKS"]);
        for result in results {
            let ratio = result.compute_ratio(kinds, ServerKind::SluiceboxLuks, ServerKind::is_luks);
            print_row(result.row.title, [format_cell(ratio, 2)]);
        }
    }
    print_metric_table("Server CPU seconds per GiB", kinds, &select_rows(|_| true), |sample| {
        Some(sample.cpu_seconds_per_gib)
    });
    print_metric_table(
        "Cores that the server used",
        kinds,
        &select_rows(|row| row.set == RowSet::Connections),
        |sample| Some(sample.cpu_seconds_per_gib / GIB * sample.megabytes_per_second * 1e6),
    );
    print_metric_table(
        "Bytes written per client byte",
        kinds,
        &select_rows(Row::has_writes),
        |sample| sample.amplification,
    );
    let random_write = select_rows(|row| row.name == RANDOM_WRITE.name);
    print_metric_table("99.9th-percentile latency, ms", kinds, &random_write, |sample| {
        sample.write_tail_milliseconds
    });
    print_server_header("Memory", kinds, &[]);
    print_row("peak RSS, MiB", peak_rss.iter().map(|mib| format_cell(*mib, 0)));
}

pub fn draw_chart(path: &Path, kinds: &[ServerKind], results: &[RowResult]) -> Result<()> {
    let charted_kinds =
        [ServerKind::Sluicebox, ServerKind::Nbdkit].into_iter().filter(|kind| kinds.contains(kind));
    let create_chart_row = |result: &RowResult| {
        let ratios = charted_kinds
            .clone()
            .filter_map(|kind| result.compute_ratio(kinds, kind, ServerKind::is_luks));
        (result.row.title.to_owned(), ratios.collect())
    };
    let panel = Panel {
        title: "Speed, as a multiple of the better LUKS server's (the line at 1)".to_owned(),
        series: charted_kinds.clone().map(ServerKind::title).collect(),
        rows: results.iter().map(create_chart_row).collect(),
        reference: Some(1.0),
    };
    chart::write_chart(path, &[panel])
}

fn print_speed_table(
    kinds: &[ServerKind],
    results: &[&RowResult],
    column: &str,
    is_baseline: fn(ServerKind) -> bool,
) {
    if !results.is_empty() {
        print_server_header("MB/s", kinds, &[column, "Target", "Met"]);
    }
    for result in results {
        let (ratio, target) =
            (result.compute_ratio(kinds, ServerKind::Sluicebox, is_baseline), result.target);
        let met = ratio
            .zip(target)
            .map_or("-".to_owned(), |(ratio, target)| format_verdict(ratio >= target));
        let speeds = result.compute_median_speeds().map(|speed| format_cell(speed, 1));
        print_row(
            result.row.title,
            speeds.chain([format_cell(ratio, 2), format_cell(target, 1), met]),
        );
    }
}

fn print_metric_table(
    title: &str,
    kinds: &[ServerKind],
    results: &[&RowResult],
    get_metric: fn(&Sample) -> Option<f64>,
) {
    if !results.is_empty() {
        print_server_header(title, kinds, &[]);
    }
    for result in results {
        print_row(
            result.row.title,
            result.compute_medians(get_metric).map(|value| format_cell(value, 2)),
        );
    }
}

pub fn print_server_header(title: &str, kinds: &[ServerKind], extra_columns: &[&str]) {
    table::print_header(
        title,
        kinds.iter().map(|kind| kind.title()).chain(extra_columns.iter().copied()),
    );
}
