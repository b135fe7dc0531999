//! The server's side of fixed newstyle negotiation.
//!
//! It never reads past the end of an option, so no buffered input carries over into TLS or into the
//! transmission phase.

use std::io;
use std::sync::Arc;

use sluicebox_block::BlockDevice;
use sluicebox_frontend::acquire_permits;
use tokio::io::{AsyncRead, AsyncReadExt};
use tokio::sync::{OwnedSemaphorePermit, Semaphore};
use tokio::time::timeout;

use crate::limits::{ADMISSION_TIMEOUT, MAX_OPTION_BYTES};
use crate::protocol::constants::OPT_STARTTLS;
use crate::protocol::option_reply::{OptionReply, encode_greeting};
use crate::protocol::{ClientFlags, ClientOption, OptionError, OptionHeader, TransmissionParams};
use crate::stream::{Stream, write_and_flush};
use crate::tls::Tls;

/// The devices that a server exports. The set may change; a connection keeps its device.
pub trait Exports: Send + Sync + 'static {
    /// Returns the export names for `NBD_OPT_LIST`.
    fn list_names(&self) -> Vec<String>;

    /// Returns the device of the export `name`. The empty name selects the default export.
    fn find_device(&self, name: &str) -> Option<Arc<dyn BlockDevice>>;
}

/// The result of a successful handshake.
pub struct NegotiatedExport {
    /// The export name that the client sent.
    pub name: String,
    pub device: Arc<dyn BlockDevice>,
    pub params: TransmissionParams,
    /// Counts the connection against the server's connection limit.
    pub connection_permit: OwnedSemaphorePermit,
}

/// Runs the handshake. Returns the stream for the transmission phase and the selected export, or
/// `None` if the client sends `NBD_OPT_ABORT`. If `tls` is given, the client must start TLS first.
pub async fn negotiate_export(
    mut stream: Box<dyn Stream>,
    tls: Option<&Tls>,
    exports: &dyn Exports,
    connection_permits: &Arc<Semaphore>,
) -> io::Result<Option<(Box<dyn Stream>, NegotiatedExport)>> {
    write_and_flush(&mut stream, &encode_greeting()).await?;
    let client_flags = ClientFlags::parse(stream.read_u32().await?)?;
    if let Some(tls) = tls {
        if !wait_for_starttls(&mut stream).await? {
            return Ok(None);
        }
        stream = tls.accept(stream).await?;
    }
    let mut negotiation = Negotiation {
        exports,
        connection_permits,
        client_flags,
        has_tls: tls.is_some(),
        structured_replies: false,
        allocation_context_export: None,
    };
    loop {
        let (header, data) = receive_option(&mut stream).await?;
        let mut reply = OptionReply::new(header.code);
        let result = negotiation.handle_option(header, data.as_deref(), &mut reply).await;
        match send_reply(&mut stream, header, reply, result).await? {
            None | Some(NextPhase::Negotiation) => {}
            Some(NextPhase::Abort) => return Ok(None),
            Some(NextPhase::Transmission(export)) => return Ok(Some((stream, export))),
        }
    }
}

/// Rejects every option until `NBD_OPT_STARTTLS`, which returns true, or `NBD_OPT_ABORT`, which
/// returns false. This function has no negotiation state and no access to the exports, so a
/// plaintext option can neither affect the session nor reveal an export.
async fn wait_for_starttls(stream: &mut Box<dyn Stream>) -> io::Result<bool> {
    loop {
        let (header, data) = receive_option(stream).await?;
        let result = match data.as_deref().map(|data| ClientOption::parse(header.code, data)) {
            Some(Ok(ClientOption::StartTls)) => Ok(true),
            Some(Ok(ClientOption::Abort)) => Ok(false),
            _ if header.code == OPT_STARTTLS => Err(OptionError::Malformed),
            _ => Err(OptionError::TlsRequired),
        };
        let mut reply = OptionReply::new(header.code);
        let result = result.inspect(|_| reply.append_ack());
        if let Some(starts_tls) = send_reply(stream, header, reply, result).await? {
            return Ok(starts_tls);
        }
    }
}

/// Sends `reply`, with an error reply appended if `result` is an error. Returns `result.ok()`, or
/// fails if `result` is an error and the option has no error reply.
async fn send_reply<T>(
    stream: &mut Box<dyn Stream>,
    header: OptionHeader,
    mut reply: OptionReply,
    result: Result<T, OptionError>,
) -> io::Result<Option<T>> {
    match result {
        Ok(_) => {}
        Err(error) if header.has_error_reply() => reply.append_error(error),
        Err(error) => return Err(io::Error::other(error)),
    }
    write_and_flush(stream, reply.as_bytes()).await?;
    Ok(result.ok())
}

