//! The address at which a server accepts NBD clients.

mod host;

use std::io::{self, ErrorKind};
use std::net::{SocketAddr, TcpListener};
use std::os::unix::net::UnixListener;
use std::path::{Path, PathBuf};

use sluicebox_nbd::{Listener, Tls};
use uuid::Uuid;

use crate::error::{Context, Error, ErrorCode, Result};
use crate::os::activation::PassedSocket;
use crate::os::directories::OwnedPath;
use crate::os::socket::{self, SocketFile};
use crate::os::{account, file};
use crate::text::{encode_query_value, format_unix_uri, quote_for_shell};
use crate::ui::Ui;

/// A validated address. It is created before the key prompt, so that an error is reported early.
pub enum Endpoint {
    /// A Unix socket in the runtime directory.
    Default,
    Unix {
        location: OwnedPath,
        group: Option<u32>,
    },
    /// A Unix socket from socket activation. The parent process owns its path.
    Passed {
        listener: UnixListener,
        path: PathBuf,
    },
    Tcp(TcpListener),
    Tls {
        listener: TcpListener,
        tls: Tls,
        host: String,
    },
}

impl From<PassedSocket> for Endpoint {
    fn from(socket: PassedSocket) -> Self {
        match socket {
            PassedSocket::Unix { listener, path } => Self::Passed { listener, path },
            PassedSocket::Tcp(listener) => Self::Tcp(listener),
        }
    }
}

impl Endpoint {
    pub fn from_socket_path(path: &Path, group: Option<&str>) -> Result<Self> {
        let location = OwnedPath::resolve(path)?;
        socket::check_socket_path(&location.path)?;
        Ok(Self::Unix { location, group: group.map(account::find_group_id).transpose()? })
    }

    pub fn bind_tcp(address: &str) -> Result<Self> {
        TcpListener::bind(address).map(Self::Tcp).map_err(|error| {
            let (code, hint) = match error.kind() {
                ErrorKind::AddrInUse => (ErrorCode::Busy, "choose another port"),
                _ => {
                    (ErrorCode::Failure, "give an address of this machine, such as 127.0.0.1:10809")
                }
            };
            Error::new(code, format!("cannot listen on {address}: {error}")).with_hint(hint)
        })
    }

    pub fn with_tls(self, certificates: &Path, ui: Ui) -> Result<Self> {
        let Self::Tcp(listener) = self else {
            return Err(Error::failure("TLS is for TCP; a Unix socket has its mode to protect it")
                .with_hint("add --listen ADDR:PORT, or leave out --tls-certificates"));
        };
        let tls = Tls::for_server(&file::make_absolute(certificates)?).map_err(|error| {
            Error::failure(error).with_hint("the directory needs ca-cert.pem, server-cert.pem and server-key.pem, as for qemu or nbdkit")
        })?;
        let host =
            host::select_host(&listener, &tls, ui).context("cannot select the host for the URI")?;
        Ok(Self::Tls { listener, tls, host })
    }

    pub(super) fn listen(
        self,
        runtime_directory: &OwnedPath,
        uuid: Uuid,
    ) -> Result<(Listener, Address, Option<SocketFile>)> {
        let action = "cannot listen for NBD clients";
        let into_parts = |bound: socket::BoundSocket| {
            (bound.listener, bound.file.path().to_owned(), Some(bound.file))
        };
        let (listener, path, file) = match self {
            Self::Default => into_parts(socket::bind_for_volume(runtime_directory, uuid, "sock")?),
            Self::Unix { location, group } => into_parts(socket::bind(&location, group)?),
            Self::Passed { listener, path } => (listener, path, None),
            Self::Tcp(listener) => {
                let (listener, address) = register_listener(listener).context(action)?;
                return Ok((Listener::Tcp(listener), Address::Tcp(address), None));
            }
            Self::Tls { listener, tls, host } => {
                let (listener, address) = register_listener(listener).context(action)?;
                return Ok((
                    Listener::Tls(listener, tls.clone()),
                    Address::Tls { host, port: address.port(), tls },
                    None,
                ));
            }
        };
        listener.set_nonblocking(true).context(action)?;
        Ok((Listener::Unix(listener.try_into().context(action)?), Address::Unix(path), file))
    }
}

fn register_listener(listener: TcpListener) -> io::Result<(tokio::net::TcpListener, SocketAddr)> {
    listener.set_nonblocking(true)?;
    let address = listener.local_addr()?;
    Ok((listener.try_into()?, address))
}

pub enum Address {
    Unix(PathBuf),
    Tcp(SocketAddr),
    /// `host` is a DNS name or IP address that clients verify the certificate against.
    Tls {
        host: String,
        port: u16,
        tls: Tls,
    },
}

impl Address {
    pub fn socket(&self) -> Option<&Path> {
        match self {
            Self::Unix(path) => Some(path),
            Self::Tcp(_) | Self::Tls { .. } => None,
        }
    }

    pub fn format_uri(&self) -> String {
        match self {
            Self::Unix(path) => format_unix_uri(path),
            Self::Tcp(address) => format!("nbd://{address}"),
            Self::Tls { host, port, tls } => {
                let host = if host.contains(':') { &format!("[{host}]") } else { host };
                format!(
                    "nbds://{host}:{port}/?tls-certificates={}",
                    encode_query_value(tls.directory())
                )
            }
        }
    }

    /// A command that connects the kernel to this address.
    pub fn format_nbd_client_command(&self, block_size: u32) -> String {
        let server = match self {
            Self::Unix(path) => format!("-unix {}", quote_for_shell(path)),
            Self::Tcp(address) => format!("{} {}", address.ip(), address.port()),
            Self::Tls { host, port, tls } => {
                let [ca_certificate, certificate, key] =
                    tls.client_files().map(|it| quote_for_shell(&it));
                format!(
                    "{host} {port} -cacertfile {ca_certificate} -certfile {certificate} -keyfile {key}"
                )
            }
        };
        format!("nbd-client {server} /dev/nbd0 -block-size {block_size}")
    }
}
