//! Reading flakes from their blocks and authenticating them. Clients, verification and backups all use this.

use sluicebox_cipher::Keystreams;
use sluicebox_format::keys::keyring::{CipherMetadata, Keyring, PerFlake};
use sluicebox_format::record::FlakeLocation;
use sluicebox_format::units::{BlockIndex, FlakeSet, NuggetIndex, split_into_runs, to_byte_range};

use crate::damage::FailedFlakes;
use crate::device::{Defect, Device};
use crate::error::Result;
use crate::io_options::IoOptions;
use crate::replica::{Expansions, ReplicaView};

/// Where the contents of a flake come from.
#[derive(Clone, Copy, PartialEq, Eq)]
pub enum FlakeSource {
    /// The flake was never written, or was trimmed.
    Zeros,
    /// The flake's ciphertext is in this block.
    Stored(FlakeLocation),
    /// The flake's leaf, which has this cipher metadata, fails authentication.
    Lost(CipherMetadata),
    /// The flake's leaf, or a node above it, is unreadable.
    Unreadable,
}

impl FlakeSource {
    /// Whether one read can serve both this flake and `next`.
    fn is_followed_by(&self, next: &Self) -> bool {
        match (self, next) {
            (Self::Stored(earlier), Self::Stored(later)) => {
                earlier.block.add_blocks(1) == later.block
            }
            _ => self == next,
        }
    }
}

/// Reads the flakes of one nugget.
pub struct FlakeReader<'a> {
    pub device: &'a Device,
    pub keyring: &'a Keyring,
    pub replica: ReplicaView<'a>,
    pub nugget: NuggetIndex,
    pub expansions: &'a Expansions,
    pub options: IoOptions,
}

impl FlakeReader<'_> {
    /// Reads and decrypts `sources`, which start at position `first`, with one read for each run of blocks.
    ///
    /// `plaintext` and `ciphertext` start at `first` too. `ciphertext`, if given, receives exactly the
    /// bytes that were authenticated. Returns the failed positions, which are zeros in `plaintext`.
    pub fn read_sources(
        &self,
        first: usize,
        sources: &[FlakeSource],
        plaintext: &mut [u8],
        mut ciphertext: Option<&mut [u8]>,
    ) -> Result<FailedFlakes> {
        let mut failed = FailedFlakes::default();
        for run in split_into_runs(sources, FlakeSource::is_followed_by) {
            let positions = first + run.start..first + run.end;
            let buffer = &mut plaintext[to_byte_range(run.clone())];
            let FlakeSource::Stored(FlakeLocation { block, .. }) = sources[run.start] else {
                buffer.fill(0);
                match sources[run.start] {
                    FlakeSource::Lost(_) => failed.add(FlakeSet::range(positions), Defect::Corrupt),
                    FlakeSource::Unreadable => {
                        failed.add(FlakeSet::range(positions), Defect::Unreadable)
                    }
                    _ => {}
                }
                continue;
            };
            let metadata: PerFlake<_> = sources[run.clone()]
                .iter()
                .filter_map(|source| self.get_metadata(source))
                .collect();
            let (keystreams, unreadable) = self.read_ciphertext(block, &metadata, buffer)?;
            if let Some(ciphertext) = &mut ciphertext {
                ciphertext[to_byte_range(run)].copy_from_slice(buffer);
            }
            let expansions = self.expansions.0.get(positions.start..).unwrap_or_default();
            let corrupt = self.keyring.open_flakes(
                &metadata,
                self.nugget.flake(positions.start),
                buffer,
                expansions,
                keystreams,
            );
            failed.add(FlakeSet(corrupt.0 << positions.start), Defect::Corrupt);
            failed.add(FlakeSet(unreadable.0 << positions.start), Defect::Unreadable);
        }
        Ok(failed)
    }

    /// Returns the cipher metadata of a stored flake. If it names a key of another replica, the result
    /// fails authentication: a tenant of another region can write leaves, and has that region's key.
    fn get_metadata(&self, source: &FlakeSource) -> Option<CipherMetadata> {
        let FlakeSource::Stored(FlakeLocation { entry, .. }) = *source else { return None };
        Some(if self.replica.owns_key(entry.generation) { entry } else { CipherMetadata::lost(0) })
    }

    /// Reads one run of blocks. If a client must wait for the device, the keystream is computed meanwhile.
    /// Returns that keystream, and the indices of the unreadable blocks.
    fn read_ciphertext(
        &self,
        first: BlockIndex,
        metadata: &[CipherMetadata],
        buffer: &mut [u8],
    ) -> Result<(Keystreams, FlakeSet)> {
        let mut keystreams = Keystreams::default();
        if self.options.may_block
            && self.options.is_foreground
            && metadata[0].supports_precomputation()
        {
            if self.device.read(first, buffer, IoOptions::NONBLOCKING).is_ok() {
                return Ok((keystreams, FlakeSet::NONE));
            }
            self.device.read_ahead(first.byte_range(metadata.len()));
            keystreams = self.keyring.precompute_read_keystream(metadata);
        }
        Ok((keystreams, self.device.read_blocks(first, buffer, self.options)?))
    }
}
