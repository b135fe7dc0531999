//! Corruption of the image is detected, and affects only the corrupted data.

use std::ops::Range;

use serde_json::json;
use sluicebox_test_support::{
    FLAKE_SIZE, MIB, NbdClient, Sandbox, find_changed_blocks, generate_bytes,
};

const FLAKE_COUNT: usize = 64;

fn find_longest_run(blocks: &[usize]) -> Range<usize> {
    let runs = blocks.chunk_by(|block, next| block + 1 == *next);
    let run = runs.max_by_key(|run| run.len()).unwrap();
    run[0]..run[0] + run.len()
}

/// A closed volume that starts with `data`. One flake of `data` is stored at `flake_offset` of the image.
struct CorruptedVolume {
    sandbox: Sandbox,
    data: Vec<u8>,
    flake_offset: usize,
}

impl CorruptedVolume {
    fn new() -> Self {
        let sandbox = Sandbox::with_volume("8M");
        let data = generate_bytes(1, FLAKE_COUNT * FLAKE_SIZE);
        let before = sandbox.read_file("disk.img");
        sandbox.run_session(|disk| disk.write_and_flush(0, &data));
        let run = find_longest_run(&find_changed_blocks(&before, &sandbox.read_file("disk.img")));
        assert!(run.len() >= FLAKE_COUNT, "the flakes are not contiguous in the image");
        let flake_offset = (run.start + run.len() / 2) * FLAKE_SIZE;
        Self { sandbox, data, flake_offset }
    }

    fn corrupt_flake(&self) {
        self.sandbox.flip_byte("disk.img", self.flake_offset + 1234);
    }

    /// Returns the offsets of the flakes that fail with EIO. Asserts that the others match `data`.
    fn find_unreadable_flakes(&self, disk: &mut NbdClient) -> Vec<usize> {
        let mut offsets = Vec::new();
        for (offset, expected) in (0..).step_by(FLAKE_SIZE).zip(self.data.chunks(FLAKE_SIZE)) {
            match disk.read(offset, FLAKE_SIZE) {
                Ok(actual) => {
                    assert!(actual == expected, "the flake at {offset} has incorrect contents")
                }
                Err(error) => {
                    assert_eq!(error.to_string(), "EIO");
                    offsets.push(offset);
                }
            }
        }
        offsets
    }

    #[track_caller]
    fn assert_one_unreadable_flake(&self, disk: &mut NbdClient) -> usize {
        let offsets = self.find_unreadable_flakes(disk);
        assert_eq!(offsets.len(), 1, "the offsets of unreadable flakes: {offsets:?}");
        offsets[0]
    }
}

#[test]
fn a_corrupted_flake_returns_eio_and_is_logged_and_counted() {
    let volume = CorruptedVolume::new();
    volume.corrupt_flake();
    let server = volume.sandbox.start_server();
    assert_eq!(server.get_status()["integrity_errors"], 0);
    let line_count = server.read_log().lines().count();

    let mut disk = server.connect();
    let offset = volume.assert_one_unreadable_flake(&mut disk);
    assert_eq!(server.get_status()["integrity_errors"], 1);
    let log = server.read_log();
    assert!(log.lines().skip(line_count).any(|line| line.contains(&offset.to_string())));

    assert!(disk.read(0, MIB).is_err());
    assert!(disk.read(offset + 1, 1).is_err());
    server.stop();
}

#[test]
fn a_flake_corrupted_while_served_returns_eio() {
    let volume = CorruptedVolume::new();
    volume.sandbox.run_session(|disk| {
        disk.assert_contents(0, &volume.data);
        volume.corrupt_flake();
        volume.assert_one_unreadable_flake(disk);
    });
}

#[test]
fn verify_lists_the_damaged_range_whether_or_not_the_volume_is_served() {
    let volume = CorruptedVolume::new();
    let sandbox = &volume.sandbox;
    sandbox.assert_files_unchanged(0, "sluicebox verify disk.img $open");
    volume.corrupt_flake();

    let server = sandbox.start_server();
    let offset = volume.assert_one_unreadable_flake(&mut server.connect()).to_string();
    sandbox.assert_exit_status(6, "sluicebox verify control.sock").assert_output_contains(&offset);
    server.stop();

    sandbox
        .assert_files_unchanged(6, "sluicebox verify disk.img $open")
        .assert_output_contains(&offset);
    let report =
        sandbox.assert_files_unchanged(6, "sluicebox verify disk.img $open --json").parse_json();
    assert!(report.to_string().contains(&offset));
    assert_eq!(report["damaged"][0]["region"], "main");
}

#[test]
fn without_the_counter_corruption_in_the_last_commit_loses_only_one_flake() {
    let (sandbox, data) = (Sandbox::with_volume("8M"), generate_bytes(1, 33 * FLAKE_SIZE));
    sandbox.run_session(|disk| disk.write_and_flush(0, &generate_bytes(2, data.len())));
    let server = sandbox.start_server();
    let before = sandbox.read_file("disk.img");
    server.connect().write_and_flush(0, &data);
    server.kill();
    let run = find_longest_run(&find_changed_blocks(&before, &sandbox.read_file("disk.img")));
    assert!(run.len() >= 33, "the flakes are not contiguous in the image");
    let volume =
        CorruptedVolume { sandbox, data, flake_offset: (run.start + run.len() / 2) * FLAKE_SIZE };
    volume.corrupt_flake();

    let sandbox = &volume.sandbox;
    let report = sandbox
        .assert_exit_status(6, "sluicebox verify disk.img --no-counter $open --json")
        .parse_json();
    assert_eq!(report["damaged_bytes"], FLAKE_SIZE);
    sandbox.assert_exit_status(6, "sluicebox export disk.img copy --no-counter $open");
    sandbox.run_session_with("disk.img --no-counter --read-only $open", |disk| {
        volume.assert_one_unreadable_flake(disk);
    });
}

