//! nbdkit as the remote storage of a volume, and TLS certificates.

use std::fs;

use rustix::process::Signal;

use crate::paths::get_source_path;
use crate::process::KillOnDrop;
use crate::sandbox::{Sandbox, quote_path};
use crate::wait::wait_until;

/// An nbdkit server on the sandbox's `back.sock`. Dropping it sends SIGKILL.
pub struct Nbdkit(KillOnDrop);

impl Sandbox {
    /// Starts nbdkit with `arguments`, and waits until it listens.
    pub fn start_nbdkit(&self, arguments: &str) -> Nbdkit {
        for name in ["back.sock", "back.pid"] {
            let _ = fs::remove_file(self.path(name));
        }
        let script = format!("exec nbdkit -f -U back.sock -P back.pid {arguments} 2>>back.log");
        println!("$ {script} &");
        let child = self.create_command("bash").args(["-c", &script]).spawn().unwrap();
        let mut nbdkit = Nbdkit(KillOnDrop::new(child));
        wait_until("nbdkit to start", || {
            assert!(!nbdkit.has_exited(), "nbdkit exited during startup");
            self.path("back.pid").exists()
        });
        nbdkit
    }

    /// Runs `tests/certificates` with `arguments`, which creates a directory with a new CA.
    pub fn create_certificates(&self, arguments: &str) {
        let script = quote_path(&get_source_path("tests/certificates"));
        self.run_successfully(&format!("{script} {arguments}"));
    }
}

impl Nbdkit {
    /// Sends `signal` to nbdkit.
    pub fn send_signal(&self, signal: Signal) {
        self.0.send_signal(signal).unwrap();
    }

    /// Returns whether nbdkit has exited. Does not block.
    pub fn has_exited(&mut self) -> bool {
        self.0.poll_exit_status().is_some()
    }
}
