//! A running server with one export, called `device`.

use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::{io, thread};

use rustix::net::sockopt::set_socket_send_buffer_size;
use rustix::process::{Resource, Rlimit, getrlimit, setrlimit};
use sluicebox_block::BlockDevice;
use sluicebox_nbd::{Capacity, Exports, Listener, Server};
use sluicebox_test_support::TEST_TIMEOUT;
use tempfile::TempDir;
use tokio::net::UnixListener;
use tokio::runtime::Runtime;
use tokio::task::JoinHandle;
use tokio_util::sync::CancellationToken;

use crate::client::{Client, ReplyFormat};
use crate::memory_device::MemoryDevice;

pub const MIB: usize = 1 << 20;

struct OneExport(Arc<MemoryDevice>);

impl Exports for OneExport {
    fn list_names(&self) -> Vec<String> {
        vec!["disk".to_owned()]
    }

    fn find_device(&self, name: &str) -> Option<Arc<dyn BlockDevice>> {
        matches!(name, "" | "disk").then(|| self.0.clone() as Arc<dyn BlockDevice>)
    }
}

pub struct TestServer {
    pub device: Arc<MemoryDevice>,
    pub nbd: Server,
    pub runtime: Runtime,
    pub stop: CancellationToken,
    pub serve_task: JoinHandle<io::Result<()>>,
    directory: TempDir,
}

impl TestServer {
    pub fn new(size: usize) -> Self {
        Self::with_device(MemoryDevice::new(size))
    }

    pub fn with_device(device: MemoryDevice) -> Self {
        Self::with_capacity(device, Capacity { connection_threads: 4, ..Capacity::MAX })
    }

    pub fn with_capacity(device: MemoryDevice, capacity: Capacity) -> Self {
        let maximum = getrlimit(Resource::Nofile).maximum;
        setrlimit(Resource::Nofile, Rlimit { current: maximum, maximum }).unwrap();
        let device = Arc::new(device);
        let spawn = &mut |_, task| thread::Builder::new().spawn(task).map(drop);
        let nbd = Server::start(Arc::new(OneExport(device.clone())), capacity, spawn).unwrap();
        let (runtime, directory) = (Runtime::new().unwrap(), TempDir::new().unwrap());
        let listener = runtime.block_on(async { UnixListener::bind(directory.path().join("nbd")) });
        let stop = CancellationToken::new();
        let serve_task = runtime.spawn({
            let (nbd, listener, stopped) =
                (nbd.clone(), listener.unwrap(), stop.clone().cancelled_owned());
            async move { nbd.serve(Listener::Unix(listener), stopped).await }
        });
        Self { device, nbd, runtime, stop, serve_task, directory }
    }

    pub fn connect_socket(&self) -> UnixStream {
        let socket = UnixStream::connect(self.directory.path().join("nbd")).unwrap();
        set_socket_send_buffer_size(&socket, MIB / 8).unwrap();
        socket.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
        socket.set_write_timeout(Some(TEST_TIMEOUT)).unwrap();
        socket
    }

    /// Returns a client that can send options.
    pub fn connect_for_negotiation(&self) -> Client {
        Client::exchange_greeting(self.connect_socket(), 3)
    }

    /// Returns a client in the transmission phase.
    pub fn connect(&self, reply_format: ReplyFormat) -> Client {
        self.connect_for_negotiation().enter_transmission(reply_format)
    }
}

impl Drop for TestServer {
    // Unblocks the worker threads, even if the test has failed.
    fn drop(&mut self) {
        self.device.io_gate.open();
        self.device.flush_gate.open();
    }
}

/// Returns `length` nonzero bytes, with a period that divides no buffer size.
pub fn generate_pattern(length: usize) -> Vec<u8> {
    (1..=251).cycle().take(length).collect()
}
