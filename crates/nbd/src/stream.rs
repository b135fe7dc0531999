//! The byte stream that carries a connection.

use std::io;

use tokio::io::{AsyncRead, AsyncWrite, AsyncWriteExt};

/// A Unix socket, a TCP socket, or TLS over either.
pub trait Stream: AsyncRead + AsyncWrite + Send + Unpin {}

impl<S: AsyncRead + AsyncWrite + Send + Unpin> Stream for S {}

/// Writes all of `bytes`, and flushes `stream`, which buffers output under TLS.
pub async fn write_and_flush(
    stream: &mut (impl AsyncWrite + Unpin),
    bytes: &[u8],
) -> io::Result<()> {
    stream.write_all(bytes).await?;
    stream.flush().await
}
