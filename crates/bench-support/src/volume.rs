//! A served Sluicebox volume, with its control socket.

use std::io::{BufRead, BufReader, Write};
use std::os::unix::net::UnixStream;
use std::path::Path;
use std::process::Command;

use anyhow::{Result, bail, ensure};
use serde_json::{Value, json};
use sluicebox_test_support::get_program_path;

use crate::fio::{self, Fio, Report};
use crate::process;
use crate::server::Server;
use crate::server_kind::ServerKind;

/// The export name of a volume's first region.
pub const FIRST_REGION: &str = "";

/// A Sluicebox server, with methods for its control requests.
pub struct ServedVolume {
    /// The server process.
    pub server: Server,
    /// The number of bytes at the start of each region that jobs use.
    span: u64,
}

impl ServedVolume {
    /// Formats a volume of `size` bytes with `cipher` under `directory`, and serves it.
    pub fn new(directory: &Path, size: u64, cipher: &str) -> Result<Self> {
        let mut server = Server::start(ServerKind::Sluicebox, directory, size, cipher)?;
        server.wait_for_socket("control")?;
        Ok(Self { server, span: size })
    }

    /// Limits jobs and new regions to `span` bytes.
    pub fn with_span(self, span: u64) -> Self {
        Self { span, ..self }
    }

    /// Runs the fio arguments `job` on `region` to completion.
    pub fn run_fio(&self, region: &str, job: &str) -> Result<Report> {
        self.server.run_fio(region, &format!("--size={} {job}", self.span))
    }

    /// Writes `region` sequentially.
    pub fn fill(&self, region: &str) -> Result<Report> {
        self.run_fio(region, fio::WRITE)
    }

    /// Starts `job` on the first region, and waits until it has transferred 1 MiB.
    /// The server must be idle before the call.
    pub fn start_load(&self, job: &str) -> Result<Fio> {
        let read_transferred_bytes =
            || self.server.read_usage().map(|usage| usage.read + usage.written);
        let before = read_transferred_bytes()?;
        let mut fio =
            self.server.start_fio(FIRST_REGION, &format!("--size={} {job}", self.span))?;
        process::wait_until("fio's first requests", || {
            Ok(read_transferred_bytes()? > before + (1 << 20) || !fio.is_running()?)
        })?;
        Ok(fio)
    }

    /// Switches the first region to `cipher` with the conversion mode `convert`. Does not wait.
    pub fn switch_cipher(&self, cipher: &str, convert: &str) -> Result<Value> {
        self.send_request(&build_switch_request(cipher, convert, false))
    }

    /// Switches the first region to `cipher`, and waits until every nugget is converted.
    pub fn switch_and_wait(&self, cipher: &str) -> Result<Value> {
        self.send_request(&build_switch_request(cipher, "all", true))
    }

    /// Adds the region `name` with `cipher`.
    pub fn add_region(&self, name: &str, cipher: &str) -> Result<Value> {
        self.send_request(&json!({
            "command": "region_add", "name": name, "size": self.span,
            "cipher": cipher, "experimental": true,
        }))
    }

    /// Mirrors the first region with `fast_cipher`. Fails if the server ranks it as the slower cipher.
    pub fn add_mirror(&self, fast_cipher: &str) -> Result<()> {
        let region = self.send_request(&json!({
            "command": "mirror_add", "cipher": fast_cipher, "experimental": true, "wait": true,
        }))?;
        ensure!(
            region["mirror"]["cipher"] == fast_cipher,
            "{fast_cipher} is not the faster cipher: {region}"
        );
        Ok(())
    }

    /// Runs `sluicebox panic`, and returns its duration in milliseconds.
    pub fn measure_panic_milliseconds(&self) -> Result<f64> {
        let mut command = Command::new(get_program_path());
        command.arg("panic").arg(self.server.socket_path("control"));
        Ok(process::measure_seconds(|| process::run_command(&mut command))? * 1e3)
    }

    /// Returns the status of the first region.
    pub fn get_first_region_status(&self) -> Result<Value> {
        Ok(self.send_request(&json!({"command": "status"}))?["regions"][0].take())
    }

    fn send_request(&self, request: &Value) -> Result<Value> {
        let mut stream = UnixStream::connect(self.server.socket_path("control"))?;
        stream.write_all(format!("{request}\n").as_bytes())?;
        for line in BufReader::new(stream).lines() {
            let mut response: Value = serde_json::from_str(&line?)?;
            if let Some(result) = response.get_mut("result") {
                return Ok(result.take());
            }
            ensure!(
                response.get("progress").is_some(),
                "the response to {request} is {response}, expected a result"
            );
            process::fail_if_interrupted()?;
        }
        bail!("the server closed the connection without a response to {request}")
    }
}

fn build_switch_request(cipher: &str, convert: &str, wait: bool) -> Value {
    json!({
        "command": "switch", "cipher": cipher, "convert": convert,
        "experimental": true, "wait": wait,
    })
}
