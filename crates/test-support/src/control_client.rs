//! A JSON client of the control socket, which shares no code with the server.

use std::io::{BufRead, BufReader, Read, Write};
use std::net::Shutdown;
use std::os::unix::net::UnixStream;
use std::path::Path;

use serde_json::{Value, json};

use crate::wait::TEST_TIMEOUT;

/// A connection to a control socket. As an iterator, it yields each line until the server closes it.
pub struct ControlClient(BufReader<UnixStream>);

impl ControlClient {
    /// Connects to the Unix socket at `socket_path`.
    pub fn connect(socket_path: &Path) -> Self {
        let stream = UnixStream::connect(socket_path).unwrap();
        stream.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
        Self(BufReader::new(stream))
    }

    /// Sends `request`, skips `progress` lines, and returns the `result` or `error` line.
    #[track_caller]
    pub fn send_request(&mut self, request: &Value) -> Value {
        self.0.get_ref().write_all(format!("{request}\n").as_bytes()).unwrap();
        self.find(|line| line.get("progress").is_none()).expect("the server closed the connection")
    }

    /// Subscribes to events and shuts down the write half, as a shell pipeline does.
    /// If the server rejects the subscription, returns the error's `kind`.
    #[track_caller]
    pub fn subscribe(mut self) -> Result<Self, Value> {
        if let Some(error) = self.send_request(&json!({"command": "events"})).get("error") {
            return Err(error["kind"].clone());
        }
        self.0.get_ref().shutdown(Shutdown::Write).unwrap();
        Ok(self)
    }

    /// Returns the `event` field of the next line.
    #[track_caller]
    pub fn read_event(&mut self) -> Value {
        self.next().expect("the server closed the connection")["event"].clone()
    }
}

impl Iterator for ControlClient {
    type Item = Value;

    fn next(&mut self) -> Option<Value> {
        let line = self.0.by_ref().lines().next()?;
        Some(serde_json::from_str(&line.unwrap()).unwrap())
    }
}
