//! Long-running work that proceeds in short steps while clients use the volume.
//!
//! The [`scheduler`] runs the tasks that the header requests. Verification and backup run on their
//! caller's thread, through [`run_to_completion`].

pub mod convert;
pub mod rekey;
pub mod scheduler;
pub mod trim;
pub mod verify;

use std::ops::ControlFlow;
use std::time::Instant;

use sluicebox_engine::{Engine, EraseScope, Error, Result, SecureErase};
use sluicebox_format::units::NUGGET_SIZE;

use crate::context::VolumeContext;
use crate::task_queue::TaskProgress;

/// Receives the bytes done and the total bytes, and can stop the work.
pub type Progress<'a> = &'a mut dyn FnMut(u64, u64) -> ControlFlow<()>;

#[derive(Clone, Copy, PartialEq, Eq)]
pub enum TaskStatus {
    Running,
    Finished,
}

pub trait BackgroundTask {
    /// Does a bounded amount of work. It holds no lock when it returns, and can be called again after an error.
    fn run_step(
        &mut self,
        context: &VolumeContext,
        resources: &mut TaskResources,
    ) -> Result<TaskStatus>;

    /// The progress that the scheduler publishes for `Volume::status`.
    fn progress(&self) -> TaskProgress {
        TaskProgress::default()
    }

    /// Whether [`run_to_completion`] sleeps between steps while clients are active.
    fn yields_to_clients(&self) -> bool {
        true
    }
}

/// What the tasks on one thread share.
#[derive(Default)]
pub struct TaskResources {
    buffer: Vec<u8>,
    /// The running secure erase, with the revision of the task that started it.
    secure_erase: Option<(u64, SecureErase)>,
}

impl TaskResources {
    /// A buffer for one nugget, allocated on first use.
    fn nugget_buffer(&mut self) -> &mut [u8] {
        self.buffer.resize(NUGGET_SIZE as usize, 0);
        &mut self.buffer
    }

    /// Runs a step of the secure erase. Returns whether the one for the task of `revision` is done.
    ///
    /// Only one runs at a time, so a task that waits for its turn advances the other task's.
    fn advance_secure_erase(&mut self, engine: &Engine, revision: u64) -> Result<bool> {
        let (owner, erase) =
            self.secure_erase.get_or_insert_with(|| (revision, SecureErase::default()));
        let is_rekey = engine.header().header.public.rekey == Some(*owner);
        let scope = if is_rekey { EraseScope::DataAndMetadata } else { EraseScope::Data };
        Ok(engine.erase_unused(erase, scope)? && *owner == revision)
    }
}

/// Runs `task` on this thread until it finishes. After each other step it calls `report_progress`,
/// and fails with `Interrupted` if that breaks.
pub fn run_to_completion<T: BackgroundTask>(
    task: &mut T,
    context: &VolumeContext,
    mut report_progress: impl FnMut(&T) -> ControlFlow<()>,
) -> Result<()> {
    let mut resources = TaskResources::default();
    loop {
        let step_start = Instant::now();
        if task.run_step(context, &mut resources)? == TaskStatus::Finished {
            return Ok(());
        }
        if task.yields_to_clients() {
            context.task_queue.yield_to_clients(step_start);
        }
        if report_progress(task).is_break() {
            return Err(Error::Interrupted);
        }
    }
}

/// The error that ends a pass which skipped unreadable nuggets. The next pass starts at the first of them.
fn skipped_nuggets_error() -> Error {
    Error::Unreadable(
        "some flakes are unreadable, so they keep their cipher and key until they are readable, overwritten or trimmed".into(),
    )
}
