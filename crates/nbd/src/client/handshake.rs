//! The client's side of the handshake. It never reads past the end of a reply, so no buffered input
//! carries over into TLS.

use std::io::{self, ErrorKind};

use bytes::{Buf, BufMut, TryGetError};
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite};

use super::limits::MAX_CHUNK_BYTES;
use super::reply_reader::{ReplyFormat, create_protocol_error};
use crate::limits::MAX_OPTION_BYTES;
use crate::protocol::constants::{
    ALLOCATION_CONTEXT, FLAG_FIXED_NEWSTYLE, FLAG_READ_ONLY, FLAG_SEND_FLUSH, FLAG_SEND_TRIM,
    GREETING_MAGIC, INFO_BLOCK_SIZE, INFO_EXPORT, OPT_GO, OPT_SET_META_CONTEXT, OPT_STARTTLS,
    OPT_STRUCTURED_REPLY, OPTION_MAGIC, OPTION_REPLY_MAGIC, REP_ACK, REP_ERR_TLS_REQD,
    REP_ERR_UNKNOWN, REP_ERR_UNSUP, REP_ERROR_BIT, REP_INFO, REP_META_CONTEXT,
};
use crate::protocol::encode_string;
use crate::stream::write_and_flush;

/// The largest minimum block size that the specification allows.
const MAX_ALIGNMENT: u32 = 64 << 10;
const MAX_REPLIES_PER_OPTION: usize = 32;
/// A server's error message is truncated to this length.
const MAX_MESSAGE_BYTES: usize = 200;

/// The properties of a remote export.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ExportInfo {
    /// The size in bytes; less than 2^63.
    pub size: u64,
    /// Requests start and end at multiples of this power of two.
    pub alignment: u64,
    /// The maximum length of a read or write: a power of two, and at least `alignment`.
    pub chunk_size: u64,
    /// The export rejects writes.
    pub read_only: bool,
    /// The server supports `NBD_CMD_FLUSH`.
    pub can_flush: bool,
    /// The server supports `NBD_CMD_TRIM`.
    pub can_trim: bool,
    /// The format of the server's replies.
    pub reply_format: ReplyFormat,
}

/// The result of a handshake for a client that supports only simple replies, such as Linux's driver.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SimpleExport {
    /// The size in bytes; less than 2^63.
    pub size: u64,
    /// The transmission flags, as the server sent them.
    pub flags: u16,
}

/// Runs a complete handshake without TLS or structured replies, and leaves `stream` in the
/// transmission phase of the export `name`.
pub async fn negotiate_simple(
    stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
    name: &str,
) -> io::Result<SimpleExport> {
    exchange_greeting(stream).await?;
    let reply_format = ReplyFormat { structured: false, allocation_context_id: None };
    let (ExportInfo { size, .. }, flags) = enter_transmission(stream, name, reply_format).await?;
    Ok(SimpleExport { size, flags })
}

/// Reads the server's greeting, and sends the client flags.
pub async fn exchange_greeting(
    stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
) -> io::Result<()> {
    if stream.read_u64().await? != GREETING_MAGIC {
        return Err(io::Error::new(ErrorKind::InvalidData, "this is not an NBD server"));
    }
    if stream.read_u64().await? != OPTION_MAGIC
        || stream.read_u16().await? & FLAG_FIXED_NEWSTYLE == 0
    {
        return Err(io::Error::other("the server is too old: it has no fixed newstyle handshake"));
    }
    write_and_flush(stream, &u32::from(FLAG_FIXED_NEWSTYLE).to_be_bytes()).await
}

/// Sends `NBD_OPT_STARTTLS`. On success the caller must run the TLS handshake.
pub async fn request_tls(stream: &mut (impl AsyncRead + AsyncWrite + Unpin)) -> io::Result<()> {
    let result = send_option(stream, OPT_STARTTLS, &[]).await?;
    result.map(drop).map_err(|rejection| rejection.into_error("the server does not offer TLS"))
}

/// Negotiates structured replies and `base:allocation` if the server supports them, and enters the
/// transmission phase of the export `name`.
pub async fn select_export(
    stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
    name: &str,
) -> io::Result<ExportInfo> {
    let structured = send_option(stream, OPT_STRUCTURED_REPLY, &[]).await?.is_ok();
    let mut reply_format = ReplyFormat { structured, allocation_context_id: None };
    if structured {
        let mut data = encode_string(name.as_bytes());
        data.put_u32(1); // The number of queries.
        data.extend(encode_string(ALLOCATION_CONTEXT));
        let replies = send_option(stream, OPT_SET_META_CONTEXT, &data).await?;
        reply_format.allocation_context_id = replies.iter().flatten().find_map(|reply| {
            let (context_id, context_name) = reply.data.split_first_chunk()?;
            (reply.reply_type == REP_META_CONTEXT && context_name == ALLOCATION_CONTEXT)
                .then_some(u32::from_be_bytes(*context_id))
        });
    }
    enter_transmission(stream, name, reply_format).await.map(|(export, _)| export)
}

