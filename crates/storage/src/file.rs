//! An image in a file or on a block device.

use std::fs::File;
use std::io::{self, IoSlice, IoSliceMut, Seek, SeekFrom};
use std::num::NonZero;
use std::ops::Range;
use std::os::fd::AsRawFd;
use std::os::unix::fs::{FileExt, FileTypeExt, OpenOptionsExt};
use std::sync::Arc;
use std::sync::atomic::{AtomicU64, Ordering::Relaxed};
use std::{panic, thread};

use rustix::fs::{Advice, FallocateFlags, OFlags};
use rustix::io::{Errno, ReadWriteFlags};
use sluicebox_block::Storage;
use sluicebox_block::range::split_aligned;

use crate::error::OpenError;
use crate::lock::lock_image;
use crate::sys;
use crate::write_errors::WriteErrors;

/// The alignment of direct I/O, and the granularity of `read_uncached`.
const BLOCK_SIZE: usize = 4096;
/// The size of a volume's extent, which is the length of each read in a sequential stream.
const EXTENT_SIZE: u64 = 512 << 10;
/// More threads evict no faster, because they contend for the page cache's locks.
const MAX_EVICTION_THREADS: usize = 4;
/// Linux caches a write in folios as large as the write, and each later single-block write iterates
/// over its whole folio. Splitting large writes keeps the folios small.
const MAX_WRITE_SIZE: usize = 64 << 10;
/// Linux truncates a read-ahead hint to the device's read-ahead window, which defaults to this
/// size.
const MAX_READ_AHEAD_SIZE: u64 = 128 << 10;
/// Linux takes up to 80 ms to evict this many bytes, so larger images are evicted in parallel.
const EVICTION_SLICE_SIZE: u64 = 1 << 30;

/// File systems on which an `RWF_DSYNC` write is as durable as `fdatasync`. Others may ignore the
/// flag, as FUSE with `direct_io` does.
const DSYNC_FILE_SYSTEMS: [u32; 4] = [
    libc::EXT4_SUPER_MAGIC as u32,
    libc::XFS_SUPER_MAGIC as u32,
    libc::BTRFS_SUPER_MAGIC as u32,
    libc::F2FS_SUPER_MAGIC as u32,
];

/// A file or a block device, used through the page cache.
pub struct FileStorage {
    file: Arc<File>,
    /// A second, read-only open file description, with `O_DIRECT` if the file system supports it.
    reopened: Option<Arc<File>>,
    write_errors: WriteErrors,
    is_device: bool,
    /// Whether the file is on tmpfs, which rejects `RWF_NOWAIT` and never blocks on a device.
    is_in_memory: bool,
    supports_dsync: bool,
    /// The end offset of the last read of [`EXTENT_SIZE`] bytes.
    stream_end: AtomicU64,
}

impl FileStorage {
    /// Locks `file`, exclusively if `writable` and otherwise shared, and uses it as storage.
    pub fn new(file: impl Into<Arc<File>>, writable: bool) -> Result<Self, OpenError> {
        let mut storage = Self::unlocked(file)?;
        lock_image(&storage.file, writable)?;
        // Reopening fails if the process received the descriptor and has no permission to open the
        // file.
        if let Ok(reopened) = reopen_read_only(&storage.file).map(Arc::new) {
            storage.write_errors = WriteErrors::Observed(reopened.clone());
            storage.reopened = Some(reopened);
        }
        Ok(storage)
    }

    /// Uses `file` as storage without locking it, which is enough to read its header.
    pub fn unlocked(file: impl Into<Arc<File>>) -> Result<Self, OpenError> {
        let file = file.into();
        let file_type = file.metadata()?.file_type();
        if !file_type.is_file() && !file_type.is_block_device() {
            return Err(OpenError::UnsupportedFileType);
        }
        let file_system = rustix::fs::fstatfs(&file).map_err(io::Error::from)?.f_type as u32;
        Ok(Self {
            file,
            reopened: None,
            write_errors: WriteErrors::Unobserved(None.into()),
            is_device: file_type.is_block_device(),
            is_in_memory: file_type.is_file() && file_system == libc::TMPFS_MAGIC as u32,
            supports_dsync: file_type.is_block_device()
                || DSYNC_FILE_SYSTEMS.contains(&file_system),
            stream_end: 0.into(),
        })
    }

