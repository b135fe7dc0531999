//! The engine without NBD, on a file: `cargo bench -p sluicebox-volume`.

use std::fs::File;
use std::sync::Arc;
use std::thread;

use criterion::{BatchSize, Criterion, Throughput, criterion_group, criterion_main};
use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use sluicebox_counter::{CounterFile, Rpmb};
use sluicebox_storage::FileStorage;
use sluicebox_volume::{
    Access, FLAKE_SIZE, FormatOptions, HeaderSigningKey, Image, Kdf, NUGGET_SIZE, SystemPlatform,
    Volume, format,
};

const SIZE: u64 = 256 << 20;
const FLAKE: u64 = FLAKE_SIZE as u64;

/// Returns a fully written volume with a node cache of `cache_bytes`.
fn create_full_volume(cache_bytes: usize) -> Volume {
    let [image, counter] =
        [(); 2].map(|()| tempfile::tempfile_in(env!("CARGO_TARGET_TMPDIR")).unwrap());
    let storage = Arc::new(FileStorage::new(image, true).unwrap());
    let rpmb = |file: &File| {
        Box::new(Rpmb::new(CounterFile::new(file.try_clone().unwrap(), true).unwrap()))
    };
    let platform = Arc::new(SystemPlatform { host: String::new(), memory: 1 << 30 });
    let options = FormatOptions::new(
        HeaderSigningKey::random(&*platform),
        SIZE,
        Kdf::new(1 << 20, 1).unwrap(),
    );
    let volume =
        format(storage.clone(), rpmb(&counter), platform.clone(), &options, b"key").unwrap();
    let mut buffer = vec![1; 1 << 20];
    (0..SIZE).step_by(buffer.len()).for_each(|offset| volume.write(offset, &mut buffer).unwrap());
    volume.close().unwrap();

    let unlocked = Image::read(storage).unwrap().unlock(b"key", platform).unwrap();
    let volume = unlocked.with_cache(cache_bytes).open(rpmb(&counter), Access::ReadWrite).unwrap();
    (0..SIZE).step_by(buffer.len()).for_each(|offset| volume.read(offset, &mut buffer).unwrap());
    volume
}

/// Returns a generator of random offsets that are aligned to `length`.
fn generate_random_offsets(length: u64) -> impl FnMut() -> u64 {
    let mut rng = SmallRng::seed_from_u64(length);
    move || rng.random_range(0..SIZE / length) * length
}

fn bench_data_path(criterion: &mut Criterion) {
    let volume = create_full_volume(64 << 20);
    thread::scope(|scope| {
        scope.spawn(|| volume.run_maintenance());
        let mut group = criterion.benchmark_group("engine");
        for length in [FLAKE, 128 << 10, 1 << 20] {
            let (mut buffer, mut offset) =
                (vec![0; length as usize], generate_random_offsets(length));
            group.throughput(Throughput::Bytes(length));
            group.bench_function(format!("read {length}"), |bench| {
                bench.iter(|| volume.read(offset(), &mut buffer).unwrap())
            });
            group.bench_function(format!("write {length}"), |bench| {
                bench.iter(|| volume.write(offset(), &mut buffer).unwrap())
            });
        }
        group.finish();
        volume.close().unwrap();
    });
}

fn bench_commit(criterion: &mut Criterion) {
    let (volume, mut offset) = (create_full_volume(64 << 20), generate_random_offsets(FLAKE));
    for writes in [1, 32] {
        let mut write =
            || (0..writes).for_each(|_| volume.write(offset(), &mut [0; FLAKE_SIZE]).unwrap());
        criterion.bench_function(&format!("commit/{writes} writes"), |bench| {
            bench.iter_batched(&mut write, |()| volume.flush().unwrap(), BatchSize::PerIteration);
        });
    }
}

fn bench_tree(criterion: &mut Criterion) {
    let mut offset = generate_random_offsets(FLAKE);
    let volume = create_full_volume(64 << 20);
    criterion.bench_function("tree/descend", |bench| {
        bench.iter(|| volume.runs(offset(), FLAKE, 1).unwrap())
    });
    criterion.bench_function("tree/checkpoint one leaf parent", |bench| {
        let change_each_leaf = || {
            (0..64).for_each(|nugget| {
                volume.write(nugget * NUGGET_SIZE, &mut [0; FLAKE_SIZE]).unwrap()
            })
        };
        // Freezing, writing the leaf parent, and committing the roots are one step each.
        let checkpoint = |()| (0..3).for_each(|_| volume.advance_checkpoint().unwrap());
        bench.iter_batched(change_each_leaf, checkpoint, BatchSize::PerIteration);
    });
    let volume = create_full_volume(64 * FLAKE_SIZE);
    criterion.bench_function("tree/read with an uncached leaf", |bench| {
        bench.iter(|| volume.read(offset(), &mut [0; FLAKE_SIZE]).unwrap())
    });
}

criterion_group!(benches, bench_data_path, bench_commit, bench_tree);
criterion_main!(benches);
