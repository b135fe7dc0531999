//! Space accounting for the journal's rings, and the scheduling of commits and checkpoints.
//!
//! A change is admitted only if its record fits with enough pairs left for the checkpoints that empty
//! the ring, so a commit never waits for space. During a checkpoint, writers are admitted in
//! proportion to its progress, so they slow down gradually instead of stopping at a full ring.

use std::collections::BTreeSet;
use std::ops::Range;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;
use std::time::{Duration, Instant};

use parking_lot::{Condvar, Mutex};
use sluicebox_format::geometry::JournalConfig;
use sluicebox_format::record::RECORD_FIXED_SIZE;
use sluicebox_format::units::NUGGET_FLAKES;

use super::ring::count_pairs;
use crate::error::Result;
use crate::maintenance::MaintenanceTask;

/// Pairs reserved for records without changes: two checkpoints, a close, and one spare.
const RESERVED_PAIRS: u64 = 4;
/// Changes that a checkpoint defers may use `1 / DEFERRAL_DIVISOR` of each ring.
const DEFERRAL_DIVISOR: u32 = 16;
/// The number of changed nuggets at which the active layer counts as full.
const MAX_LAYER_NUGGETS: usize = 16384;
/// The fill ratio of the active layer at which a checkpoint is due.
const CHECKPOINT_FILL_RATIO: f64 = 0.45;
/// The excess fill ratios above which writes are delayed, and above which they are not admitted.
const THROTTLE_EXCESS_RATIO: f64 = 0.02;
const MAX_EXCESS_RATIO: f64 = 0.1;
/// The write delay at those two ratios. It grows exponentially in between, to suit any queue depth.
const WRITE_DELAY_MICROS: [f64; 2] = [30.0, 10_000.0];
/// A commit is due at this many written flakes, at this record size, or this long after a change.
/// The limits are low because flushes and header updates wait for the running commit.
const COMMIT_FLAKES: usize = 1024;
const COMMIT_RECORD_BYTES: usize = 1 << 20;
const COMMIT_DELAY: Duration = Duration::from_secs(3);
/// How often the maintenance thread polls an active volume, so that most writes need not wake it.
const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// A position in each ring. Positions only increase; the slot is the position modulo the ring's size.
#[derive(Clone, Copy)]
pub struct JournalPosition {
    pub records: u64,
    pub data: u64,
}

/// The journal resources that some changes need.
#[derive(Default)]
pub struct JournalCost {
    pub record_bytes: usize,
    /// Flakes written, to the data ring or to an extent.
    pub written_flakes: usize,
    /// Blocks of the data ring.
    pub data_blocks: usize,
    /// Nuggets that are new to the active layer.
    pub new_nuggets: usize,
}

/// Reserved positions in the data ring. They are consecutive, except that they skip retained blocks.
#[derive(Default)]
pub struct DataReservation {
    start: u64,
    /// In ascending order.
    skipped: Vec<u64>,
}

impl DataReservation {
    /// Returns the ring position of the reservation's block number `index`.
    pub fn get_position(&self, index: usize) -> u64 {
        let skip = |position, &skipped| position + u64::from(skipped <= position);
        self.skipped.iter().fold(self.start + index as u64, skip)
    }
}

/// What the maintenance thread is doing.
#[derive(PartialEq)]
enum WorkerState {
    Running,
    /// Wakes by itself after `POLL_INTERVAL`.
    TimedWait,
    /// Waits for a notification.
    Parked,
    Stopped,
}

struct CheckpointProgress {
    /// The fraction of the frozen nuggets that are written back.
    done_ratio: f64,
    /// The active layer's intended fill ratio at the end. The frozen layer occupies the rest of the rings.
    target_fill_ratio: f64,
}

struct SpaceState {
    config: JournalConfig,
    head: JournalPosition,
    tail: JournalPosition,
    layer_start: JournalPosition,
    layer_nuggets: usize,
    transaction_record_bytes: usize,
    transaction_flakes: usize,
    /// When the open transaction got its first change.
    dirty_since: Option<Instant>,
    checkpoint: Option<CheckpointProgress>,
    /// Slots of the data ring that must not be overwritten.
    retained_blocks: BTreeSet<u64>,
    worker: WorkerState,
}

impl SpaceState {
    /// The largest fraction that the active layer uses of the record ring, the data ring or the nugget limit.
    fn fill_ratio(&self) -> f64 {
        let pairs = self.head.records - self.layer_start.records
            + count_pairs(self.transaction_record_bytes);
        (pairs as f64 / f64::from(self.config.record_pairs))
            .max(
                (self.head.data - self.layer_start.data) as f64
                    / f64::from(self.config.data_blocks),
            )
            .max(self.layer_nuggets as f64 / MAX_LAYER_NUGGETS as f64)
    }

