//! TPM addresses, in the TCTI syntax of tpm2-tools.

use std::fmt;
use std::path::{self, PathBuf};
use std::str::FromStr;

const SYNTAX_HINT: &str = "use device:/dev/tpmrm0, swtpm:path=SOCKET or swtpm:host=HOST,port=PORT";

/// The address of a TPM.
#[derive(Clone, Debug, PartialEq, Eq)]
pub enum Tcti {
    /// `device:PATH`, by default `/dev/tpmrm0`.
    Device(PathBuf),
    /// `parse_swtpm_settings:path=PATH`.
    Unix(PathBuf),
    /// `parse_swtpm_settings:host=HOST,port=PORT`, by default `localhost` and 2321.
    Tcp(String, u16),
}

impl FromStr for Tcti {
    type Err = String;

    fn from_str(text: &str) -> Result<Self, String> {
        let text = text.trim();
        if text.starts_with('/') {
            return to_absolute_path(text).map(Self::Device);
        }
        let (kind, settings) = text.split_once(':').unwrap_or((text, ""));
        match kind.to_ascii_lowercase().as_str() {
            "device" if settings.is_empty() => Ok(Self::Device("/dev/tpmrm0".into())),
            "device" => to_absolute_path(settings).map(Self::Device),
            "swtpm" => parse_swtpm_settings(settings),
            _ => Err(format!("{kind:?} is not a supported kind of TPM; {SYNTAX_HINT}")),
        }
    }
}

fn parse_swtpm_settings(settings: &str) -> Result<Tcti, String> {
    let (mut path, mut host, mut port) = (None, None, None);
    for setting in settings.split(',').filter(|setting| !setting.is_empty()) {
        let unknown = || format!("{setting:?} is not a setting of swtpm; {SYNTAX_HINT}");
        let (name, value) = setting.split_once('=').ok_or_else(unknown)?;
        let slot = match name.trim().to_ascii_lowercase().as_str() {
            "path" => &mut path,
            "host" => &mut host,
            "port" => &mut port,
            _ => return Err(unknown()),
        };
        if value.is_empty() || slot.replace(value).is_some() {
            return Err(format!("{name} needs exactly one value"));
        }
    }
    match (path, host, port.unwrap_or("2321")) {
        (Some(path), None, _) if port.is_none() => to_absolute_path(path).map(Tcti::Unix),
        (Some(_), ..) => Err("give either path, or host and port".into()),
        (None, host, port) => {
            let port = port.trim().parse().map_err(|_| format!("{port:?} is not a port number"))?;
            Ok(Tcti::Tcp(host.unwrap_or("localhost").trim().into(), port))
        }
    }
}

/// Each pin update reconnects, and the server may have changed its working directory by then.
fn to_absolute_path(path: &str) -> Result<PathBuf, String> {
    path::absolute(path).map_err(|error| format!("{path}: {error}"))
}

impl fmt::Display for Tcti {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Device(path) => write!(f, "device:{}", path.display()),
            Self::Unix(path) => write!(f, "swtpm:path={}", path.display()),
            Self::Tcp(host, port) => write!(f, "swtpm:host={host},port={port}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn valid_addresses_are_parsed() {
        for (input, expected) in [
            ("device", "device:/dev/tpmrm0"),
            ("/dev/tpm0", "device:/dev/tpm0"),
            (" Device:/dev/tpmrm1\r\n", "device:/dev/tpmrm1"),
            ("swtpm", "swtpm:host=localhost,port=2321"),
            ("SWTPM:Port=7, host=::1", "swtpm:host=::1,port=7"),
            ("swtpm:path=/run/mon é=tpm", "swtpm:path=/run/mon é=tpm"),
        ] {
            assert_eq!(input.parse::<Tcti>().unwrap().to_string(), expected);
        }
    }

    #[test]
    fn a_parse_error_names_the_invalid_part() {
        for (input, expected_text) in [
            ("", "device:/dev/tpmrm0"),
            ("tabrmd", "tabrmd"),
            ("swtpm:/run/tpm", "path=SOCKET"),
            ("swtpm:prot=1", "prot"),
            ("swtpm:port=70000", "70000"),
            ("swtpm:port=1,port=2", "one value"),
            ("swtpm:path=", "one value"),
            ("swtpm:path=/a,port=1", "either"),
        ] {
            let message = input.parse::<Tcti>().unwrap_err();
            assert!(message.contains(expected_text), "{input}: {message}");
        }
    }
}
