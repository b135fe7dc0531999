//! Encodes, parses and validates the requests of the transmission phase.

use std::ops::Range;

use bytes::{Buf, BufMut};

use super::constants::{
    CMD_FLAG_DF, CMD_FLAG_FAST_ZERO, CMD_FLAG_FUA, CMD_FLAG_NO_HOLE, CMD_FLAG_REQ_ONE,
    REQUEST_MAGIC,
};
use super::error::{ProtocolError, RequestError};
use crate::limits::MAX_PAYLOAD_BYTES;

/// The parameters that the handshake negotiated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct TransmissionParams {
    /// The size of the export in bytes.
    pub size: u64,
    /// The export rejects commands that modify it.
    pub read_only: bool,
    /// The export supports trim and fast zeroing.
    pub can_trim: bool,
    /// Reads and errors get structured replies.
    pub structured_replies: bool,
    /// The client selected the `base:allocation` context for this export.
    pub block_status: bool,
}

/// The type of a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Command {
    /// `NBD_CMD_READ`.
    Read = 0,
    /// `NBD_CMD_WRITE`, the only request with a payload.
    Write = 1,
    /// `NBD_CMD_DISC`.
    Disconnect = 2,
    /// `NBD_CMD_FLUSH`.
    Flush = 3,
    /// `NBD_CMD_TRIM`.
    Trim = 4,
    /// `NBD_CMD_CACHE`.
    Cache = 5,
    /// `NBD_CMD_WRITE_ZEROES`.
    WriteZeroes = 6,
    /// `NBD_CMD_BLOCK_STATUS`.
    BlockStatus = 7,
    /// Any other code.
    Unknown,
}

impl Command {
    fn from_code(code: u16) -> Self {
        match code {
            0 => Self::Read,
            1 => Self::Write,
            2 => Self::Disconnect,
            3 => Self::Flush,
            4 => Self::Trim,
            5 => Self::Cache,
            6 => Self::WriteZeroes,
            7 => Self::BlockStatus,
            _ => Self::Unknown,
        }
    }

    /// Whether the command changes the contents of the device.
    pub fn modifies_device(self) -> bool {
        matches!(self, Self::Write | Self::Trim | Self::WriteZeroes)
    }
}

/// The header of a request.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Request {
    flags: u16,
    /// The request's type.
    pub command: Command,
    /// The client's ID for the request, which each reply repeats.
    pub cookie: u64,
    /// The start of the range, in bytes.
    pub offset: u64,
    /// The length of the range, in bytes.
    pub length: u32,
}

impl Request {
    /// The encoded size in bytes.
    pub const SIZE: usize = 28;

    /// Checks only the magic number. [`Request::validate`] checks the other fields.
    pub fn parse(bytes: &[u8; Self::SIZE]) -> Result<Self, ProtocolError> {
        let mut bytes = &bytes[..];
        let magic = bytes.get_u32();
        if magic != REQUEST_MAGIC {
            return Err(ProtocolError::InvalidRequestMagic(magic));
        }
        Ok(Self {
            flags: bytes.get_u16(),
            command: Command::from_code(bytes.get_u16()),
            cookie: bytes.get_u64(),
            offset: bytes.get_u64(),
            length: bytes.get_u32(),
        })
    }

    /// Encodes a request without flags. `range` must be shorter than 4 GiB.
    pub(crate) fn encode(command: Command, cookie: u64, range: &Range<u64>) -> [u8; Self::SIZE] {
        let mut bytes = [0; Self::SIZE];
        let mut output = &mut bytes[..];
        output.put_u32(REQUEST_MAGIC);
        output.put_u16(0);
        output.put_u16(command as u16);
        output.put_u64(cookie);
        output.put_u64(range.start);
        output.put_u32((range.end - range.start) as u32);
        bytes
    }

    /// Checks the command, flags and range against `params`. Only a valid request reaches the device.
    pub fn validate(&self, params: TransmissionParams) -> Result<(), RequestError> {
        if self.length as usize > self.max_length() {
            return Err(RequestError::PayloadTooLong);
        }
        if self.flags & !self.get_allowed_flags(params) != 0 {
            return Err(RequestError::InvalidFlags);
        }
        let end = self.offset.checked_add(self.length.into());
        let is_in_bounds = end.is_some_and(|end| end <= params.size);
        match self.command {
            Command::Unknown => Err(RequestError::UnknownCommand),
            Command::Flush | Command::Disconnect => Ok(()),
            command if command.modifies_device() && params.read_only => Err(RequestError::ReadOnly),
            Command::Trim if !params.can_trim => Err(RequestError::UnknownCommand),
            Command::Write | Command::WriteZeroes if !is_in_bounds => {
                Err(RequestError::WriteOutOfBounds)
            }
            _ if !is_in_bounds => Err(RequestError::OutOfBounds),
            Command::BlockStatus if !params.block_status => Err(RequestError::NoContext),
            Command::BlockStatus if self.length == 0 => Err(RequestError::EmptyRange),
            _ => Ok(()),
        }
    }

    /// Whether the payload may be processed in chunks. A simple reply cannot report an error after
    /// its data has begun, so the whole read must succeed before any of it is sent.
    pub(crate) fn is_splittable(&self, params: TransmissionParams) -> bool {
        self.command == Command::Write
            || (params.structured_replies && self.flags & CMD_FLAG_DF == 0)
    }

    /// Whether the reply must wait for a device flush.
    pub(crate) fn needs_flush(&self) -> bool {
        self.command == Command::Flush
            || (self.command.modifies_device() && self.flags & CMD_FLAG_FUA != 0)
    }

    pub(crate) fn forbids_holes(&self) -> bool {
        self.flags & CMD_FLAG_NO_HOLE != 0
    }

    pub(crate) fn requires_fast_zero(&self) -> bool {
        self.flags & CMD_FLAG_FAST_ZERO != 0
    }

    pub(crate) fn requests_one_extent(&self) -> bool {
        self.flags & CMD_FLAG_REQ_ONE != 0
    }

    fn max_length(&self) -> usize {
        match self.command {
            Command::Read | Command::Write => MAX_PAYLOAD_BYTES,
            _ => usize::MAX,
        }
    }

    fn get_allowed_flags(&self, params: TransmissionParams) -> u16 {
        let command_flags = match self.command {
            Command::Read if params.structured_replies => CMD_FLAG_DF,
            Command::WriteZeroes if params.can_trim => CMD_FLAG_NO_HOLE | CMD_FLAG_FAST_ZERO,
            Command::WriteZeroes => CMD_FLAG_NO_HOLE,
            Command::BlockStatus => CMD_FLAG_REQ_ONE,
            _ => 0,
        };
        CMD_FLAG_FUA | command_flags
    }
}
