//! Creates a volume from a raw image, a block device, a LUKS volume or an NBD export.

use std::fs::File;
use std::ops::Range;
use std::panic::{self, AssertUnwindSafe};
use std::path::Path;
use std::sync::Arc;
use std::thread;

use sluicebox_block::Storage;
use sluicebox_control::response::StatusReport;
use sluicebox_volume::Volume;

use crate::create::{self, CreateOptions};
use crate::error::{Context, Error, ErrorCode, Result};
use crate::identify::{self, Format};
use crate::image::{self, ImageFile};
use crate::luks::LockedLuks;
use crate::open::OpenOptions;
use crate::os::{file, memory};
use crate::transfer::deferred_header::DeferredHeaderStorage;
use crate::transfer::eviction::EvictingSource;
use crate::transfer::source::{LuksSource, RawSource, RegionPlaintext, Source};
use crate::transfer::{self, Sink};
use crate::ui::Ui;

/// The disk to import, and how to interpret it.
#[derive(Clone, Copy, Debug)]
pub struct ImportSource<'a> {
    /// The file, block device or NBD URI.
    pub path: &'a Path,
    /// Import the bytes without identifying their format.
    pub raw: bool,
    /// The key file of a LUKS volume. The default is to ask the user.
    pub key_file: Option<&'a Path>,
    /// The detached header of a LUKS volume.
    pub luks_header: Option<&'a Path>,
    /// Whether the sectors that LUKS never wrote become zeros. `None` is `false`, with a note.
    pub zero_unwritten: Option<bool>,
}

/// A finished import.
pub struct ImportReport {
    /// The new volume, which is closed.
    pub status: StatusReport,
    /// The bytes that were written and compared. The rest is zeros.
    pub data_bytes: u64,
}

/// Creates a volume at `image` with the contents of `source`. The header is written only after the
/// copy has been read back and compared.
pub fn import_disk(
    source: &ImportSource,
    image: &Path,
    options: &CreateOptions,
    open_options: &OpenOptions,
) -> Result<ImportReport> {
    let ui = open_options.ui;
    let mut inputs = source.luks_header.into_iter().chain([source.path]);
    if inputs.any(|input| image::is_same_image(input, image)) {
        return Err(Error::new(ErrorCode::Busy, format!("{} is the source", image.display()))
            .with_hint("nothing is converted in place; name another file or device"));
    }
    let file = ImageFile::open(source.path, false)?;
    let _claim = claim_if_device(&file)?;
    let source = source.open(file, ui)?;

    let (size, mut data_bytes) = (Some(source.size()), 0);
    let open_volume =
        create::create_volume(image, size, options, open_options, |image, format| {
            let storage = Arc::new(DeferredHeaderStorage::new(image.lock_storage()?));
            let volume = format(storage.clone())?;
            data_bytes = fill_and_close_volume(&volume, image, &*source, ui)?;
            // The comparison must read from the disk, not from the page cache.
            let result = storage.length().and_then(|length| storage.invalidate_cache(0..length));
            result.context(image.path.display())?;
            let copy = RegionPlaintext { region: &volume, image };
            transfer::compare_disks(&*source, &copy, &*ui.start_progress_bar("Comparing"))?;
            storage.write_header().context(image.path.display())?;
            Ok(volume)
        })?;
    open_volume.close()?;
    Ok(ImportReport { status: open_volume.get_status(), data_bytes })
}

impl ImportSource<'_> {
    fn open(&self, file: ImageFile, ui: Ui) -> Result<Box<dyn Source>> {
        let storage = file.lock_storage()?;
        let format = self.select_format(&file, &*storage)?;
        let source: Box<dyn Source> = if format == Format::Luks {
            let locked = LockedLuks::read(file, storage.clone(), self.luks_header, ui)?;
            let luks = locked.unlock(self.key_file, ui)?;
            if self.zero_unwritten.is_none() {
                ui.show_note(
                    "every sector is imported, including those that LUKS never wrote; --zero-unwritten skips them",
                );
            }
            Box::new(LuksSource { luks, exact: self.zero_unwritten != Some(true) })
        } else {
            Box::new(open_raw(file, storage.clone(), format)?)
        };
        // The source is read twice, but the page cache helps only if all of the source fits.
        if source.size() > memory::count_available_bytes() / 2 {
            return Ok(Box::new(EvictingSource { source, storage }));
        }
        Ok(source)
    }

    /// The format that the options state, or else the one that the source's signature shows.
    fn select_format(&self, file: &ImageFile, storage: &dyn Storage) -> Result<Format> {
        if self.raw {
            return Ok(Format::Unknown);
        }
        if self.key_file.is_some() || self.luks_header.is_some() {
            return Ok(Format::Luks);
        }
        identify::identify_format(storage).map_err(|error| {
            Error::new(
                ErrorCode::Unreadable,
                format!("cannot read {}: {error}", file.path.display()),
            )
        })
    }
}

/// Prevents a block device from being mounted during the copy, for as long as the result is open.
fn claim_if_device(source: &ImageFile) -> Result<Option<File>> {
    if source.is_remote() || !source.is_device()? {
        return Ok(None);
    }
    let result = file::open_device_exclusively(&source.path, false);
    result.map(Some).map_err(|error| image::describe_open_failure(&source.path, false, error))
}

fn open_raw(image: ImageFile, storage: Arc<dyn Storage>, format: Format) -> Result<RawSource> {
    let (size, path) = (image.length()?, image.path.display());
    if size == 0 {
        return Err(Error::failure(format!("{path} is empty"))
            .with_hint("`sluicebox format` makes an empty volume"));
    }
    let (message, next_step) = match format {
        Format::Container(container) => (
            format!("{path} is {format}, not a raw image"),
            identify::describe_extraction(container, &image.path),
        ),
        Format::Sluicebox => (
            format!("{path} is {format} already"),
            "serve it with --read-only and import its URI".to_owned(),
        ),
        Format::Luks | Format::RawDisk(_) | Format::Unknown => {
            return Ok(RawSource { image, storage, size });
        }
    };
    Err(Error::failure(message)
        .with_hint(format!("{next_step}; --raw imports the file's own bytes")))
}

/// Copies `source` into `volume`, and closes the volume, after an error or a panic too. Returns the
/// bytes written.
fn fill_and_close_volume(
    volume: &Volume,
    image: &ImageFile,
    source: &dyn Source,
    ui: Ui,
) -> Result<u64> {
    thread::scope(|scope| {
        // The scope waits for the maintenance thread, which ends only when the volume is closed.
        let copied = panic::catch_unwind(AssertUnwindSafe(|| {
            thread::Builder::new()
                .spawn_scoped(scope, || volume.run_maintenance())
                .context("cannot start the maintenance thread")
                .map_err(|error| error.with_hint("raise `ulimit -u`, or the cgroup's pids.max"))?;
            let sink = RegionPlaintext { region: volume, image };
            transfer::copy_disk(source, &sink, &*ui.start_progress_bar("Importing"))
        }));
        let close_result = volume.close().map_err(|error| image.add_path_context(error));
        let copied = copied.unwrap_or_else(|payload| panic::resume_unwind(payload))?;
        close_result.map(|()| copied)
    })
}

impl Sink for RegionPlaintext<'_> {
    fn write(&self, offset: u64, bytes: &mut [u8]) -> Result<()> {
        self.region.write(offset, bytes).map_err(|error| self.image.add_path_context(error))
    }

    /// A new volume reads as zeros.
    fn skip(&self, _: Range<u64>) -> Result<()> {
        Ok(())
    }
}
