//! The list of connected clients. It stays correct when a future is dropped or a task panics.

use parking_lot::Mutex;
use slab::Slab;

/// Describes one connection.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct ClientInfo {
    /// The export name that the client sent; `None` during the handshake.
    pub export: Option<String>,
    /// The ID of the peer process, on a Unix socket.
    pub pid: Option<i32>,
}

/// The clients of one server.
#[derive(Default)]
pub struct ClientRegistry(Mutex<Slab<ClientInfo>>);

impl ClientRegistry {
    /// Lists the client with process ID `pid` until the returned registration is dropped.
    pub fn register_client(&self, pid: Option<i32>) -> ClientRegistration<'_> {
        let key = self.0.lock().insert(ClientInfo { export: None, pid });
        ClientRegistration { registry: self, key }
    }

    /// The number of registered clients.
    pub fn client_count(&self) -> usize {
        self.0.lock().len()
    }

    /// Returns a snapshot of the registered clients.
    pub fn list_clients(&self) -> Vec<ClientInfo> {
        self.0.lock().iter().map(|(_, client)| client.clone()).collect()
    }
}

/// Removes its client from the registry when dropped.
pub struct ClientRegistration<'a> {
    registry: &'a ClientRegistry,
    key: usize,
}

impl ClientRegistration<'_> {
    /// Records that the client has selected the export `name`.
    pub fn set_export(&self, name: &str) {
        self.registry.0.lock()[self.key].export = Some(name.to_owned());
    }
}

impl Drop for ClientRegistration<'_> {
    fn drop(&mut self) {
        self.registry.0.lock().remove(self.key);
    }
}
