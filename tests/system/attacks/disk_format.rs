//! The operations that the attacks need from an encrypted disk format.

use std::io;
use std::ops::Range;

use sluicebox_test_support::{FLAKE_SIZE, NUGGET_SIZE, Sandbox};

pub const DISK_SIZE: usize = 4 * NUGGET_SIZE;

/// Files in the sandbox.
pub const IMAGE: &str = "disk.img";
pub const KEY: &str = "key";
pub const REMOVED_KEY: &str = "removed-key";

pub trait DiskFormat {
    /// Makes a new volume of at least [`DISK_SIZE`], which only `key` opens.
    fn format(&self, sandbox: &Sandbox, key: &str);

    /// Makes [`KEY`] open the volume, and [`REMOVED_KEY`] no longer.
    fn replace_key(&self, sandbox: &Sandbox);

    /// Causes a header update that keeps the keyslots.
    fn change_header(&self, sandbox: &Sandbox);

    /// Starts serving the volume, or returns the exit status if it does not open.
    fn open<'a>(&self, sandbox: &'a Sandbox, key: &str) -> Result<Box<dyn Disk + 'a>, i32>;

    /// Returns the identity of the volume in [`IMAGE`], or `None` if the format has no counter.
    fn get_identity(&self, _sandbox: &Sandbox) -> Option<Identity> {
        None
    }

    /// Returns the layout of an image whose nuggets are first written in order. May overwrite data.
    fn get_layout(&self, sandbox: &Sandbox) -> Layout;

    /// Changes the cipher name in `copy`, which is one copy of the header.
    fn relabel_cipher(&self, sandbox: &Sandbox, copy: &mut [u8]);

    fn update_checksum(&self, sandbox: &Sandbox, copy: &mut [u8]);
}

/// What distinguishes a Sluicebox volume from another one at the same path.
pub struct Identity {
    pub uuid: String,
    /// The default counter, relative to the sandbox.
    pub counter_path: String,
}

/// A volume that is being served.
pub trait Disk {
    fn read(&mut self, offset: usize, length: usize) -> io::Result<Vec<u8>>;

    /// Writes and flushes.
    fn write_and_flush(&mut self, offset: usize, bytes: &[u8]) -> io::Result<()>;

    /// Trims and flushes. The default writes zeros, because neither LUKS server supports trim.
    fn trim(&mut self, offset: usize, length: usize) -> io::Result<()> {
        self.write_and_flush(offset, &vec![0; length])
    }

    fn close(self: Box<Self>);

    /// Stops without a clean shutdown, if the server supports that.
    fn kill(self: Box<Self>) {
        self.close();
    }
}

/// Offsets and ranges in an image. A structure that the format lacks is empty or `None`.
#[derive(Default)]
pub struct Layout {
    /// Each copy of the header.
    pub headers: Vec<Range<usize>>,
    /// The end of all headers and keyslots.
    pub headers_end: usize,
    pub journal: Option<Range<usize>>,
    /// The part of the journal that holds commit records.
    pub records: Option<Range<usize>>,
    /// The tree's inner nodes: two slots of first copies, then two slots of second copies.
    pub nodes: Option<Range<usize>>,
    /// The offset of each slot of the first nugget's tag block. The other nuggets' blocks follow it.
    pub leaf_slots: Vec<usize>,
    /// The offset of the disk's contiguous data.
    pub data: usize,
}

impl Layout {
    /// Returns the range of the image that stores `length` bytes at `offset` of the disk.
    pub fn get_data_range(&self, offset: usize, length: usize) -> Range<usize> {
        self.data + offset..self.data + offset + length
    }

    /// Returns the slots of the leaf that covers `offset` of the disk. The first write uses slot 0.
    pub fn get_leaf_ranges(&self, offset: usize) -> Vec<Range<usize>> {
        self.leaf_slots
            .iter()
            .map(|slot| get_block_range(slot + offset / NUGGET_SIZE * FLAKE_SIZE))
            .collect()
    }
}

pub fn get_block_range(start: usize) -> Range<usize> {
    start..start + FLAKE_SIZE
}
