//! Serves a volume in the background, and connects a `/dev/nbdN` to it.
//!
//! The program runs itself again as the server, with the same arguments and the same terminal, so
//! no key passes between processes. The server prints the device's path once it is connected, and
//! then leaves the terminal. The parent returns that line, or the server's exit status.

use std::env;
use std::ffi::OsString;
use std::io::{BufRead, BufReader};
use std::os::unix::ffi::OsStringExt;
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Command, ExitCode, Stdio};

use percent_encoding::percent_decode_str;
use sluicebox_control::Client;
use sluicebox_control::request::GetStatus;
use tokio::runtime;

use super::serve::open_backend;
use crate::error::{Context, Error, ErrorCode, Result};
use crate::open::{LuksOptions, OpenOptions, describe_missing_region};
use crate::os::daemon::{self, InheritedDescriptors};
use crate::os::nbd_device::{self, DeviceHandle, NbdDevice};
use crate::os::shutdown::{POLL_INTERVAL, ShutdownMonitor};
use crate::os::{account, directories, process, systemd};
use crate::server::endpoint::Endpoint;
use crate::server::{self, Server, StopReason};
use crate::target::Target;
use crate::ui::Ui;
use crate::{discovery, identify};

/// The parameters of [`attach_device`] and [`run_attached_server`].
pub struct AttachOptions<'a> {
    /// The file, block device or NBD URI.
    pub image: &'a Path,
    /// The region to connect. The default is the first.
    pub region: Option<&'a str>,
    /// Reject writes.
    pub read_only: bool,
    /// The device's sector size in bytes.
    pub block_size: Option<u32>,
    /// Whether the image is a LUKS volume.
    pub luks: LuksOptions,
    /// The key and the counter.
    pub open: OpenOptions,
}

/// The result of [`attach_device`].
pub enum AttachOutcome {
    /// The path of the connected device.
    Connected(PathBuf),
    /// The exit status of a server that has reported its own error.
    ServerExited(ExitCode),
}

/// Connects a device. If the image has a server and `options.region` is set, that server is used.
/// Otherwise this runs the current executable with `server_arguments`, which must make it call
/// [`run_attached_server`].
pub fn attach_device(
    options: &AttachOptions,
    server_arguments: impl IntoIterator<Item = OsString>,
) -> Result<AttachOutcome> {
    account::check_root("attach")?;
    nbd_device::load_driver()?;
    if let Some(region) = options.region
        && let Some(client) = discovery::find_servers(options.image, options.open.ui)?.pop()
    {
        return connect_to_running_server(options, client, region).map(AttachOutcome::Connected);
    }
    spawn_server(server_arguments)
}

/// Runs the background server until its device is disconnected. `print_device_path` must write the
/// path as one line to standard output, which is a pipe to [`attach_device`].
pub fn run_attached_server(
    options: &AttachOptions,
    print_device_path: impl FnOnce(&Path) -> Result<()>,
) -> Result<()> {
    let inherited = InheritedDescriptors::collect();
    let backend = open_backend(options.image, !options.read_only, &options.luks, &options.open)?;
    server::run_server(backend, Endpoint::Default, None, async |server| {
        let (name, size) = server.state.backend.resolve_export(options.region.unwrap_or(""))?;
        let block_size = options.select_block_size(size, server.state.backend.sector_size())?;
        let directory = leave_login_session(server, options.open.ui)?;
        let socket = server.state.address.socket().expect("the default endpoint is a socket");
        let device =
            NbdDevice::connect(socket, Some(server.state.instance), &name, block_size).await?;
        server.state.attached.get_or_init(|| (device.clone(), name));

        inherited.close();
        let log = directory.join(format!("{}.log", device.name()));
        if let Err(error) =
            daemon::redirect_standard_streams(&log, || print_device_path(&device.path()))
        {
            device.open_shared()?.flush_and_disconnect()?;
            return Err(error);
        }
        server.state.log.get_or_init(|| log);
        serve_until_unused(server, &device).await
    })
}

impl AttachOptions<'_> {
    fn select_block_size(&self, size: u64, volume_sector_size: Option<u32>) -> Result<u32> {
        let block_size =
            self.block_size.or(volume_sector_size).unwrap_or(nbd_device::select_block_size(size));
        if !size.is_multiple_of(block_size.into()) {
            return Err(Error::failure(format!(
                "the size {size} is not a multiple of the block size {block_size}"
            ))
            .with_hint("leave out --block-size"));
        }
        Ok(block_size)
    }
}

