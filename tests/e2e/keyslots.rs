//! `key add`, `key list`, `key remove` and `erase`.

use serde_json::{Value, json};
use sluicebox_test_support::{
    FLAKE_SIZE, MIB, Sandbox, Terminal, find_changed_blocks, generate_bytes,
};

const ADD: &str = "sluicebox key add disk.img $open";
const VERIFY: &str = "sluicebox verify disk.img";
/// The end offset of the header's second copy.
const HEADERS_END: usize = MIB;

fn get_labels(keys: &Value) -> Vec<&str> {
    keys["keyslots"]
        .as_array()
        .unwrap()
        .iter()
        .map(|keyslot| keyslot["label"].as_str().unwrap())
        .collect()
}

#[test]
fn changing_a_passphrase_rewrites_no_data_and_invalidates_the_old_header() {
    let sandbox = Sandbox::with_volume("8M");
    sandbox.run_session(|client| client.write(0, &generate_bytes(1, 2 * MIB)).unwrap());
    let before = sandbox.read_file("disk.img");
    sandbox.run_successfully(&format!("echo 'new wörds' | {ADD} --label 'my laptop'"));
    sandbox
        .run_successfully("sluicebox key remove disk.img $open")
        .assert_output_contains("first")
        .assert_output_contains("rekey");
    let mut after = sandbox.read_file("disk.img");
    assert!(find_changed_blocks(&before, &after).len() < 64);

    sandbox.assert_rejected(2, &format!("{VERIFY} --key-file key"));
    sandbox.run_successfully("printf 'new wörds' > new");
    let open = "--key-file new";
    let data = sandbox
        .run_session_with(&format!("disk.img {open}"), |disk| disk.read(0, 2 * MIB).unwrap());
    assert!(data == generate_bytes(1, 2 * MIB));
    let keys = sandbox.list_keys(open);
    assert_eq!((get_labels(&keys), &keys["rekey_due"]), (vec!["my laptop"], &json!(true)));
    sandbox
        .run_successfully(&format!("sluicebox status disk.img {open}"))
        .assert_output_contains("rekey");
    sandbox
        .assert_rejected(1, &format!("sluicebox key remove disk.img 'MY LAPTOP' {open}"))
        .assert_output_contains("last key");

    after = sandbox.read_file("disk.img");
    after[..HEADERS_END].copy_from_slice(&before[..HEADERS_END]);
    sandbox.write_file("disk.img", &after);
    sandbox.assert_rejected(6, &format!("{VERIFY} --key-file key"));
}

#[test]
fn a_served_volume_supports_32_keyslots_and_key_changes_require_a_key() {
    let sandbox = Sandbox::with_volume("8M");
    let server = sandbox.start_server();
    let mut client = server.connect();
    client.write(0, &generate_bytes(1, FLAKE_SIZE)).unwrap();
    sandbox
        .run_successfully(&format!("for n in $(seq 32); do echo key $n | {ADD} --label $n; done"));
    sandbox.run_successfully("echo key 31 | sluicebox key remove control.sock 7");

    for command in ["key add disk.img --recovery", "key remove disk.img 1", "erase disk.img --yes"]
    {
        sandbox
            .assert_exit_status(1, &format!("sluicebox {command}"))
            .assert_output_contains("passphrase");
        sandbox.assert_exit_status(2, &format!("echo key 7 | sluicebox {command}"));
    }
    for command in ["key_change", "erase"] {
        let response = server
            .connect_control()
            .send_request(&json!({ "command": command, "order": "00".repeat(99) }));
        assert_eq!(response["error"]["kind"], "failure");
    }
    assert_eq!(get_labels(&sandbox.list_keys("")).len(), 32);
    assert!(client.read(0, FLAKE_SIZE).unwrap() == generate_bytes(1, FLAKE_SIZE));
    server.kill();
    sandbox.run_successfully(&format!("echo key 32 | {VERIFY}"));
    sandbox.assert_rejected(2, &format!("echo key 7 | {VERIFY}"));
}

