//! NBD URIs, as specified by `doc/uri.md` of the NBD project, with libnbd's `tls-certificates`.
//!
//! Spaces and non-ASCII characters are also accepted unescaped, because users type paths literally.

use std::ffi::{OsStr, OsString};
use std::fmt;
use std::os::unix::ffi::{OsStrExt, OsStringExt};
use std::path::{self, Path, PathBuf};
use std::str::FromStr;
use std::time::Duration;

use percent_encoding::{AsciiSet, NON_ALPHANUMERIC, percent_decode_str, percent_encode};

use crate::protocol::constants::MAX_STRING_BYTES;

const DEFAULT_PORT: u16 = 10809;
/// Long enough for a storage host to reboot.
const DEFAULT_TIMEOUT: Duration = Duration::from_secs(120);
const MAX_TIMEOUT_SECONDS: u64 = 86_400;

/// The bytes to percent-encode in a path or a query: all except `/` and RFC 3986's unreserved characters.
pub const URI_ESCAPE_SET: &AsciiSet =
    &NON_ALPHANUMERIC.remove(b'-').remove(b'.').remove(b'_').remove(b'~').remove(b'/');

/// The address of an export, and the options for connecting to it. Its paths are absolute.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct Uri {
    pub(super) address: Address,
    pub(super) export: String,
    pub(super) tls: Option<TlsOptions>,
    /// How long a call waits for a server that is unreachable, or that fails every request.
    pub(super) timeout: Duration,
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) enum Address {
    Tcp(String, u16),
    Unix(PathBuf),
}

#[derive(Clone, Debug, PartialEq, Eq)]
pub(super) struct TlsOptions {
    pub certificate_directory: PathBuf,
    /// The name for which the server's certificate must be valid.
    pub hostname: String,
}

/// Why a URI cannot be parsed.
#[derive(Clone, Debug, PartialEq, Eq, thiserror::Error)]
#[error("{0}")]
pub struct InvalidUri(String);

fn reject_uri<T>(cause: impl Into<String>) -> Result<T, InvalidUri> {
    Err(InvalidUri(cause.into()))
}

impl Uri {
    /// Whether `text` has an NBD scheme, and so is a URI, valid or not, instead of a path.
    pub fn is_nbd_uri(text: &OsStr) -> bool {
        let text = text.to_string_lossy().to_ascii_lowercase();
        text.split_once(":/").is_some_and(|(scheme, _)| {
            matches!(scheme.split('+').next(), Some("nbd" | "nbds")) && !scheme.contains('/')
        })
    }

    /// A canonical URI for the export, without the TLS and timeout options.
    pub fn identity(&self) -> String {
        let address = match &self.address {
            // Resolves only the parent: the socket does not exist while its server restarts.
            Address::Unix(path) => Address::Unix(
                (path.parent().and_then(|parent| parent.canonicalize().ok()))
                    .zip(path.file_name())
                    .map_or_else(|| path.clone(), |(parent, name)| parent.join(name)),
            ),
            tcp => tcp.clone(),
        };
        Self { address, export: self.export.clone(), tls: None, timeout: DEFAULT_TIMEOUT }
            .to_string()
    }
}

impl FromStr for Uri {
    type Err = InvalidUri;

    fn from_str(text: &str) -> Result<Self, InvalidUri> {
        let Some((scheme, rest)) = text.split_once("://") else {
            return reject_uri("its scheme must be followed by ://");
        };
        let (uses_tls, is_unix) = match scheme.to_ascii_lowercase().as_str() {
            "nbd" => (false, false),
            "nbds" => (true, false),
            "nbd+unix" => (false, true),
            "nbds+unix" => (true, true),
            _ => {
                return reject_uri(format!(
                    "its scheme is {scheme:?}, expected nbd, nbds, nbd+unix or nbds+unix"
                ));
            }
        };
        let (rest, query) = rest.split_once('?').unwrap_or((rest, ""));
        let (authority, export) = rest.split_once('/').unwrap_or((rest, ""));
        let query = Query::parse(query)?;

        let address = match (is_unix, query.socket) {
            (true, Some(socket)) if authority.is_empty() => Address::Unix(socket),
            (true, _) => {
                return reject_uri("a Unix socket is named as in nbd+unix:///?socket=PATH");
            }
            (false, Some(_)) => return reject_uri("socket= requires the scheme nbd+unix"),
            (false, None) => parse_tcp_address(authority)?,
        };
        let tls = match (uses_tls, query.certificate_directory, query.hostname) {
            (false, None, None) => None,
            (false, ..) => return reject_uri("TLS needs the scheme nbds or nbds+unix"),
            (true, None, _) => {
                return reject_uri(
                    "TLS needs tls-certificates=DIRECTORY, which contains ca-cert.pem",
                );
            }
            (true, Some(certificate_directory), hostname) => Some(TlsOptions {
                certificate_directory,
                hostname: hostname.unwrap_or(address.host().into()),
            }),
        };
        let export = decode_text(export)?;
        Ok(Self { address, export, tls, timeout: query.timeout.unwrap_or(DEFAULT_TIMEOUT) })
    }
}

