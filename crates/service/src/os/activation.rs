//! Socket activation: a listening socket that systemd or libnbd passes to this process.

use std::fs;
use std::net::TcpListener;
use std::os::unix::fs::MetadataExt;
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

use listenfd::ListenFd;
use rustix::net::sockopt::socket_acceptconn;

use crate::error::{Context, Error, Result};

pub enum PassedSocket {
    Unix { listener: UnixListener, path: PathBuf },
    Tcp(TcpListener),
}

/// Takes ownership of the passed socket, if there is one. This changes the environment, so it must
/// run before the process has a second thread.
pub fn take_passed_socket() -> Result<Option<PassedSocket>> {
    let mut sockets = ListenFd::from_env();
    let build_error = |message: &str| {
        Error::failure(message).with_hint("give the socket unit one ListenStream=, and Accept=no")
    };
    match sockets.len() {
        0 => return Ok(None),
        1 => {}
        count => return Err(build_error(&format!("{count} sockets were passed, not one"))),
    }
    let socket = if let Ok(Some(listener)) = sockets.take_unix_listener(0) {
        (socket_acceptconn(&listener) == Ok(true)).then(|| check_private(listener)).transpose()?
    } else if let Ok(Some(listener)) = sockets.take_tcp_listener(0) {
        (socket_acceptconn(&listener) == Ok(true)).then_some(PassedSocket::Tcp(listener))
    } else {
        None
    };
    socket
        .map(Some)
        .ok_or_else(|| build_error("the passed descriptor is not a listening Unix or TCP socket"))
}

/// Rejects a socket that every user can connect to, which is the default of a socket unit. NBD has
/// no authentication.
fn check_private(listener: UnixListener) -> Result<PassedSocket> {
    let address = listener.local_addr().context("cannot examine the socket that was passed")?;
    match address.as_pathname() {
        Some(path) if !is_world_accessible(path) => {
            Ok(PassedSocket::Unix { listener, path: path.to_owned() })
        }
        _ => Err(Error::failure(
            "any user could read and write the volume through the socket that was passed",
        )
        .with_hint("give it a path, and SocketMode=0600, or 0660 with a SocketGroup=")),
    }
}

fn is_world_accessible(socket: &Path) -> bool {
    let has_mode =
        |bit, path: &Path| fs::metadata(path).is_ok_and(|metadata| metadata.mode() & bit != 0);
    fs::canonicalize(socket).is_ok_and(|socket| {
        has_mode(0o002, &socket) && socket.ancestors().skip(1).all(|path| has_mode(0o001, path))
    })
}
