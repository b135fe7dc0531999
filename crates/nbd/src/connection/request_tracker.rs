//! Tracks the requests that have no final reply yet, and encodes their replies.
//!
//! A request is complete when each byte of its range has been completed exactly once, in any order.
//! It then gets exactly one final reply: its first error, or success after any flush that it needs.

use std::io;
use std::task::Context;
use std::time::Duration;

use slab::Slab;
use sluicebox_block::range::split_aligned;
use sluicebox_frontend::{FlushBatcher, PooledBuffer, WriteThrottle};

use super::send_buffer::SendBuffer;
use crate::limits::CHUNK_BYTES;
use crate::protocol::reply::ReplyEncoder;
use crate::protocol::{Command, Request, RequestError};

/// A contiguous part of the range of an in-flight request.
#[derive(Clone, Copy)]
pub struct RequestChunk {
    /// The key of the request in [`RequestTracker::in_flight`].
    request_key: usize,
    pub offset: u64,
    pub length: usize,
}

impl RequestChunk {
    /// The prefix for one device call: all of `self` if it has at most [`CHUNK_BYTES`], and
    /// otherwise the bytes before the next multiple of [`CHUNK_BYTES`].
    pub fn first_chunk(self) -> Self {
        if self.length <= CHUNK_BYTES {
            return self;
        }
        let range = self.offset..self.offset + self.length as u64;
        let first = split_aligned(range, CHUNK_BYTES as u64).next();
        first.map_or(self, |first| self.take_bytes((first.end - first.start) as usize))
    }

    /// Returns the first `length` bytes.
    pub fn take_bytes(self, length: usize) -> Self {
        Self { length, ..self }
    }

    /// Returns all but the first `length` bytes.
    pub fn skip_bytes(self, length: usize) -> Self {
        Self { offset: self.offset + length as u64, length: self.length - length, ..self }
    }
}

/// The location of a reply's payload.
pub enum Payload {
    /// In the slice that [`RequestTracker::get_payload_space`] returned.
    Inline,
    Pooled(PooledBuffer),
}

struct InFlightRequest {
    request: Request,
    remaining_bytes: usize,
    result: Result<(), RequestError>,
}

pub struct RequestTracker {
    pub send_buffer: SendBuffer,
    encoder: ReplyEncoder,
    in_flight: Slab<InFlightRequest>,
    flush_batcher: FlushBatcher<Request>,
    write_throttle: WriteThrottle<Request>,
}

impl RequestTracker {
    pub fn new(structured_replies: bool) -> io::Result<Self> {
        Ok(Self {
            send_buffer: SendBuffer::new()?,
            encoder: ReplyEncoder { structured_replies },
            in_flight: Slab::new(),
            flush_batcher: FlushBatcher::default(),
            write_throttle: WriteThrottle::default(),
        })
    }

    /// Registers `request` with its initial `result`, and returns its whole range.
    pub fn begin_request(
        &mut self,
        request: Request,
        result: Result<(), RequestError>,
    ) -> RequestChunk {
        let length = request.length as usize;
        let request_key =
            self.in_flight.insert(InFlightRequest { request, remaining_bytes: length, result });
        // The offset of an invalid request is replaced, because `offset + length` may overflow.
        RequestChunk { request_key, offset: result.map_or(0, |()| request.offset), length }
    }

    /// Whether the request that contains `chunk` has an error.
    pub fn has_failed(&self, chunk: RequestChunk) -> bool {
        self.in_flight[chunk.request_key].result.is_err()
    }

    /// Returns the slice of the send buffer for a read payload of `length` bytes, if it fits.
    pub fn get_payload_space(&mut self, length: usize) -> Option<&mut [u8]> {
        self.send_buffer.get_payload_space(self.encoder.read_header_length(), length)
    }

