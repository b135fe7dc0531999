//! Progress on standard error. Nothing is drawn unless that is a terminal.

use std::sync::mpsc::{self, RecvTimeoutError, Sender};
use std::thread::{self, JoinHandle};
use std::time::Duration;

use indicatif::{ProgressBar, ProgressFinish, ProgressStyle};
use sluicebox_service::ui::Progress;

const TICK_INTERVAL: Duration = Duration::from_millis(100);

/// A bar that clears itself when it is dropped.
pub struct TerminalProgress {
    bar: ProgressBar,
    /// The thread that animates a spinner, and the channel whose closing ends that thread.
    ticker: Option<(JoinHandle<()>, Sender<()>)>,
}

impl TerminalProgress {
    pub fn start_bar(label: &'static str) -> Self {
        Self::new(label, "{msg} {wide_bar} {bytes}/{total_bytes}, {bytes_per_sec}, {eta} left")
    }

    pub fn start_spinner(label: &'static str) -> Self {
        let mut progress = Self::new(label, "{spinner} {msg} ({elapsed})");
        if !progress.bar.is_hidden() {
            // indicatif's ticker panics if it cannot start its thread. Here the spinner is then
            // static.
            let (bar, (stop, stopped)) = (progress.bar.clone(), mpsc::channel());
            let ticker = thread::Builder::new().spawn(move || {
                while stopped.recv_timeout(TICK_INTERVAL) == Err(RecvTimeoutError::Timeout) {
                    bar.tick();
                }
            });
            progress.bar.tick();
            progress.ticker = ticker.ok().map(|ticker| (ticker, stop));
        }
        progress
    }

    fn new(label: &'static str, template: &str) -> Self {
        let style = ProgressStyle::with_template(template).expect("the templates are constants");
        let bar = ProgressBar::no_length().with_style(style).with_message(label);
        Self { bar: bar.with_finish(ProgressFinish::AndClear), ticker: None }
    }
}

impl Progress for TerminalProgress {
    fn update(&self, done_bytes: u64, total_bytes: u64) {
        self.bar.set_length(total_bytes);
        self.bar.set_position(done_bytes);
    }
}

impl Drop for TerminalProgress {
    fn drop(&mut self) {
        if let Some((ticker, stop)) = self.ticker.take() {
            drop(stop);
            let _ = ticker.join();
        }
    }
}
