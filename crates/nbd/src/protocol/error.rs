//! The server's errors: those that close the connection, reject an option, or fail a request.

use std::io::{self, ErrorKind};

use bytes::TryGetError;

use super::constants::{
    EINVAL, EIO, ENOSPC, ENOTSUP, EOVERFLOW, EPERM, OPTION_MAGIC, REP_ERR_INVALID, REP_ERR_POLICY,
    REP_ERR_TLS_REQD, REP_ERR_TOO_BIG, REP_ERR_UNKNOWN, REP_ERR_UNSUP, REQUEST_MAGIC,
};
use crate::limits::{ADVERTISED_PAYLOAD_BYTES, MAX_PAYLOAD_BYTES};

/// A protocol violation by the client, which closes the connection.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum ProtocolError {
    /// The client set a handshake flag that the server did not offer.
    #[error("handshake flags are {0:#x}, expected only bits 0 and 1; is this an NBD client?")]
    UnknownClientFlags(u32),
    /// An option began with the given magic number.
    #[error("option magic is {0:#x}, expected {OPTION_MAGIC:#x}; is this an NBD client?")]
    InvalidOptionMagic(u64),
    /// A request began with the given magic number.
    #[error("request magic is {0:#x}, expected {REQUEST_MAGIC:#x}")]
    InvalidRequestMagic(u32),
    /// An option's data is too long to discard.
    #[error("option length is {0} bytes, expected at most {ADVERTISED_PAYLOAD_BYTES}")]
    OptionTooLong(u32),
    /// A write's payload is too long to discard.
    #[error("write length is {0} bytes, expected at most {MAX_PAYLOAD_BYTES}")]
    WriteTooLong(u32),
}

impl From<ProtocolError> for io::Error {
    fn from(error: ProtocolError) -> Self {
        Self::new(ErrorKind::InvalidData, error)
    }
}

/// Why an option is rejected. The client receives the message, and may send another option.
#[derive(Clone, Copy, Debug, PartialEq, Eq, thiserror::Error)]
pub enum OptionError {
    /// The option is unknown or not implemented.
    #[error("this server does not support that option")]
    Unsupported,
    /// The option's data does not have the specified layout.
    #[error("the option's data does not match its length")]
    Malformed,
    /// The option, or a name in it, is too long.
    #[error("the option is too long; names have at most 4096 bytes")]
    TooBig,
    /// No export has the requested name.
    #[error("no export has that name; list the exports, or use the empty name")]
    UnknownExport,
    /// A metadata context was selected before structured replies were negotiated.
    #[error("negotiate structured replies before metadata contexts")]
    StructuredRepliesRequired,
    /// The option was sent before `NBD_OPT_STARTTLS` to a listener that requires TLS.
    #[error("this server requires TLS with a client certificate; use an nbds:// URI")]
    TlsRequired,
    /// `NBD_OPT_STARTTLS` was sent a second time.
    #[error("TLS is already active")]
    TlsAlreadyActive,
    /// The server is at its connection limit.
    #[error("the server is at its connection limit; close a connection first")]
    TooManyConnections,
}

impl OptionError {
    pub(super) fn reply_type(self) -> u32 {
        match self {
            Self::Unsupported => REP_ERR_UNSUP,
            Self::Malformed | Self::StructuredRepliesRequired | Self::TlsAlreadyActive => {
                REP_ERR_INVALID
            }
            Self::TlsRequired => REP_ERR_TLS_REQD,
            Self::TooBig => REP_ERR_TOO_BIG,
            Self::UnknownExport => REP_ERR_UNKNOWN,
            Self::TooManyConnections => REP_ERR_POLICY,
        }
    }
}

impl From<TryGetError> for OptionError {
    fn from(_: TryGetError) -> Self {
        Self::Malformed
    }
}

/// Why a request failed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum RequestError {
    /// The command is unknown, or was not advertised.
    UnknownCommand,
    /// A flag is unknown, or invalid for the command.
    InvalidFlags,
    /// The length of a read or a write exceeds the limit.
    PayloadTooLong,
    /// The range ends after the end of the export.
    OutOfBounds,
    /// The range of a write ends after the end of the export.
    WriteOutOfBounds,
    /// The length of a block status request is zero.
    EmptyRange,
    /// Block status was requested, but no metadata context is selected.
    NoContext,
    /// The export is read-only.
    ReadOnly,
    /// `NBD_CMD_FLAG_FAST_ZERO` is set, and the device would have to write the zeros.
    FastZeroUnsupported,
    /// The device's storage is full.
    NoSpace,
    /// The device returned any other error.
    Io,
}

impl RequestError {
    /// Returns the error code and the message for the client. With its chunk header, the message
    /// must fit in `MAX_HEADER_BYTES`.
    pub(super) fn to_code_and_message(self) -> (u32, &'static str) {
        match self {
            Self::UnknownCommand => (EINVAL, "unknown command"),
            Self::InvalidFlags => (EINVAL, "a flag is invalid for this command"),
            Self::PayloadTooLong => (EOVERFLOW, "the payload is too long; use at most 32 MiB"),
            Self::OutOfBounds => (EINVAL, "the range ends past the export"),
            Self::WriteOutOfBounds => (ENOSPC, "the write ends past the export"),
            Self::EmptyRange => (EINVAL, "the range is empty"),
            Self::NoContext => (EINVAL, "select base:allocation in the handshake first"),
            Self::ReadOnly => (EPERM, "the export is read-only"),
            Self::FastZeroUnsupported => {
                (ENOTSUP, "zeroing this range is no faster than writing it")
            }
            Self::NoSpace => (ENOSPC, "the storage behind the export is full"),
            Self::Io => (EIO, "the disk failed; see the server's log"),
        }
    }
}

impl From<io::Error> for RequestError {
    fn from(error: io::Error) -> Self {
        match error.kind() {
            ErrorKind::StorageFull | ErrorKind::QuotaExceeded | ErrorKind::FileTooLarge => {
                Self::NoSpace
            }
            ErrorKind::ReadOnlyFilesystem => Self::ReadOnly,
            _ => Self::Io,
        }
    }
}
