//! A rekey replaces every key of a volume.

mod counters;
mod key_recorder;

use std::ops::ControlFlow;
use std::sync::Arc;

use sluicebox_block::Storage;
use sluicebox_sim::{Fault, KeyHolder, Machine, PASSPHRASE, start_rekey};
use sluicebox_volume::{
    Access, ConversionMode, Error, Event, JournalConfig, RekeyProgress, Volume, format,
};

use crate::support::*;
use key_recorder::KeyRecorder;

/// The second region's name, and the range of it that is filled with 2.
const SECOND_REGION: &str = "other";
const SECOND_REGION_DATA: std::ops::Range<u64> = 0..2 * FLAKE;

/// Puts ciphertext in every kind of location of `volume`, which needs at least three nuggets.
fn populate_volume(machine: &Machine, volume: &Volume) {
    let second_region =
        volume.add_region(SECOND_REGION, 2 * NUGGET, parse_cipher("freestyle-fast")).unwrap();
    second_region.add_mirror(parse_cipher("freestyle-fast"), parse_cipher("chacha8")).unwrap();
    finish_background_tasks(volume);
    // The expansion area keeps the expansions of a trimmed nugget.
    for start in [NUGGET, 0] {
        fill_range(&second_region, start..start + SECOND_REGION_DATA.end, 2);
    }
    fill_range(volume, 0..2 * NUGGET + FLAKE, 9);
    for byte in [8, 1] {
        (0..2).for_each(|_| run_checkpoint(volume));
        fill_range(volume, 0..4 * FLAKE, byte);
    }
    trim_range(&second_region, nugget_range(1));
    trim_range(volume, 4 * FLAKE..2 * NUGGET);
    volume.flush().unwrap();
    machine.image.sync().unwrap();
}

#[track_caller]
fn assert_populated(volume: &Volume) {
    assert_filled(volume, 0..4 * FLAKE, 1);
    assert_filled(volume, 4 * FLAKE..2 * NUGGET, 0);
    assert_filled(volume, flake_range(256), 9);
    assert_filled(&volume.region(SECOND_REGION).unwrap(), SECOND_REGION_DATA, 2);
    let (report, status) = (verify_volume(volume), volume.status());
    assert_eq!(
        (report.corrupt.byte_count, report.count_bad_copies(), status.integrity_errors),
        (0, 0, 0)
    );
}

fn create_populated_volume() -> (Machine, Volume) {
    let (machine, volume) = create_volume(3 * NUGGET);
    populate_volume(&machine, &volume);
    (machine, volume)
}

/// Starts a rekey. Returns the seal sequence number below which all ciphertext uses an old key.
fn begin_rekey(machine: &Machine, volume: &Volume) -> u64 {
    start_rekey(volume).unwrap();
    machine.platform.seal_sequence()
}

/// Finishes the rekey, and checks that no ciphertext from before `rekey_sequence` remains. Returns
/// the number of steps.
#[track_caller]
fn finish_rekey(machine: &Machine, volume: &Volume, rekey_sequence: u64) -> usize {
    let steps = (0..).take_while(|_| volume.advance_background_task().unwrap()).count();
    assert_eq!(volume.status().rekey, None);
    assert_eq!(
        machine.platform.find_ciphers_sealed_before(rekey_sequence, &machine.image.snapshot()),
        []
    );
    steps
}

