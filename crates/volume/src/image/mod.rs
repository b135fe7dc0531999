//! Reading an image's header, and unlocking it with a key.

pub mod previous_backup;

use std::io;
use std::sync::Arc;

use sluicebox_block::Storage;
use sluicebox_counter::MonotonicCounter;
use sluicebox_engine::{
    BoundCounter, Error, IoOptions, Result, erase_header_copies, read_header_copies,
};
use sluicebox_format::Platform;
use sluicebox_format::backup_version::BackupVersion;
use sluicebox_format::header::Digest;
use sluicebox_format::header::copies::HeaderCopy;
use sluicebox_format::header::summary::Summary;
use sluicebox_format::header::unlocker::{Credential, KeyslotUnlocker};
use uuid::Uuid;

use crate::freshness::headers::{CounterReading, UnlockedHeaders, create_image_source};
use crate::freshness::plan::{RecoveryPlan, TornCommitPolicy, plan_recovery};

/// An image whose header has been read once, and not authenticated.
pub struct Image {
    storage: Arc<dyn Storage>,
    /// The digest of each copy of the header, or `None` if that copy is invalid.
    header_digests: [Option<Digest>; 2],
    /// The distinct valid copies. Never empty.
    copies: Vec<HeaderCopy>,
}

impl Image {
    /// Reads the header of an image that is about to be opened.
    ///
    /// A killed server or a failed sync can leave data in the page cache that the device does not have.
    /// So this first syncs the image and drops its cache, which may start threads.
    pub fn read(storage: Arc<dyn Storage>) -> Result<Self> {
        Self::read_from_device(storage, |storage| storage.evict_all())
    }

    fn read_from_device(
        storage: Arc<dyn Storage>,
        drop_cache: fn(&dyn Storage) -> io::Result<()>,
    ) -> Result<Self> {
        // Storage that cannot be synced can still be read. A writable open syncs again.
        if let Err(error) = storage.sync() {
            tracing::debug!(%error, "the image cannot be synced");
        }
        drop_cache(&*storage)?;
        Self::read_from_cache(storage)
    }

    /// Describes an image without disturbing a server that has it open.
    pub fn peek(storage: Arc<dyn Storage>) -> Result<Summary> {
        Ok(Self::read_from_cache(storage)?.summary())
    }

    /// If the image is marked as erased, overwrites its header again and returns true.
    /// A power cut during an erasure may have left parts of the second copy.
    pub fn complete_erasure(storage: Arc<dyn Storage>) -> Result<bool> {
        if !matches!(Self::read(storage.clone()), Err(Error::Erased)) {
            return Ok(false);
        }
        erase_header_copies(&storage).map(|()| true)
    }

    /// If no copy is valid, the error is the most informative one: erased, then unreadable, then damaged.
    fn read_from_cache(storage: Arc<dyn Storage>) -> Result<Self> {
        let results = read_header_copies(&storage);
        let header_digests =
            results.each_ref().map(|result| result.as_ref().ok().map(|copy| copy.digest));
        let (mut copies, mut failure) = (Vec::new(), Error::NotAVolume);
        for result in results {
            match result {
                Ok(copy) => copies.push(copy),
                Err(error @ (Error::NewerFormat(_) | Error::Io(_))) => return Err(error),
                Err(Error::NotAVolume) => {}
                Err(_) if matches!(failure, Error::Erased) => {}
                Err(Error::Damaged(_)) if matches!(failure, Error::Unreadable(_)) => {}
                Err(error) => failure = error,
            }
        }
        copies.dedup_by_key(|copy| copy.digest);
        if copies.is_empty() { Err(failure) } else { Ok(Self { storage, header_digests, copies }) }
    }

    /// The unauthenticated contents of the header.
    ///
    /// After an interrupted backup update only a key shows which copy counts, so this uses the older one.
    pub fn summary(&self) -> Summary {
        let headers = self.copies.iter().map(|copy| &copy.header.public);
        let oldest = headers.min_by_key(|header| (header.backup.is_none(), header.backup));
        Summary::from_header(oldest.expect("an image has a header"))
    }

    /// The latest backup version in either copy of the header. It is not authenticated.
    pub fn latest_backup(&self) -> Option<BackupVersion> {
        let versions = self.copies.iter().filter_map(|copy| copy.header.public.backup);
        versions.filter(|&version| version != BackupVersion::UNFINISHED).max()
    }

