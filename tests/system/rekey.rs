//! `rekey`, and a volume's whole life cycle from `format` to a restore.

use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use serde_json::json;
use sluicebox_test_support::{FLAKE_SIZE, MIB, Sandbox, Server, generate_bytes, wait_until};

const REKEY: &str = "sluicebox rekey disk.img $open";
/// Copies the volume with the header of `saved.img`, and verifies the copy with Alice's key.
const TRY_SAVED_HEADER: &str = "cp disk.img spliced.img
    dd if=saved.img of=spliced.img bs=1M count=1 conv=notrunc status=none
    sluicebox verify spliced.img --identity alice --uuid $(cat uuid) --no-counter";

fn add_key_for_alice(sandbox: &Sandbox) {
    sandbox.run_successfully(
        "age-keygen -o alice
        sluicebox key add disk.img $open --label alice --recipient $(age-keygen -y alice) |
            awk '/^UUID/ { print $2 }' > uuid",
    );
}

/// Calls `action` while a client writes and reads at random. The client applies each write to `model` too.
fn run_under_load<T>(
    server: &Server,
    model: &mut [u8],
    seed: u64,
    action: impl FnOnce() -> T,
) -> T {
    /// Stops the client even if `action` panics.
    struct StopOnDrop<'a>(&'a AtomicBool);
    impl Drop for StopOnDrop<'_> {
        fn drop(&mut self) {
            self.0.store(false, SeqCst);
        }
    }
    let (mut disk, is_running) = (server.connect(), AtomicBool::new(true));
    let mut random = SmallRng::seed_from_u64(seed);
    thread::scope(|scope| {
        scope.spawn(|| {
            while is_running.load(SeqCst) {
                let length = random.random_range(1..16 * FLAKE_SIZE);
                let [write_offset, read_offset] =
                    [(); 2].map(|()| random.random_range(0..model.len() - length));
                model[write_offset..][..length]
                    .copy_from_slice(&generate_bytes(random.random(), length));
                disk.write_and_flush(write_offset, &model[write_offset..][..length]);
                disk.assert_contents(read_offset, &model[read_offset..][..length]);
            }
        });
        let _stop_on_drop = StopOnDrop(&is_running);
        action()
    })
}

#[test]
fn a_closed_image_is_rekeyed_synchronously_and_every_remaining_key_still_opens_it() {
    let (sandbox, data) = (Sandbox::with_volume("8M"), generate_bytes(1, MIB));
    sandbox.run_session(|disk| disk.write_and_flush(0, &data));
    add_key_for_alice(&sandbox);
    sandbox.run_successfully(
        "sluicebox region add disk.img home --size 1M $open
        echo tenant | sluicebox key add disk.img $open --region home
        echo gone | sluicebox key add disk.img $open --label gone
        sluicebox key remove disk.img gone $open
        cp disk.img saved.img",
    );
    sandbox.run_successfully(TRY_SAVED_HEADER);
    sandbox.assert_rejected(1, "echo tenant | sluicebox rekey disk.img");
    sandbox.assert_rejected(2, "echo gone | sluicebox rekey disk.img");

    sandbox
        .run_successfully(REKEY)
        .assert_output_contains("finished")
        .assert_output_contains("alice");
    let status = sandbox.get_status();
    assert_eq!((&status["rekey"], &status["rekey_due"]), (&json!(null), &json!(false)));
    let as_alice = "disk.img --identity alice";
    sandbox.run_session_with(as_alice, |disk| disk.assert_contents(0, &data));
    sandbox.run_successfully("echo tenant | sluicebox verify disk.img");
    sandbox.assert_exit_status(6, TRY_SAVED_HEADER);

    sandbox.run_successfully("cp saved.img disk.img");
    sandbox
        .assert_rejected(7, "sluicebox verify disk.img $open")
        .assert_output_contains("rolled back");
    sandbox.assert_rejected(7, "sluicebox adopt disk.img $open --yes");
    sandbox.run_successfully("sluicebox adopt disk.img $open --yes --accept-rollback");
    sandbox.run_session(|disk| disk.assert_contents(0, &data));
}

