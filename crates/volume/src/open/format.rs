//! Formatting a new volume. An empty tree has no nodes, so this takes a bounded time at any size.

use std::io;
use std::sync::Arc;

use sluicebox_block::Storage;
use sluicebox_cipher::CipherId;
use sluicebox_counter::MonotonicCounter;
use sluicebox_engine::{BoundCounter, CommittedState, Engine, Error, Result, initialize_journal};
use sluicebox_format::Platform;
use sluicebox_format::geometry::{Geometry, JournalConfig, MAX_SIZE, find_last_matching};
use sluicebox_format::header::copies::HeaderCopy;
use sluicebox_format::header::creation::{FormatOptions, create_header};
use sluicebox_format::header::region::{RANGE_ALIGNMENT, get_expansion_area_length};
use sluicebox_format::units::NUGGET_SIZE;

use crate::freshness::headers::create_image_source;
use crate::volume::Volume;

/// Overwrites `storage` with an empty volume, and opens it for writing. `counter` must be new.
pub fn format(
    storage: Arc<dyn Storage>,
    counter: Box<dyn MonotonicCounter>,
    platform: Arc<dyn Platform>,
    options: &FormatOptions,
    passphrase: &[u8],
) -> Result<Volume> {
    // The options and the counter are checked before `storage` is changed.
    let mut header = create_header(options, counter.has_tpm(), passphrase, &platform)?;
    let counter = BoundCounter::claim(counter, &header, platform.random())?;

    header.public.geometry = resize_image(&*storage, header.public.geometry, options.preallocate)?;
    initialize_journal(&storage, &header.public)?;
    let header_copy = HeaderCopy::new(header.seal(&platform))?;
    let state = CommittedState {
        header,
        source_header_digest: header_copy.digest,
        header_copy,
        records: Vec::new(),
        has_uncommitted_record: false,
        is_past_counter: false,
    };
    let source = create_image_source(storage, platform, [None; 2]);
    Ok(Volume::new(Engine::recover(&source, &state, counter)?, None))
}

/// Empties `storage`, resizes it for `requested`, and returns the geometry that fits.
///
/// If the host limits the length of a file, as ext4 does to 16 TiB, a sparse volume gets fewer extents.
/// Like any sparse image, it can then run out of space.
fn resize_image(storage: &dyn Storage, requested: Geometry, preallocate: bool) -> Result<Geometry> {
    let with_extent_count = |extent_count| Geometry { extent_count, ..requested };
    let fitting = match storage.resize(requested.image_length()) {
        Ok(()) => Some(requested),
        Err(error) if error.kind() == io::ErrorKind::FileTooLarge && !preallocate => {
            let fits = |extent_count| {
                storage.resize(with_extent_count(extent_count).image_length()).is_ok()
            };
            find_last_matching(requested.min_extent_count()..requested.extent_count, fits)
                .map(with_extent_count)
        }
        Err(error) => match error.into() {
            Error::NoSpace => None,
            error => return Err(error),
        },
    };
    let geometry = fitting.ok_or_else(|| {
        Error::Invalid(format!(
            "this volume needs an image of {} bytes, which its storage cannot hold",
            requested.image_length()
        ))
    })?;
    if geometry != requested {
        let capacity =
            u64::from(geometry.extent_count - geometry.journal_config.spare_extents) * NUGGET_SIZE;
        tracing::warn!(
            "the host limits the length of a file, so this volume can hold only {} GiB of data",
            capacity >> 30
        );
    }
    storage.resize(0)?;
    storage.resize(geometry.image_length())?;
    Ok(geometry)
}

/// Returns the size of the largest volume under `cipher` whose image fits in `length` bytes.
pub fn find_largest_size(length: u64, cipher: CipherId) -> Option<u64> {
    let to_size = |nugget_count| u64::from(nugget_count) * NUGGET_SIZE;
    let fits = |nugget_count| {
        let area_length =
            if cipher.expansion() > 0 { get_expansion_area_length(nugget_count) } else { 0 };
        let aligned_count = nugget_count + 2 * area_length.next_multiple_of(RANGE_ALIGNMENT);
        Geometry::new(to_size(nugget_count), JournalConfig::for_size(to_size(nugget_count)))
            .and_then(|geometry| geometry.grow_to(aligned_count, nugget_count + 2 * area_length))
            .is_ok_and(|geometry| geometry.image_length() <= length)
    };
    find_last_matching(1..(MAX_SIZE / NUGGET_SIZE) as u32 + 1, fits).map(to_size)
}

#[cfg(test)]
mod tests {
    use sluicebox_format::SystemPlatform;
    use sluicebox_format::header::kdf::Kdf;
    use sluicebox_format::header::signing_key::HeaderSigningKey;

    use super::*;

    #[test]
    fn largest_size_fits_and_one_more_nugget_does_not() {
        let platform: Arc<dyn Platform> =
            Arc::new(SystemPlatform { host: String::new(), memory: 1 << 30 });
        for cipher in ["auto", "freestyle-fast"].map(|name| name.parse().unwrap()) {
            let get_image_length = |size| {
                let (signing_key, kdf) =
                    (HeaderSigningKey::random(&*platform), Kdf::new(32 << 10, 1).unwrap());
                let options =
                    FormatOptions { cipher, ..FormatOptions::new(signing_key, size, kdf) };
                create_header(&options, false, b"key", &platform)
                    .unwrap()
                    .public
                    .geometry
                    .image_length()
            };
            assert_eq!(find_largest_size(1 << 20, cipher), None);
            for length in [64 << 20, 1_000_000_000, 2 << 40] {
                let size = find_largest_size(length, cipher).unwrap();
                assert!(
                    get_image_length(size) <= length
                        && get_image_length(size + NUGGET_SIZE) > length
                );
            }
        }
    }
}