    /// Completes `chunk`, which has no payload to send.
    pub fn complete_chunk(&mut self, chunk: RequestChunk, result: Result<(), RequestError>) {
        let entry = &mut self.in_flight[chunk.request_key];
        entry.remaining_bytes -= chunk.length;
        entry.result = entry.result.and(result);
        if entry.remaining_bytes == 0 {
            let InFlightRequest { request, result, .. } = self.in_flight.remove(chunk.request_key);
            self.complete_request(request, result);
        }
    }

    /// Completes `chunk` and queues `payload`, unless another chunk of the request has failed.
    pub fn complete_chunk_with_payload(&mut self, chunk: RequestChunk, payload: Payload) {
        if self.has_failed(chunk) {
            return self.complete_chunk(chunk, Ok(()));
        }
        let entry = &mut self.in_flight[chunk.request_key];
        entry.remaining_bytes -= chunk.length;
        let is_final = entry.remaining_bytes == 0;
        let length = match &payload {
            Payload::Inline => chunk.length,
            Payload::Pooled(buffer) => buffer.len(),
        };
        self.send_buffer.append_header(|output| {
            let request = &entry.request;
            self.encoder.encode_payload_header(output, request, chunk.offset, length, is_final);
        });
        match payload {
            Payload::Inline => self.send_buffer.commit_payload(length),
            Payload::Pooled(buffer) => self.send_buffer.attach_payload(buffer),
        }
        if is_final {
            self.in_flight.remove(chunk.request_key);
        }
    }

    /// Queues the final reply to `request`, whose device calls have all returned. A successful reply
    /// is deferred if the request needs a flush, or is a write while the throttle is active.
    pub fn complete_request(&mut self, request: Request, result: Result<(), RequestError>) {
        let is_throttled = request.command == Command::Write && self.write_throttle.is_active();
        if result.is_ok() && request.needs_flush() {
            self.flush_batcher.push(request);
        } else if result.is_ok() && is_throttled {
            self.write_throttle.push(request);
        } else {
            queue_final_reply(&mut self.send_buffer, self.encoder, &request, result);
        }
    }

    /// The number of complete requests that wait for a flush or for the write throttle.
    pub fn deferred_reply_count(&self) -> usize {
        self.flush_batcher.request_count() + self.write_throttle.request_count()
    }

    /// Whether every reply has been sent, except those that wait for a flush.
    pub fn is_idle_except_for_flushes(&self) -> bool {
        self.in_flight.is_empty() && !self.has_throttled_writes() && self.send_buffer.is_empty()
    }

    /// Whether every reply has been sent.
    pub fn is_idle(&self) -> bool {
        self.is_idle_except_for_flushes() && self.flush_batcher.request_count() == 0
    }

    pub fn set_write_delay(&mut self, delay: Duration) {
        self.write_throttle.set_delay(delay);
    }

    pub fn has_throttled_writes(&self) -> bool {
        self.write_throttle.request_count() > 0
    }

    /// Queues the replies to the throttled writes if their delay has expired.
    pub fn poll_throttle(&mut self, cx: &mut Context<'_>) {
        if self.write_throttle.poll_expired(cx).is_ready() {
            self.release_throttled_writes();
        }
    }

    pub fn release_throttled_writes(&mut self) {
        for request in self.write_throttle.release_writes() {
            queue_final_reply(&mut self.send_buffer, self.encoder, &request, Ok(()));
        }
    }

    /// Returns true if the caller must flush the device and then call [`Self::finish_flush`].
    pub fn begin_flush(&mut self) -> bool {
        self.flush_batcher.begin_flush()
    }

    /// Queues `result` as the reply to each request that the finished flush covers.
    pub fn finish_flush(&mut self, result: Result<(), RequestError>) {
        for request in self.flush_batcher.finish_flush() {
            queue_final_reply(&mut self.send_buffer, self.encoder, &request, result);
        }
    }
}

fn queue_final_reply(
    send_buffer: &mut SendBuffer,
    encoder: ReplyEncoder,
    request: &Request,
    result: Result<(), RequestError>,
) {
    send_buffer.append_header(|output| encoder.encode_final_reply(output, request, result));
}
