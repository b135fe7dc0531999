//! The errors of verifying and updating a TPM pin.

use std::io;

use tpm2_protocol::TpmError;
use tpm2_protocol::data::{TpmRc, TpmRcBase};

/// An error of verifying or updating a TPM pin.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    // Mismatches between the counter and the pin.
    /// The TPM has no pin for the volume.
    #[error(
        "the TPM holds nothing for this volume: it was cleared, or it never protected the volume"
    )]
    NoPin,
    /// The counter is older than the pin, on a diverged history, or forged.
    #[error(
        "the counter was rolled back or edited: it is at {counter}, and does not follow from the \
         state that the TPM pinned at {pinned}"
    )]
    PinMismatch {
        /// The counter's count.
        counter: u64,
        /// The pinned count.
        pinned: u64,
    },
    /// The pin changed while the volume was open.
    #[error("the TPM's pin was replaced or removed while the volume was open")]
    Superseded,

    // Failures of the TPM.
    /// The NV index with this handle exists, but has other attributes or none of the volume's
    /// secrets.
    #[error(
        "the TPM's NV index {0:#010x} does not have this image's key: the image is from before a \
         rekey, or something else defined the index"
    )]
    IndexKeyMismatch(u32),
    /// No index can be defined without the owner's password.
    #[error("the TPM has an owner password, so no NV index can be defined")]
    OwnerPassword,
    /// The TPM has no space for another index.
    #[error("the TPM's NV storage is full")]
    Full,
    /// Any other response code.
    #[error("the TPM refused a command with {0}")]
    CommandFailed(TpmRc),
    /// The response is malformed or fails authentication.
    #[error("the response is not from the volume's TPM 2.0: {0}")]
    InvalidResponse(String),
    /// The TPM is absent, or did not respond before the timeout.
    #[error("the TPM cannot be reached: {0}")]
    Unreachable(#[from] io::Error),
}

impl Error {
    /// The response code, without the number of the handle or parameter that it refers to.
    pub(super) fn code(&self) -> Option<TpmRcBase> {
        match self {
            Self::CommandFailed(code) => Some(code.base()),
            _ => None,
        }
    }
}

impl From<TpmError> for Error {
    fn from(error: TpmError) -> Self {
        Self::InvalidResponse(error.to_string())
    }
}
