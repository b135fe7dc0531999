//! The transmission phase of one connection.
//!
//! One task runs the event loop [`Connection::poll_requests`]: it receives from the socket,
//! dispatches requests, collects finished jobs and sends replies. A stage that cannot make progress
//! never blocks the other stages, so replies are sent in order of completion.

mod busy_poll;
mod dispatcher;
mod job_queue;
mod offload_policy;
mod read_ahead;
mod receive_buffer;
mod request_tracker;
mod send_buffer;
mod stall_detector;
mod transport;

use std::future::poll_fn;
use std::io;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Instant;

use parking_lot::{Mutex, MutexGuard};
use sluicebox_frontend::BufferPool;
use tokio::sync::OwnedSemaphorePermit;
use tokio::task::yield_now;
use tokio::time::sleep;
use tokio_util::sync::CancellationToken;
use tracing::error;

use self::busy_poll::BusyPoll;
use self::dispatcher::{Dispatcher, Step};
use self::job_queue::JobQueue;
pub use self::job_queue::ThreadContext;
use self::request_tracker::RequestTracker;
use self::transport::Transport;
use crate::handshake::NegotiatedExport;
use crate::limits::{POLL_BUDGET_BYTES, SHUTDOWN_TIMEOUT, STALL_TIMEOUT};
use crate::stream::Stream;

/// The minimum that a step takes from the poll budget, so that small requests exhaust it too.
const MIN_STEP_COST_BYTES: usize = 1024;

/// Why [`Connection::poll_requests`] returned.
#[derive(PartialEq)]
enum PollResult {
    /// More work is ready or expected, but the runtime must first poll sockets, timers and the
    /// stop token.
    Yield,
    /// The client sent `NBD_CMD_DISC`.
    Disconnected,
}

pub struct Connection {
    /// Shared only with the worker thread that sends the replies to a flush.
    transport: Arc<Mutex<Transport>>,
    dispatcher: Dispatcher,
    jobs: JobQueue,
    busy_poll: BusyPoll,
    read_only: bool,
    _connection_permit: OwnedSemaphorePermit,
}

impl Connection {
    pub fn new(
        stream: Box<dyn Stream>,
        export: NegotiatedExport,
        buffer_pool: &BufferPool,
        threads: ThreadContext,
    ) -> io::Result<Self> {
        let NegotiatedExport { device, params, connection_permit, .. } = export;
        let tracker = RequestTracker::new(params.structured_replies)?;
        let transport = Arc::new(Mutex::new(Transport::new(stream, tracker)));
        Ok(Self {
            dispatcher: Dispatcher::new(Arc::clone(&device), params, buffer_pool.create_handle())?,
            jobs: JobQueue::new(device, threads, Arc::clone(&transport)),
            transport,
            busy_poll: BusyPoll::default(),
            read_only: params.read_only,
            _connection_permit: connection_permit,
        })
    }

    /// Serves requests until the client disconnects, an error occurs or `stop` is cancelled. In each
    /// case the jobs in flight finish, and any writes are flushed, before the socket closes.
    pub async fn run(mut self, stop: &CancellationToken) -> io::Result<()> {
        let result = stop.run_until_cancelled(self.serve_requests()).await;
        self.dispatcher.abort_request();
        poll_fn(|cx| self.poll_drain_jobs(cx)).await;

        let is_clean_disconnect = matches!(result, Some(Ok(())));
        if (self.dispatcher.has_written() || (is_clean_disconnect && !self.read_only))
            && let Err(error) = self.jobs.run_on_worker(|device| device.flush()).await
        {
            error!("cannot flush at the end of an NBD connection: {error}");
        }

        tokio::select! {
            () = poll_fn(|cx| self.transport.lock().poll_close(cx)) => {}
            () = async { stop.cancelled().await; sleep(SHUTDOWN_TIMEOUT).await } => {}
            () = sleep(STALL_TIMEOUT), if !is_clean_disconnect => {}
        }
        result.unwrap_or(Ok(()))
    }

    async fn serve_requests(&mut self) -> io::Result<()> {
        while poll_fn(|cx| self.poll_requests(cx)).await? == PollResult::Yield {
            yield_now().await;
        }
        Ok(())
    }

    /// Runs the event loop until no stage makes progress, or [`POLL_BUDGET_BYTES`] are processed.
    fn poll_requests(&mut self, cx: &mut Context<'_>) -> Poll<io::Result<PollResult>> {
        let mut transport = self.transport.lock();
        let mut used_budget = 0;
        while used_budget < POLL_BUDGET_BYTES {
            let tracker = &mut transport.tracker;
            let needs_input = loop {
                match self.dispatcher.poll_step(cx, tracker, &mut self.jobs)? {
                    Poll::Ready(Step::Processed(byte_count)) => {
                        used_budget += byte_count.max(MIN_STEP_COST_BYTES);
                    }
                    Poll::Ready(Step::Disconnect) => {
                        return Poll::Ready(Ok(PollResult::Disconnected));
                    }
                    Poll::Ready(Step::NeedsInput) => break true,
                    Poll::Pending => break false,
                }
            };
            if needs_input
                && self.busy_poll.is_client_serial()
                && self.jobs.try_flush_inline(tracker)
            {
                used_budget = POLL_BUDGET_BYTES;
            }
            let has_completed_job = self.jobs.poll_completions(cx, tracker);
            tracker.poll_throttle(cx);
            let has_sent = transport.send_replies(cx);
            if needs_input
                && let Poll::Ready(length) =
                    transport.poll_receive(cx, self.dispatcher.get_receive_space())?
            {
                self.dispatcher.commit_received(length);
                self.busy_poll.record_input(self.dispatcher.take_request_count(), Instant::now());
            } else if !has_completed_job && !has_sent {
                let tracker = &mut transport.tracker;
                // Busy polling would take CPU time from a running job.
                let is_idle = self.jobs.is_empty() && !tracker.has_throttled_writes();
                if is_idle && poll_while_idle(&mut self.dispatcher, &mut self.busy_poll, tracker) {
                    break;
                }
                return transport.poll_stall_timeout(cx, self.dispatcher.write_buffer()).map(Err);
            }
        }
        // A fair unlock lets a worker that has finished a flush reply before this task locks again.
        MutexGuard::unlock_fair(transport);
        Poll::Ready(Ok(PollResult::Yield))
    }

    /// Sends replies, and is ready when no job remains.
    fn poll_drain_jobs(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        let mut transport = self.transport.lock();
        self.jobs.poll_completions(cx, &mut transport.tracker);
        transport.tracker.release_throttled_writes();
        let _ = transport.poll_drain(cx);
        if self.jobs.is_empty() { Poll::Ready(()) } else { Poll::Pending }
    }
}

/// Does speculative work on an idle connection. Returns true if the task should poll the socket
/// again, and false if it should sleep.
fn poll_while_idle(
    dispatcher: &mut Dispatcher,
    busy_poll: &mut BusyPoll,
    tracker: &mut RequestTracker,
) -> bool {
    let is_preparing = dispatcher.prepare_next_request(tracker);
    let is_busy_polling = busy_poll.should_poll_again(Instant::now());
    if is_busy_polling && !is_preparing {
        // Any other runnable thread has priority over busy polling.
        std::thread::yield_now();
    }
    is_preparing || is_busy_polling
}
