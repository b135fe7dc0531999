//! Follows a path down through file systems, partitions, loop devices and the device mapper.

use std::collections::BTreeSet;
use std::ffi::OsString;
use std::fs;
use std::os::unix::ffi::OsStringExt;
use std::os::unix::fs::{FileTypeExt, MetadataExt};
use std::path::{Path, PathBuf};

use rustix::fs::{major, minor};

/// Whether a write to `path`, or to a new file at `path`, ends up on the block device `device`.
pub fn is_stored_on(path: &Path, device: &Path) -> bool {
    let mount_table = fs::read("/proc/self/mountinfo").unwrap_or_default();
    let topology = Topology { sysfs: Path::new("/sys"), mount_table: &mount_table };
    let device =
        fs::metadata(device).ok().and_then(|metadata| topology.find_device(metadata.rdev()));
    device.is_some_and(|device| topology.list_layers(path).contains(&Layer::Device(device)))
}

#[derive(Clone, Debug, PartialEq, Eq, PartialOrd, Ord)]
enum Layer {
    /// The canonical path of a file, a directory or a device node.
    Path(PathBuf),
    /// The canonical sysfs directory of a block device.
    Device(PathBuf),
}

struct Topology<'a> {
    sysfs: &'a Path,
    /// The contents of `/proc/self/mountinfo`.
    mount_table: &'a [u8],
}

impl Topology<'_> {
    /// Returns `path` and every layer below it.
    fn list_layers(&self, path: &Path) -> BTreeSet<Layer> {
        let (mut layers, mut pending) = (BTreeSet::new(), Vec::from_iter(resolve_path(path)));
        while let Some(layer) = pending.pop() {
            if layers.insert(layer.clone()) {
                pending.extend(match &layer {
                    Layer::Path(path) => self.list_below_path(path),
                    Layer::Device(directory) => self.list_below_device(directory),
                });
            }
        }
        layers
    }

    fn find_device(&self, number: u64) -> Option<PathBuf> {
        let link = format!("dev/block/{}:{}", major(number), minor(number));
        fs::canonicalize(self.sysfs.join(link)).ok()
    }

    fn list_below_path(&self, path: &Path) -> Vec<Layer> {
        let Ok(metadata) = fs::metadata(path) else { return Vec::new() };
        let is_device = metadata.file_type().is_block_device();
        match self.find_device(if is_device { metadata.rdev() } else { metadata.dev() }) {
            Some(directory) => vec![Layer::Device(directory)],
            // btrfs, overlayfs and FUSE have anonymous device numbers.
            None => {
                self.list_mount_sources(path).iter().filter_map(|it| resolve_path(it)).collect()
            }
        }
    }

    fn list_below_device(&self, directory: &Path) -> Vec<Layer> {
        let disk = directory.parent().filter(|_| directory.join("partition").exists());
        let mut devices = list_link_targets(&directory.join("slaves"));
        devices.extend(disk.map(Path::to_owned));
        // A mount names only one of the devices of a btrfs file system.
        for file_system in list_link_targets(&self.sysfs.join("fs/btrfs")) {
            let members = list_link_targets(&file_system.join("devices"));
            if members.iter().any(|member| member == directory) {
                devices.extend(members);
            }
        }
        let backing_file =
            fs::read(directory.join("loop/backing_file")).ok().and_then(|mut line| {
                line.pop();
                resolve_path(Path::new(&OsString::from_vec(line)))
            });
        devices.into_iter().map(Layer::Device).chain(backing_file).collect()
    }

    /// Returns the source and the overlayfs upper directory of the mount that contains `path`.
    fn list_mount_sources(&self, path: &Path) -> Vec<PathBuf> {
        let mounts = self.mount_table.split(|&byte| byte == b'\n').filter_map(|line| {
            let fields = Vec::from_iter(line.split(|&byte| byte == b' '));
            let [.., source, options] = fields[..] else { return None };
            Some((unescape_path(fields.get(4)?), source, options))
        });
        // Of several mounts on one mount point the last is visible, and `max_by_key` returns it.
        let mount = mounts
            .filter(|(mount_point, ..)| path.starts_with(mount_point))
            .max_by_key(|(mount_point, ..)| mount_point.as_os_str().len());
        let Some((_, source, options)) = mount else { return Vec::new() };
        let options = options.split(|&byte| byte == b',');
        let sources =
            options.filter_map(|option| option.strip_prefix(b"upperdir=")).chain([source]);
        sources.map(unescape_path).filter(|source| source.is_absolute()).collect()
    }
}

