//! Pins a counter's state in a TPM 2.0, which detects a restored or edited counter.
//!
//! [`Pinned`] wraps any [`MonotonicCounter`](crate::MonotonicCounter). Each volume has one NV
//! index. Reading or writing it requires a secret derived from the volume's counter key.

mod client;
mod connection;
mod error;
mod index;
mod pin;
mod pin_updater;
mod pinned;
mod retry;
mod session;
mod tcti;

use sha2::{Digest, Sha256};

pub use error::Error;
pub use pin::Verdict;
pub use pin_updater::{Monitor, Status};
pub use pinned::{Pinned, Tpm};
pub use tcti::Tcti;

type Result<T, E = Error> = std::result::Result<T, E>;

fn sha256(parts: &[&[u8]]) -> [u8; 32] {
    parts.iter().fold(Sha256::new(), Digest::chain_update).finalize().into()
}

fn generate_random_bytes<const N: usize>() -> Result<[u8; N]> {
    let mut bytes = [0; N];
    getrandom::fill(&mut bytes).map_err(std::io::Error::from)?;
    Ok(bytes)
}
