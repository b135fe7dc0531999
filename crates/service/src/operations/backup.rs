//! Writes a backup. The destination is opened with this process's permissions, and its descriptor
//! is passed to the process that has the volume open.
//!
//! Without `force`, a finished backup in the destination is *protected*: neither an older state of
//! the volume nor a backup with damage replaces it.

use std::path::{Path, PathBuf};
use std::sync::Arc;

use sluicebox_control::request::{Attachment, Backup, GetStatus, Verify};
use sluicebox_control::response::{BackupReport, DamageReport};
use sluicebox_volume::{BackupVersion, Error as VolumeError, Image};

use crate::create::destination::Destination;
use crate::discovery;
use crate::error::{Context, Error, ErrorCode, Result};
use crate::identify::{Format, identify_format};
use crate::image::{ImageFile, remote};
use crate::open::OpenOptions;
use crate::os::{device_stack, file, signals};
use crate::target::Target;
use crate::text::format_size;
use crate::ui::Ui;

/// The parameters of [`back_up_volume`].
#[derive(Clone, Copy, Debug, Default)]
pub struct BackupOptions {
    /// Copy all data, even if the previous backup could be updated.
    pub full: bool,
    /// Replace the previous backup even if it is later than the volume, or the volume is damaged.
    pub force: bool,
}

/// A backup that has been written.
#[derive(Debug)]
pub struct BackupOutcome {
    /// What was copied.
    pub report: BackupReport,
    /// The backup's path, if it has damage and so did not replace the protected backup.
    pub alternate_path: Option<PathBuf>,
}

/// Backs up `volume` to the file or block device `destination_path`. The caller must then call
/// [`BackupOutcome::check_damage`].
pub fn back_up_volume(
    volume: &Path,
    destination_path: &Path,
    options: BackupOptions,
    open_options: &OpenOptions,
) -> Result<BackupOutcome> {
    let ui = open_options.ui;
    validate_destination_path(destination_path)?;
    reject_own_device(volume, destination_path, ui)?;
    let destination = Destination::inspect(destination_path, true, ui)?;
    let previous = destination.get_existing_data(ui)?;
    let header = previous.map(read_backup_header).transpose()?;
    let protected_version =
        header.as_ref().and_then(Image::latest_backup).filter(|_| !options.force);
    let mut target = Target::open_for_reading(volume, open_options)?;
    if let Some((previous, header)) = previous.zip(header) {
        let status = target.execute_without_closing(GetStatus {}, "Reading")?;
        header.require_backup_of(status.uuid).map_err(|error| previous.add_path_context(error))?;
    }

    // Recently written files are still in the page cache, and would be empty in the backup.
    // Partitions, LVM and loop devices may lie between them and the device, so everything is synced.
    if target.server().is_some_and(|server| !server.devices.is_empty()) {
        file::sync_all_file_systems();
    }
    signals::defer_interrupts()?;
    if let Some(previous) = previous.filter(|_| !options.full)
        && let Some(report) =
            write_incremental_backup(&mut target, previous, protected_version, ui)?
    {
        return Ok(BackupOutcome { report, alternate_path: None });
    }
    write_full_backup(&mut target, &destination, protected_version, ui)
}

impl BackupOutcome {
    /// Warns about damage that was recovered from, and fails if the backup lacks any data.
    pub fn check_damage(&self, ui: Ui) -> Result<()> {
        let report = &self.report;
        if report.recovered_flakes > 0 {
            ui.show_warning(format_args!(
                "{} flakes are damaged in the volume, and came from a second copy or the earlier backup; run `sluicebox verify` on the volume",
                report.recovered_flakes
            ));
        }
        if report.repaired > 0 {
            ui.show_warning(format_args!(
                "{} of the earlier backup had damage, and were copied again; check its storage, and run `sluicebox verify --no-counter` on it",
                format_size(report.repaired)
            ));
        }
        if let Some(path) = &self.alternate_path {
            ui.show_warning(format_args!(
                "the earlier backup may have what is damaged, so it stays, and the new one is {}",
                path.display()
            ));
        }
        if let bytes @ 1.. = report.damage.damaged_bytes {
            let (code, adjective) = classify_damage(&report.damage);
            let message = format!(
                "the backup is made, but {bytes} bytes are {adjective} in the volume, and so missing from the backup"
            );
            return Err(Error::new(code, message).with_hint(
                "everything else is in it; overwriting or trimming a damaged range repairs it",
            ));
        }
        Ok(())
    }
}

