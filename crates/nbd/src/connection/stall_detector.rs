//! Detects a client that holds pooled buffers without transferring data.

use std::pin::Pin;
use std::task::{Context, Poll, ready};

use tokio::time::{Instant, Sleep, sleep};

use crate::limits::{MIN_PROGRESS_BYTES, STALL_TIMEOUT};

/// A period in which pooled buffers wait for the client. [`MIN_PROGRESS_BYTES`] end it.
struct Stall {
    start_time: Instant,
    transferred_bytes: u64,
}

#[derive(Default)]
pub struct StallDetector {
    stall: Option<Stall>,
    /// Keeps running when a stall ends, because resetting a timer for each request is slow.
    timer: Option<Pin<Box<Sleep>>>,
}

impl StallDetector {
    /// Records that `byte_count` bytes were sent or received.
    pub fn record_transfer(&mut self, byte_count: usize) {
        if let Some(stall) = &mut self.stall {
            stall.transferred_bytes += byte_count as u64;
        }
        self.stall.take_if(|stall| stall.transferred_bytes >= MIN_PROGRESS_BYTES);
    }

    /// Ready if `is_contended`, and a stall with `holds_buffers` has lasted [`STALL_TIMEOUT`].
    pub fn poll_timeout(
        &mut self,
        cx: &mut Context<'_>,
        holds_buffers: bool,
        is_contended: bool,
    ) -> Poll<()> {
        if !holds_buffers {
            self.stall = None;
            return Poll::Pending;
        }
        let begin_stall = || Stall { start_time: Instant::now(), transferred_bytes: 0 };
        let start_time = self.stall.get_or_insert_with(begin_stall).start_time;
        loop {
            // Contention does not wake this task, so the timer fires several times per timeout.
            let timer = self.timer.get_or_insert_with(|| Box::pin(sleep(STALL_TIMEOUT / 10)));
            ready!(timer.as_mut().poll(cx));
            self.timer = None;
            if is_contended && start_time.elapsed() >= STALL_TIMEOUT {
                return Poll::Ready(());
            }
        }
    }
}
