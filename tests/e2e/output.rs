//! Commands whose standard output cannot be written.

use std::fs::File;
use std::io;

use sluicebox_test_support::{NbdClient, Sandbox, wait_until};

/// Opens descriptor 3 on a pipe that has no reader.
const CLOSED_PIPE: &str = "mkfifo pipe; exec 4<>pipe 3>pipe 4<&-; rm pipe";

#[test]
fn no_keyslot_is_added_if_the_recovery_key_cannot_be_printed() {
    let sandbox = Sandbox::with_volume("1M");
    let assert_no_keyslot_is_added = || {
        for redirection in [">&3", ">/dev/full", ">&-", ">/dev/null", "1<key"] {
            for json in ["", "--json"] {
                let add = format!("sluicebox key add disk.img --recovery {json} $open");
                let script = format!("{CLOSED_PIPE}; {add} {redirection}");
                sandbox
                    .assert_exit_status(1, &script)
                    .assert_output_contains("no keyslot was added");
            }
        }
        let keys =
            sandbox.run_successfully("sluicebox key list disk.img --json $open").parse_json();
        assert_eq!(keys["keyslots"].as_array().unwrap().len(), 1);
    };
    assert_no_keyslot_is_added();
    let server = sandbox.start_server();
    assert_no_keyslot_is_added();
    server.stop();
}

#[test]
fn the_printed_recovery_keyslot_matches_the_stored_keyslot() {
    let sandbox = Sandbox::with_volume("1M");
    let add = "sluicebox key add disk.img --recovery --region MAIN --json $open >added; cat added";
    let added = sandbox.run_successfully(add).parse_json();
    let keys = sandbox.run_successfully("sluicebox key list disk.img --json $open").parse_json();
    assert_eq!(added["keyslot"], keys["keyslots"][1]);
}

#[test]
fn a_failed_write_to_stdout_exits_with_status_1_and_is_silent_for_a_closed_pipe() {
    let sandbox = Sandbox::with_volume("1M");
    for command in [
        "--help",
        "--version",
        "key --help",
        "ciphers --json",
        "completions bash",
        "status disk.img $open",
    ] {
        let closed =
            sandbox.assert_exit_status(1, &format!("{CLOSED_PIPE}; sluicebox {command} >&3"));
        assert_eq!(closed.stderr, "");
        sandbox
            .assert_exit_status(1, &format!("sluicebox {command} >/dev/full"))
            .assert_output_contains("standard output");
        sandbox.run_successfully(&format!("sluicebox {command} >/dev/null"));
    }
}

#[test]
fn a_change_persists_if_its_output_cannot_be_written() {
    let sandbox = Sandbox::new();
    let format = "sluicebox format disk.img --size 1M $open $kdf >/dev/full";
    sandbox.assert_exit_status(1, format).assert_output_contains("remains in effect");
    sandbox.assert_exit_status(
        1,
        &format!("{CLOSED_PIPE}; sluicebox grow disk.img --size 2M $open >&3"),
    );
    assert_eq!(sandbox.get_status()["size"], 2 << 20);
}

#[test]
fn a_closed_pipe_does_not_hide_a_more_specific_status() {
    let sandbox = Sandbox::new();
    sandbox.run_successfully("sluicebox fingerprint key --save manifest; echo changed >key");
    sandbox.assert_exit_status(
        6,
        &format!("{CLOSED_PIPE}; sluicebox fingerprint key --compare manifest >&3"),
    );
}

#[test]
fn a_server_with_a_closed_stdout_pipe_serves_and_then_exits_with_status_1() {
    let sandbox = Sandbox::with_volume("1M");
    sandbox
        .assert_exit_status(1, "sluicebox serve disk.img $open >/dev/full")
        .assert_output_contains("standard output");

    let (_, writer) = io::pipe().unwrap();
    let mut server = sandbox
        .create_command("bash")
        .args(["-c", "exec sluicebox serve disk.img $open --socket nbd.sock"])
        .stdout(writer)
        .stderr(File::create(sandbox.path("server.log")).unwrap())
        .spawn()
        .unwrap();
    wait_until("the socket", || sandbox.path("nbd.sock").exists());
    NbdClient::connect(&sandbox.path("nbd.sock")).write_and_flush(0, b"data");
    sandbox.run_successfully("sluicebox detach disk.img --force");
    assert_eq!(server.wait().unwrap().code(), Some(1));
}
