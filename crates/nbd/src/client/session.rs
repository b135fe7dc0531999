//! The client's queued and in-flight requests, which outlive any one connection. It does no I/O.

use std::collections::{HashMap, VecDeque};
use std::io;
use std::ops::Range;
use std::sync::{Arc, Weak};
use std::time::Instant;

use bytes::Bytes;
use sluicebox_block::range::split_aligned;

use super::backlog::Backlog;
use super::handshake::ExportInfo;
use super::limits::{MAX_IN_FLIGHT, MAX_QUEUED_PREFETCHES};
use super::read_ahead::{Fetch, ReadAheadCache, StreamDetector};
use super::reply_reader::{ReplyResult, SentRequest};
use crate::protocol::constants::{EPERM, ESHUTDOWN};
use crate::protocol::{Command, Request};

/// The source of one part of a read.
pub enum ReadSource {
    Backlog(Bytes),
    Fetch(Arc<Fetch>),
}

/// The recipient of a request's reply.
enum RequestOwner {
    Fetch(Weak<Fetch>),
    Backlog { sequence: u64 },
}

pub struct Session {
    pub export: ExportInfo,
    pub backlog: Backlog,
    pub cache: ReadAheadCache,
    /// The number of connections that have been established, including the current one.
    pub connection_count: u64,
    pub is_connected: bool,
    /// The current connection sends no more requests, and closes when none is in flight.
    pub is_draining: bool,
    /// A read has timed out, and no reply has arrived since. Further reads fail without waiting.
    pub is_unresponsive: bool,
    /// The most recent error, for the message of a call that times out.
    pub last_error: Option<String>,
    /// The error after which no change is sent again. A caller that receives it may let another
    /// writer use the export.
    pub fatal_error: Option<String>,
    writable: bool,
    stream_detector: StreamDetector,
    /// The unsent fetches that a caller waits for. They have priority over `prefetch_queue`.
    demand_queue: VecDeque<Weak<Fetch>>,
    prefetch_queue: VecDeque<Weak<Fetch>>,
    /// Keyed by cookie.
    in_flight: HashMap<u64, (SentRequest, RequestOwner)>,
    last_cookie: u64,
}

impl Session {
    pub fn new(export: ExportInfo, writable: bool) -> Self {
        Self {
            export,
            backlog: Backlog::default(),
            cache: ReadAheadCache::default(),
            connection_count: 1,
            is_connected: true,
            is_draining: false,
            is_unresponsive: false,
            last_error: None,
            fatal_error: None,
            writable,
            stream_detector: StreamDetector::default(),
            demand_queue: VecDeque::new(),
            prefetch_queue: VecDeque::new(),
            in_flight: HashMap::new(),
            last_cookie: 0,
        }
    }

    /// Returns the range of `length` bytes from `offset`, if it lies within the export.
    pub fn check_bounds(&self, offset: u64, length: usize) -> Option<Range<u64>> {
        let end = offset.checked_add(length as u64)?;
        (end <= self.export.size).then_some(offset..end)
    }

    /// Extends `range` to the server's alignment, and clips it to the export.
    pub fn align_range(&self, range: &Range<u64>) -> Range<u64> {
        let ExportInfo { size, alignment, .. } = self.export;
        let end = range.end.min(size).next_multiple_of(alignment).min(size);
        (range.start / alignment * alignment).min(end)..end
    }

    /// Queues a request that covers `range`, for which the caller will wait.
    pub fn queue_fetch(&mut self, command: Command, range: &Range<u64>) -> Arc<Fetch> {
        let fetch = Fetch::new(command, self.align_range(range));
        self.demand_queue.push_back(Arc::downgrade(&fetch));
        fetch
    }

    /// Whether each byte of `range` is in the backlog or in a successful prefetch.
    pub fn is_available(&self, range: &Range<u64>) -> bool {
        let has_succeeded = |fetch: &Fetch| matches!(fetch.result.get(), Some(Ok(_)));
        self.find_missing(range).is_empty()
            && self.cache.find_cached(range).all(|(_, fetch)| has_succeeded(fetch))
    }

    /// Returns a source for each part of `range`, and queues fetches for the missing parts. Removes
    /// `range` from the cache, and reads ahead if `range` continues a stream.
    pub fn resolve_read(&mut self, range: &Range<u64>) -> Vec<(Range<u64>, ReadSource)> {
        let written =
            self.backlog.find_written(range).map(|(part, data)| (part, ReadSource::Backlog(data)));
        let cached = (self.cache.find_cached(range))
            .map(|(part, fetch)| (part, ReadSource::Fetch(fetch.clone())));
        let mut sources: Vec<_> = written.chain(cached).collect();
        for part in self.find_missing(range) {
            let fetch = self.queue_fetch(Command::Read, &part);
            sources.push((part, ReadSource::Fetch(fetch)));
        }
        self.cache.remove(range.clone());
        if let Some(window) = self.stream_detector.record_read(range) {
            self.queue_prefetch(
                &(window.start..window.end.next_multiple_of(self.export.chunk_size)),
            );
        }
        sources
    }

    /// Queues reads into the cache for the missing parts of `range`.
    pub fn queue_prefetch(&mut self, range: &Range<u64>) {
        if !self.is_connected || self.prefetch_queue.len() >= MAX_QUEUED_PREFETCHES {
            return;
        }
        for part in self.find_missing(&self.align_range(range)) {
            let fetch = Fetch::new(Command::Read, self.align_range(&part));
            self.prefetch_queue.push_back(Arc::downgrade(&fetch));
            self.cache.insert(fetch);
        }
    }

