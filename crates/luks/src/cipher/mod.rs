//! The encryption of sectors, for the data and for keyslots.

mod essiv;
mod xts;

use aes::cipher::consts::U16;
use aes::cipher::{BlockCipherDecrypt, BlockCipherEncrypt, BlockSizeUser, KeyInit};
use aes::{Aes128, Aes192, Aes256, Block};
use sluicebox_cipher::{KeyLock, run_on_locked_stack};

use crate::{Error, MAX_SECTOR_SIZE, Result, SECTOR_UNIT};
use essiv::Essiv;
use xts::Xts;

const BLOCK_SIZE: usize = size_of::<Block>();

/// An AES mode for sector encryption.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Mode {
    /// `aes-xts-plain64`.
    Xts,
    /// `aes-cbc-essiv:sha256`.
    Essiv,
}

impl Mode {
    pub(crate) fn from_name(name: &str) -> Result<Self> {
        let kind = if Self::is_null(name) { "the null cipher" } else { "the cipher" };
        let found = [Self::Xts, Self::Essiv].into_iter().find(|mode| mode.name() == name);
        found.ok_or_else(|| Error::unsupported(kind, name))
    }

    pub(crate) fn is_null(name: &str) -> bool {
        name.contains("null")
    }

    /// The name in a LUKS header.
    pub fn name(self) -> &'static str {
        match self {
            Self::Xts => "aes-xts-plain64",
            Self::Essiv => "aes-cbc-essiv:sha256",
        }
    }

    pub(crate) fn check_key_size(self, bytes: u32) -> Result<usize> {
        match (self, bytes) {
            (Self::Xts, 32 | 48 | 64) | (Self::Essiv, 16 | 24 | 32) => Ok(bytes as usize),
            _ => Err(Error::Unsupported(format!(
                "{} with a key of {} bits",
                self.name(),
                u64::from(bytes) * 8
            ))),
        }
    }

    /// `key` has a size that [`check_key_size`](Self::check_key_size) accepts.
    fn create_cipher(self, key: &[u8]) -> Box<dyn KeyedMode> {
        match (self, key.len()) {
            (Self::Xts, 32) => Box::new(Xts::<Aes128>::new(key)),
            (Self::Xts, 48) => Box::new(Xts::<Aes192>::new(key)),
            (Self::Xts, _) => Box::new(Xts::<Aes256>::new(key)),
            (Self::Essiv, 16) => Box::new(Essiv::<Aes128>::new(key)),
            (Self::Essiv, 24) => Box::new(Essiv::<Aes192>::new(key)),
            (Self::Essiv, _) => Box::new(Essiv::<Aes256>::new(key)),
        }
    }
}

/// AES with a key of any size.
trait Aes:
    BlockSizeUser<BlockSize = U16> + BlockCipherEncrypt + BlockCipherDecrypt + KeyInit + Send + Sync
{
    fn with_key(key: &[u8]) -> Self {
        Self::new_from_slice(key).expect("the key size matches the AES variant")
    }
}

impl Aes for Aes128 {}
impl Aes for Aes192 {}
impl Aes for Aes256 {}

/// A mode with its key schedule. `iv_sector` is the IV number of the first sector, in units of 512
/// bytes.
trait KeyedMode: Send + Sync {
    fn encrypt(&self, layout: BlockLayout, iv_sector: u64, blocks: &mut [Block]);
    fn decrypt(&self, layout: BlockLayout, iv_sector: u64, blocks: &mut [Block]);
}

/// How a buffer of AES blocks is divided.
#[derive(Clone, Copy)]
struct BlockLayout {
    /// The number of AES blocks per sector.
    sector_blocks: usize,
    /// The maximum number of blocks per AES call. With 1, the `aes` crate uses no vector
    /// instructions.
    blocks_per_call: usize,
}

impl BlockLayout {
    /// Returns the IV number of the block at `index`, given the number `iv_sector` of block 0.
    fn get_iv_sector(iv_sector: u64, index: usize) -> u64 {
        iv_sector.wrapping_add((index * BLOCK_SIZE) as u64 / SECTOR_UNIT)
    }
}

/// The `plain64` IV: `iv_sector` in little-endian order, padded with zeros.
fn plain64(iv_sector: u64) -> Block {
    u128::from(iv_sector).to_le_bytes().into()
}

/// Encrypts and decrypts whole sectors in place.
pub struct SectorCipher {
    // Declared first, so that the pages are unlocked before they are freed.
    _lock: KeyLock,
    keyed: Box<dyn KeyedMode>,
    layout: BlockLayout,
}

