//! XTS (IEEE 1619) over batches of sectors.
//!
//! The `xts-mode` crate calls AES on one block at a time, which is many times slower.

use aes::Block;

use super::{Aes, BLOCK_SIZE, BlockLayout, KeyedMode, plain64};
use crate::MAX_SECTOR_SIZE;

/// The number of blocks per batch. A batch and its tweaks fit in the L1 cache.
const BATCH_BLOCKS: usize = MAX_SECTOR_SIZE / BLOCK_SIZE;

pub struct Xts<C> {
    data: C,
    tweak: C,
}

impl<C: Aes> Xts<C> {
    pub fn new(key: &[u8]) -> Self {
        let (data, tweak) = key.split_at(key.len() / 2);
        Self { data: C::with_key(data), tweak: C::with_key(tweak) }
    }

    /// out_j = AES(in_j xor T_j) xor T_j, where T_j = AES_tweak(sector number) * x^j
    fn apply(
        &self,
        layout: BlockLayout,
        iv_sector: u64,
        blocks: &mut [Block],
        aes: impl Fn(&mut [Block]),
    ) {
        let mut tweaks = [Block::default(); BATCH_BLOCKS];
        for (index, batch) in blocks.chunks_mut(BATCH_BLOCKS).enumerate() {
            let sectors = tweaks[..batch.len()].chunks_mut(layout.sector_blocks);
            for (sector, tweaks) in sectors.enumerate() {
                let mut first = plain64(BlockLayout::get_iv_sector(
                    iv_sector,
                    index * BATCH_BLOCKS + sector * layout.sector_blocks,
                ));
                self.tweak.encrypt_block(&mut first);
                fill_with_doublings(tweaks, u128::from_le_bytes(first.0));
            }
            xor(batch, &tweaks);
            batch.chunks_mut(layout.blocks_per_call).for_each(&aes);
            xor(batch, &tweaks);
        }
    }
}

impl<C: Aes> KeyedMode for Xts<C> {
    fn encrypt(&self, layout: BlockLayout, iv_sector: u64, blocks: &mut [Block]) {
        self.apply(layout, iv_sector, blocks, |blocks| self.data.encrypt_blocks(blocks));
    }

    fn decrypt(&self, layout: BlockLayout, iv_sector: u64, blocks: &mut [Block]) {
        self.apply(layout, iv_sector, blocks, |blocks| self.data.decrypt_blocks(blocks));
    }
}

/// Each tweak is x times the one before, modulo x^128 + x^7 + x^2 + x + 1.
fn fill_with_doublings(tweaks: &mut [Block], mut value: u128) {
    for tweak in tweaks {
        tweak.0 = value.to_le_bytes();
        value = (value << 1) ^ ((value.cast_signed() >> 127).cast_unsigned() & 0x87);
    }
}

fn xor(blocks: &mut [Block], tweaks: &[Block]) {
    let tweaks = Block::slice_as_flattened(tweaks);
    for (byte, tweak) in Block::slice_as_flattened_mut(blocks).iter_mut().zip(tweaks) {
        *byte ^= tweak;
    }
}
