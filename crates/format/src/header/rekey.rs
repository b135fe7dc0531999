//! The header's keys before, during and after a rekey.
//!
//! Once a rekey starts, all new ciphertext uses the new keys. The previous keys remain only to
//! decrypt what has not been rewritten.

use std::collections::BTreeSet;
use std::sync::Arc;

use super::key_manager::KeyOperation;
use super::region::{MAX_REGIONS, RegionSpec, Replica};
use super::{COUNTER_KEY_PREFIX_SIZE, CounterId, Header, MAX_SHARES, PublicHeader, Secrets};
use crate::error::{InvalidField, check_equal, check_field, check_range};
use crate::keys::keyring::Generation;
use crate::keys::secret::Key;
use crate::{Error, Platform, Result};

/// The maximum number of current keys: one for the metadata, and one per region and mirror.
const MAX_CURRENT_KEYS: usize = 1 + MAX_REGIONS + MAX_SHARES;
/// The maximum number of unfinished rekeys. It bounds the header's size, and the number of keys
/// that a counter may have.
pub(super) const MAX_UNFINISHED_REKEYS: usize = 4;
const _: () = assert!(MAX_CURRENT_KEYS * (1 + MAX_UNFINISHED_REKEYS) <= Generation::MAX as usize);

impl PublicHeader {
    /// The first region cannot be removed, so it has one previous generation per unfinished rekey.
    fn count_unfinished_rekeys(&self) -> usize {
        self.regions[0].main.previous_generations.len()
    }

    /// Checks that no generation is shared, and that each replica has at most one previous
    /// generation per unfinished rekey.
    pub(super) fn validate_generations(&self) -> Result<(), InvalidField> {
        let rekey_count = self.count_unfinished_rekeys();
        check_range("unfinished_rekey_count", rekey_count, 0..=MAX_UNFINISHED_REKEYS)?;
        check_equal("is_rekeying", self.rekey.is_some(), rekey_count > 0)?;
        check_range("mirror_count", self.replicas().count() - self.regions.len(), 0..=MAX_SHARES)?;
        let mut seen = BTreeSet::new();
        for replica in self.replicas() {
            check_range(
                "previous_generation_count",
                replica.previous_generations.len(),
                0..=rekey_count,
            )?;
            for generation in replica.generations() {
                check_field(seen.insert(generation), "generation", generation, "a unique value")?;
            }
        }
        Ok(())
    }

    fn replica_generations(&self) -> impl Iterator<Item = Generation> {
        self.replicas().flat_map(Replica::generations)
    }
}

impl Header {
    /// Checks that the accessible regions' keys are present, and that there is at most one previous
    /// metadata key and counter key per unfinished rekey. Together with `validate_generations`, this
    /// guarantees that `generate_key` finds a free generation.
    pub(super) fn validate_keys(&self) -> Result<(), InvalidField> {
        let Secrets { keys, metadata_generation, previous_counter_keys, .. } = &self.secrets;
        for generation in
            self.accessible_regions().flat_map(|region| self.list_required_generations(region))
        {
            check_field(
                keys.contains_key(&generation),
                "generation",
                generation,
                "one with a key",
            )?;
        }
        let is_unique = self.public.replica_generations().all(|it| it != *metadata_generation);
        check_field(is_unique, "metadata_generation", metadata_generation, "a unique value")?;
        let rekey_count = self.public.count_unfinished_rekeys();
        check_range(
            "metadata_key_count",
            self.metadata_generations().count(),
            1..=1 + rekey_count,
        )?;
        check_range("previous_counter_key_count", previous_counter_keys.len(), 0..=rekey_count)
    }

    /// Generates a key, and returns its generation. That is never zero, which in a `Pointer` means
    /// mixed generations.
    pub(super) fn generate_key(&mut self, platform: &dyn Platform) -> Generation {
        let keys = &mut self.secrets.keys;
        let generation = (1..=Generation::MAX)
            .find(|it| !keys.contains_key(it))
            .expect("the limits on replicas and rekeys leave a free generation");
        keys.insert(generation, Key::random(platform));
        generation
    }

    /// Applies the rewrap `request`, and generates new metadata, data and counter keys. The request
    /// supplies a new volume key, which no removed keyslot holder knows.
    pub fn begin_rekey(&mut self, request: &[u8], platform: &Arc<dyn Platform>) -> Result<()> {
        self.apply_key_change(KeyOperation::Rewrap, request, platform)?;
        if self.public.count_unfinished_rekeys() == MAX_UNFINISHED_REKEYS {
            return Err(Error::TooManyRekeys);
        }
        let platform = &**platform;
        self.secrets.metadata_generation = self.generate_key(platform);
        let mut regions = std::mem::take(&mut self.public.regions);
        for replica in regions.iter_mut().flat_map(RegionSpec::replicas_mut) {
            replica.previous_generations.push(replica.generation);
            replica.generation = self.generate_key(platform);
        }
        self.public.regions = regions;

        let previous = self.secrets.counter_key.clone();
        self.secrets.counter_key = previous.with_random_suffix(COUNTER_KEY_PREFIX_SIZE, platform);
        self.secrets.previous_counter_keys.insert(0, previous);
        self.public.rekey = Some(self.public.next_revision());
        Ok(())
    }

    /// Destroys the previous keys. `counter` is the counter in use, which must already have the
    /// current key.
    pub fn end_rekey(&mut self, counter: CounterId) {
        let mut current = vec![self.secrets.metadata_generation];
        for replica in self.public.regions.iter_mut().flat_map(RegionSpec::replicas_mut) {
            replica.previous_generations.clear();
            current.push(replica.generation);
        }
        self.secrets.keys.retain(|generation, _| current.contains(generation));
        self.secrets.previous_counter_keys.clear();
        if let Some(previous_counter) =
            self.counter_history.previous_counters.iter_mut().find(|it| it.counter == counter)
        {
            previous_counter.keys.clear();
        }
        self.public.rekey = None;
    }

    /// The generations that nodes and records may use.
    pub(super) fn metadata_generations(&self) -> impl Iterator<Item = Generation> {
        let current = self.secrets.metadata_generation;
        let previous = self.secrets.keys.keys().copied().filter(move |generation| {
            !self.public.replica_generations().chain([current]).any(|it| it == *generation)
        });
        previous.chain([current])
    }

    /// Returns the counter key, followed by each previous key that any of the volume's counters may
    /// still have.
    pub fn counter_keys(&self) -> Vec<&[u8; Key::SIZE]> {
        let other_counter_keys = self
            .counter_history
            .previous_counters
            .iter()
            .flat_map(|previous_counter| &previous_counter.keys);
        let mut keys = vec![self.secrets.counter_key.bytes()];
        for key in
            self.secrets.previous_counter_keys.iter().chain(other_counter_keys).map(Key::bytes)
        {
            if !keys.contains(&key) {
                keys.push(key);
            }
        }
        keys
    }
}
