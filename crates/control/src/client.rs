//! The client's end of a control connection.

use std::io::{self, BufReader};
use std::ops::ControlFlow;
use std::os::unix::net::UnixStream;
use std::time::Duration;

use crate::descriptor::DescriptorWriter;
use crate::error::ErrorResponse;
use crate::framing::{self, MAX_REPLY_BYTES, Reply};
use crate::request::{Command, GetServerInfo, Request};
use crate::response::ServerReport;

/// [`GetServerInfo`] does no I/O on the volume, so only a suspended server takes this long.
const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(5);

/// Why a request returned no response.
#[derive(Debug, thiserror::Error)]
pub enum ClientError {
    /// The server rejected the request, or the request failed.
    #[error(transparent)]
    Server(ErrorResponse),
    /// Writing the request failed.
    #[error("cannot send the request to the server: {0}")]
    Send(io::Error),
    /// Reading a reply failed.
    #[error("cannot read the server's reply: {0}")]
    Receive(io::Error),
    /// A reply is not of the expected type.
    #[error("the server's reply is invalid: {0}")]
    InvalidReply(serde_json::Error),
    /// The handshake timed out.
    #[error("the server does not answer; it may be suspended")]
    Timeout,
    /// The server closed the connection before the response.
    #[error("the server stopped before it answered")]
    Disconnected,
    /// The progress callback returned `Break`.
    #[error("interrupted")]
    Cancelled,
}

/// A connection to a running server.
pub struct Client {
    stream: BufReader<UnixStream>,
    server: ServerReport,
}

impl Client {
    /// Sends [`GetServerInfo`] on `stream`, which is connected to a control socket.
    pub fn new(stream: UnixStream) -> Result<Self, ClientError> {
        stream.set_read_timeout(Some(HANDSHAKE_TIMEOUT)).map_err(ClientError::Receive)?;
        let mut client = Self { stream: BufReader::new(stream), server: ServerReport::default() };
        client.server = client.call(GetServerInfo {})?;
        client.stream.get_ref().set_read_timeout(None).map_err(ClientError::Receive)?;
        Ok(client)
    }

    /// The server's state at the time of the handshake.
    pub fn server(&self) -> &ServerReport {
        &self.server
    }

    /// Sends `command`, and waits for its response.
    pub fn call<C: Command>(&mut self, command: C) -> Result<C::Response, ClientError> {
        self.call_with_progress(command, &mut |_, _| ControlFlow::Continue(()))
    }

    /// Like [`call`](Self::call). `on_progress` gets the processed and the total bytes. If it
    /// returns `Break`, drop the client: the server cancels the request when the connection closes.
    pub fn call_with_progress<C: Command>(
        &mut self,
        command: C,
        on_progress: &mut dyn FnMut(u64, u64) -> ControlFlow<()>,
    ) -> Result<C::Response, ClientError> {
        self.send_request(&command.into()).map_err(ClientError::Send)?;
        loop {
            let line =
                framing::read_message(&mut self.stream, MAX_REPLY_BYTES).map_err(|error| {
                    match error.kind() {
                        io::ErrorKind::WouldBlock => ClientError::Timeout,
                        _ => ClientError::Receive(error),
                    }
                })?;
            match line.ok_or(ClientError::Disconnected)?.map_err(ClientError::InvalidReply)? {
                Reply::Progress { done, total } => {
                    if on_progress(done, total).is_break() {
                        return Err(ClientError::Cancelled);
                    }
                }
                Reply::Event(_) => {}
                Reply::Result(response) => return Ok(response),
                Reply::Error(error) => return Err(ClientError::Server(error)),
            }
        }
    }

    fn send_request(&self, request: &Request) -> io::Result<()> {
        let file = match request {
            Request::Backup(backup) => backup.destination.0.as_deref(),
            _ => None,
        };
        framing::write_message(DescriptorWriter { stream: self.stream.get_ref(), file }, request)
    }
}

#[cfg(test)]
mod tests {
    use std::io::Write;
    use std::sync::Arc;

    use super::*;
    use crate::error::ErrorCode;
    use crate::framing::{RequestReader, write_reply};
    use crate::request::{Attachment, Backup, GetStatus, Response};

    /// Returns a client after its handshake, and the server's end, which has sent `replies`.
    fn connect_client(replies: &str) -> (Client, UnixStream) {
        let (stream, mut server) = UnixStream::pair().unwrap();
        write_reply(&server, Reply::Result(Response::Server(ServerReport::default()))).unwrap();
        server.write_all(replies.as_bytes()).unwrap();
        (Client::new(stream).unwrap(), server)
    }

    #[test]
    fn a_backup_request_passes_its_file_and_reports_progress() {
        let (mut client, server) =
            connect_client("{\"progress\":{\"done\":1,\"total\":2}}\n{\"result\":null}\n");
        let destination = Attachment(Some(Arc::new(tempfile::tempfile().unwrap())));
        let mut updates = Vec::new();
        let response = client.call_with_progress(
            Backup { full: false, replaces: None, destination },
            &mut |done, total| {
                updates.push((done, total));
                ControlFlow::Continue(())
            },
        );
        assert!(response.unwrap().is_none());
        assert_eq!(updates, [(1, 2)]);

        let mut reader = RequestReader::new(&server);
        let [_handshake, request] = [(); 2].map(|()| reader.read_request().unwrap().unwrap());
        assert!(matches!(request, Ok(Request::Backup(backup)) if backup.destination.0.is_some()));
    }

    #[test]
    fn a_server_error_and_a_response_of_another_type_are_distinct_errors() {
        let (mut client, _server) =
            connect_client("{\"error\":{\"kind\":\"busy\",\"message\":\"m\"}}\n{\"result\":{}}\n");
        assert!(matches!(
            client.call(GetStatus {}),
            Err(ClientError::Server(ErrorResponse { code: ErrorCode::Busy, .. }))
        ));
        assert!(matches!(client.call(GetStatus {}), Err(ClientError::InvalidReply(_))));
    }
}
