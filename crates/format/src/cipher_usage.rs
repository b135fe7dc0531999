//! The number of flakes that each cipher has encrypted.

use std::ops::AddAssign;

use borsh::{BorshDeserialize, BorshSerialize};
use sluicebox_cipher::CipherId;

/// A flake count, or a signed change of it, per cipher number.
#[derive(Clone, Default, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct CipherUsage([i64; CipherId::NUMBER_LIMIT]);

impl CipherUsage {
    /// Adds `flake_count` to the count of cipher number `cipher`. A number that is out of range,
    /// such as that of an expansion area's flake, is ignored.
    pub fn add(&mut self, cipher: u8, flake_count: i64) {
        if let Some(count) = self.0.get_mut(usize::from(cipher)) {
            *count = count.wrapping_add(flake_count);
        }
    }

    /// Whether flakes were removed whose cipher was unknown, because their leaf was unreadable.
    /// Those are subtracted from cipher number 0, and remain counted under their real cipher.
    pub fn needs_recount(&self) -> bool {
        self.0[0] < 0
    }

    /// Returns the per-cipher difference `self - other`.
    pub fn subtract(&self, other: &Self) -> Self {
        Self(std::array::from_fn(|cipher| self.0[cipher].wrapping_sub(other.0[cipher])))
    }

    /// The total size of the counted flakes in bytes.
    pub fn bytes(&self) -> u64 {
        let flake_count = self
            .by_cipher()
            .iter()
            .map(|&(_, flake_count)| flake_count)
            .fold(0, u64::saturating_add);
        flake_count.saturating_mul(crate::units::FLAKE_SIZE as u64)
    }

    /// Returns each cipher whose count is positive, with that count.
    pub fn by_cipher(&self) -> Vec<(CipherId, u64)> {
        let count = |id: CipherId| {
            u64::try_from(self.0[usize::from(id.number())]).ok().filter(|&count| count > 0)
        };
        CipherId::all().filter_map(|id| Some((id, count(id)?))).collect()
    }
}

impl AddAssign<&Self> for CipherUsage {
    fn add_assign(&mut self, change: &Self) {
        for (count, change) in self.0.iter_mut().zip(change.0) {
            *count = count.wrapping_add(change);
        }
    }
}
