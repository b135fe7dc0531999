//! Reads and writes messages as lines of JSON.

use std::io::{self, BufRead, BufReader, Read, Write};
use std::os::unix::net::UnixStream;
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::descriptor::DescriptorReader;
use crate::error::ErrorResponse;
use crate::request::{Request, Response};
use crate::response::EventReport;

/// The longest request line. A key change contains every keyslot.
pub const MAX_REQUEST_BYTES: u64 = 512 << 10;
/// The longest reply line. A list of damaged ranges can be long.
pub const MAX_REPLY_BYTES: u64 = 64 << 20;

/// A line from the server. A request gets any number of `Progress` lines, and then one `Result`
/// or `Error`.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Reply<T = Response> {
    /// The request is still running.
    Progress {
        /// The bytes that are processed.
        done: u64,
        /// The bytes to process.
        total: u64,
    },
    /// The request succeeded.
    Result(T),
    /// The request failed.
    Error(ErrorResponse),
    /// Sent only after the `Result` of a subscription.
    Event(EventReport),
}

impl<T, E: Into<ErrorResponse>> From<Result<T, E>> for Reply<T> {
    fn from(result: Result<T, E>) -> Self {
        result.map_or_else(|error| Self::Error(error.into()), Self::Result)
    }
}

/// Writes `message` as one line.
pub fn write_message(mut stream: impl Write, message: &impl Serialize) -> io::Result<()> {
    let mut line = serde_json::to_vec(message)?;
    line.push(b'\n');
    stream.write_all(&line)
}

/// Writes a server's `reply` as one line.
pub fn write_reply(stream: impl Write, reply: Reply) -> io::Result<()> {
    write_message(stream, &reply)
}

/// Reads one line of at most `max_bytes`. Returns `None` at the end of the stream.
///
/// The inner error means that the line is not a valid `T`; the next line can still be read. After
/// the outer error the position in `stream` is undefined.
pub fn read_message<T: DeserializeOwned>(
    stream: &mut impl BufRead,
    max_bytes: u64,
) -> io::Result<Option<serde_json::Result<T>>> {
    let mut line = Vec::new();
    let length = stream.take(max_bytes + 1).read_until(b'\n', &mut line)?;
    if length as u64 > max_bytes {
        let message = format!("a line can be at most {max_bytes} bytes long");
        return Err(io::Error::new(io::ErrorKind::InvalidData, message));
    }
    Ok((length > 0).then(|| serde_json::from_slice(&line)))
}

/// Reads the requests of one connection, with the files that are attached to them.
pub struct RequestReader<'a>(BufReader<DescriptorReader<'a>>);

impl<'a> RequestReader<'a> {
    /// Reads from `stream`.
    pub fn new(stream: &'a UnixStream) -> Self {
        Self(BufReader::new(DescriptorReader { stream, file: None }))
    }

