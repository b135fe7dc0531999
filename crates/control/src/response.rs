//! The responses and events. Paths are strings, since JSON cannot hold arbitrary bytes.
//!
//! A field with `#[serde(default)]` is one that a server of an earlier version may omit.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::Range;

use serde::{Deserialize, Serialize};
use uuid::Uuid;

/// The response to a request that returns no data: `{}`.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
pub struct Empty {}

/// A server process and its addresses.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct ServerReport {
    /// The process ID.
    pub pid: u32,
    /// A random ID for this run of the server. Version 0.1.0 sends none.
    pub instance: Option<Uuid>,
    /// The volume's UUID.
    pub uuid: Uuid,
    /// The absolute path or the URI of the image.
    pub image: String,
    /// Equal for every path of one image, and different for a copy.
    pub image_identity: String,
    /// The NBD URI of the default export.
    pub uri: String,
    /// The path of the NBD socket, unless the server listens on TCP.
    pub socket: Option<String>,
    /// The path of the control socket.
    pub control: String,
    /// The paths of the connected `/dev/nbdN` devices.
    pub devices: Vec<String>,
    /// The number of NBD connections.
    pub connections: usize,
    /// The names of the regions that have an NBD client.
    pub regions_in_use: BTreeSet<String>,
    /// The log file of a server that `attach` started.
    pub log: Option<String>,
    /// Whether all keys are locked in memory.
    #[serde(default)]
    pub keys_locked: bool,
    /// Whether the data buffers are locked in memory.
    #[serde(default)]
    pub buffers_locked: bool,
}

/// The state of an open volume.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct StatusReport {
    /// The volume's UUID.
    pub uuid: Uuid,
    /// The absolute path or the URI of the image.
    pub image: String,
    /// The size in bytes.
    pub size: u64,
    /// The cipher of new writes.
    pub cipher: String,
    /// The number of allocated flakes for each cipher.
    pub flakes_by_cipher: BTreeMap<String, u64>,
    /// The regions that the key opens.
    pub regions: Vec<RegionReport>,
    /// The unfinished rekey, if there is one.
    pub rekey: Option<RekeyProgressReport>,
    /// The counter's value, unless the volume was opened without its counter.
    pub counter: Option<u64>,
    /// The path of the counter file.
    pub counter_path: Option<String>,
    /// The TPM that pins the counter, if there is one.
    pub tpm: Option<TpmReport>,
    /// The number of authentication failures since the volume was opened.
    pub integrity_errors: u64,
    /// The number of failed storage reads since the volume was opened.
    #[serde(default)]
    pub storage_errors: u64,
    /// Whether the volume is open read-only.
    pub read_only: bool,
    /// Whether a key was removed since the last rekey.
    pub rekey_due: bool,
    /// The error after which the volume rejects all writes, if there was one.
    pub failure: Option<String>,
    /// Set if this is a LUKS volume.
    pub luks: Option<LuksReport>,
}

impl StatusReport {
    /// Finds a region by `name`, ignoring case. The empty name selects the first region.
    pub fn find_region(&self, name: &str) -> Option<&RegionReport> {
        let name = name.to_lowercase();
        self.regions.iter().find(|region| name.is_empty() || region.name.to_lowercase() == name)
    }
}

/// The state of a counter's TPM.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct TpmReport {
    /// The TPM's address.
    pub tcti: String,
    /// The NV index, in hexadecimal.
    pub index: String,
    /// The time between pins while the volume is written.
    pub interval_seconds: u64,
    /// The counter value that was pinned last.
    pub pinned: u64,
    /// The number of commits after `pinned`.
    pub unpinned_commits: u64,
    /// The age of the oldest unpinned commit, if it is known.
    pub unpinned_seconds: Option<u64>,
    /// The error of the last attempt to pin, if it failed.
    pub failure: Option<String>,
}

/// The fields that only a LUKS volume has.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct LuksReport {
    /// The header version, 1 or 2.
    pub version: u16,
    /// The encryption sector size in bytes.
    pub sector_size: u32,
    /// States which protections LUKS lacks.
    pub warning: String,
}

