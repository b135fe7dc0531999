//! The dependencies of a volume on its host, other than its storage and its counter.

use std::time::SystemTime;

use sluicebox_cipher::{Cipher, CipherId};

/// Randomness, time, host properties and cipher implementations. The simulator substitutes them.
pub trait Platform: Send + Sync {
    /// Fills `bytes` from a cryptographically secure source. Key secrecy and keystream uniqueness
    /// depend on it.
    fn fill_random(&self, bytes: &mut [u8]);

    /// The Unix time in seconds.
    fn now(&self) -> u64;

    /// The host name. It is only displayed.
    fn host(&self) -> &str;

    /// The memory in bytes that key derivation may use.
    fn memory(&self) -> u64;

    /// The implementation of the cipher `id`. A volume encrypts only through this method.
    fn cipher(&self, id: CipherId) -> &dyn Cipher {
        id.cipher()
    }
}

impl dyn Platform + '_ {
    /// Returns `N` bytes from [`fill_random`](Platform::fill_random).
    pub fn random<const N: usize>(&self) -> [u8; N] {
        let mut bytes = [0; N];
        self.fill_random(&mut bytes);
        bytes
    }
}

/// The [`Platform`] of the real host.
pub struct SystemPlatform {
    /// The host name.
    pub host: String,
    /// The memory in bytes that the process may use.
    pub memory: u64,
}

impl Platform for SystemPlatform {
    fn fill_random(&self, bytes: &mut [u8]) {
        getrandom::fill(bytes).expect("getrandom failed, and encryption requires it");
    }

    fn now(&self) -> u64 {
        SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
    }

    fn host(&self) -> &str {
        &self.host
    }

    fn memory(&self) -> u64 {
        self.memory
    }
}
