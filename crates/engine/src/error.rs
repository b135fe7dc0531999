//! The errors of the engine and of the volume, grouped by cause.

use std::io;

use sluicebox_format::Error as FormatError;

/// The result of an operation on a volume.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// Why an operation on a volume failed.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    // Caused by the caller.
    /// No keyslot opens with the key.
    #[error("{}", FormatError::WrongKey)]
    WrongKey,
    /// The operation needs an owner's key, and the key unlocks only one region.
    #[error("{}", FormatError::NeedsOwner(_0))]
    NeedsOwner(&'static str),
    /// An argument is out of range.
    #[error("{0}")]
    Invalid(String),
    /// The region, mirror or keyslot already exists.
    #[error("{0}")]
    Exists(String),
    /// The region is no longer part of its volume.
    #[error("the region has been removed")]
    Removed,
    /// The caller stopped a long operation.
    #[error("the operation was stopped")]
    Interrupted,
    /// The volume is not open for writing.
    #[error("the volume is not open for writing")]
    ReadOnly,
    /// A nonblocking operation would have had to wait.
    #[error("the operation would have to wait")]
    WouldBlock,
    /// Another process has locked the image.
    #[error("the image is in use by another process")]
    Busy,

    // Caused by the image.
    /// Neither copy of the header has the magic number.
    #[error("{}", FormatError::NotAVolume)]
    NotAVolume,
    /// The header says that the volume's keys were destroyed.
    #[error("{}", FormatError::Erased)]
    Erased,
    /// The image has this format version, which is newer than this library's.
    #[error("{}", FormatError::NewerFormat(*_0))]
    NewerFormat(u32),
    /// The end of the image is missing.
    #[error("the image is truncated: it has {actual} of its {expected} bytes")]
    Truncated {
        /// The length that the header states.
        expected: u64,
        /// The length that the image has.
        actual: u64,
    },
    /// Data or metadata in the image fails authentication.
    #[error("the image is damaged or was tampered with: {0}")]
    Damaged(String),

    // The image and the counter disagree.
    /// The image lacks commits that the counter recorded.
    #[error(
        "the image was rolled back, or a copy of it has been opened since: it ends at commit {image} \
         and lacks commit {counter} as the counter recorded it"
    )]
    RolledBack {
        /// The image's last commit.
        image: u64,
        /// The counter's last commit.
        counter: u64,
    },
    /// The image has commits that the counter should have recorded.
    #[error(
        "the image does not match its counter: it is at commit {image} and the counter only at \
         {counter}, as if the counter had been restored"
    )]
    Ahead {
        /// The image's last commit.
        image: u64,
        /// The counter's last commit.
        counter: u64,
    },
    /// The image was opened under another counter, and not closed there.
    #[error("the volume is still open on {host:?}, or was not closed there")]
    InUseElsewhere {
        /// The machine that wrote the last commit.
        host: String,
        /// The time of that commit, in seconds since 1970.
        time: u64,
    },
    /// The counter has never recorded a commit.
    #[error("the counter has recorded nothing for this volume")]
    NoCounter,
    /// The header requires a TPM, and the counter has none.
    #[error("the volume is protected by a TPM, and does not open without it")]
    NeedsTpm,
    /// The counter has a TPM, and the header does not require one.
    #[error("the volume is not protected by a TPM")]
    HasNoTpm,
    /// The counter failed.
    #[error(transparent)]
    Counter(#[from] sluicebox_counter::Error),

    // Specific to backups.
    /// The image is a backup, which no counter confirms.
    #[error("this is a backup, which cannot stand in for its volume until it is adopted")]
    IsBackup,
    /// The image to update is not a backup of this volume. The text says what it is.
    #[error("it is not overwritten, since it is {0}")]
    NotBackupOfVolume(&'static str),
    /// The source of a backup is older than the backup that it would replace.
    #[error("the backup holds a later state of the volume than this, and stays as it is")]
    BackupIsLater,
    /// Another backup of the volume is running.
    #[error("another backup of the volume is under way")]
    BackupInProgress,
    /// Only a full backup can follow a rekey.
    #[error("the volume's keys have been replaced since the backup was begun")]
    KeysChanged,
    /// Data is damaged in the volume, and updating the backup would lose its older version too.
    #[error(
        "{} bytes at offset {} of the region {region:?} are {}, so the earlier backup, which has an older version of them, stays as it is",
        bytes.end - bytes.start, bytes.start, if *is_unreadable { "unreadable" } else { "damaged" }
    )]
    OnlyInBackup {
        /// The region's name.
        region: String,
        /// The first affected byte range.
        bytes: std::ops::Range<u64>,
        /// Whether the storage cannot read them, as opposed to their failing authentication.
        is_unreadable: bool,
    },
    /// The error comes from the backup's image, not the volume's.
    #[error("in the backup: {0}")]
    InBackup(Box<Error>),

    // Caused by the host.
    /// Key derivation needs more memory than is available.
    #[error("{}", FormatError::OutOfMemory { needed: *needed, available: *available })]
    OutOfMemory {
        /// Bytes that Argon2id is set to use.
        needed: u64,
        /// Bytes that the process may use.
        available: u64,
    },
    /// A thread could not be created.
    #[error("{0}; check `ulimit -u` and the cgroup's pids.max")]
    NoThread(io::Error),
    /// The host has no space for the write.
    #[error("the storage that holds the image is full")]
    NoSpace,
    /// A sync failed, so the volume rejects all further writes.
    #[error("the volume takes no more writes until it is reopened: {0}")]
    Failed(String),
    /// The storage cannot read some blocks, though it reads others. They may be intact, and readable later.
    #[error("storage error: {0}")]
    Unreadable(String),
    /// The storage failed.
    #[error("the image cannot be read or written: {0}")]
    Io(io::Error),
}