#[test]
fn old_keys_decrypt_no_new_data_and_finally_nothing_in_the_image() {
    for host in ["sparse", "preallocated", "no fallocate"] {
        let (machine, mut options) = (Machine::new(1), Machine::format_options(66 * NUGGET));
        options.journal_config =
            Some(JournalConfig { record_pairs: 200, data_blocks: 512, spare_extents: 4 });
        options.preallocate = host == "preallocated";
        if host == "no fallocate" {
            machine.image.disable_fallocate();
        }
        let (key_recorder, image) =
            (Arc::new(KeyRecorder::new(&machine)), Arc::new(machine.image.clone()));
        let volume =
            format(image, machine.open_counter(), key_recorder.clone(), &options, PASSPHRASE)
                .unwrap();
        populate_volume(&machine, &volume);
        // This leaf parent is never written, and the removed region is not yet trimmed.
        volume.zero(65 * NUGGET, NUGGET, true).unwrap();
        let removed = volume.add_region("removed", NUGGET, parse_cipher("rabbit")).unwrap();
        fill_range(&removed, flake_range(0), 3);
        volume.flush().unwrap();
        removed.remove().unwrap();
        let old_keys = key_recorder.list_keys();
        let decryptable =
            key_recorder.find_decryptable_kinds(&old_keys, &machine.image.snapshot(), 0);
        assert_eq!(
            decryptable,
            ["expansion", "flake", "header", "mirror", "node", "record"],
            "{host}"
        );

        start_rekey(&volume).unwrap();
        let first_new_index = key_recorder.ciphertext_count();
        fill_range(&volume, flake_range(0), 1);
        fill_range(&volume.region(SECOND_REGION).unwrap(), SECOND_REGION_DATA, 2);
        (0..3).for_each(|_| run_checkpoint(&volume));
        let decryptable = key_recorder.find_decryptable_kinds(
            &old_keys,
            &machine.image.snapshot(),
            first_new_index,
        );
        assert_eq!(decryptable, [""; 0], "{host}");

        let events = volume.subscribe();
        finish_background_tasks(&volume);
        assert_eq!(events.try_iter().collect::<Vec<_>>(), [Event::RekeyFinished]);
        assert_eq!(
            key_recorder.find_decryptable_kinds(&old_keys, &machine.image.snapshot(), 0),
            [""; 0],
            "{host}"
        );
        machine.cut_power();
        assert_populated(&reopen_volume(&machine));
    }
}

#[test]
fn saved_header_opens_no_commit_of_a_rekeyed_image() {
    let (machine, volume) = create_populated_volume();
    let headers = machine.read_geometry().unwrap().header_bytes();
    let saved = read_image(&machine, headers[0].clone());
    let rekey_sequence = begin_rekey(&machine, &volume);
    finish_rekey(&machine, &volume, rekey_sequence);
    for copy in headers {
        machine.image.modify_range(copy, |bytes| bytes.copy_from_slice(&saved));
    }
    let error = machine.unlock().unwrap().open_without_counter().err().unwrap();
    assert!(error.to_string().contains("no authentic commit record"), "{error}");
}

#[test]
fn rekey_resumes_after_a_power_cut_at_any_operation() {
    let (machine, volume) = create_populated_volume();
    volume.close().unwrap();
    let (image, counter) = (machine.image.snapshot(), machine.counter.snapshot());
    for operation_count in 0.. {
        machine.image.restore(image.clone());
        machine.counter.restore(counter.clone());
        let volume = reopen_volume(&machine);
        let before = machine.platform.seal_sequence();
        machine.faults.schedule(operation_count, Fault::Stop);
        let has_started = start_rekey(&volume).is_ok();
        while volume.advance_background_task().unwrap_or(false) {}
        let is_cut = machine.faults.is_stopped();
        machine.cut_power();

        let volume = reopen_volume(&machine);
        if has_started || volume.status().rekey.is_some() {
            finish_rekey(&machine, &volume, before);
        }
        assert_populated(&volume);
        assert!(volume.status().regions[1].0.mirror.is_some());
        if !is_cut {
            return assert!(operation_count > 100);
        }
    }
}

