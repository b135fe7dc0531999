//! The account that owns new files and sockets: the process's user, or the user who ran sudo.

use std::ffi::CString;
use std::path::PathBuf;
use std::{env, io, panic, thread};

use nix::unistd::{self, Group, User};
use rustix::process::{Gid, Uid, getegid, geteuid};
use rustix::thread::{set_thread_groups, set_thread_res_gid, set_thread_res_uid};

use super::process;
use crate::error::{Context, Error, Result};

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Account {
    uid: Uid,
    gid: Gid,
}

impl Account {
    /// The account that the process runs as.
    pub fn current() -> Self {
        Self { uid: geteuid(), gid: getegid() }
    }

    /// The account that ran sudo, or else the current account.
    pub fn detect_caller() -> Self {
        let parse_id = |name| env::var(name).ok()?.parse().ok().filter(|&id| id != u32::MAX);
        match (parse_id("SUDO_UID"), parse_id("SUDO_GID")) {
            (Some(uid), gid) if uid != 0 && Self::current().is_root() => {
                let get_primary_group = || Some(find_user(uid)?.gid.as_raw());
                let gid = gid.or_else(get_primary_group).unwrap_or(uid);
                Self { uid: Uid::from_raw(uid), gid: Gid::from_raw(gid) }
            }
            _ => Self::current(),
        }
    }

    pub fn is_root(self) -> bool {
        self.uid.is_root()
    }

    pub fn uid(self) -> u32 {
        self.uid.as_raw()
    }

    /// Under sudo `$HOME` is root's, so another account's home comes from the user database.
    pub fn find_home_directory(self) -> Option<PathBuf> {
        let home = if self == Self::current() {
            env::home_dir()
        } else {
            Some(find_user(self.uid())?.dir)
        };
        home.filter(|home| home.is_absolute())
    }

    /// Runs `work` with this account's credentials. New files then belong to the account, and a
    /// symbolic link in its directories cannot redirect a write by root.
    pub fn run_as<T: Send>(self, work: impl FnOnce() -> Result<T> + Send) -> Result<T> {
        if self == Self::current() {
            return work();
        }
        // Linux keeps credentials per thread, so the rest of the process stays root.
        let result = thread::scope(|scope| {
            let worker = thread::Builder::new().spawn_scoped(scope, || {
                self.set_thread_credentials()
                    .context(format_args!("cannot switch to user {}", self.uid()))?;
                // A change of credentials resets this setting.
                process::disable_core_dumps()?;
                work()
            });
            worker.map(|worker| worker.join())
        });
        result
            .context("cannot start a thread")?
            .unwrap_or_else(|payload| panic::resume_unwind(payload))
    }

    fn set_thread_credentials(self) -> io::Result<()> {
        set_thread_groups(&self.list_groups().unwrap_or_default())?;
        set_thread_res_gid(None, self.gid, None)?;
        Ok(set_thread_res_uid(None, self.uid, None)?)
    }

    fn list_groups(self) -> Option<Vec<Gid>> {
        let name = CString::new(find_user(self.uid())?.name).ok()?;
        let groups = unistd::getgrouplist(&name, self.gid.as_raw().into()).ok()?;
        Some(groups.iter().map(|group| Gid::from_raw(group.as_raw())).collect())
    }
}

fn find_user(uid: u32) -> Option<User> {
    User::from_uid(uid.into()).ok()?
}

/// Finds a group by name or number.
pub fn find_group_id(name: &str) -> Result<u32> {
    let group = Group::from_name(name).ok().flatten();
    group.map(|group| group.gid.as_raw()).or_else(|| name.parse().ok()).ok_or_else(|| {
        Error::failure(format!("there is no group called {name}"))
            .with_hint("`getent group` lists the groups")
    })
}

/// Fails unless the process is root. `command` is the name for the error message.
pub fn check_root(command: &str) -> Result<()> {
    if Account::current().is_root() {
        return Ok(());
    }
    Err(Error::failure(format!("`sluicebox {command}` needs root, to manage /dev/nbdN"))
        .with_hint("run it with sudo; it still uses your own counter"))
}
