//! Fault injection. The disks of one machine share an injector, so a power cut stops all of them.

use std::io;

use parking_lot::Mutex;

/// A fault that is injected at one disk operation.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Fault {
    /// This operation and all later ones fail: the server has lost power or has been killed.
    Stop,
    /// This operation fails with EIO. A write may be partial, and a sync may lose unsynced writes.
    Error,
}

#[derive(Default)]
struct InjectorState {
    operation_count: u64,
    /// The pending fault, and the value of `operation_count` at which it is injected.
    scheduled: Option<(u64, Fault)>,
    is_stopped: bool,
    error_count: u64,
}

/// Counts disk operations, and injects a fault at a scheduled one.
#[derive(Default)]
pub struct FaultInjector(Mutex<InjectorState>);

impl FaultInjector {
    /// Injects `fault` after `operation_count` more operations. Replaces any pending fault.
    pub fn schedule(&self, operation_count: u64, fault: Fault) {
        let mut state = self.0.lock();
        state.scheduled = Some((state.operation_count + operation_count, fault));
    }

    /// Cancels the pending fault, and lets operations succeed again after a [`Fault::Stop`].
    pub fn clear(&self) {
        let mut state = self.0.lock();
        (state.scheduled, state.is_stopped) = (None, false);
    }

    /// Whether a [`Fault::Stop`] has been injected since the last [`clear`](Self::clear).
    pub fn is_stopped(&self) -> bool {
        self.0.lock().is_stopped
    }

    /// The number of I/O errors injected so far.
    pub fn error_count(&self) -> u64 {
        self.0.lock().error_count
    }

    /// Whether a fault has been injected since [`error_count`](Self::error_count) returned
    /// `earlier_error_count`.
    pub fn has_injected_since(&self, earlier_error_count: u64) -> bool {
        self.is_stopped() || self.error_count() > earlier_error_count
    }

    /// Counts an error that was injected without being scheduled.
    pub(crate) fn count_error(&self) {
        self.0.lock().error_count += 1;
    }

    /// Counts an operation, and returns the fault to inject into it.
    pub(crate) fn count_operation(&self) -> Option<Fault> {
        let mut state = self.0.lock();
        let index = state.operation_count;
        state.operation_count += 1;
        let fault = state.scheduled.take_if(|(due, _)| *due == index).map(|(_, fault)| fault);
        state.is_stopped |= fault == Some(Fault::Stop);
        state.error_count += u64::from(fault == Some(Fault::Error));
        if state.is_stopped { Some(Fault::Stop) } else { fault }
    }
}

impl From<Fault> for io::Error {
    fn from(_: Fault) -> Self {
        const EIO: i32 = 5;
        Self::from_raw_os_error(EIO)
    }
}
