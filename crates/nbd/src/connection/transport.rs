//! The socket of a connection, and the reply state that a worker thread also accesses.

use std::io::{self, ErrorKind};
use std::pin::Pin;
use std::task::{Context, Poll, Waker, ready};

use sluicebox_frontend::PooledBuffer;
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tracing::debug;

use super::request_tracker::RequestTracker;
use super::stall_detector::StallDetector;
use crate::limits::STALL_TIMEOUT;
use crate::stream::Stream;

pub struct Transport {
    pub tracker: RequestTracker,
    stream: Box<dyn Stream>,
    stall_detector: StallDetector,
    /// Set after a send error or a stall timeout. Received requests are still executed.
    discard_replies: bool,
}

impl Transport {
    pub fn new(stream: Box<dyn Stream>, tracker: RequestTracker) -> Self {
        Self { tracker, stream, stall_detector: StallDetector::default(), discard_replies: false }
    }

    /// Receives at least one byte into `buffer`, and returns the count. End of stream is an error.
    pub fn poll_receive(
        &mut self,
        cx: &mut Context<'_>,
        buffer: &mut [u8],
    ) -> Poll<io::Result<usize>> {
        let mut buffer = ReadBuf::new(buffer);
        ready!(Pin::new(&mut self.stream).poll_read(cx, &mut buffer))?;
        let length = buffer.filled().len();
        self.stall_detector.record_transfer(length);
        Poll::Ready(if length == 0 { Err(ErrorKind::UnexpectedEof.into()) } else { Ok(length) })
    }

    /// Sends until the send buffer is empty or the socket would block. Returns whether the send
    /// buffer shrank.
    pub fn send_replies(&mut self, cx: &mut Context<'_>) -> bool {
        let send_buffer = &mut self.tracker.send_buffer;
        let mut has_progressed = false;
        while !send_buffer.is_empty() {
            if self.discard_replies {
                send_buffer.clear();
                return true;
            }
            match send_buffer.poll_send(cx, Pin::new(&mut self.stream)) {
                Poll::Ready(Ok(sent_bytes)) => self.stall_detector.record_transfer(sent_bytes),
                Poll::Ready(Err(error)) => {
                    debug!("cannot send replies to an NBD client: {error}");
                    self.discard_replies = true;
                }
                Poll::Pending => return has_progressed,
            }
            has_progressed = true;
        }
        // TLS buffers output. If this flush fails, the next read or write reports the error.
        let _ = Pin::new(&mut self.stream).poll_flush(cx);
        has_progressed
    }

    /// Sends the replies to a successful flush from the worker thread that ran it, so that the client
    /// does not wait for a task wakeup. The job's completion wakes the task, which sends any rest.
    pub fn send_flush_replies(&mut self) {
        self.tracker.finish_flush(Ok(()));
        self.send_replies(&mut Context::from_waker(Waker::noop()));
    }

    /// Ready with an error if the client stalls while it holds pooled buffers that other connections
    /// wait for. Those buffers are the unsent payloads and `write_buffer`, which is being received.
    pub fn poll_stall_timeout(
        &mut self,
        cx: &mut Context<'_>,
        write_buffer: Option<&PooledBuffer>,
    ) -> Poll<io::Error> {
        let pooled_buffers = || self.tracker.send_buffer.pooled_buffers().chain(write_buffer);
        let holds_buffers = pooled_buffers().next().is_some();
        let is_contended = pooled_buffers().any(PooledBuffer::is_contended);
        ready!(self.stall_detector.poll_timeout(cx, holds_buffers, is_contended));
        self.discard_replies = true;
        self.tracker.send_buffer.clear();
        let message = format!(
            "the client stalled for {STALL_TIMEOUT:?} while holding buffers that other clients need"
        );
        Poll::Ready(io::Error::new(ErrorKind::TimedOut, message))
    }

    /// Ready when the send buffer is empty.
    pub fn poll_drain(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        self.send_replies(cx);
        if let Poll::Ready(error) = self.poll_stall_timeout(cx, None) {
            debug!("discarded the last replies to an NBD client: {error}");
        }
        if self.tracker.send_buffer.is_empty() { Poll::Ready(()) } else { Poll::Pending }
    }

    /// Drains the send buffer, and shuts the stream down.
    pub fn poll_close(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        ready!(self.poll_drain(cx));
        // An error is ignored, because the client may have closed its socket already.
        Pin::new(&mut self.stream).poll_shutdown(cx).map(drop)
    }
}
