//! Tables of speeds and of latencies. Each prints a row when it is added, and converts to a chart panel.

use sluicebox_bench_support::chart::Panel;
use sluicebox_bench_support::sampling::compute_median;
use sluicebox_bench_support::table::{format_cell, format_verdict, print_header, print_row};

#[derive(Clone, Copy)]
pub enum Target {
    /// The maximum additional time for the same workload, in percent.
    Cost(f64),
    /// The minimum speed, in percent of the baseline speed.
    Share(f64),
}

impl Target {
    fn compute_percentage(self, baseline: f64, speed: f64) -> f64 {
        match self {
            Self::Cost(_) => (baseline / speed - 1.0) * 100.0,
            Self::Share(_) => speed / baseline * 100.0,
        }
    }
}

/// Speeds in MB/s, each paired with a baseline from the same round.
pub struct SpeedTable {
    panel: Panel,
    target: Target,
}

impl SpeedTable {
    pub fn new(title: &str, [baseline, subject]: [&'static str; 2], target: Target) -> Self {
        let column = if matches!(target, Target::Cost(_)) { "Cost" } else { "Share" };
        let title = format!("{title}, MB/s");
        print_header(
            &title,
            [baseline, subject, column, "95% interval", "Target", "Met", "SwitchCrypt"],
        );
        let series = vec![baseline, subject];
        Self { panel: Panel { title, series, rows: Vec::new(), reference: None }, target }
    }

    pub fn add_row(
        &mut self,
        title: &str,
        [baselines, speeds]: [&[f64]; 2],
        published_result: &str,
    ) {
        let compare =
            |(baseline, speed): (&f64, &f64)| self.target.compute_percentage(*baseline, *speed);
        let percentages = Vec::from_iter(baselines.iter().zip(speeds).map(compare));
        let (baseline, speed, percentage) =
            (compute_median(baselines), compute_median(speeds), compute_median(&percentages));
        let (target, is_met) = match self.target {
            Target::Cost(maximum) => (format!("under {maximum}%"), percentage < maximum),
            Target::Share(minimum) => (format!("{minimum}% or more"), percentage >= minimum),
        };
        let [low, high] = compute_confidence_interval(percentages);
        let range = format!("{low:.1} to {high:.1}%");
        let cells =
            [format_cell(baseline, 0), format_cell(speed, 0), format!("{percentage:.1}%"), range];
        print_row(
            title,
            cells.into_iter().chain([target, format_verdict(is_met), published_result.to_owned()]),
        );
        self.panel.rows.push((title.to_owned(), vec![baseline, speed]));
    }

    pub fn into_panel(self) -> Panel {
        self.panel
    }
}

/// Latencies in milliseconds. The target is that the maximum is under `limit`.
pub struct LatencyTable {
    panel: Panel,
    limit: f64,
}

impl LatencyTable {
    pub fn new(title: &str, limit: f64) -> Self {
        let (title, series) = (format!("{title}, ms"), vec!["Median", "Worst"]);
        print_header(
            &title,
            ["Median", "Worst", "Samples", "Target", "Within it", "Met", "SwitchCrypt"],
        );
        Self { panel: Panel { title, series, rows: Vec::new(), reference: Some(limit) }, limit }
    }

    pub fn add_row(&mut self, title: &str, latencies: &[f64], published_result: &str) {
        let (median, worst, limit) =
            (compute_median(latencies), find_maximum(latencies), self.limit);
        let within_limit_count = latencies.iter().filter(|&&time| time < limit).count();
        let cells = [format_cell(median, 1), format_cell(worst, 1), latencies.len().to_string()];
        let result_cells = [
            format!("under {limit}"),
            within_limit_count.to_string(),
            format_verdict(worst < limit),
        ];
        print_row(
            title,
            cells.into_iter().chain(result_cells).chain([published_result.to_owned()]),
        );
        self.panel.rows.push((title.to_owned(), vec![median, worst]));
    }

    pub fn into_panel(self) -> Panel {
        self.panel
    }
}

/// Returns the 95% confidence interval of the median of `values`, by the sign test.
/// For a small sample, that is the range of `values`.
fn compute_confidence_interval(mut values: Vec<f64>) -> [f64; 2] {
    values.sort_by(f64::total_cmp);
    let count = values.len() as f64;
    let rank = (count / 2.0 - 0.98 * count.sqrt() - 0.5) as usize;
    [values[rank], values[values.len() - 1 - rank]]
}

fn find_maximum(values: &[f64]) -> f64 {
    values.iter().copied().fold(f64::NEG_INFINITY, f64::max)
}
