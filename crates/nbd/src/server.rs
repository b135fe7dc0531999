//! Accepts clients, assigns them to connection threads, and shuts down.

use std::io::{self, ErrorKind};
use std::os::fd::OwnedFd;
use std::pin::pin;
use std::sync::Arc;
use std::time::Duration;

use rustix::net::sockopt;
use sluicebox_frontend::{
    BufferPool, ClientInfo, ClientRegistration, ClientRegistry, ConnectionThread, Spawner,
    WorkerPool,
};
use tokio::net::{TcpListener, TcpStream, UnixListener, UnixStream};
use tokio::sync::Semaphore;
use tokio::task::JoinSet;
use tokio::time::timeout;
use tokio_util::sync::CancellationToken;
use tracing::{debug, warn};

use crate::connection::{Connection, ThreadContext};
use crate::handshake::{Exports, negotiate_export};
use crate::limits::{Capacity, HANDSHAKE_TIMEOUT, SOCKET_BUFFER_BYTES};
use crate::retry::retry_with_backoff;
use crate::stream::Stream;
use crate::tls::Tls;

/// Errors such as `EMFILE` persist for a while, so an immediate retry would spin.
const ACCEPT_RETRY_DELAY: Duration = Duration::from_millis(100);

/// A listening socket.
pub enum Listener {
    /// A Unix socket.
    Unix(UnixListener),
    /// A TCP socket.
    Tcp(TcpListener),
    /// A TCP socket whose clients must start TLS and present a certificate.
    Tls(TcpListener, Tls),
}

/// An accepted socket that is not registered with any runtime.
struct AcceptedSocket {
    socket: OwnedFd,
    /// Registers `socket` with the caller's runtime.
    register_socket: fn(OwnedFd) -> io::Result<Box<dyn Stream>>,
    peer_pid: Option<i32>,
    tls: Option<Tls>,
}

impl Listener {
    async fn accept_socket(&self) -> io::Result<AcceptedSocket> {
        match self {
            Self::Unix(listener) => {
                let (stream, _) = listener.accept().await?;
                sockopt::set_socket_send_buffer_size(&stream, SOCKET_BUFFER_BYTES)?;
                let peer_pid = stream.peer_cred()?.pid();
                Ok(AcceptedSocket {
                    socket: stream.into_std()?.into(),
                    register_socket: |socket| Ok(Box::new(UnixStream::from_std(socket.into())?)),
                    peer_pid,
                    tls: None,
                })
            }
            // Setting a buffer size would disable TCP's automatic buffer tuning.
            Self::Tcp(listener) | Self::Tls(listener, _) => {
                let (stream, _) = listener.accept().await?;
                stream.set_nodelay(true)?;
                sockopt::set_socket_keepalive(&stream, true)?;
                let tls = if let Self::Tls(_, tls) = self { Some(tls.clone()) } else { None };
                Ok(AcceptedSocket {
                    socket: stream.into_std()?.into(),
                    register_socket: |socket| Ok(Box::new(TcpStream::from_std(socket.into())?)),
                    peer_pid: None,
                    tls,
                })
            }
        }
    }

    /// Retries after every error except `EINVAL`, which means that the socket is not listening.
    async fn accept_with_retry(&self) -> io::Result<AcceptedSocket> {
        let attempt = || async {
            match self.accept_socket().await {
                Err(error) if error.kind() != ErrorKind::InvalidInput => {
                    warn!("cannot accept an NBD client, and will try again: {error}");
                    None
                }
                result => Some(result),
            }
        };
        retry_with_backoff(ACCEPT_RETRY_DELAY, ACCEPT_RETRY_DELAY, attempt).await
    }
}

/// An NBD server. Its clones share the exports, the threads and the connection limit.
#[derive(Clone)]
pub struct Server(Arc<ServerState>);

struct ServerState {
    exports: Arc<dyn Exports>,
    client_registry: ClientRegistry,
    /// One permit for each connection that may be in the transmission phase.
    connection_permits: Arc<Semaphore>,
    max_sockets: usize,
    connection_threads: Vec<ConnectionThread>,
    worker_pool: WorkerPool,
    buffer_pool: BufferPool,
}

