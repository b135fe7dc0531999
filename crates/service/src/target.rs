//! Executes control requests on a volume: through its server if it has one, and otherwise in this
//! process. Both paths end in the same handler.

use std::ops::ControlFlow;
use std::path::Path;

use serde::Serialize;
use sluicebox_control::request::{GetHeader, GetStatus};
use sluicebox_control::response::{ServerReport, StatusReport};
use sluicebox_control::{Client, Command, Request};
use sluicebox_volume::{KeyManager, Volume};

use crate::error::Result;
use crate::open::{OpenOptions, OpenVolume};
use crate::os::signals;
use crate::ui::Ui;
use crate::{discovery, handler};

/// The volume that a VOLUME argument names.
pub struct Target {
    connection: Connection,
    ui: Ui,
}

enum Connection {
    Server(Box<Client>),
    Local(Box<OpenVolume>),
}

/// The state of a volume and of its server.
#[derive(Clone, Debug, Default, Serialize)]
pub struct TargetStatus {
    /// The volume.
    #[serde(flatten)]
    pub volume: StatusReport,
    /// The server, if the volume is served.
    pub server: Option<ServerReport>,
}

impl Target {
    /// Connects to the server of `volume`, or else opens the volume read-only.
    pub fn open_for_reading(volume: &Path, options: &OpenOptions) -> Result<Self> {
        Self::open(volume, options, false)
    }

    /// Connects to the server of `volume`, or else opens the volume for writing.
    pub fn open_for_writing(volume: &Path, options: &OpenOptions) -> Result<Self> {
        Self::open(volume, options, true)
    }

    fn open(volume: &Path, options: &OpenOptions, writable: bool) -> Result<Self> {
        let Some(client) = discovery::find_servers(volume, options.ui)?.pop() else {
            return Ok(Self::from_volume(options.open(volume, writable)?, options.ui));
        };
        options.check_uuid(client.server().uuid)?;
        Ok(Self::from_client(client, options.ui))
    }

    /// Like [`open_for_writing`](Self::open_for_writing), but needs an owner's key even if the volume
    /// is served. `prepare` runs after the header is checked against the counter, and before any write.
    pub(crate) fn open_with_key_manager<T>(
        volume: &Path,
        options: &OpenOptions,
        prepare: impl FnOnce(&KeyManager) -> Result<T>,
    ) -> Result<(Self, T)> {
        if let Some(mut client) = discovery::find_servers(volume, options.ui)?.pop() {
            let prepared = prepare(&unlock_served_header(&mut client, options)?)?;
            return Ok((Self::from_client(client, options.ui), prepared));
        }
        let (open_volume, prepared) = options.open_with_key_manager(volume, prepare)?;
        Ok((Self::from_volume(open_volume, options.ui), prepared))
    }

    pub(crate) fn from_client(client: Client, ui: Ui) -> Self {
        Self { connection: Connection::Server(Box::new(client)), ui }
    }

    fn from_volume(open_volume: OpenVolume, ui: Ui) -> Self {
        Self { connection: Connection::Local(Box::new(open_volume)), ui }
    }

    /// The volume's server. `None` if the volume is open in this process.
    pub fn server(&self) -> Option<&ServerReport> {
        match &self.connection {
            Connection::Server(client) => Some(client.server()),
            Connection::Local(_) => None,
        }
    }

    /// Whether a server has the volume open, and so can continue work in the background.
    pub fn is_served(&self) -> bool {
        self.server().is_some()
    }

    /// Executes `command`, and then closes the volume if it is open in this process. `label` is
    /// the text of the progress bar.
    pub fn execute<C: Command>(mut self, command: C, label: &'static str) -> Result<C::Response> {
        let result = self.execute_without_closing(command, label);
        let close_result = match self.connection {
            Connection::Local(open_volume) => open_volume.close(),
            Connection::Server(_) => Ok(()),
        };
        result.and_then(|response| close_result.map(|()| response))
    }

    /// Like [`execute`](Self::execute), for a volume that is open read-only and needs no close.
    pub(crate) fn execute_without_closing<C: Command>(
        &mut self,
        command: C,
        label: &'static str,
    ) -> Result<C::Response> {
        let progress = self.ui.start_progress_bar(label);
        let on_progress = &mut |done, total| {
            progress.update(done, total);
            signals::check_interrupted().map_or(ControlFlow::Break(()), ControlFlow::Continue)
        };
        let open_volume = match &mut self.connection {
            Connection::Server(client) => {
                return Ok(client.call_with_progress(command, on_progress)?);
            }
            Connection::Local(open_volume) => open_volume,
        };
        // A signal cancels the request through `on_progress`, so that the volume is still closed.
        signals::defer_interrupts()?;
        let request = command.into();
        let response = handler::handle_request(open_volume, &request, on_progress)?;
        if matches!(request, Request::RegionRemove(_) | Request::MirrorRemove(_)) {
            free_removed_extents(&open_volume.volume)?;
        }
        Ok(C::extract_response(response).expect("the handler returns the variant of its request"))
    }

    /// Returns the state of the volume and of its server.
    pub fn get_status(self) -> Result<TargetStatus> {
        let server = self.server().cloned();
        Ok(TargetStatus { volume: self.execute(GetStatus {}, "Reading")?, server })
    }
}

/// Returns the state of every running server, or with `options.uuid` of that volume's servers.
pub fn list_servers(options: &OpenOptions) -> Vec<TargetStatus> {
    (discovery::connect_to_all(options.ui).into_iter())
        .filter(|client| options.check_uuid(client.server().uuid).is_ok())
        // A server that stops before it responds is omitted.
        .flat_map(|client| Target::from_client(client, options.ui).get_status())
        .collect()
}

/// Fetches the server's header and unlocks it in this process, so that no key crosses the socket.
pub(crate) fn unlock_served_header(
    client: &mut Client,
    options: &OpenOptions,
) -> Result<KeyManager> {
    options.check_uuid(client.server().uuid)?;
    let header = client.call(GetHeader {})?.header;
    options.unlock_key_manager(&header, client.server().image.as_ref())
}

/// Trims the extents of a removed region or mirror, as a server does in the background. If a
/// conversion, mirror or rekey is unfinished, which could take hours, all work is left to a server.
fn free_removed_extents(volume: &Volume) -> Result<()> {
    let status = volume.status();
    if status.rekey.is_none()
        && !status.regions.iter().any(|(region, _)| region.has_background_task)
    {
        while signals::check_interrupted().is_ok() && volume.advance_background_task()? {}
    }
    Ok(())
}
