use crate::testing::{KEY, MemoryMedium, OTHER_KEY, Tear, create_data, read_state};
use crate::{Data, MonotonicCounter};

/// Yields every subset of a slot's eight sectors.
fn enumerate_slot_tears(after_syncs: usize) -> impl Iterator<Item = Tear> {
    (0..=0xff).map(move |stored| Tear { after_syncs, stored })
}

/// Yields every subset of the four sectors of a slot that are not padding.
fn enumerate_distinct_slot_tears(after_syncs: usize) -> impl Iterator<Item = Tear> {
    enumerate_slot_tears(after_syncs).filter(|tear| tear.stored & 0b1100_1100 == 0)
}

fn advance_with_tear(medium: &MemoryMedium, expected: u64, data: &Data, tear: Tear) {
    medium.disk().tear = Some(tear);
    assert!(medium.open_counter().advance(&KEY, expected, data).is_err());
}

#[test]
fn every_tear_of_a_write_leaves_the_old_state_or_the_new() {
    for old in 0..4 {
        for tear in enumerate_slot_tears(0) {
            let medium = MemoryMedium::at_count(old);
            advance_with_tear(&medium, old, &create_data(old + 1), tear);

            let has_complete_copy = tear.stored & 0x03 == 0x03 || tear.stored & 0x30 == 0x30;
            let count = old + u64::from(has_complete_copy);
            let mut counter = medium.open_counter();
            assert_eq!(read_state(&mut counter), Some((count, create_data(count))));
            counter.advance(&KEY, count, &create_data(9)).unwrap();
            assert_eq!(read_state(&mut medium.open_counter()), Some((count + 1, create_data(9))));
        }
    }
}

#[test]
fn a_second_tear_never_restores_a_write_that_the_first_lost() {
    for differing_byte in [0, 511] {
        let mut retried = create_data(3);
        retried[differing_byte] ^= 1;
        for first in enumerate_distinct_slot_tears(0) {
            for second in enumerate_distinct_slot_tears(0) {
                let medium = MemoryMedium::at_count(2);
                advance_with_tear(&medium, 2, &create_data(3), first);
                let before = read_state(&mut medium.open_counter()).unwrap();
                advance_with_tear(&medium, before.0, &retried, second);
                let after = read_state(&mut medium.open_counter()).unwrap();
                assert!(
                    after == before || after == (before.0 + 1, retried),
                    "{first:?}, then {second:?}"
                );
            }
        }
    }
}

#[test]
fn the_count_is_reread_after_a_failed_sync() {
    for (stored, count) in [(0, 2), (0xff, 3)] {
        let medium = MemoryMedium::at_count(2);
        let mut counter = medium.open_counter();
        counter.read(&KEY).unwrap();
        medium.disk().tear = Some(Tear { after_syncs: 0, stored });
        assert!(counter.advance(&KEY, 2, &create_data(3)).is_err());
        counter.advance(&KEY, count, &create_data(9)).unwrap();
        assert_eq!(read_state(&mut counter), Some((count + 1, create_data(9))));
    }
}

/// Yields tears of the initial zero fill. Only the resulting file length matters.
fn enumerate_zero_fill_tears() -> impl Iterator<Item = Tear> {
    (0..16).map(|sector| Tear { after_syncs: 0, stored: 1 << sector })
}

#[test]
fn every_tear_of_programming_leaves_a_new_counter_or_a_programmed_one() {
    for tear in enumerate_zero_fill_tears().chain(enumerate_slot_tears(1)) {
        let medium = MemoryMedium::default();
        medium.disk().tear = Some(tear);
        assert!(medium.open_counter().program(&KEY).is_err());

        let mut counter = medium.open_counter();
        match read_state(&mut counter) {
            None => counter.program(&KEY).unwrap(),
            Some(state) => assert_eq!(state, (0, create_data(0))),
        }
        counter.advance(&KEY, 0, &create_data(1)).unwrap();
        assert_eq!(read_state(&mut medium.open_counter()), Some((1, create_data(1))));
    }
}

#[test]
fn a_key_lost_in_a_tear_never_reappears() {
    for first in enumerate_distinct_slot_tears(1) {
        for second in enumerate_zero_fill_tears().chain(enumerate_distinct_slot_tears(1)) {
            let medium = MemoryMedium::default();
            medium.disk().tear = Some(first);
            assert!(medium.open_counter().program(&OTHER_KEY).is_err());
            if medium.open_counter().read(&OTHER_KEY).unwrap().is_none() {
                medium.disk().tear = Some(second);
                assert!(medium.open_counter().program(&KEY).is_err());
                assert!(
                    read_state(&mut medium.open_counter())
                        .is_none_or(|state| state == (0, create_data(0)))
                );
            }
        }
    }
}