#[test]
fn header_change_at_any_step_of_a_rekey_leaves_no_old_ciphertext() {
    let changes: [fn(&Volume); 6] = [
        |volume| start_rekey(volume).unwrap(),
        |volume| drop(volume.destroy_mirror_keys().unwrap()),
        |volume| volume.add_mirror(parse_cipher("hc-256"), parse_cipher("chacha8")).unwrap(),
        |volume| {
            volume
                .region(SECOND_REGION)
                .unwrap()
                .switch(parse_cipher("rabbit"), ConversionMode::All)
                .unwrap()
        },
        |volume| volume.switch(parse_cipher("freestyle-fast"), ConversionMode::None).unwrap(),
        |volume| {
            volume.region(SECOND_REGION).unwrap().remove().unwrap();
            fill_range(
                &volume.add_region(SECOND_REGION, NUGGET, parse_cipher("rabbit")).unwrap(),
                SECOND_REGION_DATA,
                2,
            );
        },
    ];
    let (machine, volume) = create_populated_volume();
    let (image, counter) = (machine.image.snapshot(), machine.counter.snapshot());
    let rekey_sequence = begin_rekey(&machine, &volume);
    for steps in 0..finish_rekey(&machine, &volume, rekey_sequence) - 1 {
        for change in changes {
            machine.image.restore(image.clone());
            machine.counter.restore(counter.clone());
            let volume = reopen_volume(&machine);
            let rekey_sequence = begin_rekey(&machine, &volume);
            (0..steps).for_each(|_| assert!(volume.advance_background_task().unwrap()));
            let events = volume.subscribe();
            change(&volume);
            while !events.try_iter().any(|event| event == Event::RekeyFinished)
                && volume.advance_background_task().unwrap()
            {}
            assert_eq!(
                machine
                    .platform
                    .find_ciphers_sealed_before(rekey_sequence, &machine.image.snapshot()),
                []
            );
            finish_rekey(&machine, &volume, rekey_sequence);
            machine.cut_power();
            assert_populated(&reopen_volume(&machine));
        }
    }
}

#[test]
fn hundreds_of_finished_and_unfinished_rekeys_keep_the_data() {
    let (machine, volume) = create_populated_volume();
    for round in 0..400 {
        let rekey_sequence = begin_rekey(&machine, &volume);
        fill_range(&volume, flake_range(257 + round % 100), 5);
        if round < 100 || round == 399 {
            finish_rekey(&machine, &volume, rekey_sequence);
        }
    }
    machine.cut_power();
    let volume = reopen_volume(&machine);
    assert_populated(&volume);
    assert_filled(&volume, 257 * FLAKE..357 * FLAKE, 5);
}

#[test]
fn unfinished_rekeys_leave_key_generations_for_every_region_and_mirror() {
    let (machine, volume) = create_volume(NUGGET);
    for round in 1..32 {
        let region = volume.add_region(&format!("{round}"), FLAKE, parse_cipher("hc-256")).unwrap();
        fill_range(&region, flake_range(0), round);
        if round <= 12 {
            region.add_mirror(parse_cipher("hc-256"), parse_cipher("chacha8")).unwrap();
        }
        start_rekey(&volume).unwrap();
    }
    volume.close().unwrap();
    let volume = reopen_volume(&machine);
    (0..)
        .zip(volume.regions())
        .for_each(|(byte, region)| assert_filled(&region, flake_range(0), byte));
}

#[test]
fn region_key_works_during_a_rekey_but_only_an_owner_reencrypts() {
    let (machine, volume) = create_populated_volume();
    let tenant = KeyHolder { name: "tenant", region: Some(SECOND_REGION), is_recipient: false };
    tenant.toggle_keyslot(&volume).unwrap();
    let rekey_sequence = begin_rekey(&machine, &volume);
    machine.cut_power();

    let tenant_volume =
        tenant.unlock(&machine).unwrap().open(machine.open_counter(), Access::ReadWrite).unwrap();
    assert_filled(&tenant_volume, SECOND_REGION_DATA, 2);
    fill_range(&tenant_volume, flake_range(0), 2);
    assert!(
        !tenant_volume.advance_background_task().unwrap()
            && tenant_volume.status().rekey.unwrap().done.is_none()
    );
    tenant_volume.close().unwrap();
    let volume = reopen_volume(&machine);
    finish_rekey(&machine, &volume, rekey_sequence);
    assert_populated(&volume);
}

#[test]
fn rekey_keeps_the_cipher_of_each_flake() {
    let (machine, volume) = create_volume(NUGGET);
    for (index, name) in (0..).zip(["salsa20", "freestyle-fast", "rabbit"]) {
        volume.switch(parse_cipher(name), ConversionMode::None).unwrap();
        fill_range(&volume, flake_range(index), 1);
    }
    let (before, rekey_sequence) =
        (volume.status().flakes_by_cipher, begin_rekey(&machine, &volume));
    finish_rekey(&machine, &volume, rekey_sequence);
    assert_eq!(volume.status().flakes_by_cipher, before);
    assert_filled(&volume, 0..3 * FLAKE, 1);
}

