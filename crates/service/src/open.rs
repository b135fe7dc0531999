//! Opens a Sluicebox volume: locks the image, unlocks the header, and checks it against the counter.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use sluicebox_block::Storage;
use sluicebox_control::response::StatusReport;
use sluicebox_counter::MonotonicCounter;
use sluicebox_counter::tpm::Tpm;
use sluicebox_volume::{
    Access, Credential, Error as VolumeError, Image, KeyManager, Region, UnlockedImage, Volume,
};
use uuid::Uuid;

use crate::counter::{CounterSearchPaths, LockedCounterFile};
use crate::error::{Error, ErrorCode, Result};
use crate::identify::{self, Format};
use crate::image::ImageFile;
use crate::keys::identity::Identities;
use crate::keys::input;
use crate::tpm::{self, TpmMonitor};
use crate::ui::Ui;
use crate::{os, reports};

/// Where a volume's key and counter come from.
#[derive(Clone)]
pub struct OpenOptions {
    /// The key file, or with `identity` the file with its passphrase. The default is to ask `ui`.
    pub key_file: Option<PathBuf>,
    /// An age or SSH private key.
    pub identity: Option<PathBuf>,
    /// The counter file. The default is `UUID.rpmb` in the state directory.
    pub counter: Option<PathBuf>,
    /// Open read-only without the counter, so that freshness is not checked.
    pub no_counter: bool,
    /// Reject a volume with any other UUID.
    pub uuid: Option<Uuid>,
    /// The TPM that pins the counter.
    pub tpm: Option<Tpm>,
    /// Receives prompts, progress and warnings.
    pub ui: Ui,
}

/// Selects a LUKS volume instead of a Sluicebox volume.
#[derive(Clone, Debug, Default)]
pub struct LuksOptions {
    /// The image is a LUKS volume.
    pub enabled: bool,
    /// The detached header.
    pub header: Option<PathBuf>,
}

/// An open volume, with its image and its counter.
pub(crate) struct OpenVolume {
    pub volume: Volume,
    pub image: ImageFile,
    /// `None` if the volume was opened without its counter.
    pub counter_path: Option<PathBuf>,
    pub tpm: Option<TpmMonitor>,
}

impl OpenVolume {
    /// The empty `name` selects the first region.
    pub fn find_region(&self, name: &str) -> Result<Region> {
        self.volume.region(name).ok_or_else(|| describe_missing_region(name))
    }

    pub fn get_status(&self) -> StatusReport {
        StatusReport {
            image: self.image.path.display().to_string(),
            counter_path: self.counter_path.as_ref().map(|path| path.display().to_string()),
            tpm: self.tpm.as_ref().map(TpmMonitor::build_report),
            ..reports::build_status_report(self.volume.status())
        }
    }

    pub fn close(&self) -> Result<()> {
        self.volume.close().map_err(|error| self.image.add_path_context(error))?;
        self.tpm.iter().try_for_each(TpmMonitor::check_last_pin)
    }
}

impl OpenOptions {
    /// Opens the volume at `path`.
    pub(crate) fn open(&self, path: &Path, writable: bool) -> Result<OpenVolume> {
        if self.no_counter {
            self.validate_no_counter(writable)?;
        }
        let image = ImageFile::open(path, writable)?;
        let (unlocked, _) = self.unlock_header(&image, image.lock_storage()?)?;
        if !self.no_counter {
            return self.lock_counter(image, unlocked)?.open();
        }
        let volume =
            unlocked.open_without_counter().map_err(|error| image.add_path_context(error))?;
        self.ui.show_warning(
            "with --no-counter, freshness is not checked: this may be an older copy of the volume",
        );
        Ok(OpenVolume { volume, image, counter_path: None, tpm: None })
    }

    /// Opens the volume at `path` for writing. `prepare` runs after the check against the counter,
    /// and before the first write.
    pub(crate) fn open_with_key_manager<T>(
        &self,
        path: &Path,
        prepare: impl FnOnce(&KeyManager) -> Result<T>,
    ) -> Result<(OpenVolume, T)> {
        let image = ImageFile::open(path, true)?;
        let (unlocked, identities) = self.unlock_header(&image, image.lock_storage()?)?;
        let mut files = self.lock_counter(image, unlocked)?;
        let key_manager = (files.unlocked.key_manager(&mut *files.counter))
            .map_err(|error| add_path_context(&files.image, &files.counter_path, error))?;
        let prepared = prepare(&attach_identities(key_manager, identities))?;
        Ok((files.open()?, prepared))
    }

    /// Unlocks `header`, which the server of `image` has sent.
    pub(crate) fn unlock_key_manager(&self, header: &[u8], image: &Path) -> Result<KeyManager> {
        let (key_manager, identities) = self.try_credential(image, |credential| {
            Ok(KeyManager::unlock(header, credential, os::detect_platform())?)
        })?;
        self.check_uuid(key_manager.uuid())?;
        Ok(attach_identities(key_manager, identities))
    }

    /// Reads the header from `storage`, and only then asks for the key.
    pub(crate) fn unlock_header(
        &self,
        file: &ImageFile,
        storage: Arc<dyn Storage>,
    ) -> Result<(UnlockedImage, Option<Identities>)> {
        let image = read_header(file, storage)?;
        if !self.uuid.is_some_and(|uuid| image.has_uuid(uuid)) {
            self.check_uuid(image.summary().uuid)?;
        }
        let (unlocked, identities) = self.try_credential(&file.path, |credential| {
            let result = image.unlock_with(credential, os::detect_platform());
            result.map_err(|error| file.add_path_context(error))
        })?;
        // The UUID that was checked above was not authenticated yet.
        self.check_uuid(unlocked.uuid())?;
        Ok((unlocked, identities))
    }

