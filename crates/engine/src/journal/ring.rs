//! Reading and writing the record ring.
//!
//! A record is split into parts. Each part is encrypted separately and written to both blocks of a
//! pair, so a record shares no block with another and survives the loss of any one block.

use sluicebox_format::header::{Digest, digest};
use sluicebox_format::keys::keycount::KeycountStore;
use sluicebox_format::keys::keyring::{CipherMetadata, Purpose};
use sluicebox_format::record::{Record, RecordRef};
use sluicebox_format::units::{Block, FLAKE_SIZE};
use zerocopy::little_endian::{U32, U64};
use zerocopy::{FromBytes, FromZeros, Immutable, IntoBytes, KnownLayout, Unaligned};

use crate::context::ImageContext;
use crate::device::RedundantCopies;
use crate::error::{Error, Result};
use crate::io_options::IoOptions;

/// The bytes of a record in one part.
const PART_BYTES: usize = FLAKE_SIZE - 80;

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct EncryptedPart {
    metadata: CipherMetadata,
    part: Part,
}

#[derive(Clone, Copy, FromBytes, IntoBytes, Immutable, KnownLayout, Unaligned)]
#[repr(C)]
struct Part {
    record_position: U64,
    record_digest: Digest,
    record_length: U32,
    index: U32,
    bytes: [u8; PART_BYTES],
}

impl Part {
    fn record(&self) -> RecordRef {
        RecordRef { position: self.record_position.get(), digest: self.record_digest }
    }

    /// Whether this is the part of `record` for ring position `position`. The digest matters: a
    /// record that was discarded after a crash, or one from a copy of the image, has the same position.
    fn belongs_to(&self, record: RecordRef, position: u64) -> bool {
        self.record() == record && u64::from(self.index.get()) == position - record.position
    }
}

/// Returns the number of pairs that a record of `byte_count` bytes occupies.
pub fn count_pairs(byte_count: usize) -> u64 {
    byte_count.div_ceil(PART_BYTES) as u64
}

/// A record that has a position in the ring and is ready to be written.
pub struct EncodedRecord {
    pub reference: RecordRef,
    pub bytes: Vec<u8>,
}

/// A complete, authentic record that was read from the ring.
pub struct StoredRecord {
    /// The record's position and digest.
    pub reference: RecordRef,
    /// The position of the next record.
    pub end: u64,
    /// The decoded contents.
    pub record: Record,
    /// Whether it is encrypted under a key that a rekey is replacing, which a removed user may have kept.
    pub has_previous_key: bool,
}

/// When a write becomes durable.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum Durability {
    /// At the caller's next sync, together with all other writes.
    NextSync,
    /// Before the write returns, without waiting for other writes.
    Immediate,
}

#[derive(Clone, Copy)]
pub struct RecordRing<'a> {
    context: &'a ImageContext,
    options: IoOptions,
}

impl<'a> RecordRing<'a> {
    pub fn new(context: &'a ImageContext, options: IoOptions) -> Self {
        Self { context, options }
    }

    /// Encrypts `record` and writes both copies of each part, wrapping at the end of the ring.
    pub fn write_record(
        self,
        record: &EncodedRecord,
        keycounts: &mut KeycountStore,
        durability: Durability,
    ) -> Result<()> {
        let EncodedRecord { reference, bytes } = record;
        let mut pairs = Vec::with_capacity(bytes.len().div_ceil(PART_BYTES));
        for (index, chunk) in (0..).zip(bytes.chunks(PART_BYTES)) {
            let mut part = Part {
                record_position: reference.position.into(),
                record_digest: reference.digest,
                record_length: (bytes.len() as u32).into(),
                index: index.into(),
                ..Part::new_zeroed()
            };
            part.bytes[..chunk.len()].copy_from_slice(chunk);
            let slot = self.get_slot(reference.position + u64::from(index));
            let metadata = self.context.keyring.seal_metadata(
                Purpose::Record,
                keycounts,
                slot,
                part.as_mut_bytes(),
            );
            pairs.push([EncryptedPart { metadata, part }; 2]);
        }
        let pairs_until_wrap = self.pair_count() - self.get_slot(reference.position);
        let (before_wrap, after_wrap) = pairs.split_at(pairs.len().min(pairs_until_wrap as usize));
        for (position, pairs) in [(reference.position, before_wrap), (0, after_wrap)] {
            let (device, first) =
                (&self.context.device, self.context.geometry().locate_record_pair(position));
            match durability {
                _ if pairs.is_empty() => {}
                Durability::NextSync => device.write(first, pairs.as_bytes())?,
                Durability::Immediate => device.write_durably(first, pairs.as_bytes())?,
            }
        }
        Ok(())
    }

    /// Zeroes the pair at `position`, so that no record starts there. It does not sync.
    pub fn erase_pair(self, position: u64) -> Result<()> {
        self.context
            .device
            .write(self.context.geometry().locate_record_pair(position), &[0; 2 * FLAKE_SIZE])
    }

