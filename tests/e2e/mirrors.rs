//! `mirror` and `panic`.

use std::sync::atomic::{AtomicBool, AtomicUsize, Ordering::SeqCst};
use std::thread;

use serde_json::{Value, json};
use sluicebox_test_support::{FLAKE_SIZE, MIB, Sandbox, generate_bytes, wait_until};

const STRONG: &str = "salsa20";
const FAST: &str = "aes-256-gcm";
const FLAKE_COUNT: usize = 4 * MIB / FLAKE_SIZE;

/// Returns a closed volume with `cipher`, and the data at its start.
fn create_filled_volume(cipher: &str) -> (Sandbox, Vec<u8>) {
    let (sandbox, data) = (Sandbox::new(), generate_bytes(1, FLAKE_COUNT * FLAKE_SIZE));
    let volume = format!("disk.img --create 8M --cipher {cipher} $open $kdf");
    sandbox.run_session_with(&volume, |disk| disk.write_and_flush(0, &data));
    (sandbox, data)
}

fn create_mirrored_volume() -> (Sandbox, Vec<u8>) {
    let (sandbox, data) = create_filled_volume(STRONG);
    sandbox.run_successfully(&format!("sluicebox mirror add disk.img {FAST} $open"));
    (sandbox, data)
}

fn get_mirror(status: &Value) -> &Value {
    &status["regions"][0]["mirror"]
}

#[test]
fn the_slower_cipher_is_the_strong_copy_in_either_order_served_or_closed() {
    for (initial_cipher, mirror_cipher, is_served) in [(STRONG, FAST, true), (FAST, STRONG, false)]
    {
        let (sandbox, data) = create_filled_volume(initial_cipher);
        let server = is_served.then(|| sandbox.start_server());
        let add = |cipher| format!("sluicebox mirror add disk.img {cipher} $open");
        sandbox.assert_exit_status(1, &add(initial_cipher)).assert_output_contains("second cipher");
        let wait = if is_served { " --wait" } else { "" };
        sandbox
            .run_successfully(&(add(mirror_cipher) + wait))
            .assert_output_contains(&format!("strong copy {STRONG}, fast copy {FAST}"));
        let status = sandbox.get_status();
        assert_eq!(get_mirror(&status), &json!({"cipher": FAST, "built": true}));
        assert_eq!(status["flakes_by_cipher"], json!({STRONG: FLAKE_COUNT, FAST: FLAKE_COUNT}));
        sandbox.assert_exit_status(5, &add("rabbit")).assert_output_contains("has a mirror");

        sandbox.run_successfully("sluicebox mirror remove disk.img $open");
        let is_trimmed =
            || sandbox.get_status()["flakes_by_cipher"] == json!({STRONG: FLAKE_COUNT});
        wait_until("the removal of the fast copy", is_trimmed);
        sandbox
            .assert_exit_status(1, "sluicebox mirror remove disk.img $open")
            .assert_output_contains("no mirror");
        server.into_iter().for_each(|server| server.stop());
        sandbox.run_session(|disk| disk.assert_contents(0, &data));
    }
}

#[test]
fn the_panic_command_causes_no_client_errors() {
    let (sandbox, data) = create_mirrored_volume();
    let server = sandbox.start_server();
    let (round_count, should_stop) = (AtomicUsize::new(0), AtomicBool::new(false));
    let written = thread::scope(|scope| {
        let (mut reader, mut writer) = (server.connect(), server.connect());
        let (round_count, should_stop, data) = (&round_count, &should_stop, &data);
        scope.spawn(move || {
            while !should_stop.load(SeqCst) {
                reader.assert_contents(0, data);
            }
        });
        let writer_thread = scope.spawn(move || {
            let mut written = Vec::new();
            while !should_stop.load(SeqCst) {
                written = generate_bytes(round_count.fetch_add(1, SeqCst) as u64, MIB);
                writer.write(4 * MIB + 100, &written).unwrap();
                writer.assert_contents(4 * MIB + 100, &written);
            }
            written
        });
        let wait_for_rounds = || {
            let target_count = round_count.load(SeqCst) + 5;
            let is_done =
                || round_count.load(SeqCst) >= target_count || writer_thread.is_finished();
            wait_until("five more writes", is_done);
        };
        wait_for_rounds();
        let panic = sandbox.run_script("sluicebox panic disk.img");
        wait_for_rounds();
        should_stop.store(true, SeqCst);
        panic.assert_output_contains("fast copy of main");
        writer_thread.join().unwrap()
    });
    let status = server.get_status();
    assert_eq!((get_mirror(&status), &status["integrity_errors"]), (&Value::Null, &json!(0)));
    server.stop();
    sandbox.run_session(|disk| disk.assert_contents(4 * MIB + 100, &written));
    sandbox.run_successfully("sluicebox verify disk.img $open");
}

#[test]
fn the_panic_command_also_invalidates_the_fast_copy_in_an_older_image() {
    let (sandbox, data) = create_mirrored_volume();
    sandbox.run_successfully("cp disk.img earlier.img; cp -r state earlier.state");
    sandbox.run_successfully("sluicebox panic disk.img $open");
    sandbox
        .assert_exit_status(1, "sluicebox panic disk.img $open")
        .assert_output_contains("no mirror");

    let status = sandbox.run_on_host("earlier", || {
        sandbox.run_successfully("sluicebox status earlier.img $open --json")
    });
    assert_eq!(get_mirror(&status.parse_json())["built"], true);
    sandbox.run_successfully("mv earlier.img disk.img");
    sandbox.assert_rejected(7, "sluicebox status disk.img $open");
    sandbox.run_successfully("sluicebox adopt disk.img $open --yes --accept-rollback");
    assert_eq!(get_mirror(&sandbox.get_status()), &Value::Null);
    sandbox.run_session(|disk| disk.assert_contents(0, &data));
}

#[test]
fn the_panic_command_warns_if_the_strong_copy_is_still_being_converted() {
    let (sandbox, _) = create_mirrored_volume();
    sandbox.run_successfully("sluicebox switch disk.img hc-256 --convert reads $open");
    sandbox
        .run_successfully("sluicebox panic disk.img $open")
        .assert_output_contains("main is still being converted");
}

#[test]
fn losing_the_counter_drops_the_mirror_and_preserves_the_data() {
    let (sandbox, mut data) = create_mirrored_volume();
    data[..MIB].fill(7);
    sandbox.run_session(|disk| disk.write_and_flush(0, &data[..MIB]));
    sandbox.run_successfully("rm state/sluicebox/*.rpmb");
    let without_counter = "disk.img --key-file key --read-only --no-counter";
    sandbox.run_session_with(without_counter, |disk| disk.assert_contents(0, &data));

    sandbox.run_successfully("sluicebox adopt disk.img $open --yes");
    assert_eq!(get_mirror(&sandbox.get_status()), &Value::Null);
    sandbox.run_session(|disk| disk.assert_contents(0, &data));
    sandbox.run_successfully(&format!("sluicebox mirror add disk.img {FAST} $open"));
    sandbox.run_successfully("sluicebox verify disk.img $open");
}
