//! Detects that an open image was deleted, or that its disk was removed.

use std::fs::{self, File, Metadata};
use std::io::{self, Read};
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};
use std::thread;
use std::time::Duration;

use rustix::fs::inotify::{self, CreateFlags, WatchFlags};
use rustix::fs::{major, minor};

use super::file::get_descriptor_path;

/// The time between two checks when inotify is not used.
const POLL_INTERVAL: Duration = Duration::from_secs(1);

/// Each criterion applies only if it held when the detector was created.
pub struct ImageRemovalDetector {
    /// The sysfs directory of the block device that is, or contains, the image.
    sysfs_device: Option<PathBuf>,
    has_directory_entry: bool,
    /// Has an event when the image's link count changes, or a process opens the counter.
    inotify: Option<File>,
}

impl ImageRemovalDetector {
    /// `image` is `None` for remote storage, which never counts as removed: it may reconnect, and
    /// otherwise a flush fails.
    pub fn new(image: Option<&File>, counter: Option<&Path>) -> io::Result<Self> {
        let metadata = image.map(File::metadata).transpose()?;
        let sysfs_device = metadata.as_ref().map(get_sysfs_device);
        // Removable media and network shares need polling: a card can be removed and reinserted,
        // and another host can delete a file, without an inotify event.
        let needs_polling = sysfs_device.as_deref().is_some_and(|path| !is_fixed_disk(path));
        Ok(Self {
            sysfs_device: sysfs_device.filter(|path| path.exists()),
            has_directory_entry: metadata.is_some_and(|metadata| {
                !metadata.file_type().is_block_device() && metadata.nlink() > 0
            }),
            inotify: (!needs_polling).then(|| open_inotify(image, counter).ok()).flatten(),
        })
    }

    /// Whether the disk has left sysfs, or the file `image` has lost its last directory entry.
    pub fn is_removed(&self, image: &File) -> bool {
        let is_unplugged =
            self.sysfs_device.as_ref().is_some_and(|path| matches!(path.try_exists(), Ok(false)));
        let is_deleted = image.metadata().is_ok_and(|metadata| metadata.nlink() == 0);
        is_unplugged || (self.has_directory_entry && is_deleted)
    }

    /// Blocks until [`is_removed`](Self::is_removed) should be called again.
    pub fn wait_for_change(&mut self) {
        if self.inotify.as_mut().is_none_or(|inotify| inotify.read(&mut [0; 1024]).is_err()) {
            thread::sleep(POLL_INTERVAL);
        }
    }
}

fn get_sysfs_device(metadata: &Metadata) -> PathBuf {
    let is_device = metadata.file_type().is_block_device();
    let number = if is_device { metadata.rdev() } else { metadata.dev() };
    format!("/sys/dev/block/{}:{}", major(number), minor(number)).into()
}

fn is_fixed_disk(sysfs_device: &Path) -> bool {
    // For a partition the attribute is in the parent directory.
    let read_attribute = |name| fs::read(sysfs_device.join(name)).ok();
    ["removable", "../removable"]
        .into_iter()
        .find_map(read_attribute)
        .is_some_and(|it| it == b"0\n")
}

fn open_inotify(image: Option<&File>, counter: Option<&Path>) -> rustix::io::Result<File> {
    let descriptor = inotify::init(CreateFlags::CLOEXEC)?;
    if let Some(image) = image {
        inotify::add_watch(&descriptor, get_descriptor_path(image), WatchFlags::ATTRIB)?;
    }
    if let Some(counter) = counter {
        inotify::add_watch(&descriptor, counter, WatchFlags::OPEN)?;
    }
    Ok(descriptor.into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_deleted_image_is_removed_and_a_renamed_image_is_not() {
        let directory = tempfile::tempdir().unwrap();
        let [old_path, new_path] = ["old", "new"].map(|name| directory.path().join(name));
        let image = File::create(&old_path).unwrap();
        let detector = ImageRemovalDetector::new(Some(&image), None).unwrap();

        fs::rename(&old_path, &new_path).unwrap();
        assert!(!detector.is_removed(&image));
        fs::remove_file(&new_path).unwrap();
        assert!(detector.is_removed(&image));
    }
}
