//! Key derivation, for keyslot keys and for the volume key's digest.

use sluicebox_cipher::{Argon2Params, Argon2Variant, Secret, run_argon2};

use crate::error::check_header;
use crate::{Error, Hash, Result};

/// The maximum Argon2 memory of cryptsetup, in bytes.
const MAX_MEMORY: u64 = 4 << 30;
const MAX_LANES: u32 = 16;
/// Work is measured in bytes that Argon2 processes. One HMAC takes about as long as this many.
const HMAC_WORK: u64 = 1 << 10;
/// The minimum work of one Argon2 pass. With less memory, thread synchronization dominates the
/// time.
const MIN_PASS_WORK: u64 = 1 << 20;

/// A key derivation function and its cost parameters.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Kdf {
    /// PBKDF2 with HMAC.
    Pbkdf2 {
        /// The HMAC's hash.
        hash: Hash,
        /// The number of iterations.
        iterations: u32,
    },
    /// Version 1.3 of Argon2.
    Argon2 {
        /// Argon2i or Argon2id.
        variant: Argon2Variant,
        /// The memory in KiB.
        memory_kib: u32,
        /// The number of passes.
        iterations: u32,
        /// The number of lanes.
        lanes: u32,
    },
}

impl Kdf {
    /// The name in a LUKS header.
    pub fn name(self) -> &'static str {
        match self {
            Self::Pbkdf2 { .. } => "pbkdf2",
            Self::Argon2 { variant: Argon2Variant::Argon2i, .. } => "argon2i",
            Self::Argon2 { variant: Argon2Variant::Argon2id, .. } => "argon2id",
        }
    }

    /// The working memory in bytes.
    pub fn memory(self) -> u64 {
        match self {
            Self::Pbkdf2 { .. } => 0,
            Self::Argon2 { memory_kib, .. } => u64::from(memory_kib) << 10,
        }
    }

    /// The number of iterations or passes.
    pub fn iterations(self) -> u32 {
        let (Self::Pbkdf2 { iterations, .. } | Self::Argon2 { iterations, .. }) = self;
        iterations
    }
}

/// A KDF with its salt and its output length in bytes.
#[derive(Clone, Debug)]
pub struct Derivation {
    pub kdf: Kdf,
    pub salt: Vec<u8>,
    pub length: usize,
}

impl Derivation {
    pub fn new(kdf: Kdf, salt: &[u8], length: usize) -> Result<Self> {
        check_header(kdf.iterations() > 0, "the KDF's iteration count is 0, expected at least 1")?;
        if kdf.memory() > MAX_MEMORY {
            return Err(Error::Unsupported(format!("Argon2 over {} MiB", kdf.memory() >> 20)));
        }
        match kdf {
            Kdf::Argon2 { lanes, .. } if lanes > MAX_LANES => {
                Err(Error::Unsupported(format!("Argon2 with {lanes} lanes")))
            }
            _ => Ok(Self { kdf, salt: salt.to_vec(), length }),
        }
    }

    /// The cost in the unit of [`Budget::work`](crate::Budget::work).
    pub fn estimate_work(&self) -> u64 {
        let work_per_iteration = match self.kdf {
            Kdf::Pbkdf2 { hash, .. } => HMAC_WORK * self.length.div_ceil(hash.size()) as u64,
            Kdf::Argon2 { .. } => self.kdf.memory().max(MIN_PASS_WORK),
        };
        work_per_iteration.saturating_mul(self.kdf.iterations().into())
    }

    /// Derives a key from `input`, within `available_memory` bytes.
    pub fn derive(&self, input: &[u8], available_memory: u64) -> Result<Secret> {
        let mut key = Secret::zeroed(self.length);
        match self.kdf {
            Kdf::Pbkdf2 { hash, iterations } => {
                hash.pbkdf2(input, &self.salt, iterations, &mut key);
            }
            Kdf::Argon2 { variant, memory_kib, iterations, lanes } => {
                let params = Argon2Params { variant, memory_kib, iterations, lanes };
                run_argon2(params, input, &self.salt, &mut key, available_memory)?;
            }
        }
        Ok(key)
    }
}