impl Address {
    fn host(&self) -> &str {
        match self {
            Self::Tcp(host, _) => host,
            Self::Unix(_) => "localhost",
        }
    }
}

fn parse_tcp_address(authority: &str) -> Result<Address, InvalidUri> {
    let (host, port) = match authority.rsplit_once(':') {
        Some((host, port)) if !authority.ends_with(']') => (host, port.parse().ok()),
        _ => (authority, Some(DEFAULT_PORT)),
    };
    let is_valid_hostname = |host: &&str| {
        !host.is_empty()
            && host
                .chars()
                .all(|character| character.is_ascii_alphanumeric() || "-._".contains(character))
    };
    let host = match host.strip_prefix('[').and_then(|host| host.strip_suffix(']')) {
        Some(literal) => literal.parse::<std::net::Ipv6Addr>().ok().map(|ip| ip.to_string()),
        None => Some(host).filter(is_valid_hostname).map(str::to_ascii_lowercase),
    };
    match (host, port) {
        (None, _) => {
            reject_uri("it needs a host, as in nbd://HOST, nbd://HOST:PORT or nbd://[IPV6]")
        }
        (_, None | Some(0)) => reject_uri("its port must be a number from 1 to 65535"),
        (Some(host), Some(port)) => Ok(Address::Tcp(host, port)),
    }
}

#[derive(Default)]
struct Query {
    socket: Option<PathBuf>,
    certificate_directory: Option<PathBuf>,
    hostname: Option<String>,
    timeout: Option<Duration>,
}

impl Query {
    fn parse(text: &str) -> Result<Self, InvalidUri> {
        let mut query = Self::default();
        for parameter in text.split('&').filter(|parameter| !parameter.is_empty()) {
            match parameter.split_once('=').unwrap_or((parameter, "")) {
                (name, "") => return reject_uri(format!("its parameter {name:?} has no value")),
                ("socket", path) => query.socket = Some(decode_path(path)?),
                ("tls-certificates", path) => {
                    query.certificate_directory = Some(decode_path(path)?)
                }
                ("tls-hostname", name) => query.hostname = Some(decode_text(name)?),
                ("tls-type", "x509") | ("tls-verify-peer", "1" | "true") => {}
                ("tls-type" | "tls-verify-peer" | "tls-psk-file", _) => {
                    return reject_uri(
                        "TLS works only with certificates, which are always verified",
                    );
                }
                ("x-timeout", seconds) => match seconds.parse() {
                    Ok(seconds @ 1..=MAX_TIMEOUT_SECONDS) => {
                        query.timeout = Some(Duration::from_secs(seconds));
                    }
                    _ => {
                        return reject_uri(format!(
                            "x-timeout is {seconds:?}, expected 1 to {MAX_TIMEOUT_SECONDS} seconds"
                        ));
                    }
                },
                (name, _) => {
                    return reject_uri(format!(
                        "its parameter {name:?} is unknown, expected socket, tls-certificates, tls-hostname or x-timeout"
                    ));
                }
            }
        }
        Ok(query)
    }
}

fn decode_text(text: &str) -> Result<String, InvalidUri> {
    match percent_decode_str(text).decode_utf8() {
        Ok(text) if text.len() <= MAX_STRING_BYTES && !text.contains('\0') => Ok(text.into_owned()),
        _ => reject_uri(format!(
            "a name must be at most {MAX_STRING_BYTES} bytes of UTF-8, without NUL"
        )),
    }
}

