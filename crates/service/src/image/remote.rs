//! An image that is an export of another NBD server.

use std::fs::File;
use std::io::{self, ErrorKind};
use std::ops::Range;
use std::os::unix::fs::OpenOptionsExt;
use std::path::Path;
use std::sync::{Mutex, OnceLock, PoisonError};

use sluicebox_block::Storage;
use sluicebox_nbd::client::{RemoteExport, Uri};
use sluicebox_storage::{lock_image, release_descriptor};
use sluicebox_volume::FLAKE_SIZE;

use crate::error::{Context, Error, ErrorCode, Result};
use crate::os::directories::{self, OwnedPath};

/// If this many block status queries return only zeros, the remainder is assumed to be data.
const MAX_STATUS_QUERIES: usize = 64;

/// Parses `argument` as an NBD URI. Returns `None` if it is a path.
pub fn parse_uri(argument: &Path) -> Result<Option<Uri>> {
    if !Uri::is_nbd_uri(argument.as_os_str()) {
        return Ok(None);
    }
    let build_error = |cause: &dyn std::fmt::Display| {
        Error::failure(format!("{} is not a usable NBD URI: {cause}", argument.display()))
            .with_hint(
                "quote it for the shell, as in 'nbd://HOST/EXPORT' or 'nbd+unix:///?socket=PATH'",
            )
    };
    let text = argument.to_str().ok_or_else(|| build_error(&"it is not UTF-8"))?;
    text.parse().map(Some).map_err(|cause| build_error(&cause))
}

pub struct RemoteStorage {
    pub uri: Uri,
    remote: RemoteExport,
    /// The last range that the server reported as data. Unlike a hole, it is safe to cache.
    known_data: Mutex<Range<u64>>,
    lock: OnceLock<File>,
}

impl RemoteStorage {
    pub fn connect(uri: Uri, writable: bool) -> Result<Self> {
        let remote = RemoteExport::connect(&uri, writable).map_err(|error| {
            let hint = match error.kind() {
                ErrorKind::ReadOnlyFilesystem => {
                    "change that server's settings; serve and attach take --read-only"
                }
                ErrorKind::TimedOut => {
                    "check the address, and that the server there takes one more client"
                }
                _ => "check the URI, and the server there and its log",
            };
            Error::new(ErrorCode::Unreadable, format!("cannot open {uri}: {error}")).with_hint(hint)
        })?;
        Ok(Self { uri, remote, known_data: Mutex::default(), lock: OnceLock::new() })
    }

    /// NBD has no locks, so this locks a local file that is named after the export. The file is
    /// never removed, since another process may be about to lock it.
    pub fn lock(&self, writable: bool) -> Result<()> {
        if self.lock.get().is_some() {
            return Ok(());
        }
        let OwnedPath { path, account } = directories::create_runtime_directory()?;
        let name = blake3::hash(self.uri.identity().as_bytes()).to_hex();
        let path = path.join(format!("{}.lock", &name[..32]));
        let file = account.run_as(|| {
            File::options()
                .read(true)
                .append(true)
                .create(true)
                .mode(0o600)
                .open(&path)
                .context(path.display())
        })?;
        lock_image(&file, writable).map_err(|error| {
            Error::from(crate::error::convert_open_error(error)).with_context(&self.uri)
        })?;
        self.lock.get_or_init(|| file);
        Ok(())
    }

    /// Ends the connection, and then releases the lock.
    pub fn disconnect(&self) -> io::Result<()> {
        self.remote.disconnect();
        self.lock.get().map_or(Ok(()), release_descriptor)
    }
}

impl Storage for RemoteStorage {
    fn length(&self) -> io::Result<u64> {
        Ok(self.remote.size())
    }

    fn resize(&self, length: u64) -> io::Result<()> {
        let fits = length <= self.remote.size() || length <= self.remote.refresh_size()?;
        if fits { Ok(()) } else { Err(ErrorKind::StorageFull.into()) }
    }

    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.remote.read(offset, buffer)
    }

    fn try_read(&self, offset: u64, buffer: &mut [u8]) -> bool {
        self.remote.try_read(offset, buffer)
    }

    fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.remote.write(offset, bytes)
    }

    fn write_durably(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        self.remote.write(offset, bytes)?;
        self.remote.flush()
    }

    fn find_next_data(&self, offset: u64) -> io::Result<Option<u64>> {
        let lock_known_data = || self.known_data.lock().unwrap_or_else(PoisonError::into_inner);
        if lock_known_data().contains(&offset) {
            return Ok(Some(offset));
        }
        // The result is block-aligned, since the caller may write at it.
        let align_down = |position: u64| offset.max(position - position % FLAKE_SIZE as u64);
        let (size, mut position) = (self.remote.size(), offset);
        for _ in 0..MAX_STATUS_QUERIES {
            if position >= size {
                break;
            }
            for run in self.remote.query_extents(position, size - position)? {
                if !run.zero {
                    *lock_known_data() = align_down(position)..position + run.length;
                    return Ok(Some(align_down(position)));
                }
                position += run.length;
            }
        }
        Ok((position < size).then(|| align_down(position)))
    }

    fn sync(&self) -> io::Result<()> {
        self.remote.flush()
    }

    fn invalidate_cache(&self, range: Range<u64>) -> io::Result<()> {
        self.remote.invalidate_cache(range);
        Ok(())
    }

    /// NBD cannot allocate a range and keep its contents, so an export counts as preallocated.
    fn reserve(&self, _: Range<u64>) -> io::Result<bool> {
        Ok(true)
    }

    fn release(&self, range: Range<u64>) {
        // The failure is final, so the next write or sync reports it.
        let _ = self.remote.trim(range);
    }

    /// Writes are sent immediately.
    fn start_writeback(&self) {}

    fn read_ahead(&self, range: Range<u64>) {
        self.remote.read_ahead(range);
    }

    fn is_remote(&self) -> bool {
        true
    }

    fn is_congested(&self) -> bool {
        self.remote.is_congested()
    }
}