/// Sends `NBD_OPT_GO`. Returns the export and its transmission flags.
async fn enter_transmission(
    stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
    name: &str,
    reply_format: ReplyFormat,
) -> io::Result<(ExportInfo, u16)> {
    let mut data = encode_string(name.as_bytes());
    data.put_u16(1); // The number of information requests.
    data.put_u16(INFO_BLOCK_SIZE);
    let replies = send_option(stream, OPT_GO, &data).await?.map_err(|rejection| {
        let cause = match rejection.reply_type {
            REP_ERR_TLS_REQD => "the server requires TLS, so the scheme must be nbds".into(),
            REP_ERR_UNKNOWN => format!("the server has no export called {name:?}"),
            REP_ERR_UNSUP => "the server is too old: it has no NBD_OPT_GO".into(),
            _ => "the server refuses the export".into(),
        };
        rejection.into_error(&cause)
    })?;
    parse_export_info(&replies, reply_format)
}

/// Parses and validates the replies to `NBD_OPT_GO`. Returns the export and its transmission flags.
fn parse_export_info(
    replies: &[ReceivedReply],
    reply_format: ReplyFormat,
) -> io::Result<(ExportInfo, u16)> {
    let (mut size_and_flags, mut min_block_size, mut max_block_size) = (None, 1, u32::MAX);
    let mut parse_info = |mut data: &[u8]| -> Result<(), TryGetError> {
        match data.try_get_u16()? {
            INFO_EXPORT => size_and_flags = Some((data.try_get_u64()?, data.try_get_u16()?)),
            INFO_BLOCK_SIZE => {
                (min_block_size, _, max_block_size) =
                    (data.try_get_u32()?, data.try_get_u32()?, data.try_get_u32()?);
            }
            _ => {}
        }
        Ok(())
    };
    for reply in replies.iter().filter(|reply| reply.reply_type == REP_INFO) {
        parse_info(&reply.data).map_err(|_| create_protocol_error("a truncated NBD_REP_INFO"))?;
    }
    let (size, flags) = size_and_flags.ok_or_else(|| create_protocol_error("no export size"))?;
    if i64::try_from(size).is_err() {
        let description = format_args!("export size {size}, expected less than 2^63");
        return Err(create_protocol_error(description));
    }
    if !min_block_size.is_power_of_two() || min_block_size > MAX_ALIGNMENT {
        return Err(create_protocol_error(format_args!(
            "minimum block size {min_block_size}, expected a power of two up to {MAX_ALIGNMENT}"
        )));
    }
    let lowest_maximum = min_block_size.max(512);
    if max_block_size < lowest_maximum {
        return Err(create_protocol_error(format_args!(
            "maximum block size {max_block_size}, expected at least {lowest_maximum}"
        )));
    }
    let export = ExportInfo {
        size,
        alignment: min_block_size.into(),
        chunk_size: 1 << max_block_size.min(MAX_CHUNK_BYTES as u32).ilog2(),
        read_only: flags & FLAG_READ_ONLY != 0,
        can_flush: flags & FLAG_SEND_FLUSH != 0,
        can_trim: flags & FLAG_SEND_TRIM != 0,
        reply_format,
    };
    Ok((export, flags))
}

/// One reply to an option.
struct ReceivedReply {
    reply_type: u32,
    data: Vec<u8>,
}

impl ReceivedReply {
    /// Converts an error reply. The server's message is escaped, so that it cannot inject a log line
    /// or a terminal control sequence.
    fn into_error(mut self, cause: &str) -> io::Error {
        self.data.truncate(MAX_MESSAGE_BYTES);
        io::Error::other(match &*String::from_utf8_lossy(&self.data) {
            "" => cause.to_owned(),
            message => format!("{cause}; it says {message:?}"),
        })
    }
}

/// Sends the option `code` with `data`. Returns the replies that precede `NBD_REP_ACK`, or the
/// error reply.
async fn send_option(
    stream: &mut (impl AsyncRead + AsyncWrite + Unpin),
    code: u32,
    data: &[u8],
) -> io::Result<Result<Vec<ReceivedReply>, ReceivedReply>> {
    let mut bytes = Vec::new();
    bytes.put_u64(OPTION_MAGIC);
    bytes.put_u32(code);
    bytes.extend(encode_string(data));
    write_and_flush(stream, &bytes).await?;

    let mut replies = Vec::new();
    while replies.len() < MAX_REPLIES_PER_OPTION {
        let mut header = [0; 20];
        stream.read_exact(&mut header).await?;
        let mut header = &header[..];
        let (magic, reply_code) = (header.get_u64(), header.get_u32());
        if (magic, reply_code) != (OPTION_REPLY_MAGIC, code) {
            return Err(create_protocol_error(format_args!(
                "a reply with magic {magic:#x} to option {reply_code}, \
                 expected magic {OPTION_REPLY_MAGIC:#x} and option {code}"
            )));
        }
        let (reply_type, length) = (header.get_u32(), header.get_u32() as usize);
        if length > MAX_OPTION_BYTES {
            return Err(create_protocol_error(format_args!(
                "an option reply of {length} bytes, expected at most {MAX_OPTION_BYTES}"
            )));
        }
        let mut reply = ReceivedReply { reply_type, data: vec![0; length] };
        stream.read_exact(&mut reply.data).await?;
        match reply_type {
            REP_ACK => return Ok(Ok(replies)),
            REP_ERROR_BIT.. => return Ok(Err(reply)),
            _ => replies.push(reply),
        }
    }
    Err(create_protocol_error(format_args!(
        "{MAX_REPLIES_PER_OPTION} replies to option {code} without an acknowledgement"
    )))
}
