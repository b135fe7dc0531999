//! A server's background threads.
//!
//! One of them releases the counter when the image is removed. A disk that is unplugged and plugged
//! in again must open at once, even while a stale mount keeps the old server running.

use std::sync::{Arc, Weak};
use std::thread::JoinHandle;

use super::resources::ThreadReserve;
use crate::backend::VolumeBackend;
use crate::error::{Context, Result};
use crate::os::removal::ImageRemovalDetector;

/// Returns the threads that end when the volume is closed or has failed.
pub fn start_background_threads(
    backend: &Arc<dyn VolumeBackend>,
    threads: &mut ThreadReserve,
) -> Result<[JoinHandle<()>; 2]> {
    let image = backend.image();
    let detector = ImageRemovalDetector::new(image.file().ok(), backend.counter_path())
        .context(image.path.display())?;
    let weak_backend = Arc::downgrade(backend);
    let (maintenance_backend, task_backend) = (backend.clone(), backend.clone());
    let mut assign =
        |name, task| threads.assign(name, task).context("cannot start background work");
    assign("watch", Box::new(move || watch_for_removal(&weak_backend, detector)))?;
    Ok([
        assign("maintenance", Box::new(move || maintenance_backend.run_maintenance()))?,
        assign("background", Box::new(move || task_backend.run_background_tasks()))?,
    ])
}

/// I/O errors do not reveal a removal: an idle server does no I/O, and writes to a deleted file succeed.
fn watch_for_removal(backend: &Weak<dyn VolumeBackend>, mut detector: ImageRemovalDetector) {
    while let Some(backend) = backend.upgrade() {
        let image = backend.image();
        // A card reader without a card stays in sysfs, with length 0.
        if image.file().is_ok_and(|file| detector.is_removed(file)) || image.length() == Ok(0) {
            return backend.abandon("the image was deleted, or its disk was removed");
        }
        drop(backend);
        detector.wait_for_change();
    }
}
