//! Serves a volume in the foreground.

use std::ffi::OsStr;
use std::os::unix::process::parent_id;
use std::path::Path;
use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use tokio::process::Command;

use crate::backend::VolumeBackend;
use crate::create::{self, CreateOptions};
use crate::error::{Context, Error, Result};
use crate::identify::LUKS_WARNING;
use crate::image::{self, ImageFile};
use crate::luks::LockedLuks;
use crate::open::{LuksOptions, OpenOptions};
use crate::os::{activation, file, nbd_device, process, signals, socket, systemd};
use crate::server::endpoint::Endpoint;
use crate::server::{self, Server};
use crate::text::format_size;

/// The time between SIGTERM and SIGKILL for the `--run` command. The volume is served meanwhile.
const TERMINATION_TIMEOUT: Duration = Duration::from_secs(2);
const PARENT_POLL_INTERVAL: Duration = Duration::from_millis(200);

/// The parameters of [`serve_volume`].
pub struct ServeOptions<'a> {
    /// The file, block device or NBD URI.
    pub image: &'a Path,
    /// The size and the parameters of the volume to create if `image` does not exist.
    pub create: Option<(u64, CreateOptions)>,
    /// The Unix socket for NBD. The default is in the runtime directory.
    pub socket: Option<&'a Path>,
    /// The group that may use `socket` too.
    pub socket_group: Option<&'a str>,
    /// The TCP address, instead of a Unix socket.
    pub tcp_address: Option<&'a str>,
    /// The directory with the TLS certificates.
    pub tls_certificates: Option<&'a Path>,
    /// Allow TCP without TLS.
    pub allow_insecure: bool,
    /// An additional control socket.
    pub control_socket: Option<&'a Path>,
    /// Reject writes.
    pub read_only: bool,
    /// A shell command to run. The server stops when it exits.
    pub command: Option<&'a OsStr>,
    /// Whether the image is a LUKS volume.
    pub luks: LuksOptions,
    /// The key and the counter.
    pub open: OpenOptions,
}

/// How clients reach a server that has started.
pub struct ServerAddress<'a> {
    /// The absolute path or the URI of the image.
    pub image: &'a Path,
    /// The NBD URI.
    pub uri: String,
    /// The `nbd-client` command that connects the kernel.
    pub nbd_client_command: String,
}

/// Serves until a stop signal or request. Returns the exit status of `options.command`, or success.
///
/// `announce` is called once the server listens, unless it runs a command or was socket-activated.
/// The process must have only one thread.
pub fn serve_volume(
    options: &ServeOptions,
    announce: impl FnOnce(&ServerAddress) -> Result<()>,
) -> Result<ExitCode> {
    let passed_socket = activation::take_passed_socket()?;
    let activator_pid = passed_socket.is_some().then(parent_id);
    let endpoint = select_endpoint(options, passed_socket.map(Endpoint::from))?;
    if let Some(path) = options.control_socket {
        socket::check_socket_path(&file::make_absolute(path)?)?;
    }
    let backend = open_or_create_backend(options)?;
    server::run_server(backend, endpoint, options.control_socket, async |server| {
        systemd::notify_ready();
        match (options.command, activator_pid) {
            (Some(command), _) => return run_shell_command(server, command).await,
            (None, Some(pid)) => wait_for_stop_or_parent_exit(server, pid).await,
            (None, None) => {
                announce(&describe_address(server)?)?;
                server.wait_for_stop().await;
            }
        }
        Ok(ExitCode::SUCCESS)
    })
}

/// Opens a LUKS volume if `luks.enabled`, and otherwise a Sluicebox volume. It never falls back to
/// the other format.
pub(super) fn open_backend(
    path: &Path,
    writable: bool,
    luks: &LuksOptions,
    options: &OpenOptions,
) -> Result<Arc<dyn VolumeBackend>> {
    if !luks.enabled {
        return match luks.header {
            Some(_) => Err(Error::failure("--header is only for LUKS").with_hint("add --luks")),
            None => Ok(Arc::new(options.open(path, writable)?)),
        };
    }
    let image = ImageFile::open(path, writable)?;
    let storage = image.lock_storage()?;
    let locked = LockedLuks::read(image, storage, luks.header.as_deref(), options.ui)?;
    options.check_uuid(locked.header.uuid)?;
    let volume = locked.unlock(options.key_file.as_deref(), options.ui)?;
    options.ui.show_warning(format_args!(
        "{LUKS_WARNING}: changed or restored sectors go unnoticed; `sluicebox import` makes a volume that has both"
    ));
    Ok(Arc::new(volume))
}

