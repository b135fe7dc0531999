//! An NBD [`Server`] for any [`BlockDevice`](sluicebox_block::BlockDevice), and an NBD [`client`].
//!
//! Each server connection is one tokio task. Device calls that do not block run on that task,
//! directly on its socket buffers; the others run on worker threads. Every queue and buffer is
//! bounded. The parts that do not depend on the protocol are in [`sluicebox_frontend`].

#![forbid(unsafe_code)]

pub mod client;
mod connection;
mod handshake;
mod limits;
pub mod protocol;
mod retry;
mod server;
mod stream;
mod tls;

pub use handshake::Exports;
pub use limits::Capacity;
pub use server::{Listener, Server};
pub use stream::Stream;
pub use tls::Tls;
