//! The wire format, without I/O, as specified by `doc/proto.md` of the NBD project. All integers are
//! big-endian.
//!
//! The parsers are public so that they can be fuzzed.

pub(crate) mod constants;
mod error;
mod option;
pub(crate) mod option_reply;
pub(crate) mod reply;
mod request;

pub use error::{OptionError, ProtocolError, RequestError};
pub(crate) use option::encode_string;
pub use option::{ClientFlags, ClientOption, OptionHeader};
pub use request::{Command, Request, TransmissionParams};
