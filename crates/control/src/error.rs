//! The response to a request that failed.

use serde::{Deserialize, Serialize};

/// The class of an error. The socket carries the name, and the number is the program's exit status.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum ErrorCode {
    /// Any error of no other class.
    Failure = 1,
    /// The key opens no keyslot.
    WrongKey = 2,
    /// The process may not allocate the memory that the operation needs.
    OutOfMemory = 3,
    /// The image is missing, cannot be read, or is not a volume.
    Unreadable = 4,
    /// The resource is in use, or exists already.
    Busy = 5,
    /// Data failed authentication.
    Damaged = 6,
    /// The image does not match its counter.
    RolledBack = 7,
    /// The volume has no counter on this host.
    NoCounter = 8,
}

/// A request's failure.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize, thiserror::Error)]
#[error("{message}")]
pub struct ErrorResponse {
    /// The class, for programs.
    #[serde(rename = "kind")]
    pub code: ErrorCode,
    /// What failed, for people.
    pub message: String,
    /// What the user can do next.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub hint: Option<String>,
}
