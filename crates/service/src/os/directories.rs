//! The default directories for counters and sockets.

use std::env;
use std::fs::{self, DirBuilder};
use std::os::unix::fs::{DirBuilderExt, MetadataExt};
use std::path::{Path, PathBuf};

use super::account::Account;
use super::file::make_absolute;
use crate::error::{Error, Result};

/// A path, and the account whose credentials are used to access it.
#[derive(Clone, Debug, PartialEq, Eq)]
pub struct OwnedPath {
    pub path: PathBuf,
    pub account: Account,
}

impl OwnedPath {
    /// Makes `path` absolute, for use with the current account.
    pub fn resolve(path: &Path) -> Result<Self> {
        Ok(Self { path: make_absolute(path)?, account: Account::current() })
    }

    pub fn join(&self, name: &str) -> Self {
        Self { path: self.path.join(name), account: self.account }
    }
}

/// The search path for counter files. New counters are created in the first directory.
pub fn list_state_directories() -> Vec<OwnedPath> {
    let (caller, current) = (Account::detect_caller(), Account::current());
    let in_home =
        || Some(caller.find_home_directory().filter(|_| !caller.is_root())?.join(".local/state"));
    let caller_base =
        read_path_variable("XDG_STATE_HOME").or_else(in_home).map(|base| (base, caller));
    let root_base = current.is_root().then(|| (PathBuf::from("/var/lib"), current));
    let location =
        |(base, account): (PathBuf, _)| OwnedPath { path: base.join("sluicebox"), account };
    [caller_base, root_base].into_iter().flatten().map(location).collect()
}

/// The private directory for a new server's sockets.
pub fn create_runtime_directory() -> Result<OwnedPath> {
    create_first_private(
        list_session_directories()
            .into_iter()
            .chain(list_persistent_directories(Account::detect_caller())),
    )
}

/// A private directory that logging out does not remove.
pub fn create_persistent_directory() -> Result<OwnedPath> {
    create_first_private(list_persistent_directories(Account::current()))
}

/// Every directory that may hold a server's socket, whichever way that server was started.
pub fn list_runtime_directories() -> Vec<PathBuf> {
    let mut directories = list_session_directories();
    directories.extend(
        [Account::detect_caller(), Account::current()]
            .into_iter()
            .flat_map(list_persistent_directories),
    );
    let mut paths: Vec<_> =
        directories.into_iter().filter(is_private).map(|location| location.path).collect();
    paths.sort();
    paths.dedup();
    paths
}

fn list_session_directories() -> Vec<OwnedPath> {
    let account = Account::detect_caller();
    // sudo drops the variable, so its usual value is tried too.
    let default_base = PathBuf::from(format!("/run/user/{}", account.uid()));
    let bases = [read_path_variable("XDG_RUNTIME_DIR"), Some(default_base)].into_iter().flatten();
    bases.map(|base| OwnedPath { path: base.join("sluicebox"), account }).collect()
}

fn list_persistent_directories(account: Account) -> Vec<OwnedPath> {
    let system = account.is_root().then(|| PathBuf::from("/run/sluicebox"));
    let temporary = env::temp_dir().join(format!("sluicebox-{}", account.uid()));
    system.into_iter().chain([temporary]).map(|path| OwnedPath { path, account }).collect()
}

fn create_first_private(candidates: impl IntoIterator<Item = OwnedPath>) -> Result<OwnedPath> {
    let mut tried = Vec::new();
    for location in candidates {
        // The directory may exist already. Only its owner and mode matter.
        let create = || Ok(DirBuilder::new().mode(0o700).create(&location.path));
        let _ = location.account.run_as(create)?;
        if is_private(&location) {
            return Ok(location);
        }
        tried.push(location.path.display().to_string());
    }
    Err(Error::failure(format!("no private directory for sockets; tried {}", tried.join(", ")))
        .with_hint("set XDG_RUNTIME_DIR to a directory of your own"))
}

/// Whether only the account can write to the directory. Another user could have created it in
/// `/tmp`, with their own sockets.
fn is_private(location: &OwnedPath) -> bool {
    fs::symlink_metadata(&location.path).is_ok_and(|metadata| {
        metadata.is_dir()
            && metadata.uid() == location.account.uid()
            && metadata.mode() & 0o022 == 0
    })
}

/// Ignores a relative path, as the XDG specification requires.
fn read_path_variable(name: &str) -> Option<PathBuf> {
    env::var_os(name).map(PathBuf::from).filter(|path| path.is_absolute())
}

/// Returns the reason, if `file` is likely to be lost at a reboot or with its container.
pub fn detect_volatile_filesystem(file: &Path) -> Option<&'static str> {
    const TMPFS: u32 = 0x0102_1994;
    const RAMFS: u32 = 0x8584_58f6;
    const OVERLAYFS: u32 = 0x794c_7630;

    let device = |path: &Path| Some(fs::metadata(path).ok()?.dev());
    let in_container = ["/.dockerenv", "/run/.containerenv"].iter().any(|m| Path::new(m).exists());
    match rustix::fs::statfs(file).ok()?.f_type as u32 {
        TMPFS | RAMFS => Some("is in memory, and will not survive a reboot"),
        kind if kind == OVERLAYFS || (in_container && device(file) == device(Path::new("/"))) => {
            Some("is in a container's own file system, and will not survive the container")
        }
        _ => file.starts_with("/tmp").then_some("is under /tmp, and may not survive a reboot"),
    }
}

#[cfg(test)]
mod tests {
    use std::os::unix::fs::{PermissionsExt, symlink};

    use super::*;

    #[test]
    fn a_world_writable_directory_or_a_symbolic_link_is_skipped() {
        let base = tempfile::tempdir().unwrap();
        let [open, link, new] = ["open", "link", "new"]
            .map(|name| OwnedPath::resolve(&base.path().join(name)).unwrap());
        fs::create_dir(&open.path).unwrap();
        fs::set_permissions(&open.path, fs::Permissions::from_mode(0o777)).unwrap();
        symlink(base.path(), &link.path).unwrap();

        assert!(create_first_private([open.clone(), link.clone()]).is_err());
        assert_eq!(create_first_private([open, link, new.clone()]), Ok(new.clone()));
        assert_eq!(fs::metadata(new.path).unwrap().mode() & 0o777, 0o700);
    }
}
