//! Argon2 key derivation with a memory check, wiped working memory and a temporary thread pool.

use std::num::NonZero;
use std::{io, thread};

use argon2::{Algorithm, Argon2, Block, Params, Version};
use rayon::{ThreadBuilder, ThreadPoolBuilder};
use zeroize::Zeroizing;

/// Argon2 uses one thread per lane, and Sluicebox and cryptsetup both default to four lanes.
const MAX_THREADS: usize = 4;
/// The memory, in bytes, that the rest of the process needs while Argon2 runs.
const MEMORY_MARGIN: u64 = 16 << 20;

/// A variant of Argon2.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Argon2Variant {
    /// Argon2i, which only LUKS keyslots use.
    Argon2i,
    /// Argon2id.
    Argon2id,
}

/// The variant and cost of a derivation with Argon2 version 1.3.
#[derive(Clone, Copy, Debug)]
pub struct Argon2Params {
    /// The variant.
    pub variant: Argon2Variant,
    /// The working memory in KiB.
    pub memory_kib: u32,
    /// The number of passes over the working memory.
    pub iterations: u32,
    /// The degree of parallelism.
    pub lanes: u32,
}

/// An error of [`run_argon2`].
#[derive(Debug, thiserror::Error)]
pub enum Argon2Error {
    /// The working memory exceeds what the process may use.
    #[error("deriving the key needs {} MiB of memory, and only {} MiB can be used", needed.div_ceil(1 << 20), available >> 20)]
    OutOfMemory {
        /// The size of the working memory in bytes.
        needed: u64,
        /// The bytes that the process may use for it.
        available: u64,
    },
    /// The thread pool could not be started.
    #[error("{0}; check `ulimit -u` and the cgroup's pids.max")]
    NoThread(io::Error),
    /// A parameter, the salt length or the key length is outside Argon2's limits.
    #[error("invalid Argon2 input: {0}")]
    InvalidInput(argon2::Error),
}

/// Derives `key` from `passphrase` and `salt`, and wipes the working memory.
///
/// Fails before allocating if the working memory does not fit in `available_memory` bytes.
pub fn run_argon2(
    Argon2Params { variant, memory_kib, iterations, lanes }: Argon2Params,
    passphrase: &[u8],
    salt: &[u8],
    key: &mut [u8],
    available_memory: u64,
) -> Result<(), Argon2Error> {
    let params = Params::new(memory_kib, iterations, lanes, Some(key.len()))
        .map_err(Argon2Error::InvalidInput)?;
    let (block_count, needed) = (params.block_count(), u64::from(memory_kib) << 10);
    check_argon2_memory(needed, available_memory)?;
    let mut blocks = Zeroizing::new(Vec::new());
    if blocks.try_reserve_exact(block_count).is_err() {
        return Err(Argon2Error::OutOfMemory { needed, available: 0 });
    }
    blocks.resize(block_count, Block::default());
    let algorithm = match variant {
        Argon2Variant::Argon2i => Algorithm::Argon2i,
        Argon2Variant::Argon2id => Algorithm::Argon2id,
    };
    let argon2 = Argon2::new(algorithm, Version::V0x13, params);
    run_in_pool(|| argon2.hash_password_into_with_memory(passphrase, salt, key, &mut blocks[..]))
        .map_err(Argon2Error::NoThread)?
        .map_err(Argon2Error::InvalidInput)
}

/// Fails unless `needed` bytes of working memory and a margin fit in `available_memory` bytes.
pub fn check_argon2_memory(needed: u64, available_memory: u64) -> Result<(), Argon2Error> {
    let available = available_memory.saturating_sub(MEMORY_MARGIN);
    if needed > available {
        return Err(Argon2Error::OutOfMemory { needed, available });
    }
    Ok(())
}

/// Calls `work` in a rayon pool whose threads have all exited when this function returns.
///
/// Rayon's global pool would keep its threads for the life of the process, and panics if it cannot
/// spawn one.
fn run_in_pool<T: Send>(work: impl FnOnce() -> T + Send) -> io::Result<T> {
    let thread_count = thread::available_parallelism().map_or(1, NonZero::get).min(MAX_THREADS);
    ThreadPoolBuilder::new()
        .num_threads(thread_count)
        .build_scoped(ThreadBuilder::run, |pool| pool.install(work))
        .map_err(|error| io::Error::other(format!("cannot start {thread_count} threads: {error}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_memory_limit_includes_the_margin() {
        let variant = Argon2Variant::Argon2id;
        let params = Argon2Params { variant, memory_kib: 32, iterations: 1, lanes: 4 };
        let derive = |limit| run_argon2(params, b"passphrase", &[0; 16], &mut [0; 32], limit);
        let min_limit = MEMORY_MARGIN + (32 << 10);
        derive(min_limit).unwrap();
        assert!(matches!(derive(min_limit - 1), Err(Argon2Error::OutOfMemory { .. })));
    }
}
