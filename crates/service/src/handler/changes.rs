//! The requests that change a volume's regions, ciphers and mirrors.

use std::ops::ControlFlow;

use indicatif::HumanBytes;
use sluicebox_cipher::CipherId;
use sluicebox_control::request::{AddMirror, AddRegion, Grow, Rekey, SwitchCipher};
use sluicebox_control::response::{Conversion, GrowReport, PanicReport, RegionReport, RekeyReport};
use sluicebox_volume::{Error as VolumeError, Region, Volume};

use crate::cipher;
use crate::error::{Error, Result};
use crate::open::OpenVolume;
use crate::reports::build_keys_report;

const EXTENTS_PER_QUERY: usize = 4096;

/// Gets the processed and the total bytes. Returning `Break` cancels the request.
pub type OnProgress<'a> = &'a mut dyn FnMut(u64, u64) -> ControlFlow<()>;

pub fn switch_cipher(
    open_volume: &OpenVolume,
    request: &SwitchCipher,
    on_progress: OnProgress,
) -> Result<RegionReport> {
    let (cipher, convert) = cipher::validate_switch(request)?;
    let region = open_volume.find_region(&request.region)?;
    region.switch(cipher, convert)?;
    if request.wait {
        wait_for_background_task(open_volume, &region, on_progress)?;
    }
    get_region_report(open_volume, &region)
}

pub fn add_region(open_volume: &OpenVolume, request: &AddRegion) -> Result<RegionReport> {
    let cipher =
        cipher::parse_cipher(request.cipher.as_deref().unwrap_or("auto"), request.experimental)?;
    let region = open_volume.volume.add_region(&request.name, request.size, cipher)?;
    get_region_report(open_volume, &region)
}

pub fn grow_region(open_volume: &OpenVolume, request: &Grow) -> Result<GrowReport> {
    let region = open_volume.find_region(&request.region)?;
    region.grow(request.size.saturating_add(if request.relative { region.size() } else { 0 }))?;
    Ok(GrowReport { region: get_region_report(open_volume, &region)?, devices: Vec::new() })
}

pub fn add_mirror(
    open_volume: &OpenVolume,
    request: &AddMirror,
    on_progress: OnProgress,
) -> Result<RegionReport> {
    let added = cipher::parse_cipher(&request.cipher, request.experimental)?;
    let region = open_volume.find_region(&request.region)?;
    let before = get_region_report(open_volume, &region)?;
    if before.mirror.is_some() {
        let message = format!("the region {:?} has a mirror already", before.name);
        return Err(VolumeError::Exists(message).into());
    }
    let (strong, fast) = assign_mirror_ciphers(cipher::parse_cipher(&before.cipher, true)?, added)?;
    check_space_for_copy(open_volume, &region)?;
    region.add_mirror(strong, fast)?;
    if request.wait {
        wait_for_background_task(open_volume, &region, on_progress)?;
    }
    get_region_report(open_volume, &region)
}

pub fn remove_mirror(open_volume: &OpenVolume, name: &str) -> Result<RegionReport> {
    let region = open_volume.find_region(name)?;
    region.remove_mirror()?;
    get_region_report(open_volume, &region)
}

pub fn destroy_mirror_keys(open_volume: &OpenVolume) -> Result<PanicReport> {
    let regions = open_volume.volume.destroy_mirror_keys()?;
    let unconverted = open_volume
        .get_status()
        .regions
        .into_iter()
        .filter(|region| region.convert != Conversion::None && regions.contains(&region.name))
        .map(|region| region.name)
        .collect();
    Ok(PanicReport { regions, unconverted })
}

pub fn rekey_volume(
    volume: &Volume,
    request: &Rekey,
    on_progress: OnProgress,
) -> Result<RekeyReport> {
    volume.rekey(&request.key_change, on_progress).map_err(|error| match error {
        VolumeError::Interrupted => Error::failure(
            "no key is changed: earlier rekeys have to end first",
        )
        .with_hint("run it again; their re-encryption continues whenever the volume is served"),
        _ => error.into(),
    })?;
    if request.wait {
        volume.wait_for_rekey(on_progress).map_err(describe_unfinished_task)?;
    }
    Ok(RekeyReport {
        finished: volume.status().rekey.is_none(),
        keys: build_keys_report(volume.keys()),
    })
}

/// Returns the ciphers of the strong copy and of the fast copy.
fn assign_mirror_ciphers(current: CipherId, added: CipherId) -> Result<(CipherId, CipherId)> {
    if current == added {
        return Err(Error::failure(format!("the region is under {current} already"))
            .with_hint("a mirror takes a second cipher; `sluicebox ciphers` lists them"));
    }
    Ok(if added.is_faster_than(current) { (current, added) } else { (added, current) })
}

/// Fails if the host lacks the space for a second copy of `region`. With a sparse image, the engine
/// would get `ENOSPC` only during the copy.
fn check_space_for_copy(open_volume: &OpenVolume, region: &Region) -> Result<()> {
    let Some(free) = open_volume.image.count_free_bytes_if_sparse()? else { return Ok(()) };
    let needed = count_allocated_bytes(region)?;
    if needed > free {
        let (needed, free) = (HumanBytes(needed), HumanBytes(free));
        let message = format!("a second copy takes {needed}, and the host has {free} free");
        return Err(Error::failure(message).with_hint("free space on the host's disk"));
    }
    Ok(())
}

fn count_allocated_bytes(region: &Region) -> Result<u64> {
    let (mut offset, mut allocated_bytes) = (0, 0);
    while offset < region.size() {
        for extent in region.runs(offset, region.size() - offset, EXTENTS_PER_QUERY)? {
            offset += extent.length;
            allocated_bytes += if extent.zero { 0 } else { extent.length };
        }
    }
    Ok(allocated_bytes)
}

fn wait_for_background_task(
    open_volume: &OpenVolume,
    region: &Region,
    on_progress: OnProgress,
) -> Result<()> {
    open_volume.volume.wait_for_conversion(region, on_progress).map_err(describe_unfinished_task)
}

fn describe_unfinished_task(error: VolumeError) -> Error {
    match error {
        VolumeError::Interrupted => {
            Error::failure("the change is made, but its background task is not finished")
                .with_hint("nothing is lost; the task continues whenever the volume is served")
        }
        _ => Error::from(error)
            .with_context("the change is made, but its background task has stopped"),
    }
}

fn get_region_report(open_volume: &OpenVolume, region: &Region) -> Result<RegionReport> {
    let mut reports = open_volume.get_status().regions.into_iter();
    Ok(reports.find(|report| report.name == region.name()).ok_or(VolumeError::Removed)?)
}
