//! The attributes and resource limits of this process and its threads.

use std::ffi::CString;
use std::os::unix::process::ExitStatusExt;
use std::process::{ExitCode, ExitStatus};
use std::{fs, panic};

use rustix::process::{
    DumpableBehavior, Resource, Rlimit, configure_io_flusher_behavior, getrlimit,
    set_dumpable_behavior, setrlimit,
};
use rustix::time::{ClockId, clock_gettime};

use super::signals;
use crate::error::{Context, Error, ErrorCode, Result};

/// The descriptors that any command may need at once. tokio panics if it is refused its first few.
pub const BASE_DESCRIPTORS: u64 = 32;

/// Disables core dumps, raises resource limits and sets up signals. Call it before any key is read,
/// and before the process has a second thread.
pub fn harden_process() -> Result<()> {
    sluicebox_storage::limit_malloc_arenas();
    signals::initialize_signals()?;
    raise_limit(Resource::Memlock, u64::MAX);
    reserve_descriptors(BASE_DESCRIPTORS)?;
    disable_core_dumps()
}

/// Makes a panic in any thread exit the process. The volume recovers as after a crash.
///
/// Otherwise the other threads would continue on state that may be inconsistent.
pub fn exit_on_panic() {
    let report_panic = panic::take_hook();
    panic::set_hook(Box::new(move |info| {
        report_panic(info);
        tracing::error!(
            "the server stops after an internal error; everything that was flushed is safe"
        );
        std::process::exit(ErrorCode::Failure as i32);
    }));
}

/// Also prevents the user's other processes from reading this process's memory.
pub fn disable_core_dumps() -> Result<()> {
    set_dumpable_behavior(DumpableBehavior::NotDumpable).context("cannot turn off core dumps")
}

/// Tells the kernel whether this thread, and what it starts, is on the path of write-back.
///
/// Without this, an allocation here can wait for dirty pages of a file system on the volume,
/// which only this process can clean. It needs `CAP_SYS_RESOURCE`.
pub fn set_io_flusher(enabled: bool) {
    if let Err(error) = configure_io_flusher_behavior(enabled) {
        tracing::debug!("PR_SET_IO_FLUSHER is not available: {error}");
    }
}

/// Raises the limit on open files, up to the hard limit, so that `count` more can be opened.
/// Returns how many more can be opened. Fails if that is less than `BASE_DESCRIPTORS`.
pub fn reserve_descriptors(count: u64) -> Result<u64> {
    let open_count = fs::read_dir("/proc/self/fd").map_or(3, |entries| entries.count() as u64);
    let limit = raise_limit(Resource::Nofile, open_count + count);
    match limit.saturating_sub(open_count) {
        free_count @ BASE_DESCRIPTORS.. => Ok(free_count),
        _ => Err(Error::failure(format!(
            "the limit on open files is {limit}, expected at least {}",
            open_count + BASE_DESCRIPTORS
        ))
        .with_hint("raise it with `ulimit -n`")),
    }
}

/// Raises the soft limit to `target`, or to the hard limit if that is lower. Returns the limit in force.
fn raise_limit(resource: Resource, target: u64) -> u64 {
    let Rlimit { current, maximum } = getrlimit(resource);
    let soft = current.unwrap_or(u64::MAX);
    let raised = soft.max(target).min(maximum.unwrap_or(u64::MAX));
    setrlimit(resource, Rlimit { current: Some(raised), maximum }).map_or(soft, |()| raised)
}

/// Runs `spawn` with the I/O flusher flag cleared, so that the child does not inherit it.
pub fn spawn_without_io_flusher<T>(spawn: impl FnOnce() -> T) -> T {
    set_io_flusher(false);
    let child = spawn();
    set_io_flusher(true);
    child
}

/// A child's status, as a shell would report it.
pub fn convert_exit_status(status: ExitStatus) -> ExitCode {
    let code = status.code().or(status.signal().map(|signal| 128 + signal));
    code.and_then(|code| u8::try_from(code).ok()).map_or(ExitCode::FAILURE, ExitCode::from)
}

/// Sets the name of the calling thread, as `ps` shows it.
pub fn set_thread_name(name: &str) {
    let _ = rustix::thread::set_name(&CString::new(name).unwrap_or_default());
}

/// The CPU time that the calling thread has used.
pub fn get_thread_cpu_seconds() -> f64 {
    let time = clock_gettime(ClockId::ThreadCPUTime);
    time.tv_sec as f64 + time.tv_nsec as f64 / 1e9
}

#[cfg(test)]
mod tests {
    use std::process::Command;
    use std::{env, thread};

    #[test]
    fn a_panic_in_any_thread_ends_the_process() {
        const IS_CHILD: &str = "SLUICEBOX_TEST_PANIC";
        if env::var_os(IS_CHILD).is_some() {
            super::exit_on_panic();
            let _ = thread::spawn(|| panic!("planted")).join();
            return;
        }
        let test_name = thread::current().name().unwrap().to_owned();
        let mut child = Command::new(env::current_exe().unwrap());
        let output = child.args([&test_name, "--exact"]).env(IS_CHILD, "1").output().unwrap();
        assert_eq!(output.status.code(), Some(1));
    }
}
