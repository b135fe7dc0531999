//! Key files, piped passphrases and passphrase prompts.

use sluicebox_test_support::{MIB, Sandbox, Terminal, generate_bytes};

const FORMAT: &str = "sluicebox format disk.img --size 8M $kdf";
const VERIFY: &str = "sluicebox verify disk.img";

#[test]
fn a_wrong_key_exits_with_status_2_for_every_command() {
    let sandbox = Sandbox::with_volume("8M");
    sandbox.write_file("key", b"not the key");
    for command in ["serve", "verify", "adopt --yes"] {
        let output = sandbox.assert_rejected(2, &format!("sluicebox {command} disk.img $open"));
        assert!(!output.stderr.contains("not the key"));
    }
}

#[test]
fn every_byte_of_a_key_file_is_significant() {
    let sandbox = Sandbox::new();
    sandbox.write_file("key", &generate_bytes(1, 8 * MIB));
    sandbox.run_successfully(&format!("{FORMAT} --key-file key"));
    sandbox.run_successfully(&format!("cat key | {VERIFY} --key-file -"));
    sandbox.flip_byte("key", 8 * MIB - 1);
    sandbox.assert_rejected(2, &format!("{VERIFY} --key-file key"));
}

#[test]
fn a_key_file_over_8_mib_is_rejected() {
    let sandbox = Sandbox::new();
    sandbox
        .assert_rejected(1, &format!("{FORMAT} --key-file /dev/zero"))
        .assert_output_contains("8 MiB");
}

#[test]
fn a_piped_passphrase_is_one_line_without_its_terminator() {
    let sandbox = Sandbox::new();
    sandbox.run_successfully(&format!("echo 'crème brûlée ' | {FORMAT}"));
    sandbox.run_successfully(&format!(r"printf 'crème brûlée \r\n' | {VERIFY}"));
    sandbox.run_successfully(&format!("printf 'crème brûlée ' | {VERIFY} --key-file -"));
    sandbox.assert_rejected(2, &format!("echo 'crème brûlée' | {VERIFY}"));
    let with_newline = format!("echo 'crème brûlée ' | {VERIFY} --key-file -");
    sandbox.assert_rejected(2, &with_newline).assert_output_contains("newline");
}

#[test]
fn an_empty_or_multiline_new_passphrase_is_rejected() {
    let sandbox = Sandbox::new();
    sandbox.assert_rejected(1, FORMAT);
    sandbox.assert_rejected(1, &format!("echo | {FORMAT}")).assert_output_contains("empty");
    sandbox
        .assert_rejected(1, &format!("{FORMAT} --key-file /dev/null"))
        .assert_output_contains("empty");
    sandbox
        .assert_rejected(1, &format!(r"printf 'one\ntwo' | {FORMAT}"))
        .assert_output_contains("--key-file");
}

#[test]
fn a_new_passphrase_is_prompted_twice_without_echo() {
    let sandbox = Sandbox::new();
    let mut terminal = Terminal::spawn(&sandbox, FORMAT);
    terminal.answer_prompt(": ", "sesame").answer_prompt(": ", "seasame").assert_exit_status(1);
    assert!(!sandbox.path("disk.img").exists());

    let mut terminal = Terminal::spawn(&sandbox, FORMAT);
    let screen =
        terminal.answer_prompt(": ", "sesame").answer_prompt(": ", "sesame").assert_exit_status(0);
    assert!(!screen.contains("sesame"));
    sandbox.run_successfully(&format!("echo sesame | {VERIFY}"));
}

#[test]
fn the_passphrase_prompt_allows_three_attempts() {
    let sandbox = Sandbox::with_volume("8M");
    for (third, status) in [("a key for tests", 0), ("three", 2)] {
        let mut terminal = Terminal::spawn(&sandbox, VERIFY);
        terminal.answer_prompt(": ", "one").answer_prompt(": ", "two");
        terminal.answer_prompt(": ", third).assert_exit_status(status);
    }
}

#[test]
fn the_uuid_option_rejects_any_other_volume() {
    let sandbox = Sandbox::with_volume("8M");
    let info = sandbox.run_successfully("sluicebox info disk.img --json").parse_json();
    let uuid = info["uuid"].as_str().unwrap();
    let serve = "sluicebox serve disk.img $open --run true --uuid";
    sandbox.run_successfully(&format!("{serve} {}", uuid.to_uppercase()));
    let other = "3b241101-e2bb-4255-8caf-4136c566a962";
    sandbox.assert_rejected(4, &format!("{serve} {other}")).assert_output_contains(uuid);
}
