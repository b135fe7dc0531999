//! The state that a server's threads share.

use std::collections::BTreeSet;
use std::path::PathBuf;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, OnceLock};

use sluicebox_control::response::ServerReport;
use uuid::Uuid;

use super::endpoint::Address;
use super::events::SubscriberPool;
use super::resources::Resources;
use crate::backend::VolumeBackend;
use crate::os::nbd_device::NbdDevice;

pub struct ServerState {
    pub backend: Arc<dyn VolumeBackend>,
    pub nbd: sluicebox_nbd::Server,
    pub address: Address,
    pub subscribers: SubscriberPool,
    /// Identifies this run of the server in the backend identifiers of its devices.
    pub instance: Uuid,
    /// The device that this process connected, and its region. Set by `attach`, as is `log`.
    pub attached: OnceLock<(NbdDevice, String)>,
    pub log: OnceLock<PathBuf>,
    control: PathBuf,
    image_identity: String,
    is_memory_locked: bool,
    stopping: AtomicBool,
}

impl ServerState {
    pub fn new(
        backend: Arc<dyn VolumeBackend>,
        nbd: sluicebox_nbd::Server,
        address: Address,
        control: PathBuf,
        resources: &Resources,
    ) -> Self {
        Self {
            nbd,
            address,
            instance: Uuid::new_v4(),
            // Subscribers get half of the control threads, so that they cannot block a `panic`.
            subscribers: SubscriberPool::new(resources.budget.threads.control / 2),
            is_memory_locked: resources.is_memory_locked,
            attached: OnceLock::new(),
            log: OnceLock::new(),
            control,
            image_identity: backend.image().identity().unwrap_or_default(),
            stopping: AtomicBool::new(false),
            backend,
        }
    }

    pub fn begin_stopping(&self) {
        self.stopping.store(true, Ordering::Relaxed);
    }

    pub fn is_stopping(&self) -> bool {
        self.stopping.load(Ordering::Relaxed)
    }

    pub fn build_report(&self) -> ServerReport {
        ServerReport {
            pid: std::process::id(),
            instance: Some(self.instance),
            uuid: self.backend.uuid(),
            image: self.backend.image().path.display().to_string(),
            image_identity: self.image_identity.clone(),
            uri: self.address.format_uri(),
            socket: self.address.socket().map(|path| path.display().to_string()),
            control: self.control.display().to_string(),
            devices: self
                .list_devices()
                .iter()
                .map(|device| device.path().display().to_string())
                .collect(),
            connections: self.nbd.connection_count(),
            regions_in_use: self.list_regions_in_use(),
            log: self.log.get().map(|path| path.display().to_string()),
            keys_locked: self.is_memory_locked || sluicebox_cipher::are_keys_locked(),
            buffers_locked: self.is_memory_locked,
        }
    }

    /// The names of the regions that have a client.
    pub fn list_regions_in_use(&self) -> BTreeSet<String> {
        let exports = self.nbd.list_clients().into_iter().filter_map(|client| client.export);
        exports.flat_map(|name| self.backend.resolve_export(&name)).map(|(name, _)| name).collect()
    }

    /// The devices that are connected to this server.
    pub fn list_devices(&self) -> Vec<NbdDevice> {
        NbdDevice::list_connected()
            .into_iter()
            .filter(|device| self.find_export(device).is_some())
            .collect()
    }

    /// The name of the export that `device` is connected to, if this server has it.
    ///
    /// A device from `nbd-client`, or on Linux before 5.14, has no backend identifier of ours. It
    /// is matched by the PID of the socket's peer.
    pub fn find_export(&self, device: &NbdDevice) -> Option<String> {
        if let Some((instance, region)) = device.parse_backend() {
            return (instance == self.instance).then(|| region.to_owned());
        }
        if let Some((_, region)) = self.attached.get().filter(|(attached, _)| attached == device) {
            return Some(region.clone());
        }
        let pid = device.connector_pid()?;
        let clients = self.nbd.list_clients().into_iter();
        clients.filter(|client| client.pid == Some(pid)).find_map(|client| client.export)
    }
}