    /// How far the fill ratio exceeds what the checkpoint's progress allows.
    fn excess_fill_ratio(&self) -> f64 {
        let allowed =
            |progress: &CheckpointProgress| progress.target_fill_ratio * progress.done_ratio;
        self.fill_ratio() - self.checkpoint.as_ref().map_or(CHECKPOINT_FILL_RATIO, allowed)
    }

    fn write_delay_micros(&self) -> u32 {
        let exponent = (self.excess_fill_ratio() - THROTTLE_EXCESS_RATIO)
            / (MAX_EXCESS_RATIO - THROTTLE_EXCESS_RATIO);
        let [min, max] = WRITE_DELAY_MICROS;
        if exponent > 0.0 { (min * (max / min).powf(exponent.min(1.0))) as u32 } else { 0 }
    }

    fn has_unreserved_pairs(&self, pairs: u64) -> bool {
        pairs + RESERVED_PAIRS + self.count_deferral_pairs() <= self.count_free_pairs()
    }

    fn count_free_pairs(&self) -> u64 {
        u64::from(self.config.record_pairs) - (self.head.records - self.tail.records)
    }

    fn count_deferral_pairs(&self) -> u64 {
        (self.config.record_pairs / DEFERRAL_DIVISOR).into()
    }

    /// Returns the next `count` usable positions from the head on, and the position after them.
    fn find_data_positions(&self, count: usize) -> (DataReservation, u64) {
        let mut reservation = DataReservation { start: self.head.data, skipped: Vec::new() };
        let mut end = reservation.start + count as u64;
        let mut position = if self.retained_blocks.is_empty() { end } else { reservation.start };
        while position < end {
            if self.retained_blocks.contains(&(position % u64::from(self.config.data_blocks))) {
                reservation.skipped.push(position);
                end += 1;
            }
            position += 1;
        }
        (reservation, end)
    }

    fn add_cost(&mut self, cost: &JournalCost) {
        self.transaction_record_bytes += cost.record_bytes;
        self.transaction_flakes += cost.written_flakes;
        self.layer_nuggets += cost.new_nuggets;
    }

    /// Returns the task that is due because of a size threshold. It ignores `COMMIT_DELAY`.
    fn find_due_task(&self) -> Option<MaintenanceTask> {
        // A sequential writer continues in the other spare extents while a quarter is being committed.
        let spare_flakes = self.config.spare_extents as usize * NUGGET_FLAKES;
        if self.transaction_flakes >= (spare_flakes / 4).min(COMMIT_FLAKES)
            || self.transaction_record_bytes >= COMMIT_RECORD_BYTES
        {
            Some(MaintenanceTask::Commit)
        } else {
            (self.checkpoint.is_some() || self.fill_ratio() >= CHECKPOINT_FILL_RATIO)
                .then_some(MaintenanceTask::Checkpoint)
        }
    }
}

pub struct JournalSpace {
    state: Mutex<SpaceState>,
    wakeup: Condvar,
    write_delay_micros: AtomicU32,
}

impl JournalSpace {
    /// `live_records` are the positions from the tail to the end of the last record.
    pub fn new(config: JournalConfig, live_records: Range<u64>) -> Self {
        let [tail, head] = [live_records.start, live_records.end]
            .map(|records| JournalPosition { records, data: 0 });
        let state = SpaceState {
            config,
            head,
            tail,
            layer_start: tail,
            layer_nuggets: 0,
            transaction_record_bytes: 0,
            transaction_flakes: 0,
            dirty_since: None,
            checkpoint: None,
            retained_blocks: BTreeSet::new(),
            worker: WorkerState::Running,
        };
        Self {
            state: Mutex::new(state),
            wakeup: Condvar::new(),
            write_delay_micros: AtomicU32::new(0),
        }
    }

    /// Adds `cost` to the open transaction, and returns its blocks in the data ring.
    pub fn reserve(&self, cost: &JournalCost) -> Result<DataReservation, MaintenanceTask> {
        let mut state = self.state.lock();
        let (reservation, end) = state.find_data_positions(cost.data_blocks);
        let record_bytes = RECORD_FIXED_SIZE + state.transaction_record_bytes + cost.record_bytes;
        if end - state.tail.data > state.config.data_blocks.into()
            || !state.has_unreserved_pairs(count_pairs(record_bytes))
            || state.excess_fill_ratio() > MAX_EXCESS_RATIO
        {
            return Err(MaintenanceTask::Checkpoint);
        }
        state.head.data = end;
        state.add_cost(cost);
        self.mark_dirty(&mut state);
        self.update_write_delay(&state);
        Ok(reservation)
    }

