//! Snapshots of a volume at each stage of its history, and of two related volumes.

use std::collections::BTreeMap;
use std::fs::{self, File};
use std::ops::Range;
use std::os::unix::fs::FileExt;
use std::path::PathBuf;

use sluicebox_test_support::{
    FLAKE_SIZE, NUGGET_SIZE, Sandbox, find_changed_blocks, generate_bytes,
};

use super::disk_format::{Disk, DiskFormat, IMAGE, Identity, KEY, Layout, REMOVED_KEY};
use super::probe::{Outcome, probe_disk};

/// Offsets in the disk. The first session writes three nuggets, and the second changes these.
pub const OVERWRITTEN_FLAKE: usize = 5 * FLAKE_SIZE;
pub const TRIMMED_FLAKE: usize = NUGGET_SIZE + 7 * FLAKE_SIZE;
pub const TRIMMED_NUGGET: usize = 2 * NUGGET_SIZE;
pub const UNWRITTEN_NUGGET: usize = 3 * NUGGET_SIZE;

/// An image and all default counters at one moment.
#[derive(PartialEq)]
pub struct Snapshot {
    pub image: Vec<u8>,
    pub counters: BTreeMap<PathBuf, Vec<u8>>,
}

impl Snapshot {
    pub fn take(sandbox: &Sandbox) -> Self {
        Self { image: sandbox.read_file(IMAGE), counters: sandbox.read_counters() }
    }

    /// Writes only the blocks that differ, which leaves the server little to sync.
    pub fn restore_image(&self, sandbox: &Sandbox) {
        let file = File::options().write(true).open(sandbox.path(IMAGE)).unwrap();
        file.set_len(self.image.len() as u64).unwrap();
        for block in find_changed_blocks(&sandbox.read_file(IMAGE), &self.image) {
            let start = block * FLAKE_SIZE;
            file.write_all_at(&self.image[start..][..FLAKE_SIZE], start as u64).unwrap();
        }
    }

    pub fn restore(&self, sandbox: &Sandbox) {
        self.restore_image(sandbox);
        for (path, counter) in &self.counters {
            fs::write(path, counter).unwrap();
        }
    }
}

pub struct History<'a> {
    pub disk_format: &'a dyn DiskFormat,
    pub sandbox: &'a Sandbox,
    pub layout: Layout,
    pub identity: Option<Identity>,
    /// From before the key removal.
    pub with_removed_key: Snapshot,
    /// From before the header's last change.
    pub with_old_header: Snapshot,
    /// After the first session.
    pub old: Snapshot,
    /// After the second session.
    pub current: Snapshot,
    /// A copy of `old` and its counter that had a second session of its own, with other data.
    pub clone: Snapshot,
    /// Another volume with the same passphrase and the same two sessions, with other data.
    /// Its counter stays in the state directory.
    pub other: Snapshot,
    pub other_identity: Option<Identity>,
    /// The plaintext of `current`.
    pub contents: Vec<u8>,
}

impl<'a> History<'a> {
    pub fn create(disk_format: &'a dyn DiskFormat, sandbox: &'a Sandbox) -> Self {
        let run_session = |action: &dyn Fn(&mut dyn Disk)| {
            let mut disk = disk_format.open(sandbox, KEY).unwrap();
            action(&mut *disk);
            disk.close();
            Snapshot::take(sandbox)
        };
        disk_format.format(sandbox, KEY);
        let layout = disk_format.get_layout(sandbox);
        run_session(&|disk| write_initial_data(disk, 10));
        let other = run_session(&|disk| write_changes(disk, 11));
        let other_identity = disk_format.get_identity(sandbox);

        sandbox.write_file(REMOVED_KEY, b"a removed key");
        disk_format.format(sandbox, REMOVED_KEY);
        let with_removed_key = Snapshot::take(sandbox);
        disk_format.replace_key(sandbox);
        let with_old_header = Snapshot::take(sandbox);
        disk_format.change_header(sandbox);

        let old = run_session(&|disk| write_initial_data(disk, 1));
        let clone = run_session(&|disk| write_changes(disk, 12));
        old.restore(sandbox);
        let current = run_session(&|disk| write_changes(disk, 2));

        let mut contents = generate_bytes(1, UNWRITTEN_NUGGET);
        contents[OVERWRITTEN_FLAKE..][..FLAKE_SIZE].copy_from_slice(&generate_bytes(2, FLAKE_SIZE));
        contents[TRIMMED_FLAKE..][..FLAKE_SIZE].fill(0);
        contents[TRIMMED_NUGGET..].fill(0);
        contents.extend(vec![0; NUGGET_SIZE]);
        Self {
            disk_format,
            sandbox,
            layout,
            identity: disk_format.get_identity(sandbox),
            with_removed_key,
            with_old_header,
            old,
            current,
            clone,
            other,
            other_identity,
            contents,
        }
    }

    /// Panics if the disk format has no counter.
    pub fn get_identity(&self) -> &Identity {
        self.identity.as_ref().expect("the disk format has no counter")
    }

    /// Asserts that the unmodified volume is readable, so that any other result is due to a mutation.
    pub fn assert_readable(&self) {
        let mut disk = self.disk_format.open(self.sandbox, KEY).unwrap();
        assert_eq!(probe_disk(&mut *disk, &self.contents), Outcome::CorrectData);
        disk.close();
    }

    /// Returns a range of keyslot bytes within `header`: bytes that change with the key, and only then.
    pub fn find_keyslot_range(&self, header: &Range<usize>) -> Range<usize> {
        const LENGTH: usize = 16;
        let [removed, earlier, current] =
            [&self.with_removed_key, &self.with_old_header, &self.current]
                .map(|snapshot| &snapshot.image);
        let mut candidates = header.clone().map(|start| start..start + LENGTH);
        let actual = candidates.find(|bytes| {
            let changed =
                bytes.clone().filter(|&offset| removed[offset] != current[offset]).count();
            changed > LENGTH * 3 / 4 && earlier[bytes.clone()] == current[bytes.clone()]
        });
        actual.expect("no range of the header changes only with the key")
    }
}

fn write_initial_data(disk: &mut dyn Disk, seed: u64) {
    // On LUKS, unwritten space does not read as zeros.
    disk.trim(UNWRITTEN_NUGGET, NUGGET_SIZE).unwrap();
    for (offset, nugget) in
        (0..).step_by(NUGGET_SIZE).zip(generate_bytes(seed, UNWRITTEN_NUGGET).chunks(NUGGET_SIZE))
    {
        disk.write_and_flush(offset, nugget).unwrap();
    }
}

fn write_changes(disk: &mut dyn Disk, seed: u64) {
    disk.write_and_flush(OVERWRITTEN_FLAKE, &generate_bytes(seed, FLAKE_SIZE)).unwrap();
    disk.trim(TRIMMED_FLAKE, FLAKE_SIZE).unwrap();
    disk.trim(TRIMMED_NUGGET, NUGGET_SIZE).unwrap();
}
