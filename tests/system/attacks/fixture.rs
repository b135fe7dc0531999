//! Runs one attack, and provides the image operations that the mutations use.

use std::fs::File;
use std::ops::Range;
use std::os::unix::fs::FileExt;

use rustix::fs::{FallocateFlags, fallocate};
use sluicebox_test_support::{FLAKE_SIZE, find_changed_blocks, generate_bytes};

use super::Timing;
use super::catalogue::{Attack, Precondition};
use super::disk_format::{IMAGE, Identity, KEY, Layout, REMOVED_KEY, get_block_range};
use super::history::{History, OVERWRITTEN_FLAKE, Snapshot};
use super::probe::{Outcome, probe_disk};
use super::sluicebox::Sluicebox;

pub struct AttackFixture<'a> {
    pub history: &'a History<'a>,
    pub layout: &'a Layout,
    /// After the first of the two flushes of [`Precondition::AfterTwoFlushes`].
    first_flush_snapshot: Option<Snapshot>,
}

/// Returns the table cell for `attack` at `timing`, or `None` if it does not apply to the disk format.
pub fn run_attack(history: &History<'_>, attack: &Attack, timing: Timing) -> Option<String> {
    let History { disk_format, sandbox, layout, current, .. } = history;
    (attack.is_applicable)(history).then_some(())?;
    current.restore(sandbox);
    let mut fixture = AttackFixture { history, layout, first_flush_snapshot: None };
    let mut contents = history.contents.clone();

    let is_flushing = attack.precondition == Precondition::AfterTwoFlushes;
    let mut served =
        (is_flushing || timing == Timing::Serving).then(|| disk_format.open(sandbox, KEY).unwrap());
    if let Some(disk) = served.as_mut().filter(|_| is_flushing) {
        let latest = generate_bytes(4, FLAKE_SIZE);
        disk.write_and_flush(OVERWRITTEN_FLAKE, &generate_bytes(3, FLAKE_SIZE)).unwrap();
        fixture.first_flush_snapshot = Some(Snapshot::take(sandbox));
        disk.write_and_flush(OVERWRITTEN_FLAKE, &latest).unwrap();
        contents[get_block_range(OVERWRITTEN_FLAKE)].copy_from_slice(&latest);
    }
    if let Some(disk) = served.take_if(|_| timing == Timing::Offline) {
        disk.kill();
    }

    let before = Snapshot::take(sandbox);
    (attack.mutate)(&fixture);
    assert!(Snapshot::take(sandbox) != before, "`{}` changed nothing", attack.name);

    let probe_at_next_open = || fixture.open_and_probe(attack.precondition, &contents);
    let Some(mut disk) = served else { return Some(probe_at_next_open().to_string()) };
    let while_serving = probe_disk(&mut *disk, &contents);
    disk.close();
    // Closing writes a checkpoint, which must not authenticate modified data.
    Some(match (while_serving != Outcome::WrongData).then(probe_at_next_open) {
        Some(after_reopen) if after_reopen != while_serving => {
            format!("{while_serving}, then {after_reopen}")
        }
        _ => while_serving.to_string(),
    })
}

