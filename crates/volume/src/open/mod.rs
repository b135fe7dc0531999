//! The three ways to get a [`Volume`]: opening, adopting and formatting an image.

pub mod adopt;
#[cfg(test)]
mod forgery_tests;
pub mod format;

use std::collections::BTreeSet;

use sluicebox_counter::MonotonicCounter;
use sluicebox_engine::{BoundCounter, Engine, Error, ImageSource, IoOptions, Result, StoredRecord};
use sluicebox_format::header::copies::HeaderCopy;
use sluicebox_format::header::key_manager::KeyManager;
use sluicebox_format::header::{
    Header, MAX_PREVIOUS_COUNTER_DIGESTS, MAX_PREVIOUS_COUNTER_KEYS, PreviousCounter,
};

use crate::freshness::headers::CounterReading;
use crate::freshness::plan::{RecoveryPlan, TornCommitPolicy, plan_recovery};
use crate::image::UnlockedImage;
use crate::volume::Volume;

/// Whether a volume may be changed.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Access {
    /// The open recovers from a crash, and is itself a commit.
    ReadWrite,
    /// Nothing is written to the image or the counter.
    ReadOnly,
}

impl UnlockedImage {
    /// Opens the volume if the image is current for `counter`. Otherwise it changes nothing.
    pub fn open(self, mut counter: Box<dyn MonotonicCounter>, access: Access) -> Result<Volume> {
        let source = &self.headers.source;
        // 1. Read the evidence and classify the image's freshness. This fails unless it is current.
        let (reading, plan) = self.check_freshness(&mut *counter)?;

        // 2. Refuse damage that only an adoption may accept.
        if access == Access::ReadWrite {
            plan.require_verifiable()?;
        }
        plan.require_no_losses(source)?;

        // 3. Recover: in memory only, or in the image.
        match access {
            Access::ReadOnly => Ok(Volume::new(
                replay_read_only(source, &plan, Some(reading.value))?,
                Some(counter),
            )),
            Access::ReadWrite => {
                let counter = BoundCounter::resume(
                    counter,
                    &plan.state.header,
                    reading.value,
                    reading.payload,
                );
                recover_volume(source, plan, counter)
            }
        }
    }

    /// Opens the volume read-only. Every byte is authenticated, but the image may have been rolled back.
    ///
    /// The newest commit counts even if some of its flakes fail. Only a counter could show that it was
    /// never acknowledged, and the commit before it would return old data without an error.
    pub fn open_without_counter(self) -> Result<Volume> {
        let source = &self.headers.source;
        let plan = plan_recovery(&self.headers, None, IoOptions::BLOCKING, TornCommitPolicy::Keep)?;
        plan.check_successor_readable(source)?;
        plan.require_no_losses(source)?;
        Ok(Volume::new(replay_read_only(source, &plan, None)?, None))
    }

    /// Returns the key manager for the header that `counter` confirms. The key must be an owner's.
    ///
    /// It writes nothing. It refuses what [`open`](Self::open) would, because a header names the plugins that a rekey runs.
    pub fn key_manager(&self, counter: &mut dyn MonotonicCounter) -> Result<KeyManager> {
        let (_, plan) = self.check_freshness(counter)?;
        plan.require_no_losses(&self.headers.source)?;
        Ok(KeyManager::from_header(&plan.state.header, self.headers.source.platform.clone())?)
    }

    /// Fails unless the image is a volume, is current for `counter`, and agrees with it about the TPM.
    fn check_freshness(
        &self,
        counter: &mut dyn MonotonicCounter,
    ) -> Result<(CounterReading, RecoveryPlan)> {
        self.refuse_backup()?;
        let (reading, plan) = self.plan_if_current(counter)?;
        match (plan.state.header.public.tpm, counter.has_tpm()) {
            (true, false) => Err(Error::NeedsTpm),
            (false, true) => Err(Error::HasNoTpm),
            _ => Ok((reading, plan)),
        }
    }
}

fn replay_read_only(
    source: &ImageSource,
    plan: &RecoveryPlan,
    counter_value: Option<u64>,
) -> Result<Engine> {
    log_uncommitted_record(plan);
    Engine::open_read_only(source, &plan.state, counter_value)
}

/// Updates the header for `counter` if necessary, and runs the engine's recovery.
fn recover_volume(
    source: &ImageSource,
    mut plan: RecoveryPlan,
    counter: BoundCounter,
) -> Result<Volume> {
    log_uncommitted_record(&plan);
    for region in &plan.dropped_mirrors {
        tracing::warn!(
            region,
            "this counter lacks the key of the mirror, which is dropped; no data is lost"
        );
    }
    let has_counter_changed = plan.last_record().counter != counter.id();
    if has_counter_changed {
        let previous_counter =
            describe_previous_counter(&plan.state.header, plan.last_stored_record());
        plan.state.header.add_previous_counter(previous_counter);
    }
    if has_counter_changed || !plan.dropped_mirrors.is_empty() {
        plan.state.header_copy = HeaderCopy::new(plan.state.header.seal(&source.platform))?;
    }
    Ok(Volume::new(Engine::recover(source, &plan.state, counter)?, None))
}

fn log_uncommitted_record(plan: &RecoveryPlan) {
    if plan.state.has_uncommitted_record {
        tracing::info!("dropping the last record, which a crash kept from being committed");
    }
}

/// Describes the counter that `last` was written under, so that the volume can return to it without an adoption.
fn describe_previous_counter(header: &Header, last: &StoredRecord) -> PreviousCounter {
    let StoredRecord { reference, record, .. } = last;
    // That counter may lack `last`. If `last` was also its first record, the counter is still where the volume left it before.
    let (earlier_digests, earlier_keys) = match header.find_previous_counter(record.counter) {
        Some(previous) if record.counter_changed => (previous.digests.clone(), &previous.keys[..]),
        _ => (vec![record.previous.digest], &[][..]),
    };
    let keys = [&header.secrets.counter_key]
        .into_iter()
        .chain(earlier_keys)
        .chain(&header.secrets.previous_counter_keys);
    let mut seen = BTreeSet::new();
    PreviousCounter {
        counter: record.counter,
        sequence: record.sequence,
        digests: std::iter::once(reference.digest)
            .chain(earlier_digests)
            .take(MAX_PREVIOUS_COUNTER_DIGESTS)
            .collect(),
        keys: keys
            .filter(|key| seen.insert(key.digest()))
            .take(MAX_PREVIOUS_COUNTER_KEYS)
            .cloned()
            .collect(),
    }
}
