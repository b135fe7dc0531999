//! Acquires a server's threads and memory before it serves anything.

use std::io;
use std::num::NonZero;
use std::sync::mpsc::{self, Sender};
use std::thread::{self, JoinHandle};

use sluicebox_frontend::Task;

use super::budget::{Budget, Limits};
use crate::error::{Error, ErrorCode, Result};
use crate::os::{memory, process};

const STACK_BYTES: usize = 1 << 20;
/// The address space of one thread: its stack, its guard pages and its signal stack.
const THREAD_BYTES: usize = STACK_BYTES + (128 << 10);
/// The part of [`process::BASE_DESCRIPTORS`] that the server has yet to open: listeners, the main
/// runtime, the signal socket and inotify.
const OWN_DESCRIPTORS: u64 = 16;

pub struct Resources {
    pub budget: Budget,
    pub threads: ThreadReserve,
    /// Whether all of the process's memory is locked.
    pub is_memory_locked: bool,
}

impl Resources {
    /// Fails if the process's limits leave too little for a server.
    pub fn acquire(has_tls: bool, has_remote_image: bool) -> Result<Self> {
        let descriptor_count =
            process::reserve_descriptors(Budget::MAX_DESCRIPTORS as u64 + OWN_DESCRIPTORS)?;
        let mut threads = ThreadReserve::default();
        let limits = Limits {
            available_bytes: memory::count_available_bytes() as usize,
            descriptor_count: (descriptor_count - OWN_DESCRIPTORS) as usize,
            core_count: thread::available_parallelism().map_or(1, NonZero::get),
            has_tls,
            has_remote_image,
        };
        let (min_count, max_count) = Budget::new(limits).get_thread_range();
        threads.grow_to(min_count).map_err(|error| {
            Error::failure(format!(
                "cannot start the {min_count} threads that a server needs: {error}"
            ))
            .with_hint("raise `ulimit -u`, or the cgroup's pids.max")
        })?;
        let available_bytes = limits.available_bytes.saturating_sub((min_count + 1) * THREAD_BYTES);
        let budget = Budget::new(Limits { available_bytes, ..limits });

        // While this is mapped, the optional threads' stacks cannot take the address space that the heap will
        // need, and locking succeeds only if the limit covers the heap at its largest. No page of it is touched.
        let mut heap_reservation = Vec::<u8>::new();
        heap_reservation.try_reserve_exact(budget.memory_bytes).map_err(|_| {
            let message = format!(
                "cannot reserve the {} MiB that a server may need",
                budget.memory_bytes >> 20
            );
            Error::new(ErrorCode::OutOfMemory, message)
                .with_hint("raise `ulimit -v` and `ulimit -d`")
        })?;
        if let Err(error) = threads.grow_to(max_count) {
            // The limit is shared with the user's other processes, such as the clients.
            let thread_count = min_count.midpoint(threads.0.len());
            threads.shrink_to(thread_count);
            tracing::warn!("the server runs on {thread_count} threads, not {max_count}: {error}");
        }
        let is_memory_locked = sluicebox_cipher::lock_all_memory().is_ok();
        drop(std::hint::black_box(heap_reservation));
        Ok(Self { budget: budget.fit_to_threads(threads.0.len()), threads, is_memory_locked })
    }
}

/// Started threads that each wait for one task. Threads without a task end when this is dropped.
#[derive(Default)]
pub struct ThreadReserve(Vec<(Sender<NamedTask>, JoinHandle<()>)>);

type NamedTask = (&'static str, Task);

impl ThreadReserve {
    fn grow_to(&mut self, thread_count: usize) -> io::Result<()> {
        // A thread maps its signal stack once it runs, and panics if that is refused.
        let mappable_count = memory::count_mappable_bytes() as usize / THREAD_BYTES;
        for index in 0..thread_count.saturating_sub(self.0.len()) {
            if index == mappable_count {
                return Err(io::Error::other(
                    "`ulimit -v` or `ulimit -d` is too low for another thread stack",
                ));
            }
            let (sender, receiver) = mpsc::channel::<NamedTask>();
            let thread = thread::Builder::new().stack_size(STACK_BYTES).spawn(move || {
                if let Ok((name, task)) = receiver.recv() {
                    process::set_thread_name(name);
                    task();
                }
            })?;
            self.0.push((sender, thread));
        }
        Ok(())
    }

    fn shrink_to(&mut self, thread_count: usize) {
        for (sender, thread) in self.0.drain(thread_count..) {
            drop(sender);
            let _ = thread.join();
        }
    }

    /// Runs `task` on a reserved thread, and sets the thread's name to `name`.
    pub fn assign(&mut self, name: &'static str, task: Task) -> io::Result<JoinHandle<()>> {
        let build_error = || io::Error::other(format!("the budget has no thread left for {name}"));
        let (sender, thread) = self.0.pop().ok_or_else(build_error)?;
        sender.send((name, task)).map_err(|_| build_error())?;
        Ok(thread)
    }
}