    /// Fails unless every copy of the header says that this is a backup of the volume `uuid`.
    pub fn require_backup_of(&self, uuid: Uuid) -> Result<()> {
        self.copies.iter().try_for_each(|HeaderCopy { header, .. }| {
            if header.public.backup.is_none() {
                Err(Error::NotBackupOfVolume("a volume, and no backup"))
            } else if header.public.uuid != uuid.into_bytes() {
                Err(Error::NotBackupOfVolume("a backup of another volume"))
            } else {
                Ok(())
            }
        })
    }

    /// Whether either copy of the header has `uuid`. The two differ if a crash interrupted a change of identity.
    pub fn has_uuid(&self, uuid: Uuid) -> bool {
        self.copies.iter().any(|copy| copy.header.public.uuid == *uuid.as_bytes())
    }

    /// Tries a passphrase, the contents of a key file or a recovery key on each keyslot.
    pub fn unlock(&self, passphrase: &[u8], platform: Arc<dyn Platform>) -> Result<UnlockedImage> {
        self.unlock_with(Credential::Passphrase(passphrase), platform)
    }

    /// Tries `credential` on each keyslot.
    ///
    /// Anyone can create a volume that a given identity unlocks, so only a known UUID or counter shows its origin.
    pub fn unlock_with(
        &self,
        credential: Credential<'_>,
        platform: Arc<dyn Platform>,
    ) -> Result<UnlockedImage> {
        let mut unlocker = KeyslotUnlocker::new(credential, &platform);
        let (mut candidates, mut rejected_digests) = (Vec::new(), Vec::new());
        for copy in &self.copies {
            match unlocker.open(&copy.header) {
                Some(header) => candidates.push((header, copy.clone())),
                None => rejected_digests.push(copy.digest),
            }
        }
        if candidates.is_empty() {
            return Err(unlocker.failure.into());
        }
        let source = create_image_source(self.storage.clone(), platform, self.header_digests);
        let mut headers = UnlockedHeaders { source, candidates, rejected_digests };
        // If the copies have different UUIDs, only the one that the last commit names is kept.
        let first_uuid = headers.candidates[0].0.public.uuid;
        if headers.candidates.iter().any(|(header, _)| header.public.uuid != first_uuid) {
            let plan =
                plan_recovery(&headers, None, IoOptions::BLOCKING, TornCommitPolicy::Discard)?;
            headers.candidates.retain(|(_, copy)| copy.digest == plan.state.source_header_digest);
        }
        Ok(UnlockedImage { headers })
    }
}

/// An image whose keys are known, and whose freshness is not yet checked.
#[derive(Clone)]
pub struct UnlockedImage {
    pub(crate) headers: UnlockedHeaders,
}

impl UnlockedImage {
    /// The volume's identity.
    pub fn uuid(&self) -> Uuid {
        Uuid::from_bytes(self.headers.candidates[0].0.public.uuid)
    }

    /// Fails if the image is a backup. This needs no counter, so call it before searching for one.
    pub fn refuse_backup(&self) -> Result<()> {
        let is_backup =
            self.headers.candidates.iter().all(|(header, _)| header.public.backup.is_some());
        if is_backup { Err(Error::IsBackup) } else { Ok(()) }
    }

    /// Fails if the key unlocks only one region.
    pub fn require_owner(&self) -> Result<()> {
        Ok(self.headers.candidates.iter().try_for_each(|(header, _)| header.require_owner())?)
    }

    /// Sets the capacity of the node cache to `bytes`, instead of 64 MiB.
    #[must_use]
    pub fn with_cache(mut self, bytes: usize) -> Self {
        self.headers.source.cache_bytes = bytes;
        self
    }

    /// Destroys the shares of the mirrors' keys in `counter`, if the image is current for it.
    pub fn erase_shares(&self, mut counter: Box<dyn MonotonicCounter>) -> Result<()> {
        self.require_owner()?;
        let (reading, plan) = self.plan_if_current(&mut *counter)?;
        BoundCounter::resume(counter, &plan.state.header, reading.value, reading.payload)
            .retain_shares(&[])
            .map(drop)
    }

    /// Destroys both copies of the header, and with them every key, regardless of the rest of the image.
    pub fn erase(self) -> Result<()> {
        self.require_owner()?;
        erase_header_copies(&self.headers.source.storage)
    }

    /// Reads `counter` and plans the recovery. Fails unless the image is current for that counter.
    pub(crate) fn plan_if_current(
        &self,
        counter: &mut dyn MonotonicCounter,
    ) -> Result<(CounterReading, RecoveryPlan)> {
        let reading = self.headers.read_counter(counter)?.ok_or(Error::NoCounter)?;
        let plan = plan_recovery(
            &self.headers,
            Some(&reading),
            IoOptions::BLOCKING,
            TornCommitPolicy::Discard,
        )?;
        plan.require_current(&reading)?;
        Ok((reading, plan))
    }
}
