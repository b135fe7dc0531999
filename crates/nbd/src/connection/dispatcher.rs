//! Parses requests and turns them into device calls, in order of arrival.
//!
//! A call that does not block runs inline, directly on the receive or send buffer. Any other call
//! becomes a job. A step that returns `Pending` can be repeated.

use std::io;
use std::mem;
use std::sync::Arc;
use std::task::{Context, Poll, ready};

use sluicebox_block::BlockDevice;
use sluicebox_frontend::{PoolHandle, PooledBuffer};

use super::job_queue::{JobQueue, log_device_error};
use super::offload_policy::OffloadPolicy;
use super::read_ahead::ReadAhead;
use super::receive_buffer::ReceiveBuffer;
use super::request_tracker::{Payload, RequestChunk, RequestTracker};
use crate::limits::{
    CHUNK_BYTES, MAX_EXTENTS, MAX_INLINE_PAYLOAD_BYTES, MAX_PENDING_REQUESTS, MAX_PREPARE_CALLS,
};
use crate::protocol::constants::EXTENT_DESCRIPTOR_BYTES;
use crate::protocol::{Command, ProtocolError, Request, RequestError, TransmissionParams};

/// The result of [`Dispatcher::poll_step`].
pub enum Step {
    /// The step processed this many bytes.
    Processed(usize),
    NeedsInput,
    Disconnect,
}

/// The next step. `remaining` is the part of the current request that is not dispatched yet.
enum State {
    Header,
    Read {
        remaining: RequestChunk,
        is_splittable: bool,
    },
    Write {
        remaining: RequestChunk,
    },
    /// The payload of the first chunk of `remaining` is being received into `buffer`.
    BufferedWrite {
        remaining: RequestChunk,
        buffer: PooledBuffer,
        received_bytes: usize,
    },
    BlockStatus {
        range: RequestChunk,
        max_extents: usize,
    },
}

impl State {
    fn continue_write(remaining: RequestChunk) -> Self {
        if remaining.length == 0 { Self::Header } else { Self::Write { remaining } }
    }
}

pub struct Dispatcher {
    device: Arc<dyn BlockDevice>,
    params: TransmissionParams,
    buffer_pool: PoolHandle,
    receive_buffer: ReceiveBuffer,
    offload_policy: OffloadPolicy,
    read_ahead: ReadAhead,
    state: State,
    request_count: usize,
    has_written: bool,
    /// The length of the last valid write.
    last_write_length: usize,
    remaining_prepare_calls: usize,
    /// Set after a write that exceeds the inline limit. The next request is probably one too, so
    /// only its header is received, and its payload is not copied out of `receive_buffer`.
    expects_large_write: bool,
}

impl Dispatcher {
    pub fn new(
        device: Arc<dyn BlockDevice>,
        params: TransmissionParams,
        buffer_pool: PoolHandle,
    ) -> io::Result<Self> {
        Ok(Self {
            device,
            params,
            buffer_pool,
            receive_buffer: ReceiveBuffer::new()?,
            offload_policy: OffloadPolicy::default(),
            read_ahead: ReadAhead::default(),
            state: State::Header,
            request_count: 0,
            has_written: false,
            last_write_length: 0,
            remaining_prepare_calls: 0,
            expects_large_write: false,
        })
    }

    /// Returns the non-empty slice to receive into after [`Step::NeedsInput`].
    pub fn get_receive_space(&mut self) -> &mut [u8] {
        match &mut self.state {
            State::BufferedWrite { buffer, received_bytes, .. } => &mut buffer[*received_bytes..],
            State::Header if self.expects_large_write => {
                &mut self.receive_buffer.get_free_space()[..Request::SIZE]
            }
            _ => self.receive_buffer.get_free_space(),
        }
    }

    /// Records that `length` bytes were received into [`Self::get_receive_space`].
    pub fn commit_received(&mut self, length: usize) {
        match &mut self.state {
            State::BufferedWrite { received_bytes, .. } => *received_bytes += length,
            _ => self.receive_buffer.commit_received(length),
        }
    }