impl SectorCipher {
    pub fn new(mode: Mode, key: &[u8], sector_size: usize) -> Self {
        run_on_locked_stack(|| {
            let keyed = mode.create_cipher(key);
            let layout = select_block_layout(&*keyed, sector_size / BLOCK_SIZE);
            Self { _lock: KeyLock::new(&*keyed), keyed, layout }
        })
    }

    pub fn encrypt(&self, iv_sector: u64, sectors: &mut [u8]) {
        run_on_locked_stack(|| {
            self.keyed.encrypt(self.layout, iv_sector, self.split_into_blocks(sectors))
        });
    }

    pub fn decrypt(&self, iv_sector: u64, sectors: &mut [u8]) {
        run_on_locked_stack(|| {
            self.keyed.decrypt(self.layout, iv_sector, self.split_into_blocks(sectors))
        });
    }

    fn split_into_blocks<'a>(&self, sectors: &'a mut [u8]) -> &'a mut [Block] {
        assert!(
            sectors.len().is_multiple_of(self.layout.sector_blocks * BLOCK_SIZE),
            "the buffer must hold whole sectors"
        );
        Block::slice_as_chunks_mut(sectors).0
    }
}

/// Returns the vectorized layout if it gives the same output as the scalar one.
///
/// A CPU can advertise vector instructions that it implements incorrectly, as QEMU 7.2 does VAES,
/// and LUKS has no tag that would detect it. The scalar code is known to be correct once a keyslot
/// opens.
fn select_block_layout(keyed: &dyn KeyedMode, sector_blocks: usize) -> BlockLayout {
    let [vectorized, scalar] =
        [usize::MAX, 1].map(|blocks_per_call| BlockLayout { sector_blocks, blocks_per_call });
    let compute_output = |layout| {
        let mut sealed =
            Vec::from_iter((0..(2 * MAX_SECTOR_SIZE / BLOCK_SIZE) as u64).map(plain64));
        let mut opened = sealed.clone();
        keyed.encrypt(layout, 1, &mut sealed);
        keyed.decrypt(layout, 1, &mut opened);
        (sealed, opened)
    };
    if compute_output(vectorized) == compute_output(scalar) {
        return vectorized;
    }
    tracing::debug!("vector AES fails its self-test on this CPU; using scalar AES");
    scalar
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A cipher that is wrong in one direction, and only when it processes several blocks per call.
    struct FaultyCipher {
        is_encryption_faulty: bool,
    }

    impl KeyedMode for FaultyCipher {
        fn encrypt(&self, layout: BlockLayout, _: u64, blocks: &mut [Block]) {
            blocks[1][0] ^= u8::from(self.is_encryption_faulty && layout.blocks_per_call > 1);
        }

        fn decrypt(&self, layout: BlockLayout, _: u64, blocks: &mut [Block]) {
            blocks[1][0] ^= u8::from(!self.is_encryption_faulty && layout.blocks_per_call > 1);
        }
    }

    #[test]
    fn vector_instructions_are_used_only_if_they_pass_the_self_test() {
        for is_encryption_faulty in [true, false] {
            assert_eq!(
                select_block_layout(&FaultyCipher { is_encryption_faulty }, 32).blocks_per_call,
                1
            );
        }
        for (mode, size) in [(Mode::Xts, 64), (Mode::Essiv, 32)] {
            assert!(SectorCipher::new(mode, &vec![7; size], 512).layout.blocks_per_call > 1);
        }
    }

    #[test]
    fn batched_xts_matches_the_xts_mode_crate_for_every_key_and_sector_size() {
        assert_matches_reference::<Aes128>();
        assert_matches_reference::<Aes192>();
        assert_matches_reference::<Aes256>();
    }

    fn assert_matches_reference<C: Aes>() {
        let key = Vec::from_iter(0..2 * C::key_size() as u8);
        let (data, tweak) = key.split_at(C::key_size());
        let reference = xts_mode::Xts128::new(C::with_key(data), C::with_key(tweak));
        for sector in [512, 1024, 2048, 4096] {
            for first in [0, u64::from(u32::MAX) - 7, u64::MAX - 7] {
                let plain = Vec::from_iter((0..=250).cycle().take(37 * sector));
                let mut expected = plain.clone();
                for (index, text) in expected.chunks_mut(sector).enumerate() {
                    let iv_sector = first.wrapping_add((index * sector / 512) as u64);
                    reference.encrypt_sector(text, xts_mode::get_tweak_default(iv_sector.into()));
                }
                let (cipher, mut text) =
                    (SectorCipher::new(Mode::Xts, &key, sector), plain.clone());
                cipher.encrypt(first, &mut text);
                assert!(text == expected, "{sector} at {first}");
                cipher.decrypt(first, &mut text);
                assert!(text == plain, "{sector} at {first}");
            }
        }
    }
}