    /// Returns the next request, with the errors of [`read_message`].
    pub fn read_request(&mut self) -> io::Result<Option<serde_json::Result<Request>>> {
        let mut request = read_message(&mut self.0, MAX_REQUEST_BYTES)?;
        if let Some(Ok(Request::Backup(backup))) = &mut request {
            backup.destination.0 = self.0.get_mut().file.take().map(Arc::new);
        }
        Ok(request)
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;
    use crate::error::ErrorCode;
    use crate::request::{GetStatus, Stop, Verify};
    use crate::response::Empty;

    /// Returns the request of each line, or `None` for an invalid line.
    fn parse_requests(mut stream: &[u8]) -> Vec<Option<Request>> {
        let lines = std::iter::from_fn(|| read_message(&mut stream, MAX_REQUEST_BYTES).unwrap());
        lines.map(Result::ok).collect()
    }

    #[test]
    fn every_request_keeps_its_released_json() {
        for line in [
            r#"{"command":"server"}"#,
            r#"{"command":"stop","force":true}"#,
            r#"{"command":"status"}"#,
            r#"{"command":"verify"}"#,
            r#"{"command":"events"}"#,
            r#"{"command":"switch","cipher":"c","convert":"reads","ahead":4,"region":"r","experimental":false,"wait":true}"#,
            r#"{"command":"region_add","name":"r","size":1,"cipher":null,"experimental":true}"#,
            r#"{"command":"region_remove","name":"r","force":false}"#,
            r#"{"command":"mirror_add","cipher":"c","region":"","experimental":false,"wait":true}"#,
            r#"{"command":"mirror_remove","region":"r"}"#,
            r#"{"command":"panic"}"#,
            r#"{"command":"rekey","order":"00ff","wait":false}"#,
            r#"{"command":"grow","size":1,"relative":true,"region":""}"#,
            r#"{"command":"backup","full":true,"replaces":[1,2]}"#,
            r#"{"command":"header"}"#,
            r#"{"command":"key_list"}"#,
            r#"{"command":"key_change","order":"01"}"#,
            r#"{"command":"erase","order":"02"}"#,
        ] {
            let request: Request = serde_json::from_str(line).unwrap();
            assert_eq!(serde_json::to_string(&request).unwrap(), line);
        }
    }

    #[test]
    fn a_response_has_no_tag() {
        let mut stream = Vec::new();
        write_reply(&mut stream, Reply::Result(Response::Stop(Empty {}))).unwrap();
        write_reply(&mut stream, Reply::Result(Response::Backup(None))).unwrap();
        assert_eq!(stream, b"{\"result\":{}}\n{\"result\":null}\n");
    }

    #[test]
    fn a_line_may_end_in_crlf_or_at_the_end_of_the_stream() {
        assert_eq!(
            parse_requests(b"{\"command\": \"status\"}\r\n{\"command\":\"stop\"}"),
            [Some(GetStatus {}.into()), Some(Stop { force: false }.into())]
        );
    }

    #[test]
    fn an_unknown_command_or_field_is_rejected() {
        let lines = b"{\"command\":\"halt\"}\n{\"command\":\"verify\",\"repair\":true}\n";
        assert_eq!(parse_requests(lines), [None, None]);
    }

    #[test]
    fn deep_nesting_is_rejected_without_a_stack_overflow() {
        let line = format!("{{\"command\":\"stop\",\"force\":{}", "[".repeat(60_000));
        assert_eq!(parse_requests(line.as_bytes()), [None]);
    }

    #[test]
    fn an_unterminated_line_is_rejected_at_the_limit() {
        let mut stream = io::BufReader::new(io::repeat(b' '));
        let error = read_message::<Request>(&mut stream, MAX_REQUEST_BYTES).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::InvalidData);
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(2018),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn a_corrupt_line_does_not_affect_the_next(
            edits in prop::collection::vec((0..31_usize, any::<u8>()), 0..6),
            length in 0..=31_usize,
        ) {
            let mut stream = br#"{"command":"stop","force":true}"#.to_vec();
            for (index, byte) in edits {
                stream[index] = byte;
            }
            stream.truncate(length);
            stream.push(b'\n');
            let request = Request::from(Verify {});
            write_message(&mut stream, &request).unwrap();

            let requests = parse_requests(&stream);
            prop_assert_eq!(requests.len(), stream.iter().filter(|&&byte| byte == b'\n').count());
            prop_assert_eq!(requests.last(), Some(&Some(request)));
        }

        #[test]
        fn an_error_with_any_text_is_one_line(message in "(?s).*", hint in "[\n\"\\\\a]*") {
            let error = ErrorResponse { code: ErrorCode::Damaged, message, hint: Some(hint) };
            let (reply, mut stream) = (Reply::<Empty>::Error(error), Vec::new());
            write_message(&mut stream, &reply).unwrap();
            let received = read_message::<Reply<Empty>>(&mut &stream[..], MAX_REPLY_BYTES).unwrap();
            prop_assert_eq!(received.unwrap().unwrap(), reply);
        }
    }
}
