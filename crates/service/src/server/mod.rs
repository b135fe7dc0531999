//! A server's lifecycle: its sockets and threads, and the order in which they stop.

mod background;
mod budget;
mod control;
pub mod endpoint;
mod events;
mod requests;
mod resources;
mod state;

use std::os::unix::net::UnixStream;
use std::path::Path;
use std::sync::Arc;

use sluicebox_control::Response;
use sluicebox_control::framing::write_reply;
use sluicebox_control::response::Empty;
use sluicebox_frontend::WorkerPool;
use tokio::sync::{mpsc, oneshot};
use tokio::task::JoinHandle;

use crate::backend::VolumeBackend;
use crate::discovery::{CONTROL_EXTENSION, ImageKey, LOOKUP_EXTENSION};
use crate::error::{Context, Result};
use crate::os::directories::{self, OwnedPath};
use crate::os::process;
use crate::os::signals::{self, StopSignals};
use crate::os::socket::{self, BoundSocket, SocketFile};
use control::Acceptor;
use endpoint::Endpoint;
use resources::Resources;
use state::ServerState;

/// An upper bound on the stack that unlocking a volume uses. That much is zeroed, since it held
/// keys.
const UNLOCK_STACK_BYTES: usize = 256 << 10;

/// Why a server should stop.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum StopReason {
    Signal,
    /// A `stop` request has arrived, or the listener has failed.
    Immediate,
}

/// A server that is accepting clients.
pub struct Server {
    pub state: Arc<ServerState>,
    stop_signals: StopSignals,
    acceptor: Acceptor,
    /// The connections that have requested a stop. They get their reply after the volume is closed.
    stop_requests: mpsc::UnboundedReceiver<UnixStream>,
    stop_requester: Option<UnixStream>,
    shutdown: oneshot::Sender<()>,
    nbd: JoinHandle<std::io::Result<()>>,
    sockets: Vec<SocketFile>,
}

/// Serves `backend` until `session` returns. The volume is then closed, after an error too.
pub fn run_server<T>(
    backend: Arc<dyn VolumeBackend>,
    endpoint: Endpoint,
    control: Option<&Path>,
    session: impl AsyncFnOnce(&mut Server) -> Result<T>,
) -> Result<T> {
    // Every thread from here on inherits this.
    process::set_io_flusher(true);
    process::exit_on_panic();
    zeroize::zeroize_stack::<UNLOCK_STACK_BYTES>();
    let (mut background_threads, mut stop_requesters) = (Vec::new(), Vec::new());

    let serve = || {
        let has_tls = matches!(endpoint, Endpoint::Tls { .. });
        let mut resources = Resources::acquire(has_tls, backend.image().is_remote())?;
        if let Ok(open_volume) = backend.as_sluicebox_volume() {
            open_volume.volume.set_cache_capacity(resources.budget.get_cache_capacity());
        }
        if !resources.is_memory_locked && !sluicebox_cipher::are_keys_locked() {
            tracing::warn!(
                "the keys can be swapped out, since `ulimit -l` is too low to lock them"
            );
        }
        background_threads
            .extend(background::start_background_threads(&backend, &mut resources.threads)?);
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build();
        runtime.context("cannot start the event loop")?.block_on(async {
            let mut server = Server::start(Arc::clone(&backend), endpoint, control, resources)?;
            let result = session(&mut server).await;
            let stop_result = server.stop(&mut stop_requesters).await;
            result.and_then(|value| stop_result.map(|()| value))
        })
    };
    let result = serve();

    let close_result = backend.close();
    background_threads.into_iter().for_each(|thread| drop(thread.join()));
    // The image is released before the replies, so that a requester can open it at once. A backup
    // that is blocked on its destination still holds `backend`, and keeps the process from exiting.
    let close_result = close_result.and(backend.image().release());
    for stream in stop_requesters {
        let _ = write_reply(stream, close_result.clone().map(|()| Response::Stop(Empty {})).into());
    }
    close_result.and(result)
}

