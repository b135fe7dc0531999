//! An unlocked volume as a block device.

use std::sync::Arc;
use std::thread;

use rand::rngs::SmallRng;
use rand::{Rng, RngExt, SeedableRng};
use sluicebox_block::{BlockDevice, Storage};
use sluicebox_fuzz_harness::luks as harness;
use sluicebox_luks::Volume;
use sluicebox_sim::{Fault, FaultInjector};

const SIZE: usize = 1 << 20;

fn create_image() -> Vec<u8> {
    harness::build_luks2_image([(1, harness::build_metadata().as_bytes()); 2], SIZE)
}

fn open_test_volume() -> Volume {
    harness::open_volume(&harness::store_image(&create_image()).1).unwrap()
}

fn read_contents(volume: &Volume) -> Vec<u8> {
    let mut bytes = vec![0; SIZE];
    volume.read(0, &mut bytes).unwrap();
    bytes
}

#[test]
fn requests_of_any_alignment_match_an_array_model() {
    let (volume, mut random) = (open_test_volume(), SmallRng::seed_from_u64(1));
    let mut model = read_contents(&volume);
    for _ in 0..1000 {
        let alignment = [1, 512, 4096][random.random_range(0..3)];
        let start = random.random_range(0..SIZE) / alignment * alignment;
        let length = random.random_range(0..=SIZE - start) >> random.random_range(0..16);
        let (offset, expected) =
            (start as u64, &mut model[start..][..length / alignment * alignment]);
        let mut buffer = expected.to_vec();
        match random.random_range(0..3) {
            0 => {
                random.fill_bytes(expected);
                buffer.copy_from_slice(expected);
                let done = volume.try_write(offset, &mut buffer).unwrap();
                volume.write(offset + done as u64, &mut buffer[done..]).unwrap();
            }
            1 => {
                expected.fill(0);
                volume.zero(offset, expected.len() as u64, false).unwrap();
            }
            _ => {
                buffer.fill(1);
                let done = volume.try_read(offset, &mut buffer);
                volume.read(offset + done as u64, &mut buffer[done..]).unwrap();
                assert!(buffer == expected);
            }
        }
    }
    assert!(read_contents(&volume) == model);
    assert!(volume.write(SIZE as u64 - 1, &mut [0; 2]).is_err());
}

#[test]
fn concurrent_writes_to_one_sector_lose_no_update() {
    let volume = open_test_volume();
    thread::scope(|scope| {
        for thread_index in 0..4 {
            let volume = &volume;
            scope.spawn(move || {
                for value in (0..=255).cycle().take(4000) {
                    let mut actual = [0; 3];
                    volume.write(4090 + 3 * thread_index, &mut [value; 3]).unwrap();
                    volume.read(4090 + 3 * thread_index, &mut actual).unwrap();
                    assert_eq!(actual, [value; 3]);
                }
            });
        }
    });
}

#[test]
fn a_flush_survives_a_power_cut_and_a_failed_flush_is_permanent() {
    let faults = Arc::new(FaultInjector::default());
    let disk = Arc::new(sluicebox_sim::Disk::new(faults.clone(), 1));
    let (storage, image): (Arc<dyn Storage>, _) = (disk.clone(), create_image());
    storage.resize(image.len() as u64).unwrap();
    storage.write(0, &image).unwrap();
    let volume = harness::open_volume(&storage).unwrap();
    volume.write(0, &mut vec![7; SIZE]).unwrap();
    volume.flush().unwrap();
    disk.cut_power();
    assert!(read_contents(&volume) == vec![7; SIZE]);

    faults.schedule(0, Fault::Error);
    assert!(volume.flush().is_err());
    assert!(volume.flush().is_err() && volume.write(0, &mut [8; 4096]).is_err());
    assert!(volume.close().is_err());
}

#[test]
fn only_sectors_that_were_never_written_are_copied_as_zeros() {
    let volume = open_test_volume();
    for sector in [1, 2, 4, 255] {
        volume.write(sector * 4096 + 100, &mut [9]).unwrap();
    }
    let (served, mut copied) = (read_contents(&volume), vec![1; SIZE]);
    volume.read_written(0, &mut copied).unwrap();
    for (index, (served, copied)) in served.chunks(4096).zip(copied.chunks(4096)).enumerate() {
        assert!(copied == if [1, 2, 4, 255].contains(&index) { served } else { &[0; 4096] });
    }
}

#[test]
fn a_bad_sector_fails_no_other_sector_of_its_folio() {
    let image = create_image();
    let disk = sluicebox_sim::Disk::new(Arc::default(), 0);
    disk.write(0, &image).unwrap();
    let volume = harness::open_volume(&(Arc::new(disk.clone()) as Arc<dyn Storage>)).unwrap();
    let expected = read_contents(&volume);
    let last_sector = image.len() as u64 - 512..image.len() as u64;
    disk.mark_unreadable(last_sector);
    let mut bytes = vec![0; SIZE - 4096];
    volume.read(0, &mut bytes).unwrap();
    assert!(bytes == expected[..bytes.len()]);
    volume.read(SIZE as u64 - 1, &mut [0]).unwrap_err();
}
