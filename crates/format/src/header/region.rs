//! The description of a region, and its mapping to the volume's nuggets.
//!
//! The engine has one nugget address space, one tree and one allocator. A [`NuggetMap`] is a part
//! of that space. A region has one map per replica, and two more for each replica whose cipher has
//! expansion.

use std::ops::Range;

use borsh::{BorshDeserialize, BorshSerialize};
use sluicebox_cipher::CipherId;

use super::Digest;
use crate::error::{InvalidField, check_equal, check_field, check_range, validate_each};
use crate::geometry::validate_size;
use crate::keys::keyring::{EncryptionParams, Generation};
use crate::units::{FlakeSet, NUGGET_SIZE, NuggetIndex};

/// Nugget ranges start at multiples of this, so the nuggets at one index of all maps share a shard
/// and its lock.
pub const RANGE_ALIGNMENT: u32 = 64;
/// The maximum number of regions in a volume.
pub(super) const MAX_REGIONS: usize = 32;
/// The maximum length in bytes of a region name or keyslot label.
const MAX_NAME_LENGTH: usize = 64;
/// The maximum value of `ahead` in [`ConversionMode::Reads`].
pub const MAX_LOOKAHEAD_NUGGETS: u32 = 1024;

/// Consecutive nuggets of the volume.
#[derive(Clone, Copy, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct NuggetRange {
    /// The first nugget.
    pub start: u32,
    /// The number of nuggets.
    pub nugget_count: u32,
}

impl NuggetRange {
    /// The range as typed indices.
    pub fn indices(self) -> Range<NuggetIndex> {
        NuggetIndex(self.start)..NuggetIndex(self.start + self.nugget_count)
    }
}

/// Maps a region's nugget indices, which start at 0, to the concatenation of these ranges.
#[derive(Clone, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct NuggetMap(pub Vec<NuggetRange>);

impl NuggetMap {
    /// Each range, with the region index of its first nugget.
    pub fn nugget_ranges(&self) -> impl Iterator<Item = (u32, NuggetRange)> {
        self.0.iter().scan(0, |index, range| {
            Some((std::mem::replace(index, *index + range.nugget_count), *range))
        })
    }

    /// The number of mapped nuggets.
    pub fn nugget_count(&self) -> u32 {
        self.0.iter().map(|range| range.nugget_count).sum()
    }

    /// Maps `index` to a nugget of the volume. Panics if `index` is not below `nugget_count`.
    pub fn nugget(&self, index: u32) -> NuggetIndex {
        let (first, range) = self
            .nugget_ranges()
            .find(|(first, range)| index < first + range.nugget_count)
            .expect("index is below the map's nugget_count");
        NuggetIndex(range.start + index - first)
    }

    /// The inverse of [`nugget`](Self::nugget). Returns `None` if `nugget` is not in this map.
    pub fn index_of(&self, nugget: NuggetIndex) -> Option<u32> {
        self.nugget_ranges()
            .find(|(_, range)| range.indices().contains(&nugget))
            .map(|(first, range)| first + nugget.0 - range.start)
    }

    fn validate(&self, expected_nugget_count: u32) -> Result<(), InvalidField> {
        check_equal("nugget_count", self.nugget_count(), expected_nugget_count)?;
        validate_each("ranges", self.nugget_ranges(), |(first, _)| {
            check_range_alignment("first_index", first)
        })
    }
}

/// One copy of a region's data.
#[derive(Clone, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Replica {
    /// The nuggets that store the data.
    pub nugget_map: NuggetMap,
    /// The cipher number for new writes.
    pub cipher: u8,
    /// The key generation for new writes.
    pub generation: Generation,
    /// The generations that existing flakes may still use during a rekey.
    pub(super) previous_generations: Vec<Generation>,
    /// Two copies of the flakes' expansions. Present while any flake may use a cipher with
    /// expansion.
    pub expansion_area: Option<[NuggetMap; 2]>,
}