#[test]
fn a_served_rekey_requires_a_key_survives_sigkill_and_emits_an_event() {
    let (sandbox, mut model) = (Sandbox::with_volume("32M"), generate_bytes(1, 32 * MIB));
    add_key_for_alice(&sandbox);
    let server = sandbox.start_server();
    server.connect().write_and_flush(0, &model);
    sandbox.run_successfully("cp disk.img saved.img");
    sandbox.assert_exit_status(1, "sluicebox rekey disk.img").assert_output_contains("passphrase");
    run_under_load(&server, &mut model, 2, || sandbox.run_successfully(REKEY));
    server.kill();
    sandbox.assert_exit_status(6, TRY_SAVED_HEADER);

    let server = sandbox.start_server();
    wait_until("the rekey to finish", || server.get_status()["rekey"].is_null());
    let mut events = server.connect_control().subscribe().unwrap();
    sandbox.run_successfully(REKEY);
    assert_eq!(events.read_event(), json!({"kind": "rekey_finished"}));
    server.connect().assert_contents(0, &model);
    assert_eq!(server.get_status()["integrity_errors"], 0);
    server.stop();
}

#[test]
fn a_volume_is_shared_grown_backed_up_rekeyed_and_restored_on_another_host() {
    let sandbox = Sandbox::with_volume("8M");
    let server = sandbox.start_server();
    let mut model = generate_bytes(1, 8 * MIB);
    server.connect().write_and_flush(0, &model);
    add_key_for_alice(&sandbox);

    run_under_load(&server, &mut model, 2, || {
        sandbox.run_successfully("sluicebox grow disk.img --size 16M")
    });
    model.extend(generate_bytes(3, 8 * MIB));
    server.connect().write_and_flush(8 * MIB, &model[8 * MIB..]);

    let back_up =
        || sandbox.run_successfully("sluicebox backup disk.img backup.img --json").parse_json();
    let first = run_under_load(&server, &mut model[..MIB], 4, back_up);
    model[9 * MIB..][..6].copy_from_slice(b"second");
    server.connect().write_and_flush(9 * MIB, b"second");
    let second = back_up();
    assert_eq!((&first["incremental"], &second["incremental"]), (&json!(false), &json!(true)));
    assert!(second["copied"].as_u64().unwrap() <= 2 * MIB as u64);
    sandbox.run_successfully("cp backup.img earlier.img");
    let earlier = model.clone();

    // A saved header gives Alice's identity every current key. Until the rekey, those open the backup too.
    sandbox.run_successfully("cp disk.img saved.img");
    let as_alice = "--identity alice --uuid $(cat uuid)";
    sandbox.run_successfully(&format!("sluicebox verify backup.img {as_alice} --no-counter"));
    run_under_load(&server, &mut model, 5, || {
        sandbox
            .run_successfully("sluicebox key remove disk.img alice $open")
            .assert_output_contains("rekey");
        sandbox.run_successfully(&format!("{REKEY} --wait")).assert_output_contains("finished");
    });
    model[..6].copy_from_slice(b"secret");
    server.connect().write_and_flush(0, b"secret");
    back_up();
    server.connect().assert_contents(0, &model);
    server.stop();

    for image in ["disk.img", "backup.img"] {
        sandbox.assert_exit_status(2, &format!("sluicebox verify {image} {as_alice} --no-counter"));
    }
    sandbox
        .assert_exit_status(6, TRY_SAVED_HEADER)
        .assert_output_contains("no authentic commit record");
    let accept_options = "--yes --accept-loss --accept-rollback";
    sandbox.run_on_host("alice", || {
        sandbox.assert_exit_status(
            6,
            &format!("sluicebox adopt spliced.img {as_alice} {accept_options}"),
        )
    });

    for (backup, expected) in [("earlier.img", earlier), ("backup.img", model)] {
        let other_host = Sandbox::new();
        std::fs::copy(sandbox.path(backup), other_host.path("disk.img")).unwrap();
        other_host.run_successfully(
            "sluicebox adopt disk.img $open --yes
            sluicebox serve disk.img $open --run 'nbdcopy \"$uri\" restored.raw'",
        );
        assert!(other_host.read_file("restored.raw") == expected, "{backup}");
    }
}
