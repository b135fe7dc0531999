//! The client's blocking interface, which runs on the callers' threads.

use std::io::{self, ErrorKind};
use std::ops::Range;
use std::sync::{Arc, mpsc};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use bytes::Bytes;
use parking_lot::{Mutex, MutexGuard};
use sluicebox_block::ExtentStatus;
use sluicebox_block::range::{clip_extents, overlaps, split_aligned, to_buffer_range};

use super::backlog::Change;
use super::buffer_cache::BufferCache;
use super::connection::{Connection, SharedState};
use super::limits::{
    DISCONNECT_TIMEOUT, MAX_BACKLOG_BYTES, MAX_CACHE_BYTES, MAX_RANGE_BYTES, PROBE_TIMEOUT,
};
use super::read_ahead::Fetch;
use super::reply_reader::ReplyResult;
use super::session::{ReadSource, Session, to_io_error};
use super::uri::Uri;
use crate::protocol::Command;
use crate::protocol::constants::EIO;

/// How often a read is retried after the server has failed it.
const MAX_READ_RETRIES: u64 = 32;
/// A range is a bad block after this many consecutive retries in which it fails and a control read
/// succeeds. With random failures, the probability of that is at most 4^-16.
const BAD_BLOCK_THRESHOLD: u32 = 16;

/// An export of another NBD server. Any number of threads may use it concurrently.
pub struct RemoteExport {
    shared: Arc<SharedState>,
    buffer_cache: BufferCache,
    io_thread: Mutex<Option<JoinHandle<()>>>,
}

impl RemoteExport {
    /// Makes one attempt to connect to `uri`. If `writable`, an export that cannot be written safely
    /// fails with [`ErrorKind::ReadOnlyFilesystem`].
    pub fn connect(uri: &Uri, writable: bool) -> io::Result<Self> {
        let (uri, (sender, receiver)) = (uri.clone(), mpsc::channel());
        let run_connection = async move {
            let connection = match Connection::open(&uri, writable).await {
                Ok(connection) => connection,
                Err(error) => return drop(sender.send(Err(error))),
            };
            let shared = Arc::new(SharedState::new(uri, writable, connection.export));
            drop(sender.send(Ok(Arc::clone(&shared))));
            connection.run(shared).await;
        };
        let runtime = create_runtime()?;
        let io_thread = thread::Builder::new().name("remote".into()).spawn(move || {
            // The writeback of a file system on the volume waits for this thread, so its allocations
            // must not wait for writeback. This needs CAP_SYS_RESOURCE, which a process that mounts has.
            let _ = rustix::process::configure_io_flusher_behavior(true);
            runtime.block_on(run_connection);
        })?;
        Ok(Self {
            shared: receiver.recv().map_err(io::Error::other)??,
            buffer_cache: BufferCache::default(),
            io_thread: Mutex::new(Some(io_thread)),
        })
    }

    /// The size in bytes. It never decreases.
    pub fn size(&self) -> u64 {
        self.lock_session().export.size
    }

    /// Returns the export's current size. Only a handshake reports it, so this reconnects if the
    /// export has grown.
    pub fn refresh_size(&self) -> io::Result<u64> {
        // Probes on a second connection, because a single-client server may exit on a disconnect.
        let probe_size = async {
            let uri = Uri { timeout: PROBE_TIMEOUT, ..self.shared.uri.clone() };
            let Ok(connection) = Connection::open(&uri, false).await else { return 0 };
            let size = connection.export.size;
            connection.close().await;
            size
        };
        let probed_size = create_runtime()?.block_on(probe_size);
        let mut session = self.lock_session();
        if probed_size <= session.export.size {
            return Ok(session.export.size);
        }
        let (connection_count, deadline) = (session.connection_count, self.compute_deadline());
        session.is_draining |= session.is_connected;
        self.wake_sender();
        while session.connection_count == connection_count {
            if self.shared.session_changed.wait_until(&mut session, deadline).timed_out() {
                return Err(self.create_timeout_error(&session));
            }
        }
        Ok(session.export.size)
    }

