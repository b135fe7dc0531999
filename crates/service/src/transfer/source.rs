//! The sources of a copy.

use std::sync::Arc;

use sluicebox_block::BlockDevice;
use sluicebox_block::Storage;
use sluicebox_volume::{NUGGET_SIZE, Region};

use crate::error::{Context, Error, ErrorCode, Result};
use crate::image::ImageFile;
use crate::luks::OpenLuks;

pub trait Source: Sync {
    fn size(&self) -> u64;

    /// Returns the first offset at or after `offset` that may hold nonzero bytes, or `None` if
    /// there is none.
    fn find_next_data(&self, offset: u64) -> Result<Option<u64>>;

    fn read(&self, offset: u64, buffer: &mut [u8]) -> Result<()>;
}

/// A file, a block device or an NBD export, byte for byte.
pub struct RawSource {
    pub image: ImageFile,
    pub storage: Arc<dyn Storage>,
    pub size: u64,
}

/// The plaintext of a LUKS volume.
pub struct LuksSource {
    pub luks: OpenLuks,
    /// If true, sectors that were never written are decrypted too. If false, they read as zeros.
    pub exact: bool,
}

/// The plaintext of a Sluicebox volume.
pub struct RegionPlaintext<'a> {
    pub region: &'a Region,
    pub image: &'a ImageFile,
}

fn add_read_context<T>(result: std::io::Result<T>, image: &ImageFile, offset: u64) -> Result<T> {
    let action = format_args!("cannot read {} near byte {offset}", image.path.display());
    result.context(action).map_err(|error| Error { code: ErrorCode::Unreadable, ..error })
}

impl Source for RawSource {
    fn size(&self) -> u64 {
        self.size
    }

    fn find_next_data(&self, offset: u64) -> Result<Option<u64>> {
        add_read_context(self.storage.find_next_data(offset), &self.image, offset)
    }

    fn read(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        add_read_context(self.storage.read(offset, buffer), &self.image, offset)
    }
}

impl Source for LuksSource {
    fn size(&self) -> u64 {
        self.luks.volume.size()
    }

    fn find_next_data(&self, offset: u64) -> Result<Option<u64>> {
        let OpenLuks { volume, image, .. } = &self.luks;
        if self.exact {
            Ok(Some(offset))
        } else {
            add_read_context(volume.find_next_written(offset), image, offset)
        }
    }

    fn read(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        let OpenLuks { volume, image, .. } = &self.luks;
        let result = if self.exact {
            volume.read(offset, buffer)
        } else {
            volume.read_written(offset, buffer)
        };
        add_read_context(result, image, offset)
    }
}

impl Source for RegionPlaintext<'_> {
    fn size(&self) -> u64 {
        self.region.size()
    }

    /// The cost of a query grows with the extent's length, so only a zero extent is followed past
    /// one nugget.
    fn find_next_data(&self, mut offset: u64) -> Result<Option<u64>> {
        let get_first_extent = |offset, length| {
            let runs = self.region.runs(offset, length, 1);
            runs.map(|runs| runs[0]).map_err(|error| self.image.add_path_context(error))
        };
        while let remaining @ 1.. = self.size() - offset {
            if !get_first_extent(offset, remaining.min(NUGGET_SIZE))?.zero {
                return Ok(Some(offset));
            }
            offset += get_first_extent(offset, remaining)?.length;
        }
        Ok(None)
    }

    fn read(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
        self.region
            .read_and_evict(offset, buffer)
            .map_err(|error| self.image.add_path_context(error))
    }
}