impl AttackFixture<'_> {
    fn open_and_probe(&self, precondition: Precondition, contents: &[u8]) -> Outcome {
        let History { disk_format, sandbox, .. } = self.history;
        let key = if precondition == Precondition::WithRemovedKey { REMOVED_KEY } else { KEY };
        let open_with = |option: &str, value: &str| {
            Sluicebox::open_with_options(sandbox, &format!("$open {option} {value}"))
        };
        let opened = match precondition {
            Precondition::WithCounterOption => {
                open_with("--counter", &self.history.get_identity().counter_path)
            }
            Precondition::WithUuidOption => open_with("--uuid", &self.history.get_identity().uuid),
            _ => disk_format.open(sandbox, key),
        };
        let mut disk = match opened {
            Ok(disk) => disk,
            Err(status) => return Outcome::Rejected(status),
        };
        let outcome =
            if key == KEY { probe_disk(&mut *disk, contents) } else { Outcome::RemovedKeyWorks };
        disk.close();
        outcome
    }

    pub fn get_first_flush_snapshot(&self) -> &Snapshot {
        self.first_flush_snapshot.as_ref().expect("the precondition is not AfterTwoFlushes")
    }

    /// Returns the offsets of the blocks of `area` that the last flush wrote.
    pub fn find_last_flushed_blocks(&self, area: Range<usize>) -> Vec<usize> {
        let blocks = find_changed_blocks(
            &self.get_first_flush_snapshot().image[area.clone()],
            &self.read(&area),
        );
        assert!(!blocks.is_empty(), "the last flush wrote nothing in {area:?}");
        blocks.into_iter().map(|index| area.start + index * FLAKE_SIZE).collect()
    }

    fn open_image(&self) -> File {
        File::options().read(true).write(true).open(self.history.sandbox.path(IMAGE)).unwrap()
    }

    pub fn read(&self, range: &Range<usize>) -> Vec<u8> {
        let mut bytes = vec![0; range.len()];
        self.open_image().read_exact_at(&mut bytes, range.start as u64).unwrap();
        bytes
    }

    pub fn write(&self, offset: usize, bytes: &[u8]) {
        self.open_image().write_all_at(bytes, offset as u64).unwrap();
    }

    pub fn edit_range(&self, range: &Range<usize>, change: impl FnOnce(&mut [u8])) {
        let mut bytes = self.read(range);
        change(&mut bytes);
        self.write(range.start, &bytes);
    }

    /// Edits each copy of the header, and recomputes its checksum.
    pub fn edit_headers(&self, change: impl Fn(&Range<usize>, &mut [u8])) {
        for header in &self.layout.headers {
            self.edit_range(header, |copy| {
                change(header, copy);
                self.history.disk_format.update_checksum(self.history.sandbox, copy);
            });
        }
    }

    /// Flips a byte of each structure that begins at one of `starts`.
    pub fn flip_bytes(&self, starts: impl IntoIterator<Item = usize>) {
        // Within the smallest header, and within the tag of a leaf's second flake.
        const BYTE_OFFSET: usize = 41;
        starts
            .into_iter()
            .for_each(|start| self.history.sandbox.flip_byte(IMAGE, start + BYTE_OFFSET));
    }

    pub fn swap_ranges(&self, left: Range<usize>, right: Range<usize>) {
        let left_bytes = self.read(&left);
        self.write(left.start, &self.read(&right));
        self.write(right.start, &left_bytes);
    }

    /// Copies `range` from the image of `from` to the same offset of the current image.
    pub fn copy_from_snapshot(&self, from: &Snapshot, range: Range<usize>) {
        self.write(range.start, &from.image[range]);
    }

    /// Restores `length` bytes at `offset` of the disk from the first session's snapshot, and writes
    /// that snapshot's leaf to each of the leaf's slots.
    pub fn replay_with_leaf(&self, offset: usize, length: usize) {
        let (old, leaves) = (&self.history.old, self.layout.get_leaf_ranges(offset));
        self.copy_from_snapshot(old, self.layout.get_data_range(offset, length));
        leaves.iter().for_each(|leaf| self.write(leaf.start, &old.image[leaves[0].clone()]));
    }

    pub fn punch_hole(&self, range: Range<usize>) {
        let flags = FallocateFlags::PUNCH_HOLE | FallocateFlags::KEEP_SIZE;
        fallocate(self.open_image(), flags, range.start as u64, range.len() as u64).unwrap();
    }

    pub fn truncate(&self, length: usize) {
        self.open_image().set_len(length as u64).unwrap();
    }

    pub fn get_counter_path(&self) -> &str {
        &self.history.get_identity().counter_path
    }

    /// Overwrites the counter with its own contents in `snapshot`.
    pub fn restore_counter(&self, snapshot: &Snapshot) {
        self.overwrite_counter(snapshot, self.history.get_identity());
    }

    /// Overwrites the counter with that of `volume` in `snapshot`. The write is in place, so that
    /// a running server has the new contents too.
    pub fn overwrite_counter(&self, snapshot: &Snapshot, volume: &Identity) {
        let sandbox = self.history.sandbox;
        sandbox.write_file(
            self.get_counter_path(),
            &snapshot.counters[&sandbox.path(&volume.counter_path)],
        );
    }
}
