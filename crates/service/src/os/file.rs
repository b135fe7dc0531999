//! Operations on paths, files and block devices.

use std::fs::{self, DirBuilder, File, Metadata};
use std::io::{self, ErrorKind};
use std::os::fd::AsRawFd;
use std::os::unix::fs::{DirBuilderExt, FileTypeExt, MetadataExt, OpenOptionsExt};
use std::path::{Path, PathBuf};

use rustix::fs::{CWD, FallocateFlags, OFlags, RenameFlags, fallocate, renameat_with};
use rustix::io::Errno;

use crate::error::{Context, Result};

pub fn make_absolute(path: &Path) -> Result<PathBuf> {
    std::path::absolute(path).context(format_args!("cannot resolve {}", path.display()))
}

/// Returns `path` itself for the root directory.
pub fn get_parent_directory(path: &Path) -> &Path {
    path.parent().unwrap_or(path)
}

/// A path that refers to `file` even if it has no directory entry.
pub fn get_descriptor_path(file: &File) -> PathBuf {
    format!("/proc/self/fd/{}", file.as_raw_fd()).into()
}

/// A string that is equal for every path of one file or block device, and different for a copy.
pub fn format_identity(metadata: &Metadata) -> String {
    if metadata.file_type().is_block_device() {
        format!("device:{}", metadata.rdev())
    } else {
        format!("file:{}:{}", metadata.dev(), metadata.ino())
    }
}

/// Opens a block device with `O_EXCL`, so that it cannot be mounted or claimed. Fails with `EBUSY`
/// if it already is.
pub fn open_device_exclusively(path: &Path, writable: bool) -> io::Result<File> {
    open_with_flags(path, writable, OFlags::EXCL)
}

/// Opens `path` with `O_NONBLOCK`, so that a FIFO cannot block the call.
pub fn open_nonblocking(path: &Path, writable: bool) -> io::Result<File> {
    open_with_flags(path, writable, OFlags::NONBLOCK)
}

fn open_with_flags(path: &Path, writable: bool, flags: OFlags) -> io::Result<File> {
    File::options().read(true).write(writable).custom_flags(flags.bits() as i32).open(path)
}

/// Zeroes whole sectors of `device`, with the device's own command if it has one.
pub fn zero_range(device: &File, offset: u64, length: u64) -> io::Result<()> {
    Ok(fallocate(device, FallocateFlags::ZERO_RANGE, offset, length)?)
}

/// The free space of the file system that holds `file`. `None` if the file system reports no size.
pub fn count_free_bytes(file: &File) -> io::Result<Option<u64>> {
    let statistics = rustix::fs::fstatvfs(file)?;
    Ok((statistics.f_blocks > 0).then(|| statistics.f_bavail.saturating_mul(statistics.f_frsize)))
}

/// Writes back the dirty pages of every file system.
pub fn sync_all_file_systems() {
    rustix::fs::sync();
}

/// Makes the directory entry of the absolute `path` durable.
pub fn sync_directory_entry(path: &Path) -> Result<()> {
    let directory = get_parent_directory(path);
    match File::open(directory).and_then(|directory| directory.sync_all()) {
        // The file system has no fsync for directories: EINVAL, ENOSYS or EOPNOTSUPP.
        Err(error) if matches!(error.kind(), ErrorKind::InvalidInput | ErrorKind::Unsupported) => {
            Ok(())
        }
        result => result.context(format_args!("cannot sync the directory {}", directory.display())),
    }
}

/// Durably creates the directory `path` and its missing parents, with mode 0700.
pub fn create_private_directories(path: &Path) -> Result<()> {
    let missing: Vec<_> = path.ancestors().take_while(|path| !path.is_dir()).collect();
    let result = DirBuilder::new().mode(0o700).recursive(true).create(path);
    result.context(format_args!("cannot create the directory {}", path.display()))?;
    missing.into_iter().try_for_each(sync_directory_entry)
}

/// Renames a file. Fails with `AlreadyExists` if `to` exists.
pub fn rename_without_replacing(from: &Path, to: &Path) -> io::Result<()> {
    match renameat_with(CWD, from, CWD, to, RenameFlags::NOREPLACE) {
        // NFS and most FUSE file systems lack the flag.
        Err(Errno::INVAL | Errno::NOSYS | Errno::NOTSUP) => {}
        result => return Ok(result?),
    }
    if fs::hard_link(from, to).is_ok() {
        return fs::remove_file(from);
    }
    // Without hard links, as on exFAT and rclone, the check and the rename are not atomic. Claiming
    // the name with an empty file is no alternative: rclone would upload that over the renamed one.
    match fs::symlink_metadata(to) {
        Ok(_) => Err(ErrorKind::AlreadyExists.into()),
        Err(error) if error.kind() == ErrorKind::NotFound => fs::rename(from, to),
        Err(error) => Err(error),
    }
}
