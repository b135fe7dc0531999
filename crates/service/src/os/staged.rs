//! New files that get their name only once they are complete.
//!
//! A staged file has no name (`O_TMPFILE`), so the kernel frees it however the process ends. Where
//! the file system lacks that, and to replace a file, it needs a temporary name, which a
//! [`CleanupProcess`] removes if this process is killed.

use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::os::unix::fs::{MetadataExt, OpenOptionsExt, fchown};
use std::path::{Path, PathBuf};

use rustix::fs::{AtFlags, CWD, Mode, OFlags, linkat};
use uuid::Uuid;

use super::cleanup::CleanupProcess;
use super::directories::OwnedPath;
use super::file::{
    get_descriptor_path, get_parent_directory, rename_without_replacing, sync_directory_entry,
};
use crate::error::{Context, Error, ErrorCode, Result};

/// A file of mode 0600, which is removed unless it is published.
pub struct StagedFile {
    file: File,
    /// Whether `file` has no directory entry yet.
    is_anonymous: bool,
    temporary_name: Option<TemporaryName>,
    destination: OwnedPath,
    replaces: bool,
    /// The user and group that the file gets when it is published.
    owner: Option<(u32, u32)>,
}

impl StagedFile {
    /// Creates an empty file for `destination`. With `replaces`, symbolic links in `destination`
    /// are resolved and the new file gets the old file's owner. The old file is unchanged until
    /// `publish`.
    pub fn new(mut destination: OwnedPath, replaces: Option<&File>) -> Result<(Self, File)> {
        let action = format!("cannot create {}", destination.path.display());
        let replaced = replaces.map(File::metadata).transpose().context(&action)?;
        let owner = replaced.map(|metadata| (metadata.uid(), metadata.gid()));
        if replaces.is_some() {
            destination.path = fs::canonicalize(&destination.path).context(&action)?;
        }
        let directory = get_parent_directory(&destination.path);
        let (file, is_anonymous, temporary_name) = destination.account.run_as(|| {
            let reserve_name =
                || TemporaryName::new(directory).map_err(|it| it.with_context(&action));
            if let Some(file) = create_anonymous(directory) {
                return Ok((file, true, replaces.map(|_| reserve_name()).transpose()?));
            }
            let name = reserve_name()?;
            Ok((create_private(&name.path).context(&action)?, false, Some(name)))
        })?;
        let handle = file.try_clone().context(&action)?;
        let replaces = replaces.is_some();
        Ok((Self { file, is_anonymous, temporary_name, destination, replaces, owner }, handle))
    }

    /// Appends `suffix` to the destination's name, so that `publish` replaces no file.
    pub fn with_name_suffix(mut self, suffix: &str) -> Self {
        self.destination.path.as_mut_os_string().push(suffix);
        Self { replaces: false, ..self }
    }

    pub fn path(&self) -> &Path {
        &self.destination.path
    }

    /// Gives the file its name, durably. The caller has synced its contents.
    pub fn publish(self) -> Result<()> {
        let OwnedPath { path, account } = &self.destination;
        let action = format!("cannot create {}", path.display());
        account.run_as(|| match self.link_destination() {
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                Err(Error::new(ErrorCode::Busy, format!("{} exists already", path.display())))
            }
            result => result.context(&action),
        })?;
        // After the link, since `fs.protected_hardlinks` may forbid linking another user's file.
        if let Some((user, group)) = self.owner {
            // Only root can change a file's owner. Any other user keeps the file.
            let _ = fchown(&self.file, Some(user), Some(group));
        }
        // The link count and the owner are in the inode, which a sync of the directory may omit.
        self.file.sync_all().context(&action)?;
        account.run_as(|| sync_directory_entry(path))
    }

    fn link_destination(&self) -> io::Result<()> {
        let path = &self.destination.path;
        let Some(TemporaryName { path: temporary_path, .. }) = &self.temporary_name else {
            return link_anonymous(&self.file, path);
        };
        if self.is_anonymous {
            link_anonymous(&self.file, temporary_path)?;
            // A power cut must not leave the destination on an inode whose stored link count is 0.
            self.file.sync_all()?;
        }
        if self.replaces {
            fs::rename(temporary_path, path)
        } else {
            rename_without_replacing(temporary_path, path)
        }
    }
}

/// A random path that is unlinked when this is dropped or the process is killed.
struct TemporaryName {
    path: PathBuf,
    _cleanup: CleanupProcess,
}

impl TemporaryName {
    fn new(directory: &Path) -> Result<Self> {
        let path = directory.join(format!(".sluicebox-{}", Uuid::new_v4().simple()));
        let cleanup = CleanupProcess::spawn(&path)
            .context("cannot start the process that removes the temporary file")?;
        Ok(Self { path, _cleanup: cleanup })
    }
}

impl Drop for TemporaryName {
    fn drop(&mut self) {
        // The cleanup process does this too, unless it was killed.
        let _ = fs::remove_file(&self.path);
    }
}

/// Returns `None` if the file system lacks `O_TMPFILE`, or `/proc` is not mounted. For any other
/// error, the caller's attempt to create a named file reports the cause.
fn create_anonymous(directory: &Path) -> Option<File> {
    let flags = OFlags::TMPFILE | OFlags::RDWR | OFlags::CLOEXEC;
    let file = File::from(rustix::fs::open(directory, flags, Mode::RUSR | Mode::WUSR).ok()?);
    get_descriptor_path(&file).exists().then_some(file)
}

fn link_anonymous(file: &File, path: &Path) -> io::Result<()> {
    // Linking the descriptor itself, with AT_EMPTY_PATH, may need CAP_DAC_READ_SEARCH.
    Ok(linkat(CWD, get_descriptor_path(file), CWD, path, AtFlags::SYMLINK_FOLLOW)?)
}

fn create_private(path: &Path) -> io::Result<File> {
    File::options().read(true).write(true).create_new(true).mode(0o600).open(path)
}

#[cfg(test)]
mod tests {
    use std::io::Write;

    use super::*;

    fn stage_file(path: &Path, replaces: Option<&File>) -> StagedFile {
        let (staged, mut file) =
            StagedFile::new(OwnedPath::resolve(path).unwrap(), replaces).unwrap();
        file.write_all(b"new").unwrap();
        staged
    }

    #[test]
    fn the_old_file_stays_until_the_new_one_is_published() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("image");
        fs::write(&path, "old").unwrap();
        let old = File::open(&path).unwrap();

        drop(stage_file(&path, Some(&old)));
        assert_eq!(fs::read(&path).unwrap(), b"old");
        assert_eq!(fs::read_dir(&directory).unwrap().count(), 1);

        stage_file(&path, Some(&old)).publish().unwrap();
        assert_eq!(fs::read(&path).unwrap(), b"new");
        assert_eq!(fs::metadata(&path).unwrap().mode() & 0o777, 0o600);
    }

    #[test]
    fn a_file_that_was_created_concurrently_is_not_overwritten() {
        let directory = tempfile::tempdir().unwrap();
        let path = directory.path().join("image");
        let staged = stage_file(&path, None);
        fs::write(&path, "theirs").unwrap();
        assert_eq!(staged.publish().unwrap_err().code, ErrorCode::Busy);
        assert_eq!(fs::read(&path).unwrap(), b"theirs");
    }
}