/// Which existing data is re-encrypted after a cipher switch.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum Conversion {
    /// All data, in the background.
    #[default]
    All,
    /// The nuggets that clients read.
    Reads,
    /// No data.
    None,
}

/// The state of a region.
#[derive(Clone, Debug, Default, Serialize, Deserialize)]
pub struct RegionReport {
    /// The name of the region and of its NBD export.
    pub name: String,
    /// The size in bytes.
    pub size: u64,
    /// The cipher of new writes; with a mirror, that of the strong copy.
    pub cipher: String,
    /// The conversion in progress.
    pub convert: Conversion,
    /// With [`Conversion::Reads`], the number of following nuggets that are converted too.
    #[serde(rename = "ahead")]
    pub lookahead_nuggets: Option<u32>,
    /// The fast copy, if there is one.
    pub mirror: Option<MirrorReport>,
    /// Whether a background task has unfinished work in the region.
    #[serde(rename = "sweeping")]
    pub has_background_task: bool,
    /// The bytes that the background task has processed. Set only by the process that runs it.
    #[serde(rename = "swept")]
    pub processed_bytes: Option<u64>,
}

/// The fast copy of a region.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct MirrorReport {
    /// The copy's cipher.
    pub cipher: String,
    /// Whether the copy has all of the region's data.
    pub built: bool,
}

/// A finished backup.
#[derive(Debug, Serialize, Deserialize)]
pub struct BackupReport {
    /// The point in time that the backup captures, in RFC 3339.
    pub time: String,
    /// Whether a previous backup was updated.
    pub incremental: bool,
    /// The bytes of data in the backup.
    #[serde(rename = "held")]
    pub stored_bytes: u64,
    /// The bytes that were copied from the volume.
    pub copied: u64,
    /// The bytes of the previous backup that were verified.
    #[serde(default)]
    pub checked: u64,
    /// The bytes that were damaged in the previous backup, and were copied again.
    #[serde(default)]
    pub repaired: u64,
    /// The data that the volume could not return, and that the backup lacks.
    #[serde(flatten)]
    pub damage: DamageReport,
    /// The damaged flakes that were recovered from a mirror or from the previous backup.
    #[serde(rename = "rescued_flakes")]
    pub recovered_flakes: u64,
}

/// A region after it has grown.
#[derive(Debug, Serialize, Deserialize)]
pub struct GrowReport {
    /// The region.
    #[serde(flatten)]
    pub region: RegionReport,
    /// The kernel devices that are connected to the region.
    pub devices: Vec<ResizedDevice>,
}

/// The result of resizing one `/dev/nbdN`.
#[derive(Debug, Serialize, Deserialize)]
pub struct ResizedDevice {
    /// The device's path.
    pub path: String,
    /// Set if the device still has its old size.
    pub error: Option<String>,
}

/// The progress of an unfinished rekey.
#[derive(Clone, Debug, Serialize, Deserialize)]
pub struct RekeyProgressReport {
    /// The bytes that are re-encrypted. Set only by the process that runs the rekey.
    pub done: Option<u64>,
    /// The bytes to re-encrypt.
    pub total: u64,
    /// Whether all data is re-encrypted, and the old ciphertext is being overwritten.
    pub wiping: bool,
}

/// The result of a rekey.
#[derive(Debug, Serialize, Deserialize)]
pub struct RekeyReport {
    /// Whether the previous keys decrypt nothing in the image any more.
    pub finished: bool,
    /// The keyslots that keep access.
    #[serde(flatten)]
    pub keys: KeysReport,
}

/// The result of destroying the mirror keys.
#[derive(Debug, Serialize, Deserialize)]
pub struct PanicReport {
    /// The regions whose fast copy was destroyed.
    pub regions: Vec<String>,
    /// The subset of `regions` whose strong copy may still have data under a previous cipher.
    pub unconverted: Vec<String>,
}

