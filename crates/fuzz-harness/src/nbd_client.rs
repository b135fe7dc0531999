//! Invariants of the NBD client's parsers, for any bytes that a server sends.

use std::cell::RefCell;
use std::collections::BTreeMap;
use std::ops::Range;

use futures_util::FutureExt;
use sluicebox_nbd::client::parsers::{
    ExportInfo, ReplyFormat, ReplyReader, ReplyResult, SentRequest, exchange_greeting,
    select_export,
};
use sluicebox_nbd::protocol::Command;

/// The ID of the `base:allocation` context in [`check_replies`].
pub const CONTEXT_ID: u32 = 1;
/// The range of every request in [`check_replies`].
pub const REQUEST_RANGE: Range<u64> = 16..48;
/// The commands in flight, indexed by cookie.
const SENT_COMMANDS: [Command; 5] =
    [Command::Read, Command::Read, Command::BlockStatus, Command::Write, Command::Flush];

/// Runs the client's handshake on `stream`, and returns the export if it succeeds. Asserts that the
/// export's sizes cannot cause an overflow or an infinite loop.
pub fn check_handshake(stream: &[u8]) -> Option<ExportInfo> {
    let mut stream = tokio::io::join(stream, tokio::io::sink());
    let negotiation = async {
        exchange_greeting(&mut stream).await?;
        select_export(&mut stream, "").await
    };
    let export = negotiation.now_or_never().unwrap().ok()?;
    let ExportInfo { size, alignment, chunk_size, reply_format, .. } = export;
    assert!(size < 1 << 63);
    assert!(alignment.is_power_of_two() && chunk_size.is_power_of_two());
    assert!(alignment <= chunk_size && (512..=1 << 20).contains(&chunk_size));
    assert!(reply_format.structured || reply_format.allocation_context_id.is_none());
    Some(export)
}

/// Parses `stream` until the first error, and returns the replies by cookie. Asserts that each
/// request gets at most one reply, whose payload has the requested kind and length.
pub fn check_replies(structured: bool, mut stream: &[u8]) -> BTreeMap<u64, ReplyResult> {
    let allocation_context_id = structured.then_some(CONTEXT_ID);
    let mut reader = ReplyReader::new(ReplyFormat { structured, allocation_context_id });
    let results = RefCell::new(BTreeMap::new());
    let find_request = |cookie: u64| {
        let command = *SENT_COMMANDS.get(usize::try_from(cookie).ok()?)?;
        let request = SentRequest { command, range: REQUEST_RANGE };
        (!results.borrow().contains_key(&cookie)).then_some(request)
    };
    while let Ok((cookie, result)) =
        reader.read_reply(&mut stream, find_request).now_or_never().unwrap()
    {
        let command = SENT_COMMANDS[cookie as usize];
        let length = REQUEST_RANGE.end - REQUEST_RANGE.start;
        match &result {
            Ok(reply) => {
                let extent_bytes: u64 = reply.extents.iter().map(|extent| extent.length).sum();
                assert!(extent_bytes <= length);
                assert!(reply.extents.iter().all(|extent| extent.length > 0));
                assert_eq!(extent_bytes > 0, command == Command::BlockStatus);
                let expected_length = if command == Command::Read { length } else { 0 };
                assert_eq!(reply.data.len() as u64, expected_length);
            }
            Err(error_code) => assert_ne!(*error_code, 0),
        }
        assert!(results.borrow_mut().insert(cookie, result).is_none());
    }
    results.into_inner()
}
