//! Copies and compares whole disks in parallel. The time is proportional to the allocated data.

pub mod deferred_header;
pub mod eviction;
pub mod source;

use std::num::NonZero;
use std::ops::Range;
use std::sync::atomic::{AtomicU64, Ordering};
use std::sync::{Mutex, PoisonError};
use std::thread;

use sluicebox_volume::{FLAKE_SIZE, NUGGET_SIZE};

use crate::error::{Error, Result};
use crate::os::signals;
use crate::ui::Progress;
use source::Source;

/// A volume writes whole nuggets most efficiently.
const CHUNK_SIZE: u64 = NUGGET_SIZE;
/// Two threads overlap I/O and encryption even on one core. More than four make a hard disk seek.
const THREAD_COUNTS: Range<usize> = 2..4;

/// The destination of a copy. Each byte is covered by exactly one call, in any order.
pub trait Sink: Sync {
    /// May overwrite the buffer `bytes`.
    fn write(&self, offset: u64, bytes: &mut [u8]) -> Result<()>;

    /// Called for a range in which the source is all zeros.
    fn skip(&self, bytes: Range<u64>) -> Result<()>;
}

/// A range `bytes` that may hold data, and the `gap` of zeros since the previous chunk.
struct Chunk {
    gap: Range<u64>,
    bytes: Range<u64>,
}

impl Chunk {
    fn read_from<'a>(&self, source: &dyn Source, buffer: &'a mut Vec<u8>) -> Result<&'a mut [u8]> {
        buffer.resize((self.bytes.end - self.bytes.start) as usize, 0);
        source.read(self.bytes.start, buffer)?;
        Ok(buffer)
    }
}

/// Returns the number of bytes written. Flakes of zeros are skipped.
pub fn copy_disk(source: &dyn Source, sink: &dyn Sink, progress: &dyn Progress) -> Result<u64> {
    let written = AtomicU64::new(0);
    for_each_chunk(progress, &[source], |chunk, [buffer, _]| {
        sink.skip(chunk.gap.clone())?;
        let (mut offset, mut rest) = (chunk.bytes.start, chunk.read_from(source, buffer)?);
        while let Some((length, is_zero)) = find_first_run(rest) {
            let (run, end) =
                (rest.split_off_mut(..length).unwrap_or_default(), offset + length as u64);
            if is_zero {
                sink.skip(offset..end)?;
            } else {
                sink.write(offset, run)?;
                written.fetch_add(length as u64, Ordering::Relaxed);
            }
            offset = end;
        }
        Ok(())
    })?;
    Ok(written.into_inner())
}

/// Returns the length of the leading run of zero flakes or of nonzero flakes, and whether it is
/// zeros.
fn find_first_run(bytes: &[u8]) -> Option<(usize, bool)> {
    let is_zero = |flake: &[u8]| *flake == [0; FLAKE_SIZE][..flake.len()];
    let starts_with_zeros = is_zero(bytes.chunks(FLAKE_SIZE).next()?);
    let run = bytes.chunks(FLAKE_SIZE).take_while(|flake| is_zero(flake) == starts_with_zeros);
    Some((run.map(<[u8]>::len).sum(), starts_with_zeros))
}

/// Fails if `source` and `copy` differ. Reads every chunk in which either may hold data.
pub fn compare_disks(
    source: &dyn Source,
    copy: &dyn Source,
    progress: &dyn Progress,
) -> Result<()> {
    for_each_chunk(progress, &[source, copy], |chunk, [first, second]| {
        let (expected, actual) = (chunk.read_from(source, first)?, chunk.read_from(copy, second)?);
        if expected == actual {
            return Ok(());
        }
        let equal_count = expected.iter().zip(actual).take_while(|(a, b)| **a == **b).count();
        let offset = chunk.bytes.start + equal_count as u64;
        Err(Error::failure(format!("the copy differs from its source at byte {offset}"))
            .with_hint("make sure that nothing writes to the source, and run the command again"))
    })
}

