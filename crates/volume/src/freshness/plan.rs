//! Choosing the header and the records that an image is recovered from.

use sluicebox_engine::{
    CommittedState, Engine, Error, ImageSource, IoOptions, JournalReader, LiveRecords, ReplicaSet,
    ReplicaView, Result, StoredRecord, read_header_copies,
};
use sluicebox_format::header::Header;
use sluicebox_format::header::copies::HeaderCopy;
use sluicebox_format::header::region::RegionSpec;
use sluicebox_format::record::Record;
use sluicebox_format::units::NUGGET_SIZE;

use super::classify::{FreshnessStatus, SelectedRecord, classify_freshness};
use super::evidence::read_evidence;
use super::headers::{CounterReading, UnlockedHeaders};

/// The state that an open or an adoption would continue from, and what is wrong with it.
pub struct RecoveryPlan {
    pub status: FreshnessStatus,
    pub state: CommittedState,
    /// The names of the regions that lose their mirror, because the counter lacks its share.
    pub dropped_mirrors: Vec<String>,
    /// Describes the newest record if it is discarded although it may have been committed.
    pub discarded_commit: Option<String>,
    /// Describes the lost writes if a live record is missing.
    gap: Option<String>,
    /// Whether the newest record is unconfirmed, and has flakes that the key cannot authenticate.
    has_unverifiable_flakes: bool,
}

/// What to do with a newest record that the counter does not confirm, if some of its flakes fail.
#[derive(Clone, Copy, PartialEq)]
pub enum TornCommitPolicy {
    Discard,
    Keep,
}

/// Plans the recovery under the copy of the header that the image's last commit names.
pub fn plan_recovery(
    headers: &UnlockedHeaders,
    counter: Option<&CounterReading>,
    options: IoOptions,
    policy: TornCommitPolicy,
) -> Result<RecoveryPlan> {
    let (mut candidates, mut fallback) = (Vec::from_iter(&headers.candidates), None);
    // A copy from before a rekey must not hide the one that has the counter's key.
    candidates.sort_by_key(|(_, copy)| {
        counter.is_some_and(|counter| !counter.matching_headers.contains(&copy.digest))
    });
    for (header, copy) in candidates {
        let prefer_truncation =
            |error| find_truncation(&headers.source, header).ok().flatten().unwrap_or(error);
        match plan_with_header(&headers.source, header, copy, counter, options, policy)
            .map_err(prefer_truncation)
        {
            Ok(plan) if plan.has_committed_header() => return Ok(plan),
            // The key was removed, and decrypts only a stale copy.
            Ok(plan) if headers.rejected_digests.contains(&plan.last_record().header) => {
                return Err(Error::WrongKey);
            }
            result if !matches!(fallback, Some(Ok(_))) => fallback = Some(result),
            _ => {}
        }
    }
    fallback.expect("an unlocked image has a header")
}

fn plan_with_header(
    source: &ImageSource,
    header: &Header,
    copy: &HeaderCopy,
    counter: Option<&CounterReading>,
    options: IoOptions,
    policy: TornCommitPolicy,
) -> Result<RecoveryPlan> {
    // 1. Read the evidence, and decide.
    let journal = JournalReader::new(source, header, options);
    let (evidence, records) = read_evidence(&journal, header, copy.digest, counter)?;
    let (status, selected) = classify_freshness(&evidence);

    // 2. Read the live records up to the selected one.
    let payload = counter.map(|counter| &counter.payload);
    let plan_up_to = |last: StoredRecord, has_uncommitted_record| {
        let mut header = header.clone();
        let dropped_mirrors =
            header.load_mirror_shares(payload.map_or(&[], |payload| &payload.shares));
        let is_past_counter = payload.is_some_and(|payload| {
            last.record.counter == payload.counter_id && last.record.previous == payload.record
        });
        let LiveRecords { records, gap } = journal.read_live_records(last)?;
        let state = CommittedState {
            header,
            header_copy: copy.clone(),
            source_header_digest: copy.digest,
            records,
            has_uncommitted_record,
            is_past_counter,
        };
        Ok::<_, Error>(RecoveryPlan {
            status,
            state,
            dropped_mirrors,
            discarded_commit: None,
            gap,
            has_unverifiable_flakes: false,
        })
    };
    let mut plan =
        plan_up_to(records.into_selected(selected), selected == SelectedRecord::BeforeNewest)?;

    // 3. A record that no counter confirms counts only if its header and flakes reached the device too.
    let is_interrupted_commit = status == FreshnessStatus::Current && plan.state.is_past_counter;
    if status == FreshnessStatus::Current && !is_interrupted_commit {
        return Ok(plan);
    }
    plan.has_unverifiable_flakes = writes_inaccessible_region(header, plan.last_record());
    if policy == TornCommitPolicy::Discard
        && plan.is_last_commit_torn(source, is_interrupted_commit)?
        && let Some(previous) = journal.read_record(plan.last_record().previous)?
    {
        let sequence = plan.last_record().sequence;
        let description = format!(
            "commit {sequence} is left out: some of its data is not there, as after a power cut"
        );
        return Ok(RecoveryPlan {
            discarded_commit: (!is_interrupted_commit).then_some(description),
            ..plan_up_to(previous, true)?
        });
    }
    Ok(plan)
}

/// Whether `record` writes flakes to a region whose keys `header` lacks.
fn writes_inaccessible_region(header: &Header, record: &Record) -> bool {
    let regions = header.public.regions.iter().filter(|region| !header.has_region_keys(region.id));
    let mut nugget_maps =
        regions.flat_map(RegionSpec::replicas).flat_map(|replica| replica.nugget_maps());
    let writes = record.changes.iter().filter(|change| !change.new_flakes.is_empty());
    nugget_maps
        .any(|nugget_map| writes.clone().any(|change| nugget_map.index_of(change.nugget).is_some()))
}

