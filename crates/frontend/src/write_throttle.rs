//! Backpressure on a writer while the device has a backlog.
//!
//! Writes are executed immediately, and only their replies are delayed. So throttling occupies no
//! thread, and does not delay the reads that follow the writes.

use std::pin::Pin;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use tokio::time::{Sleep, sleep};

/// The completed writes, of type `R`, whose replies are delayed. One timer releases all of them.
pub struct WriteThrottle<R> {
    delay: Duration,
    delayed_writes: Vec<R>,
    timer: Option<Pin<Box<Sleep>>>,
}

impl<R> Default for WriteThrottle<R> {
    fn default() -> Self {
        Self { delay: Duration::ZERO, delayed_writes: Vec::new(), timer: None }
    }
}

impl<R> WriteThrottle<R> {
    /// Sets the duration of the next timer. A `delay` of zero disables throttling.
    pub fn set_delay(&mut self, delay: Duration) {
        self.delay = delay;
    }

    /// Whether the caller should [`push`](Self::push) a completed write instead of replying to it.
    pub fn is_active(&self) -> bool {
        !self.delay.is_zero()
    }

    /// Delays the reply to `write`.
    pub fn push(&mut self, write: R) {
        self.delayed_writes.push(write);
    }

    /// The number of delayed writes.
    pub fn request_count(&self) -> usize {
        self.delayed_writes.len()
    }

    /// Starts the timer if a write is delayed, and is ready when that timer expires. The caller
    /// must then call [`release_writes`](Self::release_writes). If no write is delayed, returns
    /// `Pending` without registering the waker.
    pub fn poll_expired(&mut self, cx: &mut Context<'_>) -> Poll<()> {
        if self.delayed_writes.is_empty() {
            return Poll::Pending;
        }
        let timer = self.timer.get_or_insert_with(|| Box::pin(sleep(self.delay)));
        ready!(timer.as_mut().poll(cx));
        self.timer = None;
        Poll::Ready(())
    }

    /// Removes and returns all delayed writes, whether or not the timer has expired.
    pub fn release_writes(&mut self) -> impl Iterator<Item = R> {
        self.delayed_writes.drain(..)
    }
}

#[cfg(test)]
mod tests {
    use std::future::poll_fn;
    use std::time::Instant;

    use super::*;

    #[test]
    fn delayed_writes_are_released_together_after_the_delay() {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_time().build().unwrap();
        let (mut throttle, delay) = (WriteThrottle::default(), Duration::from_millis(5));
        assert!(!throttle.is_active());
        throttle.set_delay(delay);
        assert!(throttle.is_active());
        throttle.push(1);
        throttle.push(2);
        let start_time = Instant::now();
        runtime.block_on(poll_fn(|cx| throttle.poll_expired(cx)));
        assert!(start_time.elapsed() >= delay);
        assert_eq!(Vec::from_iter(throttle.release_writes()), [1, 2]);
    }
}