    pub fn has_queued_fetches(&self) -> bool {
        !(self.demand_queue.is_empty() && self.prefetch_queue.is_empty())
    }

    /// Returns the parts of `range` that are in neither backlog nor cache, split into chunks.
    fn find_missing(&self, range: &Range<u64>) -> Vec<Range<u64>> {
        let mut parts = Vec::new();
        for unwritten in self.backlog.find_gaps(range) {
            let uncached = self.cache.find_gaps(&unwritten);
            parts.extend(uncached.flat_map(|gap| split_aligned(gap, self.export.chunk_size)));
        }
        parts
    }

    /// Marks the next request as in flight, and returns its header and payload. The priority order
    /// is demand fetches, prefetches, changes.
    pub fn take_next_request(&mut self) -> Option<([u8; Request::SIZE], Vec<Bytes>)> {
        if self.is_draining || self.in_flight.len() == MAX_IN_FLIGHT {
            return None;
        }
        let fetch = pop_live_fetch(&mut self.demand_queue)
            .or_else(|| pop_live_fetch(&mut self.prefetch_queue));
        let (command, range, owner, payload) = match fetch {
            Some(fetch) => {
                let owner = RequestOwner::Fetch(Arc::downgrade(&fetch));
                (fetch.command, fetch.range.clone(), owner, Vec::new())
            }
            None if self.fatal_error.is_some() => return None,
            None => {
                let request =
                    self.backlog.take_next_request(self.export.chunk_size, Instant::now())?;
                let owner = RequestOwner::Backlog { sequence: request.sequence };
                (request.command, request.range, owner, request.payload)
            }
        };
        self.last_cookie += 1;
        let header = Request::encode(command, self.last_cookie, &range);
        self.in_flight.insert(self.last_cookie, (SentRequest { command, range }, owner));
        Some((header, payload))
    }

    pub fn find_request(&self, cookie: u64) -> Option<SentRequest> {
        self.in_flight.get(&cookie).map(|(request, _)| request.clone())
    }

    /// Whether no request is in flight.
    pub fn is_idle(&self) -> bool {
        self.in_flight.is_empty()
    }

    pub fn has_changes_in_flight(&self) -> bool {
        self.in_flight.values().any(|(request, _)| request.command.modifies_device())
    }

    /// Passes `result` to the owner of the request with `cookie`.
    pub fn handle_reply(&mut self, cookie: u64, result: ReplyResult) {
        let Some((SentRequest { command, .. }, owner)) = self.in_flight.remove(&cookie) else {
            return;
        };
        let error_code = result.as_ref().err().copied();
        self.is_unresponsive = false;
        // A server that is shutting down waits for its clients to disconnect.
        let is_shutting_down = error_code == Some(ESHUTDOWN);
        self.is_draining |= is_shutting_down;
        match owner {
            RequestOwner::Fetch(fetch) if is_shutting_down => self.demand_queue.push_front(fetch),
            RequestOwner::Fetch(fetch) => {
                if let Some(fetch) = fetch.upgrade() {
                    fetch.result.get_or_init(|| result);
                    fetch.completed.notify_all();
                }
            }
            RequestOwner::Backlog { sequence } => {
                // A trim is advisory, and a read-only client has no writes that a flush could lose.
                let error_code = error_code.filter(|_| command != Command::Trim && self.writable);
                if let Some(error_code) = error_code {
                    self.record_server_error(command, error_code);
                }
                let result = error_code.map_or(Ok(()), Err);
                self.backlog.complete_request(command, sequence, result, Instant::now());
                if command == Command::Flush && result.is_ok() {
                    self.last_error = None;
                }
            }
        }
    }

    fn record_server_error(&mut self, command: Command, error_code: u32) {
        let operation = if command.modifies_device() { "write" } else { "flush" };
        let message = format!("a {operation} failed on the server: {}", to_io_error(error_code));
        if self.last_error.is_none() {
            tracing::warn!("remote storage: {message}; trying again");
        }
        self.last_error = Some(message);
    }

    /// Requeues all requests in flight, and all unflushed changes.
    pub fn handle_disconnect(&mut self) {
        (self.is_connected, self.is_draining) = (false, false);
        self.backlog.mark_all_unsent();
        for (_, (_, owner)) in self.in_flight.drain() {
            if let RequestOwner::Fetch(fetch) = owner {
                self.demand_queue.push_front(fetch);
            }
        }
    }

    /// Adopts `export`, but keeps the alignment and chunk size that the queued requests have.
    pub fn handle_reconnect(&mut self, export: ExportInfo) {
        let ExportInfo { alignment, chunk_size, .. } = self.export;
        self.export = ExportInfo { alignment, chunk_size, ..export };
        (self.is_connected, self.is_unresponsive, self.last_error) = (true, false, None);
        self.connection_count += 1;
    }
}

/// Pops entries from `queue` until it finds a fetch that has not been dropped.
fn pop_live_fetch(queue: &mut VecDeque<Weak<Fetch>>) -> Option<Arc<Fetch>> {
    std::iter::from_fn(|| queue.pop_front()).find_map(|fetch| fetch.upgrade())
}

/// Converts an NBD error code, which equals Linux's `errno`. A code outside the protocol's range
/// does not become an OS error, because it could be mistaken for a local error.
pub fn to_io_error(error_code: u32) -> io::Error {
    match error_code {
        EPERM..=ESHUTDOWN => io::Error::from_raw_os_error(error_code.cast_signed()),
        _ => io::Error::other(format!("error {error_code}")),
    }
}
