//! The commit record: one entry of the transaction journal.

use std::collections::BTreeMap;

use borsh::{BorshDeserialize, BorshSerialize};

use crate::cipher_usage::CipherUsage;
use crate::error::{
    InvalidField, check_equal, check_field, check_range, check_sequence, validate_each,
};
use crate::geometry::Geometry;
use crate::header::{CounterId, Digest, encode};
use crate::keys::keyring::CipherMetadata;
use crate::node::{Pointer, Roots};
use crate::units::{BlockIndex, ExtentIndex, FLAKE_SIZE, FlakeSet, NuggetIndex};

/// The maximum length in bytes of a record's host name.
const MAX_HOSTNAME_LENGTH: usize = 64;
/// An upper bound on the encoded size of a record without its changes.
pub const RECORD_FIXED_SIZE: usize = 1024;

/// Returns the host name, truncated to the 64 bytes that a record holds.
pub fn get_truncated_hostname(platform: &dyn crate::Platform) -> String {
    platform.host()[..platform.host().floor_char_boundary(MAX_HOSTNAME_LENGTH)].to_owned()
}

/// The location and identity of one record.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct RecordRef {
    /// The position in the record ring.
    pub position: u64,
    /// The hash of the encoded record.
    pub digest: Digest,
}

/// The block that stores a flake's ciphertext, and the metadata that decrypts it.
#[derive(Clone, Copy, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct FlakeLocation {
    /// The flake's cipher metadata.
    pub entry: CipherMetadata,
    /// A block of the journal's data ring or of an extent.
    pub block: BlockIndex,
}

/// The extent of a nugget, and its written flakes.
#[derive(Clone, Copy, Default, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct NuggetLocation {
    /// The nugget's extent. It is `None` only if `written` is empty.
    pub extent: Option<ExtentIndex>,
    /// The extent that the nugget is migrating from, while it still stores some flakes.
    pub previous_extent: Option<ExtentIndex>,
    /// The flakes that hold data. The others read as zeros.
    pub written: FlakeSet,
}

/// One transaction's change to one nugget.
#[derive(BorshSerialize, BorshDeserialize)]
pub struct NuggetChange {
    /// The changed nugget.
    pub nugget: NuggetIndex,
    /// The nugget's location after the change.
    pub nugget_location: NuggetLocation,
    /// The flakes that have new ciphertext.
    pub new_flakes: FlakeSet,
    /// One location for each of `new_flakes`, in ascending order of position.
    pub flake_locations: Vec<FlakeLocation>,
}

impl NuggetChange {
    /// Returns the maximum number of bytes that a change of `flake_count` flakes adds to a record,
    /// including the three extents that it may allocate or free.
    pub fn max_encoded_size(flake_count: usize) -> usize {
        50 + 3 * 5 + flake_count * 40
    }

    fn validate(&self, geometry: &Geometry) -> Result<(), InvalidField> {
        let NuggetLocation { extent, previous_extent, written } = self.nugget_location;
        check_range("nugget", self.nugget.0, 0..=geometry.nugget_count - 1)?;
        extent.map_or(Ok(()), |extent| check_extent("extent", extent, geometry))?;
        previous_extent
            .map_or(Ok(()), |extent| check_extent("previous_extent", extent, geometry))?;
        check_field(
            extent.is_some() || written.is_empty(),
            "written_count",
            written.len(),
            "0 in a nugget without an extent",
        )?;
        check_field(
            (self.new_flakes - written).is_empty(),
            "new_flakes",
            format_args!("{:#x}", self.new_flakes.0),
            format_args!("a subset of {:#x}", written.0),
        )?;
        check_equal("flake_location_count", self.flake_locations.len(), self.new_flakes.len())?;
        let last_block = geometry.image_length() / FLAKE_SIZE as u64 - 1;
        self.flake_locations
            .iter()
            .try_for_each(|location| check_range("block", location.block.0, 0..=last_block))
    }
}

fn check_extent(field: &str, extent: ExtentIndex, geometry: &Geometry) -> Result<(), InvalidField> {
    check_range(field, extent.0, 0..=geometry.extent_count - 1)
}

/// The effect of a set of changes on the free map and on the cipher usage.
#[derive(Default, BorshSerialize, BorshDeserialize)]
pub struct AllocationDelta {
    /// The extents that were allocated (true) or freed (false).
    pub extents: BTreeMap<ExtentIndex, bool>,
    /// The change in each cipher's flake count.
    pub cipher_usage: CipherUsage,
}

