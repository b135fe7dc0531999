//! Parses what a server sends during transmission.
//!
//! The server is untrusted. Allocations follow the length that was requested, not the length that a
//! reply declares, and a read succeeds only if each of its bytes arrives exactly once.

use std::collections::HashMap;
use std::fmt::Display;
use std::io::{self, ErrorKind};
use std::ops::Range;

use bytes::{Buf, Bytes};
use rangemap::RangeSet;
use sluicebox_block::ExtentStatus;
use sluicebox_block::range::{clip_extents, to_buffer_range};
use tokio::io::{AsyncRead, AsyncReadExt};

use super::buffer_cache::{BufferCache, PayloadBuffer};
use crate::limits::MAX_EXTENTS;
use crate::protocol::Command;
use crate::protocol::constants::{
    EIO, EXTENT_DESCRIPTOR_BYTES, REPLY_FLAG_DONE, REPLY_TYPE_BLOCK_STATUS, REPLY_TYPE_ERROR_BIT,
    REPLY_TYPE_NONE, REPLY_TYPE_OFFSET_DATA, REPLY_TYPE_OFFSET_HOLE, SIMPLE_REPLY_MAGIC,
    STATE_HOLE, STATE_ZERO, STRUCTURED_REPLY_MAGIC,
};

/// The maximum number of disjoint ranges that the chunks of an incomplete read may form.
const MAX_FRAGMENTS: usize = 1024;

/// The reply format that the handshake negotiated.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ReplyFormat {
    /// Whether structured replies are enabled.
    pub structured: bool,
    /// The ID of the `base:allocation` context, if it is selected.
    pub allocation_context_id: Option<u32>,
}

/// A request in flight.
#[derive(Clone, Debug)]
pub struct SentRequest {
    /// The request's type.
    pub command: Command,
    /// The request's byte range.
    pub range: Range<u64>,
}

/// The payload of a successful reply.
#[derive(Clone, Debug, Default, PartialEq, Eq)]
pub struct Reply {
    /// For a read, all of its bytes.
    pub data: Bytes,
    /// For block status, the extents of a non-empty prefix of the range.
    pub extents: Vec<ExtentStatus>,
}

/// A successful reply, or an NBD error code.
pub type ReplyResult = Result<Reply, u32>;

/// Returns the error for a server that violated the protocol by sending `description`.
pub(super) fn create_protocol_error(description: impl Display) -> io::Error {
    io::Error::new(ErrorKind::InvalidData, format!("the server sent {description}"))
}

/// Reassembles the replies of one connection from their chunks.
pub struct ReplyReader {
    format: ReplyFormat,
    buffer_cache: BufferCache,
    /// Keyed by cookie.
    partial_replies: HashMap<u64, PartialReply>,
}

#[derive(Default)]
struct PartialReply {
    data: Option<PayloadBuffer>,
    received_ranges: RangeSet<u64>,
    extents: Vec<ExtentStatus>,
    error_code: Option<u32>,
}

impl ReplyReader {
    /// Creates a reader for a connection that has no request in flight.
    pub fn new(format: ReplyFormat) -> Self {
        Self { format, buffer_cache: BufferCache::default(), partial_replies: HashMap::new() }
    }

    /// Reads until a reply is complete, and returns it with its cookie. `find_request` maps a cookie
    /// to its request. After an error, or if the future is dropped, `stream` is unusable.
    pub async fn read_reply(
        &mut self,
        stream: &mut (impl AsyncRead + Unpin),
        find_request: impl Fn(u64) -> Option<SentRequest>,
    ) -> io::Result<(u64, ReplyResult)> {
        loop {
            let mut header = [0; 16];
            stream.read_exact(&mut header).await?;
            let mut header = &header[..];
            // `word` is the error code of a simple reply, or the flags and type of a chunk.
            let (magic, word, cookie) = (header.get_u32(), header.get_u32(), header.get_u64());
            let request = find_request(cookie)
                .ok_or_else(|| create_protocol_error("a reply with an unknown cookie"))?;
            let partial_reply = self.partial_replies.remove(&cookie);
            let is_first = partial_reply.is_none();
            let mut reply = partial_reply.unwrap_or_default();
            match magic {
                SIMPLE_REPLY_MAGIC if is_first && word != 0 => reply.error_code = Some(word),
                SIMPLE_REPLY_MAGIC if is_first && request.command != Command::Read => {}
                SIMPLE_REPLY_MAGIC if !self.format.structured => {
                    let Range { start, end } = request.range;
                    let space = self.claim_data_range(&mut reply, &request, start, end - start)?;
                    stream.read_exact(space).await?;
                }
                STRUCTURED_REPLY_MAGIC if self.format.structured => {
                    let (flags, reply_type) = ((word >> 16) as u16, word as u16);
                    self.read_chunk(stream, &mut reply, &request, reply_type).await?;
                    if flags & REPLY_FLAG_DONE == 0 {
                        self.partial_replies.insert(cookie, reply);
                        continue;
                    }
                }
                _ => {
                    let description = format!("a reply with the unexpected magic {magic:#x}");
                    return Err(create_protocol_error(description));
                }
            }
            return Ok((cookie, reply.into_result(&request)?));
        }
    }

