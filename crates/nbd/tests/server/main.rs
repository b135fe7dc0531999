//! Tests of the server through real sockets.

mod client;
mod handshake;
mod isolation;
mod lifecycle;
mod memory_device;
mod read_ahead;
mod test_server;
mod transmission;