fn decode_path(text: &str) -> Result<PathBuf, InvalidUri> {
    let bytes: Vec<u8> = percent_decode_str(text).collect();
    if bytes.contains(&0) {
        return reject_uri("a path cannot contain NUL, and abstract sockets are not supported");
    }
    path::absolute(OsString::from_vec(bytes)).or_else(|error| reject_uri(error.to_string()))
}

impl fmt::Display for Uri {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        let encode_text = |text: &str| percent_encode(text.as_bytes(), URI_ESCAPE_SET).to_string();
        let encode_path =
            |path: &Path| percent_encode(path.as_os_str().as_bytes(), URI_ESCAPE_SET).to_string();
        let mut query = Vec::new();
        formatter.write_str(if self.tls.is_some() { "nbds" } else { "nbd" })?;
        match &self.address {
            Address::Tcp(host, port) if host.contains(':') => {
                write!(formatter, "://[{host}]:{port}")?
            }
            Address::Tcp(host, port) => write!(formatter, "://{host}:{port}")?,
            Address::Unix(socket) => {
                formatter.write_str("+unix://")?;
                query.push(format!("socket={}", encode_path(socket)));
            }
        }
        if let Some(TlsOptions { certificate_directory, hostname }) = &self.tls {
            query.push(format!("tls-certificates={}", encode_path(certificate_directory)));
            if hostname != self.address.host() {
                query.push(format!("tls-hostname={}", encode_text(hostname)));
            }
        }
        if self.timeout != DEFAULT_TIMEOUT {
            query.push(format!("x-timeout={}", self.timeout.as_secs()));
        }
        let separator = if query.is_empty() { "" } else { "?" };
        write!(formatter, "/{}{separator}{}", encode_text(&self.export), query.join("&"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn equivalent_uris_have_one_normal_form_that_round_trips() {
        for (input, normalized) in [
            ("NBD://Example.COM", "nbd://example.com:10809/"),
            ("nbd://[0::1]/a b", "nbd://[::1]:10809/a%20b"),
            ("nbd://[::1]:7//disk?x-timeout=5", "nbd://[::1]:7//disk?x-timeout=5"),
            ("nbd+unix://?socket=/é a%26", "nbd+unix:///?socket=/%C3%A9%20a%26"),
            (
                "nbds://a:1/b?tls-hostname=c&tls-certificates=/d&tls-verify-peer=1",
                "nbds://a:1/b?tls-certificates=/d&tls-hostname=c",
            ),
        ] {
            assert!(Uri::is_nbd_uri(input.as_ref()));
            let uri: Uri = input.parse().unwrap();
            assert_eq!(uri.to_string(), normalized);
            assert_eq!(normalized.parse(), Ok(uri));
        }
    }

    #[test]
    fn an_invalid_uri_is_not_a_path_and_its_error_names_the_cause() {
        for (input, cause) in [
            ("nbd:/host", "://"),
            ("nbd+vsock://1", "scheme"),
            ("nbd://", "host"),
            ("nbd://::1", "host"),
            ("nbd://alice@host", "host"),
            ("nbd://host:65536", "port"),
            ("nbd+unix:///run/nbd.sock", "socket=PATH"),
            ("nbd://host?socket=a", "nbd+unix"),
            ("nbd://host?tls-certificates=a", "nbds"),
            ("nbds://host", "tls-certificates"),
            ("nbds://host?tls-certificates=a&tls-verify-peer=0", "always verified"),
            ("nbd://host?sokcet=a", "sokcet"),
            ("nbd://host?x-timeout=0", "seconds"),
            ("nbd://host/%ff", "UTF-8"),
        ] {
            assert!(Uri::is_nbd_uri(input.as_ref()), "{input}");
            assert!(input.parse::<Uri>().unwrap_err().0.contains(cause), "{input}");
        }
        for path in ["nbd", "nbd.img", "./nbd://a", "nbd+a/b:/c", "/dev/nbd0"] {
            assert!(!Uri::is_nbd_uri(path.as_ref()), "{path}");
        }
    }
}
