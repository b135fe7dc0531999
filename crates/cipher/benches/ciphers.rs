//! Seals and opens batches of 1 flake and of 32 flakes (128 KiB) with each cipher.

use std::time::{Duration, Instant};

use criterion::{BenchmarkId, Criterion, SamplingMode, Throughput};
use sluicebox_cipher::{CipherId, Key, MAX_EXPANSION, Message, Tag};

const FLAKE_SIZE: usize = 4096;
const KEY: Key = [7; 32];

fn bench_cipher(criterion: &mut Criterion, id: CipherId, flake_count: usize) {
    let (mut texts, mut expansions) =
        (vec![0; flake_count * FLAKE_SIZE], vec![[0; MAX_EXPANSION]; flake_count]);
    let mut batch: Vec<_> = (texts.chunks_mut(FLAKE_SIZE).zip(&mut expansions))
        .map(|(text, expansion)| {
            let expansion = &mut expansion[..id.expansion()];
            Message { count: 0, address: 0, text, expansion, tag: Tag::default() }
        })
        .collect();
    // Freestyle's work depends on the count, so each message gets a new one.
    let mut counts = (0..=u32::MAX).cycle();
    let mut seal = |batch: &mut [Message<'_>]| {
        batch.iter_mut().zip(&mut counts).for_each(|(message, count)| message.count = count);
        id.cipher().seal(&KEY, batch);
    };

    let mut group = criterion.benchmark_group(id.name());
    group.throughput(Throughput::BytesDecimal((flake_count * FLAKE_SIZE) as u64));
    group.sampling_mode(SamplingMode::Flat);
    group.bench_function(BenchmarkId::new("seal", flake_count), |b| b.iter(|| seal(&mut batch)));
    group.bench_function(BenchmarkId::new("open", flake_count), |b| {
        b.iter_custom(|iterations| {
            let time_opening = |_| {
                seal(&mut batch);
                let start = Instant::now();
                assert!(id.cipher().open(&KEY, &mut batch).is_empty());
                start.elapsed()
            };
            (0..iterations).map(time_opening).sum()
        });
    });
}

fn main() {
    let mut criterion = Criterion::default()
        .warm_up_time(Duration::from_millis(50))
        .measurement_time(Duration::from_millis(200))
        .sample_size(20)
        .nresamples(2000)
        .configure_from_args();
    for id in CipherId::all() {
        for flake_count in [1, 32] {
            bench_cipher(&mut criterion, id, flake_count);
        }
    }
    criterion.final_summary();
}