/// Calls `work` on each chunk in which any of `disks` may hold data, up to the size of the first
/// disk. The last chunk is always included, so that every gap precedes a chunk.
fn for_each_chunk(
    progress: &dyn Progress,
    disks: &[&dyn Source],
    work: impl Fn(&Chunk, &mut [Vec<u8>; 2]) -> Result<()> + Sync,
) -> Result<()> {
    let (size, cursor) = (disks[0].size(), Mutex::new(0));
    let cursor = || cursor.lock().unwrap_or_else(PoisonError::into_inner);
    let claim_next_chunk = || -> Result<Option<Chunk>> {
        let mut cursor = cursor();
        if *cursor == size {
            return Ok(None);
        }
        signals::check_interrupted()?;
        let mut data = size - 1;
        for disk in disks {
            data = disk.find_next_data(*cursor)?.map_or(data, |offset| offset.clamp(*cursor, data));
        }
        let start = data - data % CHUNK_SIZE;
        let chunk = Chunk { gap: *cursor..start, bytes: start..size.min(start + CHUNK_SIZE) };
        *cursor = chunk.bytes.end;
        progress.update(start, size);
        Ok(Some(chunk))
    };
    let worker = || {
        let mut buffers = Default::default();
        let mut chunks = std::iter::from_fn(|| claim_next_chunk().transpose());
        chunks.try_for_each(|chunk| work(&chunk?, &mut buffers)).inspect_err(|_| *cursor() = size)
    };
    let core_count = thread::available_parallelism().map_or(1, NonZero::get);
    thread::scope(|scope| {
        // The calling thread is a worker too, so the copy proceeds if the host refuses every thread.
        let spawn_worker = |_| thread::Builder::new().spawn_scoped(scope, worker).ok();
        let workers = Vec::from_iter(
            (1..core_count.clamp(THREAD_COUNTS.start, THREAD_COUNTS.end)).map_while(spawn_worker),
        );
        worker()?;
        let resume_panic = |panic| std::panic::resume_unwind(panic);
        workers.into_iter().try_for_each(|worker| worker.join().unwrap_or_else(resume_panic))
    })
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::ui::TestUi;

    /// All zeros, except for one byte at each of `data_offsets`.
    struct SparseSource {
        size: u64,
        data_offsets: Vec<u64>,
        read_count: AtomicU64,
    }

    impl SparseSource {
        fn new(size: u64, data_offsets: &[u64]) -> Self {
            Self { size, data_offsets: data_offsets.to_vec(), read_count: AtomicU64::new(0) }
        }
    }

    impl Source for SparseSource {
        fn size(&self) -> u64 {
            self.size
        }

        fn find_next_data(&self, offset: u64) -> Result<Option<u64>> {
            Ok(self.data_offsets.iter().copied().filter(|data_offset| *data_offset >= offset).min())
        }

        fn read(&self, offset: u64, buffer: &mut [u8]) -> Result<()> {
            self.read_count.fetch_add(1, Ordering::Relaxed);
            buffer.fill(0);
            let indices =
                self.data_offsets.iter().filter_map(|data_offset| data_offset.checked_sub(offset));
            for index in indices {
                buffer.get_mut(index as usize).into_iter().for_each(|byte| *byte = 1);
            }
            Ok(())
        }
    }

    /// Records the range of each call, and whether it was a write.
    #[derive(Default)]
    struct RecordingSink(Mutex<Vec<(Range<u64>, bool)>>);

    impl Sink for RecordingSink {
        fn write(&self, offset: u64, bytes: &mut [u8]) -> Result<()> {
            self.0.lock().unwrap().push((offset..offset + bytes.len() as u64, true));
            Ok(())
        }

        fn skip(&self, bytes: Range<u64>) -> Result<()> {
            self.0.lock().unwrap().push((bytes, false));
            Ok(())
        }
    }

    #[test]
    fn a_difference_is_found_even_where_one_side_has_a_hole() {
        let [empty, sparse] =
            [&[][..], &[5 << 30]].map(|data_offsets| SparseSource::new(1 << 40, data_offsets));
        for (source, copy) in [(&empty, &sparse), (&sparse, &empty)] {
            let error = compare_disks(source, copy, &TestUi).unwrap_err();
            assert!(error.message.ends_with("at byte 5368709120"), "{error:?}");
        }
        assert_eq!(compare_disks(&sparse, &sparse, &TestUi), Ok(()));
    }

    proptest! {
        #![proptest_config(crate::build_proptest_config())]

        #[test]
        fn a_copy_covers_each_byte_once_and_reads_only_where_there_is_data(
            (size, shrink) in (1..1_u64 << 44, 0..44_u32),
            data_offsets in prop::collection::vec(any::<u64>(), 0..5),
        ) {
            let size = (size >> shrink).max(1);
            let data_offsets = Vec::from_iter(data_offsets.iter().map(|offset| offset % size));
            let source = SparseSource::new(size, &data_offsets);
            let sink = RecordingSink::default();
            copy_disk(&source, &sink, &TestUi).unwrap();
            prop_assert!(source.read_count.into_inner() <= data_offsets.len() as u64 + 1);

            let mut calls = sink.0.into_inner().unwrap();
            calls.sort_by_key(|(range, _)| (range.start, range.end));
            let mut end = 0;
            for (range, is_written) in calls {
                prop_assert_eq!(range.start, end);
                prop_assert_eq!(is_written, data_offsets.iter().any(|it| range.contains(it)));
                end = range.end;
            }
            prop_assert_eq!(end, size);
        }
    }
}
