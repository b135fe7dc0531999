//! The state that a volume shares with its regions, background tasks and backups.

use std::sync::Arc;

use parking_lot::Mutex;
use sluicebox_engine::{Engine, Error, Result};
use sluicebox_format::header::Header;
use sluicebox_format::header::region::RegionSpec;

use crate::task_queue::TaskQueue;

pub struct VolumeContext {
    pub engine: Arc<Engine>,
    pub task_queue: TaskQueue,
    /// Serializes `rotate_counter_key`. It is taken before any lock of the engine.
    counter_rotation_lock: Mutex<()>,
}

impl VolumeContext {
    pub fn new(engine: Engine) -> Self {
        Self {
            engine: Arc::new(engine),
            task_queue: TaskQueue::default(),
            counter_rotation_lock: Mutex::new(()),
        }
    }

    /// Applies `edit` to the header, and wakes the scheduler, which derives its tasks from the header.
    pub fn update_header(&self, edit: impl FnMut(&mut Header) -> Result<()>) -> Result<()> {
        self.engine.update_header(edit).inspect(|()| self.task_queue.wake_scheduler())
    }

    /// Like [`update_header`](Self::update_header). `edit` also receives the region's position in the header.
    pub fn update_region(
        &self,
        region_id: u64,
        mut edit: impl FnMut(&mut Header, usize) -> Result<()>,
    ) -> Result<()> {
        self.update_header(|header| {
            let position = header.public.regions.iter().position(|region| region.id == region_id);
            edit(header, position.ok_or(Error::Removed)?)
        })
    }

    /// Calls [`Engine::destroy_mirror_keys`], and wakes the scheduler to trim the removed mirrors.
    pub fn destroy_mirror_keys<T>(&self, edit: impl Fn(&mut Header) -> Result<T>) -> Result<T> {
        self.engine.destroy_mirror_keys(edit).inspect(|_| self.task_queue.wake_scheduler())
    }

    /// Removes the mirror of the region with `region_id`, or of all regions. Returns the names of those that had one.
    pub fn remove_mirrors(&self, region_id: Option<u64>) -> Result<Vec<String>> {
        self.destroy_mirror_keys(|header| {
            let mut names = Vec::new();
            for position in 0..header.public.regions.len() {
                let region = &header.public.regions[position];
                if region.mirror.is_some() && region_id.is_none_or(|id| id == region.id) {
                    names.push(region.name.clone());
                    header.release_mirror(position);
                }
            }
            if names.is_empty() {
                Err(Error::Invalid("there is no mirror".into()))
            } else {
                Ok(names)
            }
        })
    }

    /// Switches the counter to the current key. Both copies of the header must already have that key.
    pub fn rotate_counter_key(&self) -> Result<()> {
        let _guard = self.counter_rotation_lock.lock();
        self.engine.rotate_counter_key()
    }

    /// Runs `query` on the region's description without a lock, and repeats it if the header changed meanwhile.
    pub fn query_region<T>(
        &self,
        region_id: u64,
        mut query: impl FnMut(&RegionSpec) -> Result<T>,
    ) -> Result<T> {
        loop {
            let header = self.engine.header();
            let result = query(header.get_region(region_id)?);
            if Arc::ptr_eq(&header, &self.engine.header()) {
                return result;
            }
        }
    }
}
