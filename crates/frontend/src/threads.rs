//! The threads of a server. All start before the first client is accepted, so no request can fail
//! because a thread cannot be created.

use std::io;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::Arc;

use tokio::runtime::{Builder, Handle};
use tokio::sync::{Semaphore, oneshot};

use crate::gauge::Gauge;
use crate::semaphore::acquire_permits;

/// A closure to run on another thread.
pub type Task = Box<dyn FnOnce() + Send>;

/// Runs a task on a dedicated thread with the given name.
pub type Spawner<'a> = &'a mut dyn FnMut(&'static str, Task) -> io::Result<()>;

/// A fixed number of threads that run tasks in FIFO order. The threads exit when the last clone is
/// dropped.
#[derive(Clone)]
pub struct WorkerPool {
    queue: flume::Sender<Task>,
    thread_count: usize,
}

impl WorkerPool {
    /// Starts `thread_count` threads called `name`.
    pub fn start(name: &'static str, thread_count: usize, spawn: Spawner<'_>) -> io::Result<Self> {
        let (queue, tasks) = flume::unbounded::<Task>();
        for _ in 0..thread_count {
            let tasks = tasks.clone();
            let run_task = |task: Task| drop(catch_unwind(AssertUnwindSafe(task)));
            spawn(name, Box::new(move || tasks.iter().for_each(run_task)))?;
        }
        Ok(Self { queue, thread_count })
    }

    /// The number of tasks that can run concurrently.
    pub fn get_thread_count(&self) -> usize {
        self.thread_count
    }

    /// Queues `task`. The caller bounds the length of the queue.
    pub fn submit(&self, task: impl FnOnce() + Send + 'static) {
        // Sending fails only if `thread_count` is zero.
        let _ = self.queue.send(Box::new(task));
    }

    /// Returns a handle for one connection, whose quota is half of the threads, rounded up.
    pub fn create_handle(&self) -> WorkerHandle {
        let quota = Arc::new(Semaphore::new(self.thread_count.div_ceil(2)));
        WorkerHandle { pool: self.clone(), quota }
    }
}

/// One connection's access to a [`WorkerPool`]. Clones share the quota.
#[derive(Clone)]
pub struct WorkerHandle {
    pool: WorkerPool,
    /// One permit for each thread that the connection may occupy.
    quota: Arc<Semaphore>,
}

impl WorkerHandle {
    /// Waits for quota, and runs `call` on a worker thread. A panic in `call` becomes an error.
    pub async fn run_blocking<T: Send + 'static>(
        self,
        call: impl FnOnce() -> io::Result<T> + Send + 'static,
    ) -> io::Result<T> {
        let _permit = acquire_permits(&self.quota, 1).await;
        let (sender, receiver) = oneshot::channel();
        self.pool.submit(move || drop(sender.send(call())));
        receiver.await.map_err(|_| io::Error::other("a device call panicked"))?
    }
}

/// A thread that runs connections on a single-threaded runtime. It exits when this value is dropped.
pub struct ConnectionThread {
    runtime: Handle,
    connections: Arc<Gauge>,
    _stop_sender: oneshot::Sender<()>,
}

impl ConnectionThread {
    /// Creates the runtime, and starts its thread with `spawn`.
    pub fn start(spawn: Spawner<'_>) -> io::Result<Self> {
        let runtime = Builder::new_current_thread().enable_all().build()?;
        let handle = runtime.handle().clone();
        let (stop_sender, stop_receiver) = oneshot::channel();
        spawn("connection", Box::new(move || drop(runtime.block_on(stop_receiver))))?;
        Ok(Self { runtime: handle, connections: Arc::default(), _stop_sender: stop_sender })
    }

    /// The runtime on which to spawn a connection's task.
    pub fn runtime(&self) -> &Handle {
        &self.runtime
    }

    /// Counts the connections that are assigned to this thread. The caller increments it.
    pub fn connections(&self) -> &Arc<Gauge> {
        &self.connections
    }
}
