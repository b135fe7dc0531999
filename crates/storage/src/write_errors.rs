//! Keeps a write-back error from being consumed before a sync reports it.
//!
//! Linux reports a write-back error once to each open file description. On NFS, on Ceph and on
//! `-o sync` mounts a later `write` can be the call that reports it, and `fdatasync` then succeeds
//! although data is lost. The caller cannot tell that from a failure of the later write alone.

use std::fs::File;
use std::io;
use std::sync::{Arc, Mutex, PoisonError};

use crate::sys;

/// How write-back errors are detected.
pub enum WriteErrors {
    /// A second open file description. No write uses it, so it receives every write-back error.
    Observed(Arc<File>),
    /// The file cannot be reopened, so any failed write may have consumed a write-back error. Holds
    /// the message of the first failed write.
    Unobserved(Mutex<Option<String>>),
}

impl WriteErrors {
    /// Calls `write`, which writes through the file's primary description.
    pub fn track_write(&self, write: impl FnOnce() -> io::Result<()>) -> io::Result<()> {
        let Self::Unobserved(first_error) = self else { return write() };
        // Held across the write, so that a concurrent `check_writeback` cannot come between the error and its record.
        let mut first_error = first_error.lock().unwrap_or_else(PoisonError::into_inner);
        write().inspect_err(|error| {
            first_error.get_or_insert_with(|| error.to_string());
        })
    }

    /// Fails if write-back has, or may have, lost a write since the last call. Call it after each sync.
    pub fn check_writeback(&self) -> io::Result<()> {
        match self {
            Self::Observed(observer) => sys::take_writeback_error(observer),
            Self::Unobserved(first_error) => {
                match &*first_error.lock().unwrap_or_else(PoisonError::into_inner) {
                    Some(error) => {
                        Err(io::Error::other(format!("an earlier write failed: {error}")))
                    }
                    None => Ok(()),
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_failed_write_fails_later_syncs_only_without_an_observer() {
        let observed = WriteErrors::Observed(Arc::new(tempfile::tempfile().unwrap()));
        for (errors, is_final) in [(observed, false), (WriteErrors::Unobserved(None.into()), true)]
        {
            errors.check_writeback().unwrap();
            errors.track_write(|| Err(io::ErrorKind::StorageFull.into())).unwrap_err();
            assert_eq!(errors.check_writeback().is_err(), is_final);
        }
    }
}
