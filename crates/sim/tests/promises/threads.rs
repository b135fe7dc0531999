//! Real threads, with commits and checkpoints running in the background.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;

use rand::rngs::Xoshiro256PlusPlus;
use rand::{RngExt, SeedableRng};
use sluicebox_volume::{ConversionMode, Volume};

use crate::support::*;

/// Runs `clients` concurrently with maintenance, background tasks and verification, and closes the
/// volume.
fn run_with_background_threads<T>(volume: &Volume, clients: impl FnOnce() -> T) -> T {
    let is_done = AtomicBool::new(false);
    thread::scope(|scope| {
        scope.spawn(|| volume.run_maintenance());
        scope.spawn(|| volume.run_background_tasks());
        scope.spawn(|| {
            while !is_done.load(SeqCst) {
                let report = verify_volume(volume);
                assert_eq!((report.corrupt.byte_count, report.count_bad_copies()), (0, 0));
            }
        });
        let result = std::panic::catch_unwind(std::panic::AssertUnwindSafe(clients));
        is_done.store(true, SeqCst);
        volume.close().unwrap();
        result.unwrap()
    })
}

/// Issues random requests within `area`, and checks each read against the expected contents, which
/// it returns.
fn run_client(volume: &Volume, area: std::ops::Range<u64>) -> Vec<u8> {
    let mut rng = Xoshiro256PlusPlus::seed_from_u64(area.start);
    let mut expected = vec![0; (area.end - area.start) as usize];
    for _ in 0..2500 {
        let start = if rng.random_bool(0.1) { area.start } else { rng.random_range(area.clone()) };
        let max_length = if rng.random_bool(0.1) { 3 * NUGGET } else { 3 * FLAKE };
        let range = start..area.end.min(start + rng.random_range(1..max_length));
        let expected_part =
            &mut expected[(range.start - area.start) as usize..(range.end - area.start) as usize];
        match rng.random_range(0..10) {
            0..4 => {
                expected_part.fill(rng.random());
                fill_range(volume, range, expected_part[0]);
            }
            4 => {
                expected_part.fill(0);
                trim_range(volume, range);
            }
            5 => volume.flush().unwrap(),
            _ => assert!(
                read_range(volume, range).unwrap() == expected_part,
                "a read does not match the latest write"
            ),
        }
    }
    expected
}

#[test]
fn clients_sharing_flakes_and_nuggets_each_read_their_latest_writes() {
    const AREA_SIZE: u64 = 2 * NUGGET + 1000;
    let (machine, volume) = create_volume(9 * NUGGET);
    let expected = run_with_background_threads(&volume, || {
        thread::scope(|scope| {
            let volume = &volume;
            let clients: Vec<_> = (0..4)
                .map(|index| {
                    scope.spawn(move || {
                        run_client(volume, index * AREA_SIZE..(index + 1) * AREA_SIZE)
                    })
                })
                .collect();
            clients.into_iter().flat_map(|client| client.join().unwrap()).collect::<Vec<_>>()
        })
    });
    assert_eq!(volume.status().integrity_errors, 0);
    machine.cut_power();
    assert!(read_range(&reopen_volume(&machine), 0..4 * AREA_SIZE).unwrap() == expected);
}

#[test]
fn cipher_switches_and_mirror_changes_are_invisible_to_clients() {
    let (machine, volume) = create_volume(5 * NUGGET);
    let ciphers = ["chacha20-poly1305", "aes-256-gcm", "aegis-256x"].map(parse_cipher);
    let expected = run_with_background_threads(&volume, || {
        thread::scope(|scope| {
            let volume = &volume;
            let clients = [0..2 * NUGGET + 9, 2 * NUGGET + 9..5 * NUGGET]
                .map(|area| scope.spawn(move || run_client(volume, area)));
            for round in (0..).take_while(|_| clients.iter().any(|client| !client.is_finished())) {
                volume
                    .switch(
                        ciphers[round % 3],
                        [ConversionMode::All, ConversionMode::Reads { ahead: 1 }][round % 2],
                    )
                    .unwrap();
                volume.add_mirror(ciphers[round % 3], ciphers[(round + 1) % 3]).unwrap();
                (0..round % 40)
                    .try_for_each(|_| volume.advance_background_task().map(drop))
                    .unwrap();
                volume.destroy_mirror_keys().unwrap();
                while volume.advance_background_task().unwrap() && round % 2 == 0 {}
            }
            clients.map(|client| client.join().unwrap()).concat()
        })
    });
    assert_eq!(volume.status().integrity_errors, 0);
    assert!(read_range(&reopen_volume(&machine), 0..5 * NUGGET).unwrap() == expected);
}

#[test]
fn concurrent_partial_writes_to_one_flake_are_all_applied() {
    let (_machine, volume) = create_volume(NUGGET);
    run_with_background_threads(&volume, || {
        thread::scope(|scope| {
            for thread_index in 0..8 {
                let volume = &volume;
                scope.spawn(move || {
                    (thread_index..FLAKE)
                        .step_by(8)
                        .for_each(|offset| fill_range(volume, offset..offset + 1, 7))
                });
            }
        });
    });
    assert_filled(&volume, flake_range(0), 7);
}

#[test]
fn reads_of_a_changing_flake_are_monotonic() {
    let (_machine, volume) = create_volume(NUGGET);
    run_with_background_threads(&volume, || {
        thread::scope(|scope| {
            let writer = scope.spawn(|| {
                (1..=255).for_each(|byte| {
                    (0..8).for_each(|round| fill_range(&volume, 0..NUGGET >> round, byte))
                })
            });
            let mut latest = 0;
            while !writer.is_finished() {
                let bytes = read_range(&volume, flake_range(0)).unwrap();
                assert!(bytes[0] >= latest && bytes.iter().all(|&byte| byte == bytes[0]));
                latest = bytes[0];
            }
        });
    });
    assert_eq!(volume.status().integrity_errors, 0);
}
