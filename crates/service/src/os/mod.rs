//! The operating system's interfaces: every Linux-only call outside the storage crate.

pub mod account;
pub mod activation;
pub mod cleanup;
mod command;
pub mod daemon;
pub mod device_stack;
pub mod directories;
pub mod file;
pub mod memory;
pub mod nbd_device;
mod nbd_netlink;
pub mod network;
pub mod process;
pub mod removal;
pub mod shutdown;
pub mod signals;
pub mod socket;
pub mod staged;
pub mod systemd;

use std::sync::Arc;

use sluicebox_volume::SystemPlatform;

/// The engine's [`Platform`](sluicebox_volume::Platform), with the memory that is available now.
pub fn detect_platform() -> Arc<SystemPlatform> {
    Arc::new(SystemPlatform {
        host: network::get_host_name(),
        memory: memory::count_available_bytes(),
    })
}
