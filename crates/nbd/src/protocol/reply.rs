//! Encodes what the server sends during transmission.

use bytes::BufMut;
use sluicebox_block::ExtentStatus;

use super::constants::{
    ALLOCATION_CONTEXT_ID, EINVAL, EOVERFLOW, REPLY_FLAG_DONE, REPLY_TYPE_BLOCK_STATUS,
    REPLY_TYPE_ERROR, REPLY_TYPE_NONE, REPLY_TYPE_OFFSET_DATA, SIMPLE_REPLY_MAGIC, STATE_HOLE,
    STATE_ZERO, STRUCTURED_REPLY_MAGIC,
};
use super::error::RequestError;
use super::request::{Command, Request};

/// The maximum length of a reply, including an error message but not a payload.
pub const MAX_HEADER_BYTES: usize = 96;

/// Encodes replies in the negotiated format.
#[derive(Clone, Copy)]
pub struct ReplyEncoder {
    pub structured_replies: bool,
}

impl ReplyEncoder {
    /// Encodes a final reply that has no payload.
    pub fn encode_final_reply(
        self,
        output: &mut impl BufMut,
        request: &Request,
        result: Result<(), RequestError>,
    ) {
        let cookie = request.cookie;
        match result.map_err(RequestError::to_code_and_message) {
            Ok(()) if self.structured_replies && request.command == Command::Read => {
                encode_chunk_header(output, cookie, REPLY_TYPE_NONE, 0, true);
            }
            Ok(()) => encode_simple_reply(output, cookie, 0),
            Err((code, message)) if self.structured_replies => {
                encode_chunk_header(output, cookie, REPLY_TYPE_ERROR, 6 + message.len(), true);
                output.put_u32(code);
                output.put_u16(message.len() as u16);
                output.put_slice(message.as_bytes());
            }
            // The specification allows `EOVERFLOW` only with structured replies.
            Err((EOVERFLOW, _)) => encode_simple_reply(output, cookie, EINVAL),
            Err((code, _)) => encode_simple_reply(output, cookie, code),
        }
    }

    /// The number of bytes that [`Self::encode_payload_header`] writes for a read.
    pub fn read_header_length(self) -> usize {
        if self.structured_replies { 28 } else { 16 }
    }

    /// Encodes the header for `length` bytes of payload: the data of a read from `offset`, or
    /// extent descriptors.
    pub fn encode_payload_header(
        self,
        output: &mut impl BufMut,
        request: &Request,
        offset: u64,
        length: usize,
        is_final: bool,
    ) {
        let cookie = request.cookie;
        if !self.structured_replies {
            encode_simple_reply(output, cookie, 0);
        } else if request.command == Command::BlockStatus {
            encode_chunk_header(output, cookie, REPLY_TYPE_BLOCK_STATUS, 4 + length, is_final);
            output.put_u32(ALLOCATION_CONTEXT_ID);
        } else {
            encode_chunk_header(output, cookie, REPLY_TYPE_OFFSET_DATA, 8 + length, is_final);
            output.put_u64(offset);
        }
    }
}

/// Encodes the payload of a block status reply. `extents` lie within one request, so each length
/// fits in 32 bits.
pub fn encode_extents(mut output: &mut [u8], extents: &[ExtentStatus]) {
    for extent in extents {
        let hole_flag = if extent.hole { STATE_HOLE } else { 0 };
        let zero_flag = if extent.zero { STATE_ZERO } else { 0 };
        output.put_u32(extent.length as u32);
        output.put_u32(hole_flag | zero_flag);
    }
}

fn encode_simple_reply(output: &mut impl BufMut, cookie: u64, error_code: u32) {
    output.put_u32(SIMPLE_REPLY_MAGIC);
    output.put_u32(error_code);
    output.put_u64(cookie);
}

fn encode_chunk_header(
    output: &mut impl BufMut,
    cookie: u64,
    reply_type: u16,
    length: usize,
    is_final: bool,
) {
    output.put_u32(STRUCTURED_REPLY_MAGIC);
    output.put_u16(if is_final { REPLY_FLAG_DONE } else { 0 });
    output.put_u16(reply_type);
    output.put_u64(cookie);
    output.put_u32(length as u32);
}
