//! Running child processes, polling, and cleanup after a signal.

use std::process::{Child, Command};
use std::sync::atomic::{AtomicBool, Ordering};
use std::sync::{Arc, LazyLock};
use std::thread::sleep;
use std::time::{Duration, Instant};

use anyhow::{Context, Result, ensure};
use signal_hook::consts::TERM_SIGNALS;

const WAIT_TIMEOUT: Duration = Duration::from_secs(60);

static INTERRUPTED: LazyLock<Arc<AtomicBool>> = LazyLock::new(Arc::default);

/// Makes termination signals set a flag for [`fail_if_interrupted`], so that destructors kill the
/// servers and delete their images.
pub fn defer_interrupts() -> Result<()> {
    for &signal in TERM_SIGNALS {
        signal_hook::flag::register(signal, Arc::clone(&INTERRUPTED))?;
    }
    Ok(())
}

/// Fails if a termination signal has arrived since [`defer_interrupts`].
pub fn fail_if_interrupted() -> Result<()> {
    ensure!(!INTERRUPTED.load(Ordering::Relaxed), "interrupted");
    Ok(())
}

/// Runs `command` to completion. Fails with its standard error if its exit status is not 0.
pub fn run_command(command: &mut Command) -> Result<()> {
    let output = command.output().with_context(|| describe_spawn_failure(command))?;
    fail_if_interrupted()?;
    let stderr = String::from_utf8_lossy(&output.stderr);
    ensure!(output.status.success(), "{command:?} failed ({}): {stderr}", output.status);
    Ok(())
}

/// Starts `command`. The error names the packages that the benchmarks need.
pub fn spawn(command: &mut Command) -> Result<Child> {
    command.spawn().with_context(|| describe_spawn_failure(command))
}

fn describe_spawn_failure(command: &Command) -> String {
    format!(
        "cannot start {}; on Debian, install fio, nbdkit, libnbd-bin, qemu-utils and cryptsetup-bin",
        command.get_program().display()
    )
}

/// Calls `condition` until it returns true. Fails with `description` after 60 seconds.
pub fn wait_until(description: &str, mut condition: impl FnMut() -> Result<bool>) -> Result<()> {
    let start = Instant::now();
    while !condition()? {
        fail_if_interrupted()?;
        ensure!(
            start.elapsed() < WAIT_TIMEOUT,
            "timed out after {WAIT_TIMEOUT:?} waiting for {description}"
        );
        sleep(Duration::from_millis(5));
    }
    Ok(())
}

/// Calls `action`, and returns its duration in seconds.
pub fn measure_seconds<T>(action: impl FnOnce() -> Result<T>) -> Result<f64> {
    let start = Instant::now();
    action()?;
    Ok(start.elapsed().as_secs_f64())
}