    /// Reads the length and the payload of a chunk of `reply_type` into `reply`.
    async fn read_chunk(
        &self,
        stream: &mut (impl AsyncRead + Unpin),
        reply: &mut PartialReply,
        request: &SentRequest,
        reply_type: u16,
    ) -> io::Result<()> {
        let length = u64::from(stream.read_u32().await?);
        let mut chunk = stream.take(length);
        match (reply_type, request.command, length) {
            (REPLY_TYPE_NONE, _, 0) => {}
            (REPLY_TYPE_OFFSET_DATA, Command::Read, 9..) => {
                let offset = chunk.read_u64().await?;
                chunk
                    .read_exact(self.claim_data_range(reply, request, offset, length - 8)?)
                    .await?;
            }
            (REPLY_TYPE_OFFSET_HOLE, Command::Read, 12) => {
                let (offset, length) = (chunk.read_u64().await?, chunk.read_u32().await?);
                self.claim_data_range(reply, request, offset, length.into())?.fill(0);
            }
            (REPLY_TYPE_BLOCK_STATUS, Command::BlockStatus, 12..)
                if length % EXTENT_DESCRIPTOR_BYTES as u64 == 4 =>
            {
                let context_id = chunk.read_u32().await?;
                if Some(context_id) != self.format.allocation_context_id {
                    let description = format!("block status for unselected context {context_id}");
                    return Err(create_protocol_error(description));
                }
                let kept_bytes = (length as usize - 4).min(MAX_EXTENTS * EXTENT_DESCRIPTOR_BYTES);
                let mut descriptors = vec![0; kept_bytes];
                chunk.read_exact(&mut descriptors).await?;
                reply.extents = parse_extents(&descriptors, &request.range);
            }
            (REPLY_TYPE_ERROR_BIT.., _, 6..) => {
                let error_code = chunk.read_u32().await?;
                reply.error_code.get_or_insert(if error_code == 0 { EIO } else { error_code });
            }
            (_, command, _) => {
                return Err(create_protocol_error(format_args!(
                    "a chunk of type {reply_type} and length {length}, invalid for a {command:?} request"
                )));
            }
        }
        // Discards an error's message, or the extents after `MAX_EXTENTS`.
        while chunk.limit() > 0 {
            let length = chunk.limit().min(256) as usize;
            chunk.read_exact(&mut [0; 256][..length]).await?;
        }
        Ok(())
    }

    /// Marks `length` bytes from `offset` as received, and returns their slice of `reply.data`.
    /// Fails if they lie outside the range of `request`, or have been received before.
    fn claim_data_range<'a>(
        &self,
        reply: &'a mut PartialReply,
        request: &SentRequest,
        offset: u64,
        length: u64,
    ) -> io::Result<&'a mut [u8]> {
        let (part, Range { start, end }) = (offset..offset.saturating_add(length), &request.range);
        if part.is_empty() || part.start < *start || part.end > *end {
            return Err(create_protocol_error("read data outside the requested range"));
        }
        if reply.received_ranges.overlaps(&part) {
            return Err(create_protocol_error("overlapping chunks of read data"));
        }
        if reply.received_ranges.len() > MAX_FRAGMENTS {
            let description = format_args!("a read in more than {MAX_FRAGMENTS} fragments");
            return Err(create_protocol_error(description));
        }
        let indices = to_buffer_range(&part, *start);
        reply.received_ranges.insert(part);
        let take_buffer = || self.buffer_cache.take_buffer((end - start) as usize);
        Ok(&mut reply.data.get_or_insert_with(take_buffer).as_mut()[indices])
    }
}

impl PartialReply {
    /// Fails if the reply has neither an error nor the complete payload for `request`.
    fn into_result(self, request: &SentRequest) -> io::Result<ReplyResult> {
        let is_complete = match request.command {
            Command::Read => self.received_ranges.gaps(&request.range).next().is_none(),
            Command::BlockStatus => !self.extents.is_empty(),
            _ => true,
        };
        match self.error_code {
            Some(error_code) => Ok(Err(error_code)),
            None if is_complete => {
                let data = self.data.map(Bytes::from_owner).unwrap_or_default();
                Ok(Ok(Reply { data, extents: self.extents }))
            }
            None => Err(create_protocol_error("an incomplete reply")),
        }
    }
}

/// Parses `descriptors` up to the first of length zero, and clips the extents to `range`, which the
/// last may exceed.
fn parse_extents(descriptors: &[u8], range: &Range<u64>) -> Vec<ExtentStatus> {
    let parse_extent = |descriptor: &[u8; EXTENT_DESCRIPTOR_BYTES]| {
        let mut descriptor = descriptor.as_slice();
        let (length, state) = (descriptor.get_u32().into(), descriptor.get_u32());
        let (hole, zero) = (state & STATE_HOLE != 0, state & STATE_ZERO != 0);
        (length > 0).then_some(ExtentStatus { length, hole, zero })
    };
    clip_extents(descriptors.as_chunks().0.iter().map_while(parse_extent), range.start, range)
}
