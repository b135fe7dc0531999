//! Disconnects a server's devices, and stops the server.

use std::path::Path;
use std::time::Duration;

use sluicebox_control::Client;
use sluicebox_control::request::Stop;

use crate::discovery;
use crate::error::{Error, ErrorCode, Result};
use crate::os::account;
use crate::os::nbd_device::{DeviceHandle, NbdDevice};
use crate::os::shutdown::{POLL_INTERVAL, ShutdownMonitor};
use crate::retry::wait_until;
use crate::ui::Ui;

/// The parameters of [`detach_volume`].
#[derive(Clone, Copy, Debug)]
pub struct DetachOptions {
    /// Stop even if a device is mounted or a client is connected. Also disconnects a device whose
    /// server has died.
    pub force: bool,
    /// During a system shutdown, wait until no device is mounted.
    pub wait_at_shutdown: bool,
}

/// Stops the server of `volume`: an image, a `/dev/nbdN` or a control socket.
pub fn detach_volume(volume: &Path, options: DetachOptions, ui: Ui) -> Result<()> {
    match find_only_server(volume, ui)? {
        Some(client) => {
            if options.wait_at_shutdown {
                wait_for_unmount_at_shutdown(&list_devices(&client));
            }
            stop_server(client, options.force)
        }
        None => free_orphaned_device(volume, options.force),
    }
}

/// Disconnects the server's devices, and stops it.
pub(super) fn stop_server(mut client: Client, force: bool) -> Result<()> {
    // The handles stay open until the reply, since the server stops by itself once its device is free.
    let handles = open_devices(&client, force)?;
    let results: Vec<_> = handles.iter().map(DeviceHandle::flush_and_disconnect).collect();
    client.call(Stop { force })?;
    results.into_iter().collect()
}

fn find_only_server(volume: &Path, ui: Ui) -> Result<Option<Client>> {
    let name = volume.display();
    let mut servers = discovery::find_servers(volume, ui)?;
    if servers.len() > 1 {
        return Err(Error::failure(format!("{name} has {} servers", servers.len())).with_hint(
            "name one by its device or control socket, which `sluicebox status` lists",
        ));
    }
    Ok(servers.pop())
}

/// With `force`, disconnects a device for which no server answers. Fails for any other `volume`.
fn free_orphaned_device(volume: &Path, force: bool) -> Result<()> {
    let name = volume.display();
    let error = Error::failure(format!("{name} is not being served"));
    let Some(device) = NbdDevice::from_path(volume) else {
        return Err(error
            .with_hint("`sluicebox status` lists your servers; root's are seen only with sudo"));
    };
    if device.parse_backend().is_none() {
        return Err(
            error.with_hint(format!("if its server has died, free it with `nbd-client -d {name}`"))
        );
    }
    if !force {
        return Err(error.with_hint("if its server has died, add --force to free the device"));
    }
    account::check_root("detach")?;
    device.open_shared()?.disconnect()
}

/// systemd does not order a manual mount against the unit that connected its device.
fn wait_for_unmount_at_shutdown(devices: &[NbdDevice]) {
    let is_busy =
        |device: &NbdDevice| device.open_exclusive().is_err_and(|it| it.code == ErrorCode::Busy);
    let mut monitor = ShutdownMonitor::default();
    wait_until(POLL_INTERVAL, Duration::MAX, || {
        !devices.iter().any(is_busy) || !monitor.poll(devices)
    });
}

fn list_devices(client: &Client) -> Vec<NbdDevice> {
    client.server().devices.iter().filter_map(|path| NbdDevice::from_path(path.as_ref())).collect()
}

fn open_devices(client: &Client, force: bool) -> Result<Vec<DeviceHandle>> {
    let open_device = |device: NbdDevice| {
        account::check_root("detach")?;
        if force { device.open_shared() } else { device.open_exclusive() }
    };
    list_devices(client).into_iter().map(open_device).collect()
}
