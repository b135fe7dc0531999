//! The requests, and the table that pairs each with its response type.
//!
//! Unknown fields are rejected. An empty `region` field selects the first region.

use std::fs::File;
use std::sync::Arc;

use serde::de::DeserializeOwned;
use serde::{Deserialize, Serialize};

use crate::response::{
    BackupReport, Conversion, Empty, GrowReport, HeaderReport, KeysReport, PanicReport,
    RegionReport, RekeyReport, ServerReport, StatusReport, VerifyReport,
};

/// A request with a statically known response type.
pub trait Command: Into<Request> {
    /// The value that a successful request returns.
    type Response: DeserializeOwned;

    /// Returns the value in `response`, or `None` if `response` belongs to another command.
    fn extract_response(response: Response) -> Option<Self::Response>;
}

/// Each row is `Variant(RequestType) -> ResponseType`. The variant in snake case is the value of
/// the `command` field.
macro_rules! define_commands {
    ($($variant:ident($request:ident) -> $response:ty,)*) => {
        /// Any request, as a server receives it.
        #[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
        #[serde(tag = "command", rename_all = "snake_case")]
        pub enum Request {
            $(#[doc = concat!("See [`", stringify!($request), "`].")] $variant($request),)*
        }

        /// Any response, as a server sends it. The JSON has no tag: the client knows its request.
        #[derive(Debug, Serialize)]
        #[serde(untagged)]
        #[allow(clippy::large_enum_variant, reason = "a response is built once and then sent")]
        pub enum Response {
            $(#[doc = concat!("Answers [`", stringify!($request), "`].")] $variant($response),)*
        }

        $(
            impl From<$request> for Request {
                fn from(request: $request) -> Self {
                    Self::$variant(request)
                }
            }

            impl Command for $request {
                type Response = $response;

                fn extract_response(response: Response) -> Option<$response> {
                    if let Response::$variant(value) = response { Some(value) } else { None }
                }
            }
        )*
    };
}

define_commands! {
    Server(GetServerInfo) -> ServerReport,
    Stop(Stop) -> Empty,
    Status(GetStatus) -> StatusReport,
    Verify(Verify) -> VerifyReport,
    Events(SubscribeToEvents) -> Empty,
    Switch(SwitchCipher) -> RegionReport,
    RegionAdd(AddRegion) -> RegionReport,
    RegionRemove(RemoveRegion) -> Empty,
    MirrorAdd(AddMirror) -> RegionReport,
    MirrorRemove(RemoveMirror) -> RegionReport,
    Panic(DestroyMirrorKeys) -> PanicReport,
    Rekey(Rekey) -> RekeyReport,
    Grow(Grow) -> GrowReport,
    Backup(Backup) -> Option<BackupReport>,
    Header(GetHeader) -> HeaderReport,
    KeyList(ListKeys) -> KeysReport,
    KeyChange(ChangeKeys) -> KeysReport,
    Erase(Erase) -> Empty,
}

/// Describes the server, without accessing its volume.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct GetServerInfo {}

/// Stops the server. The response is sent after the volume is closed and the image is unlocked.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Stop {
    /// Stop even if an NBD client is connected.
    #[serde(default)]
    pub force: bool,
}

/// Returns the volume's state.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct GetStatus {}

/// Authenticates all allocated data and metadata.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Verify {}

/// After the response, the connection carries only events.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SubscribeToEvents {}

/// Changes the cipher of a region.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct SwitchCipher {
    /// The cipher of new writes.
    pub cipher: String,
    /// Which existing data is re-encrypted.
    #[serde(default)]
    pub convert: Conversion,
    /// With [`Conversion::Reads`], the number of following nuggets that are converted too.
    #[serde(rename = "ahead")]
    pub lookahead_nuggets: Option<u32>,
    /// The region's name.
    #[serde(default)]
    pub region: String,
    /// Allow an experimental cipher.
    #[serde(default)]
    pub experimental: bool,
    /// Respond only when the conversion has finished.
    #[serde(default)]
    pub wait: bool,
}

/// Adds an empty region.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AddRegion {
    /// The name of the region and of its NBD export.
    pub name: String,
    /// The size in bytes.
    pub size: u64,
    /// The cipher. The default is `auto`.
    pub cipher: Option<String>,
    /// Allow an experimental cipher.
    #[serde(default)]
    pub experimental: bool,
}

/// Destroys a region's key.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RemoveRegion {
    /// The region's name.
    pub name: String,
    /// Remove the region even if an NBD client is connected to it.
    #[serde(default)]
    pub force: bool,
}

/// Adds a second copy of a region.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct AddMirror {
    /// The second cipher.
    pub cipher: String,
    /// The region's name.
    #[serde(default)]
    pub region: String,
    /// Allow an experimental cipher.
    #[serde(default)]
    pub experimental: bool,
    /// Respond only when the mirror is built.
    #[serde(default)]
    pub wait: bool,
}

/// Destroys the key of a region's fast copy.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct RemoveMirror {
    /// The region's name.
    #[serde(default)]
    pub region: String,
}

/// Destroys the key of every fast copy.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct DestroyMirrorKeys {}

/// Rotates the volume's keys, and re-encrypts its data.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Rekey {
    /// The encoded key change, which the client prepared with an owner's key.
    #[serde(rename = "order", with = "hex")]
    pub key_change: Vec<u8>,
    /// Respond only when all data is re-encrypted.
    #[serde(default)]
    pub wait: bool,
}

/// Makes a region larger.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Grow {
    /// The new size in bytes.
    pub size: u64,
    /// Add `size` to the current size.
    #[serde(default)]
    pub relative: bool,
    /// The region's name.
    #[serde(default)]
    pub region: String,
}

/// Writes a backup into the attached file.
///
/// The response is `None` if an incremental backup is impossible because the volume was rekeyed.
/// The file is then unchanged.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Backup {
    /// Copy all data, instead of updating the backup in the file.
    #[serde(default)]
    pub full: bool,
    /// The time and sequence number of the backup to be replaced. The request fails if that
    /// version is later than the volume's.
    #[serde(default)]
    pub replaces: Option<(u64, u64)>,
    /// The file to write.
    #[serde(skip)]
    pub destination: Attachment,
}

/// An open file that is passed as `SCM_RIGHTS` with the request's line.
#[derive(Clone, Debug, Default)]
pub struct Attachment(pub Option<Arc<File>>);

impl PartialEq for Attachment {
    fn eq(&self, other: &Self) -> bool {
        self.0.as_ref().map(Arc::as_ptr) == other.0.as_ref().map(Arc::as_ptr)
    }
}

impl Eq for Attachment {}

/// Returns the encrypted header. The client unlocks it, so that no key crosses the socket.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct GetHeader {}

/// Lists the keyslots.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ListKeys {}

/// Adds or removes a keyslot.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct ChangeKeys {
    /// The encoded key change, which the client prepared with an owner's key.
    #[serde(rename = "order", with = "hex")]
    pub key_change: Vec<u8>,
}

/// Destroys every keyslot.
#[derive(Clone, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(deny_unknown_fields)]
pub struct Erase {
    /// The encoded key change, which the client prepared with an owner's key.
    #[serde(rename = "order", with = "hex")]
    pub key_change: Vec<u8>,
}
