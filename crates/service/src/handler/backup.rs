//! Writes a backup into the file that is attached to the request.

use std::sync::Arc;

use sluicebox_control::request::Backup;
use sluicebox_control::response::BackupReport;
use sluicebox_storage::FileStorage;
use sluicebox_volume::{BackupKind, BackupVersion, Error as VolumeError};

use super::changes::OnProgress;
use crate::error::{Error, Result};
use crate::open::OpenVolume;
use crate::reports::build_damage_report;
use crate::text::format_time;

/// Returns `None`, and leaves the file unchanged, if the previous backup is encrypted under keys
/// that the volume no longer has.
pub fn write_backup(
    open_volume: &OpenVolume,
    request: &Backup,
    on_progress: OnProgress,
) -> Result<Option<BackupReport>> {
    let file = request.destination.0.clone().ok_or_else(|| {
        Error::failure("no open file came with the request")
            .with_hint("send one as SCM_RIGHTS, or run `sluicebox backup`")
    })?;
    if let Some((time, sequence)) = request.replaces {
        let result = open_volume.volume.require_version_reached(BackupVersion { time, sequence });
        result.map_err(|error| open_volume.image.add_path_context(error))?;
    }
    let storage = FileStorage::new(file, true).map_err(crate::error::convert_open_error);
    let kind = if request.full { BackupKind::Full } else { BackupKind::Incremental };
    let backup = open_volume.volume.begin_backup(Arc::new(storage?), kind);
    match backup.and_then(|backup| backup.finish(on_progress)) {
        Ok(report) => Ok(Some(BackupReport {
            time: format_time(report.time),
            incremental: !request.full,
            stored_bytes: report.stored,
            copied: report.copied,
            checked: report.checked,
            repaired: report.repaired,
            damage: build_damage_report(&report.damage),
            recovered_flakes: report.damage.count_bad_copies(),
        })),
        Err(VolumeError::KeysChanged) if !request.full => Ok(None),
        Err(error @ VolumeError::InBackup(_)) => Err(error.into()),
        Err(error) => Err(open_volume.image.add_path_context(error)),
    }
}