/// Returns `Error::Truncated` as a value if the image is shorter than `header` says.
fn find_truncation(source: &ImageSource, header: &Header) -> Result<Option<Error>> {
    let (expected, actual) = (header.public.geometry.image_length(), source.storage.length()?);
    Ok((actual < expected).then_some(Error::Truncated { expected, actual }))
}

impl RecoveryPlan {
    /// The commit that the open continues from.
    pub fn last_record(&self) -> &Record {
        &self.last_stored_record().record
    }

    pub fn last_stored_record(&self) -> &StoredRecord {
        self.state.records.last().expect("a plan has at least one record")
    }

    fn has_committed_header(&self) -> bool {
        self.last_record().header == self.state.source_header_digest
    }

    /// Whether the last record refers to a missing header, or to a flake that fails authentication.
    ///
    /// An interrupted commit was never acknowledged, so an unreadable flake counts as missing. Any other
    /// commit may have been, so only a corrupt flake does. Flakes without a key, or already lost, never count.
    fn is_last_commit_torn(
        &self,
        source: &ImageSource,
        is_interrupted_commit: bool,
    ) -> Result<bool> {
        let record = self.last_record();
        if is_interrupted_commit && !source.header_digests.contains(&Some(record.header)) {
            return Ok(true);
        }
        let engine = Engine::open_read_only(source, &self.state, None)?;
        let replicas = self
            .state
            .header
            .accessible_regions()
            .flat_map(|region| ReplicaSet::new(region).replicas());
        let replicas: Vec<_> = replicas.flat_map(ReplicaView::with_expansion_area).collect();
        let mut buffer = vec![0; NUGGET_SIZE as usize];
        for change in record.changes.iter().filter(|change| !change.new_flakes.is_empty()) {
            let Some((replica, index)) = replicas
                .iter()
                .find_map(|&replica| Some((replica, replica.nugget_map.index_of(change.nugget)?)))
            else {
                continue;
            };
            let failed = engine.read_flakes(replica, index, 0, &mut buffer, IoOptions::VERIFY)?;
            let missing =
                if is_interrupted_commit { failed.all } else { failed.all - failed.unreadable };
            let mut flakes = change.new_flakes.iter().zip(&change.flake_locations);
            if flakes
                .any(|(position, location)| missing.contains(position) && !location.entry.is_lost())
            {
                return Ok(true);
            }
        }
        Ok(false)
    }

    /// Fails if an unreadable block may hide a record after the last one.
    pub fn check_successor_readable(&self, source: &ImageSource) -> Result<()> {
        JournalReader::new(source, &self.state.header, IoOptions::BLOCKING)
            .check_readable(self.last_stored_record().end)
    }

    /// Fails if the header that the last commit names may be in an unreadable copy.
    pub fn check_header_readable(&self, source: &ImageSource) -> Result<()> {
        if self.has_committed_header() {
            return Ok(());
        }
        let mut errors = read_header_copies(&source.storage).into_iter().filter_map(Result::err);
        errors.find(|error| matches!(error, Error::Unreadable(_))).map_or(Ok(()), Err)
    }

    /// Fails if a write would finalize a record that the key cannot check. Keeping or discarding that
    /// record could both cost another region its data.
    pub fn require_verifiable(&self) -> Result<()> {
        if self.has_unverifiable_flakes {
            Err(Error::NeedsOwner("cannot recover another region from a crash"))
        } else {
            Ok(())
        }
    }

    /// Fails, with the error that explains the status, unless the image is current for `counter`.
    pub fn require_current(&self, counter: &CounterReading) -> Result<()> {
        let StoredRecord { record, has_previous_key, .. } = self.last_stored_record();
        let lacks_counter_key =
            !counter.matching_headers.contains(&self.state.source_header_digest);
        let (image, counter) = (record.sequence, counter.payload.sequence);
        match self.status {
            FreshnessStatus::Current => Ok(()),
            FreshnessStatus::NoCounter => Err(Error::NoCounter),
            FreshnessStatus::Ahead => Err(Error::Ahead { image, counter }),
            FreshnessStatus::InUseElsewhere => {
                Err(Error::InUseElsewhere { host: record.host.clone(), time: record.time })
            }
            FreshnessStatus::RolledBack if lacks_counter_key && image >= counter => {
                Err(sluicebox_counter::Error::KeyMismatch.into())
            }
            FreshnessStatus::RolledBack if *has_previous_key && image > counter => {
                Err(Error::Damaged(format!(
                    "commit {image} is past the counter, and under a key that a rekey is replacing; \
                 a user whose key was removed may have written it"
                )))
            }
            FreshnessStatus::RolledBack => Err(Error::RolledBack { image, counter }),
        }
    }

    /// Returns the damage that keeps the volume from opening until its owner adopts it.
    pub fn list_losses(&self, source: &ImageSource) -> Result<Vec<Error>> {
        let mut losses = Vec::from_iter(find_truncation(source, &self.state.header)?);
        if let Err(error) = self.check_header_readable(source) {
            losses.push(error);
        } else if !self.has_committed_header() {
            losses.push(Error::Damaged(
                "neither copy of the header is the one that the last commit names".into(),
            ));
        }
        losses.extend(self.gap.clone().map(Error::Damaged));
        Ok(losses)
    }

    /// Fails with the first of [`list_losses`](Self::list_losses).
    pub fn require_no_losses(&self, source: &ImageSource) -> Result<()> {
        self.list_losses(source)?.into_iter().next().map_or(Ok(()), Err)
    }
}
