//! CBC-ESSIV: CBC within each sector, with an IV that is unpredictable without the key.

use aes::cipher::{BlockCipherEncrypt, BlockModeDecrypt, BlockModeEncrypt, InnerIvInit};
use aes::{Aes256, Block};

use super::{Aes, BlockLayout, KeyedMode, plain64};
use crate::Hash;

pub struct Essiv<C> {
    data: C,
    iv: Aes256,
}

impl<C: Aes> Essiv<C> {
    pub fn new(key: &[u8]) -> Self {
        Self { data: C::with_key(key), iv: Aes256::with_key(&Hash::Sha256.digest(&[key])) }
    }

    /// IV = AES-256_{SHA-256(key)}(sector number)
    fn compute_iv(&self, iv_sector: u64, block_index: usize) -> Block {
        let mut iv = plain64(BlockLayout::get_iv_sector(iv_sector, block_index));
        self.iv.encrypt_block(&mut iv);
        iv
    }
}

impl<C: Aes> KeyedMode for Essiv<C> {
    fn encrypt(&self, layout: BlockLayout, iv_sector: u64, blocks: &mut [Block]) {
        for (index, sector) in blocks.chunks_mut(layout.sector_blocks).enumerate() {
            let iv = self.compute_iv(iv_sector, index * layout.sector_blocks);
            cbc::Encryptor::inner_iv_init(&self.data, &iv).encrypt_blocks(sector);
        }
    }

    fn decrypt(&self, layout: BlockLayout, iv_sector: u64, blocks: &mut [Block]) {
        for (index, sector) in blocks.chunks_mut(layout.sector_blocks).enumerate() {
            let iv = self.compute_iv(iv_sector, index * layout.sector_blocks);
            let mut decryptor = cbc::Decryptor::inner_iv_init(&self.data, &iv);
            sector
                .chunks_mut(layout.blocks_per_call)
                .for_each(|blocks| decryptor.decrypt_blocks(blocks));
        }
    }
}
