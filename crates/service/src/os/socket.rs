//! Unix sockets that are created with mode 0600, and unlinked on drop.

use std::fs::{self, Permissions};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileTypeExt, PermissionsExt, lchown};
use std::os::unix::net::{UnixListener, UnixStream};
use std::path::{Path, PathBuf};

use rustix::event::{PollFd, PollFlags, Timespec, poll};
use rustix::fs::{Mode, fchmod};
use rustix::net::{self, AddressFamily, SocketAddrUnix, SocketFlags, SocketType};
use uuid::Uuid;

use super::directories::OwnedPath;
use super::file::{self, format_identity};
use crate::error::{Context, Error, ErrorCode, Result};

/// `sun_path` has 108 bytes, and clients end it with a NUL.
const MAX_PATH_LENGTH: usize = 107;
/// Read-only servers share an image, and copies of a volume a UUID.
const MAX_SERVERS_PER_NAME: u32 = 64;

pub struct BoundSocket {
    pub listener: UnixListener,
    pub file: SocketFile,
}

/// A socket's directory entry. It is unlinked on drop, unless another server has replaced it.
pub struct SocketFile {
    path: PathBuf,
    identity: String,
}

impl SocketFile {
    pub fn path(&self) -> &Path {
        &self.path
    }
}

impl Drop for SocketFile {
    fn drop(&mut self) {
        if fs::symlink_metadata(&self.path)
            .is_ok_and(|metadata| format_identity(&metadata) == self.identity)
        {
            let _ = fs::remove_file(&self.path);
        }
    }
}

/// Fails unless a socket can be bound at the absolute `path`. Returns whether a stale socket is
/// there.
pub fn check_socket_path(path: &Path) -> Result<bool> {
    let name = path.display();
    if path.as_os_str().len() > MAX_PATH_LENGTH {
        return Err(Error::failure(format!("{name} is too long for a socket"))
            .with_hint(format!("choose a path of at most {MAX_PATH_LENGTH} bytes")));
    }
    if !file::get_parent_directory(path).is_dir() {
        return Err(Error::failure(format!("the directory of the socket {name} does not exist"))
            .with_hint("create it, or choose another path"));
    }
    let Ok(metadata) = fs::symlink_metadata(path) else { return Ok(false) };
    if !metadata.file_type().is_socket() {
        return Err(Error::new(
            ErrorCode::Busy,
            format!("{name} exists already, and is not a socket"),
        )
        .with_hint("choose another path"));
    }
    match UnixStream::connect(path) {
        Err(error) if error.kind() == ErrorKind::ConnectionRefused => Ok(true),
        _ => Err(Error::new(ErrorCode::Busy, format!("another server is listening on {name}"))
            .with_hint("choose another path, or stop it; `sluicebox status` lists the servers")),
    }
}

/// Listens at `location`, with mode 0600, or 0660 for `group`. A stale socket is replaced.
pub fn bind(location: &OwnedPath, group: Option<u32>) -> Result<BoundSocket> {
    let path = &location.path;
    let action = format!("cannot listen on {}", path.display());
    location.account.run_as(|| {
        if check_socket_path(path)? {
            fs::remove_file(path).context(&action)?;
        }
        let bound = listen(path).map_err(|error| {
            let code = if error.kind() == ErrorKind::AddrInUse {
                ErrorCode::Busy
            } else {
                ErrorCode::Failure
            };
            Error::new(code, error).with_context(&action)
        })?;
        if let Some(group) = group {
            let shared = lchown(path, None, Some(group))
                .and_then(|()| fs::set_permissions(path, Permissions::from_mode(0o660)));
            shared
                .context(format_args!("cannot give {} to its group", path.display()))
                .map_err(|error| error.with_hint("you must be a member of that group"))?;
        }
        Ok(bound)
    })
}

/// Listens in `directory` under a short name that is derived from `uuid`.
pub fn bind_for_volume(directory: &OwnedPath, uuid: Uuid, extension: &str) -> Result<BoundSocket> {
    bind_numbered(directory, &format!("{:08x}", uuid.as_fields().0), extension)
}