/// Reads one option. Data longer than [`MAX_OPTION_BYTES`] is discarded and returned as `None`.
async fn receive_option(
    stream: &mut (impl AsyncRead + Unpin),
) -> io::Result<(OptionHeader, Option<Vec<u8>>)> {
    let mut header = [0; OptionHeader::SIZE];
    stream.read_exact(&mut header).await?;
    let header = OptionHeader::parse(&header)?;
    if header.length as usize > MAX_OPTION_BYTES {
        tokio::io::copy(&mut stream.take(header.length.into()), &mut tokio::io::sink()).await?;
        return Ok((header, None));
    }
    let mut data = vec![0; header.length as usize];
    stream.read_exact(&mut data).await?;
    Ok((header, Some(data)))
}

enum NextPhase {
    Negotiation,
    Abort,
    Transmission(NegotiatedExport),
}

struct Negotiation<'a> {
    exports: &'a dyn Exports,
    connection_permits: &'a Arc<Semaphore>,
    client_flags: ClientFlags,
    has_tls: bool,
    structured_replies: bool,
    /// The name of the export for which `base:allocation` is selected.
    allocation_context_export: Option<String>,
}

impl Negotiation<'_> {
    /// Applies one option, and appends its successful replies to `reply`. `data` is `None` if it
    /// was too long to store.
    async fn handle_option(
        &mut self,
        header: OptionHeader,
        data: Option<&[u8]>,
        reply: &mut OptionReply,
    ) -> Result<NextPhase, OptionError> {
        if header.resets_contexts() {
            self.allocation_context_export = None;
        }
        let mut next_phase = NextPhase::Negotiation;
        match ClientOption::parse(header.code, data.ok_or(OptionError::TooBig)?)? {
            ClientOption::ExportName(name) => {
                let (device, params) = self.find_export(name)?;
                reply.append_export_name_reply(params, self.client_flags);
                return self.admit_client(name, device, params).await;
            }
            ClientOption::Abort => next_phase = NextPhase::Abort,
            ClientOption::List => {
                self.exports.list_names().iter().for_each(|name| reply.append_list_entry(name));
            }
            ClientOption::Info { name, requests_block_size, is_go } => {
                let (device, params) = self.find_export(name)?;
                if is_go {
                    next_phase = self.admit_client(name, device, params).await?;
                }
                reply.append_export_info(params);
                if requests_block_size {
                    reply.append_block_size_info();
                }
            }
            ClientOption::StartTls if self.has_tls => return Err(OptionError::TlsAlreadyActive),
            ClientOption::StartTls => return Err(OptionError::Unsupported),
            ClientOption::StructuredReply => self.structured_replies = true,
            ClientOption::MetaContext { is_selection: true, .. } if !self.structured_replies => {
                return Err(OptionError::StructuredRepliesRequired);
            }
            ClientOption::MetaContext { name, matches_allocation, is_selection } => {
                self.find_export(name)?;
                if matches_allocation {
                    reply.append_allocation_context(is_selection);
                }
                if matches_allocation && is_selection {
                    self.allocation_context_export = Some(name.to_owned());
                }
            }
        }
        reply.append_ack();
        Ok(next_phase)
    }

    fn find_export(
        &self,
        name: &str,
    ) -> Result<(Arc<dyn BlockDevice>, TransmissionParams), OptionError> {
        let device = self.exports.find_device(name).ok_or(OptionError::UnknownExport)?;
        let params = TransmissionParams {
            size: device.size(),
            read_only: device.is_read_only(),
            can_trim: device.can_trim(),
            structured_replies: self.structured_replies,
            block_status: self.allocation_context_export.as_deref() == Some(name),
        };
        Ok((device, params))
    }

    /// Waits up to [`ADMISSION_TIMEOUT`] for a connection permit.
    async fn admit_client(
        &self,
        name: &str,
        device: Arc<dyn BlockDevice>,
        params: TransmissionParams,
    ) -> Result<NextPhase, OptionError> {
        let permit = timeout(ADMISSION_TIMEOUT, acquire_permits(self.connection_permits, 1)).await;
        let connection_permit = permit.map_err(|_| OptionError::TooManyConnections)?;
        let name = name.to_owned();
        Ok(NextPhase::Transmission(NegotiatedExport { name, device, params, connection_permit }))
    }
}
