//! Destroys all of a volume's keys.

use std::path::Path;

use sluicebox_control::Client;
use sluicebox_control::request::Erase;
use sluicebox_counter::tpm::Tpm;
use sluicebox_volume::{Image, UnlockedImage};
use uuid::Uuid;

use super::detach::stop_server;
use crate::error::Result;
use crate::identify::{self, Format};
use crate::image::ImageFile;
use crate::open::OpenOptions;
use crate::os::signals;
use crate::{discovery, target, tpm};

/// A volume whose keys have been destroyed.
pub struct ErasedVolume {
    /// The volume's UUID.
    pub uuid: Uuid,
    /// An error if the volume's server could not be stopped.
    pub stop_result: Result<()>,
}

/// Erases `volume`, which needs an owner's key. Returns `None` if it was erased already.
///
/// `confirm` gets the UUID and whether the volume is served. An error from it aborts the erasure.
pub fn erase_volume(
    volume: &Path,
    options: &OpenOptions,
    confirm: impl FnOnce(Uuid, bool) -> Result<()>,
) -> Result<Option<ErasedVolume>> {
    match discovery::find_servers(volume, options.ui)?.pop() {
        Some(client) => erase_served_volume(client, options, |uuid| confirm(uuid, true)).map(Some),
        None => erase_image(volume, options, |uuid| confirm(uuid, false)),
    }
}

/// Stops the server even if it has clients, since it has the keys in memory.
fn erase_served_volume(
    mut client: Client,
    options: &OpenOptions,
    confirm: impl FnOnce(Uuid) -> Result<()>,
) -> Result<ErasedVolume> {
    let key_manager = target::unlock_served_header(&mut client, options)?;
    confirm(key_manager.uuid())?;
    signals::defer_interrupts()?;
    client.call(Erase { key_change: key_manager.erase()? })?;
    let stop_result = stop_server(client, true)
        .map_err(|error| error.with_context("the server still has the keys in its memory"));
    Ok(ErasedVolume { uuid: key_manager.uuid(), stop_result })
}

/// Does not open the volume, so that a damaged or rolled-back image can be erased, and so that
/// erasing a copy does not advance the original's counter.
fn erase_image(
    path: &Path,
    options: &OpenOptions,
    confirm: impl FnOnce(Uuid) -> Result<()>,
) -> Result<Option<ErasedVolume>> {
    let image = ImageFile::open(path, true)?;
    let storage = image.lock_storage()?;
    identify::reject_other_format(&image.path, &*storage, Format::Sluicebox)?;
    if Image::complete_erasure(storage.clone()).map_err(|error| image.add_path_context(error))? {
        return Ok(None);
    }
    let (unlocked, _) = options.unlock_header(&image, storage)?;
    let uuid = unlocked.uuid();
    unlocked.require_owner()?;
    confirm(uuid)?;
    signals::defer_interrupts()?;
    if let Err(error) = erase_counter_shares(&unlocked, options) {
        options.ui.show_note(format_args!("no counter is changed: {error}"));
    }
    unlocked.erase().map_err(|error| image.add_path_context(error))?;
    Ok(Some(ErasedVolume { uuid, stop_result: Ok(()) }))
}

fn erase_counter_shares(unlocked: &UnlockedImage, options: &OpenOptions) -> Result<()> {
    let file = options.list_counter_paths(unlocked.uuid())?.find_required(true)?;
    let (counter, _monitor) =
        tpm::wrap_counter(options.tpm.as_ref(), file.counter, Tpm::wrap_verified);
    Ok(unlocked.erase_shares(counter)?)
}
