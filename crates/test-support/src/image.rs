//! Inspecting and editing an image without its key.

use crate::data::FLAKE_SIZE;
use crate::sandbox::Sandbox;

const HEADER_OFFSETS: [usize; 2] = [0, 512 << 10];
// Offsets within a copy of the header.
const BODY_LENGTH_OFFSET: usize = 12;
const BODY_OFFSET: usize = 16;

/// Returns the indices of the 4 KiB blocks in which `after` differs from `before`.
/// `before` is padded with zeros to the length of `after`.
pub fn find_changed_blocks(before: &[u8], after: &[u8]) -> Vec<usize> {
    let mut before = before.to_vec();
    before.resize(after.len(), 0);
    let blocks = before.chunks(FLAKE_SIZE).zip(after.chunks(FLAKE_SIZE)).enumerate();
    blocks.filter(|(_, (old, new))| old != new).map(|(index, _)| index).collect()
}

/// Recomputes the checksum of the header copy at the start of `header`.
pub fn update_header_checksum(header: &mut [u8]) {
    let body_length = u32::from_le_bytes(*header[BODY_LENGTH_OFFSET..].first_chunk().unwrap());
    let (covered, rest) = header.split_at_mut(BODY_OFFSET + body_length as usize);
    rest[..32].copy_from_slice(blake3::hash(covered).as_bytes());
}

impl Sandbox {
    /// Writes `image` to `disk.img`, with the byte at `offset` of each header copy set to `value`
    /// and the checksums recomputed.
    pub fn write_image_with_header_byte(&self, image: &[u8], offset: usize, value: u8) {
        let mut image = image.to_vec();
        for header_offset in HEADER_OFFSETS {
            let header = &mut image[header_offset..];
            header[offset] = value;
            update_header_checksum(header);
        }
        self.write_file("disk.img", &image);
    }
}
