//! Jobs: the device calls of one connection that may block, and so run on worker threads.

use std::io;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Instant;

use futures_util::future::BoxFuture;
use futures_util::stream::FuturesUnordered;
use futures_util::{FutureExt, StreamExt};
use parking_lot::Mutex;
use sluicebox_block::BlockDevice;
use sluicebox_frontend::{Gauge, PooledBuffer, WorkerHandle};
use tracing::warn;

use super::request_tracker::{Payload, RequestChunk, RequestTracker};
use super::transport::Transport;
use crate::limits::INLINE_FLUSH_THRESHOLD;
use crate::protocol::RequestError;
use crate::protocol::constants::EXTENT_DESCRIPTOR_BYTES;
use crate::protocol::reply::encode_extents;

enum JobKind {
    Chunk(RequestChunk),
    /// If the flush succeeds, the worker thread sends its replies.
    Flush {
        start_time: Instant,
    },
}

/// The result of a device call, with the reply's payload if it has one.
type JobResult = io::Result<Option<PooledBuffer>>;

/// The threads that a connection uses.
pub struct ThreadContext {
    pub workers: WorkerHandle,
    /// Counts the connections that share this connection's thread, including this one.
    pub local_connections: Arc<Gauge>,
}

pub struct JobQueue {
    device: Arc<dyn BlockDevice>,
    threads: ThreadContext,
    transport: Arc<Mutex<Transport>>,
    jobs: FuturesUnordered<BoxFuture<'static, (JobKind, JobResult)>>,
    /// Whether the last flush took less than [`INLINE_FLUSH_THRESHOLD`].
    was_last_flush_fast: bool,
}

impl JobQueue {
    pub fn new(
        device: Arc<dyn BlockDevice>,
        threads: ThreadContext,
        transport: Arc<Mutex<Transport>>,
    ) -> Self {
        let jobs = FuturesUnordered::new();
        Self { device, threads, transport, jobs, was_last_flush_fast: false }
    }

    /// The number of queued and running jobs.
    pub fn len(&self) -> usize {
        self.jobs.len()
    }

    pub fn is_empty(&self) -> bool {
        self.jobs.is_empty()
    }

    /// Queues a read of `chunk`, whose first `read_bytes` are already in `buffer`.
    pub fn queue_read(&mut self, chunk: RequestChunk, mut buffer: PooledBuffer, read_bytes: usize) {
        self.queue_call(chunk, move |device| {
            device.read(chunk.skip_bytes(read_bytes).offset, &mut buffer[read_bytes..])?;
            Ok(Some(buffer))
        });
    }

    /// Queues a write of `chunk`, whose payload is `buffer[start..]`.
    pub fn queue_write(&mut self, chunk: RequestChunk, mut buffer: PooledBuffer, start: usize) {
        self.queue_call(chunk, move |device| {
            device.write(chunk.offset, &mut buffer[start..]).map(|()| None)
        });
    }

    pub fn queue_zero(&mut self, range: RequestChunk, provision: bool) {
        self.queue_call(range, move |device| {
            device.zero(range.offset, range.length as u64, provision).map(|()| None)
        });
    }

    pub fn queue_prefetch(&mut self, range: RequestChunk) {
        self.queue_call(range, move |device| {
            device.prefetch(range.offset, range.length as u64).map(|()| None)
        });
    }

    /// Queues a query for as many extents of `range` as fit in `buffer`.
    pub fn queue_block_status(&mut self, range: RequestChunk, mut buffer: PooledBuffer) {
        self.queue_call(range, move |device| {
            let max_extents = buffer.len() / EXTENT_DESCRIPTOR_BYTES;
            let extents =
                device.get_extent_status(range.offset, range.length as u64, max_extents)?;
            buffer.truncate(extents.len() * EXTENT_DESCRIPTOR_BYTES);
            encode_extents(&mut buffer, &extents);
            Ok(Some(buffer))
        });
    }

    /// Queues `call`. It is submitted to a worker thread by [`Self::poll_completions`].
    fn queue_call(
        &mut self,
        chunk: RequestChunk,
        call: impl FnOnce(&dyn BlockDevice) -> JobResult + Send + 'static,
    ) {
        let job = self.run_on_worker(call).map(move |result| (JobKind::Chunk(chunk), result));
        self.jobs.push(job.boxed());
    }

    fn queue_flush(&mut self) {
        let (transport, kind) =
            (self.transport.clone(), JobKind::Flush { start_time: Instant::now() });
        let job = self.run_on_worker(move |device| {
            device.flush()?;
            transport.lock().send_flush_replies();
            Ok(None)
        });
        self.jobs.push(job.map(move |result| (kind, result)).boxed());
    }

    /// Runs a due flush on the connection thread, which saves two thread wakeups. Requires that the
    /// last flush was fast, that the thread has no other connection, and that every outstanding
    /// request waits for this flush. Returns whether it flushed.
    pub fn try_flush_inline(&mut self, tracker: &mut RequestTracker) -> bool {
        let is_inline = self.was_last_flush_fast
            && self.threads.local_connections.count() == 1
            && tracker.is_idle_except_for_flushes()
            && tracker.begin_flush();
        if is_inline {
            let start_time = Instant::now();
            tracker.finish_flush(self.device.flush().map_err(log_device_error));
            self.record_flush_duration(start_time);
        }
        is_inline
    }

    fn record_flush_duration(&mut self, start_time: Instant) {
        self.was_last_flush_fast = start_time.elapsed() < INLINE_FLUSH_THRESHOLD;
    }

    /// Starts queued jobs and any due flush, and passes the results of finished jobs to `tracker`.
    /// Returns whether any job finished.
    pub fn poll_completions(&mut self, cx: &mut Context<'_>, tracker: &mut RequestTracker) -> bool {
        let mut has_completed_job = false;
        loop {
            if tracker.begin_flush() {
                self.queue_flush();
            }
            let Poll::Ready(Some((kind, result))) = self.jobs.poll_next_unpin(cx) else {
                return has_completed_job;
            };
            has_completed_job = true;
            match (kind, result.map_err(log_device_error)) {
                (JobKind::Chunk(chunk), Ok(Some(buffer))) => {
                    tracker.complete_chunk_with_payload(chunk, Payload::Pooled(buffer));
                }
                (JobKind::Chunk(chunk), result) => tracker.complete_chunk(chunk, result.map(drop)),
                (JobKind::Flush { start_time }, result) => {
                    self.record_flush_duration(start_time);
                    if let Err(error) = result {
                        tracker.finish_flush(Err(error));
                    }
                }
            }
        }
    }

    /// Runs `call` on a worker thread. A panic in `call` becomes an error.
    pub fn run_on_worker<T, F>(&self, call: F) -> impl Future<Output = io::Result<T>> + use<T, F>
    where
        T: Send + 'static,
        F: FnOnce(&dyn BlockDevice) -> io::Result<T> + Send + 'static,
    {
        let device = self.device.clone();
        self.threads.workers.clone().run_blocking(move || call(&*device))
    }
}

/// Logs `error`, and converts it to the error for the client, which reveals only its kind.
pub fn log_device_error(error: io::Error) -> RequestError {
    warn!("an NBD request failed: {error}");
    error.into()
}
