//! The valid image that is mutated, and the operations that run on the result.

use std::collections::BTreeSet;
use std::ops::ControlFlow;
use std::sync::{Arc, LazyLock};

use sluicebox_cipher::{Cipher, CipherId, Key, Message};
use sluicebox_sim::{AuditedPlatform, Fault, Machine, PASSPHRASE, Snapshot};
use sluicebox_volume::{
    Access, Error, FLAKE_SIZE, FormatOptions, Geometry, Image, JournalConfig, Kdf, NUGGET_SIZE,
    Platform, Region, Result, UnlockedImage, Volume, format,
};

const FLAKE: u64 = FLAKE_SIZE as u64;
/// The limit on disk operations. It is far above a scan of the largest ring that a header can
/// declare.
const MAX_OPERATIONS: u64 = 500_000;
/// Argon2id memory times iterations: the most that a header may declare, and the most that one fuzz
/// input may use.
const MAX_KDF_WORK: u64 = 64 << 30;
const MAX_TESTED_KDF_WORK: u64 = 1 << 20;

/// A crashed volume with a tree, a mirror, an expansion area and records to replay.
pub static SEED_IMAGE: LazyLock<SeedImage> = LazyLock::new(|| SeedImage::new().unwrap());

pub struct SeedImage {
    image: Snapshot,
    counter: Snapshot,
    pub geometry: Geometry,
}

impl SeedImage {
    fn new() -> Result<Self> {
        let (machine, fast) = (Machine::new(1), CipherId::CHACHA20_POLY1305);
        let journal_config =
            Some(JournalConfig { record_pairs: 24, spare_extents: 4, ..JournalConfig::MIN });
        let options = FormatOptions {
            journal_config,
            cipher: fast,
            ..Machine::format_options(3 * NUGGET_SIZE)
        };
        let image = Arc::new(machine.image.clone());
        let volume =
            format(image, machine.open_counter(), create_platform(1), &options, PASSPHRASE)?;
        let second = volume.add_region("second", NUGGET_SIZE, "freestyle-fast".parse().unwrap())?;
        second.add_mirror("freestyle-fast".parse().unwrap(), fast)?;
        while volume.advance_background_task()? {}
        let write = |region: &Region, offset| region.write(offset, &mut [7; 2 * FLAKE_SIZE]);
        write(&volume, 0)?;
        write(&volume, NUGGET_SIZE)?;
        write(&second, 0)?;
        volume.close()?;

        let volume = unlock_image(&machine, 2)?.open(machine.open_counter(), Access::ReadWrite)?;
        write(&volume, FLAKE)?;
        volume.flush()?;
        write(&volume, 2 * FLAKE)?;
        write(&volume, 2 * NUGGET_SIZE)?;
        volume.zero(NUGGET_SIZE, NUGGET_SIZE, false)?;
        volume.flush()?;
        let (image, counter) = (machine.image.snapshot(), machine.counter.snapshot());
        Ok(Self { image, counter, geometry: machine.read_geometry()? })
    }

    pub fn create_machine(&self) -> Machine {
        let machine = Machine::new(1);
        machine.image.restore(self.image.clone());
        machine.counter.restore(self.counter.clone());
        machine
    }
}

/// Opens the volume in every way, and reads and writes it. Returns whether it was adopted and
/// intact.
pub fn exercise_volume(machine: &Machine) -> bool {
    machine.faults.schedule(MAX_OPERATIONS, Fault::Stop);
    let is_intact = unlock_image(machine, 3).is_ok_and(|image| {
        // Only an adoption always accepts a mutated header or record.
        let _ = image
            .clone()
            .open(machine.open_counter(), Access::ReadOnly)
            .and_then(|it| read_and_verify(&it));
        let _ = image.clone().open_without_counter().and_then(|it| read_and_verify(&it));
        adopt_and_write(machine, image).unwrap_or(false)
    });
    assert!(!machine.faults.is_stopped(), "exceeded {MAX_OPERATIONS} disk operations");
    is_intact
}

/// Each open of the volume needs a different `seed`, or its epochs would repeat.
fn unlock_image(machine: &Machine, seed: u64) -> Result<UnlockedImage> {
    let image = Image::read(Arc::new(machine.image.clone()))?;
    let costs = image.summary().keyslots.into_iter().filter_map(|keyslot| keyslot.kind.kdf());
    let work: u64 = BTreeSet::from_iter(costs).into_iter().map(Kdf::work).sum();
    assert!(work <= MAX_KDF_WORK, "accepted a KDF cost of {work}, expected at most {MAX_KDF_WORK}");
    if work > MAX_TESTED_KDF_WORK {
        return Err(Error::Interrupted);
    }
    Ok(image.unlock(PASSPHRASE, create_platform(seed))?.with_cache(machine.cache_size))
}

/// Adopts, reads and writes the volume. Returns whether it has the last commit's data.
fn adopt_and_write(machine: &Machine, image: UnlockedImage) -> Result<bool> {
    let volume =
        image.examine(Some(&mut *machine.open_counter()))?.accept(machine.open_counter(), None)?;
    let mut newest = [0];
    let result = read_and_verify(&volume).and_then(|()| volume.read(2 * NUGGET_SIZE, &mut newest));
    for region in volume.regions() {
        let _ = region.write(FLAKE / 2, &mut [8; 2 * FLAKE_SIZE]);
        let _ = region.zero(2 * FLAKE, region.size().saturating_sub(2 * FLAKE), false);
    }
    volume.close().and(result).map(|()| newest == [7])
}

fn read_and_verify(volume: &Volume) -> Result<()> {
    volume.status();
    for region in volume.regions() {
        let _ = region.runs(0, region.size(), 100);
        for offset in (0..region.size()).step_by(NUGGET_SIZE as usize).take(4) {
            let _ = region.read(offset, &mut [0; 5 * FLAKE_SIZE]);
        }
    }
    let report = volume.verify(&mut |_, _| ControlFlow::Continue(()))?;
    let is_intact = report.corrupt.byte_count + report.count_bad_copies() == 0;
    is_intact.then_some(()).ok_or(Error::Damaged(format!("{report:?}")))
}

fn create_platform(seed: u64) -> Arc<dyn Platform> {
    Arc::new(NullCipherPlatform(AuditedPlatform::new(seed)))
}

/// A platform whose ciphers leave the data unchanged, and accept every tag.
struct NullCipherPlatform(AuditedPlatform);

impl Platform for NullCipherPlatform {
    fn fill_random(&self, bytes: &mut [u8]) {
        self.0.fill_random(bytes);
    }

    fn now(&self) -> u64 {
        self.0.now()
    }

    fn host(&self) -> &str {
        self.0.host()
    }

    fn memory(&self) -> u64 {
        self.0.memory()
    }

    fn cipher(&self, _: CipherId) -> &dyn Cipher {
        self
    }
}

impl Cipher for NullCipherPlatform {
    fn seal(&self, _: &Key, _: &mut [Message<'_>]) {}

    fn open(&self, _: &Key, _: &mut [Message<'_>]) -> Vec<usize> {
        Vec::new()
    }
}