impl AllocationDelta {
    /// Applies `later` on top of this delta.
    pub fn merge(&mut self, later: &Self) {
        self.extents.extend(&later.extents);
        self.cipher_usage += &later.cipher_usage;
    }
}

/// The result of the last checkpoint. Recovery replays records on top of it.
#[derive(Clone, BorshSerialize, BorshDeserialize)]
pub struct CheckpointState {
    /// The roots of both trees.
    pub roots: Roots,
    /// Each cipher's flake count in the tree.
    pub cipher_usage: CipherUsage,
    /// The position of the first record whose changes are not in the tree.
    pub tail: u64,
}

impl CheckpointState {
    /// The state of a new volume.
    pub fn empty() -> Self {
        Self { roots: Roots([Pointer::empty(); 2]), cipher_usage: CipherUsage::default(), tail: 0 }
    }
}

/// The plaintext of one commit record.
#[derive(BorshSerialize, BorshDeserialize)]
pub struct Record {
    /// The commit's sequence number, which increases by one per commit.
    pub sequence: u64,
    /// The preceding record. These references form a hash chain.
    pub previous: RecordRef,
    /// The counter that this record was written under.
    pub counter: CounterId,
    /// Whether the preceding record was written under another counter.
    pub counter_changed: bool,
    /// The name of the host that wrote the record.
    pub host: String,
    /// The Unix time of the commit in seconds.
    pub time: u64,
    /// Whether this commit closed the volume.
    pub closed: bool,
    /// The digest of the current header copy.
    pub header: Digest,
    /// The state after the last checkpoint.
    pub checkpoint_state: CheckpointState,
    /// The number of the memtable layer that `changes` belong to. It increases whenever a layer is
    /// frozen for a checkpoint.
    pub layer: u64,
    /// The changes to nuggets.
    pub changes: Vec<NuggetChange>,
    /// The effect of `changes` on allocation.
    pub allocation_delta: AllocationDelta,
}

impl Record {
    /// Decodes a record. Returns `None` if `bytes` are malformed or an index is outside `geometry`.
    pub fn parse(bytes: &[u8], geometry: &Geometry) -> Option<Self> {
        let record: Self = borsh::from_slice(bytes).ok()?;
        record
            .validate(geometry)
            .inspect_err(|error| tracing::debug!("invalid record: {error}"))
            .ok()?;
        Some(record)
    }

    fn validate(&self, geometry: &Geometry) -> Result<(), InvalidField> {
        check_sequence("sequence", self.sequence)?;
        check_sequence("layer", self.layer)?;
        validate_each("changes", &self.changes, |change| change.validate(geometry))?;
        let mut extents = self.allocation_delta.extents.keys();
        extents.try_for_each(|&extent| check_extent("allocation_delta.extent", extent, geometry))
    }

    /// Whether this record directly follows `previous`, and changes nothing but the header.
    pub fn is_header_only_successor(&self, previous: &Self) -> bool {
        (self.sequence, self.counter) == (previous.sequence + 1, previous.counter)
            && !(self.counter_changed || self.closed)
            && self.changes.is_empty()
            && encode(&(&self.checkpoint_state, &self.allocation_delta))
                == encode(&(&previous.checkpoint_state, AllocationDelta::default()))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_size_bounds_match_the_encoded_record() {
        let mut record = Record {
            sequence: 0,
            previous: RecordRef::default(),
            counter: CounterId::default(),
            counter_changed: false,
            host: "h".repeat(MAX_HOSTNAME_LENGTH),
            time: 0,
            closed: false,
            header: Digest::default(),
            checkpoint_state: CheckpointState::empty(),
            layer: 0,
            changes: Vec::new(),
            allocation_delta: AllocationDelta::default(),
        };
        let base_size = encode(&record).len();
        assert!(base_size <= RECORD_FIXED_SIZE, "{base_size}");

        let extent = Some(ExtentIndex(1));
        record.allocation_delta.extents.extend((0..3).map(|extent| (ExtentIndex(extent), true)));
        record.changes.push(NuggetChange {
            nugget: NuggetIndex(0),
            nugget_location: NuggetLocation {
                extent,
                previous_extent: extent,
                written: FlakeSet::ALL,
            },
            new_flakes: FlakeSet::ALL,
            flake_locations: vec![
                FlakeLocation {
                    entry: CipherMetadata::lost(0),
                    block: BlockIndex(0)
                };
                128
            ],
        });
        assert_eq!(encode(&record).len() - base_size, NuggetChange::max_encoded_size(128));
    }
}
