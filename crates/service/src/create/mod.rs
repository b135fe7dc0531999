//! Creates a volume, for `format`, `serve --create` and `import`.
//!
//! All validation precedes the first write. Files get their names only when they are complete, so a
//! failure leaves no new file and changes no existing one.

pub(crate) mod destination;

use std::path::Path;
use std::sync::Arc;

use sluicebox_block::Storage;
use sluicebox_cipher::CipherId;
use sluicebox_control::response::StatusReport;
use sluicebox_counter::tpm::Tpm;
use sluicebox_volume::{
    Error as VolumeError, FormatOptions, HeaderSigningKey, Kdf, SECTOR_SIZE, Volume,
};

use crate::counter::{CounterSearchPaths, LockedCounterFile};
use crate::error::{Error, ErrorCode, Result};
use crate::image::ImageFile;
use crate::keys::input;
use crate::open::{OpenOptions, OpenVolume};
use crate::os::{self, file, signals};
use crate::ui::Ui;
use crate::{cipher, tpm};
use destination::Destination;

/// The cost of Argon2id. A missing value is calibrated for this machine.
#[derive(Clone, Copy, Debug, Default)]
pub struct KdfOptions {
    /// The memory in bytes.
    pub memory: Option<u64>,
    /// The number of passes.
    pub iterations: Option<u32>,
}

impl KdfOptions {
    pub(crate) fn calibrate(self, ui: Ui) -> Result<Kdf> {
        let _spinner = ui.start_spinner("Measuring Argon2id");
        Ok(Kdf::calibrate(self.memory, self.iterations, os::detect_platform().memory)?)
    }
}

/// The parameters of a new volume.
#[derive(Clone, Copy, Debug, Default)]
pub struct CreateOptions {
    /// The cipher. The default is the fastest on this CPU.
    pub cipher: Option<CipherId>,
    /// Allow an experimental cipher.
    pub allow_experimental: bool,
    /// Allocate all of the image's space now.
    pub preallocate: bool,
    /// The cost of the first keyslot.
    pub kdf: KdfOptions,
    /// Overwrite an image that has data, and replace an existing counter.
    pub force: bool,
}

/// Formats the given storage, and returns the volume, open for writing.
pub(crate) type FormatStorage<'a> = Box<dyn FnOnce(Arc<dyn Storage>) -> Result<Volume> + 'a>;

/// Creates an empty volume at `path`, and closes it. On a block device `size` defaults to the
/// largest size that fits.
pub fn format_volume(
    path: &Path,
    size: Option<u64>,
    options: &CreateOptions,
    open_options: &OpenOptions,
) -> Result<StatusReport> {
    let open_volume = create_empty_volume(path, size, options, open_options)?;
    open_volume.close().map(|()| open_volume.get_status())
}

/// Like [`format_volume`], but returns the volume open for writing.
pub(crate) fn create_empty_volume(
    path: &Path,
    size: Option<u64>,
    options: &CreateOptions,
    open_options: &OpenOptions,
) -> Result<OpenVolume> {
    create_volume(path, size, options, open_options, |image, format| format(image.lock_storage()?))
}

