//! The engine's synchronization, under thread schedules that shuttle generates from a seed.
//!
//! Threads can switch at every lock and every disk access. A deadlock fails the test. A failure
//! prints a schedule that `shuttle::replay` reproduces.
//!
//! ```sh
//! RUSTFLAGS='--cfg shuttle' cargo test --profile shuttle -p sluicebox-interleave
//! ```

#![cfg(shuttle)]

use std::ops::Range;

use sluicebox_cipher::CipherId;
use sluicebox_interleave::shuttle::scheduler::{PctScheduler, RandomScheduler};
use sluicebox_interleave::shuttle::{Config, FailurePersistence, Runner, thread};
use sluicebox_sim::test_utils::*;
use sluicebox_sim::{Fault, Machine};
use sluicebox_volume::{Access, ConversionMode, JournalConfig, Volume};

const SEED: u64 = 1;
/// Random schedules switch threads often. PCT (probabilistic concurrency testing) schedules suspend
/// one thread while the others run for a long time.
const RANDOM_SCHEDULES: usize = 100;
const PCT_SCHEDULES: usize = 400;
const PCT_DEPTH: usize = 5;

/// Runs `scenario` under each schedule, on a new volume of two nuggets whose first two flakes are
/// filled with 1.
fn explore_schedules(scenario: fn(&Machine, Volume)) {
    let run = move || {
        let machine = Machine::new(SEED);
        let mut options = Machine::format_options(2 * NUGGET);
        options.journal_config = Some(JournalConfig { record_pairs: 24, ..JournalConfig::MIN });
        let volume = machine.format(&options).unwrap();
        fill_range(&volume, 0..2 * FLAKE, 1);
        run_checkpoint(&volume);
        scenario(&machine, volume);
    };
    let mut config = Config::new();
    config.stack_size = 1 << 20;
    config.failure_persistence = FailurePersistence::Print;
    Runner::new(RandomScheduler::new_from_seed(SEED, RANDOM_SCHEDULES), config.clone()).run(run);
    Runner::new(PctScheduler::new_from_seed(SEED, PCT_DEPTH, PCT_SCHEDULES), config).run(run);
}

fn run_concurrently(threads: &[&(dyn Fn() + Sync)]) {
    thread::scope(|scope| threads.iter().for_each(|&work| drop(scope.spawn(work))));
}

/// Reads `range`, asserts that all its bytes are equal, and returns that value.
fn read_uniform_byte(volume: &Volume, range: Range<u64>) -> u8 {
    let bytes = read_range(volume, range).unwrap();
    assert!(bytes.iter().all(|&byte| byte == bytes[0]), "a flake is torn");
    bytes[0]
}

/// Asserts that the volume has `contents` and no integrity errors, both now and after a flush and a
/// power cut.
fn assert_durable(machine: &Machine, volume: &Volume, contents: &[(Range<u64>, u8)]) {
    let check = |volume: &Volume| {
        contents.iter().for_each(|(range, byte)| assert_filled(volume, range.clone(), *byte));
        assert_eq!(volume.status().integrity_errors, 0);
    };
    check(volume);
    volume.flush().unwrap();
    machine.cut_power();
    check(&machine.open(Access::ReadOnly).unwrap());
}

#[test]
fn reads_racing_overwrites_and_checkpoints_are_monotonic_and_authentic() {
    explore_schedules(|machine, volume| {
        let overwrite = || {
            for byte in [2, 3] {
                fill_range(&volume, flake_range(0), byte);
                run_checkpoint(&volume);
            }
        };
        let read_concurrently = || {
            let values = [(); 3].map(|()| read_uniform_byte(&volume, flake_range(0)));
            assert!(values.is_sorted() && values[0] >= 1, "{values:?}");
        };
        run_concurrently(&[&overwrite, &read_concurrently, &read_concurrently]);
        assert_durable(machine, &volume, &[(flake_range(0), 3), (flake_range(1), 1)]);
    });
}

