//! The lock that gives an image one writer, or any number of readers.

use std::fs::{File, TryLockError};
use std::io;
use std::os::unix::fs::FileTypeExt;

use nix::errno::Errno;
use nix::fcntl::{FcntlArg, fcntl};

use crate::error::OpenError;

/// `f_type` of Linux's SMB client, for protocol version 1 and for later ones.
const SMB_MAGICS: [u32; 2] = [0xff53_4d42, 0xfe53_4d42];
/// The offset of the byte-range lock. It is past the end of any image.
const LOCKED_BYTE: i64 = i64::MAX - 1;

/// Locks the open file description of `file`: exclusively if `writable`, else shared. It does not wait.
///
/// The lock is a `flock`, except where that has side effects: udev skips a block device while
/// it is flocked, and SMB turns a `flock` into a mandatory lock that fails other processes' reads.
pub fn lock_image(file: &File, writable: bool) -> Result<(), OpenError> {
    let file_system = rustix::fs::fstatfs(file).map_err(io::Error::from)?.f_type as u32;
    if file.metadata()?.file_type().is_block_device() || SMB_MAGICS.contains(&file_system) {
        return lock_unused_byte(file, writable);
    }
    match if writable { file.try_lock() } else { file.try_lock_shared() } {
        Ok(()) => Ok(()),
        Err(TryLockError::WouldBlock) => Err(OpenError::Locked),
        Err(TryLockError::Error(error)) => Err(error.into()),
    }
}

fn lock_unused_byte(file: &File, writable: bool) -> Result<(), OpenError> {
    let range = libc::flock {
        l_type: if writable { libc::F_WRLCK } else { libc::F_RDLCK } as _,
        l_whence: libc::SEEK_SET as _,
        l_start: LOCKED_BYTE,
        l_len: 1,
        l_pid: 0,
    };
    match fcntl(file, FcntlArg::F_OFD_SETLK(&range)) {
        Ok(_) => Ok(()),
        Err(Errno::EAGAIN | Errno::EACCES) => Err(OpenError::Locked),
        Err(error) => Err(io::Error::from(error).into()),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_byte_lock_excludes_writers_and_leaves_flock_free() {
        let image = tempfile::NamedTempFile::new().unwrap();
        for (first_writes, second_writes) in [(true, true), (true, false), (false, true)] {
            let [first, second] = [(); 2].map(|()| image.reopen().unwrap());
            lock_unused_byte(&first, first_writes).unwrap();
            assert!(matches!(lock_unused_byte(&second, second_writes), Err(OpenError::Locked)));
            second.try_lock().unwrap();
        }
        let readers = [(); 2].map(|()| image.reopen().unwrap());
        readers.iter().for_each(|reader| lock_unused_byte(reader, false).unwrap());
    }
}
