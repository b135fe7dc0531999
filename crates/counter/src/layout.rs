//! The encoding of a counter file, as `docs/internals/format.md` specifies it.
//!
//! Invariants:
//! - The state with count `n` is in slot `n % 2`, so a write never overwrites the previous state.
//! - A slot holds two copies of its state, and a copy is two sectors.
//! - Each sector holds the checksum of the whole state. So sectors from two different torn writes
//!   never combine into a valid state.
//! - The file has its full size before it holds a state, so a shorter file was truncated.

use sha2::{Digest, Sha256};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, Immutable, IntoBytes, KnownLayout};
use zeroize::{ZeroizeOnDrop, Zeroizing};

use crate::{AuthKey, DATA_SIZE, Data, Error};

pub(crate) const SECTOR_SIZE: usize = 512;
pub(crate) const SLOT_SIZE: usize = 4096;
pub(crate) const FILE_SIZE: usize = 2 * SLOT_SIZE;

const COPY_STRIDE: usize = SLOT_SIZE / 2;
const COPY_SIZE: usize = 2 * SECTOR_SIZE;
const HALF_SIZE: usize = DATA_SIZE / 2;
const MAGIC: [u8; 16] = *b"sluicebox-rpmb\r\n";
const VERSION: u32 = 1;

/// The persistent state of a programmed device.
#[derive(Clone, PartialEq, Eq, ZeroizeOnDrop)]
pub(crate) struct State {
    pub(crate) key: AuthKey,
    pub(crate) count: u64,
    pub(crate) data: Data,
}

#[derive(FromBytes, IntoBytes, KnownLayout, Immutable)]
#[repr(C)]
struct Sector {
    magic: [u8; 16],
    version: U32,
    half: U32,
    count: U64,
    key: AuthKey,
    checksum: [u8; 32],
    data: [u8; HALF_SIZE],
    padding: [u8; 160],
}

const _: () = assert!(size_of::<Sector>() == SECTOR_SIZE);

impl State {
    /// The file offset of this state's slot.
    pub(crate) fn offset(&self) -> usize {
        usize::from(self.count % 2 == 1) * SLOT_SIZE
    }

    /// Returns the bytes of this state's slot.
    pub(crate) fn encode(&self) -> Zeroizing<Vec<u8>> {
        let checksum = self.compute_checksum();
        let mut slot = Zeroizing::new(vec![0; SLOT_SIZE]);
        let (halves, _) = self.data.as_chunks::<HALF_SIZE>();
        for ((half, data), sector) in (0..).zip(halves).zip(as_sectors_mut(&mut slot)) {
            sector.magic = MAGIC;
            sector.version.set(VERSION);
            sector.half.set(half);
            sector.count.set(self.count);
            sector.key = self.key;
            sector.checksum = checksum;
            sector.data.copy_from_slice(data);
        }
        slot.copy_within(..COPY_SIZE, COPY_STRIDE);
        slot
    }

    /// Decodes the copy at `offset`. Returns `None` unless encoding the result reproduces those
    /// bytes in that slot.
    fn decode(file: &[u8], offset: usize) -> Option<Self> {
        let copy = &file[offset..][..COPY_SIZE];
        let [first, second] = as_sectors(copy) else {
            return None;
        };
        let mut state = Self { key: first.key, count: first.count.get(), data: [0; DATA_SIZE] };
        state.data[..HALF_SIZE].copy_from_slice(&first.data);
        state.data[HALF_SIZE..].copy_from_slice(&second.data);
        let is_in_correct_slot = offset / SLOT_SIZE == state.offset() / SLOT_SIZE;
        (is_in_correct_slot && state.encode()[..COPY_SIZE] == *copy).then_some(state)
    }

    fn compute_checksum(&self) -> [u8; 32] {
        let mut hash = Sha256::new();
        hash.update(MAGIC);
        hash.update(VERSION.to_le_bytes());
        hash.update(self.count.to_le_bytes());
        hash.update(self.key.as_slice());
        hash.update(self.data.as_slice());
        hash.finalize().into()
    }
}

/// Returns the newest state in `file`, or `None` if no key has been programmed.
pub(crate) fn parse(file: &[u8]) -> Result<Option<State>, Error> {
    if file.len() <= FILE_SIZE && is_zero(file) {
        return Ok(None);
    }
    if file.len() != FILE_SIZE {
        return Err(diagnose_damage(file));
    }
    let copies = [0, 1, 2, 3].map(|index| State::decode(file, index * COPY_STRIDE));
    let valid = || copies.iter().flatten();
    match valid().max_by_key(|state| state.count) {
        Some(newest) if valid().any(|other| other.count == newest.count && other != newest) => {
            Err(Error::Damaged("the two copies of the newest state disagree".into()))
        }
        Some(newest) => Ok(Some(newest.clone())),
        None if is_partially_programmed(file) => Ok(None),
        None => Err(diagnose_damage(file)),
    }
}

/// Whether `file` holds only zeros and sectors of a torn write of the initial state.
fn is_partially_programmed(file: &[u8]) -> bool {
    let is_initial =
        |sector: &Sector| sector.magic == MAGIC && sector.version == VERSION && sector.count == 0;
    let (first_slot, second_slot) = file.split_at(SLOT_SIZE);
    is_zero(second_slot)
        && as_sectors(first_slot)
            .iter()
            .all(|sector| is_initial(sector) || is_zero(sector.as_bytes()))
}

/// Returns the error for a `file` that holds no valid state.
fn diagnose_damage(file: &[u8]) -> Error {
    let recognized = as_sectors(file).iter().find(|sector| sector.magic == MAGIC);
    Error::Damaged(match recognized.map(|sector| sector.version.get()) {
        None => "the file is not a Sluicebox counter".into(),
        Some(VERSION) if file.len() < FILE_SIZE => {
            format!("the file is truncated: its size is {}, expected {FILE_SIZE}", file.len())
        }
        Some(VERSION) if file.len() > FILE_SIZE => {
            format!("the file is longer than {FILE_SIZE} bytes")
        }
        Some(VERSION) => "no copy of the state has a valid checksum".into(),
        Some(version) => {
            format!("the file has format version {version}, expected {VERSION}")
        }
    })
}

fn as_sectors(bytes: &[u8]) -> &[Sector] {
    let (whole, _rest) = <[Sector]>::ref_from_prefix(bytes).expect("sectors need no alignment");
    whole
}

fn as_sectors_mut(bytes: &mut [u8]) -> &mut [Sector] {
    let (whole, _rest) = <[Sector]>::mut_from_prefix(bytes).expect("sectors need no alignment");
    whole
}

fn is_zero(bytes: &[u8]) -> bool {
    bytes.iter().all(|&byte| byte == 0)
}

#[cfg(test)]
mod tests;
