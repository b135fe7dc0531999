//! `backup` of served and closed volumes. The module `manual` of `tests/system` covers restoring.

use std::sync::atomic::{AtomicBool, AtomicU64, Ordering::SeqCst};
use std::thread;

use serde_json::json;
use sluicebox_test_support::{FLAKE_SIZE, MIB, NUGGET_SIZE, NbdClient, Sandbox, generate_bytes};
use sluicebox_volume::{Geometry, JournalConfig};

const READ_BACKUP: &str = "disk.bak --read-only --no-counter --key-file key";

#[test]
fn a_backup_under_load_is_consistent_and_no_older_than_its_request() {
    const NUGGET_COUNT: usize = 48;
    // Each write stores its own index. The stride makes the write order differ from the copy order.
    let get_write_offset =
        |write_index: u64| (write_index as usize * 29 % NUGGET_COUNT) * NUGGET_SIZE;
    let sandbox = Sandbox::with_volume("24M");
    let server = sandbox.start_server();
    let mut writer = server.connect();
    writer.write_and_flush(0, &vec![0; NUGGET_COUNT * NUGGET_SIZE]);
    let (last_written, should_stop) = (AtomicU64::new(0), AtomicBool::new(false));

    let indices_at_request: Vec<u64> = thread::scope(|scope| {
        scope.spawn(|| {
            for write_index in (1_u64..200_000).take_while(|_| !should_stop.load(SeqCst)) {
                writer
                    .write(
                        get_write_offset(write_index),
                        &write_index.to_le_bytes().repeat(FLAKE_SIZE / 8),
                    )
                    .unwrap();
                last_written.store(write_index, SeqCst);
            }
        });
        let back_up = |round| {
            let before = last_written.load(SeqCst);
            sandbox.run_successfully(&format!(
                "sluicebox backup disk.img disk.bak; cp disk.bak {round}.bak"
            ));
            before
        };
        let indices_at_request = (0..3).map(back_up).collect();
        should_stop.store(true, SeqCst);
        indices_at_request
    });
    drop(writer);
    assert_eq!(server.get_status()["integrity_errors"], 0);
    server.stop();

    for (round, before) in indices_at_request.into_iter().enumerate() {
        sandbox.run_successfully(&format!("mv {round}.bak disk.bak"));
        sandbox.run_session_with(READ_BACKUP, |disk| {
            let read_write_index = |disk: &mut NbdClient, offset| {
                u64::from_le_bytes(disk.read(offset, 8).unwrap().try_into().unwrap())
            };
            let last = (0..NUGGET_COUNT)
                .map(|index| read_write_index(disk, index * NUGGET_SIZE))
                .max()
                .unwrap();
            assert!(last >= before);
            for write_index in last.saturating_sub(NUGGET_COUNT as u64) + 1..=last {
                assert_eq!(read_write_index(disk, get_write_offset(write_index)), write_index);
            }
        });
    }
}

#[test]
fn a_backup_is_sparse_encrypted_private_and_incremental() {
    let sandbox = Sandbox::with_volume("64M");
    let mut data = b"plain text, at first".repeat(4 * MIB / 20);
    sandbox.run_session(|disk| disk.write_and_flush(0, &data));
    sandbox.run_successfully("mkdir 'dé jà'");
    let back_up = "cd 'dé jà'; sluicebox backup ../disk.img ../disk.bak --json";
    let closed = format!("{back_up} --key-file ../key");
    let first = sandbox.assert_files_unchanged(0, &closed).parse_json();
    assert_eq!((&first["incremental"], &first["copied"]), (&json!(false), &json!(4 * MIB)));
    assert!(sandbox.get_allocated_bytes("disk.bak") < 6 * MIB);
    sandbox.assert_exit_status(1, "grep -q 'plain text' disk.bak");
    sandbox.run_successfully("stat --format=%a disk.bak").assert_output_contains("600");
    assert_eq!(
        sandbox.run_successfully("sluicebox info disk.bak --json").parse_json()["backup"],
        first["time"]
    );

    let server = sandbox.start_server();
    data[MIB..][..FLAKE_SIZE].copy_from_slice(&generate_bytes(1, FLAKE_SIZE));
    server.connect().write_and_flush(MIB, &data[MIB..][..FLAKE_SIZE]);
    let second = sandbox.run_successfully(back_up).parse_json();
    assert_eq!((&second["incremental"], &second["copied"]), (&json!(true), &json!(NUGGET_SIZE)));
    sandbox.run_successfully("sluicebox verify disk.bak --no-counter --key-file key");
    assert_eq!(
        sandbox.run_successfully(&format!("{back_up} --full")).parse_json()["copied"],
        4 * MIB
    );
    let reply = server.connect_control().send_request(&json!({"command": "backup"}));
    assert!(reply["error"]["message"].as_str().unwrap().contains("no open file"));
    server.stop();

    sandbox.run_session_with(READ_BACKUP, |disk| disk.assert_contents(0, &data));
    for command in ["serve", "serve --read-only", "verify", "adopt --yes"] {
        sandbox
            .assert_rejected(7, &format!("sluicebox {command} disk.bak $open"))
            .assert_output_contains("backup");
    }
}