#[test]
fn a_recovery_key_ignores_case_separators_and_line_endings() {
    let sandbox = Sandbox::with_volume("8M");
    let added = sandbox.run_successfully(&format!("{ADD} --recovery --json")).parse_json();
    let key = added["recovery_key"].as_str().unwrap();
    for variant in [key.into(), key.to_uppercase().replace('-', " "), format!("{key}\r\n")] {
        sandbox.write_file("recovery-key", variant.as_bytes());
        sandbox.run_successfully(&format!("{VERIFY} --key-file recovery-key"));
    }
    sandbox.assert_rejected(2, &format!("echo {key}0 | {VERIFY}"));
    sandbox
        .assert_rejected(5, &format!("{ADD} --new-key-file recovery-key"))
        .assert_output_contains("recovery-1");
}

#[test]
fn removing_a_key_lists_the_keys_that_it_added() {
    let sandbox = Sandbox::with_volume("8M");
    let mut terminal = Terminal::spawn(&sandbox, &format!("{ADD} --label bob"));
    terminal.answer_prompt(": ", "sesame").answer_prompt(": ", "sesame").assert_exit_status(0);
    sandbox
        .run_successfully(r"printf 'sesame\nspare\n' | sluicebox key add disk.img --label spare");
    sandbox.run_successfully(&format!("{ADD} --recovery"));
    let removal = sandbox.run_successfully("sluicebox key remove disk.img Bob $open");
    assert!(removal.stderr.contains("spare") && !removal.stderr.contains("recovery"));
    sandbox
        .run_successfully("sluicebox key list disk.img $open")
        .assert_output_contains("bob (removed)")
        .assert_output_contains("rekey");
}

#[test]
fn an_invalid_key_change_is_rejected_before_any_write() {
    let sandbox = Sandbox::with_volume("8M");
    for (status, options, expected_message) in [
        (5, "--recovery --label FIRST", "already"),
        (5, "--new-key-file key", "first"),
        (5, "--new-key-file key --kdf-memory 1M --kdf-iterations 1", "first"),
        (1, "--new-key-file /dev/null", "empty"),
        (1, "--recovery --label ' padded'", "label"),
        (1, "--recovery --region nowhere", "nowhere"),
    ] {
        sandbox
            .assert_rejected(status, &format!("{ADD} {options}"))
            .assert_output_contains(expected_message);
    }
    sandbox
        .assert_rejected(1, "sluicebox key remove disk.img nobody $open")
        .assert_output_contains("nobody");
    let uuid = "3b241101-e2bb-4255-8caf-4136c566a962";
    sandbox.assert_rejected(
        1,
        &format!("sluicebox format disk.img --force --size 8M $open --uuid {uuid}"),
    );
}

#[test]
fn erase_requires_confirmation_and_destroys_every_keyslot() {
    for is_served in [false, true] {
        let sandbox = Sandbox::with_volume("8M");
        sandbox.run_successfully(&format!("{ADD} --recovery"));
        let server = is_served.then(|| sandbox.start_server());
        let _client = server.as_ref().map(|server| server.connect());
        sandbox
            .assert_rejected(1, "echo no | sluicebox erase disk.img $open")
            .assert_output_contains("--yes");
        sandbox
            .run_successfully("echo yes | sluicebox erase disk.img $open")
            .assert_output_contains("backup");
        server.into_iter().for_each(|server| server.wait_for_clean_exit());

        // Each copy keeps its prefix and its checksum.
        assert!(
            sandbox.read_file("disk.img")[..HEADERS_END].iter().filter(|&&byte| byte != 0).count()
                <= 2 * 48
        );
        sandbox
            .assert_files_unchanged(0, "sluicebox erase disk.img")
            .assert_output_contains("already");
        for command in ["serve disk.img $open", "adopt disk.img $open --yes", "info disk.img"] {
            sandbox
                .assert_rejected(2, &format!("sluicebox {command}"))
                .assert_output_contains("erased");
        }
    }
}

#[test]
fn erasing_a_copy_does_not_affect_the_original() {
    let sandbox = Sandbox::with_volume("8M");
    sandbox.run_successfully("cp disk.img current.img; cp disk.img old.img");
    sandbox.run_successfully("sluicebox erase current.img $open --yes");
    sandbox.run_session(|_| ());
    sandbox
        .assert_files_unchanged(0, "sluicebox erase old.img $open --yes")
        .assert_output_contains("no counter is changed");
}
