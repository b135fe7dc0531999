//! Switching a region's cipher, growing it, and adding and removing mirrors.
//!
//! Each is one header update, which takes the same time at any size. Background tasks do the rest.

use sluicebox_cipher::CipherId;
use sluicebox_engine::{Error, Result};
use sluicebox_format::geometry::check_size;
use sluicebox_format::header::layout::LayoutPlanner;
use sluicebox_format::header::region::{ConversionMode, MAX_LOOKAHEAD_NUGGETS, Mirror};
use sluicebox_format::header::{Header, MAX_SHARES};
use sluicebox_format::keys::secret::Key;

use super::Region;

fn set_cipher(
    header: &mut Header,
    position: usize,
    cipher: CipherId,
    convert: ConversionMode,
) -> Result<()> {
    let mut main = header.public.regions[position].main.clone();
    LayoutPlanner::new(header)?.set_cipher(&mut main, cipher)?;
    let revision = header.public.next_revision();
    let region = &mut header.public.regions[position];
    (region.main, region.convert, region.revision) = (main, convert, revision);
    Ok(())
}

impl Region {
    /// Encrypts new writes with `cipher`. `convert` says what happens to existing data.
    /// In a mirrored region this applies to the main replica.
    pub fn switch(&self, cipher: CipherId, convert: ConversionMode) -> Result<()> {
        if let ConversionMode::Reads { ahead } = convert
            && ahead > MAX_LOOKAHEAD_NUGGETS
        {
            return Err(Error::Invalid(format!(
                "at most {MAX_LOOKAHEAD_NUGGETS} nuggets are converted ahead of a read, not {ahead}"
            )));
        }
        self.context.update_region(self.id, |header, position| {
            set_cipher(header, position, cipher, convert)
        })
    }

    /// Makes the region and its mirror `size` bytes long. The new space reads as zeros, and every handle sees it at once.
    ///
    /// Nuggets outside every nugget map are empty, so only the header is written.
    pub fn grow(&self, size: u64) -> Result<()> {
        check_size(size)?;
        self.context.update_region(self.id, |header, position| {
            let mut region = header.public.regions[position].clone();
            if size < region.size {
                return Err(Error::Invalid(format!(
                    "the region {:?} has {} bytes already, and cannot shrink to {size}",
                    region.name, region.size
                )));
            }
            region.size = size;
            LayoutPlanner::new(header)?.extend_region(&mut region)?;
            header.public.regions[position] = region;
            Ok(())
        })
    }

    /// Converts the main replica to the cipher `strong`, and adds a mirror under `fast` that serves reads.
    /// A share of the mirror's key is stored only in the counter.
    pub fn add_mirror(&self, strong: CipherId, fast: CipherId) -> Result<()> {
        let platform = &**self.context.engine.platform();
        self.context.update_region(self.id, |header, position| {
            let region = header.public.regions[position].clone();
            if region.mirror.is_some() {
                return Err(Error::Exists(format!(
                    "the region {:?} has a mirror already",
                    region.name
                )));
            }
            if header.shares.len() == MAX_SHARES {
                return Err(Error::Invalid(format!(
                    "the counter has room for the keys of {MAX_SHARES} mirrors"
                )));
            }
            // Even if `strong` is its current cipher, the main replica may have flakes under earlier ones.
            set_cipher(header, position, strong, ConversionMode::All)?;
            let replica = LayoutPlanner::new(header)?.allocate_replica(
                region.nugget_count(),
                fast,
                platform,
            )?;
            let share = Key::random(platform);
            header.public.regions[position].mirror =
                Some(Mirror { replica, share_digest: share.digest(), is_built: false });
            header.shares.push(share);
            Ok(())
        })
    }

    /// Destroys the mirror's key. Reads and writes continue on the main replica.
    pub fn remove_mirror(&self) -> Result<()> {
        self.context.remove_mirrors(Some(self.id)).map(drop)
    }

    /// Destroys the region's keys, and with them its data. The first region cannot be removed.
    pub fn remove(&self) -> Result<()> {
        if self.context.engine.header().header.public.regions[0].id == self.id {
            return Err(Error::Invalid("the first region of a volume cannot be removed".into()));
        }
        self.context.update_region(self.id, |header, position| {
            header.remove_tenant_keyslots(self.id)?;
            header.release_mirror(position);
            let region = header.public.regions.remove(position);
            header.release_replica(&region.main);
            Ok(())
        })?;
        // The counter's previous state may still have the mirror's share.
        self.context.destroy_mirror_keys(|_| Ok(()))
    }
}
