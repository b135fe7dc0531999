use super::*;
use crate::layout::{SLOT_SIZE, State};
use crate::testing::{KEY, MemoryMedium, NEXT_KEY, OTHER_KEY, create_data, read_state};

fn derive_frame_key() -> AuthKey {
    *derive_key(&KEY, Purpose::Frames)
}

#[test]
fn the_medium_never_holds_the_counter_key() {
    let medium = MemoryMedium::at_count(3);
    let contains_key = |key: AuthKey| medium.disk().bytes.windows(key.len()).any(|it| it == key);
    assert!(contains_key(derive_frame_key()) && !contains_key(KEY));
}

#[test]
fn a_new_counter_has_no_key_and_rejects_writes() {
    let medium = MemoryMedium::default();
    let mut counter = medium.open_counter();
    assert_eq!(read_state(&mut counter), None);
    let result = counter.advance(&KEY, 0, &create_data(1));
    assert!(matches!(result, Err(Error::CountMismatch)));
    assert!(medium.disk().bytes.is_empty());
}

#[test]
fn the_key_is_programmed_once() {
    for count in [0, 3] {
        let mut counter = MemoryMedium::at_count(count).open_counter();
        for key in [KEY, OTHER_KEY] {
            assert!(matches!(counter.program(&key), Err(Error::WrongVolume)));
        }
        assert_eq!(read_state(&mut counter), Some((count, create_data(count))));
    }
}

#[test]
fn another_key_neither_reads_nor_writes() {
    let mut counter = MemoryMedium::at_count(3).open_counter();
    assert!(matches!(counter.read(&OTHER_KEY), Err(Error::WrongVolume)));
    let result = counter.advance(&OTHER_KEY, 3, &create_data(4));
    assert!(matches!(result, Err(Error::WrongVolume)));
    assert_eq!(read_state(&mut counter), Some((3, create_data(3))));
}

#[test]
fn a_write_with_a_new_key_replaces_the_previous_key() {
    let medium = MemoryMedium::at_count(3);
    let mut counter = medium.open_counter();
    assert!(matches!(counter.read(&NEXT_KEY), Err(Error::KeyMismatch)));
    assert!(matches!(counter.advance(&NEXT_KEY, 3, &create_data(4)), Err(Error::KeyMismatch)));
    counter.accept_previous_keys(&[&KEY]);
    assert_eq!(counter.read(&NEXT_KEY).unwrap().unwrap().count, 3);
    assert!(matches!(counter.advance(&NEXT_KEY, 2, &create_data(4)), Err(Error::CountMismatch)));
    counter.advance(&NEXT_KEY, 3, &create_data(4)).unwrap();

    let mut counter = medium.open_counter();
    assert!(matches!(counter.read(&KEY), Err(Error::KeyMismatch)));
    assert_eq!(*counter.read(&NEXT_KEY).unwrap().unwrap().data, create_data(4));
}

#[test]
fn accepting_any_key_of_a_volume_accepts_no_other_volume() {
    let mut counter = MemoryMedium::at_count(3).open_counter();
    counter.accept_any_volume_key();
    assert_eq!(counter.read(&NEXT_KEY).unwrap().unwrap().count, 3);
    assert!(matches!(counter.read(&OTHER_KEY), Err(Error::WrongVolume)));
    assert!(matches!(counter.advance(&OTHER_KEY, 3, &create_data(4)), Err(Error::WrongVolume)));
}

#[test]
fn a_write_requires_the_current_count() {
    let mut counter = MemoryMedium::at_count(3).open_counter();
    for expected in [0, 2, 4, u64::MAX] {
        let result = counter.advance(&KEY, expected, &create_data(9));
        assert!(matches!(result, Err(Error::CountMismatch)));
    }
    assert_eq!(read_state(&mut counter), Some((3, create_data(3))));
}

#[test]
fn the_count_never_wraps() {
    let last = State { key: derive_frame_key(), count: u64::MAX, data: create_data(1) };
    let mut counter =
        MemoryMedium::with_contents(&[&[0; SLOT_SIZE], &last.encode()[..]].concat()).open_counter();
    let result = counter.advance(&KEY, u64::MAX, &create_data(2));
    assert!(matches!(result, Err(Error::Damaged(_))));
    assert_eq!(read_state(&mut counter), Some((u64::MAX, create_data(1))));
}

#[test]
fn advancing_costs_one_write_and_one_sync() {
    let medium = MemoryMedium::at_count(3);
    let mut counter = medium.open_counter();
    counter.read(&KEY).unwrap();
    medium.disk().calls.clear();
    counter.advance(&KEY, 3, &create_data(4)).unwrap();
    counter.advance(&KEY, 4, &create_data(5)).unwrap();
    assert_eq!(medium.disk().calls, ["write", "sync", "write", "sync"]);
}

#[test]
fn a_file_that_is_not_a_counter_is_never_overwritten() {
    let late_byte = [&[0; 8191][..], &[1]].concat();
    for contents in [&b"notes\n"[..], &[7; 8192], &[0; 8193], &late_byte] {
        let medium = MemoryMedium::with_contents(contents);
        let mut counter = medium.open_counter();
        assert!(matches!(counter.read(&KEY), Err(Error::Damaged(_))));
        assert!(matches!(counter.program(&KEY), Err(Error::Damaged(_))));
        let result = counter.advance(&KEY, 0, &create_data(1));
        assert!(matches!(result, Err(Error::Damaged(_))));
        assert_eq!(medium.disk().bytes, contents);
    }
}

#[test]
fn the_device_rejects_a_replayed_write() {
    let mut counter = MemoryMedium::at_count(3).open_counter();
    let recorded =
        create_write_request(&derive_frame_key(), &derive_frame_key(), 3, &create_data(4));
    counter.device.exchange(&recorded).unwrap();
    counter.advance(&KEY, 4, &create_data(5)).unwrap();

    let mut renumbered = recorded.clone();
    renumbered.count = 5;
    for (replay, status) in [(recorded, Status::WrongCount), (renumbered, Status::WrongMac)] {
        let response = counter.device.exchange(&replay).unwrap();
        assert_eq!(response.status, Some(status));
    }
    assert_eq!(read_state(&mut counter), Some((5, create_data(5))));
}

#[test]
fn the_host_accepts_a_response_only_for_its_own_request() {
    let mut device = MemoryMedium::at_count(3).open_counter().device;
    let requests = [
        create_read_request().unwrap(),
        create_write_request(&derive_frame_key(), &derive_frame_key(), 3, &create_data(4)),
        create_read_request().unwrap(),
        create_write_request(&derive_frame_key(), &derive_frame_key(), 4, &create_data(5)),
        create_read_request().unwrap(),
    ];
    let responses = requests.each_ref().map(|it| device.exchange(it).unwrap());
    for (request_index, request) in requests.iter().enumerate() {
        for (response_index, response) in responses.iter().enumerate() {
            let is_accepted = verify_response(request, response, &derive_frame_key()).is_ok();
            assert_eq!(
                is_accepted,
                request_index == response_index,
                "{request_index} and {response_index}"
            );
        }
        assert!(verify_response(request, request, &derive_frame_key()).is_err());
    }
}
