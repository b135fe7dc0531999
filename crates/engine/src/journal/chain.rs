//! Building the next record of the hash chain. Commits and backups both use this.

use sluicebox_format::Platform;
use sluicebox_format::header::{CounterId, Digest, digest, encode};
use sluicebox_format::record::{
    AllocationDelta, CheckpointState, NuggetChange, Record, RecordRef, get_truncated_hostname,
};

use super::ring::{EncodedRecord, StoredRecord, count_pairs};

/// The fields of a record that are not carried over from the previous one.
pub struct RecordBody {
    pub sequence: u64,
    pub counter_id: CounterId,
    pub time: u64,
    pub is_closed: bool,
    pub header_digest: Digest,
    pub changes: Vec<NuggetChange>,
    pub allocation_delta: AllocationDelta,
}

/// The last record of the chain, and the state that the next record inherits.
pub struct RecordChain {
    pub last: RecordRef,
    pub sequence: u64,
    /// When the last record was written, in seconds since 1970.
    pub time: u64,
    /// The counter that the last record was written under.
    pub counter_id: CounterId,
    /// Whether the last record closed the volume.
    pub is_closed: bool,
    pub checkpoint: CheckpointState,
    /// The number of the active memtable layer.
    pub layer: u64,
}

impl RecordChain {
    /// The chain of an image that has no record yet.
    pub fn empty() -> Self {
        Self {
            last: RecordRef::default(),
            sequence: 0,
            time: 0,
            counter_id: CounterId::default(),
            is_closed: false,
            checkpoint: CheckpointState::empty(),
            layer: 0,
        }
    }

    /// Continues after `records`, which run from the tail to the last commit. `layer` is that of the
    /// first record, because replay advances it.
    pub fn resume(records: &[StoredRecord]) -> Self {
        let Some(StoredRecord { reference, record, .. }) = records.last() else {
            return Self::empty();
        };
        Self {
            last: *reference,
            sequence: record.sequence,
            time: record.time,
            counter_id: record.counter,
            is_closed: record.closed,
            checkpoint: record.checkpoint_state.clone(),
            layer: records[0].record.layer,
        }
    }

    /// Encodes the next record and makes it the last one. It writes nothing.
    /// `allocate` receives the record's length in pairs, and returns its position in the ring.
    pub fn append(
        &mut self,
        body: RecordBody,
        platform: &dyn Platform,
        allocate: impl FnOnce(u64) -> u64,
    ) -> EncodedRecord {
        let bytes = encode(&Record {
            sequence: body.sequence,
            previous: self.last,
            counter: body.counter_id,
            counter_changed: body.counter_id != self.counter_id,
            host: get_truncated_hostname(platform),
            time: body.time,
            closed: body.is_closed,
            header: body.header_digest,
            checkpoint_state: self.checkpoint.clone(),
            layer: self.layer,
            changes: body.changes,
            allocation_delta: body.allocation_delta,
        });
        self.last =
            RecordRef { position: allocate(count_pairs(bytes.len())), digest: digest(&bytes) };
        (self.sequence, self.counter_id) = (body.sequence, body.counter_id);
        (self.time, self.is_closed) = (body.time, body.is_closed);
        EncodedRecord { reference: self.last, bytes }
    }
}
