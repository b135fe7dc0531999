//! Encodes the status of volumes as Prometheus metrics. A field that is `None` has no sample.

use std::collections::BTreeMap;

use prometheus::{CounterVec, GaugeVec, Opts, Registry, TextEncoder};
use sluicebox_control::response::RegionReport;

use crate::error::{Error, Result};
use crate::target::TargetStatus;

/// The value of the metric's own label, if it has one, and the sample's value.
type Sample = (Option<String>, u64);

struct Metric {
    /// A name that ends in `_total` is a counter, and any other a gauge.
    name: &'static str,
    help: &'static str,
    /// The label that the metric has besides `uuid` and `image`.
    label: Option<&'static str>,
    /// Whether the samples of read-only servers that share an image are summed.
    is_additive: bool,
    collect: fn(&TargetStatus) -> Vec<Sample>,
}

const METRICS: &[Metric] = &[
    Metric::new("served", "1 if the volume has a server.", |status| {
        build_scalar(Some(status.server.is_some()))
    }),
    Metric::new(
        "failed",
        "1 if the volume takes no more writes, because its storage failed.",
        |status| build_scalar(Some(status.volume.failure.is_some())),
    ),
    Metric::new("read_only", "1 if the volume is open read-only.", |status| {
        build_scalar(Some(status.volume.read_only))
    }),
    Metric::new(
        "integrity_errors_total",
        "Integrity errors since the volume was opened.",
        |status| build_scalar(Some(status.volume.integrity_errors)),
    )
    .with_summation(),
    Metric::new(
        "storage_errors_total",
        "Failed reads of the storage since the volume was opened.",
        |status| build_scalar(Some(status.volume.storage_errors)),
    )
    .with_summation(),
    Metric::new("commits_total", "The value of the rollback counter.", |status| {
        build_scalar(status.volume.counter)
    }),
    Metric::new("connections", "NBD clients that are connected.", |status| {
        build_scalar(status.server.as_ref().map(|server| server.connections as u64))
    })
    .with_summation(),
    Metric::new("size_bytes", "The size of the volume.", |status| {
        build_scalar(Some(status.volume.size))
    }),
    Metric::new("flakes", "Flakes of 4 KiB that hold data.", |status| {
        let counts = status.volume.flakes_by_cipher.iter();
        counts.map(|(cipher, &count)| (Some(cipher.clone()), count)).collect()
    })
    .with_label("cipher"),
    Metric::new("region_size_bytes", "The size of a region.", |status| {
        build_region_samples(status, |region| region.size)
    })
    .with_label("region"),
    Metric::new("region_sweeping", "1 if a region has an unfinished background task.", |status| {
        build_region_samples(status, |region| region.has_background_task.into())
    })
    .with_label("region"),
    Metric::new("tpm_unpinned_commits", "Commits that the TPM does not protect yet.", |status| {
        build_scalar(status.volume.tpm.as_ref().map(|tpm| tpm.unpinned_commits))
    }),
    Metric::new("tpm_failed", "1 if the last attempt to pin the counter failed.", |status| {
        build_scalar(status.volume.tpm.as_ref().map(|tpm| tpm.failure.is_some()))
    }),
];

fn build_scalar(value: Option<impl Into<u64>>) -> Vec<Sample> {
    Vec::from_iter(value.map(|value| (None, value.into())))
}

fn build_region_samples(status: &TargetStatus, get_value: fn(&RegionReport) -> u64) -> Vec<Sample> {
    let regions = status.volume.regions.iter();
    regions.map(|region| (Some(region.name.clone()), get_value(region))).collect()
}

/// Encodes `statuses` in the Prometheus text format.
pub fn encode_metrics(statuses: &[TargetStatus]) -> Result<String> {
    let registry = Registry::new();
    (METRICS.iter().try_for_each(|metric| metric.register(&registry, statuses)))
        .and_then(|()| TextEncoder::new().encode_to_string(&registry.gather()))
        .map_err(Error::failure)
}

impl Metric {
    const fn new(
        name: &'static str,
        help: &'static str,
        collect: fn(&TargetStatus) -> Vec<Sample>,
    ) -> Self {
        Self { name, help, label: None, is_additive: false, collect }
    }

    const fn with_label(self, label: &'static str) -> Self {
        Self { label: Some(label), ..self }
    }

    const fn with_summation(self) -> Self {
        Self { is_additive: true, ..self }
    }

    fn register(&self, registry: &Registry, statuses: &[TargetStatus]) -> prometheus::Result<()> {
        let options = Opts::new(self.name, self.help).namespace("sluicebox");
        let label_names = Vec::from_iter(["uuid", "image"].into_iter().chain(self.label));
        let series = self.collect_series(statuses);
        if self.name.ends_with("_total") {
            let counters = CounterVec::new(options, &label_names)?;
            for (labels, value) in series {
                counters.with_label_values(&labels).inc_by(value);
            }
            registry.register(Box::new(counters))
        } else {
            let gauges = GaugeVec::new(options, &label_names)?;
            for (labels, value) in series {
                gauges.with_label_values(&labels).set(value);
            }
            registry.register(Box::new(gauges))
        }
    }

    /// Maps the label values of each series to its value.
    fn collect_series(&self, statuses: &[TargetStatus]) -> BTreeMap<Vec<String>, f64> {
        let mut series = BTreeMap::new();
        for status in statuses {
            for (label, value) in (self.collect)(status) {
                let common_labels = [status.volume.uuid.to_string(), status.volume.image.clone()];
                let entry = series.entry(common_labels.into_iter().chain(label).collect());
                let total = entry.or_insert(0.0);
                *total = value as f64 + if self.is_additive { *total } else { 0.0 };
            }
        }
        series
    }
}

#[cfg(test)]
mod tests {
    use sluicebox_control::response::StatusReport;

    use super::*;

    #[test]
    fn servers_that_share_an_image_share_a_series() {
        let volume =
            StatusReport { image: "i".into(), size: 8, integrity_errors: 2, ..Default::default() };
        let labels = format!("{{image=\"i\",uuid=\"{}\"}}", volume.uuid);
        let status = TargetStatus { volume, server: None };
        let text = encode_metrics(&[status.clone(), status]).unwrap();
        assert!(text.contains(&format!("\nsluicebox_size_bytes{labels} 8\n")), "{text}");
        assert!(text.contains(&format!("\nsluicebox_integrity_errors_total{labels} 4\n")));
        assert!(!text.contains("tpm") && !text.contains("connections"));
    }
}
