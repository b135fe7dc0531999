//! Finds running servers by the names of their control sockets.
//!
//! A server binds three control sockets in a runtime directory: `UUID.control`, by which it is
//! listed, and two `HASH.image` sockets, by which a command finds the server of one image without
//! contacting any other.

use std::fs::{self, DirEntry};
use std::os::unix::fs::FileTypeExt;
use std::os::unix::net::UnixStream;
use std::path::Path;

use sluicebox_control::Client;

use crate::error::{Error, ErrorCode, Result};
use crate::image::{self, remote};
use crate::os::nbd_device::NbdDevice;
use crate::os::{directories, file};
use crate::ui::Ui;

pub const CONTROL_EXTENSION: &str = "control";
pub const LOOKUP_EXTENSION: &str = "image";
/// Keeps the name as short as that of the other sockets. The handshake resolves a collision.
const LOOKUP_STEM_LENGTH: usize = 10;

/// Identifies the image whose server is searched for.
#[derive(Clone, Copy)]
pub enum ImageKey<'a> {
    /// See [`ImageFile::identity`](crate::image::ImageFile::identity).
    Identity(&'a str),
    /// The absolute path that the server opened, for an image that has been deleted or unplugged.
    Path(&'a Path),
}

impl ImageKey<'_> {
    /// The prefix of the names of the lookup sockets for this image.
    pub fn get_socket_stem(self) -> String {
        let bytes = match self {
            Self::Identity(identity) => identity.as_bytes(),
            Self::Path(path) => path.as_os_str().as_encoded_bytes(),
        };
        blake3::hash(bytes).to_hex()[..LOOKUP_STEM_LENGTH].to_owned()
    }
}

/// Connects to the servers of `volume`: an image, a `/dev/nbdN` or a control socket. Only read-only
/// servers share an image.
pub fn find_servers(volume: &Path, ui: Ui) -> Result<Vec<Client>> {
    if let Some(uri) = remote::parse_uri(volume)? {
        return Ok(connect_by_image(ImageKey::Identity(&uri.identity()), ui));
    }
    let metadata = match fs::metadata(volume) {
        Ok(metadata) => metadata,
        Err(error) => {
            let clients = connect_by_image(ImageKey::Path(&file::make_absolute(volume)?), ui);
            if clients.is_empty() {
                return Err(image::describe_open_failure(volume, false, error));
            }
            return Ok(clients);
        }
    };
    if metadata.file_type().is_socket() {
        return Ok(vec![connect_to_socket(volume)?]);
    }
    let mut clients = connect_by_image(ImageKey::Identity(&file::format_identity(&metadata)), ui);
    let real_path = fs::canonicalize(volume).unwrap_or_default();
    // Only a server knows which devices are connected to it.
    if clients.is_empty() && NbdDevice::from_path(&real_path).is_some() {
        clients = connect_to_all(ui);
        clients
            .retain(|client| client.server().devices.iter().any(|it| Path::new(it) == real_path));
    }
    Ok(clients)
}

/// Connects once to every server that has a socket in a runtime directory.
pub fn connect_to_all(ui: Ui) -> Vec<Client> {
    connect_matching("", CONTROL_EXTENSION, ui)
}

fn connect_to_socket(socket: &Path) -> Result<Client> {
    let name = socket.display();
    let stream = UnixStream::connect(socket).map_err(|error| {
        Error::new(ErrorCode::Unreadable, format!("cannot connect to {name}: {error}"))
            .with_hint("`sluicebox status` lists the running servers")
    })?;
    Client::new(stream).map_err(|error| {
        Error::from(error)
            .with_context(format_args!("{name} does not answer as a control socket"))
            .with_hint("name the image, or the control socket that `sluicebox status` lists")
    })
}

fn connect_by_image(key: ImageKey<'_>, ui: Ui) -> Vec<Client> {
    let mut clients = connect_matching(&key.get_socket_stem(), LOOKUP_EXTENSION, ui);
    clients.retain(|client| match key {
        ImageKey::Identity(identity) => client.server().image_identity == identity,
        ImageKey::Path(path) => client.server().image == path.to_string_lossy(),
    });
    clients
}

/// Connects to the sockets in the runtime directories whose names have `prefix` and `extension`.
fn connect_matching(prefix: &str, extension: &str, ui: Ui) -> Vec<Client> {
    let directories = directories::list_runtime_directories().into_iter();
    let entries = directories.flat_map(fs::read_dir).flatten().flatten();
    let has_prefix = |entry: &DirEntry| entry.file_name().to_string_lossy().starts_with(prefix);
    let sockets = entries.filter(has_prefix).map(|entry| entry.path());
    let mut clients: Vec<_> = sockets
        .filter(|path| path.extension() == Some(extension.as_ref()))
        .filter_map(|socket| try_connect(&socket, ui))
        .collect();
    clients.sort_by_key(|client| (client.server().image.clone(), client.server().control.clone()));
    clients.dedup_by(|first, second| first.server().control == second.server().control);
    clients
}

/// Ignores a stale socket, and warns if the handshake fails.
fn try_connect(socket: &Path, ui: Ui) -> Option<Client> {
    Client::new(UnixStream::connect(socket).ok()?)
        .inspect_err(|error| ui.show_warning(format_args!("{}: {error}", socket.display())))
        .ok()
}
