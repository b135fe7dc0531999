//! A script on a pseudoterminal, for tests of prompts.

use std::fs::File;
use std::io::{Read, Write};
use std::process::Child;

use rustix::pty::{OpenptFlags, ioctl_tiocgptpeer, openpt, unlockpt};

use crate::sandbox::Sandbox;
use crate::wait::TEST_TIMEOUT;

/// A running script whose controlling terminal the test reads and writes.
pub struct Terminal {
    master: File,
    child: Child,
    output: Vec<u8>,
}

impl Terminal {
    /// Starts `script` in `sandbox`, in a new session with a new pseudoterminal.
    pub fn spawn(sandbox: &Sandbox, script: &str) -> Self {
        let flags = OpenptFlags::RDWR | OpenptFlags::NOCTTY | OpenptFlags::CLOEXEC;
        let master = openpt(flags).unwrap();
        unlockpt(&master).unwrap();
        let terminal = ioctl_tiocgptpeer(&master, flags).unwrap();
        println!("$ {script}");
        let child = sandbox
            .create_command("setsid")
            .args(["--ctty", "timeout", "--foreground"])
            .args([&TEST_TIMEOUT.as_secs().to_string(), "bash", "-c", script])
            .stdin(terminal.try_clone().unwrap())
            .stdout(terminal.try_clone().unwrap())
            .stderr(terminal)
            .spawn()
            .unwrap();
        Self { master: master.into(), child, output: Vec::new() }
    }

    /// Waits for new output that ends in `prompt`, then types `line` and a newline.
    #[track_caller]
    pub fn answer_prompt(&mut self, prompt: &str, line: &str) -> &mut Self {
        let start = self.output.len();
        while !self.output[start..].ends_with(prompt.as_bytes()) {
            assert!(self.read_output(), "the script exited before the prompt `{prompt}`");
        }
        writeln!(self.master, "{line}").unwrap();
        self
    }

    /// Asserts that the script exits with `expected_status`, and returns all of its output.
    #[track_caller]
    pub fn assert_exit_status(&mut self, expected_status: i32) -> String {
        while self.read_output() {}
        assert_eq!(self.child.wait().unwrap().code(), Some(expected_status));
        String::from_utf8_lossy(&self.output).into_owned()
    }

    /// Blocks until there is more output. Returns false if the script has closed the terminal.
    fn read_output(&mut self) -> bool {
        let mut buffer = [0; 4096];
        let length = self.master.read(&mut buffer).unwrap_or(0);
        print!("{}", String::from_utf8_lossy(&buffer[..length]));
        self.output.extend(&buffer[..length]);
        length > 0
    }
}
