//! Adoption: the owner accepts an image that no counter confirms.

use sluicebox_counter::{AuthKey, MonotonicCounter};
use sluicebox_engine::{
    BoundCounter, CommittedState, Engine, Error, ImageSource, IoOptions, Result,
};
use sluicebox_format::header::CounterId;
use sluicebox_format::header::copies::HeaderCopy;
use sluicebox_format::header::signing_key::HeaderSigningKey;
use sluicebox_format::header::summary::Summary;
use sluicebox_format::record::Record;

use super::recover_volume;
use crate::context::VolumeContext;
use crate::freshness::classify::FreshnessStatus;
use crate::freshness::headers::{CounterReading, UnlockedHeaders};
use crate::freshness::plan::{RecoveryPlan, TornCommitPolicy, plan_recovery};
use crate::image::UnlockedImage;
use crate::report::Report;
use crate::tasks::Progress;
use crate::tasks::verify::verify_volume;
use crate::volume::Volume;

/// The commit that an adoption would accept.
#[derive(Clone, Debug)]
pub struct LastCommit {
    /// Its sequence number.
    pub sequence: u64,
    /// When it was written, in seconds since 1970.
    pub time: u64,
    /// The host that wrote it.
    pub host: String,
    /// Whether it closed the volume.
    pub closed: bool,
}

/// What an adoption would accept. All of it is authenticated.
#[derive(Clone, Debug)]
pub struct AdoptionReport {
    /// How the image relates to the counter.
    pub freshness: FreshnessStatus,
    /// The commit that the volume would continue from.
    pub last_commit: LastCommit,
    /// The header that the volume would have. An old image restores old keys.
    pub summary: Summary,
    /// Descriptions of lost metadata. [`Adoption::verify`] finds damaged data.
    pub losses: Vec<String>,
    /// The storage error, if a record or a header that the newest state may need is unreadable.
    /// The other fields then treat that block as absent, and accepting the adoption discards it.
    pub storage_error: Option<String>,
}

/// An image that has been examined, and can now be accepted.
pub struct Adoption {
    source: ImageSource,
    /// The identifier of the examined counter, if the image is current for it.
    current_counter_id: Option<CounterId>,
    plan: RecoveryPlan,
    report: AdoptionReport,
}

impl UnlockedImage {
    /// Determines what adopting the image would accept. It writes nothing.
    pub fn examine(self, counter: Option<&mut dyn MonotonicCounter>) -> Result<Adoption> {
        let headers = self.headers;
        let reading = counter.map(|counter| headers.read_counter(counter)).transpose()?.flatten();
        let plan = plan_recovery(
            &headers,
            reading.as_ref(),
            IoOptions::VERIFY,
            TornCommitPolicy::Discard,
        )?;
        plan.require_verifiable()?;
        let storage_error = match check_metadata_readable(&headers, reading.as_ref()) {
            Err(error @ Error::Unreadable(_)) => Some(error.to_string()),
            Err(error @ Error::Io(_)) => return Err(error),
            // Corruption is reported in `losses`.
            _ => None,
        };
        let describe_loss = |loss| match loss {
            Error::Damaged(description) if storage_error.is_some() => description,
            loss => loss.to_string(),
        };
        let losses = plan
            .list_losses(&headers.source)?
            .into_iter()
            .map(describe_loss)
            .chain(plan.discarded_commit.clone())
            .collect();
        let Record { sequence, time, ref host, closed, .. } = *plan.last_record();
        let report = AdoptionReport {
            freshness: plan.status,
            last_commit: LastCommit { sequence, time, host: host.clone(), closed },
            summary: Summary::from_header(&plan.state.header.public),
            losses,
            storage_error,
        };
        let current_counter_id = reading
            .filter(|_| plan.status == FreshnessStatus::Current)
            .map(|reading| reading.payload.counter_id);
        Ok(Adoption { source: headers.source, current_counter_id, plan, report })
    }
}

/// Fails with [`Error::Unreadable`] if an unreadable block may change the recovery plan.
fn check_metadata_readable(
    headers: &UnlockedHeaders,
    counter: Option<&CounterReading>,
) -> Result<()> {
    let plan = plan_recovery(headers, counter, IoOptions::BLOCKING, TornCommitPolicy::Keep)?;
    if plan.status != FreshnessStatus::Current {
        plan.check_successor_readable(&headers.source)?;
    }
    plan.check_header_readable(&headers.source)
}

impl Adoption {
    /// What would be accepted.
    pub fn report(&self) -> &AdoptionReport {
        &self.report
    }

    /// The volume's current counter key, followed by the previous ones that a counter or a TPM may still have.
    pub fn counter_keys(&self) -> Vec<&AuthKey> {
        self.plan.state.header.counter_keys()
    }

    /// Verifies all data and metadata of the state that would be accepted. It writes nothing.
    pub fn verify(&self, progress: Progress<'_>) -> Result<Report> {
        verify_volume(
            &VolumeContext::new(Engine::open_read_only(&self.source, &self.plan.state, None)?),
            progress,
        )
    }

    /// Commits the examined state to `counter`, and opens the volume for writing.
    ///
    /// `counter` is the examined one, or a new one. With `new_identity` the image becomes a separate
    /// volume, which needs a new counter. Afterwards the volume requires a TPM exactly if `counter` has one.
    pub fn accept(
        self,
        counter: Box<dyn MonotonicCounter>,
        new_identity: Option<HeaderSigningKey>,
    ) -> Result<Volume> {
        let Self { source, current_counter_id, mut plan, report } = self;
        let CommittedState { header, header_copy, is_past_counter, .. } = &mut plan.state;
        let continued_counter_id = current_counter_id.filter(|_| new_identity.is_none());
        if let Some(signing_key) = new_identity {
            header.change_identity(signing_key, &*source.platform)?;
            *header_copy = HeaderCopy::new(header.seal(&source.platform))?;
        }
        if header.public.tpm != counter.has_tpm() {
            header.require_owner()?;
            header.public.tpm = counter.has_tpm();
            *header_copy = HeaderCopy::new(header.seal(&source.platform))?;
        }
        if header.public.backup.take().is_some() {
            header.require_owner()?;
            *header_copy = HeaderCopy::new(header.seal(&source.platform))?;
        }
        // With a new identifier, the counter cannot mistake the discarded history for its own future.
        let counter_id = continued_counter_id.unwrap_or_else(|| source.platform.random());
        *is_past_counter &= continued_counter_id.is_some();
        let counter = BoundCounter::claim(counter, header, counter_id)?;
        if source.storage.length()? < report.summary.image_length {
            source.storage.resize(report.summary.image_length)?;
        }
        recover_volume(&source, plan, counter)
    }
}