    /// Splits a read into one `(buffer, offset)` pair per system call.
    ///
    /// Linux starts read-ahead only when a read begins where the previous one ended, and the engine
    /// reads a leaf between any two extents. So an extent that continues a sequential stream is
    /// read in two calls.
    fn split_read<'a>(
        &self,
        offset: u64,
        buffer: &'a mut [u8],
    ) -> impl Iterator<Item = (&'a mut [u8], u64)> + use<'a> {
        let length = buffer.len();
        let is_sequential = length as u64 == EXTENT_SIZE
            && self.stream_end.swap(offset.wrapping_add(EXTENT_SIZE), Relaxed) == offset;
        let step = if is_sequential { length / 2 } else { length.max(1) };
        buffer.chunks_mut(step).zip((offset..).step_by(step))
    }

    fn fallocate(&self, flags: FallocateFlags, range: Range<u64>) -> rustix::io::Result<()> {
        rustix::io::retry_on_intr(|| {
            rustix::fs::fallocate(&self.file, flags, range.start, range.end - range.start)
        })
    }
}

impl Storage for FileStorage {
    fn length(&self) -> io::Result<u64> {
        (&*self.file).seek(SeekFrom::End(0))
    }

    fn resize(&self, length: u64) -> io::Result<()> {
        if !self.is_device {
            self.file.set_len(length)
        } else if length > self.length()? {
            Err(io::ErrorKind::StorageFull.into())
        } else {
            Ok(())
        }
    }

    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.split_read(offset, buffer)
            .try_for_each(|(part, offset)| self.file.read_exact_at(part, offset))
    }

    fn read_uncached(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        let block_offset = (offset % BLOCK_SIZE as u64) as usize;
        let (start, length) = (
            offset - block_offset as u64,
            (block_offset + buffer.len()).next_multiple_of(BLOCK_SIZE),
        );
        let mut memory = vec![0; length + BLOCK_SIZE];
        let padding = memory.as_ptr().align_offset(BLOCK_SIZE);
        let aligned = &mut memory[padding..][..length];
        // Needed if the file description lacks `O_DIRECT`.
        self.invalidate_cache(start..start + length as u64)?;
        let file = self.reopened.as_ref().unwrap_or(&self.file);
        let count = rustix::io::retry_on_intr(|| rustix::io::pread(file, &mut *aligned, start))?;
        match aligned[..count].get(block_offset..block_offset + buffer.len()) {
            Some(bytes) => buffer.copy_from_slice(bytes),
            // A short read stops at the end of the file or at a bad sector. This read returns the
            // matching error.
            None => self.file.read_exact_at(buffer, offset)?,
        }
        Ok(())
    }

    fn try_read(&self, offset: u64, buffer: &mut [u8]) -> bool {
        let flags =
            if self.is_in_memory { ReadWriteFlags::empty() } else { ReadWriteFlags::NOWAIT };
        self.split_read(offset, buffer).all(|(part, offset)| {
            let expected = Ok(part.len());
            rustix::io::preadv2(&self.file, &mut [IoSliceMut::new(part)], offset, flags) == expected
        })
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let offsets = (offset..).step_by(MAX_WRITE_SIZE);
        let mut chunks = bytes.chunks(MAX_WRITE_SIZE).zip(offsets);
        self.write_errors.track_write(|| {
            chunks.try_for_each(|(bytes, offset)| self.file.write_all_at(bytes, offset))
        })
    }

    fn write_durably(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        if !self.supports_dsync {
            return self.write(offset, bytes).and_then(|()| self.sync());
        }
        let write = || {
            rustix::io::pwritev2(&self.file, &[IoSlice::new(bytes)], offset, ReadWriteFlags::DSYNC)
        };
        match rustix::io::retry_on_intr(write)? {
            written if written == bytes.len() => Ok(()),
            0 => Err(io::ErrorKind::WriteZero.into()),
            written => self.write_durably(offset + written as u64, &bytes[written..]),
        }
    }

    fn find_next_data(&self, offset: u64) -> io::Result<Option<u64>> {
        if self.is_device {
            return Ok(Some(offset));
        }
        match rustix::fs::seek(&self.file, rustix::fs::SeekFrom::Data(offset)) {
            Err(Errno::NXIO) => Ok(None),
            found => Ok(Some(found?)),
        }
    }

    fn sync(&self) -> io::Result<()> {
        self.file.sync_data().and(self.write_errors.check_writeback())
    }

    fn invalidate_cache(&self, Range { start, end }: Range<u64>) -> io::Result<()> {
        Ok(rustix::fs::fadvise(&self.file, start, NonZero::new(end - start), Advice::DontNeed)?)
    }

    fn evict_all(&self) -> io::Result<()> {
        let all = 0..self.length()?;
        if all.end <= EVICTION_SLICE_SIZE {
            return self.invalidate_cache(all);
        }
        let thread_count =
            thread::available_parallelism().map_or(1, NonZero::get).min(MAX_EVICTION_THREADS);
        // The threads take the slices round-robin, because a sparse image has data in only a few of
        // them. No folio crosses a multiple of the slice length.
        let evict_share = |thread_index| {
            let slices = split_aligned(all.clone(), get_slice_length(all.end));
            slices
                .skip(thread_index)
                .step_by(thread_count)
                .try_for_each(|slice| self.invalidate_cache(slice))
        };
        thread::scope(|scope| {
            let spawn =
                |index| thread::Builder::new().spawn_scoped(scope, move || evict_share(index));
            let threads = Vec::from_iter((1..thread_count).map(|index| (index, spawn(index))));
            evict_share(0)?;
            threads.into_iter().try_for_each(|(index, thread)| match thread {
                Ok(thread) => thread.join().unwrap_or_else(|payload| panic::resume_unwind(payload)),
                Err(_) => evict_share(index),
            })
        })
    }

    fn reserve(&self, range: Range<u64>) -> io::Result<bool> {
        if self.is_device {
            return Ok(true);
        }
        match self.fallocate(FallocateFlags::empty(), range) {
            Ok(()) => Ok(true),
            Err(Errno::OPNOTSUPP) => Ok(false),
            Err(error) => Err(error.into()),
        }
    }

    fn release(&self, range: Range<u64>) {
        let released = if self.is_device {
            sys::discard(&self.file, range)
        } else {
            let punch_hole = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
            self.fallocate(punch_hole, range).map_err(io::Error::from)
        };
        if let Err(error) = released {
            tracing::debug!(%error, "cannot deallocate unused space in the image");
        }
    }

    fn read_ahead(&self, range: Range<u64>) {
        for offset in range.clone().step_by(MAX_READ_AHEAD_SIZE as usize) {
            let length = NonZero::new(MAX_READ_AHEAD_SIZE.min(range.end - offset));
            let _ = rustix::fs::fadvise(&self.file, offset, length, Advice::WillNeed);
        }
    }

    fn start_writeback(&self) {
        sys::start_writeback(&self.file);
    }
}