    /// Rewrites each invalid copy of a part of `stored` from the valid one. It does not sync.
    pub fn repair_record(self, stored: &StoredRecord) -> Result<()> {
        for position in stored.reference.position..stored.end {
            let RedundantCopies { valid, invalid } =
                self.read_part_copies(stored.reference, position)?;
            if let Some(block) = valid {
                invalid
                    .into_iter()
                    .try_for_each(|(copy, _)| self.context.device.write(copy, &block))?;
            }
        }
        Ok(())
    }

    /// Reads and authenticates both copies of the part of `record` at `position`.
    pub fn read_part_copies(self, record: RecordRef, position: u64) -> Result<RedundantCopies> {
        let first = self.context.geometry().locate_record_pair(position);
        self.context.device.read_redundant_copies([first, first.add_blocks(1)], |block| {
            self.decrypt_part(position, &block)
                .is_some_and(|(_, part)| part.belongs_to(record, position))
        })
    }

    /// Returns the record that `reference` names, if it is complete and authentic.
    pub fn read_record(self, reference: RecordRef) -> Result<Option<StoredRecord>> {
        let mut bytes = Vec::new();
        for index in 0..self.pair_count() {
            let position = reference.position.checked_add(index);
            let Some(position) = position.filter(|&position| position < u64::MAX / 2) else {
                break;
            };
            let mut parts = self.read_parts(position)?.into_iter();
            let Some((metadata, part)) =
                parts.find(|(_, part)| part.belongs_to(reference, position))
            else {
                break;
            };
            bytes.extend(part.bytes);
            if let Some(bytes) = bytes.get(..part.record_length.get() as usize) {
                // The live records always leave one pair free for the record that recovery writes.
                let end = position + 1;
                let valid_tails = (end + 1).saturating_sub(self.pair_count())..=reference.position;
                let record = Record::parse(bytes, &self.context.geometry()).filter(|record| {
                    digest(bytes) == reference.digest
                        && valid_tails.contains(&record.checkpoint_state.tail)
                });
                // Every part contains the digest of the whole record, so one part's key authenticates all.
                let has_previous_key = self.context.keyring.uses_previous_key(&metadata);
                return Ok(record.map(|record| StoredRecord {
                    reference,
                    end,
                    record,
                    has_previous_key,
                }));
            }
        }
        Ok(None)
    }

    /// Reads the whole ring, and lists the records that start in it, oldest first. They may be incomplete.
    pub fn scan_records(self) -> Result<Vec<RecordRef>> {
        let mut records = Vec::new();
        for slot in 0..self.pair_count() {
            let parts = self.tolerate_unreadable().read_parts(slot)?;
            records.extend(
                parts.iter().filter(|(_, part)| part.index == 0).map(|(_, part)| part.record()),
            );
        }
        records.sort_by_key(|record| record.position);
        records.dedup();
        Ok(records)
    }

    /// Pops `candidates` until one is a complete record, and returns that record.
    pub fn pop_complete_record(
        self,
        candidates: &mut Vec<RecordRef>,
    ) -> Result<Option<StoredRecord>> {
        while let Some(reference) = candidates.pop() {
            if let Some(stored) = self.tolerate_unreadable().read_record(reference)? {
                return Ok(Some(stored));
            }
        }
        Ok(None)
    }

    /// Fails if a record may start at `position`, and both copies of one of its parts are unreadable.
    pub fn check_readable(self, position: u64) -> Result<()> {
        let ring = Self { options: IoOptions::BLOCKING, ..self };
        let records = ring.read_parts(position)?.into_iter().map(|(_, part)| part.record());
        records
            .filter(|record| record.position == position)
            .try_for_each(|record| ring.read_record(record).map(drop))
    }

    /// Returns the authentic parts in the pair at `position`.
    fn read_parts(self, position: u64) -> Result<Vec<(CipherMetadata, Part)>> {
        let first = self.context.geometry().locate_record_pair(position);
        let mut pair = [[0; FLAKE_SIZE]; 2];
        let unreadable =
            self.context.device.read_blocks(first, pair.as_flattened_mut(), self.options)?;
        if unreadable.len() == 2 && !self.options.tolerates_unreadable_metadata {
            return Err(Error::unreadable_block(first.offset()));
        }
        Ok(pair.iter().filter_map(|block| self.decrypt_part(position, block)).collect())
    }

    fn decrypt_part(self, position: u64, block: &Block) -> Option<(CipherMetadata, Part)> {
        let EncryptedPart { metadata, mut part } = zerocopy::transmute!(*block);
        let (keyring, slot) = (&self.context.keyring, self.get_slot(position));
        keyring
            .open_metadata(Purpose::Record, &metadata, slot, part.as_mut_bytes())
            .then_some((metadata, part))
    }

    /// For pairs that need not hold a record: a power cut may have left them unreadable.
    fn tolerate_unreadable(self) -> Self {
        Self { options: IoOptions::VERIFY, ..self }
    }

    fn pair_count(self) -> u64 {
        self.context.geometry().journal_config.record_pairs.into()
    }

    fn get_slot(self, position: u64) -> u64 {
        position % self.pair_count()
    }
}
