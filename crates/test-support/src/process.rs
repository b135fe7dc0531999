//! Child processes that do not outlive their test.

use std::io;
use std::process::{Child, ExitStatus};

use rustix::process::{Pid, Signal, kill_process};

/// A child process that gets SIGKILL, and is reaped, when this value is dropped.
pub struct KillOnDrop(Child);

impl KillOnDrop {
    /// Takes ownership of `child`.
    pub fn new(child: Child) -> Self {
        Self(child)
    }

    /// The process ID.
    pub fn pid(&self) -> Pid {
        Pid::from_child(&self.0)
    }

    /// Sends `signal` to the process.
    pub fn send_signal(&self, signal: Signal) -> io::Result<()> {
        Ok(kill_process(self.pid(), signal)?)
    }

    /// Returns the exit status if the process has exited. Does not block.
    pub fn poll_exit_status(&mut self) -> Option<ExitStatus> {
        self.0.try_wait().unwrap()
    }

    /// Sends SIGKILL unless the process has exited, and reaps the process.
    pub fn kill(&mut self) {
        let _ = self.0.kill();
        let _ = self.0.wait();
    }
}

impl Drop for KillOnDrop {
    fn drop(&mut self) {
        self.kill();
    }
}
