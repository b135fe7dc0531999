//! Operations on an image that no [`Engine`](crate::Engine) has open.

use std::sync::Arc;

use sluicebox_block::Storage;
use sluicebox_format::Platform;
use sluicebox_format::geometry::HEADER_COPIES;
use sluicebox_format::header::copies::HeaderCopy;
use sluicebox_format::header::{Digest, PublicHeader};

use crate::device::Device;
use crate::error::Result;

/// The storage that an engine is started on.
#[derive(Clone)]
pub struct ImageSource {
    /// Holds the image.
    pub storage: Arc<dyn Storage>,
    /// Supplies randomness, the time and the ciphers.
    pub platform: Arc<dyn Platform>,
    /// The digest of each header copy in the image, or `None` if that copy is invalid.
    pub header_digests: [Option<Digest>; 2],
    /// The capacity of the node cache, in bytes.
    pub cache_bytes: usize,
}

impl ImageSource {
    /// Returns the indices of the header copies in the order in which to overwrite them, so that a
    /// copy with the digest `committed` survives the first write.
    pub fn get_header_write_order(&self, committed: Digest) -> [usize; 2] {
        let is_committed = self.header_digests.map(|digest| digest == Some(committed));
        if is_committed == [true, false] { [1, 0] } else { [0, 1] }
    }
}

/// Reads and decodes both copies of the header. It does not authenticate them.
pub fn read_header_copies(storage: &Arc<dyn Storage>) -> [Result<HeaderCopy>; 2] {
    let device = Device::new(storage.clone());
    HEADER_COPIES.map(|first| device.read_header(first))
}

/// Durably overwrites both copies of the header, and with them every key.
pub fn erase_header_copies(storage: &Arc<dyn Storage>) -> Result<()> {
    Device::new(storage.clone()).erase_headers()
}

/// Reserves the host space of a new image's journal, or of the whole image if `header.preallocated`.
pub fn initialize_journal(storage: &Arc<dyn Storage>, header: &PublicHeader) -> Result<()> {
    let (device, geometry) = (Device::new(storage.clone()), &header.geometry);
    let reserved =
        if header.preallocated { 0..geometry.image_length() } else { geometry.journal_bytes() };
    device.reserve_unused(reserved)?;
    // Both rings are written once, so that no commit waits for the file system to allocate a block.
    device.write_zeros(geometry.record_ring_bytes())?;
    let data_ring = geometry.data_ring_bytes();
    let is_allocated =
        device.is_remote() || device.find_next_data(data_ring.start)? == Some(data_ring.start);
    if is_allocated { Ok(()) } else { device.write_zeros(data_ring) }
}
