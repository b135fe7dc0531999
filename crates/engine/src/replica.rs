//! Addressing the replicas of a region's nugget: the main one, its mirror, and their expansion areas.
//!
//! All of them are in one shard. A caller that writes, or reads more than one, holds that shard's lock.

use std::ops::Range;

use sluicebox_cipher::{CipherId, MAX_EXPANSION};
use sluicebox_format::header::region::{
    EXPANSION_FLAKES_PER_NUGGET, NuggetMap, RegionSpec, Replica,
};
use sluicebox_format::keys::keyring::{EncryptionParams, Expansion, Generation};
use sluicebox_format::units::{FLAKE_SIZE, FlakeSet, NUGGET_FLAKES};

/// The number of expansions in one flake of an expansion area.
const EXPANSIONS_PER_FLAKE: usize = FLAKE_SIZE / MAX_EXPANSION;
const _: () = assert!(EXPANSIONS_PER_FLAKE * EXPANSION_FLAKES_PER_NUGGET >= NUGGET_FLAKES);

/// One copy of a region's data, or of its expansions.
#[derive(Clone, Copy)]
pub struct ReplicaView<'a> {
    /// Maps an index within the region to a nugget of the volume.
    pub nugget_map: &'a NuggetMap,
    /// The cipher and key of new writes.
    pub encryption_params: EncryptionParams,
    replica: &'a Replica,
}

impl<'a> ReplicaView<'a> {
    /// The view of `replica`'s data.
    pub fn new(replica: &'a Replica) -> Self {
        Self {
            nugget_map: &replica.nugget_map,
            encryption_params: replica.encryption_params(),
            replica,
        }
    }

    /// The two copies of this replica's expansions, if it has an expansion area.
    pub fn expansion_area(self) -> Option<ReplicaSet<'a>> {
        let nugget_maps = self
            .replica
            .expansion_area
            .as_ref()
            .filter(|_| !self.encryption_params.is_expansion_area)?;
        let encryption_params = EncryptionParams {
            cipher: CipherId::auto(),
            is_expansion_area: true,
            ..self.encryption_params
        };
        let [main, mirror] =
            nugget_maps.each_ref().map(|nugget_map| Self { nugget_map, encryption_params, ..self });
        Some(ReplicaSet { main, mirror: Some(mirror), is_mirror_built: true })
    }

    /// This replica, followed by both copies of its expansion area.
    pub fn with_expansion_area(self) -> impl Iterator<Item = Self> {
        std::iter::once(self)
            .chain(self.expansion_area().into_iter().flat_map(ReplicaSet::replicas))
    }

    /// Whether `generation` is one of this replica's keys.
    pub(crate) fn owns_key(self, generation: Generation) -> bool {
        self.replica.generations().any(|own| own == generation)
    }
}

/// A replica, and its mirror if it has one.
#[derive(Clone, Copy)]
pub struct ReplicaSet<'a> {
    /// The replica whose key is in the header.
    pub main: ReplicaView<'a>,
    /// The second replica.
    pub mirror: Option<ReplicaView<'a>>,
    /// Whether `mirror` has all the data of `main`.
    pub is_mirror_built: bool,
}

impl<'a> ReplicaSet<'a> {
    /// The data replicas of `region`.
    pub fn new(region: &'a RegionSpec) -> Self {
        let mirror = region.mirror.as_ref();
        Self {
            main: ReplicaView::new(&region.main),
            mirror: mirror.map(|mirror| ReplicaView::new(&mirror.replica)),
            is_mirror_built: mirror.is_some_and(|mirror| mirror.is_built),
        }
    }

    /// The main replica, and then the mirror.
    pub fn replicas(self) -> impl Iterator<Item = ReplicaView<'a>> {
        std::iter::once(self.main).chain(self.mirror)
    }

    /// The replica that serves reads: the mirror once it is built.
    pub fn read_replica(self) -> ReplicaView<'a> {
        self.mirror.filter(|_| self.is_mirror_built).unwrap_or(self.main)
    }
}

/// The expansion of each flake of one nugget. Empty if the replica has no expansion area.
#[derive(Default)]
pub struct Expansions(pub Vec<Expansion>);

impl Expansions {
    /// Decodes the nugget's flakes of the expansion area.
    pub fn decode(plaintext: &[u8]) -> Self {
        Self(plaintext.chunks(FLAKE_SIZE).flat_map(|flake| flake.as_chunks().0).copied().collect())
    }

    /// Returns which of the nugget's flakes of the expansion area hold the expansions of `flakes`.
    pub fn get_covering_flakes(flakes: FlakeSet) -> Range<usize> {
        let bounds = flakes.iter().next().zip(flakes.iter().last());
        bounds.map_or(0..0, |(first, last)| {
            first / EXPANSIONS_PER_FLAKE..last / EXPANSIONS_PER_FLAKE + 1
        })
    }

    /// Encodes `flakes` of the nugget's flakes of the expansion area.
    pub fn encode(&self, flakes: Range<usize>) -> Vec<u8> {
        let mut plaintext = vec![0; flakes.len() * FLAKE_SIZE];
        let chunks = self.0.chunks(EXPANSIONS_PER_FLAKE).skip(flakes.start);
        for (flake, expansions) in plaintext.chunks_mut(FLAKE_SIZE).zip(chunks) {
            flake[..EXPANSIONS_PER_FLAKE * MAX_EXPANSION]
                .copy_from_slice(expansions.as_flattened());
        }
        plaintext
    }
}
