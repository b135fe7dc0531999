//! Reading the records that the rollback decision depends on.

use sluicebox_engine::{CounterPayload, JournalReader, Result, StoredRecord};
use sluicebox_format::header::{Digest, Header};
use sluicebox_format::record::RecordRef;

use super::classify::{Comparison, Evidence, RecordFacts, SelectedRecord};
use super::headers::CounterReading;

/// The records that [`SelectedRecord`] can refer to.
pub struct CandidateRecords {
    counter_record: Option<StoredRecord>,
    newest: StoredRecord,
    before_newest: Option<StoredRecord>,
}

impl CandidateRecords {
    pub fn into_selected(self, selected: SelectedRecord) -> StoredRecord {
        let record = match selected {
            SelectedRecord::CounterRecord => self.counter_record,
            SelectedRecord::Newest => Some(self.newest),
            SelectedRecord::BeforeNewest => self.before_newest,
        };
        record.expect("the classification selects only records that were read")
    }
}

/// Reads the journal with the keys of `header`, whose copy has `header_digest`, and compares it with `counter`.
pub fn read_evidence(
    journal: &JournalReader,
    header: &Header,
    header_digest: Digest,
    counter: Option<&CounterReading>,
) -> Result<(Evidence, CandidateRecords)> {
    let evidence = match counter {
        None => Evidence::NoCounter,
        Some(_) if header.public.backup.is_some() => Evidence::Backup,
        Some(counter) if !counter.matching_headers.contains(&header_digest) => {
            Evidence::CounterKeyMissing
        }
        Some(counter) => return compare_with_counter(journal, header, &counter.payload),
    };
    Ok((
        evidence,
        CandidateRecords {
            counter_record: None,
            newest: journal.find_newest_record()?,
            before_newest: None,
        },
    ))
}

fn compare_with_counter(
    journal: &JournalReader,
    header: &Header,
    counter: &CounterPayload,
) -> Result<(Evidence, CandidateRecords)> {
    let (counter_record, newest) =
        (journal.read_record(counter.record)?, journal.find_newest_record()?);
    let get_facts =
        |StoredRecord { reference, record, has_previous_key, .. }: &StoredRecord| RecordFacts {
            is_counter_record: *reference == counter.record,
            follows_counter_record: record.previous == counter.record,
            is_header_only_successor: record.previous == counter.record
                && counter_record
                    .as_ref()
                    .is_some_and(|previous| record.is_header_only_successor(&previous.record)),
            is_under_this_counter: record.counter == counter.counter_id,
            has_counter_changed: record.counter_changed,
            is_closed: record.closed,
            has_previous_key: *has_previous_key,
        };
    let departure = header.find_previous_counter(counter.counter_id);
    let last_sequence_under_counter = if newest.record.counter == counter.counter_id {
        newest.record.sequence
    } else {
        departure.map_or(0, |departure| departure.sequence)
    };
    let mut comparison = Comparison {
        is_counter_record_last: counter_record
            .as_ref()
            .is_some_and(|stored| newest.reference.position < stored.end),
        newest: get_facts(&newest),
        has_left_at_counter_record: departure
            .is_some_and(|departure| departure.digests.contains(&counter.record.digest)),
        is_rekeyed_since_leaving: departure
            .and_then(|departure| departure.keys.first())
            .is_some_and(|key| key.digest() != header.secrets.counter_key.digest()),
        has_higher_sequence: last_sequence_under_counter > counter.sequence,
        before_newest: None,
        is_other_branch: false,
    };

    // These are read only if they matter, so that an unreadable old record does not fail the open.
    let mut before_newest = None;
    if comparison.may_be_interrupted_return() {
        before_newest = journal.read_record(newest.record.previous)?;
        comparison.before_newest = before_newest.as_ref().map(get_facts);
    }
    if comparison.may_be_ahead() {
        comparison.is_other_branch = is_other_branch(journal, &newest, counter.record)?;
    }
    Ok((
        Evidence::Comparable(comparison),
        CandidateRecords { counter_record, newest, before_newest },
    ))
}

/// Whether the chain from `newest` passes the position of `counter_record` without meeting it.
/// False if the ring no longer has the records in between.
fn is_other_branch(
    journal: &JournalReader,
    newest: &StoredRecord,
    counter_record: RecordRef,
) -> Result<bool> {
    let mut ancestor = newest.record.previous;
    while ancestor.position > counter_record.position {
        match journal
            .read_record(ancestor)?
            .filter(|stored| stored.record.previous.position < ancestor.position)
        {
            Some(stored) => ancestor = stored.record.previous,
            None => return Ok(false),
        }
    }
    Ok(ancestor != counter_record)
}
