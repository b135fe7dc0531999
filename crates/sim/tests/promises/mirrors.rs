//! Mirrors: a fast and a strong copy of a region, and the destruction of the fast copy's key.

use std::sync::mpsc;
use std::thread;
use std::time::Duration;

use sluicebox_sim::{DiskAccess, HostSpace, Machine, Snapshot};
use sluicebox_volume::{Access, Event, Volume};

use crate::support::*;

/// Returns a volume of one nugget filled with 1. Extent 0 has the strong copy, and extent 1 the
/// fast copy.
fn create_mirrored_volume() -> (Machine, Volume) {
    let (machine, volume) = create_volume(NUGGET);
    volume.switch(parse_cipher("hc-256"), sluicebox_volume::ConversionMode::None).unwrap();
    fill_range(&volume, nugget_range(0), 1);
    let events = volume.subscribe();
    volume.add_mirror(parse_cipher("hc-256"), parse_cipher("chacha8")).unwrap();
    finish_background_tasks(&volume);
    assert_eq!(events.try_recv(), Ok(Event::MirrorBuilt { region: "main".into() }));
    (machine, volume)
}

fn get_mirror_cipher(volume: &Volume) -> Option<&'static str> {
    volume.status().regions[0].0.mirror.map(|(cipher, _)| cipher.name())
}

#[test]
fn reads_use_the_fast_copy_and_each_copy_is_repaired_from_the_other() {
    let (machine, volume) = create_mirrored_volume();
    corrupt_flake(&machine, 0, 3);
    assert_filled(&volume, nugget_range(0), 1);
    assert_eq!(volume.status().integrity_errors, 0);
    assert_eq!(
        [verify_volume(&volume).count_bad_copies(), verify_volume(&volume).count_bad_copies()],
        [1, 0]
    );

    corrupt_flake(&machine, 1, 4);
    assert_filled(&volume, nugget_range(0), 1);
    assert_eq!(volume.status().integrity_errors, 2);
    assert_eq!(verify_volume(&volume).count_bad_copies(), 0);

    [0, 1].into_iter().for_each(|extent| corrupt_flake(&machine, extent, 5));
    assert_corrupt(&volume, flake_range(5));
    assert_filled(&volume, flake_range(6), 1);
}

#[test]
fn flake_corrupted_before_the_mirror_build_never_reads_as_zeros() {
    let (machine, volume) = create_volume(NUGGET);
    fill_range(&volume, nugget_range(0), 1);
    corrupt_flake(&machine, 0, 3);
    volume.add_mirror(volume.status().cipher, parse_cipher("chacha8")).unwrap();
    assert_corrupt(&volume, flake_range(3));
    finish_background_tasks(&volume);
    assert_corrupt(&volume, flake_range(3));
    assert_eq!(find_corrupt_ranges(&volume), [flake_range(3)]);
}

#[test]
fn destroying_mirror_keys_erases_the_share_and_disables_the_fast_copy_of_older_images() {
    let (machine, volume) = create_mirrored_volume();
    let (earlier, counter) = (machine.image.snapshot(), machine.counter.snapshot());
    let share = machine
        .examine()
        .and_then(|it| Ok(machine.open_counter().read(it.counter_keys()[0])?))
        .unwrap()
        .unwrap()
        .data[68..100]
        .to_vec();
    let contains_share =
        |counter: &Snapshot| counter.blocks().any(|block| block.windows(32).any(|it| it == share));
    assert!(contains_share(&counter) && !contains_share(&earlier));

    assert_eq!(volume.destroy_mirror_keys().unwrap(), ["main"]);
    assert!(!contains_share(&machine.counter.snapshot()));
    assert_filled(&volume, nugget_range(0), 1);
    finish_background_tasks(&volume);
    assert_eq!(volume.status().flakes_by_cipher, [(parse_cipher("hc-256"), 128)]);

    machine.image.restore(earlier);
    corrupt_flake(&machine, 0, 3);
    assert_corrupt(&machine.adopt().unwrap(), flake_range(3));
}

