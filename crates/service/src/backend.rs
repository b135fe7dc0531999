//! The interface between a server and the Sluicebox or LUKS volume that it serves.

use std::path::Path;
use std::sync::Arc;

use sluicebox_block::BlockDevice;
use sluicebox_control::response::StatusReport;
use sluicebox_nbd::Exports;
use uuid::Uuid;

use crate::error::Result;
use crate::image::ImageFile;
use crate::open::OpenVolume;
use crate::region_device::RegionDevice;

pub trait VolumeBackend: Exports {
    fn uuid(&self) -> Uuid;

    fn image(&self) -> &ImageFile;

    fn counter_path(&self) -> Option<&Path>;

    /// The sector size that the volume's contents require of a device, if any.
    fn sector_size(&self) -> Option<u32>;

    /// Returns the canonical name and the size of the export that a client requests as `name`.
    fn resolve_export(&self, name: &str) -> Result<(String, u64)>;

    fn get_status(&self) -> StatusReport;

    /// Fails for a LUKS volume.
    fn as_sluicebox_volume(&self) -> Result<&OpenVolume>;

    /// Runs checkpoints and write-back until the volume is closed or has failed.
    fn run_maintenance(&self);

    /// Runs conversions, mirror builds and rekeys until the volume is closed or has failed.
    fn run_background_tasks(&self) {}

    /// Rejects all further writes, and releases the locks that would prevent reopening the volume.
    fn abandon(&self, cause: &str);

    fn close(&self) -> Result<()>;
}

/// Each current region is an export with the region's name.
impl Exports for OpenVolume {
    fn list_names(&self) -> Vec<String> {
        self.volume.regions().iter().map(|region| region.name().to_owned()).collect()
    }

    fn find_device(&self, name: &str) -> Option<Arc<dyn BlockDevice>> {
        Some(Arc::new(RegionDevice(self.volume.region(name)?)))
    }
}

impl VolumeBackend for OpenVolume {
    fn uuid(&self) -> Uuid {
        self.volume.uuid()
    }

    fn image(&self) -> &ImageFile {
        &self.image
    }

    fn counter_path(&self) -> Option<&Path> {
        self.counter_path.as_deref()
    }

    fn sector_size(&self) -> Option<u32> {
        None
    }

    fn resolve_export(&self, name: &str) -> Result<(String, u64)> {
        self.find_region(name).map(|region| (region.name().to_owned(), region.size()))
    }

    fn get_status(&self) -> StatusReport {
        OpenVolume::get_status(self)
    }

    fn as_sluicebox_volume(&self) -> Result<&OpenVolume> {
        Ok(self)
    }

    fn run_maintenance(&self) {
        self.volume.run_maintenance();
        if let Some(failure) = self.volume.status().failure {
            self.abandon(&failure);
        }
    }

    fn run_background_tasks(&self) {
        self.volume.run_background_tasks();
    }

    fn abandon(&self, cause: &str) {
        self.volume.abort(cause);
        tracing::error!("{cause}; the counter is released");
    }

    fn close(&self) -> Result<()> {
        OpenVolume::close(self)
    }
}
