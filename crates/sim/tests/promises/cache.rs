//! The page cache usage of a scan of the whole volume.

use std::ops::ControlFlow::Continue;
use std::sync::Arc;

use sluicebox_sim::{Disk, Machine};
use sluicebox_volume::{BackupKind, ConversionMode, Volume};

use crate::support::*;

const NUGGET_COUNT: u64 = 64;

/// Returns how much `scan` adds to the cache, in nuggets, on a full volume that was just opened.
fn measure_cache_growth(scan: impl Fn(&Machine, &Volume)) -> u64 {
    let (machine, volume) = create_volume(NUGGET_COUNT * NUGGET);
    fill_range(&volume, 0..volume.size(), 1);
    volume.close().unwrap();
    let volume = reopen_volume(&machine);
    let before = machine.image.cached_bytes();
    scan(&machine, &volume);
    let added = machine.image.cached_bytes().saturating_sub(before);
    assert_filled(&volume, 0..volume.size(), 1);
    added / NUGGET
}

fn export_volume(_: &Machine, volume: &Volume) {
    let mut bytes = vec![0; volume.size() as usize];
    volume.read_and_evict(0, &mut bytes).unwrap();
    assert!(bytes.iter().all(|&byte| byte == 1));
}

fn verify_all(_: &Machine, volume: &Volume) {
    assert_eq!(verify_volume(volume).checked, volume.size());
}

fn back_up_volume(machine: &Machine, volume: &Volume) {
    let destination = Arc::new(Disk::new(machine.faults.clone(), 7));
    let backup = volume.begin_backup(destination, BackupKind::Full).unwrap();
    assert_eq!(backup.finish(&mut |_, _| Continue(())).unwrap().copied, volume.size());
}

fn convert_volume(_: &Machine, volume: &Volume) {
    volume.switch(parse_cipher("chacha20-poly1305"), ConversionMode::All).unwrap();
    finish_background_tasks(volume);
}

const SCANS: [fn(&Machine, &Volume); 4] =
    [export_volume, verify_all, back_up_volume, convert_volume];

#[test]
fn scan_of_an_idle_volume_evicts_what_it_reads() {
    let cached_nuggets = SCANS.map(measure_cache_growth);
    assert!(
        cached_nuggets.iter().all(|&nuggets| nuggets <= NUGGET_COUNT / 4),
        "{cached_nuggets:?}"
    );
}

#[test]
fn scan_after_client_io_does_not_evict() {
    let cached_nuggets = SCANS.map(|scan| {
        measure_cache_growth(|machine, volume| {
            assert_filled(volume, flake_range(0), 1);
            scan(machine, volume);
        })
    });
    assert!(
        cached_nuggets.iter().all(|&nuggets| nuggets >= NUGGET_COUNT * 3 / 4),
        "{cached_nuggets:?}"
    );
}