#[test]
fn rekey_reports_corruption_preserves_it_and_finishes() {
    let (machine, volume) = create_volume(3 * NUGGET);
    fill_range(&volume, 0..3 * NUGGET, 1);
    volume.close().unwrap();
    let geometry = machine.read_geometry().unwrap();
    flip_bit(&machine, geometry.extent_bytes(0).start + 5 * FLAKE + 100);
    flip_bit(&machine, geometry.leaf_area_bytes(0).start + FLAKE + 100);

    for _ in 0..2 {
        let volume = reopen_volume(&machine);
        let (events, rekey_sequence) = (volume.subscribe(), begin_rekey(&machine, &volume));
        finish_rekey(&machine, &volume, rekey_sequence);
        let error = |bytes| Event::IntegrityError { region: "main".into(), bytes };
        assert_eq!(
            events.try_iter().collect::<Vec<_>>(),
            [error(flake_range(5)), error(nugget_range(1)), Event::RekeyFinished]
        );
        assert_eq!(find_corrupt_ranges(&volume), [flake_range(5), nugget_range(1)]);
        assert_filled(&volume, nugget_range(2), 1);
    }
}

#[test]
fn rekey_repairs_a_corrupt_copy_from_its_mirror() {
    let (machine, volume) = create_volume(NUGGET);
    fill_range(&volume, nugget_range(0), 1);
    volume.add_mirror(volume.status().cipher, parse_cipher("chacha8")).unwrap();
    finish_background_tasks(&volume);
    for extent in [0, 1] {
        let start = machine.read_geometry().unwrap().extent_bytes(extent).start;
        flip_bit(&machine, start + u64::from(extent) * FLAKE);
    }
    let rekey_sequence = begin_rekey(&machine, &volume);
    finish_rekey(&machine, &volume, rekey_sequence);
    let report = verify_volume(&volume);
    assert_eq!((report.corrupt.byte_count, report.count_bad_copies()), (0, 0));
    assert_filled(&volume, nugget_range(0), 1);
}

#[test]
fn rekey_work_depends_on_allocated_data_not_on_volume_size() {
    let steps = [1 << 30, 100 << 40].map(|size| {
        let (machine, volume) = create_volume(size);
        [0, size - FLAKE]
            .into_iter()
            .for_each(|offset| fill_range(&volume, offset..offset + FLAKE, 1));
        volume.close().unwrap();
        let volume = reopen_volume(&machine);
        let rekey_sequence = begin_rekey(&machine, &volume);
        machine.faults.schedule(1000, Fault::Stop);
        finish_rekey(&machine, &volume, rekey_sequence)
    });
    assert!(steps[1] < 2 * steps[0], "{steps:?}");
}

#[test]
fn rekey_progress_counts_allocated_bytes_and_survives_a_reopen() {
    let (machine, volume) = create_volume(100 * NUGGET);
    [3, 50, 99].into_iter().for_each(|index| fill_range(&volume, nugget_range(index), 1));
    start_rekey(&volume).unwrap();
    let progress =
        |done, is_erasing| Some(RekeyProgress { done: Some(done), total: 3 * NUGGET, is_erasing });
    assert_eq!(volume.status().rekey, progress(0, false));
    let stop =
        &mut |done, _| if done > 0 { ControlFlow::Break(()) } else { ControlFlow::Continue(()) };
    assert!(matches!(volume.wait_for_rekey(stop), Err(Error::Interrupted)));
    assert_eq!(volume.status().rekey, progress(NUGGET, false));
    volume.close().unwrap();

    let volume = reopen_volume(&machine);
    assert!(volume.keys().is_rekeying && machine.examine().unwrap().report().summary.is_rekeying);
    let before = machine.platform.keystream_count();
    (0..2).for_each(|_| assert!(volume.advance_background_task().unwrap()));
    assert_eq!(volume.status().rekey, progress(3 * NUGGET, true));
    assert_eq!(machine.platform.keystream_count() - before, 128);
}
