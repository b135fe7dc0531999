//! The errors of decoding, unlocking and changing a header.

use std::fmt::Display;
use std::io;
use std::ops::RangeInclusive;

use sluicebox_cipher::Argon2Error;

/// The result of an operation on a header or another stored structure.
pub type Result<T, E = Error> = std::result::Result<T, E>;

/// An error of decoding, unlocking or changing a stored structure.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// No keyslot opens with the key.
    #[error("no keyslot opens with this key")]
    WrongKey,
    /// The operation needs an owner's key, and the key opens only one region. The text names the
    /// operation.
    #[error("the volume was unlocked with a key to only one region, which {0}")]
    NeedsOwner(&'static str),
    /// An argument is out of range.
    #[error("{0}")]
    Invalid(String),
    /// A region, label or key is a duplicate.
    #[error("{0}")]
    Exists(String),
    /// The header cannot hold more keys until a rekey finishes.
    #[error("the header holds the keys of too many unfinished rekeys")]
    TooManyRekeys,
    /// The bytes do not start with the header's magic number.
    #[error("this is not a Sluicebox volume")]
    NotAVolume,
    /// The header marks the volume as erased.
    #[error("the volume has been erased: no key opens it")]
    Erased,
    /// The image has the given format version, which is newer than [`VERSION`](crate::header::VERSION).
    #[error("the volume has format version {0}, which is newer than this program reads")]
    NewerFormat(u32),
    /// A structure fails authentication or validation.
    #[error("the image is damaged or was tampered with: {0}")]
    Damaged(String),
    /// Key derivation needs more memory than the process may use.
    #[error("{}", Argon2Error::OutOfMemory { needed: *needed, available: *available })]
    OutOfMemory {
        /// The size of Argon2id's working memory in bytes.
        needed: u64,
        /// The bytes that the process may use for it.
        available: u64,
    },
    /// The threads for key derivation could not be started.
    #[error("{0}; check `ulimit -u` and the cgroup's pids.max")]
    NoThread(io::Error),
}

impl From<Argon2Error> for Error {
    fn from(error: Argon2Error) -> Self {
        match error {
            Argon2Error::OutOfMemory { needed, available } => {
                Self::OutOfMemory { needed, available }
            }
            Argon2Error::NoThread(error) => Self::NoThread(error),
            Argon2Error::InvalidInput(_) => Self::Invalid(error.to_string()),
        }
    }
}

/// A field of a stored structure whose value is outside its limits.
///
/// The caller picks the [`Error`] variant: `Damaged` for a value from the image, `Invalid` for a
/// value that a requested change would produce.
#[derive(Debug, thiserror::Error)]
#[error("{field} is {value}, expected {expected}")]
pub struct InvalidField {
    field: String,
    value: String,
    expected: String,
}

impl InvalidField {
    pub(crate) fn new(field: &str, value: impl Display, expected: impl Display) -> Self {
        Self { field: field.into(), value: value.to_string(), expected: expected.to_string() }
    }

    /// Prefixes the field's name with the path of the structure that contains it.
    pub(crate) fn within(self, parent: impl Display) -> Self {
        Self { field: format!("{parent}.{}", self.field), ..self }
    }

    /// The error for a value that the user supplied.
    pub(crate) fn into_invalid_argument(self) -> Error {
        Error::Invalid(self.to_string())
    }

    /// The error for a header that was read from an image.
    pub(crate) fn into_damaged_header(self) -> Error {
        Error::Damaged(format!("invalid header: {self}"))
    }
}

/// Fails unless `condition` holds. `value` and `expected` are formatted only on failure.
pub(crate) fn check_field(
    condition: bool,
    field: &str,
    value: impl Display,
    expected: impl Display,
) -> Result<(), InvalidField> {
    if condition { Ok(()) } else { Err(InvalidField::new(field, value, expected)) }
}

/// Fails unless `limits` contains `value`.
pub(crate) fn check_range<T: PartialOrd + Display>(
    field: &str,
    value: T,
    limits: RangeInclusive<T>,
) -> Result<(), InvalidField> {
    let (min, max) = (limits.start(), limits.end());
    check_field(limits.contains(&value), field, &value, format_args!("{min} to {max}"))
}

/// Fails unless `value` equals `expected`.
pub(crate) fn check_equal<T: PartialEq + Display>(
    field: &str,
    value: T,
    expected: T,
) -> Result<(), InvalidField> {
    check_field(value == expected, field, value, expected)
}

/// Fails if a counter such as a sequence number is high enough that increments could overflow it.
pub(crate) fn check_sequence(field: &str, value: u64) -> Result<(), InvalidField> {
    check_range(field, value, 0..=u64::MAX / 2 - 1)
}

/// Calls `validate` on each of `items`, and prefixes a failing field's name with `field[index]`.
pub(crate) fn validate_each<T>(
    field: &str,
    items: impl IntoIterator<Item = T>,
    mut validate: impl FnMut(T) -> Result<(), InvalidField>,
) -> Result<(), InvalidField> {
    items.into_iter().enumerate().try_for_each(|(index, item)| {
        validate(item).map_err(|error| error.within(format_args!("{field}[{index}]")))
    })
}
