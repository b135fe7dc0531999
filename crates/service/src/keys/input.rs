//! Reads passphrases and key files. A key is only ever stored in a `Secret`.

use std::fs::File;
use std::io::{self, Read};
use std::path::Path;

use sluicebox_cipher::Secret;

use crate::error::{Context, Error, ErrorCode, Result};
use crate::ui::Ui;

const MAX_KEY_BYTES: usize = 8 << 20;

/// Reads the key for a new keyslot of `image`, from `file` or else from the user.
pub fn read_new_key(file: Option<&Path>, image: &Path, ui: Ui) -> Result<Secret> {
    let key = match file {
        Some(file) => read_key_file(file, ui)?,
        None => ui.read_new_passphrase(image)?,
    };
    if key.is_empty() {
        return Err(Error::failure("the new key is empty")
            .with_hint("give a passphrase, or a --key-file that is not empty"));
    }
    Ok(key)
}

/// Reads a key of `image`, from `file` or else from the user, and returns the result of `unlock`.
pub fn try_existing_key<T>(
    file: Option<&Path>,
    image: &Path,
    ui: Ui,
    unlock: impl Fn(&[u8]) -> Result<T>,
) -> Result<T> {
    if let Some(file) = file {
        return try_key_file(file, ui, unlock);
    }
    let mut attempt_count = 0;
    loop {
        let result = unlock(&ui.read_passphrase(image)?);
        attempt_count += 1;
        let is_wrong_key = result.as_ref().is_err_and(|error| error.code == ErrorCode::WrongKey);
        if !is_wrong_key || !ui.should_retry_passphrase(attempt_count) {
            return result;
        }
    }
}

fn try_key_file<T>(file: &Path, ui: Ui, unlock: impl Fn(&[u8]) -> Result<T>) -> Result<T> {
    let key = read_key_file(file, ui)?;
    unlock(&key).map_err(|error| {
        let stripped = strip_line_ending(&key);
        let has_line_ending = stripped.len() < key.len();
        if error.code == ErrorCode::WrongKey && has_line_ending && unlock(stripped).is_ok() {
            error.with_hint("the key file would work without its final newline; remove that, or pipe the file to standard input without --key-file")
        } else {
            error
        }
    })
}

/// Reads all of the file at `path`. `-` is standard input.
pub fn read_key_file(path: &Path, ui: Ui) -> Result<Secret> {
    let action = format!("cannot read the key file {}", path.display());
    let mut file = if path == Path::new("-") {
        ui.open_standard_input()?
    } else {
        Box::new(File::open(path).context(&action)?)
    };
    read_secret(&mut file, Terminator::End).context(action)
}

/// Reads a passphrase up to the first newline, and leaves the rest of `input` unread.
pub fn read_first_line(input: &mut impl Read) -> Result<Secret> {
    let mut line = read_secret(input, Terminator::Newline).context("cannot read the passphrase")?;
    if line.is_empty() {
        return Err(Error::failure("standard input ended without a passphrase")
            .with_hint("type it on a terminal, pipe it in, or use --key-file"));
    }
    line.truncate(strip_line_ending(&line).len());
    Ok(line)
}

/// Like [`read_first_line`], but fails if `input` has more. A key file that was piped in by mistake
/// must not be truncated at its first newline.
pub fn read_only_line(input: &mut impl Read) -> Result<Secret> {
    let line = read_first_line(input)?;
    if input.read(&mut Secret::zeroed(1)).context("cannot read the passphrase")? > 0 {
        return Err(Error::failure("standard input continues after the passphrase's line")
            .with_hint("pipe in one line, or use `--key-file -` to make all of it the key"));
    }
    Ok(line)
}

fn strip_line_ending(key: &[u8]) -> &[u8] {
    key.strip_suffix(b"\r\n").or_else(|| key.strip_suffix(b"\n")).unwrap_or(key)
}

#[derive(Clone, Copy, PartialEq)]
enum Terminator {
    Newline,
    End,
}

/// The buffer starts small, so that an ordinary key stays within the limit on locked memory.
fn read_secret(input: &mut impl Read, terminator: Terminator) -> io::Result<Secret> {
    let mut key = Secret::zeroed(1024);
    let mut length = 0;
    while length <= MAX_KEY_BYTES {
        if length == key.len() {
            let mut larger = Secret::zeroed((2 * length).min(MAX_KEY_BYTES + 1));
            larger[..length].copy_from_slice(&key);
            key = larger;
        }
        let end = if terminator == Terminator::Newline { length + 1 } else { key.len() };
        let count = input.read(&mut key[length..end])?;
        length += count;
        if count == 0 || (terminator == Terminator::Newline && key[length - 1] == b'\n') {
            key.truncate(length);
            return Ok(key);
        }
    }
    Err(io::Error::other("a key can be at most 8 MiB long"))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::ui::TestUi;

    fn create_key_file(contents: &[u8]) -> tempfile::NamedTempFile {
        let file = tempfile::NamedTempFile::new().unwrap();
        std::fs::write(&file, contents).unwrap();
        file
    }

    fn unlock_with_secret(key: &[u8]) -> Result<()> {
        if key == b"secret" { Ok(()) } else { Err(Error::new(ErrorCode::WrongKey, "wrong key")) }
    }

    #[test]
    fn a_key_file_is_read_byte_for_byte_up_to_8_mib() {
        let mut contents: Vec<u8> = (0..=250).cycle().take(MAX_KEY_BYTES).collect();
        assert!(*read_key_file(create_key_file(&contents).path(), &TestUi).unwrap() == *contents);
        contents.push(0);
        assert!(
            read_key_file(create_key_file(&contents).path(), &TestUi)
                .err()
                .unwrap()
                .message
                .contains("8 MiB")
        );
    }

    #[test]
    fn a_piped_line_loses_only_its_ending() {
        for piped in [" pass é ", " pass é \n", " pass é \r\n"] {
            assert_eq!(&*read_only_line(&mut piped.as_bytes()).unwrap(), " pass é ".as_bytes());
        }
    }

    #[test]
    fn input_after_the_passphrase_is_left_unread() {
        let mut input = &b"secret\nyes\n"[..];
        assert_eq!(&*read_first_line(&mut input).unwrap(), b"secret");
        assert_eq!(input, b"yes\n");
    }

    #[test]
    fn an_empty_or_multiline_new_key_is_rejected() {
        assert!(
            read_new_key(Some(create_key_file(b"").path()), Path::new("image"), &TestUi).is_err()
        );
        assert!(read_only_line(&mut &b""[..]).is_err());
        assert!(read_only_line(&mut &b"one\ntwo"[..]).is_err());
    }

    #[test]
    fn the_hint_mentions_a_final_newline_only_when_it_is_the_cause() {
        for (contents, has_hint) in [("secret\n", true), ("secret\r\n", true), ("other\n", false)] {
            let file = create_key_file(contents.as_bytes());
            let error = try_key_file(file.path(), &TestUi, unlock_with_secret).unwrap_err();
            assert_eq!((error.code, error.hint.is_some()), (ErrorCode::WrongKey, has_hint));
        }
    }
}
