//! Reads an image's header without a key.

use std::path::Path;

use sluicebox_control::response::LuksReport;
use sluicebox_luks::Header;
use sluicebox_volume::Summary;

use crate::error::Result;
use crate::identify::{Format, identify_format};
use crate::image::ImageFile;
use crate::luks::{LockedLuks, build_luks_report};
use crate::open::{self, LuksOptions};
use crate::ui::Ui;

/// The contents of a header. Nothing in it is authenticated.
pub enum ImageInfo {
    /// A Sluicebox volume.
    Sluicebox(Box<Summary>),
    /// A LUKS volume.
    Luks(Box<LuksInfo>),
}

/// A LUKS volume.
pub struct LuksInfo {
    /// The parsed header.
    pub header: Header,
    /// The fields that `status` shows too.
    pub report: LuksReport,
    /// The size of the data. `None` if the image is a detached header or is truncated.
    pub size: Option<u64>,
}

/// Reads the header of the image at `path`. It takes no lock, so it works while the image is served.
pub fn read_image_info(path: &Path, luks: &LuksOptions, ui: Ui) -> Result<ImageInfo> {
    let image = ImageFile::open(path, false)?;
    let (storage, header) = (image.open_unlocked_storage()?, luks.header.as_deref());
    if luks.enabled || header.is_some() || matches!(identify_format(&*storage), Ok(Format::Luks)) {
        let locked = LockedLuks::read(image, storage, header, ui)?;
        let (size, report) = (locked.get_size_if_complete()?, build_luks_report(&locked.header));
        return Ok(ImageInfo::Luks(Box::new(LuksInfo { header: locked.header, report, size })));
    }
    Ok(ImageInfo::Sluicebox(Box::new(open::read_header(&image, storage)?.summary())))
}
