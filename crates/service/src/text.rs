//! Formats sizes, times, paths and URIs for messages and reports.

use std::os::unix::ffi::OsStrExt;
use std::path::Path;
use std::time::{Duration, UNIX_EPOCH};

use indicatif::HumanBytes;
use percent_encoding::{AsciiSet, percent_encode};
use sluicebox_nbd::client::URI_ESCAPE_SET;

/// 9999-12-31T23:59:59Z, the latest time that RFC 3339 can represent.
const MAX_UNIX_SECONDS: u64 = 253_402_300_799;

/// Formats `bytes` with a binary unit and exactly, as in `1.00 KiB (1024 bytes)`.
pub fn format_size(bytes: u64) -> String {
    if bytes < 1024 {
        return format!("{bytes} bytes");
    }
    format!("{} ({bytes} bytes)", HumanBytes(bytes))
}

/// Formats `unix_seconds` in RFC 3339. The value may come from an untrusted header, so it is clamped.
pub fn format_time(unix_seconds: u64) -> String {
    let time = UNIX_EPOCH + Duration::from_secs(unix_seconds.min(MAX_UNIX_SECONDS));
    humantime::format_rfc3339_seconds(time).to_string()
}

/// Quotes `path` as one word of a shell command.
pub(crate) fn quote_for_shell(path: &Path) -> String {
    let path = path.to_string_lossy();
    // Quoting fails only for a NUL, which no path contains.
    shlex::try_quote(&path).unwrap_or_default().into_owned()
}

/// Percent-encodes `path` as the value of a URI's query parameter.
pub(crate) fn encode_query_value(path: &Path) -> String {
    percent_encode(path.as_os_str().as_bytes(), URI_ESCAPE_SET).to_string()
}

/// The NBD URI of the default export on the Unix socket `socket`.
pub(crate) fn format_unix_uri(socket: &Path) -> String {
    format!("nbd+unix:///?socket={}", encode_query_value(socket))
}

/// The NBD URI of the export `name`, given the `uri` of the server's default export.
pub fn format_export_uri(uri: &str, name: &str) -> String {
    const ESCAPED_IN_PATH: &AsciiSet = &URI_ESCAPE_SET.add(b'/');
    let (server, query) = uri.split_at(uri.find("/?").unwrap_or(uri.len()));
    let name = percent_encode(name.as_bytes(), ESCAPED_IN_PATH);
    format!("{server}/{name}{}", query.trim_start_matches('/'))
}

#[cfg(test)]
mod tests {
    use std::process::Command;

    use super::*;

    #[test]
    fn any_time_can_be_formatted() {
        assert_eq!(format_time(86_400), "1970-01-02T00:00:00Z");
        assert_eq!(format_time(u64::MAX), "9999-12-31T23:59:59Z");
    }

    #[test]
    fn a_shell_parses_a_quoted_path_unchanged() {
        for path in ["/a/b.sock", "my disk", "it's", "$(false)`false`", "a\\b\"c;*", "é ü!", "~"]
        {
            let script = format!("printf %s {}", quote_for_shell(Path::new(path)));
            let output = Command::new("sh").args(["-c", &script]).output().unwrap();
            assert_eq!(output.stdout, path.as_bytes(), "{script}");
        }
    }

    #[test]
    fn a_socket_path_is_escaped_in_its_uri() {
        let format = |path| format_unix_uri(Path::new(path));
        assert_eq!(format("/run/a-b.sock"), "nbd+unix:///?socket=/run/a-b.sock");
        assert_eq!(format("/é a&b=c#d+e%"), "nbd+unix:///?socket=/%C3%A9%20a%26b%3Dc%23d%2Be%25");
    }

    #[test]
    fn an_export_name_is_escaped_in_its_uri() {
        let uri = format_export_uri("nbd+unix:///?socket=/a", "b?c/é");
        assert_eq!(uri, "nbd+unix:///b%3Fc%2F%C3%A9?socket=/a");
        assert_eq!(format_export_uri("nbd://[::1]:10809", "a b"), "nbd://[::1]:10809/a%20b");
    }
}
