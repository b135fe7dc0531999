//! Keycounts: the cipher inputs that never repeat.
//!
//! A keycount is a random epoch and a count within that epoch. A store draws its epoch on first use
//! and persists nothing, so no crash, restore or clone can make it issue a keycount twice.
//!
//! [`KeycountStore::issue`] is the only source of [`Keycounts`], and sealing consumes them. Each shard
//! and each writer of metadata has its own store, so issuing takes no lock.

use std::ops::Range;

use crate::Platform;

/// The random part of a keycount: 88 bits.
pub type Epoch = [u8; 11];

const COUNTS_PER_EPOCH: u32 = 1 << 24;

/// Consecutive unused keycounts. It is not `Clone`, so they can seal only one batch.
pub struct Keycounts {
    epoch: Epoch,
    counts: Range<u32>,
}

impl Keycounts {
    /// Consumes the keycounts, and returns their epoch and counts.
    pub(super) fn into_parts(self) -> (Epoch, Range<u32>) {
        (self.epoch, self.counts)
    }
}

/// Issues keycounts in ascending order within an epoch.
#[derive(Default)]
pub struct KeycountStore {
    epoch: Epoch,
    unused: Range<u32>,
}

impl KeycountStore {
    /// Issues `count` consecutive keycounts. It starts a new epoch if the current one has too few left.
    pub fn issue(&mut self, count: usize, platform: &dyn Platform) -> Keycounts {
        let (epoch, counts) = self.peek_keycounts(count, platform);
        self.unused.start = counts.end;
        Keycounts { epoch, counts }
    }

    /// Returns what [`issue`](Self::issue) would return next. It is not a [`Keycounts`], so it cannot seal.
    pub(super) fn peek_keycounts(
        &mut self,
        count: usize,
        platform: &dyn Platform,
    ) -> (Epoch, Range<u32>) {
        if self.unused.len() < count {
            *self = Self { epoch: platform.random(), unused: 0..COUNTS_PER_EPOCH };
        }
        assert!(count <= self.unused.len());
        (self.epoch, self.unused.start..self.unused.start + count as u32)
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::SystemPlatform;

    #[test]
    fn exhausted_epoch_is_replaced() {
        let platform = SystemPlatform { host: String::new(), memory: 0 };
        let mut store = KeycountStore::default();
        let (first, _) = store.issue(COUNTS_PER_EPOCH as usize - 2, &platform).into_parts();
        assert_eq!(
            store.issue(1, &platform).into_parts(),
            (first, COUNTS_PER_EPOCH - 2..COUNTS_PER_EPOCH - 1)
        );
        let (second, counts) = store.issue(2, &platform).into_parts();
        assert_ne!(first, second);
        assert_eq!(counts, 0..2);
    }
}