/// Creates a volume whose contents `build` writes. The image and the counter get their names only
/// after `build` has succeeded.
pub(crate) fn create_volume(
    path: &Path,
    size: Option<u64>,
    options: &CreateOptions,
    open_options: &OpenOptions,
    build: impl FnOnce(&ImageFile, FormatStorage) -> Result<Volume>,
) -> Result<OpenVolume> {
    let ui = open_options.ui;
    validate_open_options(open_options)?;
    let cipher = options.cipher.unwrap_or_else(CipherId::auto);
    let cipher = cipher::validate_cipher(cipher, options.allow_experimental)?;
    let destination = Destination::inspect(path, options.force, ui)?;
    let size =
        destination.select_volume_size(size.map(|it| round_up_to_sectors(it, ui)), cipher)?;
    let kdf = options.kdf.calibrate(ui)?;
    let signing_key = HeaderSigningKey::random(&*os::detect_platform());
    let mut format_options = FormatOptions::new(signing_key, size, kdf);
    format_options.cipher = cipher;
    format_options.preallocate = options.preallocate;
    format_options.check()?;
    let counter_paths = open_options.list_counter_paths(format_options.signing_key.uuid())?;
    reject_image_as_counter(path, open_options)?;
    let old_counter = find_replaceable_counter(&counter_paths, options.force)?;
    let key = input::read_new_key(open_options.key_file.as_deref(), path, ui)?;

    signals::defer_interrupts()?;
    let (staged_counter, counter) = counter_paths.stage(old_counter.as_ref())?;
    let (counter, tpm) = tpm::wrap_counter(open_options.tpm.as_ref(), counter, Tpm::wrap_enrolling);
    let (staged_image, image) = destination.stage()?;
    let format = |storage| {
        let _spinner = ui.start_spinner("Formatting");
        sluicebox_volume::format(storage, counter, os::detect_platform(), &format_options, &key)
            .map_err(|error| match error {
                VolumeError::NoSpace => image
                    .add_path_context(error)
                    .with_hint("free some space, or choose a smaller size"),
                _ => image.add_path_context(error),
            })
    };
    let volume = build(&image, Box::new(format))?;
    // A device is already overwritten, so it gets its counter even after an interrupt.
    if let Some(staged_image) = staged_image {
        signals::check_interrupted()?;
        staged_image.publish()?;
    }
    let counter = staged_counter.publish(ui).map_err(|error| {
        error.with_hint("the volume was made; `sluicebox adopt` gives it a counter")
    })?;
    Ok(OpenVolume { volume, image, counter_path: Some(counter.path), tpm })
}

/// Rounds `size` up to whole sectors, and notifies the user if that changes it.
pub fn round_up_to_sectors(size: u64, ui: Ui) -> u64 {
    let rounded = size.checked_next_multiple_of(SECTOR_SIZE).unwrap_or(size);
    if rounded != size {
        ui.show_note(format_args!(
            "the size is rounded up to {rounded} bytes, a multiple of {SECTOR_SIZE}"
        ));
    }
    rounded
}

fn validate_open_options(options: &OpenOptions) -> Result<()> {
    if options.uuid.is_some() {
        return Err(Error::failure(
            "--uuid names a volume that exists; a new one's cannot be chosen",
        )
        .with_hint("leave it out: a UUID is the hash of the volume's own signing key"));
    }
    if options.identity.is_some() {
        return Err(Error::failure("a new volume starts with a passphrase or a key file")
            .with_hint("leave out --identity, and then run `sluicebox key add --recipient`"));
    }
    Ok(())
}

fn reject_image_as_counter(image: &Path, options: &OpenOptions) -> Result<()> {
    if let Some(counter) = &options.counter
        && file::make_absolute(counter)? == file::make_absolute(image)?
    {
        return Err(Error::failure("--counter names the image itself")
            .with_hint("the counter is a separate file, best kept on another disk"));
    }
    Ok(())
}

/// Returns the existing counter file, if any. Fails if it is not empty and `force` is false.
fn find_replaceable_counter(
    paths: &CounterSearchPaths,
    force: bool,
) -> Result<Option<LockedCounterFile>> {
    match paths.find(true)? {
        Some(old) if !old.is_empty() && !force => Err(Error::new(
            ErrorCode::Busy,
            format!("the counter {} exists already", old.location.path.display()),
        )
        .with_hint("it may belong to another volume; name another with --counter, or replace it with `sluicebox format --force`")),
        old => Ok(old),
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use super::*;

    #[test]
    fn another_volumes_counter_is_replaced_only_with_force() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("counter");
        let paths = CounterSearchPaths::new(Some(&path), uuid::Uuid::nil()).unwrap();
        let find = |force| {
            find_replaceable_counter(&paths, force).map(|old| old.is_some()).map_err(|it| it.code)
        };
        assert_eq!(find(false), Ok(false));
        fs::write(&path, "").unwrap();
        assert_eq!(find(false), Ok(true));
        fs::write(&path, "counter").unwrap();
        assert_eq!((find(false), find(true)), (Err(ErrorCode::Busy), Ok(true)));
    }

    #[test]
    fn the_counter_cannot_be_the_image() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("image");
        let options = OpenOptions::for_test(path.clone());
        assert!(reject_image_as_counter(&path, &options).is_err());
        assert!(reject_image_as_counter(&directory.path().join("other"), &options).is_ok());
    }
}
