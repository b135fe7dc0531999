//! Allocates and releases the nugget ranges and keys of replicas.

use super::region::{
    NuggetMap, NuggetRange, RANGE_ALIGNMENT, RegionSpec, Replica, check_range_alignment,
    get_expansion_area_length,
};
use super::{Header, PublicHeader};
use crate::error::{InvalidField, check_range, validate_each};
use crate::{Error, Platform, Result};
use sluicebox_cipher::CipherId;

/// No map is allocated while more than this many ranges wait to be trimmed. It bounds the header's
/// size.
const MAX_PENDING_FREE_RANGES: usize = 256;
/// No map gets an additional range once the volume has this many. It bounds the header's size.
const MAX_NUGGET_RANGES: usize = 2048;

impl PublicHeader {
    pub(super) fn replicas(&self) -> impl Iterator<Item = &Replica> {
        self.regions.iter().flat_map(RegionSpec::replicas)
    }

    fn nugget_maps(&self) -> impl Iterator<Item = &NuggetMap> {
        self.replicas().flat_map(Replica::nugget_maps)
    }

    /// Lowers `extent_count` to what the mapped nuggets and the spares need. Valid only before any
    /// extent is allocated.
    pub fn shrink_extents_to_fit(&mut self) {
        let mapped_count: u32 = self.nugget_maps().map(NuggetMap::nugget_count).sum();
        let geometry = &mut self.geometry;
        geometry.extent_count =
            geometry.extent_count.min(geometry.required_extent_count(mapped_count));
    }

    /// Returns all mapped and pending-free ranges, sorted by `start`.
    fn nugget_ranges(&self) -> Vec<NuggetRange> {
        let mut nugget_ranges: Vec<_> = self
            .nugget_maps()
            .flat_map(|nugget_map| &nugget_map.0)
            .chain(&self.pending_free_ranges)
            .copied()
            .collect();
        nugget_ranges.sort_by_key(|range| range.start);
        nugget_ranges
    }

    /// Checks that the ranges are aligned, non-empty, disjoint and within the geometry.
    pub(super) fn validate_nugget_ranges(&self) -> Result<(), InvalidField> {
        let mut previous_end = 0;
        validate_each(
            "nugget_ranges",
            self.nugget_ranges(),
            |NuggetRange { start, nugget_count }| {
                check_range_alignment("start", start)?;
                check_range("start", start, previous_end..=self.geometry.nugget_count - 1)?;
                check_range("nugget_count", nugget_count, 1..=self.geometry.nugget_count - start)?;
                previous_end = start + nugget_count;
                Ok(())
            },
        )
    }
}

/// Allocates nugget ranges for one header change, and grows the geometry to cover them.
pub struct LayoutPlanner<'a> {
    header: &'a mut Header,
    allocated: Vec<NuggetRange>,
}

impl<'a> LayoutPlanner<'a> {
    /// Fails if too many released ranges are still waiting to be trimmed.
    pub fn new(header: &'a mut Header) -> Result<Self> {
        if header.public.pending_free_ranges.len() > MAX_PENDING_FREE_RANGES {
            return Err(Error::Invalid(
                "the space of removed regions or mirrors is still being freed; try again shortly"
                    .into(),
            ));
        }
        Ok(Self { allocated: header.public.nugget_ranges(), header })
    }

    /// Allocates an empty replica of `nugget_count` nuggets, with a new key generation.
    pub fn allocate_replica(
        &mut self,
        nugget_count: u32,
        cipher: CipherId,
        platform: &dyn Platform,
    ) -> Result<Replica> {
        let (generation, nugget_map) =
            (self.header.generate_key(platform), self.allocate_map(nugget_count)?);
        let mut replica = Replica {
            nugget_map,
            cipher: 0,
            generation,
            previous_generations: Vec::new(),
            expansion_area: None,
        };
        self.set_cipher(&mut replica, cipher)?;
        Ok(replica)
    }

