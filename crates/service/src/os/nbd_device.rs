//! The kernel's NBD devices.

use std::fs::{self, File};
use std::io;
use std::os::fd::AsFd;
use std::os::unix::fs::MetadataExt;
use std::path::{Path, PathBuf};
use std::process::Command;

use sluicebox_nbd::client::negotiate_simple;
use tokio::net::UnixStream;
use uuid::Uuid;

use super::command::run_command;
use super::{file, nbd_netlink};
use crate::error::{Context, Error, ErrorCode, Result};

const BACKEND_PREFIX: &str = "sluicebox:";
/// `PROC_PID_INIT_INO` of linux/proc_ns.h.
const INITIAL_PID_NAMESPACE_INODE: u64 = 0xEFFF_FFFC;

/// One connection of a `/dev/nbdN`. The index does not identify it: the kernel reuses indices.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct NbdDevice {
    index: u32,
    /// The thread that made the connection, by its ID in the initial PID namespace. The kernel
    /// keeps the ID after the thread has exited.
    thread_id: i32,
    /// The backend identifier. `attach` sets it to `sluicebox:INSTANCE:REGION`.
    backend: Option<String>,
}

/// Returns 4096, the flake size, if that divides `volume_size`, and otherwise 512.
pub fn select_block_size(volume_size: u64) -> u32 {
    if volume_size.is_multiple_of(4096) { 4096 } else { 512 }
}

/// Loads the nbd kernel module, unless it is loaded.
pub fn load_driver() -> Result<()> {
    if !Path::new("/sys/module/nbd").exists() {
        run_command(Command::new("modprobe").arg("nbd")).map_err(|error| {
            error.with_context("the kernel's nbd module is not loaded").with_hint(
                "`sluicebox serve` needs no module, and works with qemu, nbdcopy and nbdfuse",
            )
        })?;
    }
    Ok(())
}

impl NbdDevice {
    /// Connects a free device to the export `region` of the server that listens on `socket`. With
    /// `instance`, the ID of that server, the device gets a backend identifier.
    pub async fn connect(
        socket: &Path,
        instance: Option<Uuid>,
        region: &str,
        block_size: u32,
    ) -> Result<Self> {
        let action = format!("cannot connect to {}", socket.display());
        let mut stream = UnixStream::connect(socket).await.context(&action)?;
        let export = negotiate_simple(&mut stream, region).await.context(&action)?;
        let stream = stream.into_std().context(&action)?;
        stream.set_nonblocking(false).context(&action)?;

        let backend = instance.map(|instance| format!("{BACKEND_PREFIX}{instance}:{region}"));
        let index = nbd_netlink::connect(stream.as_fd(), export, block_size, backend.as_deref())
            .context("cannot connect an NBD device")
            .map_err(|error| {
                error.with_hint("this needs CAP_SYS_ADMIN; `dmesg` may show the cause")
            })?;
        Self::from_index(index).ok_or_else(|| {
            let _ = nbd_netlink::disconnect(index);
            Error::failure(format!("cannot read /sys/block/nbd{index}/pid"))
                .with_hint("check that sysfs is mounted on /sys")
        })
    }

    /// Every device that is connected to any server.
    pub fn list_connected() -> Vec<Self> {
        let entries = fs::read_dir("/sys/block").into_iter().flatten().flatten();
        entries.filter_map(|entry| Self::from_name(entry.file_name().to_str()?)).collect()
    }

    /// The device with this path, if it is connected.
    pub fn from_path(path: &Path) -> Option<Self> {
        Self::from_name(path.strip_prefix("/dev").ok()?.to_str()?)
    }

    fn from_name(name: &str) -> Option<Self> {
        Self::from_index(name.strip_prefix("nbd")?.parse().ok()?)
    }

    fn from_index(index: u32) -> Option<Self> {
        let thread_id = read_attribute(index, "pid").ok()?.parse().ok()?;
        let backend = read_attribute(index, "backend").ok().filter(|text| !text.is_empty());
        Some(Self { index, thread_id, backend })
    }

    pub fn name(&self) -> String {
        format!("nbd{}", self.index)
    }

    pub fn path(&self) -> PathBuf {
        Path::new("/dev").join(self.name())
    }

    pub fn is_connected(&self) -> bool {
        Self::from_index(self.index).as_ref() == Some(self)
    }

    /// The server instance and the region that the backend identifier names, if `attach` set it.
    pub fn parse_backend(&self) -> Option<(Uuid, &str)> {
        let (instance, region) =
            self.backend.as_ref()?.strip_prefix(BACKEND_PREFIX)?.split_once(':')?;
        Some((instance.parse().ok()?, region))
    }

    /// The PID of the process whose main thread made the connection, as `nbd-client` does.
    /// `None` outside the initial PID namespace, where the same number is an unrelated process.
    pub fn connector_pid(&self) -> Option<i32> {
        let is_nested = fs::metadata("/proc/self/ns/pid")
            .is_ok_and(|namespace| namespace.ino() != INITIAL_PID_NAMESPACE_INODE);
        (!is_nested).then_some(self.thread_id)
    }

    /// Sets the device's size in bytes. The device may be mounted.
    pub fn resize(&self, size: u64) -> Result<()> {
        nbd_netlink::resize(self.index, size, self.backend.as_deref())
            .context("the kernel rejects the new size")?;
        // An old kernel ignores the size.
        let sectors = read_attribute(self.index, "size");
        if sectors.context("cannot read its size")?.parse() != Ok(size / 512) {
            return Err(Error::failure("this kernel cannot resize a connected device"));
        }
        Ok(())
    }

    /// Opens the device so that it cannot be mounted. Fails with `Busy` if it is in use.
    pub fn open_exclusive(&self) -> Result<DeviceHandle> {
        self.open(|path| file::open_device_exclusively(path, false))
    }

    /// Opens the device even if it is mounted.
    pub fn open_shared(&self) -> Result<DeviceHandle> {
        self.open(|path| File::open(path))
    }

    fn open(&self, open_file: fn(&Path) -> io::Result<File>) -> Result<DeviceHandle> {
        let path = self.path();
        match open_file(&path) {
            Err(error) if error.kind() == io::ErrorKind::ResourceBusy => Err(Error::new(
                ErrorCode::Busy,
                format!("{} is mounted, or held by swap, LVM or the like", path.display()),
            )
            .with_hint("unmount it first; --force disconnects it, and loses its unwritten data")),
            result => {
                let file = result.context(format_args!("cannot open {}", path.display()))?;
                Ok(DeviceHandle { file, device: self.clone() })
            }
        }
    }
}

/// Reads a sysfs attribute of the device `index`, without its final newline.
fn read_attribute(index: u32, name: &str) -> io::Result<String> {
    let text = fs::read_to_string(format!("/sys/block/nbd{index}/{name}"))?;
    Ok(text.strip_suffix('\n').unwrap_or(&text).to_owned())
}

/// An open device. Its index cannot be reused for another server while this exists.
pub struct DeviceHandle {
    file: File,
    device: NbdDevice,
}

impl DeviceHandle {
    /// Sends the kernel's cached writes to the server, and disconnects even if that fails.
    pub fn flush_and_disconnect(&self) -> Result<()> {
        let flushed = self.file.sync_all();
        self.disconnect()?;
        flushed.context(format_args!("cannot flush {}", self.device.path().display()))
    }

    /// Disconnects without a flush.
    pub fn disconnect(&self) -> Result<()> {
        nbd_netlink::disconnect(self.device.index)
            .context(format_args!("cannot disconnect {}", self.device.path().display()))
    }
}
