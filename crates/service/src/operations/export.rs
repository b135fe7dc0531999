//! Writes a region's plaintext as a sparse raw image.

use std::fs::{self, Metadata};
use std::io;
use std::ops::Range;
use std::os::unix::fs::FileTypeExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering};

use sluicebox_block::Storage;
use sluicebox_volume::{FLAKE_SIZE, Region};

use crate::create::destination::Destination;
use crate::error::{Context, Error, ErrorCode, Result};
use crate::image::{self, ImageFile};
use crate::open::{OpenOptions, OpenVolume};
use crate::os::{file, signals};
use crate::text::{format_size, quote_for_shell};
use crate::transfer::source::RegionPlaintext;
use crate::transfer::{self, Sink, eviction};

/// Write-back is started once per this many bytes, so that the final sync is short.
const WRITEBACK_INTERVAL: u64 = 16 << 20;
/// The number of bytes that are zeroed between two checks for an interrupt.
const MAX_ZEROING_LENGTH: u64 = 32 << 20;

/// The parameters of [`export_volume`].
#[derive(Clone, Copy, Debug, Default)]
pub struct ExportOptions<'a> {
    /// The region. Required if the volume has several.
    pub region: Option<&'a str>,
    /// Overwrite a destination that has data.
    pub force: bool,
}

/// A finished export.
pub struct ExportReport {
    /// The absolute path or the URI of the plaintext.
    pub path: PathBuf,
    /// The region's size in bytes.
    pub size: u64,
    /// The bytes that were written. The rest is zeros.
    pub data_bytes: u64,
}

/// Decrypts a region of the volume at `image` into `destination`.
pub fn export_volume(
    image: &Path,
    destination: &Path,
    options: ExportOptions,
    open_options: &OpenOptions,
) -> Result<ExportReport> {
    let ui = open_options.ui;
    validate_destination_path(image, destination)?;
    // The volume is opened first, so that its locks protect the image and the counter from `force`.
    let open_volume = open_options.open(image, false)?;
    let region = select_region(&open_volume, options.region)?;
    let destination = Destination::inspect(destination, options.force, ui)?;

    signals::defer_interrupts()?;
    let (staged, file) = destination.stage()?;
    let sink = RawSink::new(&file, region.size(), staged.is_some())?;
    let source = RegionPlaintext { region: &region, image: &open_volume.image };
    let data_bytes = transfer::copy_disk(&source, &sink, &*ui.start_progress_bar("Exporting"))?;
    sink.add_path_context(sink.storage.sync())?;
    open_volume.close()?;
    staged.into_iter().try_for_each(|staged| staged.publish())?;
    Ok(ExportReport { path: file.path.clone(), size: region.size(), data_bytes })
}

fn validate_destination_path(image: &Path, destination: &Path) -> Result<()> {
    let is_stream = |it: Metadata| it.file_type().is_fifo() || it.file_type().is_char_device();
    if destination == Path::new("-") || fs::metadata(destination).is_ok_and(is_stream) {
        return Err(Error::failure("export writes a file or a block device, not a stream")
            .with_hint(r#"use `sluicebox serve IMAGE --read-only --run 'nbdcopy "$uri" -'`"#));
    }
    if image::is_same_image(image, destination) {
        return Err(Error::new(
            ErrorCode::Busy,
            format!("{} is the source", destination.display()),
        )
        .with_hint("name another file or device for the plaintext"));
    }
    Ok(())
}

fn select_region(open_volume: &OpenVolume, name: Option<&str>) -> Result<Region> {
    let regions = open_volume.volume.regions();
    if name.is_none() && regions.len() > 1 {
        let names = Vec::from_iter(regions.iter().map(Region::name));
        let message = format!("the volume has {} regions: {}", names.len(), names.join(", "));
        return Err(Error::failure(message).with_hint(format!(
            "export each one with --region NAME; --region {} exports the first",
            quote_for_shell(Path::new(names[0]))
        )));
    }
    open_volume.find_region(name.unwrap_or_default())
}

struct RawSink<'a> {
    file: &'a ImageFile,
    storage: Arc<dyn Storage>,
    /// A new file reads as zeros. A device has old data, which must be zeroed.
    is_new: bool,
    bytes_since_writeback: AtomicU64,
}

impl<'a> RawSink<'a> {
    fn new(file: &'a ImageFile, length: u64, is_new: bool) -> Result<Self> {
        let sink = Self {
            file,
            storage: file.lock_storage()?,
            is_new,
            bytes_since_writeback: AtomicU64::new(0),
        };
        if !is_new && file.length()? < length {
            let (available, required) = (format_size(file.length()?), format_size(length));
            return Err(Error::failure(format!(
                "it has {available}, and the volume needs {required}"
            ))
            .with_context(file.path.display())
            .with_hint("choose a larger device"));
        }
        sink.add_path_context(sink.storage.resize(length))?;
        Ok(sink)
    }

    fn add_path_context<T>(&self, result: io::Result<T>) -> Result<T> {
        result.context(format_args!("cannot write {}", self.file.path.display()))
    }

    /// `fallocate` zeroes only whole sectors of a local device.
    fn write_zeros(&self, offset: u64, length: u64) -> io::Result<()> {
        match self.file.file() {
            Ok(device) if length.is_multiple_of(FLAKE_SIZE as u64) => {
                file::zero_range(device, offset, length)
            }
            _ => self.storage.write(offset, &vec![0; length as usize]),
        }
    }
}

impl Sink for RawSink<'_> {
    fn write(&self, offset: u64, bytes: &mut [u8]) -> Result<()> {
        self.add_path_context(self.storage.write(offset, bytes))?;
        if self.bytes_since_writeback.fetch_add(bytes.len() as u64, Ordering::Relaxed)
            >= WRITEBACK_INTERVAL
        {
            self.bytes_since_writeback.store(0, Ordering::Relaxed);
            self.storage.start_writeback();
        }
        eviction::evict_behind(&*self.storage, offset);
        Ok(())
    }

    fn skip(&self, mut bytes: Range<u64>) -> Result<()> {
        while !self.is_new
            && !bytes.is_empty()
            && let Some(data_start) =
                self.add_path_context(self.storage.find_next_data(bytes.start))?
            && data_start < bytes.end
        {
            signals::check_interrupted()?;
            bytes.start = bytes.end.min(data_start + MAX_ZEROING_LENGTH);
            self.add_path_context(self.write_zeros(data_start, bytes.start - data_start))?;
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_image_is_never_the_destination_under_any_name() {
        let directory = tempfile::tempdir().unwrap();
        let [image, link, other] = ["image", "link", "other"].map(|it| directory.path().join(it));
        fs::write(&image, "").unwrap();
        fs::hard_link(&image, &link).unwrap();
        let validate = |path| validate_destination_path(&image, path).map_err(|error| error.code);
        assert_eq!(validate(&image), Err(ErrorCode::Busy));
        assert_eq!(validate(&link), Err(ErrorCode::Busy));
        assert_eq!(validate(&other), Ok(()));
    }
}
