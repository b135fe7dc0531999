//! A failing SSD: each I/O on the image gains 20 ms of latency, and the owner switches ciphers.
//!
//! Delaying a real file needs FUSE or device-mapper, and therefore privileges. This study uses the
//! library, with the delay in its `Storage`.

use std::io;
use std::ops::Range;
use std::sync::Arc;
use std::sync::atomic::{AtomicBool, AtomicU32, Ordering::Relaxed};
use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;
use sluicebox_bench_support::chart::Panel;
use sluicebox_bench_support::process;
use sluicebox_bench_support::sampling::{collect_samples, compute_median};
use sluicebox_bench_support::table::{format_cell, print_header, print_row};
use sluicebox_block::Storage;
use sluicebox_counter::{CounterFile, Rpmb};
use sluicebox_storage::FileStorage;
use sluicebox_volume::{
    ConversionMode, FormatOptions, HeaderSigningKey, Kdf, Region, SystemPlatform,
};
use tempfile::tempfile_in;

use crate::Options;

const DELAY: Duration = Duration::from_millis(20);
const REQUEST_SIZE: usize = 512 << 10;
const STAGES: [&str; 3] = ["healthy, strong", "failing, strong", "failing, switched to fast"];

pub fn run_study(options: &Options) -> Result<Panel> {
    let metrics = collect_samples(options.rounds, |_| measure_stages(options))?
        .map(|samples| compute_median(&samples));
    let title = "A failing SSD";
    print_header(title, ["Seconds", "I/Os on the image"]);
    let mut rows = Vec::new();
    for (stage, metrics) in STAGES.into_iter().zip(metrics.chunks(2)) {
        print_row(stage, [format_cell(metrics[0], 2), format_cell(metrics[1], 0)]);
        rows.push((stage.to_owned(), vec![metrics[0]]));
    }
    Ok(Panel { title: title.to_owned(), series: vec!["Seconds"], rows, reference: None })
}

/// Returns the duration in seconds and the I/O count of each stage. Each stage uses an unwritten range.
fn measure_stages(options: &Options) -> Result<[f64; 6]> {
    let create_file = || tempfile_in(&options.common.directory);
    let ssd = Arc::new(DelayedStorage {
        file: FileStorage::new(create_file()?, true)?,
        is_failing: AtomicBool::new(false),
        operation_count: AtomicU32::new(0),
    });
    let counter = Box::new(Rpmb::new(CounterFile::new(create_file()?, true)?));
    let platform = Arc::new(SystemPlatform { host: "benchmark".to_owned(), memory: u64::MAX });
    let mut format = FormatOptions::new(
        HeaderSigningKey::random(&*platform),
        options.size,
        Kdf::new(8 << 20, 1)?,
    );
    format.cipher = options.strong;
    let volume = sluicebox_volume::format(ssd.clone(), counter, platform, &format, b"benchmark")?;

    let length = options.size / 8;
    let measure_stage = |index: u64| -> Result<[f64; 2]> {
        ssd.operation_count.store(0, Relaxed);
        let seconds = process::measure_seconds(|| {
            write_and_read(&volume, index * length..(index + 1) * length)
        })?;
        Ok([seconds, ssd.operation_count.load(Relaxed).into()])
    };
    let healthy = measure_stage(0)?;
    ssd.is_failing.store(true, Relaxed);
    let failing = measure_stage(1)?;
    volume.switch(options.fast, ConversionMode::None)?;
    Ok([healthy, failing, measure_stage(2)?].as_flattened().try_into()?)
}

fn write_and_read(region: &Region, bytes: Range<u64>) -> Result<()> {
    let (mut buffer, mut offsets) = (vec![1; REQUEST_SIZE], bytes.step_by(REQUEST_SIZE));
    offsets.clone().try_for_each(|offset| region.write(offset, &mut buffer))?;
    region.flush()?;
    Ok(offsets.try_for_each(|offset| region.read(offset, &mut buffer))?)
}

/// Uncached storage that counts reads, writes and syncs, and delays each while `is_failing` is set.
struct DelayedStorage {
    file: FileStorage,
    is_failing: AtomicBool,
    operation_count: AtomicU32,
}

impl DelayedStorage {
    fn count_and_delay(&self) -> &FileStorage {
        self.operation_count.fetch_add(1, Relaxed);
        if self.is_failing.load(Relaxed) {
            sleep(DELAY);
        }
        &self.file
    }
}

impl Storage for DelayedStorage {
    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.count_and_delay().read(offset, buffer)
    }

    fn try_read(&self, _: u64, _: &mut [u8]) -> bool {
        false
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.count_and_delay().write(offset, bytes)
    }

    fn write_durably(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.count_and_delay().write_durably(offset, bytes)
    }

    fn sync(&self) -> io::Result<()> {
        self.count_and_delay().sync()
    }

    fn length(&self) -> io::Result<u64> {
        self.file.length()
    }

    fn resize(&self, length: u64) -> io::Result<()> {
        self.file.resize(length)
    }

    fn find_next_data(&self, offset: u64) -> io::Result<Option<u64>> {
        self.file.find_next_data(offset)
    }

    fn invalidate_cache(&self, range: Range<u64>) -> io::Result<()> {
        self.file.invalidate_cache(range)
    }

    fn reserve(&self, range: Range<u64>) -> io::Result<bool> {
        self.file.reserve(range)
    }

    fn release(&self, range: Range<u64>) {
        self.file.release(range);
    }

    fn start_writeback(&self) {
        self.file.start_writeback();
    }
}
