//! A counter that stays correct when a future is dropped or a task panics.

use std::sync::Arc;

/// Counts the live guards that [`Gauge::increment`] has returned.
#[derive(Default)]
pub struct Gauge(Arc<()>);

impl Gauge {
    /// Adds one to the count until the returned guard is dropped.
    pub fn increment(&self) -> impl Send + use<> {
        Arc::clone(&self.0)
    }

    /// The number of live guards.
    pub fn count(&self) -> usize {
        Arc::strong_count(&self.0) - 1
    }
}