#[test]
fn flush_that_joins_a_group_commit_covers_every_earlier_write() {
    explore_schedules(|machine, volume| {
        let write_and_flush = |byte| {
            // These fail after the power cut.
            let _ = try_fill_range(&volume, flake_range(128), byte).and_then(|()| volume.flush());
        };
        let flush_and_lose_power = || {
            fill_range(&volume, flake_range(0), 2);
            // A flush starts with an atomic load, which is not a scheduling point.
            thread::sleep(std::time::Duration::ZERO);
            volume.flush().unwrap();
            machine.faults.schedule(0, Fault::Stop);
        };
        run_concurrently(&[&flush_and_lose_power, &|| write_and_flush(3), &|| write_and_flush(4)]);
        machine.cut_power();
        let volume = machine.open(Access::ReadOnly).unwrap();
        assert_filled(&volume, flake_range(0), 2);
        assert!([0, 3, 4].contains(&read_uniform_byte(&volume, flake_range(128))));
    });
}

#[test]
fn concurrent_partial_writes_to_one_flake_are_both_applied() {
    explore_schedules(|machine, volume| {
        run_concurrently(&[
            &|| fill_range(&volume, 10..20, 2),
            &|| fill_range(&volume, 20..700, 3),
            &|| run_checkpoint(&volume),
        ]);
        assert_durable(machine, &volume, &[(0..10, 1), (10..20, 2), (20..700, 3), (700..FLAKE, 1)]);
    });
}

#[test]
fn writes_and_trims_racing_a_layer_freeze_are_atomic() {
    explore_schedules(|machine, volume| {
        fill_range(&volume, 0..3 * FLAKE, 2);
        let change = || {
            fill_range(&volume, flake_range(0), 3);
            trim_range(&volume, flake_range(1));
            fill_range(&volume, flake_range(3), 4);
        };
        run_concurrently(&[&change, &|| run_checkpoint(&volume)]);
        run_checkpoint(&volume);
        assert_durable(
            machine,
            &volume,
            &[(flake_range(0), 3), (flake_range(1), 0), (flake_range(2), 2), (flake_range(3), 4)],
        );
    });
}

#[test]
fn extent_reuse_is_safe_from_write_back_and_reads_of_its_previous_nugget() {
    explore_schedules(|machine, volume| {
        fill_range(&volume, flake_range(0), 2);
        let reuse = || {
            trim_range(&volume, nugget_range(0));
            volume.flush().unwrap();
            fill_range(&volume, flake_range(128), 3);
        };
        let read_concurrently =
            || assert!([2, 0].contains(&read_uniform_byte(&volume, flake_range(0))));
        run_concurrently(&[&reuse, &read_concurrently, &|| run_checkpoint(&volume)]);
        assert_durable(machine, &volume, &[(0..2 * FLAKE, 0), (flake_range(128), 3)]);
    });
}

/// Runs `change` concurrently with a write and a read of one nugget.
fn race_with_client_io(machine: &Machine, volume: &Volume, change: &(dyn Fn() + Sync)) {
    let write = || {
        fill_range(volume, flake_range(0), 2);
        assert_filled(volume, flake_range(0), 2);
    };
    run_concurrently(&[change, &write, &|| assert_filled(volume, flake_range(1), 1)]);
    assert_durable(machine, volume, &[(flake_range(0), 2), (flake_range(1), 1)]);
}

#[test]
fn cipher_switch_and_conversion_lose_no_write_and_fail_no_read() {
    explore_schedules(|machine, volume| {
        let cipher = "chacha8".parse().unwrap();
        race_with_client_io(machine, &volume, &|| {
            volume.switch(cipher, ConversionMode::All).unwrap();
            volume.advance_background_task().unwrap();
        });
    });
}

#[test]
fn mirror_key_destruction_loses_no_write_and_fails_no_read() {
    explore_schedules(|machine, volume| {
        volume.add_mirror(volume.status().cipher, CipherId::CHACHA20_POLY1305).unwrap();
        finish_background_tasks(&volume);
        race_with_client_io(machine, &volume, &|| {
            volume.destroy_mirror_keys().unwrap();
            finish_background_tasks(&volume);
        });
    });
}

#[test]
fn redundant_concurrent_trim_is_visible_to_reads_and_in_the_version() {
    explore_schedules(|_, volume| {
        volume.add_mirror(volume.status().cipher, CipherId::CHACHA20_POLY1305).unwrap();
        finish_background_tasks(&volume);
        let before = volume.version();
        let trim_and_read = || {
            trim_range(&volume, nugget_range(0));
            assert_ne!(volume.version(), before);
            assert_filled(&volume, flake_range(0), 0);
        };
        run_concurrently(&[&trim_and_read, &trim_and_read]);
    });
}