impl Replica {
    /// The cipher for new writes.
    pub fn cipher(&self) -> CipherId {
        CipherId::from_number(self.cipher).expect("validation rejects an unknown cipher")
    }

    /// The cipher and generation for new writes.
    pub fn encryption_params(&self) -> EncryptionParams {
        EncryptionParams {
            cipher: self.cipher(),
            generation: self.generation,
            is_expansion_area: false,
        }
    }

    /// The current generation, followed by the previous ones.
    pub fn generations(&self) -> impl Iterator<Item = Generation> {
        std::iter::once(self.generation).chain(self.previous_generations.iter().copied())
    }

    /// The data's map, followed by the expansion area's maps.
    pub fn nugget_maps(&self) -> impl Iterator<Item = &NuggetMap> {
        std::iter::once(&self.nugget_map).chain(self.expansion_area.iter().flatten())
    }

    fn validate(&self, nugget_count: u32) -> Result<(), InvalidField> {
        self.nugget_map.validate(nugget_count).map_err(|error| error.within("nugget_map"))?;
        validate_each("expansion_area", self.expansion_area.iter().flatten(), |map| {
            map.validate(get_expansion_area_length(nugget_count))
        })?;
        let cipher = CipherId::from_number(self.cipher)
            .ok_or_else(|| InvalidField::new("cipher", self.cipher, "a known cipher number"))?;
        check_field(
            cipher.expansion() == 0 || self.expansion_area.is_some(),
            "expansion_area",
            "absent",
            format_args!("one for the cipher {cipher}"),
        )
    }
}

/// The number of data nuggets whose expansions fit in one nugget of an expansion area.
const NUGGETS_PER_EXPANSION_NUGGET: u32 = 42;
/// The number of flakes that store the expansions of one data nugget.
pub const EXPANSION_FLAKES_PER_NUGGET: usize = 3;

/// Returns the nugget index and first flake position, within an expansion area, of the expansions
/// of the data nugget at `index`. Both nuggets are in the same shard.
pub fn locate_expansions(index: u32) -> (u32, usize) {
    let (row, column) = (index / RANGE_ALIGNMENT, index % RANGE_ALIGNMENT);
    (
        row / NUGGETS_PER_EXPANSION_NUGGET * RANGE_ALIGNMENT + column,
        (row % NUGGETS_PER_EXPANSION_NUGGET) as usize * EXPANSION_FLAKES_PER_NUGGET,
    )
}

/// Returns the number of nuggets in the expansion area for `nugget_count` data nuggets.
pub fn get_expansion_area_length(nugget_count: u32) -> u32 {
    (nugget_count - 1) / RANGE_ALIGNMENT / NUGGETS_PER_EXPANSION_NUGGET * RANGE_ALIGNMENT
        + nugget_count.min(RANGE_ALIGNMENT)
}

/// The fast replica of a mirrored region.
#[derive(Clone, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct Mirror {
    /// The mirror's storage and keys.
    pub replica: Replica,
    /// The digest of the key share that only the counter stores.
    pub share_digest: Digest,
    /// Whether the mirror has all the data. Until then it receives writes but serves no reads.
    pub is_built: bool,
}

/// When flakes under a previous cipher are re-encrypted.
#[derive(Clone, Copy, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub enum ConversionMode {
    /// Only when they are overwritten.
    None,
    /// After their nugget has been read.
    Reads {
        /// The number of following nuggets that are also converted.
        ahead: u32,
    },
    /// In the background. The old ciphertext is then erased.
    All,
}

/// A region: one block device within a volume.
#[derive(Clone, Debug, PartialEq, Eq, BorshSerialize, BorshDeserialize)]
pub struct RegionSpec {
    /// An identifier that is never reused within the volume.
    pub id: u64,
    /// The name, which is unique case-insensitively.
    pub name: String,
    /// The size in bytes.
    pub size: u64,
    /// The replica whose whole key is in the header. With a mirror, this is the strong replica.
    pub main: Replica,
    /// When flakes under a previous cipher are re-encrypted.
    pub convert: ConversionMode,
    /// The fast replica, if any.
    pub mirror: Option<Mirror>,
    /// Changes whenever the region's background task must restart.
    pub revision: u64,
}

