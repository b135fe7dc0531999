//! Recovers the volume key from a passphrase and the keyslots.

use std::sync::Arc;

use sluicebox_block::Storage;
use sluicebox_cipher::Secret;

use crate::cipher::SectorCipher;
use crate::header::KeyMaterial;
use crate::{Error, Header, Result, SECTOR_UNIT, Volume};

/// The resource limits for trying one passphrase. They bound the cost of a malicious header.
#[derive(Clone, Copy, Debug)]
pub struct Budget {
    /// The memory in bytes that the process may use.
    pub memory: u64,
    /// The total for all keyslots: the bytes that Argon2 processes, plus 1024 for each HMAC of
    /// PBKDF2.
    pub work: u64,
}

impl Budget {
    /// Allows enough work for 32 keyslots at cryptsetup's default cost on a fast machine.
    pub fn new(memory: u64) -> Self {
        Self { memory, work: 512 << 30 }
    }
}

impl Header {
    /// Opens the data in `image`. `detached` is the storage of a detached header.
    pub fn unlock(
        &self,
        image: Arc<dyn Storage>,
        detached: Option<&dyn Storage>,
        passphrase: &[u8],
        budget: Budget,
        writable: bool,
    ) -> Result<Volume> {
        let data = self.data(image.length()?, detached.is_none())?;
        let key = self.recover_volume_key(detached.unwrap_or(&*image), passphrase, budget)?;
        Ok(Volume::new(image, data, &self.segment, &key, writable))
    }

    /// Returns `WrongKey` only if at least one keyslot was tried, and none was skipped for lack of
    /// memory or threads.
    fn recover_volume_key(
        &self,
        storage: &dyn Storage,
        passphrase: &[u8],
        mut budget: Budget,
    ) -> Result<Secret> {
        let (mut skipped, mut has_mismatch) = (Vec::new(), false);
        for slot in &self.keyslots {
            let key_material = slot.key_material.clone();
            match key_material
                .and_then(|slot| self.try_keyslot(&slot, storage, passphrase, &mut budget))
            {
                Ok(key) => return Ok(key),
                Err(Error::WrongKey) => has_mismatch = true,
                Err(error) => skipped.push((slot.number, error)),
            }
        }
        let mut errors = skipped.iter().map(|(_, error)| error);
        if let Some(error) =
            errors.clone().find(|it| matches!(it, Error::OutOfMemory { .. } | Error::NoThread(_)))
        {
            return Err(error.clone());
        }
        if !has_mismatch {
            return Err(errors.next().cloned().unwrap_or(Error::NoKeyslot));
        }
        for (number, error) in skipped {
            tracing::warn!("keyslot {number} was not tried: {error}");
        }
        Err(Error::WrongKey)
    }

    fn try_keyslot(
        &self,
        slot: &KeyMaterial,
        storage: &dyn Storage,
        passphrase: &[u8],
        budget: &mut Budget,
    ) -> Result<Secret> {
        let work =
            slot.derivation.estimate_work().saturating_add(self.digest.derivation.estimate_work());
        budget.work = budget.work.checked_sub(work).ok_or_else(|| {
            let [slot, digest] = [&slot.derivation, &self.digest.derivation].map(|it| it.kdf);
            Error::Unsupported(format!(
                "a cost past the limit ({} iterations of {}, and {} for the key's digest)",
                slot.iterations(),
                slot.name(),
                digest.iterations()
            ))
        })?;
        let area = slot.area();
        let mut stripes = Secret::zeroed((area.end - area.start) as usize);
        storage.read(area.start, &mut stripes)?;
        let slot_key = slot.derivation.derive(passphrase, budget.memory)?;
        SectorCipher::new(slot.mode, &slot_key, SECTOR_UNIT as usize).decrypt(0, &mut stripes);
        let key = merge_stripes(slot, &stripes);
        let digest = self.digest.derivation.derive(&key, budget.memory)?;
        if *digest == *self.digest.value { Ok(key) } else { Err(Error::WrongKey) }
    }
}

/// Reverses the anti-forensic splitter: key = diffuse(... diffuse(diffuse(s_1) xor s_2) ...) xor
/// s_n
fn merge_stripes(slot: &KeyMaterial, stripes: &[u8]) -> Secret {
    let mut key = Secret::zeroed(slot.key_size);
    for (number, stripe) in (1..=slot.stripes).zip(stripes.chunks(slot.key_size)) {
        key.iter_mut().zip(stripe).for_each(|(byte, other)| *byte ^= other);
        if number < slot.stripes {
            // diffuse: chunk_i = H(i || chunk_i), truncated to the chunk's length
            for (index, chunk) in (0_u32..).zip(key.chunks_mut(slot.hash.size())) {
                let digest = slot.hash.digest(&[&index.to_be_bytes(), chunk]);
                chunk.copy_from_slice(&digest[..chunk.len()]);
            }
        }
    }
    key
}