impl Error {
    pub(crate) fn unreadable_block(image_offset: u64) -> Self {
        Self::Unreadable(format!("the block at image offset {image_offset} cannot be read"))
    }

    pub(crate) fn unreadable_node() -> Self {
        Self::Unreadable("no copy of a node of the tree can be read".into())
    }

    pub(crate) fn lost_node() -> Self {
        Self::Damaged("both copies of a node are lost".into())
    }

    /// Attributes this error to the backup's image instead of the volume's.
    pub fn in_backup(self) -> Self {
        match self {
            Self::KeysChanged | Self::NotBackupOfVolume(_) => self,
            _ => Self::InBackup(Box::new(self)),
        }
    }
}

impl From<FormatError> for Error {
    fn from(error: FormatError) -> Self {
        match error {
            FormatError::WrongKey => Self::WrongKey,
            FormatError::NeedsOwner(reason) => Self::NeedsOwner(reason),
            FormatError::Invalid(message) => Self::Invalid(message),
            FormatError::Exists(message) => Self::Exists(message),
            FormatError::TooManyRekeys => Self::WouldBlock,
            FormatError::NotAVolume => Self::NotAVolume,
            FormatError::Erased => Self::Erased,
            FormatError::NewerFormat(version) => Self::NewerFormat(version),
            FormatError::Damaged(message) => Self::Damaged(message),
            FormatError::OutOfMemory { needed, available } => {
                Self::OutOfMemory { needed, available }
            }
            FormatError::NoThread(error) => Self::NoThread(error),
        }
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        use io::ErrorKind::{FileTooLarge, QuotaExceeded, StorageFull};
        match error.kind() {
            StorageFull | QuotaExceeded | FileTooLarge => Self::NoSpace,
            _ => Self::Io(error),
        }
    }
}

impl From<Error> for io::Error {
    fn from(error: Error) -> Self {
        let kind = match error {
            Error::NoSpace => io::ErrorKind::StorageFull,
            Error::ReadOnly => io::ErrorKind::ReadOnlyFilesystem,
            Error::Invalid(_) => io::ErrorKind::InvalidInput,
            Error::Damaged(_) => io::ErrorKind::InvalidData,
            _ => io::ErrorKind::Other,
        };
        Self::new(kind, error)
    }
}
