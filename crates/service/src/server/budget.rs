//! The server's memory, descriptors and threads, divided up once at start.

use sluicebox_nbd::Capacity;

const MIB: usize = 1 << 20;

/// The cap on a server's memory.
const MEMORY_BYTES: usize = 256 * MIB;
/// Code, stacks, allocator overhead, the journal's index, and one backup or other scan.
const FIXED_BYTES: usize = 56 * MIB;
/// The memory of the node cache. The engine's own setting counts only pages, which are 5/6 of it.
const MIN_CACHE_BYTES: usize = 12 * MIB;
const MAX_CACHE_BYTES: usize = 77 * MIB;

/// Maintenance, background tasks, and the detection of image removal.
const BACKGROUND_THREADS: usize = 3;
const MIN_THREADS: ThreadCounts = ThreadCounts { connection: 1, disk: 2, control: 2 };
const MAX_CONTROL_THREADS: usize = 64;
/// A control connection's socket, and the file that comes with a request.
const DESCRIPTORS_PER_CONTROL_THREAD: usize = 2;

/// The resources that are available to a server, and the features that need them.
#[derive(Clone, Copy)]
pub struct Limits {
    pub available_bytes: usize,
    /// The descriptors that threads and clients may use.
    pub descriptor_count: usize,
    pub core_count: usize,
    pub has_tls: bool,
    pub has_remote_image: bool,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct ThreadCounts {
    pub connection: usize,
    pub disk: usize,
    pub control: usize,
}

impl ThreadCounts {
    fn count_all(self) -> usize {
        BACKGROUND_THREADS + self.connection + self.disk + self.control
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Budget {
    pub threads: ThreadCounts,
    connection_count: usize,
    socket_count: usize,
    cache_bytes: usize,
    /// The peak memory of all components together.
    pub memory_bytes: usize,
}

impl Budget {
    /// The descriptors that the largest budget takes.
    pub const MAX_DESCRIPTORS: usize = 1024;

    pub fn new(limits: Limits) -> Self {
        // At most a quarter of the descriptors for each kind of thread leaves half for sockets.
        let quarter = limits.descriptor_count / 4;
        let connection = (2 * limits.core_count).clamp(8, Capacity::MAX.connection_threads);
        let threads = ThreadCounts {
            connection: (quarter / Capacity::DESCRIPTORS_PER_THREAD)
                .clamp(MIN_THREADS.connection, connection),
            disk: Capacity::MAX.disk_threads,
            control: (quarter / DESCRIPTORS_PER_CONTROL_THREAD)
                .clamp(MIN_THREADS.control, MAX_CONTROL_THREADS),
        };
        let socket_count = (2 * quarter).clamp(2, Capacity::MAX.sockets);

        let remote_bytes =
            if limits.has_remote_image { sluicebox_nbd::client::MEMORY_BYTES } else { 0 };
        let shared_bytes = FIXED_BYTES + Capacity::SHARED_BYTES + remote_bytes;
        let connection_bytes = Capacity::get_connection_bytes(limits.has_tls);
        // Half of the sockets stay free, so that a further client can be told that it is refused.
        let connection_count = (socket_count / 2)
            .min((MEMORY_BYTES - shared_bytes - MIN_CACHE_BYTES) / connection_bytes);
        let other_bytes = shared_bytes + connection_count * connection_bytes;
        let cache_bytes = (MEMORY_BYTES.min(limits.available_bytes).saturating_sub(other_bytes))
            .clamp(MIN_CACHE_BYTES, MAX_CACHE_BYTES);
        Self {
            threads,
            connection_count,
            socket_count,
            cache_bytes,
            memory_bytes: other_bytes + cache_bytes,
        }
    }

    /// The minimum number of threads that a server needs, and the number in this budget.
    pub fn get_thread_range(&self) -> (usize, usize) {
        (MIN_THREADS.count_all(), self.threads.count_all())
    }

    /// Shrinks every kind of thread in proportion, to at most `thread_count` in all.
    pub fn fit_to_threads(self, thread_count: usize) -> Self {
        let (min_count, max_count) = self.get_thread_range();
        let scale = |min: usize, max: usize| {
            min + (max - min) * (thread_count - min_count) / (max_count - min_count)
        };
        let threads = ThreadCounts {
            connection: scale(MIN_THREADS.connection, self.threads.connection),
            disk: scale(MIN_THREADS.disk, self.threads.disk),
            control: scale(MIN_THREADS.control, self.threads.control),
        };
        Self { threads, ..self }
    }

    pub fn get_nbd_capacity(&self) -> Capacity {
        Capacity {
            connection_threads: self.threads.connection,
            disk_threads: self.threads.disk,
            connections: self.connection_count,
            sockets: self.socket_count,
        }
    }

    /// The bytes of pages that the node cache may hold.
    pub fn get_cache_capacity(&self) -> usize {
        self.cache_bytes / 6 * 5
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    const AMPLE_LIMITS: Limits = Limits {
        available_bytes: usize::MAX,
        descriptor_count: Budget::MAX_DESCRIPTORS,
        core_count: 2,
        has_tls: false,
        has_remote_image: false,
    };

    #[test]
    fn every_configuration_fits_the_memory_cap() {
        let cases = [
            (false, false, 128, 64),
            (true, false, 128, 56),
            (false, true, 128, 23),
            (true, true, 97, 10),
        ];
        for (has_tls, has_remote_image, connection_count, cache_mib) in cases {
            let budget = Budget::new(Limits { has_tls, has_remote_image, ..AMPLE_LIMITS });
            assert!(budget.memory_bytes <= MEMORY_BYTES);
            assert_eq!(
                (budget.connection_count, budget.get_cache_capacity() / MIB),
                (connection_count, cache_mib)
            );
        }
    }

    #[test]
    fn threads_and_descriptors_stay_within_any_limit() {
        for descriptor_count in 16..=Budget::MAX_DESCRIPTORS {
            let budget = Budget::new(Limits { descriptor_count, core_count: 200, ..AMPLE_LIMITS });
            let used = budget.threads.connection * Capacity::DESCRIPTORS_PER_THREAD
                + budget.threads.control * DESCRIPTORS_PER_CONTROL_THREAD
                + budget.socket_count;
            assert!(used <= descriptor_count && budget.connection_count > 0);
            let (min_count, max_count) = budget.get_thread_range();
            assert!(
                (min_count..=max_count).all(|count| budget
                    .fit_to_threads(count)
                    .threads
                    .count_all()
                    <= count)
            );
            assert_eq!(budget.fit_to_threads(max_count), budget);
        }
    }
}