fn reopen_read_only(file: &File) -> io::Result<File> {
    let path = format!("/proc/self/fd/{}", file.as_raw_fd());
    let open =
        |flags: OFlags| File::options().read(true).custom_flags(flags.bits() as i32).open(&path);
    open(OFlags::DIRECT).or_else(|_| open(OFlags::empty()))
}

/// Returns a multiple of [`EVICTION_SLICE_SIZE`] that splits `image_length` bytes into at most 1024
/// slices.
fn get_slice_length(image_length: u64) -> u64 {
    image_length.div_ceil(1024).next_multiple_of(EVICTION_SLICE_SIZE)
}

#[cfg(test)]
mod tests {
    use rustix::fs::{MemfdFlags, memfd_create};

    use super::*;

    fn create_tmpfs_storage() -> FileStorage {
        let file = File::from(memfd_create("image", MemfdFlags::CLOEXEC).unwrap());
        FileStorage::unlocked(file).unwrap()
    }

    #[test]
    fn an_uncached_read_accepts_any_range_and_returns_unsynced_writes() {
        let storage = FileStorage::new(tempfile::tempfile().unwrap(), true).unwrap();
        let contents = Vec::from_iter((0..=250).cycle().take(10_000));
        storage.write(0, &contents).unwrap();
        for range in [0..4096, 1..2, 4000..8200, 9000..10_000] {
            let mut buffer = vec![0; range.len()];
            storage.read_uncached(range.start as u64, &mut buffer).unwrap();
            assert_eq!(buffer, contents[range]);
        }
        let error = storage.read_uncached(9999, &mut [0; 2]).unwrap_err();
        assert_eq!(error.kind(), io::ErrorKind::UnexpectedEof);
    }

    #[test]
    fn only_an_extent_that_follows_another_is_read_in_two_calls() {
        let (storage, mut extent) = (create_tmpfs_storage(), vec![0; EXTENT_SIZE as usize]);
        let calls = [3, 4, 5, 9].map(|index| {
            storage.split_read(7, &mut [0; 4096]).for_each(drop);
            storage.split_read(index * EXTENT_SIZE, &mut extent).count()
        });
        assert_eq!(calls, [1, 2, 2, 1]);
    }

    #[test]
    fn an_image_of_any_length_has_at_most_1024_slices() {
        let count_slices = |length| split_aligned(0..length, get_slice_length(length)).count();
        assert_eq!([1, 3 * EVICTION_SLICE_SIZE + 7, 1 << 47].map(count_slices), [1, 4, 1024]);
    }

    #[test]
    fn try_read_succeeds_on_tmpfs() {
        let storage = create_tmpfs_storage();
        storage.write(0, b"cached").unwrap();
        let mut buffer = [0; 6];
        assert!(storage.try_read(0, &mut buffer));
        assert_eq!(&buffer, b"cached");
    }
}
