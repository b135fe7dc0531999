//! Listing, changing, replacing and erasing the keys of an open volume.

use sluicebox_engine::{Error, Result};
use sluicebox_format::header::encode;
use sluicebox_format::header::key_manager::{KeyManager, KeyOperation};
use sluicebox_format::header::summary::KeyList;

use super::Volume;
use crate::tasks::Progress;
use crate::tasks::rekey::{begin_rekey, get_rekey_progress};

impl Volume {
    /// The keyslots.
    pub fn keys(&self) -> KeyList {
        KeyList::from_header(&self.context.engine.header().header)
    }

    /// The key manager for the key that opened the volume, which must be an owner's.
    pub fn key_manager(&self) -> Result<KeyManager> {
        let engine = &self.context.engine;
        Ok(KeyManager::from_header(&engine.header().header, engine.platform().clone())?)
    }

    /// The encrypted header as it is stored in the image, for [`KeyManager::unlock`].
    /// It fails on a read-only volume, which applies no key changes, and whose header no counter may have confirmed.
    pub fn sealed_header(&self) -> Result<Vec<u8>> {
        self.context.engine.check_writable()?;
        Ok(encode(&self.context.engine.header().copy.header))
    }

    /// Applies a `request` from [`KeyManager::add`] or [`KeyManager::remove`], atomically and durably.
    pub fn change_keys(&self, request: &[u8]) -> Result<()> {
        let platform = self.context.engine.platform();
        self.context.update_header(|header| {
            Ok(header.apply_key_change(KeyOperation::UpdateKeyslots, request, platform)?)
        })
    }

    /// Replaces every key, with a `request` from [`KeyManager::rewrap`]. Once it returns, no previous key
    /// decrypts new writes. A background task re-encrypts the existing data.
    ///
    /// If too many rekeys are unfinished, it first [waits](Self::wait_for_rekey) for them.
    pub fn rekey(&self, request: &[u8], progress: Progress<'_>) -> Result<()> {
        while !begin_rekey(&self.context, request)? {
            self.wait_for_rekey(progress)?;
        }
        Ok(())
    }

    /// Runs background tasks on this thread until no rekey is left, yielding to clients.
    /// `progress` receives the bytes done and the bytes in use.
    pub fn wait_for_rekey(&self, progress: Progress<'_>) -> Result<()> {
        self.run_tasks_while_pending(progress, || {
            get_rekey_progress(&self.context)
                .map(|rekey| Ok((rekey.done.ok_or(Error::ReadOnly)?, rekey.total)))
                .transpose()
        })
    }

    /// Destroys the key of every mirror, in the counter and in memory. Reads and writes continue on the
    /// main replicas. Returns the names of the regions that had a mirror.
    pub fn destroy_mirror_keys(&self) -> Result<Vec<String>> {
        self.context.remove_mirrors(None)
    }

    /// Applies a `request` from [`KeyManager::erase`]: destroys the counter's shares and both copies of the header.
    /// The volume then rejects writes, and can be read only until it is dropped.
    pub fn erase(&self, request: &[u8]) -> Result<()> {
        let engine = &self.context.engine;
        engine.erase_keys(|header| {
            Ok(header.clone().apply_key_change(KeyOperation::Erase, request, engine.platform())?)
        })
    }
}
