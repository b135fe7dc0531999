//! LUKS1 and LUKS2 volumes, read and written without the device mapper.
//!
//! [`Header::read`] needs no key. [`Header::unlock`] returns a [`Volume`], which is a
//! [`BlockDevice`](sluicebox_block::BlockDevice). The header is never written. LUKS has no
//! authentication: a modified sector decrypts to random data, and a restored sector to its old
//! contents.

#![forbid(unsafe_code)]

mod cipher;
mod error;
mod hash;
mod header;
mod kdf;
mod unlock;
mod volume;

pub use cipher::Mode;
pub use error::{Error, Result};
pub use hash::Hash;
pub use header::{Header, Keyslot, Segment};
pub use kdf::Kdf;
pub use unlock::Budget;
pub use volume::Volume;

/// The unit, in bytes, of LUKS1 offsets and of the sector numbers in IVs, regardless of the data's
/// sector size.
const SECTOR_UNIT: u64 = 512;
const MAX_SECTOR_SIZE: usize = 4096;