fn validate_destination_path(path: &Path) -> Result<()> {
    if remote::parse_uri(path)?.is_some() {
        return Err(Error::failure("a backup goes to a file or a block device, not to an NBD URI")
            .with_hint("nbd-client makes a device of an export"));
    }
    if path == Path::new("-") {
        return Err(Error::failure("a backup goes to a file or a block device, not to a stream")
            .with_hint(
                "back up to a file, and then send that file; for a file called \"-\", write ./-",
            ));
    }
    Ok(())
}

/// A backup that is stored on the volume changes the volume, and so would copy its own writes.
fn reject_own_device(volume: &Path, destination: &Path, ui: Ui) -> Result<()> {
    let clients = discovery::find_servers(volume, ui)?;
    let mut devices = clients.iter().flat_map(|client| &client.server().devices);
    match devices.find(|device| device_stack::is_stored_on(destination, Path::new(device))) {
        Some(device) => Err(Error::failure(format!(
            "{} is stored on {device}, which is the volume that is being backed up",
            destination.display()
        ))
        .with_hint("name a file or a device outside the volume")),
        None => Ok(()),
    }
}

/// Fails unless `image` is a backup of some volume. This needs no key.
fn read_backup_header(image: &ImageFile) -> Result<Image> {
    let storage = image.lock_storage()?;
    // A device that was reformatted may still have the secondary header of a previous backup.
    if let Ok(format) = identify_format(&*storage)
        && !matches!(format, Format::Sluicebox | Format::Unknown)
    {
        let error = image.add_path_context(VolumeError::NotBackupOfVolume("no backup"));
        return Err(Error { message: format!("{error}: it holds {format}"), ..error });
    }
    let header = Image::read(storage).and_then(|header| {
        header.require_backup_of(header.summary().uuid)?;
        Ok(header)
    });
    header.map_err(|error| match error {
        VolumeError::NotAVolume | VolumeError::Damaged(_) => image.add_path_context(
            VolumeError::NotBackupOfVolume("no backup, or one whose header is lost"),
        ),
        _ => image.add_path_context(error),
    })
}

/// Returns `None` if the volume was rekeyed, so that only a full backup is possible.
fn write_incremental_backup(
    target: &mut Target,
    previous: &ImageFile,
    protected_version: Option<BackupVersion>,
    ui: Ui,
) -> Result<Option<BackupReport>> {
    let report = request_backup(target, previous, false, protected_version)?;
    if report.is_none() {
        let name = previous.path.display();
        let cause = format!("the volume's keys have been replaced since {name} was made");
        // A full backup to a device is not staged, so the user has to ask for it.
        if previous.is_device()? {
            return Err(Error::new(ErrorCode::Busy, cause).with_hint(
                "--full wipes the device and starts over, and until it ends the device holds no backup",
            ));
        }
        ui.show_note(format_args!("{cause}, so this backup is a full one"));
    }
    Ok(report)
}

fn write_full_backup(
    target: &mut Target,
    destination: &Destination,
    protected_version: Option<BackupVersion>,
    ui: Ui,
) -> Result<BackupOutcome> {
    let (staged, image) = destination.stage()?;
    // A device is wiped before the copy could find damage, so the volume is verified first.
    if staged.is_none() && protected_version.is_some() {
        let verification = target.execute_without_closing(Verify {}, "Verifying")?;
        check_replacement(protected_version, &verification.damage)?;
    }
    let report = request_backup(target, &image, true, protected_version)?;
    let report = report.ok_or_else(|| Error::failure("the server made no backup"))?;
    let Some(staged) = staged else { return Ok(BackupOutcome { report, alternate_path: None }) };
    let Err(rejection) = check_replacement(protected_version, &report.damage) else {
        return staged.publish().map(|()| BackupOutcome { report, alternate_path: None });
    };
    let staged = staged.with_name_suffix(".new");
    let alternate_path = Some(staged.path().to_owned());
    staged.publish().map_err(|error| {
        ui.show_note(format_args!("the new backup is not kept: {error}"));
        rejection
    })?;
    Ok(BackupOutcome { report, alternate_path })
}

fn request_backup(
    target: &mut Target,
    image: &ImageFile,
    full: bool,
    protected_version: Option<BackupVersion>,
) -> Result<Option<BackupReport>> {
    let file = image.file()?.try_clone().context(image.path.display())?;
    let destination = Attachment(Some(Arc::new(file)));
    let replaces = protected_version.map(|version| (version.time, version.sequence));
    target.execute_without_closing(Backup { full, replaces, destination }, "Backing up")
}

