//! Finds, opens and creates counter files.

use std::fs::File;
use std::io::ErrorKind;
use std::path::Path;
use std::time::Duration;

use sluicebox_counter::{CounterFile, Rpmb};
use sluicebox_volume::Error as VolumeError;
use uuid::Uuid;

use crate::error::{Context, Error, ErrorCode, Result};
use crate::os::directories::{self, OwnedPath};
use crate::os::file;
use crate::os::staged::StagedFile;
use crate::retry::retry_while;
use crate::ui::{MessageKind, Ui};

const LOCK_TIMEOUT: Duration = Duration::from_millis(500);
const LOCK_RETRY_INTERVAL: Duration = Duration::from_millis(50);

pub type Counter = Box<Rpmb<CounterFile>>;

/// A counter file that exists, and is locked.
pub struct LockedCounterFile {
    pub location: OwnedPath,
    pub file: File,
    pub counter: Counter,
}

/// The paths at which one volume's counter is searched for. A new counter is created at the first.
pub struct CounterSearchPaths(Vec<OwnedPath>);

impl CounterSearchPaths {
    pub fn new(explicit_path: Option<&Path>, uuid: Uuid) -> Result<Self> {
        let name = format!("{uuid}.rpmb");
        let locations = match explicit_path {
            Some(path) => vec![OwnedPath::resolve(path)?],
            None => directories::list_state_directories()
                .iter()
                .map(|location| location.join(&name))
                .collect(),
        };
        if locations.is_empty() {
            return Err(Error::failure("there is no home directory to keep counters in")
                .with_hint("set XDG_STATE_HOME, or name a file with --counter"));
        }
        Ok(Self(locations))
    }

    pub fn find(&self, writable: bool) -> Result<Option<LockedCounterFile>> {
        self.0.iter().find_map(|location| open_counter(location, writable).transpose()).transpose()
    }

    pub fn find_required(&self, writable: bool) -> Result<LockedCounterFile> {
        self.find(writable)?.ok_or_else(|| {
            let tried: Vec<_> =
                self.0.iter().map(|location| location.path.display().to_string()).collect();
            let mut error = Error::from(VolumeError::NoCounter);
            error.message = format!("no counter for this volume; tried {}", tried.join(", "));
            error
        })
    }

    /// Creates an empty counter, which replaces `old` when it is published.
    pub fn stage(&self, old: Option<&LockedCounterFile>) -> Result<(StagedCounter, Counter)> {
        let location = old.map_or(&self.0[0], |old| &old.location).clone();
        let result = location.account.run_as(|| {
            file::create_private_directories(file::get_parent_directory(&location.path))
        });
        result.map_err(|error| {
            let error = Error { code: ErrorCode::Unreadable, ..error };
            error
                .with_context(location.path.display())
                .with_hint("choose another path with --counter")
        })?;
        let (staged, file) = StagedFile::new(location.clone(), old.map(|old| &old.file))?;
        let counter = lock_counter(&location.path, &file, true)?;
        Ok((StagedCounter { location, staged }, counter))
    }
}

impl LockedCounterFile {
    /// An empty file belongs to no volume.
    pub fn is_empty(&self) -> bool {
        self.file.metadata().is_ok_and(|metadata| metadata.len() == 0)
    }
}

pub struct StagedCounter {
    pub location: OwnedPath,
    staged: StagedFile,
}

impl StagedCounter {
    /// Gives the counter its name, and warns if its file system is volatile.
    pub fn publish(self, ui: Ui) -> Result<OwnedPath> {
        self.staged.publish()?;
        if let Some(reason) = directories::detect_volatile_filesystem(&self.location.path) {
            ui.show_warning(format_args!("the counter {} {reason}", self.location.path.display()));
            ui.show_message(
                MessageKind::Hint,
                "keep it on persistent storage, with --counter or XDG_STATE_HOME; without it the volume needs `sluicebox adopt`, and a rollback goes unnoticed",
            );
        }
        Ok(self.location)
    }
}

fn open_counter(location: &OwnedPath, writable: bool) -> Result<Option<LockedCounterFile>> {
    let path = &location.path;
    let result = location.account.run_as(|| Ok(file::open_nonblocking(path, writable)))?;
    let file = match result {
        Ok(file) => file,
        Err(error) if matches!(error.kind(), ErrorKind::NotFound | ErrorKind::NotADirectory) => {
            return Ok(None);
        }
        Err(error) => {
            let message = format!("cannot open the counter {}: {error}", path.display());
            return Err(Error::new(ErrorCode::Unreadable, message)
                .with_hint("check its owner and mode; --counter names a file, not a directory"));
        }
    };
    let counter = lock_counter(path, &file, writable)?;
    Ok(Some(LockedCounterFile { location: location.clone(), file, counter }))
}

/// Retries, because opening the file makes the lock's holder check whether its image was removed,
/// and if so release the lock.
fn lock_counter(path: &Path, file: &File, writable: bool) -> Result<Counter> {
    let result = retry_while(
        LOCK_RETRY_INTERVAL,
        LOCK_TIMEOUT,
        || CounterFile::new(file.try_clone()?, writable),
        |result| result.as_ref().is_err_and(|error| error.kind() == ErrorKind::WouldBlock),
    );
    match result {
        Err(error) if error.kind() == ErrorKind::WouldBlock => {
            Err(Error::new(ErrorCode::Busy, format!("the counter {} is in use", path.display())).with_hint(
                "this volume, or a copy of it, is open; `sluicebox status` lists the servers, and `sluicebox adopt --as-new` gives a copy its own counter",
            ))
        }
        result => Ok(Box::new(Rpmb::new(result.context(path.display())?))),
    }
}
