//! One nugget on its way from a volume to a backup.

use sluicebox_format::keys::keyring::CipherMetadata;
use sluicebox_format::node::{Page, Pointer};
use sluicebox_format::units::{ExtentIndex, FlakeSet, NUGGET_SIZE, to_byte_range};

use crate::damage::FailedFlakes;
use crate::error::Result;
use crate::flakes::{FlakeReader, FlakeSource};

/// The most runs of blocks that are read separately. More take a disk longer than the whole nugget.
const MAX_READ_RUNS: usize = 12;

/// The cipher metadata of a nugget's flakes. Keycounts never repeat, so equal metadata means equal data.
#[derive(Clone)]
pub struct NuggetContents {
    /// The flakes that hold data.
    pub written: FlakeSet,
    pub(crate) leaf: Page,
}

impl NuggetContents {
    pub(crate) const EMPTY: Self = Self { written: FlakeSet::NONE, leaf: Page::ZERO };

    pub(crate) fn set_flake(&mut self, position: usize, metadata: CipherMetadata) {
        self.written |= FlakeSet::single(position);
        self.leaf.entries_mut()[position] = metadata;
    }

    /// Marks `flakes` as lost, so that reading them from the backup fails.
    pub fn mark_lost(&mut self, flakes: FlakeSet) {
        for position in flakes.iter() {
            self.set_flake(position, CipherMetadata::lost(self.leaf.entries()[position].cipher));
        }
    }

    /// The written flakes that are not marked as lost, and so have ciphertext.
    pub fn stored_flakes(&self) -> FlakeSet {
        self.written.iter().filter(|&position| !self.leaf.entries()[position].is_lost()).collect()
    }

    /// Returns the written flakes whose metadata differs in `other`.
    pub fn get_differing_flakes(&self, other: &Self) -> FlakeSet {
        self.written
            .iter()
            .filter(|&position| self.leaf.entries()[position] != other.leaf.entries()[position])
            .collect()
    }
}

/// A nugget as a backup image has it.
pub struct BackupNugget {
    pub(crate) pointer: Pointer,
    /// Empty if the leaf is lost.
    pub contents: NuggetContents,
    /// Its extent, if the committed backup does not use that, so that it can be updated in place.
    pub(crate) uncommitted_extent: Option<ExtentIndex>,
}

impl BackupNugget {
    /// Whether this is the committed backup's copy of a nonempty nugget, and has `contents`.
    pub fn is_committed_copy_of(&self, contents: &NuggetContents) -> bool {
        self.uncommitted_extent.is_none()
            && !contents.written.is_empty()
            && self.has_contents(contents)
    }

    /// Treats the nugget as absent from the backup, so that all of it is copied again.
    pub fn invalidate(&mut self) {
        self.contents = NuggetContents::EMPTY;
    }

    pub(crate) fn has_contents(&self, contents: &NuggetContents) -> bool {
        self.pointer.written() == contents.written
            && contents.get_differing_flakes(&self.contents).is_empty()
    }

    /// Returns the flakes that must be written to replace this nugget with `contents`.
    pub fn get_missing_flakes(&self, contents: &NuggetContents) -> FlakeSet {
        if self.uncommitted_extent.is_some() || self.has_contents(contents) {
            contents.get_differing_flakes(&self.contents)
        } else {
            contents.written
        }
    }
}

/// A reusable buffer for the authenticated ciphertext of one nugget.
pub struct EncryptedNugget {
    /// The metadata of all flakes.
    pub contents: NuggetContents,
    /// The ciphertext of the flakes that were read, each at its position.
    pub(crate) ciphertext: Vec<u8>,
    /// Authentic flakes in `ciphertext` that the backup already has. They join scattered runs into one write.
    pub(crate) padding_flakes: FlakeSet,
    /// Scratch space for authentication, and the input of [`BackupWriter::encrypt_flakes`](crate::BackupWriter::encrypt_flakes).
    pub plaintext: Vec<u8>,
}

impl Default for EncryptedNugget {
    fn default() -> Self {
        Self {
            contents: NuggetContents::EMPTY,
            ciphertext: vec![0; NUGGET_SIZE as usize],
            padding_flakes: FlakeSet::NONE,
            plaintext: vec![0; NUGGET_SIZE as usize],
        }
    }
}

impl EncryptedNugget {
    /// Sets the contents from `sources`, and reads the flakes that `in_backup` lacks with `read_flakes`.
    /// Flakes without metadata get `default_cipher`. Returns the needed flakes that failed.
    pub(crate) fn load_missing_flakes(
        &mut self,
        sources: &[FlakeSource],
        default_cipher: u8,
        in_backup: &BackupNugget,
        read_flakes: impl FnOnce(&mut Self, FlakeSet) -> Result<FailedFlakes>,
    ) -> Result<FailedFlakes> {
        let mut unreadable = FlakeSet::NONE;
        self.contents = NuggetContents::EMPTY;
        for (position, source) in sources.iter().enumerate() {
            match source {
                FlakeSource::Zeros => {}
                FlakeSource::Stored(location) => self.contents.set_flake(position, location.entry),
                FlakeSource::Lost(_) | FlakeSource::Unreadable => {
                    self.contents.set_flake(position, CipherMetadata::lost(default_cipher))
                }
            }
            if *source == FlakeSource::Unreadable {
                unreadable |= FlakeSet::single(position);
            }
        }
        let written = self.contents.written;
        let lost = written - self.contents.stored_flakes();
        // The replacement for a lost flake may differ from the backup's, which then needs all flakes.
        let needed =
            if lost.is_empty() { in_backup.get_missing_flakes(&self.contents) } else { written };
        let to_read = if needed.runs().count() > MAX_READ_RUNS { written } else { needed } - lost;
        let failed =
            if to_read.is_empty() { FailedFlakes::default() } else { read_flakes(self, to_read)? };
        self.padding_flakes = to_read - needed - failed.all;
        let all = lost | (failed.all & needed);
        Ok(FailedFlakes { all, unreadable: (unreadable | failed.unreadable) & all })
    }

    /// Reads and authenticates `flakes` from `sources`, which cover the whole nugget.
    pub(crate) fn read_flakes(
        &mut self,
        reader: &FlakeReader<'_>,
        sources: &[FlakeSource],
        flakes: FlakeSet,
    ) -> Result<FailedFlakes> {
        let mut failed = FailedFlakes::default();
        for run in flakes.runs() {
            let bytes = to_byte_range(run.clone());
            let (plaintext, ciphertext) =
                (&mut self.plaintext[bytes.clone()], &mut self.ciphertext[bytes]);
            let run_failed =
                reader.read_sources(run.start, &sources[run], plaintext, Some(ciphertext))?;
            failed = FailedFlakes {
                all: failed.all | run_failed.all,
                unreadable: failed.unreadable | run_failed.unreadable,
            };
        }
        Ok(failed)
    }
}
