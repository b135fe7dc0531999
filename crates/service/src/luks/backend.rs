//! A LUKS volume in a server. It has one export, and supports no volume request but `status`.

use std::path::Path;
use std::sync::Arc;

use sluicebox_block::BlockDevice;
use sluicebox_control::response::{Conversion, RegionReport, StatusReport};
use sluicebox_nbd::Exports;
use uuid::Uuid;

use super::unlock::{OpenLuks, build_luks_report};
use crate::backend::VolumeBackend;
use crate::error::{Context, Error, Result};
use crate::identify::LUKS_WARNING;
use crate::image::ImageFile;
use crate::open::{OpenVolume, describe_missing_region};

/// The name of a Sluicebox volume's first region, so that clients need no change after an import.
const EXPORT_NAME: &str = "main";

impl Exports for OpenLuks {
    fn list_names(&self) -> Vec<String> {
        vec![EXPORT_NAME.to_owned()]
    }

    fn find_device(&self, name: &str) -> Option<Arc<dyn BlockDevice>> {
        self.resolve_export(name).is_ok().then(|| self.volume.clone() as _)
    }
}

impl VolumeBackend for OpenLuks {
    fn uuid(&self) -> Uuid {
        self.header.uuid
    }

    fn image(&self) -> &ImageFile {
        &self.image
    }

    fn counter_path(&self) -> Option<&Path> {
        None
    }

    fn sector_size(&self) -> Option<u32> {
        Some(self.header.segment.sector_size)
    }

    fn resolve_export(&self, name: &str) -> Result<(String, u64)> {
        if !name.is_empty() && !name.eq_ignore_ascii_case(EXPORT_NAME) {
            return Err(describe_missing_region(name));
        }
        Ok((EXPORT_NAME.into(), self.volume.size()))
    }

    fn get_status(&self) -> StatusReport {
        let (size, cipher) = (self.volume.size(), self.header.segment.mode.name());
        let region = RegionReport {
            name: EXPORT_NAME.into(),
            size,
            cipher: cipher.into(),
            convert: Conversion::None,
            ..RegionReport::default()
        };
        StatusReport {
            uuid: self.header.uuid,
            image: self.image.path.display().to_string(),
            size,
            cipher: cipher.into(),
            regions: vec![region],
            read_only: self.volume.is_read_only(),
            failure: self.volume.failure().map(str::to_owned),
            luks: Some(build_luks_report(&self.header)),
            ..StatusReport::default()
        }
    }

    fn as_sluicebox_volume(&self) -> Result<&OpenVolume> {
        Err(Error::failure(format!("only a Sluicebox volume can do this; {LUKS_WARNING}"))
            .with_context(self.image.path.display())
            .with_hint("`sluicebox import` makes one from it; cryptsetup manages the keys of LUKS"))
    }

    fn run_maintenance(&self) {
        self.volume.run_maintenance();
    }

    fn abandon(&self, cause: &str) {
        self.volume.record_failure(cause);
    }

    fn close(&self) -> Result<()> {
        self.volume.close().context(self.image.path.display())
    }
}
