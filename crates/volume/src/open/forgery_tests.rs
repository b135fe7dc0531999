//! Records and flakes under a key that a removed user, or the tenant of another region, has.

use std::fs::File;
use std::ops::ControlFlow;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use sluicebox_cipher::CipherId;
use sluicebox_counter::MonotonicCounter;
use sluicebox_counter::{CounterFile, Rpmb};
use sluicebox_engine::{Error, IoOptions, ReplicaView, ReplicaWrite};
use sluicebox_format::header::creation::FormatOptions;
use sluicebox_format::header::kdf::Kdf;
use sluicebox_format::header::keyslot::KeyWrapper;
use sluicebox_format::header::signing_key::HeaderSigningKey;
use sluicebox_format::units::{FLAKE_SIZE, FlakeSet, NUGGET_SIZE};
use sluicebox_format::{Platform, SystemPlatform};
use sluicebox_storage::FileStorage;

use super::Access;
use crate::freshness::classify::FreshnessStatus;
use crate::image::{Image, UnlockedImage};
use crate::volume::Volume;

struct UnusedKeyWrapper;

impl KeyWrapper for UnusedKeyWrapper {
    fn wrap(&self, _: &str, _: &[u8]) -> sluicebox_format::Result<Vec<u8>> {
        unreachable!("the volume has no recipient keyslot")
    }
}

struct Fixture {
    image: Arc<FileStorage>,
    counter_file: File,
}

fn create_platform() -> Arc<dyn Platform> {
    Arc::new(SystemPlatform { host: String::new(), memory: 1 << 30 })
}

fn open_counter(file: &File) -> Box<dyn MonotonicCounter> {
    Box::new(Rpmb::new(CounterFile::new(file.try_clone().unwrap(), true).unwrap()))
}

fn commit_write(volume: &Volume) {
    volume.write(0, &mut [7; FLAKE_SIZE]).unwrap();
    volume.flush().unwrap();
}

/// A new volume's metadata key has generation 0.
fn use_previous_key(volume: &Volume) {
    volume.context.engine.forge_metadata_generation(0);
}

impl Fixture {
    fn format_volume() -> (Self, Volume) {
        let [image, counter_file] = [(); 2].map(|()| tempfile::tempfile().unwrap());
        let (image, platform) =
            (Arc::new(FileStorage::new(image, true).unwrap()), create_platform());
        let options = FormatOptions::new(
            HeaderSigningKey::random(&*platform),
            NUGGET_SIZE,
            Kdf::new(32 << 10, 1).unwrap(),
        );
        let volume =
            crate::format(image.clone(), open_counter(&counter_file), platform, &options, b"key")
                .unwrap();
        (Self { image, counter_file }, volume)
    }

    fn format_and_begin_rekey() -> (Self, Volume) {
        let (fixture, volume) = Self::format_volume();
        let request = volume.key_manager().unwrap().rewrap(&UnusedKeyWrapper).unwrap();
        volume.rekey(&request, &mut |_, _| ControlFlow::Continue(())).unwrap();
        (fixture, volume)
    }

    fn unlock_image(&self) -> UnlockedImage {
        Image::read(self.image.clone()).unwrap().unlock(b"key", create_platform()).unwrap()
    }

    /// Asserts `genuine_status`, or, if the last records are forged, that the open is refused.
    #[track_caller]
    fn assert_status(&self, is_forged: bool, genuine_status: FreshnessStatus) {
        let adoption =
            self.unlock_image().examine(Some(&mut *open_counter(&self.counter_file))).unwrap();
        assert_eq!(
            adoption.report().freshness,
            if is_forged { FreshnessStatus::RolledBack } else { genuine_status }
        );
        if is_forged {
            let error = self
                .unlock_image()
                .open(open_counter(&self.counter_file), Access::ReadOnly)
                .err()
                .unwrap();
            assert!(
                matches!(error, Error::Damaged(message) if message.contains("key was removed"))
            );
        }
    }
}

#[test]
fn forged_records_are_not_accepted_as_a_crash_or_a_restored_counter() {
    for (commit_count, genuine_status) in
        [(1, FreshnessStatus::Current), (3, FreshnessStatus::Ahead)]
    {
        for (is_forged, has_commit_under_new_key) in [(false, false), (true, false), (true, true)] {
            let (fixture, volume) = Fixture::format_and_begin_rekey();
            has_commit_under_new_key.then(|| commit_write(&volume));
            let mut saved_counter =
                vec![0; fixture.counter_file.metadata().unwrap().len() as usize];
            fixture.counter_file.read_exact_at(&mut saved_counter, 0).unwrap();
            is_forged.then(|| use_previous_key(&volume));
            (0..commit_count).for_each(|_| commit_write(&volume));
            drop(volume);
            fixture.counter_file.write_all_at(&saved_counter, 0).unwrap();
            fixture.assert_status(is_forged, genuine_status);
        }
    }
}

#[test]
fn forged_records_are_not_accepted_as_use_under_another_counter() {
    for (is_closed, genuine_status) in
        [(true, FreshnessStatus::Current), (false, FreshnessStatus::InUseElsewhere)]
    {
        for is_forged in [false, true] {
            let (fixture, volume) = Fixture::format_and_begin_rekey();
            volume.close().unwrap();
            let other_counter = open_counter(&tempfile::tempfile().unwrap());
            let volume =
                fixture.unlock_image().examine(None).unwrap().accept(other_counter, None).unwrap();
            is_forged.then(|| use_previous_key(&volume));
            commit_write(&volume);
            is_closed.then(|| volume.close().unwrap());
            drop(volume);
            fixture.assert_status(is_forged, genuine_status);
        }
    }
}

#[test]
fn flake_under_a_key_that_another_regions_tenant_has_is_corrupt() {
    let (_fixture, volume) = Fixture::format_volume();
    volume.add_region("other", NUGGET_SIZE, CipherId::auto()).unwrap();
    let engine = &volume.context.engine;
    let header = engine.header().header.clone();
    for generation in [header.secrets.metadata_generation, header.public.regions[1].main.generation]
    {
        let (mut forged, mut flake) = (header.public.regions[0].main.clone(), [7; FLAKE_SIZE]);
        forged.generation = generation;
        let (replica, options) = (ReplicaView::new(&forged), IoOptions::BLOCKING);
        let writes = [Some(ReplicaWrite::new(replica, FlakeSet::single(0))), None];
        engine
            .write_with_retry(0, options, |writer| {
                writer.write_batch(writes, 0, &mut flake, options)
            })
            .unwrap();
        assert!(engine.read_flakes(replica, 0, 0, &mut flake, options).unwrap().all.is_empty());
        assert!(matches!(volume.read(0, &mut flake), Err(Error::Damaged(_))));
    }
}
