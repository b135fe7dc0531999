//! A FUSE file system without `O_TMPFILE`, `RENAME_NOREPLACE` or hard links.

use std::fs;
use std::os::unix::fs::MetadataExt;

use crate::process::KillOnDrop;
use crate::sandbox::Sandbox;
use crate::wait::wait_until;

/// An rclone mount of the sandbox's directory `remote` on its directory `mount`.
pub struct RcloneMount<'a> {
    sandbox: &'a Sandbox,
    _process: KillOnDrop,
}

impl<'a> RcloneMount<'a> {
    /// Creates both directories if necessary, and waits until the file system is mounted.
    pub fn new(sandbox: &'a Sandbox) -> Self {
        sandbox.run_successfully("mkdir -p remote mount");
        let mut command = sandbox.create_command("rclone");
        command.args(["mount", "remote", "mount", "--vfs-cache-mode", "writes"]);
        let mount = Self { sandbox, _process: KillOnDrop::new(command.spawn().unwrap()) };
        let get_device = |name| fs::metadata(sandbox.path(name)).unwrap().dev();
        wait_until("the rclone mount", || get_device("mount") != get_device("remote"));
        mount
    }
}

impl Drop for RcloneMount<'_> {
    fn drop(&mut self) {
        let _ = self.sandbox.create_command("fusermount3").args(["-uz", "mount"]).status();
    }
}
