//! The library's error type, and the exit status and hint for each error of the lower crates.

use std::fmt::{self, Display};
use std::io;

pub use sluicebox_control::ErrorCode;
use sluicebox_control::{ClientError, ErrorResponse};
use sluicebox_counter::Error as CounterError;
use sluicebox_counter::tpm::Error as TpmError;
use sluicebox_volume::Error as VolumeError;

/// A result whose default error is [`Error`].
pub type Result<T, E = Error> = std::result::Result<T, E>;

pub const UNREADABLE_HINT: &str = "check the storage under the image; the data returns if the storage can read it again. To discard it, overwrite or trim the range; if the volume does not open, use `sluicebox adopt` on a copy made with ddrescue";

/// A failure, as it is reported to the user.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Error {
    /// The class, which is also the exit status.
    pub code: ErrorCode,
    /// What failed.
    pub message: String,
    /// What the user can do next.
    pub hint: Option<String>,
}

impl Error {
    /// An error without a hint.
    pub fn new(code: ErrorCode, message: impl Display) -> Self {
        Self { code, message: message.to_string(), hint: None }
    }

    /// An error with the code [`ErrorCode::Failure`].
    pub fn failure(message: impl Display) -> Self {
        Self::new(ErrorCode::Failure, message)
    }

    /// Replaces the hint.
    pub fn with_hint(mut self, hint: impl Display) -> Self {
        self.hint = Some(hint.to_string());
        self
    }

    /// Prefixes the message with `context` and a colon.
    pub fn with_context(mut self, context: impl Display) -> Self {
        self.message = format!("{context}: {}", self.message);
        self
    }
}

impl Display for Error {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.write_str(&self.message)
    }
}

impl std::error::Error for Error {}

impl From<Error> for ErrorResponse {
    fn from(Error { code, message, hint }: Error) -> Self {
        Self { code, message, hint }
    }
}

impl From<ClientError> for Error {
    fn from(error: ClientError) -> Self {
        match error {
            ClientError::Server(ErrorResponse { code, message, hint }) => {
                Self { code, message, hint }
            }
            _ => Self::failure(error),
        }
    }
}

impl From<sluicebox_volume::FormatError> for Error {
    fn from(error: sluicebox_volume::FormatError) -> Self {
        VolumeError::from(error).into()
    }
}

impl From<VolumeError> for Error {
    fn from(error: VolumeError) -> Self {
        let (code, hint) = classify_volume_error(&error);
        Self { code, message: error.to_string(), hint: hint.map(str::to_owned) }
    }
}

