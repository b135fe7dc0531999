//! Times a cipher on this machine.

use std::time::{Duration, Instant};

use crate::{CipherId, FLAKE_SIZE, Key, MAX_EXPANSION, Message, Tag};

/// The number of flakes in a 128 KiB request.
const BATCH_FLAKES: usize = 32;

/// The single-threaded time to seal and to open `bytes` bytes.
#[derive(Clone, Copy, Debug, Default)]
pub struct Measurement {
    /// The number of bytes that were sealed and then opened.
    pub bytes: u64,
    /// The time spent sealing.
    pub seal_time: Duration,
    /// The time spent opening.
    pub open_time: Duration,
}

impl CipherId {
    /// Seals and opens batches of flakes for about `duration`, and at least once.
    pub fn measure(self, duration: Duration) -> Measurement {
        // The key and the text are public, so reusing counts is harmless.
        let key = Key::default();
        let (mut texts, mut expansions) =
            (vec![0; BATCH_FLAKES * FLAKE_SIZE], [[0; MAX_EXPANSION]; BATCH_FLAKES]);
        let mut batch: Vec<_> = (texts.chunks_mut(FLAKE_SIZE).zip(&mut expansions).zip(0..))
            .map(|((text, expansion), count)| {
                let expansion = &mut expansion[..self.expansion()];
                Message { count, address: 0, text, expansion, tag: Tag::default() }
            })
            .collect();
        let mut total = Measurement::default();
        while total.bytes == 0 || total.seal_time + total.open_time < duration {
            let start = Instant::now();
            self.cipher().seal(&key, &mut batch);
            let sealed = Instant::now();
            assert!(
                self.cipher().open(&key, &mut batch).is_empty(),
                "{self} failed to open its own output"
            );
            total.open_time += sealed.elapsed();
            total.seal_time += sealed - start;
            total.bytes += (BATCH_FLAKES * FLAKE_SIZE) as u64;
        }
        total
    }
}
