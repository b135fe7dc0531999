//! Resizes the kernel devices that a server could not resize.

use sluicebox_control::response::ResizedDevice;

use crate::error::{Error, Result};
use crate::os::nbd_device::NbdDevice;

/// If the server failed to resize `device`, retries from this process. Resizing needs root, and the
/// command may run as root while the server does not.
pub fn retry_device_resize(device: &ResizedDevice, size: u64) -> Result<()> {
    let ResizedDevice { path, error: Some(cause) } = device else { return Ok(()) };
    if NbdDevice::from_path(path.as_ref()).is_some_and(|device| device.resize(size).is_ok()) {
        return Ok(());
    }
    Err(Error::failure(format!("the volume has grown, but {path} has its old size: {cause}"))
        .with_hint("run the command again with sudo and --size +0, or connect the device again"))
}
