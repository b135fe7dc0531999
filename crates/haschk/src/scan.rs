//! Hashes a file's chunks in parallel, skipping holes.

use std::io;
use std::num::NonZero;
use std::sync::Mutex;
use std::thread;

use crate::fingerprint::Fingerprint;
use crate::source::Source;
use crate::tree::{self, CHUNK_SIZE, Node};

/// Eight threads hash faster than any disk reads.
const MAX_THREADS: usize = 8;

/// Hashes all of `file`. `on_progress` gets the current offset and the length.
pub fn compute_fingerprint(
    file: &dyn Source,
    on_progress: &(dyn Fn(u64, u64) + Sync),
) -> io::Result<Fingerprint> {
    let scan = Scan { file, length: file.length()?, position: Mutex::new(0), on_progress };
    let thread_count = thread::available_parallelism().map_or(1, NonZero::get).min(MAX_THREADS);
    let mut leaves = thread::scope(|scope| {
        let work = || scan.hash_chunks().inspect_err(|_| scan.cancel());
        let workers = (1..thread_count).map(|_| thread::Builder::new().spawn_scoped(scope, work));
        let workers: Vec<_> = workers.flatten().collect();
        let mut leaves = work()?;
        for worker in workers {
            leaves.extend(worker.join().expect("hashing does not panic")?);
        }
        io::Result::Ok(leaves)
    })?;
    // A concurrent truncation would have been read as a hole.
    if file.length()? != scan.length {
        return Err(io::Error::other("its length changed while it was read"));
    }
    leaves.sort_unstable();
    Ok(Fingerprint::new(scan.length, leaves))
}

struct Scan<'a> {
    file: &'a dyn Source,
    length: u64,
    /// Every chunk before this offset is a hole, or has been claimed by a thread.
    position: Mutex<u64>,
    on_progress: &'a (dyn Fn(u64, u64) + Sync),
}

impl Scan<'_> {
    fn hash_chunks(&self) -> io::Result<Vec<Node>> {
        let (mut chunk, zeros) = (vec![0; CHUNK_SIZE as usize], vec![0; CHUNK_SIZE as usize]);
        let mut leaves = Vec::new();
        while let Some(offset) = self.claim_next_chunk()? {
            let (data, padding) = chunk.split_at_mut(CHUNK_SIZE.min(self.length - offset) as usize);
            self.file.read(offset, data)?;
            padding.fill(0);
            self.file.evict_behind(offset);
            if chunk != zeros {
                leaves.push((offset / CHUNK_SIZE, tree::hash_chunk(&chunk)));
            }
        }
        Ok(leaves)
    }

    fn claim_next_chunk(&self) -> io::Result<Option<u64>> {
        let mut position = self.position.lock().expect("hashing does not panic");
        if *position >= self.length {
            return Ok(None);
        }
        (self.on_progress)(*position, self.length);
        let data = self.file.find_next_data(*position)?.filter(|&data| data < self.length);
        let offset = data.map(|data| data - data % CHUNK_SIZE);
        *position = offset.map_or(self.length, |offset| offset + CHUNK_SIZE);
        Ok(offset)
    }

    fn cancel(&self) {
        *self.position.lock().expect("hashing does not panic") = self.length;
    }
}
