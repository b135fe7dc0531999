//! Reading the records of an image that is not open yet.

use sluicebox_format::header::Header;
use sluicebox_format::record::RecordRef;

use super::ring::{RecordRing, StoredRecord};
use crate::context::ImageContext;
use crate::error::{Error, Result};
use crate::image::ImageSource;
use crate::io_options::IoOptions;

/// Read-only access to the record ring, with the keys of one copy of the header.
pub struct JournalReader {
    context: ImageContext,
    options: IoOptions,
}

/// The records that an open replays.
pub struct LiveRecords {
    /// From the tail to the last commit. Never empty.
    pub records: Vec<StoredRecord>,
    /// Describes the lost writes if a record is missing. `records` then has only the changes before the gap.
    pub gap: Option<String>,
}

impl JournalReader {
    /// Creates a reader for `source`, which decrypts with the keys of `header`.
    pub fn new(source: &ImageSource, header: &Header, options: IoOptions) -> Self {
        Self {
            context: ImageContext::new(source.storage.clone(), header, source.platform.clone()),
            options,
        }
    }

    fn ring(&self) -> RecordRing<'_> {
        RecordRing::new(&self.context, self.options)
    }

    /// Returns the record that `reference` names, if it is complete and authentic.
    pub fn read_record(&self, reference: RecordRef) -> Result<Option<StoredRecord>> {
        self.ring().read_record(reference)
    }

    /// Returns the complete record with the highest position.
    ///
    /// It scans the whole ring. Following the chain from the counter's record is not enough: one lap
    /// later, a torn write can destroy that record's successor and leave the record itself.
    pub fn find_newest_record(&self) -> Result<StoredRecord> {
        let ring = self.ring();
        ring.pop_complete_record(&mut ring.scan_records()?)?
            .ok_or_else(|| Error::Damaged("it holds no authentic commit record".into()))
    }

    /// Fails if a record may start at `position`, and both copies of one of its parts are unreadable.
    pub fn check_readable(&self, position: u64) -> Result<()> {
        self.ring().check_readable(position)
    }

    /// Follows the digests back from `last` to its tail.
    ///
    /// At a missing record it discards the later records and resumes before the gap, because later
    /// changes are valid only on top of the lost ones.
    pub fn read_live_records(&self, mut last: StoredRecord) -> Result<LiveRecords> {
        let (ring, tail) = (self.ring(), last.record.checkpoint_state.tail);
        let (mut newest_first, mut candidates) = (Vec::new(), None);
        let (mut position, mut previous) = (last.reference.position, last.record.previous);
        while position > tail {
            let mut stored = ring.read_record(previous)?.filter(|stored| stored.end == position);
            if stored.is_none() {
                newest_first.clear();
                let candidates = match &mut candidates {
                    Some(candidates) => candidates,
                    None => candidates.insert(ring.scan_records()?),
                };
                candidates.retain(|candidate| (tail..position).contains(&candidate.position));
                // No digest authenticates this record, so its key must be one that no removed user has.
                stored =
                    ring.pop_complete_record(candidates)?.filter(|stored| !stored.has_previous_key);
            }
            let Some(stored) = stored else { break };
            (position, previous) = (stored.reference.position, stored.record.previous);
            newest_first.push(stored);
        }
        let gap = candidates.map(|_| {
            let before_gap = newest_first.first().map(|stored| &stored.record);
            // In the layer of the kept records, `last` never becomes a tail, which would replay its changes.
            last.record.layer = before_gap.map_or(last.record.layer, |record| record.layer);
            (last.record.changes, last.record.allocation_delta) = Default::default();
            let before_gap = before_gap.map_or("the last checkpoint".into(), |record| format!("commit {}", record.sequence));
            format!(
                "a commit record is lost, and with it the writes after {before_gap}, up to commit {}",
                last.record.sequence
            )
        });
        Ok(LiveRecords { records: newest_first.into_iter().rev().chain([last]).collect(), gap })
    }
}