/// Listens at `STEM.EXTENSION` in `directory`, or at `STEM-2.EXTENSION` and so on if another server does.
pub fn bind_numbered(directory: &OwnedPath, stem: &str, extension: &str) -> Result<BoundSocket> {
    let mut result = bind(&directory.join(&format!("{stem}.{extension}")), None);
    for number in 2..=MAX_SERVERS_PER_NAME {
        if !result.as_ref().is_err_and(|error| error.code == ErrorCode::Busy) {
            break;
        }
        result = bind(&directory.join(&format!("{stem}-{number}.{extension}")), None);
    }
    result.map_err(|error| error.with_hint("set XDG_RUNTIME_DIR to a short path of your own"))
}

fn listen(path: &Path) -> io::Result<BoundSocket> {
    let socket =
        net::socket_with(AddressFamily::UNIX, SocketType::STREAM, SocketFlags::CLOEXEC, None)?;
    // On Linux the directory entry gets the mode that the socket has at `bind`.
    fchmod(&socket, Mode::RUSR | Mode::WUSR)?;
    net::bind(&socket, &SocketAddrUnix::new(path)?)?;
    net::listen(&socket, i32::MAX)?;
    let file = SocketFile {
        path: path.to_owned(),
        identity: format_identity(&fs::symlink_metadata(path)?),
    };
    Ok(BoundSocket { listener: socket.into(), file })
}

/// Whether the peer has closed `stream` in both directions. A half-close, as by `echo | socat`,
/// does not count.
pub fn has_peer_disconnected(stream: &UnixStream) -> io::Result<bool> {
    // `poll` reports POLLHUP even if no event is requested.
    let mut descriptors = [PollFd::new(stream, PollFlags::empty())];
    Ok(rustix::io::retry_on_intr(|| poll(&mut descriptors, Some(&Timespec::default())))? > 0)
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::MetadataExt;

    use super::*;

    fn create_socket_path() -> (tempfile::TempDir, OwnedPath) {
        let directory = tempfile::tempdir().unwrap();
        let location = OwnedPath::resolve(&directory.path().join("socket")).unwrap();
        (directory, location)
    }

    #[test]
    fn a_socket_is_private_and_is_removed_on_drop() {
        let (_directory, location) = create_socket_path();
        let bound = bind(&location, None).unwrap();
        assert_eq!(fs::metadata(&location.path).unwrap().mode() & 0o777, 0o600);
        drop(bound);
        assert!(!location.path.exists());
    }

    #[test]
    fn a_stale_socket_is_replaced_and_a_listening_socket_is_not() {
        let (_directory, location) = create_socket_path();
        let stale = net::socket(AddressFamily::UNIX, SocketType::STREAM, None).unwrap();
        net::bind(stale, &SocketAddrUnix::new(&location.path).unwrap()).unwrap();
        let _live = bind(&location, None).unwrap();
        assert_eq!(bind(&location, None).err().unwrap().code, ErrorCode::Busy);
        assert!(UnixStream::connect(&location.path).is_ok());
    }

    #[test]
    fn a_regular_file_is_never_replaced() {
        let (_directory, location) = create_socket_path();
        fs::write(&location.path, "notes").unwrap();
        assert_eq!(bind(&location, None).err().unwrap().code, ErrorCode::Busy);
        assert_eq!(fs::read(&location.path).unwrap(), b"notes");
    }

    #[test]
    fn two_servers_of_one_volume_get_a_socket_each() {
        let directory = tempfile::tempdir().unwrap();
        let location = OwnedPath::resolve(directory.path()).unwrap();
        let sockets = [(); 2].map(|()| bind_for_volume(&location, Uuid::max(), "sock").unwrap());
        assert!(sockets[0].file.path().ends_with("ffffffff.sock"));
        assert!(sockets[1].file.path().ends_with("ffffffff-2.sock"));
    }
}
