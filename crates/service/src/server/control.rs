//! The server's end of the control socket. Each connection runs on one of a fixed number of
//! threads.
//!
//! A connection holds a strong reference to the server's state only during a request, so an idle
//! connection cannot keep the image locked after the server has stopped.

use std::io;
use std::ops::ControlFlow;
use std::os::unix::net::UnixStream;
use std::sync::{Arc, Weak};
use std::time::{Duration, Instant};

use sluicebox_control::Request;
use sluicebox_control::framing::{Reply, RequestReader, write_reply};
use sluicebox_frontend::WorkerPool;
use tokio::net::UnixListener;
use tokio::sync::Semaphore;
use tokio::sync::mpsc::UnboundedSender;

use super::events::Subscription;
use super::requests::dispatch_request;
use super::state::ServerState;
use crate::error::{Error, ErrorCode, Result};

/// The timeout for reading a request and for writing a reply.
const IDLE_TIMEOUT: Duration = Duration::from_secs(300);
const PROGRESS_INTERVAL: Duration = Duration::from_millis(100);
/// How long a new connection waits for a control thread.
const ADMISSION_TIMEOUT: Duration = Duration::from_millis(200);
const ACCEPT_RETRY_INTERVAL: Duration = Duration::from_millis(20);
const STOPPING_MESSAGE: &str = "the server is stopping";

/// Passes a connection that has requested a stop to the main thread, which sends the reply.
type StopSender = UnboundedSender<UnixStream>;

/// Assigns the connections of all control sockets to the control threads.
#[derive(Clone)]
pub struct Acceptor {
    threads: WorkerPool,
    idle_threads: Arc<Semaphore>,
    state: Weak<ServerState>,
    stop_sender: StopSender,
}

impl Acceptor {
    pub fn new(threads: WorkerPool, state: Weak<ServerState>, stop_sender: StopSender) -> Self {
        let idle_threads = Arc::new(Semaphore::new(threads.get_thread_count()));
        Self { threads, idle_threads, state, stop_sender }
    }

    pub async fn accept_connections(self, listener: UnixListener) {
        loop {
            let accepted = listener.accept().await.and_then(|(stream, _)| stream.into_std());
            match accepted.and_then(|stream| stream.set_nonblocking(false).map(|()| stream)) {
                Ok(stream) => self.start_connection(stream).await,
                // `EMFILE` persists for a while, so an immediate retry would spin.
                Err(_) => tokio::time::sleep(ACCEPT_RETRY_INTERVAL).await,
            }
        }
    }

    async fn start_connection(&self, stream: UnixStream) {
        // The timeout covers a thread that has not yet seen its client disconnect.
        let permit = self.idle_threads.clone().acquire_owned();
        let Ok(permit) = tokio::time::timeout(ADMISSION_TIMEOUT, permit).await else {
            let count = self.threads.get_thread_count();
            let message = format!("the control socket has {count} connections already");
            let _ = write_reply(&stream, Err(Error::new(ErrorCode::Busy, message)).into());
            return;
        };
        let (state, stop_sender) = (self.state.clone(), self.stop_sender.clone());
        self.threads.submit(move || {
            if let Err(error) = serve_connection(&stream, &state, &stop_sender) {
                tracing::debug!("dropped a control connection: {error}");
                let _ = write_reply(&stream, Err(Error::failure(error)).into());
            }
            drop(permit);
        });
    }
}

fn serve_connection(
    stream: &UnixStream,
    state: &Weak<ServerState>,
    stop_sender: &StopSender,
) -> io::Result<()> {
    stream.set_read_timeout(Some(IDLE_TIMEOUT))?;
    stream.set_write_timeout(Some(IDLE_TIMEOUT))?;
    let mut reader = RequestReader::new(stream);
    while let Some(request) = reader.read_request()? {
        let result = match &request {
            Ok(Request::Events(_)) => match subscribe_to_events(state) {
                Ok(subscription) => return subscription.stream_to(stream),
                Err(error) => Err(error),
            },
            Ok(request) => upgrade_state(state).and_then(|state| {
                dispatch_request(&state, request, &mut build_progress_callback(&state, stream))
            }),
            Err(error) => Err(Error::failure(format!("not a request: {error}"))
                .with_hint(r#"send one JSON object per line, such as {"command":"status"}"#)),
        };
        if matches!(request, Ok(Request::Stop(_))) && result.is_ok() {
            let send_result = stop_sender.send(stream.try_clone()?);
            return send_result.map_err(|_| io::Error::other(STOPPING_MESSAGE));
        }
        // Closes and unlocks an attached backup, which the client may open as soon as it has the reply.
        drop(request);
        write_reply(stream, result.into())?;
    }
    Ok(())
}

fn upgrade_state(state: &Weak<ServerState>) -> Result<Arc<ServerState>> {
    state.upgrade().ok_or_else(|| Error::new(ErrorCode::Busy, STOPPING_MESSAGE))
}

fn subscribe_to_events(state: &Weak<ServerState>) -> Result<Subscription> {
    let state = upgrade_state(state)?;
    state.subscribers.subscribe(&state.backend.as_sluicebox_volume()?.volume)
}

/// The callback sends progress at most once per `PROGRESS_INTERVAL`. It cancels the request if the
/// client has disconnected or the server is stopping.
fn build_progress_callback(
    state: &ServerState,
    stream: &UnixStream,
) -> impl FnMut(u64, u64) -> ControlFlow<()> {
    let mut last_sent = Instant::now();
    move |done, total| {
        let mut is_connected = true;
        if last_sent.elapsed() >= PROGRESS_INTERVAL {
            is_connected = write_reply(stream, Reply::Progress { done, total }).is_ok();
            last_sent = Instant::now();
        }
        if is_connected && !state.is_stopping() {
            ControlFlow::Continue(())
        } else {
            ControlFlow::Break(())
        }
    }
}
