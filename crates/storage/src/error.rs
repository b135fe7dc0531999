//! The errors of opening and locking an image.

use std::io;

/// An error of opening or locking an image.
#[derive(Debug, thiserror::Error)]
pub enum OpenError {
    /// Another open file description holds a conflicting lock.
    #[error("the image is in use by another process")]
    Locked,
    /// The file is neither a regular file nor a block device.
    #[error("the image is neither a regular file nor a block device")]
    UnsupportedFileType,
    /// A system call failed.
    #[error(transparent)]
    Io(#[from] io::Error),
}
