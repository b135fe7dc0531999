//! The client's limits on memory, requests and time.

use std::time::Duration;

use crate::limits::{KIB, MIB};

/// The maximum length of a read or write request.
pub const MAX_CHUNK_BYTES: usize = 512 * KIB;
/// The minimum memory cost of a queue entry. A writable export must accept writes of this size.
pub const BLOCK_BYTES: usize = 4 * KIB;
/// The maximum memory for unflushed writes. Half of this triggers a flush.
pub const MAX_BACKLOG_BYTES: usize = 32 * MIB;
/// The maximum memory for data that was read ahead and not yet consumed.
pub const MAX_CACHE_BYTES: usize = 24 * MIB;
/// The number of idle buffers that each of the two buffer caches, for writes and reads, keeps.
pub const MAX_IDLE_BUFFERS: usize = 8;
/// The memory of one client: backlog, read-ahead cache, idle buffers, and reads in progress.
pub const MEMORY_BYTES: usize =
    MAX_BACKLOG_BYTES + MAX_CACHE_BYTES + 2 * MAX_IDLE_BUFFERS * MAX_CHUNK_BYTES + 8 * MIB;
/// The maximum read-ahead window of one sequential stream.
pub const MAX_WINDOW_BYTES: u64 = 8 * MIB as u64;
/// The maximum length of a request that has no payload.
pub const MAX_RANGE_BYTES: u64 = 1 << 30;

/// The maximum number of requests in flight.
pub const MAX_IN_FLIGHT: usize = 128;
/// The maximum number of writes and trims in flight. Adjacent writes are merged while they wait.
pub const MAX_CHANGES_IN_FLIGHT: usize = 32;
/// Further read-ahead is ignored while this many prefetches are unsent.
pub const MAX_QUEUED_PREFETCHES: usize = 4096;

/// The timeout for connecting and negotiating.
pub const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(30);
/// The same timeout for a second connection, which a server may not accept until the first closes.
pub const PROBE_TIMEOUT: Duration = Duration::from_secs(2);
/// How long a disconnecting client waits for the replies to its last changes.
pub const DISCONNECT_TIMEOUT: Duration = Duration::from_secs(2);
