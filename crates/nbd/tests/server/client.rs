//! A raw NBD client, which shares no code or constant with the server.

use std::collections::HashMap;
use std::io::{ErrorKind, Read, Write};
use std::os::unix::net::UnixStream;

use bytes::{Buf, BufMut};

pub const OPT_EXPORT_NAME: u32 = 1;
pub const OPT_ABORT: u32 = 2;
pub const OPT_LIST: u32 = 3;
pub const OPT_STARTTLS: u32 = 5;
pub const OPT_INFO: u32 = 6;
pub const OPT_GO: u32 = 7;
pub const OPT_STRUCTURED: u32 = 8;
pub const OPT_LIST_CONTEXT: u32 = 9;
pub const OPT_SET_CONTEXT: u32 = 10;

pub const ACK: u32 = 1;
pub const ERR_UNSUP: u32 = 0x8000_0001;
pub const ERR_POLICY: u32 = 0x8000_0002;
pub const ERR_INVALID: u32 = 0x8000_0003;
pub const ERR_UNKNOWN: u32 = 0x8000_0006;
pub const ERR_TOO_BIG: u32 = 0x8000_0009;

// A request's flags and type are adjacent on the wire, so one word holds both.
pub const READ: u32 = 0;
pub const WRITE: u32 = 1;
pub const DISC: u32 = 2;
pub const FLUSH: u32 = 3;
pub const TRIM: u32 = 4;
pub const CACHE: u32 = 5;
pub const ZERO: u32 = 6;
pub const STATUS: u32 = 7;
pub const FUA: u32 = 1 << 16;
pub const NO_HOLE: u32 = 1 << 17;
pub const DF: u32 = 1 << 18;
pub const REQ_ONE: u32 = 1 << 19;
pub const FAST_ZERO: u32 = 1 << 20;

pub const EPERM: u32 = 1;
pub const EIO: u32 = 5;
pub const EINVAL: u32 = 22;
pub const ENOSPC: u32 = 28;
pub const EOVERFLOW: u32 = 75;
pub const ENOTSUP: u32 = 95;

#[derive(Clone, Copy, Debug, PartialEq)]
pub enum ReplyFormat {
    Simple,
    Structured,
}

pub const REPLY_FORMATS: [ReplyFormat; 2] = [ReplyFormat::Simple, ReplyFormat::Structured];

/// The payload, or the error number.
pub type ReplyResult = Result<Vec<u8>, u32>;

struct PendingRequest {
    offset: u64,
    /// The bytes of a read that have not arrived.
    missing_bytes: usize,
    data: Vec<u8>,
}

pub struct Client {
    pub socket: UnixStream,
    pub chunk_count: usize,
    reply_format: ReplyFormat,
    last_cookie: u64,
    pending_requests: HashMap<u64, PendingRequest>,
}

pub fn encode_string(text: &str) -> Vec<u8> {
    [&(text.len() as u32).to_be_bytes(), text.as_bytes()].concat()
}

pub fn encode_info_request(name: &str) -> Vec<u8> {
    [encode_string(name), vec![0, 0]].concat()
}

pub fn encode_context_request(name: &str, queries: &[&str]) -> Vec<u8> {
    let mut data = encode_string(name);
    data.put_u32(queries.len() as u32);
    data.extend(queries.iter().flat_map(|query| encode_string(query)));
    data
}

impl Client {
    pub fn exchange_greeting(socket: UnixStream, flags: u32) -> Self {
        let mut client = Self {
            socket,
            chunk_count: 0,
            reply_format: ReplyFormat::Simple,
            last_cookie: 0,
            pending_requests: HashMap::new(),
        };
        assert_eq!(client.receive_bytes(18), b"NBDMAGICIHAVEOPT\0\x03");
        client.send_bytes(&flags.to_be_bytes());
        client
    }

    pub fn send_bytes(&mut self, bytes: &[u8]) {
        self.socket.write_all(bytes).unwrap();
    }

    pub fn receive_bytes(&mut self, length: usize) -> Vec<u8> {
        let mut bytes = vec![0; length];
        self.socket.read_exact(&mut bytes).unwrap();
        bytes
    }

    pub fn assert_closed(&mut self) {
        let end = self.socket.read(&mut [0]).map_err(|error| error.kind());
        assert!(matches!(end, Ok(0) | Err(ErrorKind::ConnectionReset)), "{end:?}");
    }

    pub fn assert_no_reply_yet(&mut self) {
        self.socket.set_nonblocking(true).unwrap();
        let reply = self.socket.read(&mut [0]).map_err(|error| error.kind());
        assert_eq!(reply, Err(ErrorKind::WouldBlock));
        self.socket.set_nonblocking(false).unwrap();
    }

    pub fn send_option(&mut self, code: u32, data: &[u8]) {
        self.send_bytes(
            &[b"IHAVEOPT", &code.to_be_bytes()[..], &(data.len() as u32).to_be_bytes(), data]
                .concat(),
        );
    }

