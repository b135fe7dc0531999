//! The errors of reading and unlocking a LUKS header.

use std::fmt::Display;
use std::io;

use sluicebox_cipher::Argon2Error;

/// The result of reading a header or of unlocking it.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// An error of reading or unlocking a LUKS header.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
pub enum Error {
    /// Neither header copy has the LUKS magic number.
    #[error("this is not a LUKS volume")]
    NotLuks,
    /// A header field is invalid, or a checksum does not match.
    #[error("the LUKS header is damaged: {0}")]
    Damaged(String),
    /// The header uses a feature that is unimplemented or insecure.
    #[error("the LUKS header has {0}, which is not supported")]
    Unsupported(String),
    /// A re-encryption is unfinished, so the data is under two keys.
    #[error("a re-encryption of this LUKS volume is in progress")]
    Reencrypting,
    /// The data offset is zero, so the data is on another device.
    #[error("this is a detached LUKS header: its data is in another file or device")]
    Detached,
    /// The storage is shorter than the data segment.
    #[error("the LUKS volume needs at least {expected} bytes, and has {actual}")]
    Truncated {
        /// The minimum length in bytes.
        expected: u64,
        /// The storage's length in bytes.
        actual: u64,
    },
    /// Every keyslot has been removed.
    #[error("the LUKS header has no keyslot for its data")]
    NoKeyslot,
    /// No keyslot that was tried opens with the key.
    #[error("no keyslot opens with this key")]
    WrongKey,
    /// A keyslot could not be tried, because its KDF needs more memory than is available.
    #[error("{}", Argon2Error::OutOfMemory { needed: *needed, available: *available })]
    OutOfMemory {
        /// The size of Argon2's working memory in bytes.
        needed: u64,
        /// The bytes that the process may use for it.
        available: u64,
    },
    /// The storage failed.
    #[error("the LUKS volume cannot be read: {0}")]
    Io(String),
    /// The threads for key derivation could not be started.
    #[error("{0}")]
    NoThread(String),
}

impl Error {
    pub(crate) fn damaged(message: impl ToString) -> Self {
        Self::Damaged(truncate_message(&message.to_string()))
    }

    /// `name` comes from the untrusted header, so it is truncated and escaped.
    pub(crate) fn unsupported(kind: &str, name: &str) -> Self {
        Self::Unsupported(format!("{kind} {:?}", truncate_message(name)))
    }
}

impl From<io::Error> for Error {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            io::ErrorKind::UnexpectedEof => Self::damaged("the storage ends within the header"),
            _ => Self::Io(error.to_string()),
        }
    }
}

impl From<Argon2Error> for Error {
    fn from(error: Argon2Error) -> Self {
        match error {
            Argon2Error::OutOfMemory { needed, available } => {
                Self::OutOfMemory { needed, available }
            }
            Argon2Error::NoThread(_) => Self::NoThread(error.to_string()),
            Argon2Error::InvalidInput(_) => Self::damaged(error),
        }
    }
}

fn truncate_message(text: &str) -> String {
    text.chars().take(160).collect()
}

/// Fails with [`Error::Damaged`] and `message` unless `condition` holds.
pub fn check_header(condition: bool, message: impl Display) -> Result<()> {
    if condition { Ok(()) } else { Err(Error::damaged(message)) }
}
