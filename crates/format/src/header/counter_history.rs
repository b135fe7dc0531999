//! The counters that a volume has used before. This is the only part of the header that an open
//! changes, and so the only part that a tenant may write.

use borsh::{BorshDeserialize, BorshSerialize};

use super::region::MAX_REGIONS;
use super::rekey::MAX_UNFINISHED_REKEYS;
use super::{CounterId, Digest, Header};
use crate::error::{InvalidField, check_range, validate_each};
use crate::keys::secret::Key;

const MAX_PREVIOUS_COUNTERS: usize = 64;
/// The maximum length of [`PreviousCounter::digests`].
pub const MAX_PREVIOUS_COUNTER_DIGESTS: usize = 8;
/// The maximum length of [`PreviousCounter::keys`]: one per rekey that a TPM may lag behind, the
/// key at the time of the move, and the key of a return that a crash interrupted.
pub const MAX_PREVIOUS_COUNTER_KEYS: usize = MAX_UNFINISHED_REKEYS + 2;

/// A counter that the volume has moved away from, and its state at that time.
#[derive(Clone, BorshSerialize, BorshDeserialize)]
pub struct PreviousCounter {
    /// The counter's identifier.
    pub counter: CounterId,
    /// The sequence number of the last commit written under that counter.
    pub sequence: u64,
    /// The record digests that the counter may hold. There are several, because a crash can leave
    /// the counter behind the last record written under it.
    pub digests: Vec<Digest>,
    /// The keys that the counter may have. A rekey does not update the counter until the volume
    /// returns to it.
    pub keys: Vec<Key>,
}

#[derive(Clone, Default, BorshSerialize, BorshDeserialize)]
pub(super) struct CounterHistory {
    pub(super) previous_counters: Vec<PreviousCounter>,
    /// The share digests of the mirrors that a tenant stopped updating. A tenant cannot remove them
    /// from the signed payload.
    stale_mirrors: Vec<Digest>,
}

impl CounterHistory {
    pub fn validate(&self) -> Result<(), InvalidField> {
        check_range(
            "previous_counter_count",
            self.previous_counters.len(),
            0..=MAX_PREVIOUS_COUNTERS,
        )?;
        validate_each("previous_counters", &self.previous_counters, |counter| {
            check_range("digest_count", counter.digests.len(), 0..=MAX_PREVIOUS_COUNTER_DIGESTS)?;
            check_range("key_count", counter.keys.len(), 0..=MAX_PREVIOUS_COUNTER_KEYS)
        })?;
        check_range("stale_mirror_count", self.stale_mirrors.len(), 0..=MAX_REGIONS)
    }
}

impl Header {
    /// Finds the history entry of `counter`.
    pub fn find_previous_counter(&self, counter: CounterId) -> Option<&PreviousCounter> {
        self.counter_history.previous_counters.iter().find(|entry| entry.counter == counter)
    }

    /// Adds or replaces the entry for a counter, and evicts the oldest entry if the history is
    /// full.
    pub fn add_previous_counter(&mut self, previous_counter: PreviousCounter) {
        let previous_counters = &mut self.counter_history.previous_counters;
        previous_counters.retain(|entry| entry.counter != previous_counter.counter);
        previous_counters.insert(0, previous_counter);
        previous_counters.truncate(MAX_PREVIOUS_COUNTERS);
    }

    /// Loads `shares`, the key shares from the counter, and releases each mirror that is stale or
    /// has no share. Returns the names of the regions whose release the stored header does not
    /// record yet.
    pub fn load_mirror_shares(&mut self, shares: &[Key]) -> Vec<String> {
        let (mut names, was_stale) =
            (Vec::new(), std::mem::take(&mut self.counter_history.stale_mirrors));
        for position in 0..self.public.regions.len() {
            let region = &self.public.regions[position];
            let Some(mirror) = &region.mirror else { continue };
            let is_stale = was_stale.contains(&mirror.share_digest);
            let share =
                shares.iter().find(|share| !is_stale && share.digest() == mirror.share_digest);
            self.shares.extend(share.cloned());
            // An inaccessible region is not written, so its mirror stays in sync.
            let is_dropped = share.is_none() && self.has_region_keys(region.id);
            if !self.is_owner() && (is_stale || is_dropped) {
                self.counter_history.stale_mirrors.push(mirror.share_digest);
            }
            if is_dropped {
                names.extend((self.is_owner() || !is_stale).then(|| region.name.clone()));
                self.release_mirror(position);
            }
        }
        names
    }
}