fn classify_volume_error(error: &VolumeError) -> (ErrorCode, Option<&'static str>) {
    let (code, hint) = match error {
        VolumeError::WrongKey => (ErrorCode::WrongKey, "check the passphrase or the key file"),
        VolumeError::Erased => (
            ErrorCode::WrongKey,
            "only a backup has its data; `sluicebox format --force` makes a new volume in its place",
        ),
        VolumeError::NeedsOwner(_) => (
            ErrorCode::Failure,
            "this needs an owner's key; a server must have been started with one too",
        ),
        VolumeError::OutOfMemory { .. } => (
            ErrorCode::OutOfMemory,
            "free some memory or raise this process's limit; a new volume can take a smaller --kdf-memory",
        ),
        VolumeError::NotAVolume => {
            (ErrorCode::Unreadable, "check the path; `sluicebox format` makes a new volume")
        }
        VolumeError::NewerFormat(_) => (ErrorCode::Unreadable, "install a newer Sluicebox"),
        VolumeError::Truncated { .. } => {
            (ErrorCode::Damaged, "copy the image again, whole, or restore it from a backup")
        }
        VolumeError::Damaged(_) => (
            ErrorCode::Damaged,
            "restore a backup, or see what `sluicebox adopt` can salvage; it asks before it changes anything",
        ),
        VolumeError::RolledBack { .. } => (
            ErrorCode::RolledBack,
            "use the newest copy of the image; if you put this one back on purpose, run `sluicebox adopt --accept-rollback` on it",
        ),
        VolumeError::Ahead { .. } => (
            ErrorCode::RolledBack,
            "if the counter was restored from a backup, `sluicebox adopt` keeps everything",
        ),
        VolumeError::InUseElsewhere { .. } => (
            ErrorCode::Busy,
            "make sure that it is no longer served there, then run `sluicebox adopt` on it",
        ),
        VolumeError::NoCounter => (
            ErrorCode::NoCounter,
            "name its counter with --counter; if the volume is new to this machine, or the counter is lost, run `sluicebox adopt` on it",
        ),
        VolumeError::NeedsTpm => (
            ErrorCode::NoCounter,
            "name the TPM, as in --tpm device:/dev/tpmrm0; if it is permanently lost, run `sluicebox adopt --accept-rollback` on the image",
        ),
        VolumeError::HasNoTpm => (
            ErrorCode::RolledBack,
            "`sluicebox adopt --tpm` puts it under the TPM; without --tpm it opens unprotected",
        ),
        VolumeError::Counter(CounterError::WrongVolume) => {
            (ErrorCode::RolledBack, "name this volume's own counter with --counter")
        }
        VolumeError::Counter(CounterError::KeyMismatch) => (
            ErrorCode::RolledBack,
            "use the newest copies of both; if you are sure of the image, run `sluicebox adopt --accept-rollback`",
        ),
        VolumeError::Counter(CounterError::CountMismatch) => {
            (ErrorCode::RolledBack, "find out what else writes to the counter file")
        }
        VolumeError::Counter(CounterError::Damaged(_)) => (
            ErrorCode::Damaged,
            "check --counter; `sluicebox adopt` gives the volume a new counter",
        ),
        VolumeError::Counter(CounterError::Tpm(error)) => classify_tpm_error(error),
        VolumeError::Busy => (
            ErrorCode::Busy,
            "`sluicebox status` lists the servers, and `sluicebox detach` stops one",
        ),
        VolumeError::Exists(_) => {
            (ErrorCode::Busy, "`sluicebox region list` shows what the volume has")
        }
        VolumeError::ReadOnly => {
            (ErrorCode::Failure, "stop its server, or serve it without --read-only")
        }
        VolumeError::Interrupted | VolumeError::KeysChanged => (ErrorCode::Failure, "run it again"),
        VolumeError::IsBackup => (
            ErrorCode::RolledBack,
            "read it with --read-only --no-counter; to restore it, run `sluicebox adopt` on a copy",
        ),
        VolumeError::NotBackupOfVolume(_) => (
            ErrorCode::Busy,
            "name a new file, a blank device, or an earlier backup of this volume",
        ),
        VolumeError::BackupIsLater => (
            ErrorCode::Busy,
            "check that VOLUME comes before DEST; back up to a new file, or add --force to discard that state",
        ),
        VolumeError::BackupInProgress => (ErrorCode::Busy, "wait until it has ended"),
        VolumeError::Unreadable(_) => (ErrorCode::Unreadable, UNREADABLE_HINT),
        VolumeError::OnlyInBackup { is_unreadable, .. } => (
            if *is_unreadable { ErrorCode::Unreadable } else { ErrorCode::Damaged },
            "back up to a new file, or overwrite or trim the ranges that `sluicebox verify` lists",
        ),
        VolumeError::InBackup(error) => match classify_volume_error(error).0 {
            ErrorCode::Damaged => {
                (ErrorCode::Damaged, "--full replaces a backup that is damaged or unfinished")
            }
            code => (code, "check the backup's storage and its free space, and run it again"),
        },
        VolumeError::NoSpace => (
            ErrorCode::Failure,
            "free space on the host's disk, or raise `ulimit -f`; until then a volume can be opened with --read-only",
        ),
        VolumeError::Failed(_) => {
            (ErrorCode::Failure, "check the storage under the image, then open the volume again")
        }
        VolumeError::Counter(CounterError::Io(_))
        | VolumeError::Invalid(_)
        | VolumeError::NoThread(_)
        | VolumeError::Removed
        | VolumeError::WouldBlock
        | VolumeError::Io(_) => return (ErrorCode::Failure, None),
    };
    (code, Some(hint))
}

fn classify_tpm_error(error: &TpmError) -> (ErrorCode, &'static str) {
    match error {
        TpmError::NoPin => (
            ErrorCode::NoCounter,
            "check --tpm; if it is the right TPM, run `sluicebox adopt` on the image with the same --tpm",
        ),
        TpmError::PinMismatch { .. } => (
            ErrorCode::RolledBack,
            "use the newest copies of image and counter; if you put these back on purpose, run `sluicebox adopt --accept-rollback` with the same --tpm",
        ),
        TpmError::Superseded => {
            (ErrorCode::RolledBack, "find out whether a copy of the volume is open, then try again")
        }
        TpmError::IndexKeyMismatch(_) => (
            ErrorCode::RolledBack,
            "if nothing else needs that index, remove it with tpm2_nvundefine and run `sluicebox adopt`; `sluicebox adopt --as-new` takes another index",
        ),
        TpmError::OwnerPassword => (
            ErrorCode::Failure,
            "remove the password with `tpm2_changeauth -c owner -p PASSWORD` for this one command, and set it again afterwards",
        ),
        TpmError::Full => (
            ErrorCode::Failure,
            "`tpm2_getcap handles-nv-index` lists the indices, and tpm2_nvundefine removes one that is not needed",
        ),
        TpmError::CommandFailed(_) => {
            (ErrorCode::Failure, "check that the TPM is enabled, and is a TPM 2.0")
        }
        TpmError::InvalidResponse(_) | TpmError::Unreachable(_) => (
            ErrorCode::Unreadable,
            "check --tpm, and that you may use it: /dev/tpmrm0 usually belongs to the group tss",
        ),
    }
}

/// Returns the volume error that has the same exit status and hint as `error`.
pub fn convert_open_error(error: sluicebox_storage::OpenError) -> VolumeError {
    match error {
        sluicebox_storage::OpenError::Locked => VolumeError::Busy,
        sluicebox_storage::OpenError::UnsupportedFileType => VolumeError::NotAVolume,
        sluicebox_storage::OpenError::Io(error) => error.into(),
    }
}

/// Converts an I/O error into an [`Error`].
pub trait Context<T> {
    /// Prefixes the message with `action`, such as "cannot read FILE".
    fn context(self, action: impl Display) -> Result<T>;
}

impl<T, E: Into<io::Error>> Context<T> for Result<T, E> {
    fn context(self, action: impl Display) -> Result<T> {
        self.map_err(|error| Error::failure(error.into()).with_context(action))
    }
}
