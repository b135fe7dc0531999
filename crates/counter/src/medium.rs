//! The storage of a simulated RPMB device.

use std::fs::File;
use std::io::{self, ErrorKind, Read, Seek};
use std::mem;
use std::os::unix::fs::FileExt;

use rustix::fs::{Advice, fadvise};
use zeroize::Zeroizing;

use crate::layout::FILE_SIZE;

/// The storage behind a simulated device.
///
/// Until [`sync`](Self::sync) succeeds, a power cut may keep any of a write's 512-byte sectors and
/// lose the others. Space that was never written reads as zeros.
pub trait Medium: Send {
    /// Syncs, and then returns the contents from the disk, bypassing any cache.
    ///
    /// Contents longer than a counter file may be truncated, provided that the result is still too
    /// long.
    fn read_durable(&mut self) -> io::Result<Vec<u8>>;

    /// Writes all of `bytes` at `offset`, and extends the medium if necessary.
    fn write_at(&mut self, offset: u64, bytes: &[u8]) -> io::Result<()>;

    /// Makes every earlier write durable.
    fn sync(&mut self) -> io::Result<()>;
}

/// A counter file, locked until this value is dropped.
#[derive(Debug)]
pub struct CounterFile {
    file: File,
    writable: bool,
}

impl CounterFile {
    /// Locks `file`: exclusively if `writable`, and otherwise shared.
    ///
    /// An empty file is an unprogrammed counter. The caller that creates the file must sync its
    /// directory.
    ///
    /// # Errors
    ///
    /// [`ErrorKind::WouldBlock`] if a conflicting lock is held, and [`ErrorKind::InvalidInput`] if
    /// `file` is not a regular file.
    pub fn new(file: File, writable: bool) -> io::Result<Self> {
        if !file.metadata()?.is_file() {
            return Err(io::Error::new(
                ErrorKind::InvalidInput,
                "a counter must be a regular file",
            ));
        }
        if writable {
            file.try_lock()?;
        } else {
            file.try_lock_shared()?;
        }
        Ok(Self { file, writable })
    }
}

impl Medium for CounterFile {
    fn read_durable(&mut self) -> io::Result<Vec<u8>> {
        match self.sync() {
            // A read-only file system has nothing to sync, and may reject the call.
            Err(error)
                if !self.writable
                    && matches!(
                        error.kind(),
                        ErrorKind::InvalidInput | ErrorKind::ReadOnlyFilesystem
                    ) => {}
            result => result?,
        }
        // After a failed sync the kernel keeps clean pages whose contents never reached the disk.
        fadvise(&self.file, 0, None, Advice::DontNeed)?;

        // Preallocated, because a reallocation would leave a copy of the key in freed memory.
        let limit = FILE_SIZE + 1;
        let mut contents = Zeroizing::new(Vec::with_capacity(limit));
        self.file.rewind()?;
        (&self.file).take(limit as u64).read_to_end(&mut contents)?;
        Ok(mem::take(&mut contents))
    }

    fn write_at(&mut self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        if !self.writable {
            return Err(io::Error::new(
                ErrorKind::PermissionDenied,
                "the counter is open for reading only",
            ));
        }
        self.file.write_all_at(bytes, offset)
    }

    fn sync(&mut self) -> io::Result<()> {
        self.file.sync_data()
    }
}

#[cfg(test)]
mod tests {
    use std::fs;

    use tempfile::NamedTempFile;

    use super::*;
    use crate::testing::{KEY, create_data, read_state};
    use crate::{Error, MonotonicCounter, Rpmb};

    fn open(file: &NamedTempFile, writable: bool) -> io::Result<CounterFile> {
        CounterFile::new(file.reopen()?, writable)
    }

    #[test]
    fn the_state_persists_and_the_file_never_grows() {
        let file = NamedTempFile::new().unwrap();
        let mut counter = Rpmb::new(open(&file, true).unwrap());
        assert_eq!(read_state(&mut counter), None);
        counter.program(&KEY).unwrap();
        for count in 0..5 {
            assert_eq!(fs::read(&file).unwrap().len(), FILE_SIZE);
            counter.advance(&KEY, count, &create_data(count + 1)).unwrap();
        }
        drop(counter);

        let mut counter = Rpmb::new(open(&file, false).unwrap());
        assert_eq!(read_state(&mut counter), Some((5, create_data(5))));
    }

    #[test]
    fn the_write_lock_is_exclusive_and_the_read_lock_is_shared() {
        let file = NamedTempFile::new().unwrap();
        for (first, second) in [(true, true), (true, false), (false, true)] {
            let _lock = open(&file, first).unwrap();
            let error = open(&file, second).unwrap_err();
            assert_eq!(error.kind(), ErrorKind::WouldBlock);
        }
        let _reader = open(&file, false).unwrap();
        open(&file, false).unwrap();
    }

    #[test]
    fn a_reader_cannot_write() {
        let file = NamedTempFile::new().unwrap();
        let result = Rpmb::new(open(&file, false).unwrap()).program(&KEY);
        assert!(matches!(result, Err(Error::Io(_))));
        assert_eq!(fs::read(&file).unwrap(), []);
    }

    #[test]
    fn only_a_regular_file_is_a_counter() {
        let directory = tempfile::tempdir().unwrap();
        let error = CounterFile::new(File::open(&directory).unwrap(), false).unwrap_err();
        assert_eq!(error.kind(), ErrorKind::InvalidInput);
    }

    #[test]
    fn a_huge_file_is_rejected_without_reading_all_of_it() {
        let file = NamedTempFile::new().unwrap();
        file.as_file().set_len(1 << 40).unwrap();
        let result = Rpmb::new(open(&file, true).unwrap()).program(&KEY);
        assert!(matches!(result, Err(Error::Damaged(_))));
    }
}
