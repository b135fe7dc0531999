//! Standard output. A command whose output was not delivered does not exit with status 0.

use std::fmt::Display;
use std::io::{self, ErrorKind, Write};
use std::sync::atomic::{AtomicBool, Ordering};

use rustix::fs::FileType;
use rustix::io::Errno;
use serde::Serialize;
use sluicebox_service::{Context, Result};

const WRITE_FAILED: &str = "cannot write to standard output";

static IS_PIPE_BROKEN: AtomicBool = AtomicBool::new(false);

/// Whether the reader of standard output closed it before all output was written.
pub fn is_pipe_broken() -> bool {
    IS_PIPE_BROKEN.load(Ordering::Relaxed)
}

/// Escapes control characters, so that untrusted text cannot add a line or control the terminal.
pub fn escape_control_characters(text: &str) -> String {
    let mut escaped = String::with_capacity(text.len());
    for character in text.chars() {
        if character.is_control() {
            escaped.extend(character.escape_default());
        } else {
            escaped.push(character);
        }
    }
    escaped
}

/// Prints one line, with control characters escaped.
pub fn print_line(line: impl Display) -> Result<()> {
    write_line(&escape_control_characters(&line.to_string()))
}

/// Prints `text` for another program, without escaping.
pub fn print_document(text: &str) -> Result<()> {
    if text.is_empty() { Ok(()) } else { write_line(text.trim_end()) }
}

pub fn print_json(value: &impl Serialize) -> Result<()> {
    write_line(&serde_json::to_string_pretty(value).context("cannot write JSON")?)
}

/// Prints `label: value`, with the values of all fields in one column.
pub fn print_field(label: &str, value: impl Display) -> Result<()> {
    write_line(&format_field(label, value))
}

/// The line that [`print_field`] prints.
pub fn format_field(label: &str, value: impl Display) -> String {
    escape_control_characters(&format!("{:<18}{value}", format!("{label}:")))
}

/// Prints aligned columns. Each row must have one cell for each title.
pub fn print_table(titles: &[&str], rows: impl Iterator<Item = Vec<String>>) -> Result<()> {
    let titles = titles.iter().map(|&title| title.to_owned()).collect();
    let rows: Vec<Vec<String>> = std::iter::once(titles).chain(rows).collect();
    let get_width = |column: usize| rows.iter().map(|row| row[column].chars().count()).max();
    rows.iter().try_for_each(|row| {
        let pad = |(column, cell)| format!("{cell:<0$}  ", get_width(column).unwrap_or(0));
        print_line(row.iter().enumerate().map(pad).collect::<String>().trim_end())
    })
}

/// Writes `text` and a newline.
fn write_line(text: &str) -> Result<()> {
    check_write(RawStdout.write_all(format!("{text}\n").as_bytes()))
}

/// A broken pipe, as after `| head`, is only recorded: the command finishes its work, and `main`
/// then exits with a failure status and no message. Any other error ends the command.
pub fn check_write(result: io::Result<()>) -> Result<()> {
    match result {
        Err(error) if error.kind() == ErrorKind::BrokenPipe => {
            IS_PIPE_BROKEN.store(true, Ordering::Relaxed);
            Ok(())
        }
        result => result.context(WRITE_FAILED).map_err(|error| {
            error.with_hint("any change that the command has already made remains in effect")
        }),
    }
}

/// Writes `text` that cannot be printed again, and a newline. Fails on a broken pipe and on
/// `/dev/null`, and syncs a file.
pub fn write_secret(text: &str) -> Result<()> {
    let write = || {
        // The Rust runtime opens /dev/null in place of a closed standard stream.
        if is_null_device()? {
            return Err(io::Error::other("it is closed or /dev/null"));
        }
        RawStdout.write_all(format!("{text}\n").as_bytes())?;
        match rustix::fs::fsync(io::stdout()) {
            // A pipe, a socket or a terminal cannot be synced.
            Ok(()) | Err(Errno::INVAL | Errno::ROFS | Errno::NOTSUP) => Ok(()),
            Err(error) => Err(error.into()),
        }
    };
    write().context(WRITE_FAILED)
}

fn is_null_device() -> io::Result<bool> {
    let status = rustix::fs::fstat(io::stdout())?;
    Ok(FileType::from_raw_mode(status.st_mode) == FileType::CharacterDevice
        && status.st_rdev == rustix::fs::makedev(1, 3))
}

/// Unlike `io::Stdout`, this has no buffer and does not treat `EBADF` as success.
struct RawStdout;

impl Write for RawStdout {
    fn write(&mut self, bytes: &[u8]) -> io::Result<usize> {
        Ok(rustix::io::write(io::stdout(), bytes)?)
    }

    fn flush(&mut self) -> io::Result<()> {
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    #[test]
    fn control_characters_are_escaped() {
        assert_eq!(super::escape_control_characters("é\n\x1b[2J\u{9b}"), "é\\n\\u{1b}[2J\\u{9b}");
    }
}
