//! Test support: a medium with fault injection, and fixed keys and data.

use std::io;
use std::sync::{Arc, Mutex, MutexGuard};

use crate::layout::SECTOR_SIZE;
use crate::{AuthKey, Data, Medium, MonotonicCounter, Rpmb};

pub(crate) const KEY: AuthKey = [0x4b; 32];
pub(crate) const OTHER_KEY: AuthKey = [0x6f; 32];
/// Has the same volume prefix as [`KEY`].
pub(crate) const NEXT_KEY: AuthKey = *b"KKKKKKKKand then a new secret...";

/// Returns data that differs throughout for each `count`, and is all zeros for 0.
pub(crate) fn create_data(count: u64) -> Data {
    std::array::from_fn(|index| count.to_le_bytes()[index % 8])
}

pub(crate) fn read_state(counter: &mut impl MonotonicCounter) -> Option<(u64, Data)> {
    let state = counter.read(&KEY).unwrap()?;
    Some((state.count, *state.data))
}

/// A sync that fails after persisting only some of the sectors written before it.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Tear {
    /// The number of syncs that succeed first.
    pub(crate) after_syncs: usize,
    /// Bit `n` is set if the `n`th sector written is stored.
    pub(crate) stored: u16,
}

#[derive(Default)]
pub(crate) struct Disk {
    pub(crate) bytes: Vec<u8>,
    pub(crate) calls: Vec<&'static str>,
    pub(crate) tear: Option<Tear>,
    unsynced: Vec<(usize, Vec<u8>)>,
}

/// A shared handle to an in-memory [`Disk`].
#[derive(Clone, Default)]
pub(crate) struct MemoryMedium(Arc<Mutex<Disk>>);

impl MemoryMedium {
    pub(crate) fn with_contents(bytes: &[u8]) -> Self {
        let medium = Self::default();
        medium.disk().bytes = bytes.to_vec();
        medium
    }

    /// Creates a counter that was programmed with [`KEY`] and advanced `count` times.
    pub(crate) fn at_count(count: u64) -> Self {
        let medium = Self::default();
        let mut counter = medium.open_counter();
        counter.program(&KEY).unwrap();
        for expected in 0..count {
            counter.advance(&KEY, expected, &create_data(expected + 1)).unwrap();
        }
        medium
    }

    /// Creates a host and a device with no cached state, as after a restart.
    pub(crate) fn open_counter(&self) -> Rpmb<Self> {
        Rpmb::new(self.clone())
    }

    pub(crate) fn disk(&self) -> MutexGuard<'_, Disk> {
        self.0.lock().unwrap()
    }
}

impl Medium for MemoryMedium {
    fn read_durable(&mut self) -> io::Result<Vec<u8>> {
        let mut disk = self.disk();
        disk.calls.push("read");
        assert!(disk.unsynced.is_empty(), "a write was left unsynced");
        Ok(disk.bytes.clone())
    }

    fn write_at(&mut self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let mut disk = self.disk();
        disk.calls.push("write");
        let offsets = (offset as usize..).step_by(SECTOR_SIZE);
        let sectors = bytes.chunks(SECTOR_SIZE).map(<[u8]>::to_vec);
        disk.unsynced.extend(offsets.zip(sectors));
        Ok(())
    }

    fn sync(&mut self) -> io::Result<()> {
        let disk = &mut *self.disk();
        disk.calls.push("sync");
        let tear = disk.tear.take_if(|tear| tear.after_syncs == 0);
        if let Some(later) = &mut disk.tear {
            later.after_syncs -= 1;
        }
        for (index, (offset, sector)) in disk.unsynced.drain(..).enumerate() {
            if tear.is_none_or(|tear| tear.stored >> index & 1 == 1) {
                let end = offset + sector.len();
                disk.bytes.resize(disk.bytes.len().max(end), 0);
                disk.bytes[offset..end].copy_from_slice(&sector);
            }
        }
        tear.map_or(Ok(()), |_| Err(io::Error::other("simulated power cut")))
    }
}