fn connect_to_running_server(
    options: &AttachOptions,
    client: Client,
    name: &str,
) -> Result<PathBuf> {
    let server = client.server().clone();
    options.open.check_uuid(server.uuid)?;
    let status = Target::from_client(client, options.open.ui).execute(GetStatus {}, "Reading")?;
    let region = status.find_region(name).ok_or_else(|| describe_missing_region(name))?;
    let build_busy_error = |message: &str| {
        Error::new(ErrorCode::Busy, message)
            .with_hint("`sluicebox detach` stops the image's server")
    };
    if server.regions_in_use.contains(&region.name) {
        return Err(build_busy_error("the region has a client already"));
    }
    if status.luks.is_some() && !options.luks.enabled {
        return Err(identify::describe_unexpected_luks(options.image));
    }
    if status.read_only != options.read_only {
        let mode = if status.read_only { "with" } else { "without" };
        return Err(build_busy_error(&format!("the image is being served {mode} --read-only")));
    }
    let socket =
        server.socket.ok_or_else(|| build_busy_error("the image is being served over TCP"))?;
    let sector_size = status.luks.as_ref().map(|luks| luks.sector_size);
    let block_size = options.select_block_size(region.size, sector_size)?;
    let runtime = runtime::Builder::new_current_thread().enable_io().build();
    let connection = NbdDevice::connect(socket.as_ref(), server.instance, &region.name, block_size);
    Ok(runtime.context("cannot create an I/O runtime")?.block_on(connection)?.path())
}

fn spawn_server(arguments: impl IntoIterator<Item = OsString>) -> Result<AttachOutcome> {
    let action = "cannot start the server";
    let mut child = Command::new(env::current_exe().context(action)?)
        // systemd's final killing at shutdown skips a process whose argv[0] starts with `@`.
        .arg0("@sluicebox")
        .args(arguments)
        .stdout(Stdio::piped())
        .spawn()
        .context(action)?;
    let line = child.stdout.take().and_then(|pipe| BufReader::new(pipe).lines().next());
    Ok(match line {
        Some(device) => AttachOutcome::Connected(device.context(action)?.into()),
        None => {
            AttachOutcome::ServerExited(process::convert_exit_status(child.wait().context(action)?))
        }
    })
}

/// Makes the server survive a logout, which removes the runtime directory. Returns the persistent
/// directory that has its second set of control sockets.
fn leave_login_session(server: &mut Server, ui: Ui) -> Result<PathBuf> {
    daemon::start_new_session()?;

    let backend = &server.state.backend;
    let image = backend.image();
    let mut files = if image.is_remote() {
        list_uri_files(&image.path.to_string_lossy())
    } else {
        vec![image.path.clone()]
    };
    files.extend(backend.counter_path().map(Path::to_owned));
    if let Err(error) = systemd::leave_session(&files, image.is_remote()) {
        ui.show_warning(format_args!("unmount and detach before you log out: {error}"));
    }
    let directory = directories::create_persistent_directory()?;
    server.add_control_sockets(&directory)?;
    Ok(directory.path)
}

/// The local files that reconnecting to `uri` needs. `uri` is in the normal form of an open image.
fn list_uri_files(uri: &str) -> Vec<PathBuf> {
    let query = uri.split_once('?').map_or("", |(_, query)| query);
    (query.split('&').filter_map(|parameter| parameter.split_once('=')))
        .filter(|(name, _)| matches!(*name, "socket" | "tls-certificates"))
        .map(|(_, value)| OsString::from_vec(percent_decode_str(value).collect()).into())
        .collect()
}

/// A signal takes effect only once no device is mounted: at shutdown it arrives before the
/// unmount, which still has data to write.
async fn serve_until_unused(server: &mut Server, device: &NbdDevice) -> Result<()> {
    let mut is_signalled = false;
    let mut monitor = None;
    loop {
        match tokio::time::timeout(POLL_INTERVAL, server.wait_for_stop()).await {
            Ok(StopReason::Immediate) => return Ok(()),
            Ok(StopReason::Signal) => {
                tracing::info!("stopping as soon as no device is in use");
                is_signalled = true;
                monitor = Some(ShutdownMonitor::default());
            }
            Err(_elapsed) => {}
        }
        if is_signalled {
            let devices = server.state.list_devices();
            match devices.iter().map(NbdDevice::open_exclusive).collect::<Result<Vec<_>>>() {
                Err(error) if error.code == ErrorCode::Busy => {
                    // Outside a shutdown, polling pauses until the next signal.
                    monitor.take_if(|monitor| !monitor.poll(&devices));
                }
                handles => return handles?.iter().try_for_each(DeviceHandle::flush_and_disconnect),
            }
        } else if !device.is_connected() && server.state.nbd.connection_count() == 0 {
            return Ok(());
        }
    }
}

#[cfg(test)]
mod tests {
    use sluicebox_nbd::client::Uri;

    use super::*;

    #[test]
    fn a_uri_needs_its_socket_and_its_certificates() {
        let list_files = |uri: &str| list_uri_files(&uri.parse::<Uri>().unwrap().to_string());
        assert!(list_files("nbd://example.com/a%3Fsocket=b?x-timeout=5").is_empty());
        assert_eq!(
            list_files("nbds+unix:///disk?socket=/srv/é a%26+b&tls-certificates=/etc/pki"),
            [Path::new("/srv/é a&+b"), Path::new("/etc/pki")]
        );
    }
}
