//! Unlocking an existing backup with the keys of its volume, in order to update it.

use std::sync::Arc;

use sluicebox_block::Storage;
use sluicebox_engine::{Error, IoOptions, PreviousBackup, Result};
use sluicebox_format::Platform;
use sluicebox_format::header::Header;
use sluicebox_format::header::copies::HeaderCopy;
use sluicebox_format::header::region::RegionSpec;
use uuid::Uuid;

use super::Image;
use crate::freshness::headers::{UnlockedHeaders, create_image_source};
use crate::freshness::plan::{TornCommitPolicy, plan_recovery};

/// Reads the committed state of the backup in `storage`. It starts no thread, so a running server can call it.
pub fn open_previous_backup(
    storage: &Arc<dyn Storage>,
    volume_header: &Header,
    platform: &Arc<dyn Platform>,
) -> Result<PreviousBackup> {
    let image = Image::read_from_device(storage.clone(), |storage| {
        storage.invalidate_cache(0..storage.length()?)
    })?;
    image.require_backup_of(Uuid::from_bytes(volume_header.public.uuid))?;
    let decrypt =
        |copy: HeaderCopy| Some((volume_header.open_other(&copy.header, platform)?, copy));
    let candidates: Vec<_> = image.copies.into_iter().filter_map(decrypt).collect();
    if candidates.is_empty() {
        return Err(Error::KeysChanged);
    }
    let source = create_image_source(image.storage, platform.clone(), image.header_digests);
    let headers = UnlockedHeaders { source, candidates, rejected_digests: Vec::new() };

    let mut plan = plan_recovery(&headers, None, IoOptions::BLOCKING, TornCommitPolicy::Discard)?;
    plan.require_no_losses(&headers.source)?;
    require_same_keys(&plan.state.header, volume_header)?;
    Ok(PreviousBackup {
        geometry: plan.state.header.public.geometry,
        last_record: plan.state.records.pop().expect("a plan has at least one record"),
        header_write_order: headers.source.get_header_write_order(plan.state.source_header_digest),
    })
}

/// Fails if `earlier` has a key that `current` has replaced. Ciphertext under that key must not stay in a backup.
pub fn require_same_keys(earlier: &Header, current: &Header) -> Result<()> {
    let is_removed = |old: &&RegionSpec| current.public.regions.iter().all(|new| new.id != old.id);
    let removed_generations: Vec<_> = earlier
        .public
        .regions
        .iter()
        .filter(is_removed)
        .flat_map(|region| region.main.generations())
        .collect();
    let are_keys_unchanged = earlier.secrets.keys.iter().all(|(generation, key)| {
        removed_generations.contains(generation)
            || current
                .secrets
                .keys
                .get(generation)
                .is_some_and(|current| current.digest() == key.digest())
    });
    let is_metadata_key_unchanged =
        earlier.secrets.metadata_generation == current.secrets.metadata_generation;
    if are_keys_unchanged && is_metadata_key_unchanged { Ok(()) } else { Err(Error::KeysChanged) }
}
