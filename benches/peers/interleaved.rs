//! The default comparison: all servers stay running, and each round runs one row on each of them.

use std::thread;
use std::time::Duration;

use anyhow::Result;
use sluicebox_bench_support::fio;
use sluicebox_bench_support::server::Server;
use sluicebox_bench_support::server_kind::ServerKind;
use sluicebox_cipher::CipherId;
use tempfile::NamedTempFile;

use crate::report::{self, RowResult};
use crate::rows::{FILL, OVERWRITE, RANDOM_WRITE, Row, RowSet, VolumeState, Workload};
use crate::sample::{self, Run, Sample};
use crate::{Options, idle};

/// A virtual machine may return free memory to its hypervisor, and faulting it back in is slow. Without
/// this delay, only the first server would reuse the still-resident pages of the deleted images.
const MEMORY_RECLAIM_DELAY: Duration = Duration::from_secs(8);

pub fn run_comparison(options: &Options) -> Result<()> {
    let mut comparison =
        Comparison { options, servers: Vec::new(), volume_state: VolumeState::Empty, seed: 0 };
    let results: Vec<_> =
        options.select_rows().map(|row| comparison.measure_row(row)).collect::<Result<_>>()?;
    let peak_rss: Vec<_> =
        comparison.servers.iter().map(Server::read_peak_rss_mib).collect::<Result<_>>()?;

    options.print_heading();
    report::print_results(&options.servers, &results, &peak_rss);
    if options.idle {
        idle::measure_idle_usage(&comparison.servers)?;
    }
    options.chart.iter().try_for_each(|path| report::draw_chart(path, &options.servers, &results))
}

/// Overwrites a full Sluicebox volume to bring it into the page cache. Only Sluicebox's first fill
/// bypasses the cache, so this does nothing for other servers.
pub fn warm_page_cache(server: &Server, size: u64) -> Result<()> {
    if server.kind == ServerKind::Sluicebox {
        server.run_fio("", &format!("{} --size={size}", fio::WRITE))?;
        server.suspend()?;
    }
    Ok(())
}

struct Comparison<'a> {
    options: &'a Options,
    servers: Vec<Server>,
    /// The state of the volumes after the rows so far. It stays `Empty` during the first fill.
    volume_state: VolumeState,
    /// Counts rounds, so that no random row repeats the requests of an earlier one.
    seed: u32,
}

impl Comparison<'_> {
    fn measure_row(&mut self, row: &'static Row) -> Result<RowResult> {
        let Options { common, size, servers, rounds, .. } = self.options;
        self.prepare_volumes(row)?;
        let source = matches!(row.workload, Workload::CopyIn)
            .then(|| sample::create_random_file(&common.directory, *size))
            .transpose()?;
        let mut samples = Vec::from_iter(servers.iter().map(|_| Vec::new()));
        for _ in 0..*rounds {
            if row.initial_state == VolumeState::Empty {
                self.restart_with_new_volumes()?;
                thread::sleep(MEMORY_RECLAIM_DELAY);
            }
            for (samples, sample) in samples.iter_mut().zip(self.run_round(row, source.as_ref())?) {
                samples.push(sample);
            }
        }
        Ok(RowResult { row, target: self.get_target(row), samples })
    }

    /// Runs the unreported fill and random writes that bring the volumes to `row.initial_state`.
    fn prepare_volumes(&mut self, row: &Row) -> Result<()> {
        if row.initial_state > VolumeState::Empty && self.servers.is_empty() {
            self.restart_with_new_volumes()?;
            self.run_round(&FILL, None)?;
        }
        let is_just_filled = self.volume_state == VolumeState::Empty && !self.servers.is_empty();
        if is_just_filled && row.name != OVERWRITE.name {
            self.servers
                .iter()
                .try_for_each(|server| warm_page_cache(server, self.options.size))?;
        }
        if row.initial_state == VolumeState::Aged && self.volume_state < VolumeState::Aged {
            self.run_round(&RANDOM_WRITE, None)?;
        }
        Ok(())
    }

    fn restart_with_new_volumes(&mut self) -> Result<()> {
        self.servers.clear();
        for &kind in &self.options.servers {
            self.servers.push(self.options.start_server(kind)?);
        }
        Ok(())
    }

    /// Runs a row once on each server.
    fn run_round(&mut self, row: &Row, source: Option<&NamedTempFile>) -> Result<Vec<Sample>> {
        self.seed += 1;
        // The run after the first fill starts with the page cache as the fill left it.
        let is_warm = self.volume_state.min(row.initial_state) > VolumeState::Empty
            && row.set != RowSet::Cold;
        if row.initial_state > VolumeState::Empty && self.volume_state < row.get_resulting_state() {
            self.volume_state = row.get_resulting_state();
        }
        let run = Run {
            source: source.map(NamedTempFile::path),
            is_warm,
            ..self.options.create_run(row, self.seed)
        };
        self.servers.iter().map(|server| run.measure(server)).collect()
    }

    fn get_target(&self, row: &Row) -> Option<f64> {
        match self.options.cipher {
            CipherId::AEGIS_256X => row.target,
            CipherId::CHACHA20_POLY1305 => row.is_sequential().then_some(2.0),
            _ => None,
        }
    }
}
