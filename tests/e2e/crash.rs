//! A killed server loses no flushed write, and recovers without `adopt`.

use std::io;
use std::ops::Range;
use std::sync::atomic::{AtomicUsize, Ordering};
use std::thread;

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use sluicebox_test_support::{FLAKE_SIZE, MIB, NbdClient, Sandbox, generate_bytes, wait_until};

const WRITER_COUNT: usize = 3;
const FLAKES_PER_WRITER: usize = 2048;

/// Writes and trims its own range of the volume, and models each flake's possible contents.
struct Writer {
    random: SmallRng,
    start: usize,
    /// For each flake, the version that was last flushed and all that were sent since.
    /// Version 0 is zeros.
    versions: Vec<Vec<u64>>,
}

impl Writer {
    fn new(index: usize) -> Self {
        Self {
            random: SmallRng::seed_from_u64(index as u64),
            start: index * FLAKES_PER_WRITER * FLAKE_SIZE,
            versions: vec![vec![0]; FLAKES_PER_WRITER],
        }
    }

    fn generate_contents(flake: usize, version: u64) -> Vec<u8> {
        match version {
            0 => vec![0; FLAKE_SIZE],
            _ => generate_bytes(version ^ flake as u64, FLAKE_SIZE),
        }
    }

    /// Sends random requests until one fails, and counts them in `request_count`.
    fn send_requests(
        &mut self,
        disk: &mut NbdClient,
        request_count: &AtomicUsize,
    ) -> io::Result<()> {
        loop {
            let length = [1, 1, 3, 40, 300][self.random.random_range(0..5)];
            let first = self.random.random_range(0..=FLAKES_PER_WRITER - length);
            let version = self.random.random_range(1..=u64::MAX);
            match self.random.random_range(0..10) {
                0 => self.flush(disk)?,
                1 => self.write_version(disk, first..first + length, 0)?,
                _ => self.write_version(disk, first..first + length, version)?,
            }
            request_count.fetch_add(1, Ordering::Relaxed);
        }
    }

    fn write_version(
        &mut self,
        disk: &mut NbdClient,
        flakes: Range<usize>,
        version: u64,
    ) -> io::Result<()> {
        for versions in &mut self.versions[flakes.clone()] {
            versions.push(version);
        }
        let offset = self.start + flakes.start * FLAKE_SIZE;
        if version == 0 {
            return disk.trim(offset, flakes.len() * FLAKE_SIZE);
        }
        let contents: Vec<_> =
            flakes.map(|flake| Self::generate_contents(flake, version)).collect();
        disk.write(offset, &contents.concat())
    }

    fn flush(&mut self, disk: &mut NbdClient) -> io::Result<()> {
        disk.flush()?;
        for versions in &mut self.versions {
            versions.drain(..versions.len() - 1);
        }
        Ok(())
    }

    /// Asserts that each flake equals one of its possible versions, and discards the other versions.
    fn verify_and_update_model(&mut self, disk: &mut NbdClient) {
        let bytes = disk.read(self.start, FLAKES_PER_WRITER * FLAKE_SIZE).unwrap();
        for (flake, actual) in bytes.chunks(FLAKE_SIZE).enumerate() {
            let versions = &mut self.versions[flake];
            versions.retain(|&version| Self::generate_contents(flake, version) == actual);
            assert!(
                !versions.is_empty(),
                "flake {flake} of the range at {} matches no possible version",
                self.start
            );
        }
    }
}

#[test]
fn sigkill_under_load_loses_no_flushed_write_and_tears_no_flake() {
    let sandbox =
        Sandbox::with_volume(&(WRITER_COUNT * FLAKES_PER_WRITER * FLAKE_SIZE).to_string());
    let mut writers: Vec<_> = (0..WRITER_COUNT).map(Writer::new).collect();
    let mut server = sandbox.start_server();
    for kill_after in [300, 0, 10, 1500, 1, 700, 50, 3000] {
        let request_count = &AtomicUsize::new(0);
        thread::scope(|scope| {
            let start = |writer| {
                let mut disk = server.connect();
                scope.spawn(move || Writer::send_requests(writer, &mut disk, request_count))
            };
            let threads: Vec<_> = writers.iter_mut().map(start).collect();
            wait_until("`kill_after` requests", || {
                assert!(!threads.iter().any(|thread| thread.is_finished()), "a request failed");
                request_count.load(Ordering::Relaxed) >= kill_after
            });
            server.kill();
        });

        server = sandbox.start_server();
        for writer in &mut writers {
            writer.verify_and_update_model(&mut server.connect());
        }
        assert_eq!(server.get_status()["integrity_errors"], 0);
    }
    server.stop();
    sandbox.run_successfully("sluicebox verify disk.img $open");
}

#[test]
fn a_write_is_committed_without_a_flush() {
    let sandbox = Sandbox::with_volume("8M");
    let server = sandbox.start_server();
    let before = server.get_status()["counter"].clone();
    let mut disk = server.connect();
    disk.write(0, b"unflushed").unwrap();
    wait_until("a commit", || server.get_status()["counter"] != before);
    server.kill();
    sandbox.run_session(|disk| disk.assert_contents(0, b"unflushed"));
}

#[test]
fn a_crash_between_the_image_sync_and_the_counter_sync_recovers_automatically() {
    let sandbox = Sandbox::with_volume("8M");
    let server = sandbox.start_server();
    let mut disk = server.connect();
    disk.write_and_flush(0, b"committed");
    let counter_path = sandbox.get_counter_path("disk.img");
    let counter = sandbox.read_file(&counter_path);
    disk.write_and_flush(0, b"in flight");
    server.kill();
    sandbox.write_file(&counter_path, &counter);

    sandbox.run_session(|disk| disk.assert_contents(0, b"in flight"));
    sandbox.run_successfully("sluicebox verify disk.img $open");
}

#[test]
fn a_crashed_volume_opens_read_only_with_its_flushed_data() {
    let sandbox = Sandbox::with_volume("8M");
    let data = generate_bytes(1, 8 * MIB);
    let server = sandbox.start_server();
    server.connect().write_and_flush(0, &generate_bytes(2, MIB));
    server.connect().write_and_flush(0, &data[..FLAKE_SIZE]);
    server.connect().write_and_flush(FLAKE_SIZE, &data[FLAKE_SIZE..]);
    server.kill();

    sandbox.assert_files_unchanged(0, "sluicebox verify disk.img $open");
    sandbox.run_successfully("sha256sum disk.img state/sluicebox/*.rpmb >sums");
    sandbox.run_session_with("disk.img $open --read-only", |disk| disk.assert_contents(0, &data));
    sandbox.run_successfully("sha256sum --check sums");
}
