//! Very large volumes, trims, and the host space that an image uses.

use sluicebox_test_support::{FLAKE_SIZE, MIB, Sandbox, generate_bytes};

const GIB: usize = 1 << 30;
const TIB: usize = 1 << 40;

#[test]
fn volumes_of_15_and_16_tib_read_as_zeros_and_store_data_at_any_offset() {
    for tebibytes in [15, 16] {
        let size = tebibytes * TIB;
        let sandbox = Sandbox::with_volume(&format!("{tebibytes}T"));
        let offsets = [0, (1 << 32) - 5000, (1 << 41) - 5000, 9 * TIB + 1, size - 10000];
        sandbox.run_session(|disk| {
            assert_eq!(disk.size, size);
            for offset in offsets {
                disk.assert_contents(offset, &[0; 10000]);
                disk.write(offset, &generate_bytes(offset as u64, 10000)).unwrap();
            }
        });
        sandbox.run_session(|disk| {
            for offset in offsets {
                disk.assert_contents(offset, &generate_bytes(offset as u64, 10000));
            }
            disk.assert_contents(1 << 42, &[0; FLAKE_SIZE]);
        });
        sandbox.run_successfully("sluicebox verify disk.img $open");
        assert!(sandbox.get_allocated_bytes("disk.img") < 256 * MIB);
    }
}

#[test]
fn trimming_a_whole_new_volume_allocates_little_space() {
    let sandbox = Sandbox::with_volume("4T");
    let before = sandbox.get_allocated_bytes("disk.img");
    sandbox.run_session(|disk| {
        for offset in (0..disk.size).step_by(2 * GIB) {
            disk.trim(offset, 2 * GIB).unwrap();
        }
        disk.assert_contents(3 * TIB, &[0; FLAKE_SIZE]);
    });
    assert!(sandbox.get_allocated_bytes("disk.img") < before + 4 * MIB);
}

#[test]
fn the_longest_unaligned_trim_preserves_adjacent_data() {
    let sandbox = Sandbox::with_volume("8G");
    let (start, length) = (MIB + 1001, 4 * GIB - 1);
    let end = start + length;
    let data = generate_bytes(1, 2 * MIB);
    sandbox.run_session(|disk| {
        disk.write_and_flush(start - MIB, &data);
        disk.write_and_flush(end - MIB, &data);
        disk.trim(start, length).unwrap();
    });
    sandbox.run_session(|disk| {
        disk.assert_contents(start - MIB, &data[..MIB]);
        disk.assert_contents(end, &data[MIB..]);
        disk.assert_contents(start + FLAKE_SIZE, &vec![0; MIB]);
        disk.assert_contents(end - FLAKE_SIZE - MIB, &vec![0; MIB]);
    });
}

#[test]
fn trimming_a_full_volume_frees_its_host_space() {
    let sandbox = Sandbox::with_volume("128M");
    let initial_bytes = sandbox.get_allocated_bytes("disk.img");
    sandbox.run_session(|disk| disk.write_and_flush(0, &generate_bytes(1, 128 * MIB)));
    assert!(sandbox.get_allocated_bytes("disk.img") >= 128 * MIB);
    sandbox.run_session(|disk| disk.trim(0, 128 * MIB).unwrap());
    assert!(sandbox.get_allocated_bytes("disk.img") < initial_bytes + 8 * MIB);
}

#[test]
fn repeated_overwrites_use_bounded_host_space() {
    let sandbox = Sandbox::with_volume("32M");
    let initial_bytes = sandbox.get_allocated_bytes("disk.img");
    let data = generate_bytes(1, 32 * MIB);
    sandbox.run_session(|disk| (0..10).for_each(|_| disk.write_and_flush(0, &data)));
    assert!(sandbox.get_allocated_bytes("disk.img") < initial_bytes + 3 * data.len());
}

#[test]
fn a_preallocated_image_stays_fully_allocated() {
    let sandbox = Sandbox::new();
    sandbox.run_successfully("sluicebox format disk.img --size 64M --preallocate $open $kdf");
    let preallocated_bytes = sandbox.get_allocated_bytes("disk.img");
    assert!(preallocated_bytes >= 64 * MIB);
    sandbox.run_session(|disk| {
        disk.write_and_flush(0, &generate_bytes(1, 64 * MIB));
        disk.trim(0, 64 * MIB).unwrap();
    });
    assert!(sandbox.get_allocated_bytes("disk.img").abs_diff(preallocated_bytes) < MIB);
}