    /// Whether the running checkpoint may defer changes of `record_bytes` in total, and retain
    /// `block_count` blocks of the data ring. Writers leave that space free, so a true result stays
    /// true until the checkpoint ends.
    pub fn can_defer(&self, record_bytes: usize, block_count: usize) -> bool {
        let state = self.state.lock();
        let (pairs, data_blocks) = (count_pairs(record_bytes), state.config.data_blocks);
        let max_blocks =
            (data_blocks / DEFERRAL_DIVISOR).min(data_blocks - JournalConfig::MIN.data_blocks);
        let transaction_pairs = count_pairs(RECORD_FIXED_SIZE + state.transaction_record_bytes);
        pairs <= state.count_deferral_pairs()
            && transaction_pairs + pairs + RESERVED_PAIRS / 2 <= state.count_free_pairs()
            && block_count <= max_blocks as usize
    }

    /// Adds a change that [`can_defer`](Self::can_defer) has allowed to the open transaction.
    pub fn reserve_deferred(&self, cost: &JournalCost) {
        self.state.lock().add_cost(cost);
    }

    /// Returns the position for a one-pair record without changes. It precedes the open transaction's record.
    pub fn reserve_header_record(&self) -> Result<u64, MaintenanceTask> {
        let mut state = self.state.lock();
        if !state.has_unreserved_pairs(
            1 + count_pairs(RECORD_FIXED_SIZE + state.transaction_record_bytes),
        ) {
            return Err(MaintenanceTask::Checkpoint);
        }
        state.head.records += 1;
        Ok(state.head.records - 1)
    }

    /// Closes the open transaction, and returns the position of its record of `pairs` pairs.
    pub fn close_transaction(&self, pairs: u64) -> u64 {
        let mut state = self.state.lock();
        (state.transaction_record_bytes, state.transaction_flakes, state.dirty_since) =
            (0, 0, None);
        state.head.records += pairs;
        assert!(state.head.records - state.tail.records <= state.config.record_pairs.into());
        state.head.records - pairs
    }

    /// Makes the maintenance thread retry a failed commit after `COMMIT_DELAY`.
    pub fn schedule_commit_retry(&self) {
        self.mark_dirty(&mut self.state.lock());
    }

    fn mark_dirty(&self, state: &mut SpaceState) {
        state.dirty_since.get_or_insert_with(Instant::now);
        if state.worker == WorkerState::Parked
            || (state.worker == WorkerState::TimedWait && state.find_due_task().is_some())
        {
            state.worker = WorkerState::Running;
            self.wakeup.notify_one();
        }
    }

    fn update_write_delay(&self, state: &SpaceState) {
        self.write_delay_micros.store(state.write_delay_micros(), Relaxed);
    }

    /// How long a writer should pause after each write, so that checkpoints keep up.
    pub fn write_delay(&self) -> Duration {
        Duration::from_micros(self.write_delay_micros.load(Relaxed).into())
    }

    pub fn head(&self) -> JournalPosition {
        self.state.lock().head
    }

    /// Starts a new active layer at `layer_start`, and the checkpoint of the previous layer.
    pub fn begin_checkpoint(&self, layer_start: JournalPosition) {
        let mut state = self.state.lock();
        let target_fill_ratio =
            (1.0 - MAX_EXCESS_RATIO - state.fill_ratio()).clamp(0.0, CHECKPOINT_FILL_RATIO);
        state.checkpoint = Some(CheckpointProgress { done_ratio: 0.0, target_fill_ratio });
        (state.layer_start, state.layer_nuggets) = (layer_start, 0);
    }

    /// `done_ratio` is the fraction of the frozen nuggets that are written back.
    pub fn set_checkpoint_progress(&self, done_ratio: f64) {
        let mut state = self.state.lock();
        if let Some(progress) = &mut state.checkpoint {
            progress.done_ratio = done_ratio;
        }
        self.update_write_delay(&state);
    }

    /// Frees both rings up to the active layer, except for the data ring slots in `retained_blocks`.
    pub fn end_checkpoint(&self, retained_blocks: &BTreeSet<u64>) {
        let mut state = self.state.lock();
        state.retained_blocks.clone_from(retained_blocks);
        (state.tail, state.checkpoint) = (state.layer_start, None);
        self.update_write_delay(&state);
    }

    /// Waits until a task is due. Returns `None` after [`request_stop`](Self::request_stop).
    pub fn wait_for_task(&self) -> Option<MaintenanceTask> {
        let mut state = self.state.lock();
        let mut previous_head = None;
        while state.worker != WorkerState::Stopped {
            let is_overdue = state.dirty_since.is_some_and(|since| since.elapsed() >= COMMIT_DELAY);
            if let Some(task) =
                is_overdue.then_some(MaintenanceTask::Commit).or(state.find_due_task())
            {
                state.worker = WorkerState::Running;
                return Some(task);
            }
            let head = state.head.records;
            if previous_head.replace(head) == Some(head) && state.dirty_since.is_none() {
                state.worker = WorkerState::Parked;
                self.wakeup.wait(&mut state);
            } else {
                state.worker = WorkerState::TimedWait;
                self.wakeup.wait_for(&mut state, POLL_INTERVAL);
            }
        }
        None
    }

