//! Rejects path arguments that would not name the file that the user meant.

use std::fs;
use std::os::unix::ffi::OsStrExt;
use std::path::{Path, PathBuf};

use clap::ArgMatches;
use sluicebox_service::{Error, Result};

/// The arguments for which `-` is standard input, or gets a more specific error from the command.
const DASH_ARGUMENTS: [&str; 6] =
    ["key_file", "new_key_file", "source_key_file", "identity", "recipient", "dest"];

/// Checks every `PathBuf` argument of the command and its subcommands.
pub fn check_path_arguments(matches: &ArgMatches) -> Result<()> {
    for id in matches.ids().map(clap::Id::as_str) {
        let paths = matches.try_get_many::<PathBuf>(id).into_iter().flatten().flatten();
        // An existing file stays reachable under its name: it may be a volume's only counter.
        for path in paths.filter(|path| fs::symlink_metadata(path).is_err()) {
            reject_unexpanded_tilde(path)?;
            if path == Path::new("-") && !DASH_ARGUMENTS.contains(&id) {
                return Err(Error::failure(format!(
                    "the {} argument is \"-\", but it must be a path and cannot be a standard stream",
                    id.replace('_', "-")
                ))
                .with_hint("name a file; for a file called \"-\", write ./-"));
            }
        }
    }
    matches.subcommand().map_or(Ok(()), |(_, matches)| check_path_arguments(matches))
}

/// Rejects `~`, `~/PATH`, and `~USER/PATH` unless a directory is called `~USER`.
fn reject_unexpanded_tilde(path: &Path) -> Result<()> {
    let mut components = path.iter();
    let Some(first) = components.next().filter(|name| name.as_bytes().starts_with(b"~")) else {
        return Ok(());
    };
    if first != "~" && (components.next().is_none() || Path::new(first).is_dir()) {
        return Ok(());
    }
    Err(Error::failure(format!("the shell did not expand the ~ in {}", path.display())).with_hint(
        "use $HOME, or leave the ~ unquoted after a space instead of an =; for a directory called ~, write ./~",
    ))
}
