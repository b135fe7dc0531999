//! Regions: several block devices in one volume.

use sluicebox_sim::{HostSpace, Machine};
use sluicebox_volume::{ConversionMode, Error, MAX_SIZE};

use crate::support::*;

#[test]
fn regions_have_separate_data_and_ciphers() {
    let (machine, volume) = create_volume(NUGGET);
    let secrets = volume.add_region("Secrets é", 3 * NUGGET, parse_cipher("hc-256")).unwrap();
    fill_range(&volume, nugget_range(0), 1);
    fill_range(&secrets, 0..3 * NUGGET, 2);
    secrets.switch(parse_cipher("rabbit"), ConversionMode::All).unwrap();
    finish_background_tasks(&volume);
    machine.cut_power();

    let volume = reopen_volume(&machine);
    assert_filled(&volume, nugget_range(0), 1);
    assert_filled(&volume.region("sECRETS É").unwrap(), 0..3 * NUGGET, 2);
    assert_eq!(
        volume.status().flakes_by_cipher,
        [(volume.status().cipher, 128), (parse_cipher("rabbit"), 384)]
    );
}

#[test]
fn removed_region_is_inaccessible_at_once_and_its_range_is_reused_empty() {
    let (machine, volume) = create_volume(NUGGET);
    let old = volume.add_region("old", 2 * NUGGET, parse_cipher("auto")).unwrap();
    fill_range(&old, 0..2 * NUGGET, 1);
    let (length, allocated_before) =
        (machine.read_geometry().unwrap().image_length(), machine.image.allocated_bytes());
    old.remove().unwrap();
    assert!(matches!(read_range(&old, flake_range(0)), Err(Error::Removed)));
    assert!(matches!(try_fill_range(&old, flake_range(0), 2), Err(Error::Removed)));
    finish_background_tasks(&volume);
    assert!(machine.image.allocated_bytes() <= allocated_before - 2 * NUGGET);

    let new = volume.add_region("old", 2 * NUGGET, parse_cipher("auto")).unwrap();
    assert_filled(&new, 0..2 * NUGGET, 0);
    assert!(matches!(read_range(&old, flake_range(0)), Err(Error::Removed)));
    assert_eq!(machine.read_geometry().unwrap().image_length(), length);
}

#[test]
fn invalid_names_sizes_and_region_counts_are_rejected() {
    let (_machine, volume) = create_volume(NUGGET);
    let add =
        |name: &str, size| volume.add_region(name, size, parse_cipher("freestyle-fast")).map(drop);
    for (name, size) in [
        ("", 512),
        (" a", 512),
        ("a\nb", 512),
        (&"n".repeat(65), 512),
        ("a", 0),
        ("a", 100),
        ("a", MAX_SIZE),
    ] {
        assert!(matches!(add(name, size), Err(Error::Invalid(_))), "{name:?} {size}");
    }
    assert!(matches!(add("MAIN", 512), Err(Error::Exists(_))));
    assert!(matches!(volume.remove(), Err(Error::Invalid(_))));
    (1..32).for_each(|number| add(&number.to_string(), 512).unwrap());
    assert!(matches!(add("32", 512), Err(Error::Invalid(_))));
    volume.regions().iter().for_each(|region| fill_range(region, 0..512, 1));
}

#[test]
fn change_that_cannot_grow_a_preallocated_image_is_rejected_before_it_starts() {
    let (machine, mut options) = (Machine::new(0), Machine::format_options(NUGGET));
    options.preallocate = true;
    let volume = machine.format(&options).unwrap();
    machine.image.set_host_space(HostSpace::Full);
    let before = volume.status().regions;
    assert!(matches!(
        volume.add_region("more", NUGGET, parse_cipher("auto")),
        Err(Error::Invalid(_))
    ));
    assert!(matches!(
        volume.add_mirror(parse_cipher("hc-256"), parse_cipher("auto")),
        Err(Error::Invalid(_))
    ));
    assert!(matches!(
        volume.switch(parse_cipher("freestyle-fast"), ConversionMode::All),
        Err(Error::Invalid(_))
    ));
    assert_eq!(volume.status().regions, before);
    fill_range(&volume, nugget_range(0), 1);
    volume.switch(parse_cipher("hc-256"), ConversionMode::All).unwrap();
    finish_background_tasks(&volume);
}