    /// Fails if the options name a UUID other than `actual`.
    pub(crate) fn check_uuid(&self, actual: Uuid) -> Result<()> {
        match self.uuid {
            Some(expected) if expected != actual => Err(Error::new(
                ErrorCode::Unreadable,
                format!("this is volume {actual}, not {expected}"),
            )
            .with_hint("check the path and --uuid; if both are right, the image was replaced")),
            _ => Ok(()),
        }
    }

    pub(crate) fn list_counter_paths(&self, uuid: Uuid) -> Result<CounterSearchPaths> {
        CounterSearchPaths::new(self.counter.as_deref(), uuid)
    }

    fn validate_no_counter(&self, writable: bool) -> Result<()> {
        if writable {
            return Err(Error::failure("--no-counter is only for reading")
                .with_hint("add --read-only, or run `sluicebox adopt` to get a new counter"));
        }
        if self.identity.is_some() && self.uuid.is_none() {
            return Err(Error::failure(
                "anyone can make a volume for a public key, so --identity with --no-counter needs --uuid",
            )
            .with_hint("get the UUID from whoever granted you access, not from the image"));
        }
        Ok(())
    }

    /// Calls `unlock` with the key for `image`. Also returns the private keys, if any were used.
    fn try_credential<T>(
        &self,
        image: &Path,
        unlock: impl Fn(Credential<'_>) -> Result<T>,
    ) -> Result<(T, Option<Identities>)> {
        let Some(identity) = &self.identity else {
            return input::try_existing_key(self.key_file.as_deref(), image, self.ui, |key| {
                let _spinner = self.ui.start_spinner("Unlocking");
                Ok((unlock(Credential::Passphrase(key))?, None))
            });
        };
        let identities = Identities::read(identity, self.key_file.as_deref(), self.ui)?;
        let value =
            unlock(Credential::Identity(&identities)).map_err(|error| match error.code {
                ErrorCode::WrongKey => {
                    error.with_hint("an owner grants access with `sluicebox key add --recipient`")
                }
                _ => error,
            })?;
        Ok((value, Some(identities)))
    }

    fn lock_counter(&self, image: ImageFile, unlocked: UnlockedImage) -> Result<LockedVolumeFiles> {
        unlocked.refuse_backup().map_err(|error| image.add_path_context(error))?;
        let LockedCounterFile { location, counter, .. } =
            self.list_counter_paths(unlocked.uuid())?.find_required(image.writable)?;
        let (counter, tpm) = tpm::wrap_counter(self.tpm.as_ref(), counter, Tpm::wrap_verified);
        Ok(LockedVolumeFiles { image, unlocked, counter, counter_path: location.path, tpm })
    }
}

/// An image and its counter, both locked and not yet compared.
struct LockedVolumeFiles {
    image: ImageFile,
    unlocked: UnlockedImage,
    counter: Box<dyn MonotonicCounter>,
    counter_path: PathBuf,
    tpm: Option<TpmMonitor>,
}

impl LockedVolumeFiles {
    fn open(self) -> Result<OpenVolume> {
        let Self { image, unlocked, counter, counter_path, tpm } = self;
        let access = if image.writable { Access::ReadWrite } else { Access::ReadOnly };
        let volume = (unlocked.open(counter, access))
            .map_err(|error| add_path_context(&image, &counter_path, error))?;
        Ok(OpenVolume { volume, image, counter_path: Some(counter_path), tpm })
    }
}

/// Prefixes `error` with the path of the file that caused it.
fn add_path_context(image: &ImageFile, counter_path: &Path, error: VolumeError) -> Error {
    match error {
        VolumeError::Counter(_) | VolumeError::NoCounter => {
            Error::from(error).with_context(counter_path.display())
        }
        _ => image.add_path_context(error),
    }
}

/// Lets a rekey check that the private keys which unlocked `key_manager` keep their access.
fn attach_identities(key_manager: KeyManager, identities: Option<Identities>) -> KeyManager {
    identities.into_iter().fold(key_manager, KeyManager::with_identity)
}

pub(crate) fn describe_missing_region(name: &str) -> Error {
    Error::failure(format!("the volume has no region called {name:?} that its key opens"))
        .with_hint("`sluicebox region list` shows those that it has")
}

/// Reads the header without a key, so nothing in the result is authenticated.
pub(crate) fn read_header(file: &ImageFile, storage: Arc<dyn Storage>) -> Result<Image> {
    identify::reject_other_format(&file.path, &*storage, Format::Sluicebox)?;
    Image::read(storage).map_err(|error| match error {
        VolumeError::Io(_) => Error { code: ErrorCode::Unreadable, ..file.add_path_context(error) },
        _ => file.add_path_context(error),
    })
}

#[cfg(test)]
impl OpenOptions {
    /// Options that use the passphrase of [`TestUi`](crate::ui::TestUi) and the counter file `counter`.
    pub(crate) fn for_test(counter: PathBuf) -> Self {
        Self {
            key_file: None,
            identity: None,
            counter: Some(counter),
            no_counter: false,
            uuid: None,
            tpm: None,
            ui: &crate::ui::TestUi,
        }
    }
}