#[test]
fn a_switch_reports_and_skips_a_corrupted_flake() {
    let volume = CorruptedVolume::new();
    volume.corrupt_flake();
    let server = volume.sandbox.start_server();
    let mut events = server.connect_control().subscribe().unwrap();
    volume.sandbox.run_successfully("sluicebox switch disk.img salsa20 --wait");
    let event = events.read_event();
    assert_eq!(events.read_event()["kind"], "switch_finished");

    let offset = volume.assert_one_unreadable_flake(&mut server.connect());
    let expected = json!({"kind": "integrity_error", "region": "main", "offset": offset, "length": FLAKE_SIZE});
    assert_eq!(event, expected);
    server.stop();
}

#[test]
fn a_stalled_subscriber_is_disconnected_and_blocks_no_client() {
    let volume = CorruptedVolume::new();
    volume.corrupt_flake();
    let server = volume.sandbox.start_server();
    let (stalled, mut disk) = (server.connect_control().subscribe().unwrap(), server.connect());
    let (offset, error_count) = (volume.assert_one_unreadable_flake(&mut disk), 5000);
    for _ in 0..error_count {
        assert!(disk.read(offset, FLAKE_SIZE).is_err());
    }
    assert!(stalled.count() < error_count);
    server.stop();
}

#[test]
fn overwriting_or_trimming_a_corrupted_flake_makes_it_readable() {
    for trim in [false, true] {
        let mut volume = CorruptedVolume::new();
        volume.corrupt_flake();
        let replacement = if trim { vec![0; FLAKE_SIZE] } else { generate_bytes(2, FLAKE_SIZE) };
        let offset = volume.sandbox.run_session(|disk| {
            let offset = volume.assert_one_unreadable_flake(disk);
            if trim {
                disk.trim(offset, FLAKE_SIZE).unwrap();
            } else {
                disk.write(offset, &replacement).unwrap();
            }
            disk.assert_contents(offset, &replacement);
            offset
        });
        volume.data[offset..][..FLAKE_SIZE].copy_from_slice(&replacement);
        volume.sandbox.run_session(|disk| disk.assert_contents(0, &volume.data));
        volume.sandbox.run_successfully("sluicebox verify disk.img $open");
    }
}

#[test]
fn a_partial_write_to_a_corrupted_flake_fails() {
    let volume = CorruptedVolume::new();
    volume.corrupt_flake();
    volume.sandbox.run_session(|disk| {
        let offset = volume.assert_one_unreadable_flake(disk);
        assert!(disk.write(offset, &[1; 512]).is_err());
        assert_eq!(volume.find_unreadable_flakes(disk), [offset]);
    });
}

/// Kills a server whose last commit is a trim. Returns the block indices of that commit record.
fn crash_after_a_trim(sandbox: &Sandbox) -> Vec<usize> {
    let server = sandbox.start_server();
    let mut disk = server.connect();
    disk.write_and_flush(0, &[1; 2 * FLAKE_SIZE]);
    let before = sandbox.read_file("disk.img");
    disk.trim(0, FLAKE_SIZE).unwrap();
    disk.flush().unwrap();
    server.kill();
    let after = sandbox.read_file("disk.img");
    let mut blocks = find_changed_blocks(&before, &after);
    blocks.retain(|block| after[block * FLAKE_SIZE..][..FLAKE_SIZE] != [0; FLAKE_SIZE]);
    blocks
}

#[test]
fn either_copy_of_the_last_record_is_sufficient() {
    for copy in 0..2 {
        let sandbox = Sandbox::with_volume("8M");
        let blocks = crash_after_a_trim(&sandbox);
        assert_eq!(blocks.len(), 2);
        sandbox.flip_byte("disk.img", blocks[copy] * FLAKE_SIZE + 70);
        sandbox.run_session(|disk| {
            disk.assert_contents(0, &[[0; FLAKE_SIZE], [1; FLAKE_SIZE]].concat())
        });
    }
}

#[test]
fn losing_both_copies_of_the_last_record_is_never_a_silent_rollback() {
    let sandbox = Sandbox::with_volume("8M");
    for block in crash_after_a_trim(&sandbox) {
        sandbox.flip_byte("disk.img", block * FLAKE_SIZE + 70);
    }
    // A corrupted record (status 6) cannot always be distinguished from a rollback (status 7).
    for command in ["serve --run true", "adopt --yes"] {
        let script = format!("sluicebox {command} disk.img $open || echo status $?");
        let output = sandbox.assert_rejected(0, &script);
        assert!(matches!(output.stdout.lines().last(), Some("status 6" | "status 7")));
    }

    sandbox
        .run_successfully("sluicebox adopt disk.img $open --yes --accept-rollback --accept-loss");
    sandbox.run_session(|disk| disk.assert_contents(FLAKE_SIZE, &[1; FLAKE_SIZE]));
}

#[test]
fn a_destroyed_header_copy_is_repaired_from_the_other() {
    let volume = CorruptedVolume::new();
    let original = volume.sandbox.read_file("disk.img")[..FLAKE_SIZE].to_vec();
    volume.sandbox.run_successfully("dd if=/dev/zero of=disk.img bs=4096 count=1 conv=notrunc");
    volume.sandbox.run_session(|disk| disk.assert_contents(0, &volume.data));
    assert!(
        volume.sandbox.read_file("disk.img")[..FLAKE_SIZE] == original,
        "the first header copy was not repaired"
    );
}
