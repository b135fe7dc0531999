//! A simulated machine: an image, a counter and a fault injector.

use std::sync::Arc;

use sluicebox_counter::{MonotonicCounter, Rpmb};
use sluicebox_volume::{
    Access, Adoption, FormatOptions, Geometry, HeaderSigningKey, Image, Kdf, Result, UnlockedImage,
    Volume, format,
};

use crate::disk::Disk;
use crate::faults::FaultInjector;
use crate::platform::AuditedPlatform;

/// The passphrase of every simulated volume.
pub const PASSPHRASE: &[u8] = b"correct horse battery staple";

/// The simulated environment of one volume.
pub struct Machine {
    /// The disk that stores the image.
    pub image: Disk,
    /// The disk that stores the counter. Replacing it simulates moving the image to another host.
    pub counter: Disk,
    /// Injects faults into both disks.
    pub faults: Arc<FaultInjector>,
    /// Audits every encryption.
    pub platform: Arc<AuditedPlatform>,
    /// The capacity of the tree node cache, in bytes.
    pub cache_size: usize,
}

impl Machine {
    /// Creates a machine with empty disks.
    pub fn new(seed: u64) -> Self {
        let faults = Arc::<FaultInjector>::default();
        Self {
            image: Disk::new(faults.clone(), seed ^ 1 << 63),
            counter: Disk::new(faults.clone(), seed ^ 1 << 62),
            platform: Arc::new(AuditedPlatform::new(seed ^ 1 << 61)),
            faults,
            cache_size: 1 << 20,
        }
    }

    /// Creates a machine whose image is a backup destination. The image shares this machine's
    /// fault injector, and the platform is this machine's, so one keystream audit covers both.
    pub fn create_backup_machine(&self, seed: u64) -> Self {
        let (image, platform) = (Disk::new(self.faults.clone(), seed), self.platform.clone());
        Self { image, platform, ..Self::new(seed) }
    }

    /// The options for a volume of `size` bytes, with the cheapest key derivation.
    pub fn format_options(size: u64) -> FormatOptions {
        FormatOptions::new(
            HeaderSigningKey::random(&AuditedPlatform::new(0)),
            size,
            Kdf::new(32 << 10, 1).expect("32 KiB and 1 iteration are the minimum cost"),
        )
    }

    /// Formats the image, and returns the open volume.
    pub fn format(&self, options: &FormatOptions) -> Result<Volume> {
        format(
            Arc::new(self.image.clone()),
            self.open_counter(),
            self.platform.clone(),
            options,
            PASSPHRASE,
        )
    }

    /// Reads the header, and unlocks it with [`PASSPHRASE`].
    pub fn unlock(&self) -> Result<UnlockedImage> {
        let image = Image::read(Arc::new(self.image.clone()))?;
        Ok(image.unlock(PASSPHRASE, self.platform.clone())?.with_cache(self.cache_size))
    }

    /// Opens the volume with its counter.
    pub fn open(&self, access: Access) -> Result<Volume> {
        self.unlock()?.open(self.open_counter(), access)
    }

    /// Compares the image with the counter, as the first step of an adoption.
    pub fn examine(&self) -> Result<Adoption> {
        self.unlock()?.examine(Some(&mut *self.open_counter()))
    }

    /// Adopts the image, regardless of what [`examine`](Self::examine) reports.
    pub fn adopt(&self) -> Result<Volume> {
        self.examine()?.accept(self.open_counter(), None)
    }

    /// Opens an RPMB on the counter's disk.
    pub fn open_counter(&self) -> Box<dyn MonotonicCounter> {
        Box::new(Rpmb::new(self.counter.clone()))
    }

    /// Reads the image's layout from its header.
    pub fn read_geometry(&self) -> Result<Geometry> {
        Ok(Image::peek(Arc::new(self.image.clone()))?.geometry)
    }

    /// Cuts the power of both disks, and restarts the machine.
    pub fn cut_power(&self) {
        self.image.cut_power();
        self.counter.cut_power();
        self.faults.clear();
    }
}