impl RegionSpec {
    /// The number of nuggets, including a partial last one.
    pub fn nugget_count(&self) -> u32 {
        self.size.div_ceil(NUGGET_SIZE) as u32
    }

    /// Returns the region's byte range for each run of `flakes` in the nugget at `index`, clipped
    /// to `size`.
    pub fn get_byte_ranges(
        &self,
        index: u32,
        flakes: FlakeSet,
    ) -> impl Iterator<Item = Range<u64>> {
        let offset = move |position| NuggetIndex(index).flake(position).offset().min(self.size);
        flakes.runs().map(move |run| offset(run.start)..offset(run.end)).filter(|it| !it.is_empty())
    }

    /// The main replica, followed by the mirror.
    pub fn replicas(&self) -> impl DoubleEndedIterator<Item = &Replica> {
        std::iter::once(&self.main).chain(self.mirror.as_ref().map(|mirror| &mirror.replica))
    }

    /// The main replica, followed by the mirror, for modification.
    pub(super) fn replicas_mut(&mut self) -> impl DoubleEndedIterator<Item = &mut Replica> {
        std::iter::once(&mut self.main).chain(self.mirror.as_mut().map(|it| &mut it.replica))
    }

    /// Whether a conversion or a mirror build is unfinished.
    pub fn needs_background_task(&self) -> bool {
        self.convert == ConversionMode::All
            || self.mirror.as_ref().is_some_and(|mirror| !mirror.is_built)
    }

    /// The caller has checked that the nugget ranges are disjoint and within the geometry, so
    /// their sums do not overflow.
    pub(super) fn validate(&self) -> Result<(), InvalidField> {
        validate_size(self.size)?;
        validate_name("name", &self.name)?;
        if let ConversionMode::Reads { ahead } = self.convert {
            check_range("convert.ahead", ahead, 0..=MAX_LOOKAHEAD_NUGGETS)?;
        }
        validate_each("replicas", self.replicas(), |replica| replica.validate(self.nugget_count()))
    }
}

/// Checks a region name or a keyslot label.
pub(super) fn validate_name(field: &str, name: &str) -> Result<(), InvalidField> {
    // A name from an image can be as long as the header.
    let printed = &name[..name.floor_char_boundary(2 * MAX_NAME_LENGTH)];
    check_field(
        (1..=MAX_NAME_LENGTH).contains(&name.len())
            && name == name.trim()
            && !name.contains(char::is_control),
        field,
        format_args!("{printed:?}"),
        format_args!(
            "1 to {MAX_NAME_LENGTH} bytes, with no control characters and no leading or trailing spaces"
        ),
    )
}

pub(super) fn check_range_alignment(field: &str, index: u32) -> Result<(), InvalidField> {
    check_field(
        index.is_multiple_of(RANGE_ALIGNMENT),
        field,
        index,
        format_args!("a multiple of {RANGE_ALIGNMENT}"),
    )
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use super::*;
    use crate::units::NUGGET_FLAKES;

    #[test]
    fn expansion_locations_are_distinct_and_in_the_data_nuggets_shard() {
        for nuggets in [1, 63, 64, 65, 42 * 64, 42 * 64 + 1, 10_000] {
            let mut locations = BTreeSet::new();
            for index in 0..nuggets {
                let (expansion_area, first) = locate_expansions(index);
                assert!(
                    expansion_area < get_expansion_area_length(nuggets)
                        && expansion_area % RANGE_ALIGNMENT == index % RANGE_ALIGNMENT
                );
                assert!(
                    first + EXPANSION_FLAKES_PER_NUGGET <= NUGGET_FLAKES
                        && locations.insert((expansion_area, first))
                );
            }
        }
    }
}
