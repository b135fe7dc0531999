//! Runs system utilities.

use std::process::{Command, Stdio};

use crate::error::{Context, Error, Result};

/// Runs `command` and returns its standard output. On failure the error has its standard error.
pub fn run_command(command: &mut Command) -> Result<String> {
    let name = command.get_program().display().to_string();
    let output =
        command.stdin(Stdio::null()).output().context(format_args!("cannot run {name}"))?;
    if !output.status.success() {
        let stderr = String::from_utf8_lossy(&output.stderr);
        let stderr = stderr.split_whitespace().collect::<Vec<_>>().join(" ");
        return Err(Error::failure(format!("{name} failed: {stderr}")));
    }
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
