//! Selecting the unchanged nuggets that one incremental backup reads back and verifies.

use sluicebox_format::units::NuggetIndex;

/// A backup of up to this size is verified in full in every run.
const BYTES_PER_RUN: u64 = 256 << 20;
/// Every nugget is verified at least once in this many runs.
const MAX_PERIOD: u64 = 32;

pub struct VerifyRotation {
    /// A power of two, so that it divides `MAX_PERIOD` however the backup's size changes between runs.
    period: u64,
    run_index: u64,
}

impl VerifyRotation {
    pub fn new(data_bytes: u64, run_index: u64) -> Self {
        Self {
            period: data_bytes.div_ceil(BYTES_PER_RUN).next_power_of_two().min(MAX_PERIOD),
            run_index,
        }
    }

    pub fn is_due(&self, nugget: NuggetIndex) -> bool {
        u64::from(nugget.0) % self.period == self.run_index % self.period
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_nugget_is_due_within_the_period_at_any_sizes() {
        let sizes = [0, 300 << 20, 1 << 40, 3 << 30, 1 << 47];
        for nugget in (0..100).map(NuggetIndex) {
            let mut runs = (7..7 + MAX_PERIOD).zip(sizes[1..].iter().cycle());
            assert!(
                runs.any(|(run_index, &size)| VerifyRotation::new(size, run_index).is_due(nugget))
            );
        }
        let count_due = |size| {
            (0..64).filter(|&index| VerifyRotation::new(size, 5).is_due(NuggetIndex(index))).count()
        };
        assert_eq!(sizes.map(count_due), [64, 32, 2, 4, 2]);
    }
}
