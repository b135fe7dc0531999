//! The copies of an image's header that a key has decrypted, and reading the counter with their keys.

use std::sync::Arc;

use sluicebox_block::Storage;
use sluicebox_counter::Error::{KeyMismatch, WrongVolume};
use sluicebox_counter::MonotonicCounter;
use sluicebox_engine::{CounterPayload, Error, ImageSource, Result};
use sluicebox_format::Platform;
use sluicebox_format::header::copies::HeaderCopy;
use sluicebox_format::header::{Digest, Header};

/// The default capacity of the node cache, in bytes.
const DEFAULT_CACHE_BYTES: usize = 64 << 20;

/// The candidates for an image's header. The last commit decides between them.
#[derive(Clone)]
pub struct UnlockedHeaders {
    pub source: ImageSource,
    /// The distinct copies that the key decrypts. Never empty.
    pub candidates: Vec<(Header, HeaderCopy)>,
    /// The digests of the copies that it does not decrypt.
    pub rejected_digests: Vec<Digest>,
}

/// The contents of a counter that has recorded a commit.
pub struct CounterReading {
    pub value: u64,
    pub payload: CounterPayload,
    /// The digests of the header copies that have the counter's key. The counter confirms nothing under any other.
    pub matching_headers: Vec<Digest>,
}

/// Describes the image in `storage`, with the default cache capacity.
pub fn create_image_source(
    storage: Arc<dyn Storage>,
    platform: Arc<dyn Platform>,
    header_digests: [Option<Digest>; 2],
) -> ImageSource {
    ImageSource { storage, platform, header_digests, cache_bytes: DEFAULT_CACHE_BYTES }
}

impl UnlockedHeaders {
    /// Reads `counter` with the keys of each candidate, since one may predate a rekey.
    /// Returns `None` if it has recorded no commit.
    pub fn read_counter(
        &self,
        counter: &mut dyn MonotonicCounter,
    ) -> Result<Option<CounterReading>> {
        let (mut contents, mut matching_headers, mut mismatched_header) = (None, Vec::new(), None);
        for (header, copy) in &self.candidates {
            match CounterPayload::read(counter, header) {
                Err(Error::Counter(KeyMismatch)) => mismatched_header = Some(header),
                Err(Error::Counter(WrongVolume)) => {}
                result => {
                    contents = result?;
                    matching_headers.push(copy.digest);
                }
            }
        }
        if matching_headers.is_empty() {
            // The image or the counter predates a rekey. The counter is still read, so that adoption can report on it.
            let header = mismatched_header.ok_or(WrongVolume)?;
            counter.accept_any_volume_key();
            contents = CounterPayload::read(counter, header)?;
        }
        Ok(contents.map(|(value, payload)| CounterReading { value, payload, matching_headers }))
    }
}