    /// Fills `buffer` from `offset`. The error is the OS error `EIO` only if the range fails
    /// repeatedly while another range is readable, so an outage is never reported as a bad block.
    pub fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        let mut session = self.lock_session();
        let range = session.check_bounds(offset, buffer.len()).ok_or(ErrorKind::UnexpectedEof)?;
        if session.is_unresponsive && !session.is_available(&range) {
            // Sends a probe, because only a reply clears `is_unresponsive`.
            session.queue_prefetch(&(range.start..range.start + 1));
            self.wake_sender();
            return Err(self.create_timeout_error(&session));
        }
        for (part, source) in self.resolve_read(session, &range) {
            let bytes = match source {
                ReadSource::Backlog(bytes) => bytes,
                ReadSource::Fetch(fetch) => match self.wait_for_fetch(&fetch)? {
                    Ok(reply) => fetch.slice_reply(reply, &part),
                    Err(_) => self.retry_read(&part)?,
                },
            };
            buffer[to_buffer_range(&part, offset)].copy_from_slice(&bytes);
        }
        Ok(())
    }

    /// Fills `buffer` from `offset` and returns true if that needs no round trip. Otherwise
    /// prefetches the missing bytes and returns false.
    pub fn try_read(&self, offset: u64, buffer: &mut [u8]) -> bool {
        let session = self.lock_session();
        let Some(range) = session.check_bounds(offset, buffer.len()) else { return false };
        if !session.is_available(&range) {
            drop(session);
            self.read_ahead(range);
            return false;
        }
        for (part, source) in self.resolve_read(session, &range) {
            let bytes = match source {
                ReadSource::Backlog(bytes) => bytes,
                ReadSource::Fetch(fetch) => match fetch.result.get() {
                    Some(Ok(reply)) => fetch.slice_reply(reply, &part),
                    _ => return false,
                },
            };
            buffer[to_buffer_range(&part, offset)].copy_from_slice(&bytes);
        }
        true
    }

    /// Prefetches `range`, or as much of it as fills half of the read-ahead cache.
    pub fn read_ahead(&self, range: Range<u64>) {
        let end = range.end.min(range.start.saturating_add(MAX_CACHE_BYTES as u64 / 2));
        self.lock_session().queue_prefetch(&(range.start..end));
        self.wake_sender();
    }

    /// Removes `range` from the read-ahead cache.
    pub fn invalidate_cache(&self, range: Range<u64>) {
        self.lock_session().cache.remove(range);
    }

    /// Returns the extents of a non-empty prefix of `length` bytes from `offset`. Bytes whose status
    /// the server does not report, and unflushed writes, are reported as data.
    pub fn query_extents(&self, offset: u64, length: u64) -> io::Result<Vec<ExtentStatus>> {
        let data_up_to =
            |end| vec![ExtentStatus { length: end - offset, hole: false, zero: false }];
        let session = self.lock_session();
        let mut range = (session.check_bounds(offset, length.min(MAX_RANGE_BYTES) as usize))
            .filter(|range| !range.is_empty())
            .ok_or(ErrorKind::UnexpectedEof)?;
        let first_write = session.backlog.find_written(&range).next();
        match first_write {
            Some((part, _)) if part.start == offset => return Ok(data_up_to(part.end)),
            Some((part, _)) => range.end = part.start,
            None => {}
        }
        if session.export.reply_format.allocation_context_id.is_none() {
            return Ok(data_up_to(range.end));
        }
        drop(session);
        let fetch = self.start_fetch(Command::BlockStatus, &range)?;
        let reported = self.wait_for_fetch(&fetch)?.iter().flat_map(|reply| &reply.extents);
        let extents = clip_extents(reported.copied(), fetch.range.start, &range);
        Ok(if extents.is_empty() { data_up_to(range.end) } else { extents })
    }

    /// Appends a write to the backlog, and blocks only if that is full. The range must have the
    /// server's alignment, which is at most 4 KiB.
    pub fn write(&self, offset: u64, bytes: &[u8]) -> io::Result<()> {
        let session = self.lock_session();
        let range = session.check_bounds(offset, bytes.len()).ok_or(ErrorKind::StorageFull)?;
        if !self.shared.writable {
            return Err(ErrorKind::ReadOnlyFilesystem.into());
        }
        if !range.is_empty() && session.align_range(&range) != range {
            let alignment = session.export.alignment;
            let message = format!("write range {range:?} is not aligned to {alignment} bytes");
            return Err(io::Error::new(ErrorKind::InvalidInput, message));
        }
        if session.backlog.is_out_of_space() {
            return Err(ErrorKind::StorageFull.into());
        }
        let chunk_size = session.export.chunk_size as usize;
        drop(session);
        for (start, chunk) in (offset..).step_by(chunk_size).zip(bytes.chunks(chunk_size)) {
            let range = start..start + chunk.len() as u64;
            let data = self.buffer_cache.copy_bytes(chunk);
            self.queue_change(Change { command: Command::Write, range, data })?;
        }
        Ok(())
    }

    /// Whether the backlog is more than three quarters full, so that a write may soon block.
    pub fn is_congested(&self) -> bool {
        self.lock_session().backlog.memory_bytes() > MAX_BACKLOG_BYTES * 3 / 4
    }

    /// Trims the whole blocks in `range`, if the server supports it. Their contents become undefined.
    pub fn trim(&self, range: Range<u64>) -> io::Result<()> {
        let export = self.lock_session().export;
        if !(export.can_trim && self.shared.writable) {
            return Ok(());
        }
        let end = range.end.min(export.size) / export.alignment * export.alignment;
        let start = range.start.min(end).next_multiple_of(export.alignment);
        split_aligned(start..end, MAX_RANGE_BYTES).try_for_each(|range| {
            self.queue_change(Change { command: Command::Trim, range, data: Bytes::new() })
        })
    }

    /// Makes every write that has returned durable. After an error, no change is sent again.
    pub fn flush(&self) -> io::Result<()> {
        let mut session = self.lock_session();
        if !session.export.can_flush {
            return Ok(());
        }
        self.check_fatal_error(&mut session)?;
        let marker = session.backlog.push(Change::FLUSH);
        self.wake_sender();
        self.wait_for_backlog(&mut session, |session| session.backlog.is_durable(marker))
    }

    /// Closes the connection, even if another thread still uses this export. Later calls time out.
    pub fn disconnect(&self) {
        self.shared.stop.cancel();
        self.wake_sender();
        let _ = self.io_thread.lock().take().map(JoinHandle::join);
    }

    fn queue_change(&self, change: Change) -> io::Result<()> {
        let mut session = self.lock_session();
        let has_capacity = |session: &Session| session.backlog.memory_bytes() < MAX_BACKLOG_BYTES;
        self.wait_for_backlog(&mut session, has_capacity)?;
        self.check_fatal_error(&mut session)?;
        session.cache.remove(change.range.clone());
        session.backlog.push(change);
        drop(session);
        self.wake_sender();
        Ok(())
    }

    /// Waits until `condition` is true. The timeout restarts whenever the server acknowledges more
    /// of the changes that preceded this call, and its expiry is the session's fatal error.
    fn wait_for_backlog(
        &self,
        session: &mut MutexGuard<'_, Session>,
        condition: impl Fn(&Session) -> bool,
    ) -> io::Result<()> {
        let (end_sequence, mut timer) = (session.backlog.next_sequence(), None);
        while !condition(session) {
            self.check_fatal_error(session)?;
            let progress = session.backlog.max_acknowledged().min(end_sequence);
            timer.take_if(|(previous_progress, _)| *previous_progress < progress);
            let (_, deadline) = *timer.get_or_insert_with(|| (progress, self.compute_deadline()));
            if Instant::now() >= deadline {
                session.fatal_error = Some(self.create_timeout_error(session).to_string());
                self.shared.failed.cancel();
                self.shared.session_changed.notify_all();
            } else {
                self.shared.session_changed.wait_until(session, deadline);
            }
        }
        Ok(())
    }

    /// Returns the session's fatal error, if any. The caller may then let another writer use the
    /// export, so this first waits for the I/O thread to abort the changes in flight.
    fn check_fatal_error(&self, session: &mut MutexGuard<'_, Session>) -> io::Result<()> {
        let Some(message) = session.fatal_error.clone() else { return Ok(()) };
        let is_aborting = |session: &mut Session| session.has_changes_in_flight();
        self.shared.session_changed.wait_while_for(session, is_aborting, DISCONNECT_TIMEOUT);
        Err(io::Error::new(ErrorKind::TimedOut, message))
    }

    /// Retries a failed read of `range`. After each failure, a control read of another byte
    /// distinguishes a bad block from a server that fails all reads.
    fn retry_read(&self, range: &Range<u64>) -> io::Result<Bytes> {
        let size = self.size();
        let other_byte = [size - 1..size, 0..1].into_iter().find(|byte| !overlaps(byte, range));
        let control_range = other_byte.as_ref().unwrap_or(range);
        let (mut isolated_failure_count, mut error_code) = (0, EIO);
        for retry_index in 0..MAX_READ_RETRIES {
            let fetch = self.start_fetch(Command::Read, range)?;
            match self.wait_for_fetch(&fetch)? {
                Ok(reply) => return Ok(fetch.slice_reply(reply, range)),
                Err(code) => error_code = *code,
            }
            let control_fetch = self.start_fetch(Command::Read, control_range)?;
            let is_isolated = self.wait_for_fetch(&control_fetch)?.is_ok() && error_code == EIO;
            isolated_failure_count = if is_isolated { isolated_failure_count + 1 } else { 0 };
            if isolated_failure_count == BAD_BLOCK_THRESHOLD {
                return Err(to_io_error(EIO));
            }
            thread::sleep(Duration::from_millis(retry_index));
        }
        let cause = to_io_error(error_code);
        Err(io::Error::other(format!("the remote storage fails reads: {cause}")))
    }

    /// Returns a source for each part of `range`, and unlocks `session`.
    fn resolve_read(
        &self,
        mut session: MutexGuard<'_, Session>,
        range: &Range<u64>,
    ) -> Vec<(Range<u64>, ReadSource)> {
        let sources = session.resolve_read(range);
        if session.has_queued_fetches() {
            self.wake_sender();
        }
        sources
    }

    fn start_fetch(&self, command: Command, range: &Range<u64>) -> io::Result<Arc<Fetch>> {
        let mut session = self.lock_session();
        if session.is_unresponsive {
            return Err(self.create_timeout_error(&session));
        }
        self.wake_sender();
        Ok(session.queue_fetch(command, range))
    }

    fn wait_for_fetch<'a>(&self, fetch: &'a Fetch) -> io::Result<&'a ReplyResult> {
        let (mut session, deadline) = (self.lock_session(), self.compute_deadline());
        loop {
            if let Some(result) = fetch.result.get() {
                return Ok(result);
            }
            if fetch.completed.wait_until(&mut session, deadline).timed_out() {
                session.is_unresponsive = !session.is_connected || !session.is_idle();
                return Err(self.create_timeout_error(&session));
            }
        }
    }

    fn compute_deadline(&self) -> Instant {
        Instant::now() + self.shared.uri.timeout
    }

    fn create_timeout_error(&self, session: &Session) -> io::Error {
        let cause = session.last_error.as_deref().unwrap_or("the server does not reply");
        let seconds = self.shared.uri.timeout.as_secs();
        let message = format!("gave up on the remote storage after {seconds} s: {cause}");
        io::Error::new(ErrorKind::TimedOut, message)
    }

    fn wake_sender(&self) {
        self.shared.sender_wakeup.notify_one();
    }

    fn lock_session(&self) -> MutexGuard<'_, Session> {
        self.shared.session.lock()
    }
}

impl Drop for RemoteExport {
    fn drop(&mut self) {
        self.disconnect();
    }
}

fn create_runtime() -> io::Result<tokio::runtime::Runtime> {
    tokio::runtime::Builder::new_current_thread().enable_all().build()
}
