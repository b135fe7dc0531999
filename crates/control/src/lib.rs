//! The protocol of a server's control socket: one JSON object per line, in each direction.
//!
//! Each request is a struct in [`request`] whose [`Command`] implementation names its response
//! type in [`response`]. [`Client`] sends requests, and [`framing`] has the server's side.

#![forbid(unsafe_code)]

mod client;
mod descriptor;
mod error;
pub mod framing;
pub mod request;
pub mod response;

pub use client::{Client, ClientError};
pub use error::{ErrorCode, ErrorResponse};
pub use request::{Command, Request, Response};
