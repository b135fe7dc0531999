//! The client's I/O thread, which sends requests, receives replies and reconnects.
//!
//! A slow connection is never replaced: a write that is delayed in it could be executed after writes
//! that the next connection has flushed. For the same reason, closing a TCP connection discards the
//! data that the kernel has not delivered.

use std::io::{self, ErrorKind};
use std::net::ToSocketAddrs;
use std::sync::Arc;
use std::time::Duration;

use parking_lot::{Condvar, Mutex};
use rustix::net::sockopt;
use tokio::io::{AsyncRead, AsyncReadExt, AsyncWrite, AsyncWriteExt, BufReader, BufWriter};
use tokio::net::{TcpStream, UnixStream};
use tokio::sync::Notify;
use tokio::time::{sleep, timeout};
use tokio_util::sync::CancellationToken;
use tracing::{info, warn};

use super::handshake::{ExportInfo, exchange_greeting, request_tls, select_export};
use super::limits::{BLOCK_BYTES, DISCONNECT_TIMEOUT, HANDSHAKE_TIMEOUT};
use super::reply_reader::{ReplyReader, SentRequest};
use super::session::Session;
use super::uri::{Address, Uri};
use crate::limits::SOCKET_BUFFER_BYTES;
use crate::protocol::{Command, Request};
use crate::retry::{MAX_BACKOFF, compute_backoff, retry_with_backoff};
use crate::stream::{Stream, write_and_flush};
use crate::tls::Tls;

/// Lets small requests or replies share a system call. Large payloads bypass the buffers.
const IO_BUFFER_BYTES: usize = 32 << 10;
/// How often the sender checks whether the retry of a failed request is due.
const RETRY_POLL_INTERVAL: Duration = Duration::from_millis(5);
/// The time in which a server must finish the changes that it received on a lost connection.
const QUIESCE_DELAY: Duration = Duration::from_secs(1);
/// A rebooted host resets the connection only when it receives a packet.
const KEEPALIVE_INTERVAL: Duration = Duration::from_secs(10);

/// The state that the calling threads share with the I/O thread.
pub struct SharedState {
    pub uri: Uri,
    pub writable: bool,
    pub session: Mutex<Session>,
    /// Notified when a request may be ready to send.
    pub sender_wakeup: Notify,
    /// Notified after a reply, a disconnect, a reconnect or a fatal error.
    pub session_changed: Condvar,
    /// Cancelled when `Session::fatal_error` is set.
    pub failed: CancellationToken,
    /// Cancelled to stop the I/O thread.
    pub stop: CancellationToken,
}

impl SharedState {
    pub fn new(uri: Uri, writable: bool, export: ExportInfo) -> Self {
        Self {
            uri,
            writable,
            session: Mutex::new(Session::new(export, writable)),
            sender_wakeup: Notify::new(),
            session_changed: Condvar::new(),
            failed: CancellationToken::new(),
            stop: CancellationToken::new(),
        }
    }

    /// Stores `error` as the last error, and logs it unless it repeats the previous one.
    fn record_connection_error(&self, error: &io::Error) {
        let message = error.to_string();
        if self.session.lock().last_error.replace(message.clone()).as_ref() != Some(&message) {
            warn!("remote storage: {message}; connecting again");
        }
    }
}

/// A connection in the transmission phase.
pub struct Connection {
    stream: Box<dyn Stream>,
    pub export: ExportInfo,
}

impl Connection {
    /// Connects and negotiates. If `writable`, fails unless the export can be written safely.
    pub async fn open(uri: &Uri, writable: bool) -> io::Result<Self> {
        let handshake = async {
            let mut stream = connect_socket(&uri.address).await?;
            exchange_greeting(&mut stream).await?;
            if let Some(options) = &uri.tls {
                request_tls(&mut stream).await?;
                let tls = Tls::from_directory(&options.certificate_directory);
                stream = tls.connect(&options.hostname, stream).await?;
            }
            let export = select_export(&mut stream, &uri.export).await?;
            Ok(Self { stream, export })
        };
        let connection = run_with_handshake_timeout(uri, handshake).await?;
        match check_writable(connection.export) {
            Err(cause) if writable => {
                connection.close().await;
                Err(io::Error::new(ErrorKind::ReadOnlyFilesystem, cause))
            }
            _ => Ok(connection),
        }
    }

