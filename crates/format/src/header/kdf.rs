//! Derives a key from a passphrase with Argon2id.

use std::time::{Duration, Instant};

use borsh::{BorshDeserialize, BorshSerialize};
use sluicebox_cipher::{Argon2Params, Argon2Variant, check_argon2_memory, run_argon2};

use crate::error::{InvalidField, check_range};
use crate::keys::secret::Key;
use crate::{Error, Result};

const LANES: u32 = 4;
const MIN_MEMORY: u64 = 8 * LANES as u64 * 1024;
const MAX_MEMORY: u64 = 4 << 30;
/// The limit on memory times iterations. It bounds the computation that a malicious header can
/// cause.
pub(super) const MAX_WORK: u64 = 64 << 30;
const DEFAULT_MEMORY: u64 = 1 << 30;
const DEFAULT_TIME: Duration = Duration::from_secs(2);

/// The inputs of a key derivation, other than the passphrase.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, BorshSerialize, BorshDeserialize)]
pub(super) struct KdfParams {
    pub kdf: Kdf,
    pub salt: [u8; 16],
}

impl KdfParams {
    /// Derives a key from `passphrase`, within `available_memory` bytes.
    pub fn derive_key(self, passphrase: &[u8], available_memory: u64) -> Result<Key> {
        self.kdf.derive(passphrase, &self.salt, available_memory)
    }
}

/// The Argon2id cost parameters.
#[derive(Clone, Copy, Debug, PartialEq, Eq, PartialOrd, Ord, BorshSerialize, BorshDeserialize)]
pub struct Kdf {
    memory_kib: u32,
    iterations: u32,
}

impl Kdf {
    /// Creates the cost of `iterations` passes over `memory` bytes, with four lanes.
    pub fn new(memory: u64, iterations: u32) -> Result<Self> {
        if !(MIN_MEMORY..=MAX_MEMORY).contains(&memory) {
            let (min_kib, max_gib) = (MIN_MEMORY >> 10, MAX_MEMORY >> 30);
            return Err(Error::Invalid(format!(
                "the Argon2id memory is {memory} bytes, expected {min_kib} KiB to {max_gib} GiB"
            )));
        }
        let max_iterations = MAX_WORK / memory;
        if !(1..=max_iterations).contains(&u64::from(iterations)) {
            return Err(Error::Invalid(format!(
                "the Argon2id iteration count is {iterations}, expected 1 to {max_iterations} with that memory"
            )));
        }
        Ok(Self { memory_kib: (memory >> 10) as u32, iterations })
    }

    /// Chooses whichever of `memory` and `iterations` is `None`, so that a derivation takes about
    /// two seconds on this machine. The default memory is at most 1 GiB, and at most half of
    /// `available_memory`.
    pub fn calibrate(
        memory: Option<u64>,
        iterations: Option<u32>,
        available_memory: u64,
    ) -> Result<Self> {
        let max_memory = memory.unwrap_or((available_memory / 2).clamp(MIN_MEMORY, DEFAULT_MEMORY));
        let chosen = Self::new(max_memory, iterations.unwrap_or(1))?;
        check_argon2_memory(chosen.memory(), available_memory)?;
        if iterations.is_some() {
            return Ok(chosen);
        }
        let work = Self::measure_work(DEFAULT_TIME, max_memory.min(64 << 20), available_memory)?
            .min(MAX_WORK / 4);
        // On a slow machine, reduce the memory rather than go below the three passes of RFC 9106.
        let memory = memory.unwrap_or(
            (work / 3).next_multiple_of(1 << 20).clamp(max_memory.min(64 << 20), max_memory),
        );
        Self::new(memory, (work / memory).max(3) as u32)
    }

    /// Measures how many bytes Argon2id processes in `time` on this machine.
    fn measure_work(time: Duration, memory: u64, available_memory: u64) -> Result<u64> {
        let sample = Self::new(memory, ((192 << 20) / memory).min(1000) as u32)?;
        let start = Instant::now();
        sample.derive(b"", &[0; 16], available_memory)?;
        Ok((sample.work() as f64 * time.div_duration_f64(start.elapsed())) as u64)
    }

    /// The memory in bytes.
    pub fn memory(self) -> u64 {
        u64::from(self.memory_kib) << 10
    }

    /// The number of passes over the memory.
    pub fn iterations(self) -> u32 {
        self.iterations
    }

    /// Memory times iterations.
    pub fn work(self) -> u64 {
        self.memory() * u64::from(self.iterations)
    }

    /// Checks a decoded value against the limits of [`new`](Self::new).
    pub(super) fn validate(self) -> Result<(), InvalidField> {
        check_range("memory_kib", self.memory_kib.into(), MIN_MEMORY >> 10..=MAX_MEMORY >> 10)?;
        check_range("iterations", self.iterations.into(), 1..=MAX_WORK / self.memory())
    }

    fn derive(self, passphrase: &[u8], salt: &[u8; 16], available_memory: u64) -> Result<Key> {
        let Self { memory_kib, iterations } = self;
        let params =
            Argon2Params { variant: Argon2Variant::Argon2id, memory_kib, iterations, lanes: LANES };
        Ok(Key::try_init(|key| run_argon2(params, passphrase, salt, key, available_memory))?)
    }
}