    /// The pooled buffer into which a write's payload is being received, if any.
    pub fn write_buffer(&self) -> Option<&PooledBuffer> {
        match &self.state {
            State::BufferedWrite { buffer, .. } => Some(buffer),
            _ => None,
        }
    }

    /// Returns the number of request headers that were parsed since the last call.
    pub fn take_request_count(&mut self) -> usize {
        mem::take(&mut self.request_count)
    }

    /// Whether any request may have modified the device.
    pub fn has_written(&self) -> bool {
        self.has_written
    }

    /// Reads ahead, and lets the device prepare for a write of the same length as the last.
    /// Returns whether the device may have more to prepare.
    pub fn prepare_next_request(&mut self, tracker: &mut RequestTracker) -> bool {
        self.read_ahead.read_next_range(&*self.device, tracker);
        let has_prepared =
            self.remaining_prepare_calls > 0 && self.device.prepare_write(self.last_write_length);
        self.remaining_prepare_calls -= usize::from(has_prepared);
        has_prepared
    }

    /// Drops the current request, and releases the pool memory that it holds or waits for.
    pub fn abort_request(&mut self) {
        self.state = State::Header;
        self.buffer_pool.cancel_acquire();
    }

    /// Advances the state machine by one step. Returns `Pending` if the buffer pool is exhausted,
    /// or if the send buffer or `jobs` is full. Only the buffer pool registers the waker: the caller
    /// must poll the other two.
    pub fn poll_step(
        &mut self,
        cx: &mut Context<'_>,
        tracker: &mut RequestTracker,
        jobs: &mut JobQueue,
    ) -> Poll<io::Result<Step>> {
        // A step that holds pool permits ignores backpressure: other connections may wait for them.
        let holds_permits = self.buffer_pool.is_acquiring() || self.write_buffer().is_some();
        if !holds_permits
            && (tracker.send_buffer.is_full()
                || jobs.len() + tracker.deferred_reply_count() >= MAX_PENDING_REQUESTS)
        {
            return Poll::Pending;
        }
        match self.state {
            State::Header => Poll::Ready(self.dispatch_header(tracker, jobs)),
            State::Read { remaining, is_splittable } => {
                self.poll_read(cx, remaining, is_splittable, tracker, jobs)
            }
            State::Write { remaining } if tracker.has_failed(remaining) => {
                Poll::Ready(Ok(self.discard_payload(remaining, tracker)))
            }
            State::Write { remaining } => self.poll_write(cx, remaining, tracker),
            State::BufferedWrite { .. } => {
                Poll::Ready(Ok(self.write_buffered_chunk(tracker, jobs)))
            }
            State::BlockStatus { range, max_extents } => {
                self.poll_block_status(cx, range, max_extents, jobs)
            }
        }
    }

