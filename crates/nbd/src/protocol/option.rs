//! Parses what a client sends during the handshake.

use bytes::Buf;

use super::constants::{
    ALLOCATION_CONTEXT, FLAG_FIXED_NEWSTYLE, FLAG_NO_ZEROES, INFO_BLOCK_SIZE, MAX_STRING_BYTES,
    OPT_ABORT, OPT_EXPORT_NAME, OPT_GO, OPT_INFO, OPT_LIST, OPT_LIST_META_CONTEXT,
    OPT_SET_META_CONTEXT, OPT_STARTTLS, OPT_STRUCTURED_REPLY, OPTION_MAGIC,
};
use super::error::{OptionError, ProtocolError};
use crate::limits::ADVERTISED_PAYLOAD_BYTES;

/// The flags that a client sends after the server's greeting.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ClientFlags {
    /// The reply to `NBD_OPT_EXPORT_NAME` is not padded.
    pub no_zeroes: bool,
}

impl ClientFlags {
    /// The flags that the greeting offers.
    pub(super) const SUPPORTED: u16 = FLAG_FIXED_NEWSTYLE | FLAG_NO_ZEROES;

    /// Fails if `flags` has a bit that the greeting did not offer.
    pub fn parse(flags: u32) -> Result<Self, ProtocolError> {
        if flags & !u32::from(Self::SUPPORTED) != 0 {
            return Err(ProtocolError::UnknownClientFlags(flags));
        }
        Ok(Self { no_zeroes: flags & u32::from(FLAG_NO_ZEROES) != 0 })
    }
}

/// The fixed-size part of an option.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct OptionHeader {
    /// The `NBD_OPT_` code.
    pub code: u32,
    /// The number of data bytes that follow the header.
    pub length: u32,
}

impl OptionHeader {
    /// The encoded size in bytes.
    pub const SIZE: usize = 16;

    /// Fails if the magic number is wrong, or if the data is too long even to discard.
    pub fn parse(bytes: &[u8; Self::SIZE]) -> Result<Self, ProtocolError> {
        let mut bytes = &bytes[..];
        let magic = bytes.get_u64();
        if magic != OPTION_MAGIC {
            return Err(ProtocolError::InvalidOptionMagic(magic));
        }
        let header = Self { code: bytes.get_u32(), length: bytes.get_u32() };
        if header.length as usize > ADVERTISED_PAYLOAD_BYTES {
            return Err(ProtocolError::OptionTooLong(header.length));
        }
        Ok(header)
    }

    /// `NBD_OPT_EXPORT_NAME` has no error reply: the server rejects it by closing the connection.
    pub(crate) fn has_error_reply(self) -> bool {
        self.code != OPT_EXPORT_NAME
    }

    /// `NBD_OPT_SET_META_CONTEXT` deselects all contexts, even if it fails.
    pub(crate) fn resets_contexts(self) -> bool {
        self.code == OPT_SET_META_CONTEXT
    }
}

/// An option that the server supports.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ClientOption<'a> {
    /// `NBD_OPT_EXPORT_NAME`.
    ExportName(&'a str),
    /// `NBD_OPT_ABORT`.
    Abort,
    /// `NBD_OPT_LIST`.
    List,
    /// `NBD_OPT_STARTTLS`.
    StartTls,
    /// `NBD_OPT_INFO` or `NBD_OPT_GO`.
    Info {
        /// The export name.
        name: &'a str,
        /// The client requests `NBD_INFO_BLOCK_SIZE`.
        requests_block_size: bool,
        /// The option is `NBD_OPT_GO`, so transmission begins after the reply.
        is_go: bool,
    },
    /// `NBD_OPT_STRUCTURED_REPLY`.
    StructuredReply,
    /// `NBD_OPT_LIST_META_CONTEXT` or `NBD_OPT_SET_META_CONTEXT`.
    MetaContext {
        /// The export name.
        name: &'a str,
        /// The queries match `base:allocation`.
        matches_allocation: bool,
        /// The option is `NBD_OPT_SET_META_CONTEXT`.
        is_selection: bool,
    },
}

impl<'a> ClientOption<'a> {
    /// Parses the `data` of the option `code`. Trailing bytes are an error.
    pub fn parse(code: u32, mut data: &'a [u8]) -> Result<Self, OptionError> {
        let option = match code {
            OPT_EXPORT_NAME => return parse_export_name(data).map(Self::ExportName),
            OPT_ABORT => return Ok(Self::Abort),
            OPT_LIST => Self::List,
            OPT_STARTTLS => Self::StartTls,
            OPT_INFO | OPT_GO => Self::parse_info(&mut data, code == OPT_GO)?,
            OPT_STRUCTURED_REPLY => Self::StructuredReply,
            OPT_LIST_META_CONTEXT | OPT_SET_META_CONTEXT => {
                Self::parse_meta_context(&mut data, code == OPT_SET_META_CONTEXT)?
            }
            _ => return Err(OptionError::Unsupported),
        };
        if data.is_empty() { Ok(option) } else { Err(OptionError::Malformed) }
    }

    fn parse_info(data: &mut &'a [u8], is_go: bool) -> Result<Self, OptionError> {
        let name = parse_export_name(take_string(data)?)?;
        let mut requests_block_size = false;
        for _ in 0..data.try_get_u16()? {
            requests_block_size |= data.try_get_u16()? == INFO_BLOCK_SIZE;
        }
        Ok(Self::Info { name, requests_block_size, is_go })
    }

    fn parse_meta_context(data: &mut &'a [u8], is_selection: bool) -> Result<Self, OptionError> {
        let name = parse_export_name(take_string(data)?)?;
        let query_count = data.try_get_u32()?;
        // An empty query list and a bare namespace are wildcards, which only a listing allows.
        let mut matches_allocation = query_count == 0 && !is_selection;
        for _ in 0..query_count {
            let query = take_string(data)?;
            matches_allocation |=
                query == ALLOCATION_CONTEXT || (query == b"base:" && !is_selection);
        }
        Ok(Self::MetaContext { name, matches_allocation, is_selection })
    }
}

/// Removes a length-prefixed string from the front of `data`, and returns its bytes.
fn take_string<'a>(data: &mut &'a [u8]) -> Result<&'a [u8], OptionError> {
    let length = data.try_get_u32()? as usize;
    data.split_off(..length).ok_or(OptionError::Malformed)
}

/// Returns `bytes` with a 32-bit length prefix.
pub(crate) fn encode_string(bytes: &[u8]) -> Vec<u8> {
    [&(bytes.len() as u32).to_be_bytes(), bytes].concat()
}

fn parse_export_name(bytes: &[u8]) -> Result<&str, OptionError> {
    if bytes.len() > MAX_STRING_BYTES {
        return Err(OptionError::TooBig);
    }
    str::from_utf8(bytes).map_err(|_| OptionError::UnknownExport)
}
