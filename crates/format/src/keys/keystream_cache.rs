//! Keystream for the next write, precomputed while the server waits for that request.
//!
//! The shard of the next write is unknown, so the cache has its own [`KeycountStore`], and holds the
//! keystream for that store's next keycounts. No thread waits for the cache: a writer that finds it
//! locked or empty uses its shard's store.

use std::ops::Range;

use parking_lot::Mutex;
use sluicebox_cipher::Keystreams;

use super::keycount::{Epoch, KeycountStore, Keycounts};
use super::keyring::EncryptionParams;
use crate::Platform;

/// The most flakes of precomputed keystream in the cache, or for one read.
pub const MAX_PRECOMPUTED_FLAKES: usize = 32;
/// The most flakes that one call precomputes, which bounds the delay for a request that arrives meanwhile.
const FLAKES_PER_CALL: usize = 4;

struct CachedKeystream {
    params: EncryptionParams,
    keycounts: KeycountStore,
    /// For the next keycounts of `keycounts`, in order.
    keystreams: Keystreams,
}

#[derive(Default)]
pub(super) struct KeystreamCache(Mutex<Option<CachedKeystream>>);

impl KeystreamCache {
    /// Extends the cache towards `flake_count` flakes for `params`, wiping keystream for other parameters.
    /// Returns whether it grew.
    ///
    /// `compute` appends the keystream for an epoch and counts. It runs under the cache's lock, so
    /// that no keystream outlives a replaced key.
    pub fn precompute_keystream(
        &self,
        params: EncryptionParams,
        flake_count: usize,
        platform: &dyn Platform,
        compute: impl FnOnce(Epoch, Range<u32>, &mut Keystreams),
    ) -> bool {
        let Some(mut slot) =
            params.cipher.supports_precomputation().then(|| self.0.try_lock()).flatten()
        else {
            return false;
        };
        slot.take_if(|cached| cached.params != params);
        let CachedKeystream { keycounts, keystreams, .. } =
            slot.get_or_insert_with(|| CachedKeystream {
                params,
                keycounts: KeycountStore::default(),
                keystreams: Keystreams::default(),
            });
        let ready_count = keystreams.flakes();
        let target_count =
            flake_count.min(MAX_PRECOMPUTED_FLAKES).min(ready_count + FLAKES_PER_CALL);
        if ready_count < target_count {
            let (epoch, counts) = keycounts.peek_keycounts(target_count, platform);
            compute(epoch, counts.start + ready_count as u32..counts.end, keystreams);
        }
        keystreams.flakes() > ready_count
    }

    /// Calls `seal` with `count` new keycounts and any keystream that is precomputed for them.
    /// They come from `fallback` unless the cache has keystream for `params`.
    pub fn with_keycounts<T>(
        &self,
        params: EncryptionParams,
        count: usize,
        fallback: &mut KeycountStore,
        platform: &dyn Platform,
        seal: impl FnOnce(Keycounts, &mut Keystreams) -> T,
    ) -> T {
        if params.cipher.supports_precomputation()
            && let Some(mut slot) = self.0.try_lock()
            && let Some(cached) = &mut *slot
            && cached.params == params
            && cached.keystreams.flakes() > 0
        {
            return seal(cached.keycounts.issue(count, platform), &mut cached.keystreams);
        }
        seal(fallback.issue(count, platform), &mut Keystreams::default())
    }

    pub fn wipe_keystream(&self) {
        *self.0.lock() = None;
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeMap;
    use std::sync::Arc;

    use super::*;
    use crate::SystemPlatform;
    use crate::keys::keyring::{CipherMetadata, Keyring};
    use crate::keys::secret::Key;
    use crate::units::{FLAKE_SIZE, FlakeIndex};

    fn create_salsa_keyring() -> (Keyring, EncryptionParams, Arc<dyn Platform>) {
        let platform: Arc<dyn Platform> =
            Arc::new(SystemPlatform { host: String::new(), memory: 0 });
        let encryption_params = EncryptionParams {
            cipher: "salsa8".parse().unwrap(),
            generation: 0,
            is_expansion_area: false,
        };
        (Keyring::with_single_key(&platform, Key::random(&*platform)), encryption_params, platform)
    }

    /// Precomputes keystream for `flakes` flakes, and returns the number of calls that took.
    fn fill_cache(keyring: &Keyring, encryption_params: EncryptionParams, flakes: usize) -> usize {
        (0..).take_while(|_| keyring.precompute_write_keystream(encryption_params, flakes)).count()
    }

    #[test]
    fn cache_is_bounded_and_each_keystream_serves_one_flake() {
        let (keyring, encryption_params, _) = create_salsa_keyring();
        assert_eq!(fill_cache(&keyring, encryption_params, usize::MAX), MAX_PRECOMPUTED_FLAKES / 4);
        let (mut text, store) = (vec![0; 36 * FLAKE_SIZE], &mut KeycountStore::default());
        let mut entries = Vec::<CipherMetadata>::new();
        for (text, first) in text.chunks_mut(12 * FLAKE_SIZE).zip((0..).step_by(12)) {
            entries.extend(keyring.seal_flakes(
                encryption_params,
                store,
                FlakeIndex(first),
                text,
                &mut [],
            ));
        }
        assert_eq!(
            fill_cache(&keyring, encryption_params, 1),
            1,
            "the writes must have emptied the cache"
        );
        let distinct: std::collections::HashSet<_> = text.chunks(FLAKE_SIZE).collect();
        assert_eq!(distinct.len(), 36);

        let keystreams = keyring.precompute_read_keystream(&entries);
        assert_eq!(keystreams.flakes(), MAX_PRECOMPUTED_FLAKES);
        assert!(
            keyring.open_flakes(&entries, FlakeIndex(0), &mut text, &[], keystreams).is_empty()
        );
        assert!(text.iter().all(|&byte| byte == 0));
    }

    #[test]
    fn no_keystream_outlives_a_change_of_keys() {
        let (keyring, encryption_params, platform) = create_salsa_keyring();
        assert_eq!(
            [
                fill_cache(&keyring, encryption_params, 1),
                fill_cache(&keyring, encryption_params, 1)
            ],
            [1, 0]
        );
        keyring.replace_keys(BTreeMap::from([(0, Key::random(&*platform))]), 0);
        assert_eq!(fill_cache(&keyring, encryption_params, 1), 1);
        keyring.replace_keys(BTreeMap::new(), 0);
        assert_eq!(fill_cache(&keyring, encryption_params, 1), 0);
    }
}
