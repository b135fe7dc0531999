//! Switching the cipher of an open volume.

use std::ops::ControlFlow;

use sluicebox_cipher::CipherId;
use sluicebox_sim::Machine;
use sluicebox_volume::{ConversionMode, Event, Volume};

use crate::support::*;

fn get_cipher_usage(volume: &Volume) -> Vec<(&'static str, u64)> {
    volume
        .status()
        .flakes_by_cipher
        .into_iter()
        .map(|(cipher, flakes)| (cipher.name(), flakes))
        .collect()
}

fn create_salsa_volume(
    nugget_count: u64,
    prepare: impl FnOnce(&Machine, &mut sluicebox_volume::FormatOptions),
) -> (Machine, Volume) {
    let (machine, mut options) =
        (Machine::new(nugget_count), Machine::format_options(nugget_count * NUGGET));
    options.cipher = parse_cipher("salsa20");
    prepare(&machine, &mut options);
    let volume = machine.format(&options).unwrap();
    fill_range(&volume, 0..volume.size(), 1);
    (machine, volume)
}

#[test]
fn nugget_with_flakes_of_every_cipher_survives_a_crash() {
    let (machine, volume) = create_volume(NUGGET);
    let flakes = |index: u64| 7 * index * FLAKE..7 * (index + 1) * FLAKE;
    for (index, cipher) in (0..).zip(CipherId::all()) {
        volume.switch(cipher, ConversionMode::None).unwrap();
        fill_range(&volume, flakes(index), index as u8 + 1);
    }
    volume.flush().unwrap();
    machine.cut_power();
    let volume = reopen_volume(&machine);
    assert!(!volume.advance_background_task().unwrap());
    assert_eq!(
        volume.status().flakes_by_cipher,
        Vec::from_iter(CipherId::all().map(|cipher| (cipher, 7)))
    );
    (0..17).for_each(|index| assert_filled(&volume, flakes(index), index as u8 + 1));
}

#[test]
fn full_conversion_leaves_no_old_ciphertext_on_any_kind_of_host() {
    for host in ["sparse", "preallocated", "no fallocate"] {
        let (machine, volume) = create_salsa_volume(6, |machine, options| match host {
            "preallocated" => options.preallocate = true,
            "no fallocate" => machine.image.disable_fallocate(),
            _ => {}
        });
        fill_range(&volume, nugget_range(1), 2);
        fill_range(&volume, flake_range(3), 3);
        trim_range(&volume, 2 * NUGGET + FLAKE..4 * NUGGET);
        let events = volume.subscribe();
        volume.switch(parse_cipher("chacha12"), ConversionMode::All).unwrap();
        // This nugget needs no conversion, but its trimmed flakes still contain old ciphertext.
        fill_range(&volume, flake_range(256), 1);
        volume.wait_for_conversion(&volume, &mut |_, _| ControlFlow::Continue(())).unwrap();

        assert_eq!(
            events.try_recv(),
            Ok(Event::SwitchFinished { region: "main".into(), cipher: parse_cipher("chacha12") })
        );
        assert!(
            !machine
                .platform
                .find_ciphers(&machine.image.snapshot())
                .contains(&parse_cipher("salsa20")),
            "{host}"
        );
        assert_eq!(get_cipher_usage(&volume), [("chacha12", 4 * 128 + 1)]);
        assert_filled(&volume, flake_range(3), 3);
        assert_filled(&volume, nugget_range(1), 2);
    }
}

#[test]
fn switching_back_during_a_conversion_reconverts_the_converted_nuggets() {
    let (machine, volume) = create_salsa_volume(4, |_, _| {});
    volume.switch(parse_cipher("rabbit"), ConversionMode::All).unwrap();
    (0..2).for_each(|_| assert!(volume.advance_background_task().unwrap()));
    assert_eq!(volume.status().regions[0].1, 2 * NUGGET);
    volume.switch(parse_cipher("salsa20"), ConversionMode::All).unwrap();
    volume.advance_background_task().unwrap();
    volume.close().unwrap();

    let volume = reopen_volume(&machine);
    finish_background_tasks(&volume);
    assert_eq!(get_cipher_usage(&volume), [("salsa20", 4 * 128)]);
    assert_eq!(volume.status().regions[0].0.convert, ConversionMode::None);
}

