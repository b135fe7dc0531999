//! A child process that removes a temporary file when this process ends, even by SIGKILL.
//!
//! The child is this program, run under another `argv[0]`. It waits for the end of its standard
//! input, a pipe whose only writer is the parent, and then unlinks the path.

use std::env;
use std::fs;
use std::io::{self, ErrorKind};
use std::os::unix::process::CommandExt;
use std::path::{Path, PathBuf};
use std::process::{Child, Command, Stdio};

use rustix::termios::{LocalModes, tcgetattr};

use super::signals;
use crate::error::{Context, Result};

const PROCESS_NAME: &str = "sluicebox-cleanup";

/// Dropping this ends the child, which then removes the file.
pub struct CleanupProcess(Child);

impl CleanupProcess {
    /// The child has the credentials of the calling thread. `path` need not exist yet.
    pub fn spawn(path: &Path) -> io::Result<Self> {
        // With this path the child's command name is "exe", so `killall sluicebox` spares it.
        let program = Some(PathBuf::from("/proc/self/exe"))
            .filter(|program| program.exists())
            .or_else(|| env::args_os().next().map(PathBuf::from))
            .ok_or(ErrorKind::NotFound)?;
        Command::new(program)
            .arg0(PROCESS_NAME)
            .arg(path)
            // A signal to the parent's process group must not reach the child.
            .process_group(0)
            .stdin(Stdio::piped())
            .stdout(Stdio::null())
            .spawn()
            .map(Self)
    }
}

impl Drop for CleanupProcess {
    fn drop(&mut self) {
        // `wait` closes the pipe first.
        let _ = self.0.wait();
    }
}

/// Does the cleanup and returns its result, if this process is the cleanup process. The program's
/// `main` must call this first.
pub fn run_if_cleanup_process() -> Option<Result<()>> {
    let mut arguments = env::args_os();
    arguments.next().filter(|name| name == PROCESS_NAME)?;
    let path = PathBuf::from(arguments.next()?);
    // A service manager signals every process of a unit, and the child must outlive the parent.
    signals::discard_all_signals();
    Some(match io::copy(&mut io::stdin(), &mut io::sink()).and_then(|_| fs::remove_file(&path)) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        // With TOSTOP, a background process that handles SIGTTOU would retry printing forever.
        Err(_)
            if tcgetattr(io::stderr())
                .is_ok_and(|it| it.local_modes.contains(LocalModes::TOSTOP)) =>
        {
            Ok(())
        }
        result => result.context(format_args!("cannot remove {}", path.display())),
    })
}
