//! Freeing the nuggets of a removed region, mirror or expansion area.

use sluicebox_engine::{AllocatedNugget, IoOptions, Result, ScanCursor};
use sluicebox_format::header::region::{NuggetMap, NuggetRange};
use sluicebox_format::units::FlakeSet;

use super::{BackgroundTask, TaskResources, TaskStatus};
use crate::context::VolumeContext;

/// Trims one of the header's pending free ranges, and then removes it from the header.
pub struct TrimTask {
    range: NuggetRange,
    cursor: ScanCursor,
}

impl TrimTask {
    pub fn new(range: NuggetRange) -> Self {
        Self { range, cursor: ScanCursor::default() }
    }
}

impl BackgroundTask for TrimTask {
    fn run_step(
        &mut self,
        context: &VolumeContext,
        _resources: &mut TaskResources,
    ) -> Result<TaskStatus> {
        let (engine, nugget_map) = (&context.engine, NuggetMap(vec![self.range]));
        let (mut scan, mut cursor) = (engine.scan_allocated(IoOptions::BACKGROUND), self.cursor);
        while let Some(AllocatedNugget { index, .. }) =
            scan.next_nugget(&nugget_map, &mut cursor)?
        {
            engine.write_with_retry(index, IoOptions::BLOCKING, |writer| {
                writer.zero_flakes([&nugget_map], FlakeSet::ALL, false)
            })?;
            self.cursor = cursor;
        }
        if !cursor.is_finished() {
            return Ok(TaskStatus::Running);
        }
        engine.drain_journal()?;
        // The same range may be reused and freed again before the scheduler drops this task.
        self.cursor = ScanCursor::default();
        context.update_header(|header| {
            header.public.pending_free_ranges.retain(|range| *range != self.range);
            Ok(())
        })?;
        Ok(TaskStatus::Finished)
    }
}