/// Resolves the nearest ancestor that exists, since the file may be new or deleted.
fn resolve_path(path: &Path) -> Option<Layer> {
    let path = std::path::absolute(path).ok()?;
    path.ancestors().find_map(|ancestor| fs::canonicalize(ancestor).ok()).map(Layer::Path)
}

fn list_link_targets(directory: &Path) -> Vec<PathBuf> {
    let entries = fs::read_dir(directory).into_iter().flatten().flatten();
    entries.filter_map(|entry| fs::canonicalize(entry.path()).ok()).collect()
}

/// The mount table writes a space, a tab, a newline or a backslash as a backslash and three octal digits.
fn unescape_path(field: &[u8]) -> PathBuf {
    let mut parts = field.split(|&byte| byte == b'\\');
    let mut bytes = parts.next().unwrap_or_default().to_vec();
    for part in parts {
        let (digits, rest) = part.split_at(part.len().min(3));
        bytes.extend(u8::from_str_radix(&String::from_utf8_lossy(digits), 8).ok());
        bytes.extend(rest);
    }
    OsString::from_vec(bytes).into()
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::symlink;

    use super::*;

    #[test]
    fn layers_include_slaves_whole_disks_btrfs_members_and_backing_files() {
        let directory = tempfile::tempdir().unwrap();
        let sysfs = fs::canonicalize(directory.path()).unwrap();
        for name in ["dev/block", "fs/btrfs/uuid/devices", "dm-0/slaves", "nbd0/nbd0p1", "nbd1"] {
            fs::create_dir_all(sysfs.join(name)).unwrap();
        }
        fs::create_dir_all(sysfs.join("loop0/loop")).unwrap();
        fs::write(sysfs.join("nbd0/nbd0p1/partition"), "1\n").unwrap();
        fs::write(sysfs.join("loop0/loop/backing_file"), "/proc/version\n").unwrap();
        let number = fs::metadata(&sysfs).unwrap().dev();
        for (target, link) in [
            ("dm-0", format!("dev/block/{}:{}", major(number), minor(number)).as_str()),
            ("dm-0", "fs/btrfs/uuid/devices/dm-0"),
            ("loop0", "fs/btrfs/uuid/devices/loop0"),
            ("nbd0/nbd0p1", "dm-0/slaves/nbd0p1"),
        ] {
            symlink(sysfs.join(target), sysfs.join(link)).unwrap();
        }

        let layers = Topology { sysfs: &sysfs, mount_table: b"" }.list_layers(&sysfs.join("new"));
        let devices = ["dm-0", "loop0", "nbd0/nbd0p1", "nbd0"].map(|name| sysfs.join(name));
        let paths = [sysfs.clone(), "/proc/version".into()];
        let expected = devices.map(Layer::Device).into_iter().chain(paths.map(Layer::Path));
        assert_eq!(layers, expected.collect());
    }

    #[test]
    fn the_innermost_visible_mount_gives_the_sources() {
        let mount_table = b"1 0 8:1 / / rw - ext4 /dev/sda1 rw\n\
            2 1 0:40 / /my\\040disk rw shared:1 - btrfs /dev/nbd1 rw\n\
            3 2 0:41 / /my\\040disk rw - btrfs /dev/nbd0 rw\n\
            4 1 0:42 / /merged rw - overlay overlay rw,lowerdir=/a,upperdir=/b,workdir=/c\n";
        let topology = Topology { sysfs: Path::new("/sys"), mount_table };
        for (path, source) in
            [("/my disk/file", "/dev/nbd0"), ("/merged", "/b"), ("/my disk 2", "/dev/sda1")]
        {
            assert_eq!(topology.list_mount_sources(Path::new(path)), [Path::new(source)]);
        }
    }
}
