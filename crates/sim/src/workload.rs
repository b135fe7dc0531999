//! Generates a volume configuration and a sequence of operations from a seed.

use std::ops::Range;

use rand::RngExt;
use rand::seq::IndexedRandom;
use sluicebox_cipher::CipherId;
use sluicebox_volume::{
    ConversionMode, FLAKE_SIZE, FormatOptions, JournalConfig, NUGGET_SIZE, Volume,
};

use crate::key_holder::KeyHolder;
use crate::machine::Machine;
use crate::model::{MAIN_REGION, SECOND_REGION, SECOND_REGION_OFFSET};
use crate::rng::SimRng;

const FLAKE: u64 = FLAKE_SIZE as u64;

pub const SECOND_REGION_MAX_SIZE: u64 = NUGGET_SIZE + 3 * FLAKE;

/// The keyslots that a workload adds and removes: an owner's passphrase, an owner's private key,
/// and a region key.
pub const KEY_HOLDERS: [KeyHolder; 3] = [
    KeyHolder { name: "colleague", region: None, is_recipient: false },
    KeyHolder { name: "recovery", region: None, is_recipient: true },
    KeyHolder { name: "tenant", region: Some(SECOND_REGION), is_recipient: false },
];

/// A change of the header. A `&str` field is the name of the region to change.
pub enum HeaderChange {
    SwitchCipher(&'static str, CipherId, ConversionMode),
    /// Removes the region's mirror, or adds one with these strong and fast ciphers.
    ToggleMirror(&'static str, CipherId, CipherId),
    /// Removes the second region, or adds it with this cipher.
    ToggleSecondRegion(CipherId),
    /// Grows the region by one step towards this size.
    Grow(&'static str, u64),
    DestroyMirrorKeys,
    /// Removes the holder's keyslot, or adds it.
    ToggleKeyslot(KeyHolder),
    Rekey,
}

/// The header changes that a workload makes.
#[derive(Clone, Copy, PartialEq, Eq, Debug)]
pub enum Features {
    /// No header changes.
    DataOnly,
    /// Rekeys, and cipher switches of the only region. After a conversion, the simulation
    /// searches the image for ciphertext of the previous cipher.
    CipherSwitches,
    /// Every [`HeaderChange`].
    All,
}

/// One request. Ranges are in the model's address space.
pub enum Operation {
    Write(Range<u64>),
    Zero {
        range: Range<u64>,
        provision: bool,
    },
    Read(Range<u64>),
    /// A read of the range. Between its lookup and its disk read, the range is overwritten and
    /// checkpointed.
    ReadRacingWrite(Range<u64>),
    Flush,
    /// A flush. The range is written during its sync.
    FlushRacingWrite(Range<u64>),
    CheckpointStep,
    /// This many steps of the background tasks.
    BackgroundSteps(usize),
    ChangeHeader(HeaderChange),
}

/// Concentrates all requests on a few nuggets, with a small journal and cache, so that journal
/// wraparound, checkpoint write-back, cache eviction and extent reuse are frequent.
pub struct Workload {
    pub options: FormatOptions,
    pub cache_size: usize,
    /// The ranges that receive requests: `max_areas`, clipped to the current region sizes.
    pub areas: Vec<Range<u64>>,
    max_areas: Vec<Range<u64>>,
    main_region_size: u64,
    pub main_region_max_size: u64,
    pub features: Features,
    pub has_fallocate: bool,
    /// Set while a backup holds its backup point. A blocking write would then wait for the
    /// backup, which runs on the same thread.
    pub must_not_block: bool,
    /// The ciphers that header changes choose from.
    ciphers: [CipherId; 3],
    /// The offset of the next sequential request.
    sequential_offset: u64,
    /// The probability that a request is large or sequential.
    large_request_probability: f64,
}

impl Workload {
    pub fn new(seed: u64, rng: &mut SimRng) -> Self {
        let features =
            [Features::DataOnly, Features::CipherSwitches, Features::All][(seed % 3) as usize];
        // The distance from the volume's end to the next nugget boundary.
        let end_gap = *[0, 0, 512, FLAKE + 1024].choose(rng).expect("the array is not empty");
        let is_small = rng.random_bool(0.6);
        let (size, mut areas) = if is_small {
            // Every extent is needed, so a leaked extent soon causes a failure.
            let size = rng.random_range(2..=4) * NUGGET_SIZE - end_gap;
            (size, Vec::from([0..size; 1]))
        } else {
            // One area spans a boundary between tree nodes of a random level. One is at the end.
            let size = (1 << 44) - end_gap;
            let boundary = NUGGET_SIZE << (6 * rng.random_range(1..=4));
            (
                size,
                vec![boundary - NUGGET_SIZE..boundary + NUGGET_SIZE, (1 << 44) - NUGGET_SIZE..size],
            )
        };
        let mut options = Machine::format_options(size);
        options.cipher =
            if rng.random_bool(0.1) { CipherId::CHACHA20_POLY1305 } else { CipherId::AEGIS_256X };
        options.journal_config = Some(JournalConfig {
            record_pairs: rng.random_range(12..64),
            data_blocks: rng.random_range(384..500),
            spare_extents: rng.random_range(2..6),
        });
        let cache_size = FLAKE_SIZE * rng.random_range(1..32);
        let large_request_probability = rng.random_range(0.0..0.4);
        options.preallocate = is_small && rng.random_bool(0.2);
        let has_fallocate = options.preallocate || rng.random_bool(0.9);
        if features == Features::All {
            areas.push(SECOND_REGION_OFFSET..SECOND_REGION_OFFSET + SECOND_REGION_MAX_SIZE);
            // Start below `size`. A large region then grows into a second nugget range, if another
            // region or a mirror has been allocated behind it.
            options.size -= if is_small { NUGGET_SIZE + 512 } else { 70 * NUGGET_SIZE };
        }
        // A slow cipher dominates the run time, so only some seeds draw from the whole suite.
        let suite: Vec<_> = CipherId::all().collect();
        let random_cipher = *suite.choose(rng).expect("the cipher suite is not empty");
        let gcm = "aes-256-gcm".parse().expect("aes-256-gcm is in the cipher suite");
        let third_cipher = if rng.random_bool(0.3) { random_cipher } else { gcm };
        Self {
            options,
            cache_size,
            sequential_offset: areas[0].start,
            max_areas: areas.clone(),
            areas,
            main_region_size: size,
            main_region_max_size: size,
            large_request_probability,
            features,
            has_fallocate,
            must_not_block: false,
            ciphers: [CipherId::AEGIS_256X, gcm, third_cipher],
        }
    }

    /// Clips `areas` to the current sizes of `volume`'s regions.
    pub fn update_areas(&mut self, volume: &Volume) {
        self.main_region_size = volume.size();
        let second_region_end =
            SECOND_REGION_OFFSET + volume.region(SECOND_REGION).map_or(0, |region| region.size());
        let clip_area = |area: &Range<u64>| {
            let is_main = area.start < SECOND_REGION_OFFSET;
            area.start..area.end.min(if is_main {
                self.main_region_size
            } else {
                second_region_end
            })
        };
        self.areas = self.max_areas.iter().map(clip_area).filter(|area| !area.is_empty()).collect();
        if !self.areas[0].contains(&self.sequential_offset) {
            self.sequential_offset = self.areas[0].start;
        }
    }

    /// Whether the workload may switch to a cipher whose ciphertext is longer than its plaintext.
    pub fn uses_expanding_cipher(&self) -> bool {
        self.features != Features::DataOnly
            && self.ciphers.iter().any(|cipher| cipher.expansion() > 0)
    }

    pub fn generate_operation(&mut self, rng: &mut SimRng) -> Operation {
        let all_choices = 0..if self.features == Features::DataOnly { 100 } else { 130 };
        match rng.random_range(if self.must_not_block { 73..88 } else { all_choices }) {
            0..40 => Operation::Write(self.generate_range(rng)),
            40..48 => {
                Operation::Zero { range: self.generate_range(rng), provision: rng.random_bool(0.3) }
            }
            48 => Operation::Zero { range: 0..self.main_region_size, provision: false },
            49..57 => Operation::Read(self.generate_range(rng)),
            57..60 => Operation::ReadRacingWrite(self.generate_range(rng)),
            60..73 => Operation::Flush,
            73..80 => Operation::FlushRacingWrite(self.generate_range(rng)),
            100..104 => Operation::ChangeHeader(self.generate_header_change(rng)),
            104..107 => Operation::BackgroundSteps(40),
            107.. => Operation::BackgroundSteps(rng.random_range(1..6)),
            _ => Operation::CheckpointStep,
        }
    }

    fn generate_header_change(&self, rng: &mut SimRng) -> HeaderChange {
        let [cipher, fast_cipher] =
            [(); 2].map(|()| self.ciphers[rng.random_range(0..self.ciphers.len())]);
        let convert = [
            ConversionMode::All,
            ConversionMode::All,
            ConversionMode::Reads { ahead: 1 },
            ConversionMode::None,
        ][rng.random_range(0..4)];
        if rng.random_bool(0.15) {
            return HeaderChange::Rekey;
        }
        if self.features == Features::CipherSwitches {
            return HeaderChange::SwitchCipher(MAIN_REGION, cipher, convert);
        }
        if rng.random_bool(0.25) {
            let holder = *KEY_HOLDERS.choose(rng).expect("KEY_HOLDERS is not empty");
            return HeaderChange::ToggleKeyslot(holder);
        }
        let region = if rng.random_bool(0.7) { MAIN_REGION } else { SECOND_REGION };
        match rng.random_range(0..13) {
            0..3 => HeaderChange::SwitchCipher(region, cipher, convert),
            3..7 => HeaderChange::ToggleMirror(region, cipher, fast_cipher),
            7..9 => HeaderChange::ToggleSecondRegion(cipher),
            9 => HeaderChange::Grow(MAIN_REGION, self.main_region_max_size),
            10..12 => HeaderChange::Grow(SECOND_REGION, SECOND_REGION_MAX_SIZE),
            _ => HeaderChange::DestroyMirrorKeys,
        }
    }

    fn generate_range(&mut self, rng: &mut SimRng) -> Range<u64> {
        let area = self.areas.choose(rng).expect("the main region has an area").clone();
        let offset = rng.random_range(area.clone());
        let align_down = |alignment: u64| offset - offset % alignment;
        let is_large = rng.random_bool(self.large_request_probability);
        let (start, length) = match (is_large, rng.random_range(0..4)) {
            (true, 0) => (align_down(NUGGET_SIZE), NUGGET_SIZE),
            (true, 1) => (offset, rng.random_range(1..2 * NUGGET_SIZE)),
            (true, _) => {
                return self.take_sequential_range(rng.random_range(1..=3) * NUGGET_SIZE / 4);
            }
            (false, 0) => (offset, rng.random_range(1..3 * FLAKE)),
            // The first three flakes of each nugget are hot spots.
            (false, 1) => (align_down(NUGGET_SIZE) + rng.random_range(0..3) * FLAKE, FLAKE),
            (false, _) => (align_down(FLAKE), rng.random_range(1..8) * FLAKE),
        };
        start..area.end.min(start + length)
    }

    /// Returns up to `length` bytes at `sequential_offset`, which wraps around in the first area.
    fn take_sequential_range(&mut self, length: u64) -> Range<u64> {
        let area = &self.areas[0];
        let range = self.sequential_offset..area.end.min(self.sequential_offset + length);
        self.sequential_offset = if range.end == area.end { area.start } else { range.end };
        range
    }
}