/// Fails if a backup with `damage` would replace a protected backup, which may have the only intact
/// copy of that data.
fn check_replacement(
    protected_version: Option<BackupVersion>,
    damage: &DamageReport,
) -> Result<()> {
    if protected_version.is_none() || damage.damaged_bytes == 0 {
        return Ok(());
    }
    let ((code, adjective), bytes) = (classify_damage(damage), damage.damaged_bytes);
    let message = format!(
        "{bytes} bytes are {adjective} in the volume, so the earlier backup, which may have them, stays as it is"
    );
    Err(Error::new(code, message)
        .with_hint("back up to a new file, or add --force to replace it anyway"))
}

/// The error code for data that the volume cannot return, and the adjective for the message.
fn classify_damage(damage: &DamageReport) -> (ErrorCode, &'static str) {
    match damage.count_corrupt_bytes() {
        0 => (ErrorCode::Unreadable, "unreadable"),
        _ => (ErrorCode::Damaged, "damaged"),
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use sluicebox_control::request::Grow;
    use tempfile::TempDir;

    use super::*;
    use crate::create::{CreateOptions, KdfOptions, format_volume};

    #[test]
    fn a_backup_with_damage_never_replaces_a_protected_backup() {
        let version = Some(BackupVersion { time: 1, sequence: 1 });
        for (protected_version, damaged_bytes, unreadable_bytes, expected) in [
            (version, 0, 0, None),
            (version, 8, 4, Some(ErrorCode::Damaged)),
            (version, 8, 8, Some(ErrorCode::Unreadable)),
            (None, 8, 0, None),
        ] {
            let damage = DamageReport { damaged_bytes, unreadable_bytes, ..Default::default() };
            let actual = check_replacement(protected_version, &damage).err().map(|it| it.code);
            assert_eq!(actual, expected, "{protected_version:?} {damage:?}");
        }
    }

    /// A directory in which the volume NAME has the counter NAME.rpmb.
    struct Fixture(TempDir);

    impl Fixture {
        fn with_volumes(names: &[&str]) -> Self {
            let fixture = Self(tempfile::tempdir().unwrap());
            let kdf = KdfOptions { memory: Some(1 << 20), iterations: Some(1) };
            let options = CreateOptions { kdf, ..Default::default() };
            for name in names {
                let (path, open_options) = (fixture.get_path(name), fixture.build_options(name));
                format_volume(&path, Some(1 << 20), &options, &open_options).unwrap();
            }
            fixture
        }

        fn get_path(&self, name: &str) -> PathBuf {
            self.0.path().join(name)
        }

        fn build_options(&self, volume: &str) -> OpenOptions {
            OpenOptions::for_test(self.get_path(volume).with_extension("rpmb"))
        }

        fn back_up(&self, volume: &str, destination: &str, options: BackupOptions) -> Result<()> {
            let (path, destination) = (self.get_path(volume), self.get_path(destination));
            back_up_volume(&path, &destination, options, &self.build_options(volume)).map(drop)
        }

        fn assert_rejected(&self, volume: &str, destination: &str, options: BackupOptions) {
            let original = fs::read(self.get_path(destination)).unwrap();
            let error = self.back_up(volume, destination, options).unwrap_err();
            assert_eq!(error.code, ErrorCode::Busy, "{error}");
            assert!(fs::read(self.get_path(destination)).unwrap() == original, "{destination}");
        }
    }

    #[test]
    fn even_with_force_only_a_backup_of_the_same_volume_is_replaced() {
        let fixture = Fixture::with_volumes(&["volume", "other"]);
        fs::write(fixture.get_path("text"), "notes").unwrap();
        fixture.back_up("other", "other-backup", BackupOptions::default()).unwrap();
        for destination in ["text", "other", "other-backup"] {
            fixture.assert_rejected(
                "volume",
                destination,
                BackupOptions { full: true, force: true },
            );
        }
    }

    #[test]
    fn an_older_state_replaces_a_backup_only_with_force() {
        let fixture = Fixture::with_volumes(&["volume"]);
        for (from, to) in [("volume", "older"), ("volume.rpmb", "older.rpmb")] {
            fs::copy(fixture.get_path(from), fixture.get_path(to)).unwrap();
        }
        let target =
            Target::open_for_writing(&fixture.get_path("volume"), &fixture.build_options("volume"));
        let request = Grow { size: 1 << 20, relative: true, region: String::new() };
        target.unwrap().execute(request, "Growing").unwrap();
        fixture.back_up("volume", "backup", BackupOptions::default()).unwrap();

        for full in [false, true] {
            fixture.assert_rejected("older", "backup", BackupOptions { full, force: false });
        }
        fixture.back_up("older", "backup", BackupOptions { full: true, force: true }).unwrap();
    }
}
