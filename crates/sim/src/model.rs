//! The reference model: the values that each flake may contain, now and after a crash.
//!
//! The model has one address space. The main region starts at offset 0, and the second region at
//! [`SECOND_REGION_OFFSET`].

use std::collections::BTreeMap;
use std::ops::Range;
use std::sync::Arc;

use sluicebox_cipher::CipherId;
use sluicebox_volume::FLAKE_SIZE;

const FLAKE: u64 = FLAKE_SIZE as u64;

/// The name that selects a volume's first region.
pub const MAIN_REGION: &str = "";
pub const SECOND_REGION: &str = "other";
pub const SECOND_REGION_OFFSET: u64 = 1 << 50;

/// `None` is a flake of zeros.
type FlakeContents = Option<Arc<[u8; FLAKE_SIZE]>>;

fn get_bytes(contents: &FlakeContents) -> &[u8; FLAKE_SIZE] {
    contents.as_deref().unwrap_or(&[0; FLAKE_SIZE])
}

/// The name, size, cipher and mirror cipher of each region.
pub type RegionSettings = Vec<(String, u64, CipherId, Option<CipherId>)>;

/// The sequence number of a write or a zeroing.
#[derive(Clone, Copy, Default, PartialEq, PartialOrd)]
pub struct WriteSequence(u64);

#[derive(Clone, Default)]
pub struct Model {
    /// For each flake that was ever written, the versions that a crash may leave, oldest first.
    /// The first version is durable, and a read returns the last. No list is empty.
    versions: BTreeMap<u64, Vec<(WriteSequence, FlakeContents)>>,
    last_sequence: WriteSequence,
    /// `None` while it is unknown whether a header change was committed.
    pub region_settings: Option<RegionSettings>,
    /// `None` while it is unknown whether a header change was committed.
    pub keyslot_labels: Option<Vec<String>>,
    /// The platform's seal sequence number when the last rekey was acknowledged.
    pub rekey_seal_sequence: u64,
}

impl Model {
    /// Records a write of `bytes` at `offset`. Call it before the request is issued.
    pub fn record_write(&mut self, offset: u64, bytes: &[u8]) {
        let range = offset..offset + bytes.len() as u64;
        for flake in get_covering_flakes(&range) {
            self.versions.entry(flake).or_insert_with(|| vec![(WriteSequence::default(), None)]);
        }
        self.add_versions(range, |part, start| part.copy_from_slice(&bytes[start..][..part.len()]));
    }

    /// Records the zeroing of `range`. Call it before the request is issued.
    pub fn record_zeroing(&mut self, range: Range<u64>) {
        self.add_versions(range, |part, _| part.fill(0));
    }

    /// Adds a version to each known flake in `range`. `fill` receives the part of the flake that
    /// is in `range`, and that part's offset within `range`.
    fn add_versions(&mut self, range: Range<u64>, fill: impl Fn(&mut [u8], usize)) {
        self.last_sequence.0 += 1;
        for (&flake, versions) in self.versions.range_mut(get_covering_flakes(&range)) {
            let mut bytes = *get_bytes(&versions[versions.len() - 1].1);
            let (start, end) = (range.start.max(flake * FLAKE), range.end.min((flake + 1) * FLAKE));
            fill(
                &mut bytes[(start % FLAKE) as usize..][..(end - start) as usize],
                (start - range.start) as usize,
            );
            let contents = (bytes != [0; FLAKE_SIZE]).then(|| Arc::new(bytes));
            versions.push((self.last_sequence, contents));
        }
    }

    /// Discards the flakes of the second region, which has been removed.
    pub fn clear_second_region(&mut self) {
        self.versions.split_off(&(SECOND_REGION_OFFSET / FLAKE));
    }

    /// Returns the indices in `flakes` that were ever written.
    pub fn list_written_flakes(&self, flakes: Range<u64>) -> Vec<u64> {
        self.versions.range(flakes).map(|(flake, _)| *flake).collect()
    }

    pub fn last_sequence(&self) -> WriteSequence {
        self.last_sequence
    }

    /// Records that a flush has made the writes up to `flushed_sequence` durable.
    pub fn record_flush(&mut self, flushed_sequence: WriteSequence) {
        for versions in self.versions.values_mut() {
            let durable = versions.iter().rposition(|(sequence, _)| *sequence <= flushed_sequence);
            versions.drain(..durable.unwrap_or(0));
        }
    }

    fn get_latest_flake(&self, flake: u64) -> &[u8; FLAKE_SIZE] {
        get_bytes(self.versions.get(&flake).map_or(&None, |all| &all[all.len() - 1].1))
    }

    /// Returns the expected result of reading `range`, which must start at a flake boundary.
    pub fn read_latest(&self, range: &Range<u64>) -> Vec<u8> {
        let flakes: Vec<_> =
            get_covering_flakes(range).map(|flake| &self.get_latest_flake(flake)[..]).collect();
        flakes.concat()[..(range.end - range.start) as usize].to_vec()
    }

    /// Checks that `bytes`, which were read at `offset`, match the latest writes.
    pub fn check_read(&self, offset: u64, bytes: &[u8]) {
        let range = offset..offset + bytes.len() as u64;
        for flake in get_covering_flakes(&range) {
            let (start, end) = (range.start.max(flake * FLAKE), range.end.min((flake + 1) * FLAKE));
            let actual = &bytes[(start - offset) as usize..(end - offset) as usize];
            assert!(
                self.get_latest_flake(flake)[(start % FLAKE) as usize..].starts_with(actual),
                "flake {flake} does not match its latest write"
            );
        }
    }

    /// Checks that `actual` is the version of `flake` from before or after the failed write
    /// `failed_sequence`. Discards that write's version if it was not applied.
    pub fn resolve_failed_write(
        &mut self,
        flake: u64,
        failed_sequence: WriteSequence,
        actual: &[u8],
    ) {
        if let Some(versions) = self.versions.get_mut(&flake) {
            versions.pop_if(|(sequence, contents)| {
                *sequence == failed_sequence && !get_bytes(contents).starts_with(actual)
            });
        }
        self.check_read(flake * FLAKE, actual);
    }

    /// Checks that `actual` is a version of `flake` that a crash may leave, and discards the others.
    pub fn resolve_crash(&mut self, flake: u64, actual: &[u8]) {
        let Some(versions) = self.versions.get_mut(&flake) else {
            return self.check_read(flake * FLAKE, actual);
        };
        let recovered = versions
            .iter()
            .find(|(_, contents)| get_bytes(contents).starts_with(actual))
            .unwrap_or_else(|| panic!("flake {flake} is torn or older than its last flush"));
        *versions = vec![recovered.clone()];
    }
}

/// Returns the indices of the flakes that overlap the byte range `range`.
pub fn get_covering_flakes(range: &Range<u64>) -> Range<u64> {
    range.start / FLAKE..range.end.div_ceil(FLAKE)
}
