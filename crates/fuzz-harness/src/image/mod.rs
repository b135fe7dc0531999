//! Mutates one kind of structure in a valid image, recomputes its checksums, and uses the volume.
//!
//! Each `fuzz_` function decodes arbitrary bytes as a list of mutations, and returns whether the
//! volume was intact. The image uses a null cipher, so mutated data passes authentication, as if an
//! attacker had the key.

mod seed;

use std::ops::Range;

use seed::{SEED_IMAGE, exercise_volume};
use sluicebox_block::Storage;
use sluicebox_sim::Machine;
use sluicebox_volume::FLAKE_SIZE;

/// The size of an encoded mutation: block index, offset (two bytes), kind and value.
pub const MUTATION_SIZE: usize = 5;

/// Sizes and field offsets, from `docs/internals/format.md`.
const HEADER_PREFIX_SIZE: usize = 16;
const HEADER_LENGTH_OFFSET: usize = 12;
const ENTRY_SIZE: usize = 32;
const DIGEST_SIZE: usize = 32;
const PART_DIGEST_OFFSET: usize = 40;
const PART_LENGTH_OFFSET: usize = 72;
const PART_PREFIX_SIZE: usize = 80;

/// Mutates the header, and recomputes its checksum, its signature and its public part's digest.
pub fn fuzz_header(input: &[u8]) -> bool {
    let machine = SEED_IMAGE.create_machine();
    let copies = SEED_IMAGE.geometry.header_bytes();
    let mut bytes = read_image(&machine, copies[0].start..copies[0].start + 2 * FLAKE_SIZE as u64);
    let end = HEADER_PREFIX_SIZE + read_u32(&bytes, HEADER_LENGTH_OFFSET);
    let public_digest = |bytes: &[u8], end: usize| blake3::hash(&bytes[HEADER_PREFIX_SIZE..end]);
    let digest_after = |end: usize| end + ENTRY_SIZE + 4..end + ENTRY_SIZE + 4 + DIGEST_SIZE;
    let public_end = (HEADER_PREFIX_SIZE..end)
        .find(|&end| public_digest(&bytes, end) == bytes[digest_after(end)])
        .expect("the secret section starts with the digest of the public part");
    let signing_key = Machine::format_options(0).signing_key;
    let (verifying_key, _) = signing_key.sign(&[]);
    let payload_end = (bytes.windows(verifying_key.len()).position(|it| it == verifying_key))
        .expect("the verifying key follows the signed payload");

    decode_mutations(input).for_each(|mutation| mutation.apply(&mut bytes[..end]));
    let digest = public_digest(&bytes, public_end);
    bytes[digest_after(public_end)].copy_from_slice(digest.as_bytes());
    let (_, signature) = signing_key.sign(&bytes[HEADER_PREFIX_SIZE..payload_end]);
    bytes[payload_end + verifying_key.len()..][..signature.len()].copy_from_slice(&signature);
    let end = (HEADER_PREFIX_SIZE + read_u32(&bytes, HEADER_LENGTH_OFFSET))
        .min(bytes.len() - DIGEST_SIZE);
    let checksum = blake3::hash(&bytes[..end]);
    bytes[end..][..DIGEST_SIZE].copy_from_slice(checksum.as_bytes());
    copies.iter().for_each(|copy| write_image(&machine, copy.start, &bytes));
    exercise_volume(&machine)
}

/// Mutates the newest commit record, and recomputes its digest.
pub fn fuzz_record(input: &[u8]) -> bool {
    let machine = SEED_IMAGE.create_machine();
    let mut newest =
        read_distinct_blocks(&machine, [SEED_IMAGE.geometry.record_ring_bytes()]).pop().unwrap();
    let (prefix, rest) = newest.bytes.split_at_mut(PART_PREFIX_SIZE);
    let record = &mut rest[..read_u32(prefix, PART_LENGTH_OFFSET)];
    decode_mutations(input).for_each(|mutation| mutation.apply(record));
    prefix[PART_DIGEST_OFFSET..][..DIGEST_SIZE].copy_from_slice(blake3::hash(record).as_bytes());
    newest.store(&machine);
    exercise_volume(&machine)
}

