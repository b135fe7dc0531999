//! A software TPM in the sandbox, and the framing that a relay to it needs.

use std::fs;
use std::io::{self, Read, Write};
use std::net::TcpListener;
use std::os::unix::net::UnixStream;
use std::process::Command;

use sluicebox_test_support::{KillOnDrop, Sandbox, wait_for_value, wait_until};

/// An swtpm whose state is in the sandbox. Dropping it sends SIGKILL, which simulates a power cut.
pub struct Swtpm {
    _process: KillOnDrop,
}

impl Swtpm {
    /// Listens on `tpm.sock`. As on a machine without firmware, the client must send `TPM2_Startup`.
    pub fn start(sandbox: &Sandbox) -> Self {
        let socket = sandbox.path("tpm.sock");
        let _ = fs::remove_file(&socket);
        let mut command = Self::create_command(sandbox, "type=unixio,path=tpm.sock");
        let tpm = Self {
            _process: KillOnDrop::new(
                command.args(["--ctrl", "type=unixio,path=tpm.sock.ctrl"]).spawn().unwrap(),
            ),
        };
        wait_for_value("swtpm to listen", || UnixStream::connect(&socket).ok());
        tpm
    }

    /// Listens on a free port of the loopback interface, and returns that port.
    pub fn start_on_loopback(sandbox: &Sandbox) -> (Self, u16) {
        let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
        let server = format!("type=tcp,bindaddr=127.0.0.1,port={port}");
        let mut command = Self::create_command(sandbox, &server);
        let tpm = Self {
            _process: KillOnDrop::new(command.args(["--pid", "file=tpm/pid"]).spawn().unwrap()),
        };
        // swtpm creates the PID file after it has bound the port.
        wait_until("swtpm to listen", || sandbox.path("tpm/pid").exists());
        (tpm, port)
    }

    fn create_command(sandbox: &Sandbox, server: &str) -> Command {
        fs::create_dir_all(sandbox.path("tpm")).unwrap();
        let mut command = sandbox.create_command("swtpm");
        command.args(["socket", "--tpm2", "--tpmstate", "dir=tpm", "--flags", "not-need-init"]);
        command.args(["--log", "file=tpm/log", "--server", server]);
        command
    }
}

/// Reads one command or response.
pub fn read_frame(reader: &mut impl Read) -> io::Result<Vec<u8>> {
    let mut frame = vec![0; 6];
    reader.read_exact(&mut frame)?;
    let size = u32::from_be_bytes(*frame.last_chunk().unwrap());
    frame.resize(size as usize, 0);
    reader.read_exact(&mut frame[6..]).map(|()| frame)
}

/// Sends `command` to the sandbox's TPM, and returns the response.
pub fn execute_command(sandbox: &Sandbox, command: &[u8]) -> Vec<u8> {
    let mut tpm = UnixStream::connect(sandbox.path("tpm.sock")).unwrap();
    tpm.write_all(command).unwrap();
    read_frame(&mut tpm).unwrap()
}
