use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::testing::{KEY, create_data};

fn create_state(count: u64) -> State {
    State { key: KEY, count, data: create_data(count) }
}

/// Returns the file of a counter that has reached `count` without a failure.
fn encode_file(count: u64) -> Vec<u8> {
    let mut file = vec![0; FILE_SIZE];
    for state in [create_state(count.saturating_sub(1)), create_state(count)] {
        file[state.offset()..][..SLOT_SIZE].copy_from_slice(&state.encode());
    }
    file
}

fn parses_to_count(file: &[u8], count: u64) -> bool {
    parse(file).is_ok_and(|parsed| parsed == Some(create_state(count)))
}

fn get_parse_error(file: &[u8]) -> String {
    parse(file).err().expect("the file was accepted").to_string()
}

#[test]
fn the_encoding_matches_the_specification() {
    // Computed from docs/internals/format.md by a separate program.
    assert_eq!(
        hex::encode(Sha256::digest(encode_file(7))),
        "b584571c4a0613564201a304170df3f4f7a689e33975830d6f00490fe7ec4f45"
    );
}

#[test]
fn no_flipped_byte_changes_the_state() {
    for count in [0, 1, 2] {
        let mut file = encode_file(count);
        for offset in 0..FILE_SIZE {
            let bit = 1 << (offset % 8);
            file[offset] ^= bit;
            assert!(parses_to_count(&file, count), "count {count}, byte {offset}");
            file[offset] ^= bit;
        }
    }
}

#[test]
fn no_lost_sector_changes_the_state() {
    for sector in 0..FILE_SIZE / SECTOR_SIZE {
        let mut file = encode_file(5);
        file[sector * SECTOR_SIZE..][..SECTOR_SIZE].fill(0);
        assert!(parses_to_count(&file, 5), "sector {sector}");
    }
}

#[test]
fn truncation_never_decreases_the_count() {
    let file = encode_file(5);
    for length in 1..FILE_SIZE {
        assert!(parse(&file[..length]).is_err(), "length {length}");
    }
    assert!(get_parse_error(&file[..SLOT_SIZE]).contains("truncated"));
}

#[test]
fn a_counter_with_every_copy_damaged_is_not_treated_as_unprogrammed() {
    for count in [1, 2] {
        let mut file = encode_file(count);
        for copy in file.chunks_mut(COPY_STRIDE) {
            copy[100] ^= 1;
        }
        assert!(get_parse_error(&file).contains("checksum"));
    }
}

#[test]
fn a_state_in_the_wrong_slot_is_not_used() {
    let mut file = encode_file(5);
    file.rotate_left(SLOT_SIZE);
    assert!(parse(&file).is_err());
}

#[test]
fn copies_that_disagree_are_rejected() {
    let mut conflicting = create_state(4);
    conflicting.data[0] ^= 1;
    let mut file = encode_file(4);
    file[..COPY_SIZE].copy_from_slice(&conflicting.encode()[..COPY_SIZE]);
    assert!(get_parse_error(&file).contains("disagree"));
}

#[test]
fn the_error_names_a_newer_format_version() {
    let mut file = encode_file(5);
    for sector in as_sectors_mut(&mut file) {
        sector.version.set(2);
    }
    assert!(get_parse_error(&file).contains("version 2"));
}

proptest! {
    #![proptest_config(ProptestConfig {
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn every_state_round_trips(key: AuthKey, count: u64, data: Data) {
        let state = State { key, count, data };
        let mut file = vec![0; FILE_SIZE];
        file[state.offset()..][..SLOT_SIZE].copy_from_slice(&state.encode());
        prop_assert!(parse(&file).unwrap() == Some(state));
    }

    #[test]
    fn random_bytes_are_rejected(
        random_bytes in prop_oneof![vec(1..=u8::MAX, 1..2 * FILE_SIZE), vec(any::<u8>(), FILE_SIZE)],
    ) {
        prop_assert!(get_parse_error(&random_bytes).contains("not a Sluicebox counter"));
    }

    #[test]
    fn damage_never_yields_a_state_that_was_not_written(
        count in 1..u64::MAX,
        damage in vec((0..FILE_SIZE, any::<u8>()), 0..24),
    ) {
        let mut file = encode_file(count);
        for (offset, byte) in damage {
            file[offset] = byte;
        }
        prop_assert!(parses_to_count(&file, count) || parses_to_count(&file, count - 1) || parse(&file).is_err());
    }
}