    /// Serves the session of `shared` on this connection and its successors, until `shared.stop`.
    pub async fn run(self, shared: Arc<SharedState>) {
        let (mut connection, mut failure_count) = (self, 0);
        loop {
            let initial_progress = shared.session.lock().backlog.max_acknowledged();
            let result = connection.run_transmission(&shared).await;
            let delay = {
                let mut session = shared.session.lock();
                // Backs off from a server that accepts connections and then drops them.
                let has_progressed = session.backlog.max_acknowledged() > initial_progress;
                failure_count = if has_progressed { 0 } else { failure_count + 1 };
                let min_delay =
                    if session.has_changes_in_flight() { QUIESCE_DELAY } else { Duration::ZERO };
                session.handle_disconnect();
                compute_backoff(failure_count).max(min_delay)
            };
            shared.session_changed.notify_all();
            if let Err(error) = result {
                shared.record_connection_error(&describe_eof(error));
            }
            let reconnected = shared.stop.run_until_cancelled(reconnect(&shared, delay)).await;
            let Some(next_connection) = reconnected else { return };
            info!("remote storage: connected again");
            shared.session.lock().handle_reconnect(next_connection.export);
            shared.session_changed.notify_all();
            connection = next_connection;
        }
    }

    /// Sends requests and receives replies. Returns `Ok` if the session has drained the connection,
    /// or is stopped.
    async fn run_transmission(mut self, shared: &SharedState) -> io::Result<()> {
        let (input, output) = tokio::io::split(&mut self.stream);
        let input = BufReader::with_capacity(IO_BUFFER_BYTES, input);
        let output = BufWriter::with_capacity(IO_BUFFER_BYTES, output);
        let reply_reader = ReplyReader::new(self.export.reply_format);
        let stop_timeout = async {
            shared.stop.cancelled().await;
            sleep(DISCONNECT_TIMEOUT).await;
        };
        // No change is sent after a fatal error, so one check is sufficient.
        let abort = async {
            shared.failed.cancelled().await;
            if !shared.session.lock().has_changes_in_flight() {
                std::future::pending::<()>().await;
            }
        };
        tokio::select! {
            () = abort => return Err(io::Error::other("aborted the writes in flight after a timeout")),
            result = receive_replies(input, reply_reader, shared) => result?,
            result = send_requests(output, shared) => result?,
            () = stop_timeout => return Ok(()),
        }
        self.close().await;
        Ok(())
    }

    /// Sends `NBD_CMD_DISC`, and closes the connection. No request may be in flight.
    pub async fn close(mut self) {
        let disconnect = async {
            let request = Request::encode(Command::Disconnect, 0, &(0..0));
            write_and_flush(&mut self.stream, &request).await?;
            self.stream.shutdown().await?;
            // Closing the socket before the server does would reset the connection.
            self.stream.read(&mut [0]).await
        };
        // The result is ignored, because no data depends on the server receiving the request.
        let _ = timeout(DISCONNECT_TIMEOUT, disconnect).await;
    }

    /// Fails unless the export has the size, block sizes and flushed samples of the session's
    /// previous connection. The backlog must not be written to a different disk.
    async fn verify_same_export(&mut self, shared: &SharedState) -> io::Result<()> {
        let (previous, samples) = {
            let session = shared.session.lock();
            (session.export, session.backlog.get_flushed_samples())
        };
        let ExportInfo { size, alignment, chunk_size, reply_format, .. } = self.export;
        if size < previous.size {
            let message = format!("the export has shrunk from {} to {size} bytes", previous.size);
            return Err(io::Error::other(message));
        }
        if alignment > previous.alignment || chunk_size < previous.chunk_size {
            return Err(io::Error::other(format!(
                "the export accepts requests of {alignment} to {chunk_size} bytes, expected {} to {}",
                previous.alignment, previous.chunk_size
            )));
        }
        let mut reply_reader = ReplyReader::new(reply_format);
        let (mut failure_count, sample_count) = (0, samples.len());
        for (range, expected_data) in samples {
            write_and_flush(&mut self.stream, &Request::encode(Command::Read, 0, &range)).await?;
            let request = SentRequest { command: Command::Read, range };
            let find_request = |cookie| (cookie == 0).then(|| request.clone());
            match reply_reader.read_reply(&mut self.stream, find_request).await?.1 {
                Ok(reply) if reply.data == expected_data => {}
                Ok(_) => {
                    let cause =
                        "the export is another disk, or has lost writes that it had flushed";
                    return Err(io::Error::other(cause));
                }
                Err(_) => failure_count += 1,
            }
        }
        if sample_count > 0 && failure_count == sample_count {
            return Err(io::Error::other("the export cannot be read"));
        }
        Ok(())
    }
}

