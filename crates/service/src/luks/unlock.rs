//! Reads a LUKS header and unlocks the volume.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use sluicebox_block::Storage;
use sluicebox_control::response::LuksReport;
use sluicebox_luks::{Budget, Error as LuksError, Header, Volume};

use crate::error::{Context, Error, ErrorCode, Result};
use crate::identify::{self, Format, LUKS_WARNING};
use crate::image::ImageFile;
use crate::keys::input;
use crate::os;
use crate::ui::Ui;

/// A LUKS volume before it is unlocked. Its header is read only once.
pub struct LockedLuks {
    image: ImageFile,
    storage: Arc<dyn Storage>,
    detached: Option<(PathBuf, Arc<dyn Storage>)>,
    pub header: Header,
}

/// An open LUKS volume.
pub struct OpenLuks {
    pub volume: Arc<Volume>,
    pub image: ImageFile,
    pub header: Header,
}

impl LockedLuks {
    pub fn read(
        image: ImageFile,
        storage: Arc<dyn Storage>,
        header: Option<&Path>,
        ui: Ui,
    ) -> Result<Self> {
        let Some(path) = header else {
            let header = read_header(&image.path, &*storage)?;
            return Ok(Self { image, storage, detached: None, header }.warn_if_damaged(ui));
        };
        let file = ImageFile::open(path, false)?;
        let detached = file.open_unlocked_storage()?;
        let header = read_header(&file.path, &*detached)?;
        // Nothing ties a header to its data, and writes under the wrong one would destroy a volume.
        let has_other_header = match identify::identify_format(&*storage) {
            Ok(Format::Luks) => Header::read(&*storage).is_ok_and(|embedded| {
                embedded.uuid != header.uuid || header.data(u64::MAX, true).is_err()
            }),
            Ok(Format::Sluicebox) => true,
            Ok(Format::Container(container)) => {
                let message = format!("this is {}, not LUKS data", container.description);
                return Err(Error::new(ErrorCode::Unreadable, message)
                    .with_context(image.path.display())
                    .with_hint(identify::describe_extraction(container, &image.path)));
            }
            // With a detached header, cryptsetup leaves the data device's old signatures in place.
            Ok(Format::RawDisk(_) | Format::Unknown) | Err(_) => false,
        };
        if has_other_header {
            let (image, file) = (image.path.display(), file.path.display());
            let message =
                format!("{image} has a header of its own, so it is not the data of {file}");
            return Err(Error::new(ErrorCode::Unreadable, message).with_hint(
                "check both paths; if that header is left from an earlier use, erase it first",
            ));
        }
        Ok(Self { image, storage, detached: Some((file.path, detached)), header }
            .warn_if_damaged(ui))
    }

    fn warn_if_damaged(self, ui: Ui) -> Self {
        if let Some(fault) = &self.header.ignored_copy {
            let path = self.header_path().display();
            ui.show_warning(format_args!("{path}: {fault}; `cryptsetup repair` rewrites it"));
        }
        self
    }

    fn header_path(&self) -> &Path {
        self.detached.as_ref().map_or(&self.image.path, |(path, _)| path)
    }

    fn compute_size(&self) -> Result<Result<u64, LuksError>> {
        let length = self.storage.length().context(self.image.path.display())?;
        Ok(self.header.data(length, self.detached.is_none()).map(|data| data.end - data.start))
    }

    /// The size of the data. `None` if the image is a detached header or is truncated.
    pub fn get_size_if_complete(&self) -> Result<Option<u64>> {
        match self.compute_size()? {
            Ok(size) => Ok(Some(size)),
            Err(LuksError::Detached | LuksError::Truncated { .. }) => Ok(None),
            Err(error) => Err(convert_luks_error(self.header_path(), error)),
        }
    }

    /// Validates the data segment, and only then asks for the key.
    pub fn unlock(self, key_file: Option<&Path>, ui: Ui) -> Result<OpenLuks> {
        self.compute_size()?.map_err(|error| convert_luks_error(&self.image.path, error))?;
        let detached = self.detached.as_ref().map(|(_, storage)| &**storage);
        let volume = input::try_existing_key(key_file, &self.image.path, ui, |key| {
            let _spinner = ui.start_spinner("Unlocking");
            let budget = Budget::new(os::detect_platform().memory);
            self.header
                .unlock(self.storage.clone(), detached, key, budget, self.image.writable)
                .map_err(|error| convert_luks_error(self.header_path(), error))
        })?;
        Ok(OpenLuks { volume: Arc::new(volume), image: self.image, header: self.header })
    }
}

pub fn build_luks_report(header: &Header) -> LuksReport {
    let (version, sector_size) = (header.version, header.segment.sector_size);
    LuksReport { version, sector_size, warning: LUKS_WARNING.into() }
}

fn read_header(path: &Path, storage: &dyn Storage) -> Result<Header> {
    identify::reject_other_format(path, storage, Format::Luks)?;
    Header::read(storage).map_err(|error| convert_luks_error(path, error))
}

fn convert_luks_error(path: &Path, error: LuksError) -> Error {
    let (code, hint) = match error {
        LuksError::NotLuks => {
            (ErrorCode::Unreadable, "check the path; name a detached header with --header")
        }
        LuksError::Damaged(_) | LuksError::NoKeyslot => (
            ErrorCode::Damaged,
            "name a backup of the header with --header, or try `cryptsetup repair` on a copy",
        ),
        LuksError::Unsupported(_) => (
            ErrorCode::Unreadable,
            "if you made it so, open it with cryptsetup and give that device to `sluicebox import`",
        ),
        LuksError::Reencrypting => (ErrorCode::Unreadable, "finish it with `cryptsetup reencrypt`"),
        LuksError::Detached => {
            (ErrorCode::Unreadable, "name the data as the image, and this file with --header")
        }
        LuksError::Truncated { .. } => (
            ErrorCode::Damaged,
            "copy the image again, whole; if this is only a header, name it with --header",
        ),
        LuksError::WrongKey => (ErrorCode::WrongKey, "check the passphrase or the key file"),
        LuksError::OutOfMemory { .. } => (
            ErrorCode::OutOfMemory,
            "free some memory or raise this process's limit; `cryptsetup luksConvertKey --pbkdf-memory` lowers the need",
        ),
        LuksError::Io(_) => (ErrorCode::Unreadable, "check the storage behind it"),
        LuksError::NoThread(_) => return Error::failure(error),
    };
    Error::new(code, error).with_context(path.display()).with_hint(hint)
}
