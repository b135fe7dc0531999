//! The file, block device or remote export that holds a volume.

pub mod remote;

use std::fs::{self, File, Metadata};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use sluicebox_block::Storage;
use sluicebox_nbd::client::Uri;
use sluicebox_storage::{FileStorage, release_descriptor};
use sluicebox_volume::Error as VolumeError;

use crate::error::{Context, Error, ErrorCode, Result, convert_open_error};
use crate::os::file;
use remote::RemoteStorage;

/// A clone shares the lock and the connection.
#[derive(Clone)]
pub struct ImageFile {
    /// A URI, or an absolute path: a server may change its working directory.
    pub path: PathBuf,
    pub writable: bool,
    backing: Backing,
}

#[derive(Clone)]
enum Backing {
    Local(Arc<File>),
    Remote(Arc<RemoteStorage>),
}

impl ImageFile {
    /// `path` may be an NBD URI. A block device that is opened for writing cannot be mounted or
    /// claimed by anyone else.
    pub fn open(path: &Path, writable: bool) -> Result<Self> {
        if let Some(uri) = remote::parse_uri(path)? {
            let path = uri.to_string().into();
            let backing = Backing::Remote(Arc::new(RemoteStorage::connect(uri, writable)?));
            return Ok(Self { path, writable, backing });
        }
        let convert_error = |error| describe_open_failure(path, writable, error);
        // Checked first, since opening a pipe or a terminal could block forever.
        let kind = fs::metadata(path).map_err(convert_error)?.file_type();
        if !kind.is_file() && !kind.is_block_device() {
            let message = format!("{} is neither a file nor a block device", path.display());
            return Err(
                Error::new(ErrorCode::Unreadable, message).with_hint("name the image itself")
            );
        }
        let result = if writable && kind.is_block_device() {
            file::open_device_exclusively(path, true)
        } else {
            File::options().read(true).write(writable).open(path)
        };
        let backing = Backing::Local(Arc::new(result.map_err(convert_error)?));
        Ok(Self { path: file::make_absolute(path)?, writable, backing })
    }

    /// Wraps a staged `file` whose destination is `path`.
    pub fn from_staged(path: PathBuf, file: File) -> Self {
        Self { path, writable: true, backing: Backing::Local(Arc::new(file)) }
    }

    pub fn is_remote(&self) -> bool {
        matches!(self.backing, Backing::Remote(_))
    }

    /// The local file or device. Fails for a remote export.
    pub fn file(&self) -> Result<&File> {
        match &self.backing {
            Backing::Local(file) => Ok(file),
            Backing::Remote(_) => Err(Error::failure("this needs a file or a block device")
                .with_context(self.path.display())
                .with_hint("name one; nbd-client makes a device of an export")),
        }
    }

    /// Locks the image. The lock lasts until both the storage and `self` are dropped.
    pub fn lock_storage(&self) -> Result<Arc<dyn Storage>> {
        Ok(match &self.backing {
            Backing::Local(file) => Arc::new(
                FileStorage::new(file.clone(), self.writable)
                    .map_err(|error| self.add_path_context(convert_open_error(error)))?,
            ),
            Backing::Remote(remote) => remote.lock(self.writable).map(|()| remote.clone())?,
        })
    }

    /// Unlocks and closes the image, even if a blocked thread still holds it. It cannot be used afterwards.
    pub fn release(&self) -> Result<()> {
        let result = match &self.backing {
            Backing::Local(file) => release_descriptor(file),
            Backing::Remote(remote) => remote.disconnect(),
        };
        result.context(format_args!("cannot close {}", self.path.display()))
    }

    /// Read-only access without a lock, which works while a server has the image open.
    pub fn open_unlocked_storage(&self) -> Result<Arc<dyn Storage>> {
        Ok(match &self.backing {
            Backing::Local(file) => Arc::new(
                FileStorage::unlocked(file.clone())
                    .map_err(|error| self.add_path_context(convert_open_error(error)))?,
            ),
            Backing::Remote(remote) => remote.clone(),
        })
    }

    /// Whether the image has a fixed length: a block device or a remote export.
    pub fn is_device(&self) -> Result<bool> {
        Ok(self.is_remote() || self.metadata()?.file_type().is_block_device())
    }

    /// A string that is equal for every name of one image, and different for a copy.
    pub fn identity(&self) -> Result<String> {
        match &self.backing {
            Backing::Local(_) => Ok(file::format_identity(&self.metadata()?)),
            Backing::Remote(remote) => Ok(remote.uri.identity()),
        }
    }

    /// Converts `error`, and prefixes its message with the image's path.
    pub fn add_path_context(&self, error: VolumeError) -> Error {
        Error::from(error).with_context(self.path.display())
    }

    pub fn metadata(&self) -> Result<Metadata> {
        self.file()?.metadata().context(self.path.display())
    }

    /// The free space of the host file system, if the image is a sparse file and the size is known.
    pub fn count_free_bytes_if_sparse(&self) -> Result<Option<u64>> {
        if self.is_device()? {
            return Ok(None);
        }
        let metadata = self.metadata()?;
        if metadata.blocks() * 512 >= metadata.len() {
            return Ok(None);
        }
        file::count_free_bytes(self.file()?).context(self.path.display())
    }

    /// The length in bytes, of a block device too.
    pub fn length(&self) -> Result<u64> {
        self.open_unlocked_storage()?.length().context(self.path.display())
    }
}

/// Whether `path` is a local path that does not exist.
pub fn is_missing(path: &Path) -> bool {
    !Uri::is_nbd_uri(path.as_os_str())
        && fs::symlink_metadata(path).is_err_and(|error| error.kind() == ErrorKind::NotFound)
}

/// The error for a failed `open` or `stat` of the image at `path`.
pub fn describe_open_failure(path: &Path, writable: bool, error: io::Error) -> Error {
    let (code, hint) = match error.kind() {
        ErrorKind::NotFound => {
            (ErrorCode::Unreadable, "check the path; `sluicebox format` makes a new volume")
        }
        ErrorKind::ResourceBusy => {
            (ErrorCode::Busy, "it is mounted, or in use; `sluicebox status` lists the servers")
        }
        ErrorKind::PermissionDenied | ErrorKind::ReadOnlyFilesystem if writable => (
            ErrorCode::Unreadable,
            "this needs the right to write it; serve and attach take --read-only",
        ),
        ErrorKind::PermissionDenied => {
            (ErrorCode::Unreadable, "check its owner and mode, or use sudo")
        }
        _ => (ErrorCode::Unreadable, "check the path, and the storage behind it"),
    };
    Error::new(code, format!("cannot open {}: {error}", path.display())).with_hint(hint)
}

/// Whether two paths or URIs name the same file, device or export.
pub fn is_same_image(first: &Path, second: &Path) -> bool {
    let get_identity =
        |path| fs::metadata(path).map(|metadata| file::format_identity(&metadata)).ok();
    first == second || get_identity(first).is_some_and(|first| Some(first) == get_identity(second))
}
