//! Decides whether the destination of a new volume, an export or a backup may be overwritten.

use std::path::Path;

use sluicebox_cipher::CipherId;
use sluicebox_volume::find_largest_size;

use crate::error::{Context, Error, ErrorCode, Result};
use crate::identify::{Format, identify_format};
use crate::image::{self, ImageFile};
use crate::os::directories::OwnedPath;
use crate::os::file;
use crate::os::staged::StagedFile;
use crate::text::format_size;
use crate::ui::Ui;

/// The blank check reads blocks of this size: all blocks near each end, and a sample of the rest.
const SAMPLE_SIZE: u64 = 256 << 10;
const SAMPLES_AT_EACH_END: u64 = 256;
const SAMPLES_BETWEEN: u64 = 512;

pub enum Destination {
    Missing(OwnedPath),
    File(ImageFile),
    Device(ImageFile),
}

impl Destination {
    /// Fails if `path` has data and `force` is false. An existing image stays locked, so that not
    /// even `force` can overwrite a volume that is in use.
    pub fn inspect(path: &Path, force: bool, ui: Ui) -> Result<Self> {
        if image::is_missing(path) {
            return Self::from_missing_path(OwnedPath::resolve(path)?);
        }
        let image = ImageFile::open(path, true)?;
        let storage = image.lock_storage()?;
        let destination = if image.is_device()? { Self::Device(image) } else { Self::File(image) };
        if !force && destination.get_existing_data(ui)?.is_some() {
            let contents = identify_format(&*storage).unwrap_or(Format::Unknown);
            let message =
                format!("{} exists already, and is not empty: it holds {contents}", path.display());
            return Err(Error::new(ErrorCode::Busy, message)
                .with_hint("choose another path, or add --force to destroy what it holds"));
        }
        Ok(destination)
    }

    /// The file or device, unless it is missing, empty or blank.
    pub fn get_existing_data(&self, ui: Ui) -> Result<Option<&ImageFile>> {
        Ok(match self {
            Self::Missing(_) => None,
            Self::File(file) => (file.length()? > 0).then_some(file),
            Self::Device(device) => has_nonzero_sample(device, ui)?.then_some(device),
        })
    }

    fn from_missing_path(location: OwnedPath) -> Result<Self> {
        let directory = file::get_parent_directory(&location.path);
        // A file that is created for a mistyped device name would be in devtmpfs, and lost at a
        // reboot.
        let message = if directory == Path::new("/dev") {
            format!("there is no device {}", location.path.display())
        } else if !directory.is_dir() {
            format!("there is no directory {}", directory.display())
        } else {
            return Ok(Self::Missing(location));
        };
        Err(Error::new(ErrorCode::Unreadable, message).with_hint("check the path"))
    }

    /// Validates the `requested` size. On a device the default is the largest size that fits.
    pub fn select_volume_size(&self, requested: Option<u64>, cipher: CipherId) -> Result<u64> {
        let Self::Device(device) = self else {
            return requested.ok_or_else(|| {
                Error::failure("an image file needs a size")
                    .with_hint("add --size, such as --size 10G")
            });
        };
        let name = device.path.display();
        let largest = find_largest_size(device.length()?, cipher)
            .ok_or_else(|| Error::failure(format!("{name} is too small to hold a volume")))?;
        if requested.is_some_and(|requested| requested > largest) {
            let message = format!("{name} can hold a volume of at most {}", format_size(largest));
            return Err(Error::failure(message)
                .with_hint("choose a larger device; `format` without --size uses all that fits"));
        }
        Ok(requested.unwrap_or(largest))
    }

    /// Returns the image to write. A file is staged, and replaces the destination only when it is
    /// published.
    pub fn stage(&self) -> Result<(Option<StagedFile>, ImageFile)> {
        let (location, old) = match self {
            Self::Missing(location) => (location.clone(), None),
            Self::File(old) => (OwnedPath::resolve(&old.path)?, Some(old.file()?)),
            Self::Device(device) => return Ok((None, device.clone())),
        };
        let path = location.path.clone();
        let (staged, file) = StagedFile::new(location, old)?;
        Ok((Some(staged), ImageFile::from_staged(path, file)))
    }
}

/// Sampling suffices, since partition tables, file systems and RAID members have metadata at one
/// end.
fn has_nonzero_sample(device: &ImageFile, ui: Ui) -> Result<bool> {
    let (storage, length) = (device.open_unlocked_storage()?, device.length()?);
    let mut hole_end = 0;
    let progress = ui.start_progress_bar("Checking that the device is blank");
    let mut buffer = vec![0; SAMPLE_SIZE as usize];
    for offset in list_sample_indices(length.div_ceil(SAMPLE_SIZE)).map(|index| index * SAMPLE_SIZE)
    {
        let buffer = &mut buffer[..SAMPLE_SIZE.min(length - offset) as usize];
        if offset >= hole_end {
            hole_end =
                storage.find_next_data(offset).context(device.path.display())?.unwrap_or(length);
        }
        if offset + buffer.len() as u64 <= hole_end {
            continue;
        }
        storage.read(offset, buffer).context(device.path.display())?;
        if buffer.iter().any(|&byte| byte != 0) {
            return Ok(true);
        }
        progress.update(offset, length);
    }
    Ok(false)
}

fn list_sample_indices(block_count: u64) -> impl Iterator<Item = u64> {
    let head_end = block_count.min(SAMPLES_AT_EACH_END);
    let tail_start = block_count.saturating_sub(SAMPLES_AT_EACH_END).max(head_end);
    let stride = (tail_start - head_end).div_ceil(SAMPLES_BETWEEN).max(1);
    (0..head_end)
        .chain((head_end..tail_start).step_by(stride as usize))
        .chain(tail_start..block_count)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::FileExt;

    use super::*;
    use crate::ui::TestUi;

    #[test]
    fn a_file_with_data_is_overwritten_only_with_force_and_never_while_locked() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("image");
        let inspect = |force| Destination::inspect(&path, force, &TestUi).map_err(|it| it.code);
        assert!(matches!(inspect(false), Ok(Destination::Missing(_))));
        std::fs::write(&path, "").unwrap();
        assert!(matches!(inspect(false), Ok(Destination::File(_))));
        std::fs::write(&path, "data").unwrap();
        assert!(matches!(inspect(false), Err(ErrorCode::Busy)));

        let _locked = inspect(true).unwrap();
        assert!(matches!(inspect(true), Err(ErrorCode::Busy)));
    }

    #[test]
    fn a_small_device_is_read_whole_and_a_large_one_in_bounded_time() {
        for block_count in [0, 1, 256, 300, 1024] {
            assert!(list_sample_indices(block_count).eq(0..block_count), "{block_count}");
        }
        assert_eq!(list_sample_indices(1 << 30).count(), 1024);
    }

    #[test]
    fn one_byte_at_either_end_of_a_large_device_counts_as_data() {
        let length = (1 << 40) + 512;
        for (byte, offset) in [(0, 0), (1, 0), (1, 60 << 20), (1, length - 1)] {
            let file = tempfile::tempfile().unwrap();
            file.set_len(length).unwrap();
            file.write_all_at(&[byte], offset).unwrap();
            let device = ImageFile::from_staged("device".into(), file);
            assert_eq!(has_nonzero_sample(&device, &TestUi), Ok(byte != 0), "{offset}");
        }
    }
}
