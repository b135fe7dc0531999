//! Readiness notification, and the transient scope of a background server.

use std::ffi::OsStr;
use std::os::linux::net::SocketAddrExt;
use std::os::unix::ffi::OsStrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram};
use std::path::{Path, PathBuf};
use std::process::{self, Command};
use std::time::Duration;
use std::{env, fs, io};

use super::command::run_command;
use crate::error::Result;

/// Longer than systemd's default of 90 s, after which it kills a hung service that uses the mount.
const NETWORK_STOP_TIMEOUT: Duration = Duration::from_mins(5);
const NETWORK_TARGETS: [&str; 3] = ["network.target", "network-online.target", "nss-lookup.target"];

/// Whether systemd is the service manager, as `sd_booted(3)` tests it.
pub fn is_running() -> bool {
    Path::new("/run/systemd/system").is_dir()
}

/// Lets the units that wait for this one start. Outside a `Type=notify` service it does nothing.
pub fn notify_ready() {
    if let Some(socket) = env::var_os("NOTIFY_SOCKET")
        && let Err(error) = send_notification(&socket, b"READY=1\n")
    {
        tracing::warn!("cannot notify systemd that the server is ready: {error}");
    }
}

/// `socket` is a path, or `@` and an abstract name. The sd-notify crate takes only a path.
fn send_notification(socket: &OsStr, message: &[u8]) -> io::Result<()> {
    let address = match socket.as_bytes().strip_prefix(b"@") {
        Some(name) => SocketAddr::from_abstract_name(name)?,
        None => SocketAddr::from_pathname(socket)?,
    };
    UnixDatagram::unbound()?.send_to_addr(message, &address).map(drop)
}

/// Moves this process out of the login session, into a scope of its own.
///
/// At shutdown the scope is sent SIGTERM but never SIGKILL. The file systems that hold `files`, and
/// the network if `is_remote` or one of them needs it, stay until the scope has ended. Without
/// systemd there is nothing to do.
pub fn leave_session(files: &[PathBuf], is_remote: bool) -> Result<()> {
    if !is_running() {
        return Ok(());
    }
    let pid = process::id().to_string();
    let mount_paths: Vec<_> = files.iter().filter_map(|file| resolve_mount_path(file)).collect();
    let mut properties = vec![
        format_property("Description", "s", &["Sluicebox volume"]),
        format_property("PIDs", "au", &[&pid]),
        format_property("SendSIGKILL", "b", &["false"]),
        format_property("RequiresMountsFor", "as", &mount_paths),
    ];
    if is_remote || files.iter().any(|file| is_on_network_file_system(file)) {
        let timeout = NETWORK_STOP_TIMEOUT.as_micros().to_string();
        properties.push(format_property("After", "as", &NETWORK_TARGETS));
        properties.push(format_property("TimeoutStopUSec", "t", &[timeout]));
    }
    let mut busctl = Command::new("busctl");
    busctl
        .args(["call", "org.freedesktop.systemd1", "/org/freedesktop/systemd1"])
        .args(["org.freedesktop.systemd1.Manager", "StartTransientUnit", "ssa(sv)a(sa(sv))"])
        // The dependencies are for stopping. The start must not wait for them during a boot.
        .args([&format!("sluicebox-{pid}.scope"), "ignore-dependencies"])
        .arg(properties.len().to_string())
        .args(properties.concat())
        .arg("0");
    run_command(&mut busctl).map(drop)
}

/// The arguments by which busctl takes a property. An array starts with its length.
fn format_property(name: &str, signature: &str, values: &[impl AsRef<str>]) -> Vec<String> {
    let length = signature.starts_with('a').then(|| values.len().to_string());
    let values = values.iter().map(|value| value.as_ref().to_owned());
    [name, signature].map(str::to_owned).into_iter().chain(length).chain(values).collect()
}

/// The longest prefix of the real path of `file` that D-Bus can carry. systemd follows no symbolic
/// link, and refuses `..`.
fn resolve_mount_path(file: &Path) -> Option<String> {
    let real_path = file.ancestors().find_map(|path| fs::canonicalize(path).ok())?;
    real_path.ancestors().find_map(Path::to_str).map(str::to_owned)
}

fn is_on_network_file_system(file: &Path) -> bool {
    // From linux/magic.h.
    const NFS: u32 = 0x6969;
    const CIFS: u32 = 0xFF53_4D42;
    const SMB2: u32 = 0xFE53_4D42;
    const CEPH: u32 = 0x00C3_6400;
    rustix::fs::statfs(file)
        .is_ok_and(|statistics| matches!(statistics.f_type as u32, NFS | CIFS | SMB2 | CEPH))
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn a_mount_path_is_canonical_and_utf_8() {
        let directory = tempfile::tempdir().unwrap();
        let store = fs::canonicalize(&directory).unwrap().join("store");
        let link = directory.path().join("link");
        fs::create_dir_all(store.join(OsStr::from_bytes(b"\xff"))).unwrap();
        symlink(&store, &link).unwrap();
        for name in [&b"../store"[..], b"\xff", b"missing.sock"] {
            let resolved = resolve_mount_path(&link.join(OsStr::from_bytes(name)));
            assert_eq!(resolved.as_deref(), store.to_str());
        }
    }
}
