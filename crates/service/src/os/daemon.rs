//! Detaches a background server from the process that started it.

use std::env;
use std::fs::File;
use std::os::fd::RawFd;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;

use rustix::stdio;

use crate::error::{Context, Result};

/// The first descriptor after standard error.
const FIRST_DESCRIPTOR: RawFd = 3;

/// The inherited descriptors other than standard input, output and error. One of them may hold a
/// lock of `flock(1)`, or a pipe whose reader waits for end of file.
pub struct InheritedDescriptors(Vec<RawFd>);

impl InheritedDescriptors {
    /// Lists the open descriptors, and keeps child processes from inheriting them. They stay open,
    /// so `/dev/fd/N` still works.
    ///
    /// Call this before the process opens anything: every open descriptor counts as inherited.
    pub fn collect() -> Self {
        close_fds::set_fds_cloexec(FIRST_DESCRIPTOR, &[]);
        Self(close_fds::iter_open_fds(FIRST_DESCRIPTOR).collect())
    }

    pub fn close(self) {
        for descriptor in self.0 {
            // Linux releases the descriptor even if close reports an error.
            let _ = nix::unistd::close(descriptor);
        }
    }
}

/// Starts a new session, and changes the working directory to `/`.
pub fn start_new_session() -> Result<()> {
    rustix::process::setsid().context("cannot leave the session")?;
    env::set_current_dir("/").context("cannot leave the working directory")
}

/// Redirects standard error to `log` and the other streams to `/dev/null`, so that
/// `$(sluicebox attach ...)` returns. `write_last_output` runs just before standard output closes.
pub fn redirect_standard_streams(
    log: &Path,
    write_last_output: impl FnOnce() -> Result<()>,
) -> Result<()> {
    let action = format!("cannot send the log to {}", log.display());
    let log = File::options().write(true).create(true).truncate(true).mode(0o600).open(log);
    let log = log.context(&action)?;
    let null = File::options().read(true).write(true).open("/dev/null").context(&action)?;
    // Standard output is a pipe to the parent, which exits once it has read a line. The streams
    // that are shared with the parent's caller must be closed before that.
    stdio::dup2_stdin(&null).context(&action)?;
    stdio::dup2_stderr(&log).context(&action)?;
    write_last_output()?;
    stdio::dup2_stdout(&null).context(&action)
}