    /// Parses and validates the next request header. Completes the request, queues a job for it,
    /// or enters the state that processes it.
    fn dispatch_header(
        &mut self,
        tracker: &mut RequestTracker,
        jobs: &mut JobQueue,
    ) -> io::Result<Step> {
        let Some(header) = self.receive_buffer.unread_bytes().first_chunk() else {
            return Ok(Step::NeedsInput);
        };
        let request = Request::parse(header)?;
        self.receive_buffer.consume(Request::SIZE);
        self.request_count += 1;
        // The device may have grown since the handshake.
        if request.offset.saturating_add(request.length.into()) > self.params.size {
            self.params.size = self.device.size();
        }
        let validation = request.validate(self.params);
        self.has_written |= validation.is_ok() && request.command.modifies_device();
        if validation.is_ok() && request.command == Command::Write {
            self.last_write_length = request.length as usize;
            self.remaining_prepare_calls = MAX_PREPARE_CALLS;
        }
        self.expects_large_write =
            request.command == Command::Write && request.length as usize > MAX_INLINE_PAYLOAD_BYTES;
        let is_read_ahead_hit = self.read_ahead.record_request(&request, &*self.device);
        match request.command {
            Command::Disconnect => return Ok(Step::Disconnect),
            Command::Write if validation == Err(RequestError::PayloadTooLong) => {
                tracker.complete_request(request, validation);
                return Err(ProtocolError::WriteTooLong(request.length).into());
            }
            _ if request.length == 0 => tracker.complete_request(request, validation),
            // The payload of an invalid write must be consumed too.
            Command::Write => {
                self.state = State::Write { remaining: tracker.begin_request(request, validation) };
            }
            _ if validation.is_err() => tracker.complete_request(request, validation),
            Command::Flush | Command::Unknown => tracker.complete_request(request, validation),
            Command::Read if is_read_ahead_hit => {
                let chunk = tracker.begin_request(request, validation);
                tracker.complete_chunk_with_payload(chunk, Payload::Inline);
                return Ok(Step::Processed(chunk.length));
            }
            Command::Read => {
                let remaining = tracker.begin_request(request, validation);
                let is_splittable = request.is_splittable(self.params);
                self.state = State::Read { remaining, is_splittable };
            }
            Command::BlockStatus => {
                let range = tracker.begin_request(request, validation);
                let max_extents = if request.requests_one_extent() { 1 } else { MAX_EXTENTS };
                self.state = State::BlockStatus { range, max_extents };
            }
            Command::WriteZeroes
                if request.requires_fast_zero()
                    && request.forbids_holes()
                    && !self.device.can_provision_quickly() =>
            {
                tracker.complete_request(request, Err(RequestError::FastZeroUnsupported));
            }
            Command::Trim | Command::WriteZeroes => {
                let range = tracker.begin_request(request, validation);
                jobs.queue_zero(range, request.forbids_holes());
            }
            Command::Cache => jobs.queue_prefetch(tracker.begin_request(request, validation)),
        }
        Ok(Step::Processed(Request::SIZE))
    }

    /// Reads the first chunk of `remaining`, or all of it unless `is_splittable`.
    fn poll_read(
        &mut self,
        cx: &mut Context<'_>,
        remaining: RequestChunk,
        is_splittable: bool,
        tracker: &mut RequestTracker,
        jobs: &mut JobQueue,
    ) -> Poll<io::Result<Step>> {
        let chunk = if is_splittable { remaining.first_chunk() } else { remaining };
        if !self.buffer_pool.is_acquiring() && ready!(self.poll_read_inline(chunk, tracker)) {
            tracker.complete_chunk_with_payload(chunk, Payload::Inline);
        } else {
            let mut buffer = ready!(self.buffer_pool.poll_acquire(cx, chunk.length))?;
            // `try_read` has just failed for a shorter chunk, and a longer one would delay other
            // requests.
            let mut read_bytes = 0;
            if (MAX_INLINE_PAYLOAD_BYTES + 1..=CHUNK_BYTES).contains(&chunk.length) {
                let try_read = || self.device.try_read(chunk.offset, &mut buffer);
                read_bytes = self.offload_policy.try_inline(!jobs.is_empty(), try_read);
            }
            if read_bytes == chunk.length {
                tracker.complete_chunk_with_payload(chunk, Payload::Pooled(buffer));
            } else {
                jobs.queue_read(chunk, buffer, read_bytes);
            }
        }
        self.state = match remaining.skip_bytes(chunk.length) {
            RequestChunk { length: 0, .. } => State::Header,
            remaining => State::Read { remaining, is_splittable },
        };
        Poll::Ready(Ok(Step::Processed(chunk.length)))
    }

    /// Returns whether all of `chunk` was read into the send buffer, or `Pending` if that buffer
    /// must be sent first.
    fn poll_read_inline(&self, chunk: RequestChunk, tracker: &mut RequestTracker) -> Poll<bool> {
        if chunk.length > MAX_INLINE_PAYLOAD_BYTES {
            return Poll::Ready(false);
        }
        match tracker.get_payload_space(chunk.length) {
            Some(space) => Poll::Ready(self.device.try_read(chunk.offset, space) == chunk.length),
            None => Poll::Pending,
        }
    }

