//! The replies that a connection has encoded and not yet sent.
//!
//! Headers and small payloads are stored inline, in one buffer. A payload in a pooled buffer is
//! attached at an offset of that buffer, and one vectored write sends both kinds without a copy.

use std::collections::VecDeque;
use std::io::{self, IoSlice};
use std::pin::Pin;
use std::task::{Context, Poll, ready};

use memmap2::MmapMut;
use sluicebox_frontend::PooledBuffer;
use tokio::io::AsyncWrite;

use crate::limits::{INLINE_BUFFER_BYTES, MAX_INLINE_PAYLOAD_BYTES, MAX_PENDING_REQUESTS};
use crate::protocol::reply::MAX_HEADER_BYTES;

/// Space for the replies to all pending requests. No request starts while the buffer is full.
const RESERVED_BYTES: usize = (MAX_PENDING_REQUESTS + 2) * MAX_HEADER_BYTES;
const MAX_ATTACHMENTS_PER_WRITE: usize = 32;
/// Some CPUs copy at half speed to an address just after a page boundary.
const FIRST_PAYLOAD_OFFSET: usize = MAX_HEADER_BYTES.next_multiple_of(64);

struct Attachment {
    /// The payload is sent after the inline bytes that precede this offset.
    inline_offset: usize,
    payload: PooledBuffer,
    sent_bytes: usize,
}

/// `bytes[start..end]` are the unsent inline bytes.
pub struct SendBuffer {
    bytes: MmapMut,
    start: usize,
    end: usize,
    attachments: VecDeque<Attachment>,
    /// The number of unsent bytes in `attachments`.
    attached_bytes: usize,
}

impl SendBuffer {
    pub fn new() -> io::Result<Self> {
        let bytes = MmapMut::map_anon(INLINE_BUFFER_BYTES + RESERVED_BYTES)?;
        Ok(Self { bytes, start: 0, end: 0, attachments: VecDeque::new(), attached_bytes: 0 })
    }

    pub fn is_empty(&self) -> bool {
        self.start == self.end && self.attachments.is_empty()
    }

    /// Whether the buffer must be sent before another request starts.
    pub fn is_full(&self) -> bool {
        self.end + self.attached_bytes >= MAX_INLINE_PAYLOAD_BYTES
    }

    pub fn pooled_buffers(&self) -> impl Iterator<Item = &PooledBuffer> {
        self.attachments.iter().map(|attachment| &attachment.payload)
    }

    /// Appends the header that `encode` writes, which has at most [`MAX_HEADER_BYTES`].
    pub fn append_header(&mut self, encode: impl FnOnce(&mut &mut [u8])) {
        let mut space = &mut self.bytes[self.end..][..MAX_HEADER_BYTES];
        encode(&mut space);
        self.end += MAX_HEADER_BYTES - space.len();
    }

    /// Returns the slice for a payload of `length` bytes that will follow a header of
    /// `header_length` bytes, or `None` if they do not fit.
    pub fn get_payload_space(&mut self, header_length: usize, length: usize) -> Option<&mut [u8]> {
        if self.is_empty() {
            self.start = FIRST_PAYLOAD_OFFSET - header_length;
            self.end = self.start;
        }
        let payload_offset = self.end + header_length;
        self.bytes[..INLINE_BUFFER_BYTES].get_mut(payload_offset..payload_offset + length)
    }

    /// Appends the `length` bytes in [`Self::get_payload_space`], after their header is appended.
    pub fn commit_payload(&mut self, length: usize) {
        self.end += length;
    }

    pub fn attach_payload(&mut self, payload: PooledBuffer) {
        self.attached_bytes += payload.len();
        self.attachments.push_back(Attachment { inline_offset: self.end, payload, sent_bytes: 0 });
    }

    pub fn clear(&mut self) {
        self.attachments.clear();
        (self.start, self.end, self.attached_bytes) = (0, 0, 0);
    }

    /// Writes to `stream` once, and returns the number of bytes sent. The buffer must not be empty.
    pub fn poll_send(
        &mut self,
        cx: &mut Context<'_>,
        stream: Pin<&mut impl AsyncWrite>,
    ) -> Poll<io::Result<usize>> {
        let sent_bytes = ready!(if self.attachments.is_empty() {
            stream.poll_write(cx, &self.bytes[self.start..self.end])
        } else {
            stream.poll_write_vectored(cx, &self.build_io_slices())
        })?;
        if sent_bytes == 0 {
            return Poll::Ready(Err(io::ErrorKind::WriteZero.into()));
        }
        self.consume(sent_bytes);
        Poll::Ready(Ok(sent_bytes))
    }

    fn build_io_slices(&self) -> Vec<IoSlice<'_>> {
        let mut slices = Vec::with_capacity(2 * MAX_ATTACHMENTS_PER_WRITE + 1);
        let mut start = self.start;
        for attachment in self.attachments.iter().take(MAX_ATTACHMENTS_PER_WRITE) {
            slices.push(IoSlice::new(&self.bytes[start..attachment.inline_offset]));
            slices.push(IoSlice::new(&attachment.payload[attachment.sent_bytes..]));
            start = attachment.inline_offset;
        }
        let next_attachment = self.attachments.get(MAX_ATTACHMENTS_PER_WRITE);
        let end = next_attachment.map_or(self.end, |attachment| attachment.inline_offset);
        slices.push(IoSlice::new(&self.bytes[start..end]));
        slices
    }

    /// Removes the first `length` unsent bytes, and releases the pooled buffers among them.
    fn consume(&mut self, mut length: usize) {
        while let Some(attachment) = self.attachments.front_mut() {
            let inline_bytes = length.min(attachment.inline_offset - self.start);
            let payload_bytes =
                (length - inline_bytes).min(attachment.payload.len() - attachment.sent_bytes);
            self.start += inline_bytes;
            self.attached_bytes -= payload_bytes;
            attachment.sent_bytes += payload_bytes;
            length -= inline_bytes + payload_bytes;
            if attachment.sent_bytes < attachment.payload.len() {
                return;
            }
            self.attachments.pop_front();
        }
        self.start += length;
        if self.start == self.end {
            self.clear();
        }
    }
}
