//! The server's limits on memory, threads and time.

use std::time::Duration;

use sluicebox_frontend::BufferPool;

pub const KIB: usize = 1 << 10;
pub const MIB: usize = 1 << 20;

/// The thread and connection counts of one server, which are fixed when it starts.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Capacity {
    /// The number of threads that run connections; at least 1. Connections may share a thread.
    pub connection_threads: usize,
    /// The number of threads for blocking device calls; at least 1. A connection uses at most half.
    pub disk_threads: usize,
    /// The maximum number of connections in the transmission phase. The handshake rejects more.
    pub connections: usize,
    /// The maximum number of open sockets, including handshakes. More wait in the listen backlog.
    pub sockets: usize,
}

impl Capacity {
    /// The largest useful capacity.
    pub const MAX: Self =
        Self { connection_threads: 64, disk_threads: 64, connections: 128, sockets: 256 };
    /// The size of the buffer pool that all connections share.
    pub const SHARED_BYTES: usize = BufferPool::CAPACITY;
    /// The number of file descriptors that the runtime of each connection thread uses.
    pub const DESCRIPTORS_PER_THREAD: usize = 4;

    /// Returns the size of one connection's private buffers.
    pub fn get_connection_bytes(has_tls: bool) -> usize {
        2 * INLINE_BUFFER_BYTES + 24 * KIB + if has_tls { 2 * TLS_BUFFER_BYTES } else { 0 }
    }
}

/// The longest option that is parsed: enough for a name and several queries of 4096 bytes.
pub const MAX_OPTION_BYTES: usize = 16 * KIB;

/// The maximum payload that the handshake advertises.
pub const ADVERTISED_PAYLOAD_BYTES: usize = 32 * MIB;
/// The maximum payload that is accepted. libnbd sends this much.
pub const MAX_PAYLOAD_BYTES: usize = 64 * MIB;
// A read that cannot be split needs one pooled buffer.
const _: () = assert!(MAX_PAYLOAD_BYTES <= BufferPool::CAPACITY);
/// Longer payloads are split at device offsets that are multiples of this, so no block is split.
pub const CHUNK_BYTES: usize = MIB;
/// The maximum number of extents in one block status reply.
pub const MAX_EXTENTS: usize = 2048;

/// The longest payload that is processed directly in a connection's receive or send buffer.
pub const MAX_INLINE_PAYLOAD_BYTES: usize = 128 * KIB;
/// The size of each of those two buffers, including space for headers.
pub const INLINE_BUFFER_BYTES: usize = MAX_INLINE_PAYLOAD_BYTES + 4 * KIB;
/// The `SO_SNDBUF` of a Unix socket.
pub const SOCKET_BUFFER_BYTES: usize = 2 * MIB;
/// The size of a TLS connection's ciphertext buffer in each direction.
pub const TLS_BUFFER_BYTES: usize = 128 * KIB;

/// The maximum number of jobs and deferred replies on one connection. Linux's queue depth is 128.
pub const MAX_PENDING_REQUESTS: usize = 128;
/// The number of bytes that a connection processes before it yields to the runtime.
pub const POLL_BUDGET_BYTES: usize = 2 * MIB;

/// The maximum number of `prepare_write` calls after one write. Without a limit, two idle
/// connections that invalidate each other's preparation would never sleep.
pub const MAX_PREPARE_CALLS: usize = 16;

/// How long an idle connection may poll for the next request before it sleeps.
pub const BUSY_POLL_TIMEOUT: Duration = Duration::from_micros(100);
/// A chunk that takes longer than this inline is worth offloading to a worker thread.
pub const SLOW_CHUNK_THRESHOLD: Duration = Duration::from_micros(400);
/// A flush may run on the connection thread if the previous flush took less than this.
pub const INLINE_FLUSH_THRESHOLD: Duration = Duration::from_millis(1);
/// The time in which a client must select an export.
pub const HANDSHAKE_TIMEOUT: Duration = Duration::from_secs(10);
/// How long a client waits for another connection to close before it is rejected.
pub const ADMISSION_TIMEOUT: Duration = Duration::from_secs(1);
/// The time in which a client that holds contended buffers must transfer [`MIN_PROGRESS_BYTES`].
pub const STALL_TIMEOUT: Duration = Duration::from_secs(5);
/// See [`STALL_TIMEOUT`].
pub const MIN_PROGRESS_BYTES: u64 = 256 * KIB as u64;
/// The time in which a client must receive its last replies when the server stops.
pub const SHUTDOWN_TIMEOUT: Duration = Duration::from_millis(200);