/// Returns the reason if `export` cannot be written safely.
fn check_writable(export: ExportInfo) -> Result<(), String> {
    let ExportInfo { read_only, can_flush, alignment, .. } = export;
    if read_only {
        Err("the export is read-only".into())
    } else if !can_flush {
        Err("the server offers no flush, so no write to it is known to be durable".into())
    } else if alignment > BLOCK_BYTES as u64 {
        Err(format!("the server's minimum block size is {alignment} bytes, expected at most 4 KiB"))
    } else {
        Ok(())
    }
}

/// Waits for `delay`, and then connects, with backoff, until it reaches the same export.
async fn reconnect(shared: &SharedState, delay: Duration) -> Connection {
    let connect = || async {
        let mut connection = Connection::open(&shared.uri, shared.writable).await?;
        run_with_handshake_timeout(&shared.uri, connection.verify_same_export(shared)).await?;
        Ok(connection)
    };
    let attempt = || async {
        connect().await.inspect_err(|error| shared.record_connection_error(error)).ok()
    };
    sleep(delay).await;
    retry_with_backoff(2 * delay, MAX_BACKOFF, attempt).await
}

/// Replaces the generic message of an end-of-file error.
fn describe_eof(error: io::Error) -> io::Error {
    match error.kind() {
        ErrorKind::UnexpectedEof => io::Error::other("the server closed the connection"),
        _ => error,
    }
}

/// Runs `operation` for at most [`HANDSHAKE_TIMEOUT`], or the timeout of `uri` if that is shorter.
async fn run_with_handshake_timeout<T>(
    uri: &Uri,
    operation: impl Future<Output = io::Result<T>>,
) -> io::Result<T> {
    let duration = uri.timeout.min(HANDSHAKE_TIMEOUT);
    match timeout(duration, operation).await {
        Ok(result) => result.map_err(describe_eof),
        Err(_) => Err(io::Error::new(ErrorKind::TimedOut, format!("no reply within {duration:?}"))),
    }
}

async fn connect_socket(address: &Address) -> io::Result<Box<dyn Stream>> {
    match address {
        Address::Unix(path) => {
            let stream = UnixStream::connect(path).await?;
            sockopt::set_socket_send_buffer_size(&stream, SOCKET_BUFFER_BYTES)?;
            Ok(Box::new(stream))
        }
        Address::Tcp(host, port) => {
            // tokio's resolver would start a thread. This thread has no open connection, so it can block.
            let addresses = Vec::from_iter((host.as_str(), *port).to_socket_addrs()?);
            let stream = TcpStream::connect(&addresses[..]).await?;
            stream.set_nodelay(true)?;
            // Otherwise the kernel would keep sending writes after a close, even after process exit.
            sockopt::set_socket_linger(&stream, Some(Duration::ZERO))?;
            sockopt::set_socket_keepalive(&stream, true)?;
            sockopt::set_tcp_keepidle(&stream, KEEPALIVE_INTERVAL)?;
            sockopt::set_tcp_keepintvl(&stream, KEEPALIVE_INTERVAL)?;
            Ok(Box::new(stream))
        }
    }
}

/// Passes each reply to the session. Returns only with an error.
async fn receive_replies(
    mut input: impl AsyncRead + Unpin,
    mut reply_reader: ReplyReader,
    shared: &SharedState,
) -> io::Result<()> {
    loop {
        let find_request = |cookie| shared.session.lock().find_request(cookie);
        let (cookie, result) = reply_reader.read_reply(&mut input, find_request).await?;
        shared.session.lock().handle_reply(cookie, result);
        shared.session_changed.notify_all();
        shared.sender_wakeup.notify_one();
    }
}

/// Sends the session's requests. Returns `Ok` when the connection should close and is idle.
async fn send_requests(
    mut output: impl AsyncWrite + Unpin,
    shared: &SharedState,
) -> io::Result<()> {
    loop {
        while let Some((header, payload)) = { shared.session.lock().take_next_request() } {
            output.write_all(&header).await?;
            for bytes in payload {
                output.write_all(&bytes).await?;
            }
        }
        output.flush().await?;
        let has_scheduled_retry = {
            let session = shared.session.lock();
            let can_send_changes = session.fatal_error.is_none();
            let has_changes = can_send_changes && !session.backlog.is_fully_acknowledged();
            let should_close = session.is_draining || (shared.stop.is_cancelled() && !has_changes);
            if should_close && session.is_idle() {
                return Ok(());
            }
            can_send_changes && session.backlog.has_scheduled_retry()
        };
        tokio::select! {
            () = shared.sender_wakeup.notified() => {}
            () = sleep(RETRY_POLL_INTERVAL), if has_scheduled_retry => {}
        }
    }
}
