//! Executes control requests in a server: those that need its state here, the rest in the handler.

use std::sync::Mutex;
use std::time::Duration;

use sluicebox_control::request::{Grow, RemoveRegion};
use sluicebox_control::response::{Empty, GrowReport, ResizedDevice};
use sluicebox_control::{Request, Response};

use super::state::ServerState;
use crate::error::{Error, ErrorCode, Result};
use crate::handler::{self, OnProgress};
use crate::os::nbd_device::NbdDevice;
use crate::retry::wait_until;

/// How long the server may take to notice that an NBD client has disconnected.
const DISCONNECT_TIMEOUT: Duration = Duration::from_secs(2);
const DISCONNECT_POLL_INTERVAL: Duration = Duration::from_millis(20);

/// For [`Request::Stop`] this only checks that the server may stop.
pub fn dispatch_request(
    state: &ServerState,
    request: &Request,
    on_progress: OnProgress,
) -> Result<Response> {
    match request {
        Request::Server(_) => Ok(Response::Server(state.build_report())),
        Request::Status(_) => Ok(Response::Status(state.backend.get_status())),
        Request::Stop(stop) => {
            wait_for_disconnect("the server", || !stop.force && state.nbd.connection_count() > 0)?;
            Ok(Response::Stop(Empty {}))
        }
        Request::Grow(grow) => grow_region_and_devices(state, grow).map(Response::Grow),
        _ => {
            let open_volume = state.backend.as_sluicebox_volume()?;
            if let Request::RegionRemove(RemoveRegion { name, force: false }) = request {
                let region = open_volume.find_region(name)?;
                // The first region cannot be removed at all, which the handler reports.
                if region.name() != open_volume.volume.name() {
                    let has_client = || state.list_regions_in_use().contains(region.name());
                    wait_for_disconnect("the region", has_client)?;
                }
            }
            handler::handle_request(open_volume, request, on_progress)
        }
    }
}

/// Fails if `has_client` stays true. The client may be a virtual machine with a mounted file
/// system, which this host cannot detect.
fn wait_for_disconnect(subject: &str, has_client: impl Fn() -> bool) -> Result<()> {
    if wait_until(DISCONNECT_POLL_INTERVAL, DISCONNECT_TIMEOUT, || !has_client()) {
        return Ok(());
    }
    Err(Error::new(ErrorCode::Busy, format!("an NBD client is still connected to {subject}"))
        .with_hint("disconnect it first; --force closes its connection"))
}

fn grow_region_and_devices(state: &ServerState, request: &Grow) -> Result<GrowReport> {
    // Without this lock, the smaller of two concurrent sizes could reach a device last.
    static GROW_LOCK: Mutex<()> = Mutex::new(());
    let _guard = GROW_LOCK.lock();

    let open_volume = state.backend.as_sluicebox_volume()?;
    let GrowReport { region, .. } = handler::grow_region(open_volume, request)?;
    let is_grown =
        |export: &str| open_volume.find_region(export).is_ok_and(|it| it.name() == region.name);
    let devices = (NbdDevice::list_connected().iter())
        .filter(|device| state.find_export(device).is_some_and(|export| is_grown(&export)))
        .map(|device| ResizedDevice {
            path: device.path().display().to_string(),
            error: device.resize(region.size).err().map(|error| error.message),
        })
        .collect();
    Ok(GrowReport { region, devices })
}