/// The result of a verification.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct VerifyReport {
    /// The bytes of data that were verified.
    pub checked: u64,
    /// The data that no copy can return.
    #[serde(flatten)]
    pub damage: DamageReport,
    /// The number of bad copies of metadata or mirrored data whose other copy is intact.
    pub damaged_copies: u64,
    /// How many of `damaged_copies` the storage cannot read. The rest fail authentication.
    #[serde(default)]
    pub unreadable_copies: u64,
    /// Whether the bad copies were rewritten.
    pub repaired: bool,
    /// Whether the image was compared with its counter.
    pub freshness_checked: bool,
}

/// The data that a volume cannot return.
#[derive(Debug, Default, Serialize, Deserialize)]
pub struct DamageReport {
    /// The ranges that fail authentication or cannot be read.
    pub damaged: Vec<ByteRange>,
    /// The number of bytes that fail authentication or cannot be read.
    pub damaged_bytes: u64,
    /// The subset of `damaged` that the storage cannot read.
    #[serde(default)]
    pub unreadable: Vec<ByteRange>,
    /// How many of `damaged_bytes` the storage cannot read.
    #[serde(default)]
    pub unreadable_bytes: u64,
}

impl DamageReport {
    /// The number of bytes that fail authentication.
    pub fn count_corrupt_bytes(&self) -> u64 {
        self.damaged_bytes.saturating_sub(self.unreadable_bytes)
    }
}

/// A range of bytes in a region.
#[derive(Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
pub struct ByteRange {
    /// The region's name.
    pub region: String,
    /// The offset within the region.
    pub offset: u64,
    /// The length in bytes.
    pub length: u64,
}

impl ByteRange {
    /// The range `bytes` of `region`.
    pub fn new(region: &str, bytes: &Range<u64>) -> Self {
        Self { region: region.to_owned(), offset: bytes.start, length: bytes.end - bytes.start }
    }
}

/// The volume's header.
#[derive(Debug, Serialize, Deserialize)]
pub struct HeaderReport {
    /// The header's bytes, as the image stores them.
    #[serde(with = "hex")]
    pub header: Vec<u8>,
}

/// The volume's keyslots.
#[derive(Debug, Serialize, Deserialize)]
pub struct KeysReport {
    /// The keyslots.
    pub keyslots: Vec<KeyslotReport>,
    /// Whether a key was removed since the last rekey.
    pub rekey_due: bool,
    /// Whether a rekey is unfinished.
    pub rekeying: bool,
}

/// The kind of key that opens a keyslot.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Serialize, Deserialize)]
#[serde(rename_all = "snake_case")]
pub enum KeyslotKind {
    /// A passphrase or a key file.
    Passphrase,
    /// A generated recovery key.
    Recovery,
    /// An age or SSH private key.
    Recipient,
}

/// One keyslot.
#[derive(Debug, Serialize, Deserialize)]
pub struct KeyslotReport {
    /// The keyslot's name.
    pub label: String,
    /// The kind of key.
    pub kind: KeyslotKind,
    /// The only region that the key opens. `None` for an owner's key.
    pub region: Option<String>,
    /// The key derivation function of a passphrase.
    pub kdf: Option<String>,
    /// The function's memory cost in bytes.
    pub kdf_memory: Option<u64>,
    /// The function's number of passes.
    pub kdf_iterations: Option<u32>,
    /// The public key of a recipient.
    pub recipient: Option<String>,
    /// The label of the key that added this keyslot.
    pub added_by: Option<String>,
    /// Whether the key `added_by` has been removed.
    pub added_by_removed_key: bool,
}

/// An event on a connection that has subscribed.
#[derive(Debug, PartialEq, Serialize, Deserialize)]
#[serde(tag = "kind", rename_all = "snake_case")]
pub enum EventReport {
    /// All data of a region has its new cipher.
    SwitchFinished {
        /// The region's name.
        region: String,
        /// The new cipher.
        cipher: String,
    },
    /// A mirror has all of its region's data.
    MirrorBuilt {
        /// The region's name.
        region: String,
    },
    /// The previous keys decrypt nothing in the image any more.
    RekeyFinished,
    /// Every copy of this range failed authentication.
    IntegrityError(ByteRange),
    /// One of two redundant copies failed authentication.
    DamagedCopy {
        /// The kind of structure that the copy holds.
        #[serde(rename = "what")]
        structure: String,
    },
}