    /// Writes the first chunk of `remaining` from the receive buffer. If the chunk is too long for
    /// that, or the device would block, moves the unwritten part to a pooled buffer.
    fn poll_write(
        &mut self,
        cx: &mut Context<'_>,
        mut remaining: RequestChunk,
        tracker: &mut RequestTracker,
    ) -> Poll<io::Result<Step>> {
        let chunk = remaining.first_chunk();
        tracker.set_write_delay(self.device.write_delay());
        if chunk.length <= MAX_INLINE_PAYLOAD_BYTES && !self.buffer_pool.is_acquiring() {
            let Some(payload) = self.receive_buffer.unread_bytes().get_mut(..chunk.length) else {
                return Poll::Ready(Ok(Step::NeedsInput));
            };
            let written_bytes = write_nonblocking(&*self.device, chunk, payload, tracker);
            self.receive_buffer.consume(written_bytes);
            remaining = remaining.skip_bytes(written_bytes);
            self.state = State::continue_write(remaining);
            if written_bytes == chunk.length {
                return Poll::Ready(Ok(Step::Processed(written_bytes)));
            }
        }
        let mut buffer = ready!(self.buffer_pool.poll_acquire(cx, remaining.first_chunk().length))?;
        let payload_prefix = self.receive_buffer.consume(buffer.len());
        let received_bytes = payload_prefix.len();
        buffer[..received_bytes].copy_from_slice(payload_prefix);
        self.state = State::BufferedWrite { remaining, buffer, received_bytes };
        Poll::Ready(Ok(Step::Processed(received_bytes)))
    }

    /// Writes the pooled buffer once it is full, and queues a job for any part that would block.
    fn write_buffered_chunk(&mut self, tracker: &mut RequestTracker, jobs: &mut JobQueue) -> Step {
        match mem::replace(&mut self.state, State::Header) {
            State::BufferedWrite { remaining, mut buffer, received_bytes }
                if received_bytes == buffer.len() =>
            {
                let chunk = remaining.take_bytes(received_bytes);
                let try_write = || write_nonblocking(&*self.device, chunk, &mut buffer, tracker);
                let written_bytes = self.offload_policy.try_inline(!jobs.is_empty(), try_write);
                if written_bytes < chunk.length {
                    jobs.queue_write(chunk.skip_bytes(written_bytes), buffer, written_bytes);
                }
                self.state = State::continue_write(remaining.skip_bytes(chunk.length));
                Step::Processed(chunk.length)
            }
            incomplete_write => {
                self.state = incomplete_write;
                Step::NeedsInput
            }
        }
    }

    /// Discards the received payload of a write that is invalid or has failed.
    fn discard_payload(&mut self, remaining: RequestChunk, tracker: &mut RequestTracker) -> Step {
        let discarded_bytes = self.receive_buffer.consume(remaining.length).len();
        if discarded_bytes == 0 {
            return Step::NeedsInput;
        }
        tracker.complete_chunk(remaining.take_bytes(discarded_bytes), Ok(()));
        self.state = State::continue_write(remaining.skip_bytes(discarded_bytes));
        Step::Processed(discarded_bytes)
    }

    fn poll_block_status(
        &mut self,
        cx: &mut Context<'_>,
        range: RequestChunk,
        max_extents: usize,
        jobs: &mut JobQueue,
    ) -> Poll<io::Result<Step>> {
        let length = max_extents * EXTENT_DESCRIPTOR_BYTES;
        jobs.queue_block_status(range, ready!(self.buffer_pool.poll_acquire(cx, length))?);
        self.state = State::Header;
        Poll::Ready(Ok(Step::Processed(0)))
    }
}

/// Writes and completes the longest prefix of `chunk` that does not block, and returns its length.
/// An error completes all of `chunk`.
fn write_nonblocking(
    device: &dyn BlockDevice,
    chunk: RequestChunk,
    payload: &mut [u8],
    tracker: &mut RequestTracker,
) -> usize {
    let (completed_bytes, result) = match device.try_write(chunk.offset, payload) {
        Ok(written_bytes) => (written_bytes, Ok(())),
        Err(error) => (chunk.length, Err(log_device_error(error))),
    };
    tracker.complete_chunk(chunk.take_bytes(completed_bytes), result);
    completed_bytes
}