#[test]
fn convert_on_read_converts_the_read_nugget_and_its_lookahead() {
    let (_machine, volume) = create_salsa_volume(8, |_, _| {});
    volume.switch(parse_cipher("rabbit"), ConversionMode::Reads { ahead: 2 }).unwrap();
    assert!(!volume.advance_background_task().unwrap());
    assert_filled(&volume, flake_range(130), 1);
    assert_filled(&volume, flake_range(7 * 128), 1);
    finish_background_tasks(&volume);
    assert_eq!(get_cipher_usage(&volume), [("salsa20", 4 * 128), ("rabbit", 4 * 128)]);
}

#[test]
fn conversion_reports_a_corrupt_flake_preserves_it_and_finishes() {
    let (machine, volume) = create_salsa_volume(2, |_, _| {});
    flip_bit(&machine, machine.read_geometry().unwrap().extent_bytes(0).start + 5 * FLAKE);
    let events = volume.subscribe();
    volume.switch(parse_cipher("rabbit"), ConversionMode::All).unwrap();
    finish_background_tasks(&volume);
    assert_eq!(
        events.try_recv(),
        Ok(Event::IntegrityError { region: "main".into(), bytes: flake_range(5) })
    );
    assert_eq!(get_cipher_usage(&volume), [("rabbit", 256)]);
    assert_eq!(find_corrupt_ranges(&volume), [flake_range(5)]);
}

#[test]
fn expansions_are_stored_twice_and_freed_when_no_cipher_needs_them() {
    let (machine, volume) = create_volume(2 * NUGGET);
    let initial_allocation = machine.image.allocated_bytes();
    volume.switch(parse_cipher("freestyle-fast"), ConversionMode::None).unwrap();
    fill_range(&volume, nugget_range(0), 1);
    volume.close().unwrap();
    // The nugget is in extent 0, and the two copies of its expansion area are in extents 1 and 2.
    for extent in [1, 2] {
        flip_bit(&machine, machine.read_geometry().unwrap().extent_bytes(extent).start);
        let volume = reopen_volume(&machine);
        assert_filled(&volume, nugget_range(0), 1);
        assert_eq!(
            [verify_volume(&volume).count_bad_copies(), verify_volume(&volume).count_bad_copies()],
            [1, 0]
        );
        (0..6).for_each(|_| volume.advance_checkpoint().unwrap());
    }

    let volume = reopen_volume(&machine);
    volume.switch(parse_cipher("rabbit"), ConversionMode::All).unwrap();
    finish_background_tasks(&volume);
    volume.close().unwrap();
    assert_filled(&volume, nugget_range(0), 1);
    // One extent, one leaf area and one node area.
    assert_eq!(machine.image.allocated_bytes(), initial_allocation + 3 * NUGGET);
}

#[test]
fn continuous_reads_do_not_starve_the_conversion_of_another_region() {
    let (_machine, volume) = create_salsa_volume(1, |_, _| {});
    let other = volume.add_region("other", NUGGET, parse_cipher("salsa20")).unwrap();
    fill_range(&other, nugget_range(0), 1);
    volume.switch(parse_cipher("rabbit"), ConversionMode::Reads { ahead: 0 }).unwrap();
    other.switch(parse_cipher("rabbit"), ConversionMode::All).unwrap();
    for _ in 0..100 {
        assert_filled(&volume, flake_range(0), 1);
        volume.advance_background_task().unwrap();
    }
    assert!(!volume.status().regions[1].0.has_background_task);
}