#[test]
fn an_incremental_backup_repairs_corruption_in_unchanged_data() {
    let (sandbox, data) = (Sandbox::with_volume("4M"), generate_bytes(1, 4 * MIB));
    sandbox.run_session(|disk| disk.write_and_flush(0, &data));
    let back_up = "sluicebox backup disk.img disk.bak $open --json";
    sandbox.run_successfully(back_up);
    let geometry = Geometry::new(4 * MIB as u64, JournalConfig::for_size(4 * MIB as u64)).unwrap();
    sandbox.flip_byte("disk.bak", geometry.extent_bytes(3).start as usize);
    let verify = "sluicebox verify disk.bak --no-counter $open";
    sandbox.assert_exit_status(6, verify);

    let report = sandbox.run_successfully(back_up).parse_json();
    assert_eq!((&report["checked"], &report["repaired"]), (&json!(4 * MIB), &json!(NUGGET_SIZE)));
    sandbox.run_successfully(verify);
    sandbox.run_session_with(READ_BACKUP, |disk| disk.assert_contents(0, &data));
    assert_eq!(sandbox.run_successfully(back_up).parse_json()["repaired"], 0);
}

#[test]
fn overwriting_a_newer_backup_requires_force() {
    let sandbox = Sandbox::with_volume("1M");
    sandbox.run_successfully("sluicebox backup disk.img monday.bak $open; cp disk.img monday.img");
    sandbox.run_session(|disk| disk.write_and_flush(0, &generate_bytes(1, FLAKE_SIZE)));
    sandbox.run_successfully(
        "sluicebox backup disk.img friday.bak $open
        sluicebox rekey disk.img --wait $open
        sluicebox backup disk.img rekeyed.bak $open",
    );
    for destination in ["friday.bak", "rekeyed.bak"] {
        let before = sandbox.read_file(destination);
        let back_up =
            |source| format!("sluicebox backup {source} {destination} --no-counter --key-file key");
        for source in ["monday.bak", "monday.img", "monday.bak --full"] {
            sandbox.assert_rejected(5, &back_up(source)).assert_output_contains("later state");
        }
        assert!(sandbox.read_file(destination) == before, "{destination}");
        sandbox.run_successfully(&format!(
            "{}; mv {destination} disk.bak",
            back_up("monday.bak --force")
        ));
        sandbox.run_session_with(READ_BACKUP, |disk| disk.assert_contents(0, &[0; FLAKE_SIZE]));
    }
}

#[test]
fn a_full_backup_of_a_corrupted_volume_preserves_the_previous_backup() {
    let (sandbox, data) = (Sandbox::with_volume("1M"), generate_bytes(1, NUGGET_SIZE));
    sandbox.run_session(|disk| disk.write_and_flush(0, &data));
    let back_up = "sluicebox backup disk.img disk.bak $open";
    sandbox.run_successfully(back_up);
    let geometry = Geometry::new(MIB as u64, JournalConfig::for_size(MIB as u64)).unwrap();
    sandbox.flip_byte("disk.img", geometry.extent_bytes(0).start as usize);

    sandbox
        .assert_exit_status(6, &format!("{back_up} --full"))
        .assert_output_contains("disk.bak.new");
    sandbox
        .assert_exit_status(6, &format!("{back_up} --full"))
        .assert_output_contains("exists already");
    sandbox.run_successfully("rm disk.bak.new");
    sandbox.run_successfully("sluicebox rekey disk.img --wait $open");
    sandbox
        .assert_exit_status(6, back_up)
        .assert_output_contains("keys have been replaced")
        .assert_output_contains("disk.bak.new");
    sandbox.run_session_with(READ_BACKUP, |disk| disk.assert_contents(0, &data));
    sandbox.run_session_with(&READ_BACKUP.replace(".bak", ".bak.new"), |disk| {
        disk.assert_contents(FLAKE_SIZE, &data[FLAKE_SIZE..]);
    });

    sandbox.assert_exit_status(6, &format!("{back_up} --force"));
    sandbox.assert_exit_status(6, "sluicebox verify disk.bak --no-counter --key-file key");
}

#[test]
fn backup_overwrites_only_a_previous_backup_of_the_same_volume() {
    let sandbox = Sandbox::with_volume("1M");
    sandbox.run_successfully(
        "sluicebox serve other.img --create 1M --key-file key $kdf --run true
        sluicebox backup other.img other.bak --key-file key
        cp disk.img copy.img
        echo notes >notes.txt",
    );
    let counter_path = sandbox.get_counter_path("disk.img");
    for destination in
        ["notes.txt", &counter_path, "other.img", "other.bak", "copy.img", "disk.img"]
    {
        let before = sandbox.read_file(destination);
        for flag in ["", "--full"] {
            sandbox.assert_rejected(
                5,
                &format!("sluicebox backup disk.img {destination} {flag} $open"),
            );
        }
        assert!(sandbox.read_file(destination) == before, "{destination}");
    }
    sandbox.assert_rejected(4, "sluicebox backup disk.img home $open");
    sandbox.assert_rejected(4, "sluicebox backup disk.img nowhere/disk.bak $open");
    sandbox.assert_rejected(2, "sluicebox backup disk.img disk.bak --key-file notes.txt");
    sandbox
        .assert_rejected(1, "ulimit -f 1024; sluicebox backup disk.img disk.bak $open")
        .assert_output_contains("full");
    sandbox.run_successfully("[[ ! -e disk.bak && -z $(find . -name '.sluicebox-*') ]]");
}