    /// Sets the cipher of `replica`, and allocates an expansion area if `cipher` needs one.
    pub fn set_cipher(&mut self, replica: &mut Replica, cipher: CipherId) -> Result<()> {
        replica.cipher = cipher.number();
        if cipher.expansion() > 0 && replica.expansion_area.is_none() {
            let nugget_count = get_expansion_area_length(replica.nugget_map.nugget_count());
            replica.expansion_area =
                Some([self.allocate_map(nugget_count)?, self.allocate_map(nugget_count)?]);
        }
        Ok(())
    }

    /// Extends each map of `region` to match `region.size`.
    pub fn extend_region(&mut self, region: &mut RegionSpec) -> Result<()> {
        let nugget_count = region.nugget_count();
        let mirror = region.mirror.as_mut().map(|mirror| &mut mirror.replica);
        for replica in std::iter::once(&mut region.main).chain(mirror) {
            self.extend_map(&mut replica.nugget_map, nugget_count)?;
            for expansion_area in replica.expansion_area.iter_mut().flatten() {
                self.extend_map(expansion_area, get_expansion_area_length(nugget_count))?;
            }
        }
        Ok(())
    }

    /// Extends the last range into the gap after it, and allocates a new range for the remainder.
    /// If a remainder exists, the last range ends at the aligned start of another, so its length
    /// stays aligned.
    fn extend_map(&mut self, nugget_map: &mut NuggetMap, nugget_count: u32) -> Result<()> {
        let missing = nugget_count - nugget_map.nugget_count();
        let last = nugget_map.0.last_mut().expect("a map has at least one range");
        let index = self.allocated.partition_point(|range| range.start < last.start);
        let end = last.start + last.nugget_count;
        let added =
            self.allocated.get(index + 1).map_or(missing, |next| missing.min(next.start - end));
        last.nugget_count += added;
        self.allocated[index] = *last;
        self.grow_geometry(end + added)?;
        if added < missing {
            if self.allocated.len() >= MAX_NUGGET_RANGES {
                return Err(Error::Invalid(format!(
                    "the volume is fragmented into the maximum of {MAX_NUGGET_RANGES} nugget ranges; remove a mirror or a region first"
                )));
            }
            nugget_map.0.extend(self.allocate_map(missing - added)?.0);
        }
        Ok(())
    }

    /// Allocates `nugget_count` nuggets in the first gap that fits.
    fn allocate_map(&mut self, nugget_count: u32) -> Result<NuggetMap> {
        let (mut start, mut index) = (0, 0);
        while let Some(range) =
            self.allocated.get(index).filter(|range| range.start < start + nugget_count)
        {
            (start, index) =
                ((range.start + range.nugget_count).next_multiple_of(RANGE_ALIGNMENT), index + 1);
        }
        self.allocated.insert(index, NuggetRange { start, nugget_count });
        self.grow_geometry(start + nugget_count)?;
        Ok(NuggetMap(vec![NuggetRange { start, nugget_count }]))
    }

    /// Grows the geometry to `end` nuggets, with an extent for each allocated nugget.
    fn grow_geometry(&mut self, end: u32) -> Result<()> {
        let geometry = &mut self.header.public.geometry;
        *geometry =
            geometry.grow_to(end, self.allocated.iter().map(|range| range.nugget_count).sum())?;
        Ok(())
    }
}

impl Header {
    /// Destroys the keys of `replica`, and queues its nuggets for trimming in the background.
    pub fn release_replica(&mut self, replica: &Replica) {
        replica.generations().for_each(|generation| drop(self.secrets.keys.remove(&generation)));
        self.public
            .pending_free_ranges
            .extend(replica.nugget_maps().flat_map(|nugget_map| &nugget_map.0));
    }

    /// Releases the mirror of the region at `position`, if it has one, and drops its key share.
    pub fn release_mirror(&mut self, position: usize) {
        if let Some(mirror) = self.public.regions[position].mirror.take() {
            self.shares.retain(|share| share.digest() != mirror.share_digest);
            self.release_replica(&mirror.replica);
        }
    }
}
