//! A running `sluicebox serve`.

use std::fs::{self, File};
use std::os::fd::OwnedFd;
use std::process::{Child, Stdio};

use rustix::process::{Pid, Signal};
use serde_json::Value;

use crate::control_client::ControlClient;
use crate::nbd_client::NbdClient;
use crate::process::KillOnDrop;
use crate::sandbox::Sandbox;
use crate::wait::wait_for_value;

/// A server on the sandbox's `nbd.sock` and `control.sock`. Dropping it sends SIGKILL.
///
/// Its standard output goes to `server.out`, and its standard error to `server.log`.
pub struct Server<'a> {
    sandbox: &'a Sandbox,
    process: KillOnDrop,
}

impl Sandbox {
    /// Serves `disk.img`.
    #[track_caller]
    pub fn start_server(&self) -> Server<'_> {
        self.start_server_with("disk.img $open")
    }

    /// Runs `sluicebox serve` with `arguments`, and waits until it has printed its address.
    #[track_caller]
    pub fn start_server_with(&self, arguments: &str) -> Server<'_> {
        self.try_start_server("", "--socket nbd.sock", arguments)
            .expect("the server exited during startup")
    }

    /// Runs `{launcher} sluicebox serve {arguments} {endpoint}`, and waits until the server has
    /// printed its address. Returns the exit status if the server exits first.
    ///
    /// `launcher` is empty, or a command prefix that calls `exec`.
    #[track_caller]
    pub fn try_start_server(
        &self,
        launcher: &str,
        endpoint: &str,
        arguments: &str,
    ) -> Result<Server<'_>, i32> {
        let script = format!(
            "exec {launcher} sluicebox serve {arguments} {endpoint} --control control.sock"
        );
        println!("$ {script} &");
        let child = self
            .create_command("bash")
            .args(["-c", &script])
            .stdout(File::create(self.path("server.out")).unwrap())
            .stderr(File::create(self.path("server.log")).unwrap())
            .spawn()
            .unwrap();
        let mut server = Server { sandbox: self, process: KillOnDrop::new(child) };
        wait_for_value("the server to start", || match server.process.poll_exit_status() {
            Some(status) => Some(Err(status.code().expect("a signal killed the server"))),
            None => server.read_stdout().contains("nbd-client").then_some(Ok(())),
        })?;
        Ok(server)
    }

    /// Serves `disk.img` with `options`, and passes `socket` as descriptor 3, as systemd does.
    /// Does not wait for the server. Its standard error is piped.
    pub fn spawn_activated_server(&self, socket: impl Into<OwnedFd>, options: &str) -> Child {
        let script = format!(
            "LISTEN_PID=$$ LISTEN_FDS=1 exec sluicebox serve disk.img $open {options} 3<&0 <&-"
        );
        let mut command = self.create_command("bash");
        command.args(["-c", &script]).stdin(socket.into()).stderr(Stdio::piped()).spawn().unwrap()
    }

    /// Starts a server with `arguments`, calls `action` with a connection to its default export,
    /// and stops the server cleanly.
    #[track_caller]
    pub fn run_session_with<T>(
        &self,
        arguments: &str,
        action: impl FnOnce(&mut NbdClient) -> T,
    ) -> T {
        let server = self.start_server_with(arguments);
        let result = action(&mut server.connect());
        server.stop();
        result
    }

    /// Calls [`run_session_with`](Self::run_session_with) for `disk.img`.
    #[track_caller]
    pub fn run_session<T>(&self, action: impl FnOnce(&mut NbdClient) -> T) -> T {
        self.run_session_with("disk.img $open", action)
    }
}

/// Asserts that `server`, from [`Sandbox::spawn_activated_server`], exits with status 1 and prints
/// `expected_message`.
#[track_caller]
pub fn assert_startup_fails(server: Child, expected_message: &str) {
    let output = server.wait_with_output().unwrap();
    let stderr = String::from_utf8_lossy(&output.stderr);
    assert_eq!(output.status.code(), Some(1), "the server's exit status, after: {stderr}");
    assert!(stderr.contains(expected_message), "`{expected_message}` is not in: {stderr}");
}

impl Server<'_> {
    /// Connects to the default export.
    pub fn connect(&self) -> NbdClient {
        NbdClient::connect(&self.sandbox.path("nbd.sock"))
    }

    /// Connects to the export named `export_name`.
    pub fn connect_to_export(&self, export_name: &str) -> NbdClient {
        NbdClient::connect_to_export(&self.sandbox.path("nbd.sock"), export_name)
    }

    /// Connects to the control socket.
    pub fn connect_control(&self) -> ControlClient {
        ControlClient::connect(&self.sandbox.path("control.sock"))
    }

    /// The server's process ID.
    pub fn pid(&self) -> Pid {
        self.process.pid()
    }

    /// Returns what the server has written to standard output so far.
    pub fn read_stdout(&self) -> String {
        fs::read_to_string(self.sandbox.path("server.out")).unwrap()
    }

    /// Returns what the server has written to standard error so far.
    pub fn read_log(&self) -> String {
        fs::read_to_string(self.sandbox.path("server.log")).unwrap()
    }

    /// Returns the output of `sluicebox status --json` for this server.
    #[track_caller]
    pub fn get_status(&self) -> Value {
        self.sandbox.run_successfully("sluicebox status control.sock --json").parse_json()
    }

    /// Sends SIGTERM, and asserts that the server exits cleanly.
    #[track_caller]
    pub fn stop(self) {
        self.stop_with_signal(Signal::TERM);
    }

    /// Sends `signal`, and asserts that the server exits cleanly.
    #[track_caller]
    pub fn stop_with_signal(self, signal: Signal) {
        self.process.send_signal(signal).unwrap();
        self.wait_for_clean_exit();
    }

    /// Waits for the server to exit, and asserts that its status is 0 and that no thread panicked.
    #[track_caller]
    pub fn wait_for_clean_exit(mut self) {
        let status = wait_for_value("the server to exit", || self.process.poll_exit_status());
        assert_eq!(status.code(), Some(0), "the server's exit status");
        assert!(!self.read_log().contains("panicked"), "the server panicked");
    }

    /// Sends SIGKILL, and waits for the server to exit.
    pub fn kill(self) {
        drop(self);
    }
}

impl Drop for Server<'_> {
    fn drop(&mut self) {
        self.process.kill();
        println!("server: {}{}", self.read_stdout(), self.read_log());
    }
}
