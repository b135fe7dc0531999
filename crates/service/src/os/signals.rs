//! Signal handling. Every handler is installed through signal-hook.

use std::ffi::c_int;
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};
use std::{fs, io};

use rustix::process::{Pid, Signal, kill_process};
use signal_hook::consts::{FORBIDDEN, SIGHUP, SIGINT, SIGTERM, SIGXFSZ};
use signal_hook::flag;
use signal_hook::iterator::backend::SignalDelivery;
use signal_hook::iterator::exfiltrator::SignalOnly;
use tokio::io::AsyncReadExt;
use tokio::net::UnixStream;

use crate::error::{Context, Error, Result};

/// `SIGRTMAX` on Linux.
const MAX_SIGNAL: c_int = 64;
const REGISTRATION_FAILED: &str = "cannot install a signal handler";

static IS_INTERRUPTED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

/// The mask of the signals that were ignored when the process started, as SIGHUP is under `nohup`.
static IGNORED_SIGNALS: LazyLock<u64> = LazyLock::new(|| {
    let status = fs::read_to_string("/proc/self/status").unwrap_or_default();
    let mask = status.lines().find_map(|line| line.strip_prefix("SigIgn:"));
    mask.and_then(|mask| u64::from_str_radix(mask.trim(), 16).ok()).unwrap_or(0)
});

/// Whether `signal` was ignored at the start. A handler would keep child processes from inheriting that.
fn is_ignored(signal: c_int) -> bool {
    *IGNORED_SIGNALS >> (signal - 1) & 1 == 1
}

/// Records the inherited signal dispositions, and makes a write past `ulimit -f` fail with
/// `EFBIG` instead of killing the process.
pub fn initialize_signals() -> Result<()> {
    if is_ignored(SIGXFSZ) {
        return Ok(());
    }
    discard_signal(SIGXFSZ).context(REGISTRATION_FAILED)
}

/// Installs a handler without effect. Unlike `SIG_IGN` or a signal mask, `exec` resets it.
fn discard_signal(signal: c_int) -> io::Result<()> {
    flag::register(signal, Arc::default()).map(drop)
}

/// Makes the process survive every signal that it can handle.
pub fn discard_all_signals() {
    for signal in (1..=MAX_SIGNAL).filter(|signal| !FORBIDDEN.contains(signal)) {
        // The C library reserves a few real-time signals.
        let _ = discard_signal(signal);
    }
}

/// The signals that ask the process to finish its work and exit.
fn list_stop_signals() -> impl Iterator<Item = c_int> {
    [SIGINT, SIGTERM].into_iter().chain((!is_ignored(SIGHUP)).then_some(SIGHUP))
}

/// After this call a stop signal does not end the process, but makes [`check_interrupted`] fail.
pub fn defer_interrupts() -> Result<()> {
    for signal in list_stop_signals() {
        flag::register(signal, Arc::clone(&IS_INTERRUPTED)).context(REGISTRATION_FAILED)?;
    }
    Ok(())
}

/// Fails if a stop signal has arrived since [`defer_interrupts`].
pub fn check_interrupted() -> Result<()> {
    if IS_INTERRUPTED.load(Ordering::Relaxed) {
        return Err(Error::failure("interrupted"));
    }
    Ok(())
}

/// Delivers the stop signals to a tokio task. After a drop they are discarded.
pub struct StopSignals(SignalDelivery<UnixStream, SignalOnly>);

impl StopSignals {
    /// Must be called inside a tokio runtime.
    pub fn register() -> Result<Self> {
        let register = || {
            let (reader, writer) = UnixStream::pair()?;
            SignalDelivery::with_pipe(reader, writer.into_std()?, SignalOnly, list_stop_signals())
        };
        register().map(Self).context(REGISTRATION_FAILED)
    }

    /// Waits for a signal. This is cancel safe.
    pub async fn wait(&mut self) {
        // The handler writes one byte for each signal.
        let _ = self.0.get_read_mut().read(&mut [0; 64]).await;
    }
}

/// Sends SIGTERM to the process `pid`, if it still exists.
pub fn terminate_process(pid: u32) {
    if let Some(pid) = Pid::from_raw(pid.cast_signed()) {
        let _ = kill_process(pid, Signal::TERM);
    }
}