    pub fn sleep_unless_stopped(&self, duration: Duration) {
        self.wakeup.wait_while_for(
            &mut self.state.lock(),
            |state| state.worker != WorkerState::Stopped,
            duration,
        );
    }

    pub fn request_stop(&self) {
        self.state.lock().worker = WorkerState::Stopped;
        self.wakeup.notify_all();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const CONFIG: JournalConfig =
        JournalConfig { record_pairs: 160, data_blocks: 1000, spare_extents: 8 };

    fn reserve_blocks(space: &JournalSpace, data_blocks: usize) -> Option<DataReservation> {
        space.reserve(&JournalCost { data_blocks, ..JournalCost::default() }).ok()
    }

    /// Reserves single blocks until one is refused, and returns their number.
    fn fill_data_ring(space: &JournalSpace) -> usize {
        std::iter::from_fn(|| reserve_blocks(space, 1)).count()
    }

    #[test]
    fn writers_are_delayed_and_then_refused_when_no_checkpoint_runs() {
        let space = JournalSpace::new(CONFIG, 0..0);
        reserve_blocks(&space, 460).unwrap();
        assert_eq!(space.write_delay(), Duration::ZERO);
        assert_eq!(space.wait_for_task(), Some(MaintenanceTask::Checkpoint));
        reserve_blocks(&space, 40).unwrap();
        assert!((31..10_000).contains(&space.write_delay().as_micros()));
        assert!((50..=51).contains(&fill_data_ring(&space)));
        assert!(space.write_delay() >= Duration::from_millis(9));
    }

    #[test]
    fn admission_follows_the_progress_of_the_checkpoint() {
        let space = JournalSpace::new(CONFIG, 0..0);
        reserve_blocks(&space, 500).unwrap();
        space.begin_checkpoint(space.head());
        assert!((100..=101).contains(&fill_data_ring(&space)));
        space.set_checkpoint_progress(0.5);
        assert!((199..=201).contains(&fill_data_ring(&space)));
        space.set_checkpoint_progress(1.0);
        fill_data_ring(&space);
        assert_eq!(space.head().data, 1000, "the frozen layer's blocks must not be reused yet");
        space.end_checkpoint(&BTreeSet::new());
        assert!(reserve_blocks(&space, 1).is_some());
    }

    #[test]
    fn header_records_leave_the_reserved_and_deferral_pairs_free() {
        let space = JournalSpace::new(CONFIG, 7..7);
        let positions: Vec<_> = std::iter::from_fn(|| space.reserve_header_record().ok()).collect();
        // Four reserved pairs, ten for deferrals, and one for the open transaction.
        assert_eq!(positions, Vec::from_iter(7..7 + 160 - 15));
        assert!(space.can_defer(10 * 4016, 0));
        assert!(!space.can_defer(10 * 4016 + 1, 0));
        assert!(space.can_defer(0, 62) && !space.can_defer(0, 63));
    }

    #[test]
    fn commit_is_due_at_a_quarter_of_the_spare_extents() {
        let space = JournalSpace::new(CONFIG, 0..0);
        let write = |written_flakes| {
            space.reserve(&JournalCost { written_flakes, ..JournalCost::default() }).unwrap();
            space.state.lock().find_due_task()
        };
        assert_eq!(write(2 * NUGGET_FLAKES - 1), None);
        assert_eq!(write(1), Some(MaintenanceTask::Commit));
        assert_eq!(space.close_transaction(3), 0);
        assert_eq!((write(1), space.head().records), (None, 3));
        space.request_stop();
        assert_eq!(space.wait_for_task(), None);
    }

    #[test]
    fn writers_skip_retained_blocks_on_every_lap() {
        let space =
            JournalSpace::new(JournalConfig { data_blocks: 400, ..JournalConfig::MIN }, 0..0);
        let retained = BTreeSet::from([0, 1, 77, 399]);
        let mut used = Vec::new();
        for _ in 0..12 {
            space.begin_checkpoint(space.head());
            space.end_checkpoint(&retained);
            let reservation = reserve_blocks(&space, 99).unwrap();
            used.extend((0..99).map(|index| reservation.get_position(index)));
        }
        let expected = (0..).filter(|position| !retained.contains(&(position % 400)));
        assert!(used.iter().copied().eq(expected.take(12 * 99)));
    }
}