impl Server {
    /// Creates a server without a listener, and starts all of its threads with `spawn`. They exit
    /// when the last clone of the server is dropped.
    pub fn start(
        exports: Arc<dyn Exports>,
        capacity: Capacity,
        spawn: Spawner<'_>,
    ) -> io::Result<Self> {
        let connection_threads = (0..capacity.connection_threads)
            .map(|_| ConnectionThread::start(spawn))
            .collect::<io::Result<_>>()?;
        Ok(Self(Arc::new(ServerState {
            exports,
            client_registry: ClientRegistry::default(),
            connection_permits: Arc::new(Semaphore::new(capacity.connections)),
            max_sockets: capacity.sockets,
            connection_threads,
            worker_pool: WorkerPool::start("disk", capacity.disk_threads, spawn)?,
            buffer_pool: BufferPool::default(),
        })))
    }

    /// The number of connected clients, including those in the handshake.
    pub fn connection_count(&self) -> usize {
        self.0.client_registry.client_count()
    }

    /// Returns the connected clients, including those in the handshake.
    pub fn list_clients(&self) -> Vec<ClientInfo> {
        self.0.client_registry.list_clients()
    }

    /// Serves the clients of `listener` until `shutdown` completes. Then finishes the device calls
    /// in flight, flushes the clients' writes and returns, even if a client does not respond.
    pub async fn serve(
        &self,
        listener: Listener,
        shutdown: impl Future<Output = ()>,
    ) -> io::Result<()> {
        let mut shutdown = pin!(shutdown);
        let stop = CancellationToken::new();
        let mut tasks = JoinSet::new();
        let result = loop {
            let can_accept = tasks.len() < self.0.max_sockets;
            tokio::select! {
                () = &mut shutdown => break Ok(()),
                Some(_) = tasks.join_next() => {}
                accepted = listener.accept_with_retry(), if can_accept => match accepted {
                    Ok(accepted) => self.spawn_connection(accepted, &mut tasks, stop.clone()),
                    Err(error) => break Err(error),
                },
            }
        };
        drop(listener);
        stop.cancel();
        while tasks.join_next().await.is_some() {}
        result
    }

    /// Spawns the task for `accepted` on the thread with the fewest connections. The task never
    /// migrates, so its socket events cause no cross-thread wakeups.
    fn spawn_connection(
        &self,
        accepted: AcceptedSocket,
        tasks: &mut JoinSet<()>,
        stop: CancellationToken,
    ) {
        let thread = (self.0.connection_threads.iter())
            .min_by_key(|thread| thread.connections().count())
            .expect("`Capacity::connection_threads` is at least 1");
        let (server, count_guard) = (self.clone(), thread.connections().increment());
        let threads = ThreadContext {
            workers: self.0.worker_pool.create_handle(),
            local_connections: thread.connections().clone(),
        };
        let task = async move {
            let registration = server.0.client_registry.register_client(accepted.peer_pid);
            let _count_guard = count_guard;
            match server.serve_connection(accepted, threads, &registration, &stop).await {
                Ok(()) => debug!("an NBD client disconnected"),
                Err(error) if is_closed_by_peer(&error) => {
                    debug!("an NBD client closed its socket: {error}");
                }
                Err(error) => warn!("dropped an NBD client: {error}"),
            }
        };
        tasks.spawn_on(task, thread.runtime());
    }

    /// Runs the handshake, and then the transmission phase.
    async fn serve_connection(
        &self,
        AcceptedSocket { socket, register_socket, tls, .. }: AcceptedSocket,
        threads: ThreadContext,
        registration: &ClientRegistration<'_>,
        stop: &CancellationToken,
    ) -> io::Result<()> {
        let ServerState { exports, connection_permits, buffer_pool, .. } = &*self.0;
        let stream = register_socket(socket)?;
        let handshake = negotiate_export(stream, tls.as_ref(), &**exports, connection_permits);
        let negotiated = match stop.run_until_cancelled(timeout(HANDSHAKE_TIMEOUT, handshake)).await
        {
            Some(Ok(result)) => result?,
            Some(Err(_)) => {
                let message = format!("the client selected no export within {HANDSHAKE_TIMEOUT:?}");
                return Err(io::Error::new(ErrorKind::TimedOut, message));
            }
            None => None,
        };
        let Some((stream, export)) = negotiated else { return Ok(()) };
        registration.set_export(&export.name);
        Connection::new(stream, export, buffer_pool, threads)?.run(stop).await
    }
}

fn is_closed_by_peer(error: &io::Error) -> bool {
    matches!(
        error.kind(),
        ErrorKind::UnexpectedEof | ErrorKind::BrokenPipe | ErrorKind::ConnectionReset
    )
}