    /// Returns the replies before the final one, or the final one's type if it is an error.
    pub fn execute_option(&mut self, code: u32, data: &[u8]) -> Result<Vec<(u32, Vec<u8>)>, u32> {
        self.send_option(code, data);
        let mut replies = Vec::new();
        loop {
            let mut header = &self.receive_bytes(20)[..];
            assert_eq!((header.get_u64(), header.get_u32()), (0x3_e889_0455_65a9, code));
            match (header.get_u32(), self.receive_bytes(header.get_u32() as usize)) {
                (ACK, _) => return Ok(replies),
                (error @ 0x8000_0000.., _) => return Err(error),
                reply => replies.push(reply),
            }
        }
    }

    pub fn enable_structured_replies(mut self) -> Self {
        self.execute_option(OPT_STRUCTURED, &[]).unwrap();
        self.reply_format = ReplyFormat::Structured;
        self
    }

    pub fn enter_transmission(mut self, reply_format: ReplyFormat) -> Self {
        if reply_format == ReplyFormat::Structured {
            self = self.enable_structured_replies();
            self.execute_option(OPT_SET_CONTEXT, &encode_context_request("", &["base:allocation"]))
                .unwrap();
        }
        self.execute_option(OPT_GO, &encode_info_request("")).unwrap();
        self
    }

    /// Registers a request as pending, and returns its header for the caller to send.
    pub fn register_request(&mut self, command: u32, offset: u64, length: usize) -> Vec<u8> {
        self.last_cookie += 1;
        let missing_bytes = if command & 0xffff == READ { length } else { 0 };
        self.pending_requests.insert(
            self.last_cookie,
            PendingRequest { offset, missing_bytes, data: vec![0; missing_bytes] },
        );
        let mut header = Vec::new();
        header.put_u32(0x2560_9513);
        header.put_u32(command);
        header.put_u64(self.last_cookie);
        header.put_u64(offset);
        header.put_u32(length as u32);
        header
    }

    /// Sends a header, and returns its cookie.
    pub fn send_request(&mut self, command: u32, offset: u64, length: usize) -> u64 {
        let header = self.register_request(command, offset, length);
        self.send_bytes(&header);
        self.last_cookie
    }

    pub fn send_write(&mut self, flags: u32, offset: u64, data: &[u8]) -> u64 {
        let cookie = self.send_request(WRITE | flags, offset, data.len());
        self.send_bytes(data);
        cookie
    }

    pub fn execute_request(&mut self, command: u32, offset: u64, length: usize) -> ReplyResult {
        let cookie = self.send_request(command, offset, length);
        self.receive_reply_to(cookie)
    }

    pub fn write(&mut self, offset: u64, data: &[u8]) -> Result<(), u32> {
        let cookie = self.send_write(0, offset, data);
        self.receive_reply_to(cookie).map(drop)
    }

    /// Asserts that the next final reply has `cookie`, and returns its result.
    pub fn receive_reply_to(&mut self, cookie: u64) -> ReplyResult {
        let (finished, result) = self.receive_reply();
        assert_eq!(finished, cookie);
        result
    }

    /// Receives up to the next final reply, and returns its cookie and result.
    pub fn receive_reply(&mut self) -> (u64, ReplyResult) {
        loop {
            let mut header = &self.receive_bytes(16)[..];
            let (magic, word, cookie) = (header.get_u32(), header.get_u32(), header.get_u64());
            let mut request = self
                .pending_requests
                .remove(&cookie)
                .expect("the cookie must belong to a pending request");
            let error = match magic {
                0x6744_6698 => self.receive_simple_reply(word, &mut request),
                0x668e_33ef => self.receive_chunk(word as u16, &mut request),
                _ => panic!("unknown reply magic {magic:#x}"),
            };
            if magic == 0x668e_33ef && word >> 16 == 0 {
                assert_eq!(error, 0);
                self.pending_requests.insert(cookie, request);
            } else if error == 0 {
                assert_eq!(request.missing_bytes, 0);
                return (cookie, Ok(request.data));
            } else {
                return (cookie, Err(error));
            }
        }
    }

    fn receive_simple_reply(&mut self, error: u32, request: &mut PendingRequest) -> u32 {
        assert!(
            self.reply_format == ReplyFormat::Simple || request.missing_bytes == 0,
            "expected a structured reply to a read"
        );
        if error == 0 {
            request.data = self.receive_bytes(request.missing_bytes);
            request.missing_bytes = 0;
        }
        error
    }

    fn receive_chunk(&mut self, kind: u16, request: &mut PendingRequest) -> u32 {
        assert_eq!(self.reply_format, ReplyFormat::Structured);
        self.chunk_count += 1;
        let length = self.receive_bytes(4).as_slice().get_u32();
        let mut payload = &self.receive_bytes(length as usize)[..];
        match kind {
            0 => assert!(payload.is_empty()),
            1 => {
                let start = (payload.get_u64() - request.offset) as usize;
                request.data[start..][..payload.len()].copy_from_slice(payload);
                request.missing_bytes -= payload.len();
            }
            5 => request.data = payload.to_vec(),
            0x8001 => {
                let error = payload.get_u32();
                assert_eq!(usize::from(payload.get_u16()), payload.len());
                return error;
            }
            _ => panic!("unknown chunk type {kind}"),
        }
        0
    }
}
