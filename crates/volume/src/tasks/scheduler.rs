//! Runs the tasks that the header requests, in round-robin order.
//!
//! The header stores only each task's goal, not its position. After a crash a task starts over, and
//! skips the finished nuggets by their leaf parents.

use std::collections::{BTreeMap, BTreeSet};
use std::ops::RangeInclusive;
use std::time::{Duration, Instant};

use parking_lot::Mutex;
use sluicebox_engine::{Error, Result, WorkerStatus, run_worker_loop};
use sluicebox_format::header::PublicHeader;
use sluicebox_format::header::region::NuggetRange;

use super::convert::{ConversionOnReadTask, ConversionTask};
use super::rekey::RekeyTask;
use super::trim::TrimTask;
use super::{BackgroundTask, TaskResources};
use crate::context::VolumeContext;
use crate::task_queue::TaskQueue;

/// The delay after a failed step. It doubles with each failure, because rereading a bad sector is slow.
const RETRY_DELAYS: RangeInclusive<Duration> = Duration::from_secs(1)..=Duration::from_secs(60);

/// Identifies a task across steps. A task ends when the header no longer requests its id.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord)]
enum TaskId {
    Conversion { region_id: u64, revision: u64 },
    Rekey { revision: u64 },
    Trim { start: u32, nugget_count: u32 },
    ConversionOnRead,
}

impl TaskId {
    fn revision(self) -> Option<u64> {
        match self {
            Self::Conversion { revision, .. } | Self::Rekey { revision } => Some(revision),
            Self::Trim { .. } | Self::ConversionOnRead => None,
        }
    }

    fn create_task(self) -> Box<dyn BackgroundTask + Send> {
        match self {
            Self::Conversion { region_id, revision } => {
                Box::new(ConversionTask::new(region_id, revision))
            }
            Self::Rekey { revision } => Box::new(RekeyTask::new(revision)),
            Self::Trim { start, nugget_count } => {
                Box::new(TrimTask::new(NuggetRange { start, nugget_count }))
            }
            Self::ConversionOnRead => Box::new(ConversionOnReadTask),
        }
    }
}

/// Returns the tasks that `header` and `queue` request.
fn list_requested_tasks(header: &PublicHeader, queue: &TaskQueue) -> Vec<TaskId> {
    let regions = header.regions.iter().filter(|region| region.needs_background_task());
    regions
        .map(|region| TaskId::Conversion { region_id: region.id, revision: region.revision })
        .chain(header.rekey.map(|revision| TaskId::Rekey { revision }))
        .chain(
            header
                .pending_free_ranges
                .first()
                .map(|range| TaskId::Trim { start: range.start, nugget_count: range.nugget_count }),
        )
        .chain(queue.has_conversions().then_some(TaskId::ConversionOnRead))
        .collect()
}

#[derive(Default)]
struct SchedulerState {
    tasks: BTreeMap<TaskId, Box<dyn BackgroundTask + Send>>,
    /// The tasks that have met an unreadable block. They run only when no other task is requested.
    stalled: BTreeSet<TaskId>,
    step_count: usize,
    resources: TaskResources,
}

/// Its lock is held for a whole step, and is taken before any other lock of the volume.
#[derive(Default)]
pub struct Scheduler(Mutex<SchedulerState>);

impl Scheduler {
    /// Runs tasks whenever any are requested, until the volume is closed or has failed.
    pub fn run_until_stopped(&self, context: &VolumeContext) {
        let queue = &context.task_queue;
        let run_or_wait = || {
            if queue.is_stopped() {
                return Ok(WorkerStatus::Stopped);
            }
            if self.run_step_and_yield(context)? {
                return Ok(WorkerStatus::Busy);
            }
            queue.wait_for_wakeup(None);
            Ok(WorkerStatus::Idle)
        };
        run_worker_loop("a background task has stalled", RETRY_DELAYS, run_or_wait, |delay| {
            queue.wait_for_wakeup(Some(delay))
        });
    }

    /// Runs one step of the next task. Returns false if no task is requested.
    pub fn run_step(&self, context: &VolumeContext) -> Result<bool> {
        self.0.lock().run_next_task(context)
    }

    /// Like [`run_step`](Self::run_step), and then sleeps if clients are active. It sleeps with the lock
    /// held, so that several threads together take no larger share than one.
    pub fn run_step_and_yield(&self, context: &VolumeContext) -> Result<bool> {
        let mut state = self.0.lock();
        let step_start = Instant::now();
        let has_run = state.run_next_task(context)?;
        if has_run {
            context.task_queue.yield_to_clients(step_start);
        }
        Ok(has_run)
    }

    pub fn wait_for_running_step(&self) {
        drop(self.0.lock());
    }
}

impl SchedulerState {
    fn run_next_task(&mut self, context: &VolumeContext) -> Result<bool> {
        context.engine.check_writable()?;
        let mut requested = match &context.engine.header().header {
            header if header.is_owner() => {
                list_requested_tasks(&header.public, &context.task_queue)
            }
            _ => return Ok(false),
        };
        self.drop_ended_tasks(context, &requested);
        if requested.iter().any(|id| !self.stalled.contains(id)) {
            requested.retain(|id| !self.stalled.contains(id));
        }
        self.step_count += 1;
        let Some(id) = self.step_count.checked_rem(requested.len()).map(|index| requested[index])
        else {
            self.resources = TaskResources::default();
            return Ok(false);
        };

        let task = self.tasks.entry(id).or_insert_with(|| id.create_task());
        let result = task.run_step(context, &mut self.resources);
        if let Some(revision) = id.revision() {
            context.task_queue.set_progress(revision, task.progress());
        }
        match result {
            Ok(_) | Err(Error::Removed) => Ok(true),
            // The error is returned only once no other task is left, so that its retry delay holds none up.
            Err(Error::Unreadable(_)) if id.revision().is_some() && self.stalled.insert(id) => {
                Ok(true)
            }
            Err(error) => Err(error),
        }
    }

    /// Drops the state, progress and secure erase of every task that is not among `requested`.
    fn drop_ended_tasks(&mut self, context: &VolumeContext, requested: &[TaskId]) {
        for (id, _) in self.tasks.extract_if(.., |id, _| !requested.contains(id)) {
            self.stalled.remove(&id);
            let Some(revision) = id.revision() else { continue };
            context.task_queue.remove_progress(revision);
            if let Some((_, erase)) =
                self.resources.secure_erase.take_if(|(owner, _)| *owner == revision)
            {
                context.engine.end_erase(erase);
            }
        }
    }
}
