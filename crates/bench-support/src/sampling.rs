//! Repeated measurements and their medians.

use anyhow::Result;

use crate::process;

/// Calls `run_round` with each round number from 1 to `round_count`. Each call returns one sample of
/// each of `N` metrics. Returns the samples, grouped by metric.
pub fn collect_samples<const N: usize>(
    round_count: u32,
    mut run_round: impl FnMut(u32) -> Result<[f64; N]>,
) -> Result<[Vec<f64>; N]> {
    let mut metrics = [const { Vec::new() }; N];
    for number in 1..=round_count {
        for (samples, sample) in metrics.iter_mut().zip(run_round(number)?) {
            samples.push(sample);
        }
        process::fail_if_interrupted()?;
    }
    Ok(metrics)
}

/// Calls `measure` on both elements of a pair, and returns the results in the pair's order.
/// Even values of `round` measure the second element first, which cancels drift.
pub fn measure_alternately<A, T>(
    round: u32,
    [first, second]: [A; 2],
    mut measure: impl FnMut(A) -> Result<T>,
) -> Result<[T; 2]> {
    if round.is_multiple_of(2) {
        let second = measure(second)?;
        Ok([measure(first)?, second])
    } else {
        Ok([measure(first)?, measure(second)?])
    }
}

/// Returns the median of `samples`, which must not be empty.
pub fn compute_median(samples: &[f64]) -> f64 {
    let mut sorted = samples.to_vec();
    sorted.sort_by(f64::total_cmp);
    sorted[(sorted.len() - 1) / 2].midpoint(sorted[sorted.len() / 2])
}