impl Server {
    fn start(
        backend: Arc<dyn VolumeBackend>,
        endpoint: Endpoint,
        control: Option<&Path>,
        mut resources: Resources,
    ) -> Result<Self> {
        // Before any socket exists, so that a process that sees a socket can stop the server
        // cleanly.
        let stop_signals = StopSignals::register()?;
        signals::check_interrupted()?;

        let (budget, action) = (resources.budget, "cannot start the server's threads");
        let spawn = &mut |name, task| resources.threads.assign(name, task).map(drop);
        let nbd = sluicebox_nbd::Server::start(backend.clone(), budget.get_nbd_capacity(), spawn)
            .context(action)?;
        let control_threads =
            WorkerPool::start("control", budget.threads.control, spawn).context(action)?;

        // The control sockets come first too: scripts wait for the NBD socket, then ask for status.
        let explicit_socket =
            control.map(|path| socket::bind(&OwnedPath::resolve(path)?, None)).transpose()?;
        let directory = directories::create_runtime_directory()?;
        let control_sockets = Vec::from_iter(
            explicit_socket.into_iter().chain(bind_control_sockets(&*backend, &directory)?),
        );
        let (listener, address, socket) = endpoint.listen(&directory, backend.uuid())?;

        let control = control_sockets[0].file.path().to_owned();
        let state = Arc::new(ServerState::new(backend, nbd, address, control, &resources));
        let (stop_sender, stop_requests) = mpsc::unbounded_channel();
        let (shutdown, stopped) = oneshot::channel();
        let nbd = state.nbd.clone();
        let nbd =
            tokio::spawn(async move { nbd.serve(listener, async { drop(stopped.await) }).await });

        let mut server = Self {
            acceptor: Acceptor::new(control_threads, Arc::downgrade(&state), stop_sender),
            state,
            stop_signals,
            stop_requests,
            stop_requester: None,
            shutdown,
            nbd,
            sockets: socket.into_iter().collect(),
        };
        control_sockets.into_iter().try_for_each(|bound| server.start_accepting_control(bound))?;
        Ok(server)
    }

    /// Binds a second set of control sockets in `directory`.
    pub fn add_control_sockets(&mut self, directory: &OwnedPath) -> Result<()> {
        let sockets = bind_control_sockets(&*self.state.backend, directory)?;
        sockets.into_iter().try_for_each(|bound| self.start_accepting_control(bound))
    }

    fn start_accepting_control(
        &mut self,
        BoundSocket { listener, file }: BoundSocket,
    ) -> Result<()> {
        self.sockets.push(file);
        let listener = listener.set_nonblocking(true).and_then(|()| listener.try_into());
        let listener = listener.context("cannot listen on a control socket")?;
        tokio::spawn(self.acceptor.clone().accept_connections(listener));
        Ok(())
    }

    /// Waits until the server should stop. This is cancel safe.
    pub async fn wait_for_stop(&mut self) -> StopReason {
        tokio::select! {
            () = self.stop_signals.wait() => StopReason::Signal,
            stop_requester = self.stop_requests.recv() => {
                self.stop_requester = stop_requester;
                StopReason::Immediate
            }
            () = self.shutdown.closed() => StopReason::Immediate,
        }
    }

    async fn stop(mut self, stop_requesters: &mut Vec<UnixStream>) -> Result<()> {
        self.state.begin_stopping();
        drop(self.shutdown);
        let nbd_result = self.nbd.await.context("the NBD server crashed");
        drop(self.sockets);
        stop_requesters.extend(self.stop_requester);
        stop_requesters.extend(std::iter::from_fn(|| self.stop_requests.try_recv().ok()));
        nbd_result?.context("cannot accept NBD clients")
    }
}

/// Binds the three sockets that [`discovery`](crate::discovery) searches for.
fn bind_control_sockets(
    backend: &dyn VolumeBackend,
    directory: &OwnedPath,
) -> Result<[BoundSocket; 3]> {
    let image = backend.image();
    let bind = |key: ImageKey<'_>| {
        socket::bind_numbered(directory, &key.get_socket_stem(), LOOKUP_EXTENSION)
    };
    Ok([
        socket::bind_for_volume(directory, backend.uuid(), CONTROL_EXTENSION)?,
        bind(ImageKey::Identity(&image.identity()?))?,
        bind(ImageKey::Path(&image.path))?,
    ])
}
