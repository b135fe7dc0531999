//! Generates the images in `fixtures/`: `cargo run -p sluicebox-sim --example fixtures --
//! DIRECTORY`.
//!
//! Next to each image and counter, it writes each region's expected contents, computed without the
//! engine.

use std::error::Error;
use std::fs;
use std::ops::Range;
use std::path::{Path, PathBuf};

use sluicebox_block::Storage;
use sluicebox_sim::{Disk, Fault, Machine, PASSPHRASE};
use sluicebox_volume::{ConversionMode, JournalConfig, NUGGET_SIZE, Region, Volume};

type Result<T = ()> = std::result::Result<T, Box<dyn Error>>;

const FLAKE: usize = sluicebox_volume::FLAKE_SIZE;
const NUGGET: usize = NUGGET_SIZE as usize;

/// A region and its expected contents.
struct TrackedRegion {
    region: Region,
    contents: Vec<u8>,
}

impl TrackedRegion {
    fn new(region: &Region) -> Self {
        Self { region: region.clone(), contents: vec![0; region.size() as usize] }
    }

    fn write(&mut self, bytes: Range<usize>, text: &str) -> Result {
        let mut pattern: Vec<_> =
            format!("{text} at {}\n", bytes.start).bytes().cycle().take(bytes.len()).collect();
        self.contents[bytes.clone()].copy_from_slice(&pattern);
        Ok(self.region.write(bytes.start as u64, &mut pattern)?)
    }

    fn trim(&mut self, bytes: Range<usize>) -> Result {
        self.contents[bytes.clone()].fill(0);
        Ok(self.region.zero(bytes.start as u64, bytes.len() as u64, false)?)
    }
}

/// Creates two regions, one of them mirrored, with flakes of every cipher.
fn create_populated_volume(machine: &Machine) -> Result<(Volume, [TrackedRegion; 2])> {
    let mut options = Machine::format_options(3 * NUGGET_SIZE - 512);
    options.journal_config = Some(JournalConfig { record_pairs: 64, ..JournalConfig::MIN });
    let volume = machine.format(&options)?;
    let mut main = TrackedRegion::new(&volume);
    for (index, cipher) in sluicebox_cipher::CipherId::all().enumerate() {
        volume.switch(cipher, ConversionMode::None)?;
        let start = NUGGET - 8 * FLAKE + index * FLAKE;
        main.write(start..start + FLAKE, cipher.name())?;
    }
    volume.switch("aegis-256x".parse()?, ConversionMode::None)?;
    main.write(3 * NUGGET - 1000..3 * NUGGET - 512, "the end")?;

    let mut secrets =
        TrackedRegion::new(&volume.add_region("secrets", NUGGET_SIZE, "hc-256".parse()?)?);
    secrets.write(100..3 * FLAKE, "a secret")?;
    secrets.region.add_mirror("hc-256".parse()?, "chacha8".parse()?)?;
    while volume.advance_background_task()? {}
    Ok((volume, [main, secrets]))
}

fn create_closed_volume(machine: &Machine) -> Result<[TrackedRegion; 2]> {
    let (volume, regions) = create_populated_volume(machine)?;
    volume.close()?;
    Ok(regions)
}

/// Cuts the power with two layers in the journal, a checkpoint half done, and a write in progress.
fn create_crashed_volume(machine: &Machine) -> Result<[TrackedRegion; 2]> {
    let (volume, [mut main, mut secrets]) = create_populated_volume(machine)?;
    main.write(NUGGET - 2 * FLAKE..NUGGET + 10, "overwritten")?;
    (0..2).try_for_each(|_| volume.advance_checkpoint())?;
    main.trim(NUGGET + 2 * FLAKE..NUGGET + 4 * FLAKE + 7)?;
    secrets.write(FLAKE..2 * FLAKE, "a newer secret")?;
    volume.flush()?;
    volume.write(NUGGET_SIZE, &mut [0xFF; 2 * FLAKE])?;
    machine.faults.schedule(0, Fault::Stop);
    assert!(volume.write(0, &mut [0xFF; 2 * FLAKE]).is_err());
    machine.cut_power();
    Ok([main, secrets])
}

fn save_disk(disk: &Disk, path: &Path) -> Result {
    let mut bytes = vec![0; disk.length()? as usize];
    disk.read(0, &mut bytes)?;
    Ok(fs::write(path, bytes)?)
}

fn main() -> Result {
    let output_directory =
        PathBuf::from(std::env::args_os().nth(1).ok_or("usage: fixtures DIRECTORY")?);
    for (seed, name, create_volume) in [
        (1, "closed", create_closed_volume as fn(&Machine) -> _),
        (2, "cut", create_crashed_volume),
    ] {
        let (machine, directory) = (Machine::new(seed), output_directory.join(name));
        fs::create_dir_all(&directory)?;
        for TrackedRegion { region, contents } in create_volume(&machine)? {
            fs::write(directory.join(region.name()).with_extension("raw"), contents)?;
        }
        save_disk(&machine.image, &directory.join("disk.img"))?;
        save_disk(&machine.counter, &directory.join("counter"))?;
        fs::write(directory.join("key"), PASSPHRASE)?;
    }
    Ok(())
}
