//! Updating the header, and the key operations that involve the counter.

use std::sync::Arc;
use std::sync::atomic::Ordering::SeqCst;

use sluicebox_format::geometry::HEADER_COPIES;
use sluicebox_format::header::copies::HeaderCopy;
use sluicebox_format::header::{CounterId, Header};
use sluicebox_format::keys::secret::Key;

use super::commit::CommitReason;
use super::{Engine, HeaderState};
use crate::committer::CommitState;
use crate::error::{Error, Result};
use crate::memtable::Transaction;

impl Engine {
    /// Applies `edit` to the header, atomically and durably. `edit` may be called more than once.
    ///
    /// The update has its own record: it neither waits for the open transaction's data, nor commits it.
    pub fn update_header(&self, mut edit: impl FnMut(&mut Header) -> Result<()>) -> Result<()> {
        loop {
            let mut state = self.committer.lock();
            self.check_writable()?;
            let mut header = self.header().header.clone();
            header.require_owner()?;
            edit(&mut header)?;
            header.public.validate().map_err(|error| {
                Error::Invalid(format!("the change would take the header past its limits: {error}"))
            })?;
            self.grow_image(&header)?;
            let next = HeaderState { copy: HeaderCopy::new(header.seal(self.platform()))?, header };

            self.persist_pending_commit(&mut state)?;
            match self.journal_space.reserve_header_record() {
                Ok(position) => {
                    self.commit_header(&mut state, &next, position)?;
                    self.publish_header(&state, next);
                    return Ok(());
                }
                Err(task) => {
                    drop(state);
                    self.run_maintenance_task(task)?;
                }
            }
        }
    }

    /// Writes one copy of `next`, commits its digest in a record at `position`, and writes the other copy.
    /// So the copy that the committed record names is intact throughout.
    fn commit_header(
        &self,
        state: &mut CommitState,
        next: &HeaderState,
        position: u64,
    ) -> Result<()> {
        let (device, current) = (&self.context.device, self.header());
        device.write_header(HEADER_COPIES[0], &next.copy, Some(&current.copy))?;
        self.committer.lock_counter()?.set_shares(&next.header.shares);
        let transaction_number = state.committed_transaction_number;
        self.encode_record(
            state,
            CommitReason::HeaderUpdate,
            next.copy.digest,
            Transaction::default(),
            transaction_number,
            |_| position,
        )?;
        self.persist_pending_commit(state)?;
        device.write_header(HEADER_COPIES[1], &next.copy, Some(&current.copy))
    }

    /// Puts the geometry, regions and keys of `next` in force, while no write is in progress.
    fn publish_header(&self, _commit_lock: &CommitState, next: HeaderState) {
        let (keys, metadata_generation) =
            (next.header.keys(), next.header.secrets.metadata_generation);
        let _barrier = self.memtable.block_writers();
        self.context.set_geometry(next.header.public.geometry);
        // The header goes first: a reader that misses a key then sees that its header is stale, and retries.
        self.header.store(Arc::new(next));
        self.context.keyring.replace_keys(keys, metadata_generation);
    }

    fn grow_image(&self, header: &Header) -> Result<()> {
        let (old, new) =
            (self.context.geometry().image_length(), header.public.geometry.image_length());
        if new == old {
            return Ok(());
        }
        self.context.device.grow(old..new, header.public.preallocated).map_err(|error| match error {
            Error::NoSpace => Error::Invalid(format!(
                "the image would have to grow from {old} to {new} bytes, and its storage cannot hold that"
            )),
            error => error,
        })
    }

    /// Applies an `edit` that only removes mirrors, and destroys their key shares in the counter.
    ///
    /// That alone is durable, because an open drops a mirror whose share is missing. So it works while
    /// the image hangs. The header in the image is updated afterwards, if possible.
    pub fn destroy_mirror_keys<T>(&self, edit: impl Fn(&mut Header) -> Result<T>) -> Result<T> {
        let destroy_shares = || {
            let mut next = HeaderState::clone(&self.header());
            next.header.require_owner()?;
            let mut removed = Vec::from_iter(next.header.shares.iter().map(Key::digest));
            let value = edit(&mut next.header)?;
            removed.retain(|digest| next.header.shares.iter().all(|kept| kept.digest() != *digest));
            self.write_counter(|counter| counter.destroy_shares(removed))?;
            Ok::<_, Error>((next, value))
        };
        // First without the commit lock, which a commit on a hung image holds indefinitely.
        destroy_shares()?;
        // Then with it, because the commit that held it may have added a mirror.
        let state = self.committer.lock();
        let (next, value) = destroy_shares()?;
        self.publish_header(&state, next);
        drop(state);
        if let Err(error) = self.update_header(|_| Ok(())) {
            tracing::warn!("the mirror's key is destroyed, but the header still lists it: {error}");
        }
        Ok(value)
    }

    /// Switches the counter to the current header's counter key. Callers must not run it concurrently.
    ///
    /// A TPM is updated after the commit lock is released, so that no commit waits for it.
    pub fn rotate_counter_key(&self) -> Result<()> {
        let state = self.committer.lock();
        let current = self.header.load_full();
        self.write_counter(|counter| {
            counter.set_keys(&current.header);
            counter.retain_shares(&current.header.shares)
        })?;
        let finish_rotation = self.committer.lock_counter()?.begin_key_rotation();
        drop((current, state));
        Ok(finish_rotation()?)
    }

    /// The identifier of the counter that the last record was written under.
    pub fn counter_id(&self) -> CounterId {
        self.committer.lock().chain.counter_id
    }

    /// If `authorize` accepts the header, makes the engine read-only, and destroys the counter's shares
    /// and then both copies of the header.
    pub fn erase_keys(&self, authorize: impl FnOnce(&Header) -> Result<()>) -> Result<()> {
        let _commit_lock = self.committer.lock();
        self.check_writable()?;
        authorize(&self.header().header)?;
        self.is_writable.store(false, SeqCst);
        // The shares go first, because writing to the counter needs a key from the header.
        self.write_counter(|counter| counter.retain_shares(&[]))?;
        self.context.device.erase_headers()
    }
}