#[test]
fn read_that_races_mirror_key_destruction_retries_from_the_strong_copy() {
    let (machine, volume) = create_mirrored_volume();
    let volume = std::sync::Arc::new(volume);
    let racing_volume = volume.clone();
    let destroy_keys = move || {
        racing_volume.destroy_mirror_keys().unwrap();
        finish_background_tasks(&racing_volume);
    };
    machine.image.set_hook(DiskAccess::Read, destroy_keys);
    assert_filled(&volume, nugget_range(0), 1);
    assert_eq!((get_mirror_cipher(&volume), volume.status().integrity_errors), (None, 0));
}

#[test]
fn mirror_survives_a_crash_and_a_lost_counter_loses_only_the_mirror() {
    let (machine, volume) = create_mirrored_volume();
    fill_range(&volume, flake_range(0), 2);
    volume.flush().unwrap();
    machine.cut_power();
    assert_eq!(get_mirror_cipher(&machine.open(Access::ReadOnly).unwrap()), Some("chacha8"));
    assert_filled(&machine.unlock().unwrap().open_without_counter().unwrap(), flake_range(0), 2);

    machine.counter.restore(Snapshot::default());
    assert!(machine.examine().unwrap().report().losses.is_empty());
    let volume = machine.adopt().unwrap();
    assert_eq!((get_mirror_cipher(&volume), verify_volume(&volume).corrupt.byte_count), (None, 0));
    assert_filled(&volume, flake_range(0), 2);
}

#[test]
fn mirror_key_is_destroyed_even_if_the_image_is_unwritable() {
    let (machine, volume) = create_mirrored_volume();
    machine.image.set_host_space(HostSpace::Unwritable);
    assert_eq!(volume.destroy_mirror_keys().unwrap(), ["main"]);
    assert_filled(&volume, nugget_range(0), 1);
    machine.cut_power();
    assert_eq!(get_mirror_cipher(&machine.open(Access::ReadOnly).unwrap()), None);
}

#[test]
fn adding_a_mirror_converts_old_ciphertext_in_the_strong_copy() {
    let (_machine, volume) = create_volume(NUGGET);
    fill_range(&volume, nugget_range(0), 1);
    volume.switch(parse_cipher("hc-256"), sluicebox_volume::ConversionMode::None).unwrap();
    volume.add_mirror(parse_cipher("hc-256"), parse_cipher("chacha8")).unwrap();
    finish_background_tasks(&volume);
    assert_eq!(
        volume.status().flakes_by_cipher,
        [(parse_cipher("chacha8"), 128), (parse_cipher("hc-256"), 128)]
    );
}

#[test]
fn unreadable_block_in_the_strong_copy_does_not_fail_a_partial_write() {
    let (machine, volume) = create_mirrored_volume();
    let start = machine.read_geometry().unwrap().extent_bytes(0).start;
    machine.image.mark_unreadable(start..start + 512);
    fill_range(&volume, 10..20, 2);
    assert_filled(&volume, 0..10, 1);
}

#[test]
fn mirror_key_is_destroyed_while_a_commit_hangs_on_the_image() {
    let (machine, volume) = create_mirrored_volume();
    let (entered_sender, entered_receiver) = mpsc::channel();
    let (release_sender, release_receiver) = mpsc::channel::<()>();
    let block_sync = move || {
        entered_sender.send(()).map(|()| release_receiver.recv().unwrap_err()).map(drop).unwrap()
    };
    fill_range(&volume, flake_range(0), 2);
    let get_count = || volume.status().counter.unwrap();
    let before = get_count();
    machine.image.set_hook(DiskAccess::Sync, block_sync);
    let (image, counter) = thread::scope(|scope| {
        scope.spawn(|| volume.flush().unwrap());
        entered_receiver.recv().unwrap();
        scope.spawn(|| volume.destroy_mirror_keys().unwrap());
        let is_destroyed = (0..60_000).any(|_| {
            thread::sleep(Duration::from_millis(1));
            get_count() == before + 2
        });
        let snapshots = (machine.image.snapshot(), machine.counter.snapshot());
        drop(release_sender);
        assert!(is_destroyed);
        snapshots
    });
    machine.image.restore(image);
    machine.counter.restore(counter);
    let volume = reopen_volume(&machine);
    assert_eq!(get_mirror_cipher(&volume), None);
    assert_filled(&volume, flake_range(1), 1);
}
