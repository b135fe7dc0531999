//! An NBD client with a blocking, file-like interface, which survives restarts of its server.
//!
//! A write returns when it is copied to the backlog, which keeps and resends it until a flush covers
//! it. Sequential reads are prefetched. One I/O thread pipelines all requests on one connection.
//! The server is untrusted: no reply can cause a panic, an unbounded wait or unbounded memory use.

mod backlog;
mod buffer_cache;
mod connection;
mod handshake;
mod limits;
mod read_ahead;
mod remote_export;
mod reply_reader;
mod session;
mod uri;

pub use self::handshake::{SimpleExport, negotiate_simple};
pub use self::limits::MEMORY_BYTES;
pub use self::remote_export::RemoteExport;
pub use self::uri::{InvalidUri, URI_ESCAPE_SET, Uri};

/// The parsers for what a server sends. They are public so that they can be fuzzed.
pub mod parsers {
    pub use super::handshake::{ExportInfo, exchange_greeting, select_export};
    pub use super::reply_reader::{Reply, ReplyFormat, ReplyReader, ReplyResult, SentRequest};
}
