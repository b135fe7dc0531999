//! Encodes what the server sends during the handshake.

use bytes::BufMut;

use super::constants::{
    ALLOCATION_CONTEXT, ALLOCATION_CONTEXT_ID, FLAG_CAN_MULTI_CONN, FLAG_HAS_FLAGS, FLAG_READ_ONLY,
    FLAG_SEND_CACHE, FLAG_SEND_DF, FLAG_SEND_FAST_ZERO, FLAG_SEND_FLUSH, FLAG_SEND_FUA,
    FLAG_SEND_TRIM, FLAG_SEND_WRITE_ZEROES, GREETING_MAGIC, INFO_BLOCK_SIZE, INFO_EXPORT,
    OPTION_MAGIC, OPTION_REPLY_MAGIC, REP_ACK, REP_INFO, REP_META_CONTEXT, REP_SERVER,
};
use super::error::OptionError;
use super::option::{ClientFlags, encode_string};
use super::request::TransmissionParams;
use crate::limits::ADVERTISED_PAYLOAD_BYTES;

const MIN_BLOCK_BYTES: u32 = 1;
const PREFERRED_BLOCK_BYTES: u32 = 4096;
const EXPORT_NAME_PADDING_BYTES: usize = 124;

pub fn encode_greeting() -> Vec<u8> {
    let magics = [GREETING_MAGIC, OPTION_MAGIC].map(u64::to_be_bytes);
    [magics.as_flattened(), &ClientFlags::SUPPORTED.to_be_bytes()].concat()
}

/// Accumulates the replies to one option.
pub struct OptionReply {
    option_code: u32,
    bytes: Vec<u8>,
}

impl OptionReply {
    pub fn new(option_code: u32) -> Self {
        Self { option_code, bytes: Vec::new() }
    }

    pub fn as_bytes(&self) -> &[u8] {
        &self.bytes
    }

    pub fn append_ack(&mut self) {
        self.append_reply(REP_ACK, &[]);
    }

    pub fn append_error(&mut self, error: OptionError) {
        self.append_reply(error.reply_type(), &[error.to_string().as_bytes()]);
    }

    pub fn append_list_entry(&mut self, export_name: &str) {
        self.append_reply(REP_SERVER, &[&encode_string(export_name.as_bytes())]);
    }

    pub fn append_export_info(&mut self, params: TransmissionParams) {
        self.append_reply(REP_INFO, &[&INFO_EXPORT.to_be_bytes(), &encode_size_and_flags(params)]);
    }

    pub fn append_block_size_info(&mut self) {
        let sizes = [MIN_BLOCK_BYTES, PREFERRED_BLOCK_BYTES, ADVERTISED_PAYLOAD_BYTES as u32]
            .map(u32::to_be_bytes);
        self.append_reply(REP_INFO, &[&INFO_BLOCK_SIZE.to_be_bytes(), sizes.as_flattened()]);
    }

    pub fn append_allocation_context(&mut self, is_selected: bool) {
        let context_id = if is_selected { ALLOCATION_CONTEXT_ID } else { 0 };
        self.append_reply(REP_META_CONTEXT, &[&context_id.to_be_bytes(), ALLOCATION_CONTEXT]);
    }

    /// Appends the complete reply to `NBD_OPT_EXPORT_NAME`, which has no reply header.
    pub fn append_export_name_reply(&mut self, params: TransmissionParams, flags: ClientFlags) {
        self.bytes.put_slice(&encode_size_and_flags(params));
        if !flags.no_zeroes {
            self.bytes.put_bytes(0, EXPORT_NAME_PADDING_BYTES);
        }
    }

    fn append_reply(&mut self, reply_type: u32, fields: &[&[u8]]) {
        self.bytes.put_u64(OPTION_REPLY_MAGIC);
        self.bytes.put_u32(self.option_code);
        self.bytes.put_u32(reply_type);
        self.bytes.put_slice(&encode_string(&fields.concat()));
    }
}

fn encode_size_and_flags(params: TransmissionParams) -> Vec<u8> {
    let mut flags =
        FLAG_HAS_FLAGS | FLAG_SEND_FLUSH | FLAG_SEND_FUA | FLAG_SEND_CACHE | FLAG_CAN_MULTI_CONN;
    flags |= if params.read_only { FLAG_READ_ONLY } else { FLAG_SEND_WRITE_ZEROES };
    if params.can_trim && !params.read_only {
        flags |= FLAG_SEND_TRIM | FLAG_SEND_FAST_ZERO;
    }
    if params.structured_replies {
        flags |= FLAG_SEND_DF;
    }
    [&params.size.to_be_bytes()[..], &flags.to_be_bytes()].concat()
}
