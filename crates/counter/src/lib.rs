//! The trusted monotonic counter: a small store outside the image that an attacker can neither
//! write nor restore.
//!
//! A volume uses only the [`MonotonicCounter`] trait. [`Rpmb`] implements it as the host of a
//! simulated eMMC replay-protected memory block, which keeps its state on a [`Medium`] such as a
//! [`CounterFile`]. [`tpm::Pinned`] detects the rollback of such a file.

#![forbid(unsafe_code)]

mod device;
mod frame;
mod host;
mod keys;
mod layout;
mod medium;
#[cfg(test)]
mod testing;
pub mod tpm;

use std::io;

pub use host::Rpmb;
pub use medium::{CounterFile, Medium};

/// The number of bytes that a counter stores with its count.
pub const DATA_SIZE: usize = 512;

/// The length of the prefix of [`Data`] that the caller may use. [`tpm::Pinned`] overwrites the
/// rest.
pub const PAYLOAD_SIZE: usize = DATA_SIZE - 32;

/// The bytes that a counter stores with its count. They may include keys.
pub type Data = [u8; DATA_SIZE];

/// A volume's counter key. Counters and TPMs store only keys derived from it.
pub type AuthKey = [u8; 32];

/// The length of the counter key's prefix that identifies its volume. The prefix is not secret, and
/// key rotation preserves it.
pub const KEY_PREFIX_SIZE: usize = 8;

/// The slow part of a key rotation. It does not borrow the counter, so it can run without the
/// counter's lock.
pub type PendingKeyRotation = Box<dyn FnOnce() -> Result<(), Error>>;

/// A counter's state.
pub struct CounterState {
    /// The number of successful writes.
    pub count: u64,
    /// The data of the last write; zeros before the first.
    pub data: zeroize::Zeroizing<Data>,
}

/// An error of a counter operation.
#[derive(Debug, thiserror::Error)]
pub enum Error {
    /// The counter's key belongs to another volume.
    #[error("the counter belongs to another volume")]
    WrongVolume,
    /// The counter belongs to this volume, but has neither the current key nor an accepted previous
    /// key.
    #[error("the counter has another key: either it or the image is from before a rekey")]
    KeyMismatch,
    /// The counter's storage holds no valid state.
    #[error("the counter is damaged: {0}")]
    Damaged(String),
    /// The count differs from the caller's expected count.
    #[error("the counter was changed while it was in use")]
    CountMismatch,
    /// The counter's storage failed.
    #[error("the counter cannot be read or written: {0}")]
    Io(#[from] io::Error),
    /// The TPM's pin does not match the counter, or the TPM failed.
    #[error(transparent)]
    Tpm(#[from] tpm::Error),
}

/// A monotonic count and its data, which are updated atomically and durably.
pub trait MonotonicCounter: Send {
    /// Returns the durable state, or `None` if no key has been programmed.
    fn read(&mut self, key: &AuthKey) -> Result<Option<CounterState>, Error>;

    /// Programs `key` into a new counter, whose count is then zero. Fails if the counter has a key.
    fn program(&mut self, key: &AuthKey) -> Result<(), Error>;

    /// Stores `data` and increments the count, if the count is `expected`.
    ///
    /// On success the change is durable. After an error or a power cut, the counter holds either
    /// the old state or the new state.
    fn advance(&mut self, key: &AuthKey, expected: u64, data: &Data) -> Result<(), Error>;

    /// Sets the previous keys that the counter may still have. `read` accepts them, and the next
    /// `advance` replaces the counter's key with its `key`.
    fn accept_previous_keys(&mut self, keys: &[&AuthKey]);

    /// Accepts any key with this volume's prefix as a previous key. Only for a caller that may
    /// replace the counter entirely. It has no effect on a TPM.
    fn accept_any_volume_key(&mut self);

    /// Returns the work that remains, after an `advance` with `key`, to revoke every previous key.
    fn prepare_key_rotation(&mut self, _key: &AuthKey) -> PendingKeyRotation {
        Box::new(|| Ok(()))
    }

    /// Whether the counter's state is pinned in a TPM.
    fn has_tpm(&self) -> bool {
        false
    }
}