fn open_or_create_backend(options: &ServeOptions) -> Result<Arc<dyn VolumeBackend>> {
    let ServeOptions { image, open, .. } = options;
    let Some((size, create_options)) = options.create.filter(|_| image::is_missing(image)) else {
        return open_backend(image, !options.read_only, &options.luks, open);
    };
    let open_volume = create::create_empty_volume(image, Some(size), &create_options, open)?;
    let status = open_volume.get_status();
    let (name, size) = (image.display(), format_size(status.size));
    open.ui
        .show_info(format_args!("Created {name}: {size}, {}, UUID {}", status.cipher, status.uuid));
    if let Some(path) = status.counter_path {
        open.ui.show_info(format_args!("Its counter is {path}"));
    }
    Ok(Arc::new(open_volume))
}

fn select_endpoint(options: &ServeOptions, passed: Option<Endpoint>) -> Result<Endpoint> {
    let endpoint = match (passed, options.tcp_address, options.socket) {
        (Some(passed), None, None) => passed,
        (Some(_), ..) => {
            return Err(Error::failure("a socket was passed, and another is named")
                .with_hint("with socket activation, leave out --socket and --listen"));
        }
        (None, Some(address), _) => Endpoint::bind_tcp(address)?,
        (None, None, Some(path)) => Endpoint::from_socket_path(path, options.socket_group)?,
        (None, None, None) => Endpoint::Default,
    };
    if let Some(certificates) = options.tls_certificates {
        return endpoint.with_tls(certificates, options.open.ui);
    }
    if matches!(endpoint, Endpoint::Tcp(_)) && !options.allow_insecure {
        return Err(Error::failure(
            "NBD over TCP carries plaintext and has no authentication: even on loopback, any user could read and write the volume",
        )
        .with_hint("add --tls-certificates DIR, or use a Unix socket; --insecure accepts the risk"));
    }
    Ok(endpoint)
}

fn describe_address(server: &Server) -> Result<ServerAddress<'_>> {
    let (backend, address) = (&server.state.backend, &server.state.address);
    let (_, size) = backend.resolve_export("")?;
    let block_size = backend.sector_size().unwrap_or(nbd_device::select_block_size(size));
    Ok(ServerAddress {
        image: &backend.image().path,
        uri: address.format_uri(),
        nbd_client_command: address.format_nbd_client_command(block_size),
    })
}

/// Also returns once the process `parent_pid` has exited and no client is connected. An `nbdcopy`
/// that fails does not stop the server that it activated, which would keep the volume locked.
async fn wait_for_stop_or_parent_exit(server: &mut Server, parent_pid: u32) {
    // `PR_SET_PDEATHSIG` would also fire when only the thread that forked has exited.
    while tokio::time::timeout(PARENT_POLL_INTERVAL, server.wait_for_stop()).await.is_err() {
        if parent_id() != parent_pid && server.state.nbd.connection_count() == 0 {
            return;
        }
    }
}

async fn run_shell_command(server: &mut Server, command: &OsStr) -> Result<ExitCode> {
    let address = &server.state.address;
    let mut shell = Command::new("/bin/sh");
    shell.arg("-c").arg(command).env_remove("NOTIFY_SOCKET").kill_on_drop(true);
    shell
        .env("uri", address.format_uri())
        .env("unixsocket", address.socket().unwrap_or("".as_ref()));
    let mut child =
        process::spawn_without_io_flusher(|| shell.spawn()).context("cannot run /bin/sh")?;

    let status = tokio::select! {
        status = child.wait() => status,
        _ = server.wait_for_stop() => {
            if let Some(pid) = child.id() {
                signals::terminate_process(pid);
            }
            if tokio::time::timeout(TERMINATION_TIMEOUT, child.wait()).await.is_err() {
                let _ = child.start_kill();
            }
            child.wait().await
        }
    };
    status.map(process::convert_exit_status).context("cannot wait for the command")
}
