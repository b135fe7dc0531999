//! Tests the backlog against a model server that reorders requests, fails them, and loses unflushed
//! writes.

use std::time::Duration;

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;

use super::*;
use crate::protocol::constants::EIO;

const DEVICE_BYTES: usize = 24;
const MAX_REQUEST_BYTES: u64 = 8;

#[derive(Clone, Debug)]
enum Event {
    Write(Range<u64>),
    Trim(Range<u64>),
    Flush,
    Send,
    Reply { index: usize, fails: bool },
    Restart,
}

fn generate_event() -> impl Strategy<Value = Event> {
    let generate_range =
        || (0..DEVICE_BYTES as u64 - 3, 1..4_u64).prop_map(|(start, length)| start..start + length);
    let reply = (any::<usize>(), prop::bool::weighted(0.15));
    prop_oneof![
        6 => generate_range().prop_map(Event::Write),
        1 => generate_range().prop_map(Event::Trim),
        2 => Just(Event::Flush),
        10 => Just(Event::Send),
        10 => reply.prop_map(|(index, fails)| Event::Reply { index, fails }),
        1 => Just(Event::Restart),
    ]
}

/// `None` is a trimmed byte, which may have any value. Each write has a higher value than the last.
type ExpectedBytes = [Option<u8>; DEVICE_BYTES];

struct Model {
    backlog: Backlog,
    now: Instant,
    expected: ExpectedBytes,
    last_value: u8,
    /// Each flush marker that is not durable yet, with the bytes that were written before it.
    pending_flushes: Vec<(u64, ExpectedBytes)>,
    /// Each request in flight, with the server's cache when it was sent, which a flush persists.
    in_flight: Vec<(BacklogRequest, [u8; DEVICE_BYTES])>,
    server_cache: [u8; DEVICE_BYTES],
    server_disk: [u8; DEVICE_BYTES],
}

impl Model {
    fn apply_event(&mut self, event: Event) {
        self.now += Duration::from_secs(2);
        match event {
            Event::Write(range) => {
                let indices = to_buffer_range(&range, 0);
                self.last_value += 1;
                let data = vec![self.last_value; indices.len()].into();
                self.expected[indices].fill(Some(self.last_value));
                self.backlog.push(Change { command: Command::Write, range, data });
            }
            Event::Trim(range) => {
                let snapshots = self.pending_flushes.iter_mut().map(|(_, expected)| expected);
                for expected in snapshots.chain([&mut self.expected]) {
                    expected[to_buffer_range(&range, 0)].fill(None);
                }
                self.backlog.push(Change { command: Command::Trim, range, data: Bytes::new() });
            }
            Event::Flush => {
                self.pending_flushes.push((self.backlog.push(Change::FLUSH), self.expected));
            }
            Event::Send => {
                let request = self.backlog.take_next_request(MAX_REQUEST_BYTES, self.now);
                self.in_flight.extend(request.map(|request| (request, self.server_cache)));
            }
            Event::Reply { .. } if self.in_flight.is_empty() => {}
            Event::Reply { index, fails } => self.send_reply(index % self.in_flight.len(), fails),
            Event::Restart => {
                self.in_flight.clear();
                self.server_cache = self.server_disk;
                self.backlog.mark_all_unsent();
            }
        }
    }

    fn send_reply(&mut self, index: usize, fails: bool) {
        let (request, cache_when_sent) = self.in_flight.swap_remove(index);
        let BacklogRequest { command, range, payload, sequence } = request;
        let indices = to_buffer_range(&range, 0);
        match (command, fails) {
            (Command::Flush, false) => self.server_disk = cache_when_sent,
            (Command::Flush, true) => self.server_cache = self.server_disk,
            (Command::Write, false) => {
                self.server_cache[indices].copy_from_slice(&payload.concat())
            }
            _ => self.server_cache[indices].fill(0),
        }
        assert!(range.end - range.start <= MAX_REQUEST_BYTES);
        let result = if fails { Err(EIO) } else { Ok(()) };
        self.backlog.complete_request(command, sequence, result, self.now);
    }

    fn assert_invariants(&mut self) {
        let mut read = self.server_cache;
        for (part, bytes) in self.backlog.find_written(&(0..DEVICE_BYTES as u64)) {
            read[to_buffer_range(&part, 0)].copy_from_slice(&bytes);
        }
        for (offset, (actual, expected)) in read.into_iter().zip(self.expected).enumerate() {
            assert!(expected.is_none_or(|value| value == actual), "stale read at offset {offset}");
        }
        for (_, expected) in
            self.pending_flushes.extract_if(.., |(marker, _)| self.backlog.is_durable(*marker))
        {
            for (offset, (stored, expected)) in (0..).zip(self.server_disk.iter().zip(expected)) {
                // A byte with a later, unflushed write may be torn.
                let is_rewritten =
                    self.backlog.find_written(&(offset..offset + 1)).next().is_some();
                assert!(Some(*stored) >= expected || is_rewritten, "lost write at offset {offset}");
            }
        }
        for (range, bytes) in self.backlog.get_flushed_samples() {
            let stored = &self.server_disk[to_buffer_range(&range, 0)];
            assert_eq!(stored, bytes, "the sample of {range:?} differs from the server's disk");
        }
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 1000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn reads_are_current_and_flushes_are_durable_on_a_faulty_server(
        events in vec(generate_event(), 0..250),
    ) {
        let mut model = Model {
            backlog: Backlog::default(),
            now: Instant::now(),
            expected: [Some(0); DEVICE_BYTES],
            last_value: 0,
            pending_flushes: Vec::new(),
            in_flight: Vec::new(),
            server_cache: [0; DEVICE_BYTES],
            server_disk: [0; DEVICE_BYTES],
        };
        let recovery = [Event::Send, Event::Reply { index: 0, fails: false }];
        let recovery = recovery.into_iter().cycle().take(600);
        for event in events.into_iter().chain([Event::Flush]).chain(recovery) {
            model.apply_event(event);
            model.assert_invariants();
        }
        prop_assert!(model.pending_flushes.is_empty());
        prop_assert_eq!(model.backlog.memory_bytes(), 0);
    }
}

#[test]
fn the_backlog_flushes_itself_before_it_is_full() {
    let (mut backlog, now) = (Backlog::default(), Instant::now());
    for start in (0..MAX_BACKLOG_BYTES as u64 / 1024).map(|index| index * 2) {
        let data = Bytes::from_static(&[1]);
        backlog.push(Change { command: Command::Write, range: start..start + 1, data });
        while let Some(request) = backlog.take_next_request(MAX_REQUEST_BYTES, now) {
            backlog.complete_request(request.command, request.sequence, Ok(()), now);
        }
        assert!(backlog.memory_bytes() < MAX_BACKLOG_BYTES);
    }
}