/// Mutates the prefixes of the record parts in the record ring.
pub fn fuzz_ring(input: &[u8]) -> bool {
    mutate_blocks(input, &[SEED_IMAGE.geometry.record_ring_bytes()], |_| PART_PREFIX_SIZE)
}

/// Mutates inner nodes, leaves and the free map, up to 128 bytes past their last nonzero byte.
pub fn fuzz_nodes(input: &[u8]) -> bool {
    let areas = [SEED_IMAGE.geometry.node_area_bytes(0), SEED_IMAGE.geometry.leaf_area_bytes(0)];
    mutate_blocks(input, &areas, |block| {
        FLAKE_SIZE.min(block.iter().rposition(|&byte| byte != 0).unwrap_or(0) + 128)
    })
}

fn mutate_blocks(input: &[u8], areas: &[Range<u64>], length: fn(&[u8]) -> usize) -> bool {
    let machine = SEED_IMAGE.create_machine();
    let mut blocks = read_distinct_blocks(&machine, areas.iter().cloned());
    for mutation in decode_mutations(input) {
        let index = mutation.block_index % blocks.len();
        let length = length(&blocks[index].bytes);
        mutation.apply(&mut blocks[index].bytes[..length]);
    }
    blocks.iter().for_each(|block| block.store(&machine));
    exercise_volume(&machine)
}

struct Mutation {
    block_index: usize,
    offset: usize,
    kind: u8,
    value: u8,
}

fn decode_mutations(input: &[u8]) -> impl Iterator<Item = Mutation> {
    input.as_chunks::<MUTATION_SIZE>().0.iter().map(|&[block_index, low, high, kind, value]| {
        Mutation {
            block_index: block_index.into(),
            offset: u16::from_le_bytes([low, high]).into(),
            kind,
            value,
        }
    })
}

impl Mutation {
    fn apply(&self, bytes: &mut [u8]) {
        let length = bytes.len();
        let rest = &mut bytes[self.offset % length..];
        let width = rest.len().min(1 << (self.value % 6));
        match self.kind % 6 {
            0 => rest[0] ^= self.value,
            1 => rest[0] = rest[0].wrapping_add(self.value % 5).wrapping_sub(2),
            2 => rest[..width].fill(0),
            3 => rest[..width].fill(u8::MAX),
            4 => rest[0] = self.value,
            // Duplicates the following field, to create a second pointer to one child or extent.
            _ => rest.copy_within(rest.len().min(2 * width)..rest.len().min(4 * width), 0),
        }
    }
}

/// The contents of a block, and the offsets of all its copies.
struct RedundantBlock {
    bytes: Vec<u8>,
    offsets: Vec<u64>,
}

impl RedundantBlock {
    fn store(&self, machine: &Machine) {
        self.offsets.iter().for_each(|&offset| write_image(machine, offset, &self.bytes));
    }
}

/// Returns the distinct nonzero blocks in `areas`, in order of first occurrence.
fn read_distinct_blocks(
    machine: &Machine,
    areas: impl IntoIterator<Item = Range<u64>>,
) -> Vec<RedundantBlock> {
    let mut blocks: Vec<RedundantBlock> = Vec::new();
    for offset in areas.into_iter().flat_map(|area| area.step_by(FLAKE_SIZE)) {
        let bytes = read_image(machine, offset..offset + FLAKE_SIZE as u64);
        match blocks.iter_mut().find(|block| block.bytes == bytes) {
            Some(block) => block.offsets.push(offset),
            None if bytes == [0; FLAKE_SIZE] => {}
            None => blocks.push(RedundantBlock { bytes, offsets: vec![offset] }),
        }
    }
    blocks
}

fn read_image(machine: &Machine, range: Range<u64>) -> Vec<u8> {
    let mut bytes = vec![0; (range.end - range.start) as usize];
    machine.image.read(range.start, &mut bytes).unwrap();
    bytes
}

fn write_image(machine: &Machine, offset: u64, bytes: &[u8]) {
    machine
        .image
        .modify_range(offset..offset + bytes.len() as u64, |old| old.copy_from_slice(bytes));
}

fn read_u32(bytes: &[u8], offset: usize) -> usize {
    u32::from_le_bytes(*bytes[offset..].first_chunk().unwrap()) as usize
}
