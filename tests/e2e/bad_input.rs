//! Each kind of invalid input has its own exit status and an error message, and changes no file.

use sluicebox_test_support::{MIB, Sandbox, generate_bytes};

// The commands that open a volume with its key, without the image's path.
const SERVE: &str = "sluicebox serve $open --run true";
const VERIFY: &str = "sluicebox verify $open";
const ADOPT: &str = "sluicebox adopt $open --yes";

#[test]
fn a_usage_error_exits_with_status_1_and_help_with_status_0() {
    let sandbox = Sandbox::with_volume("8M");
    for arguments in ["", "frobnicate", "serve", "info disk.img --frobnicate"] {
        let output = sandbox.assert_rejected(1, &format!("sluicebox {arguments}"));
        assert_eq!(output.assert_output_contains("usage").stdout, "");
    }
    sandbox
        .run_successfully("sluicebox --version")
        .assert_output_contains(env!("CARGO_PKG_VERSION"));
    let help = sandbox.run_successfully("sluicebox --help");
    for command in ["format", "serve", "attach", "detach", "info", "verify", "adopt", "status"] {
        help.assert_output_contains(command);
        sandbox
            .run_successfully(&format!("sluicebox {command} --help"))
            .assert_output_contains("usage");
    }
}

#[test]
fn a_file_that_is_not_a_volume_exits_with_status_4() {
    let sandbox = Sandbox::with_volume("8M");
    sandbox.write_file("random.raw", &generate_bytes(1, 4 * MIB));
    sandbox.write_file("notes.txt", b"plain text\n");
    sandbox.write_file("other.qcow2", &[&b"QFI\xfb\0\0\0\x03"[..], &vec![0; MIB]].concat());
    sandbox.run_successfully(": >empty.raw; mkdir directory; mkfifo pipe");
    let before = sandbox.run_successfully("sha256sum *.raw *.txt *.qcow2").stdout;
    for path in
        ["missing.img", "random.raw", "notes.txt", "empty.raw", "directory", "pipe", "other.qcow2"]
    {
        for command in [SERVE, VERIFY, ADOPT, "sluicebox info"] {
            sandbox.assert_rejected(4, &format!("{command} {path}")).assert_output_contains(path);
        }
    }
    assert_eq!(sandbox.run_successfully("sha256sum *.raw *.txt *.qcow2").stdout, before);
    assert!(!sandbox.path("missing.img").exists());
}

#[test]
fn a_truncated_image_is_reported_as_damaged() {
    let sandbox = Sandbox::with_volume("8M");
    sandbox.run_session(|disk| disk.write_and_flush(0, &generate_bytes(1, 8 * MIB)));
    let image = sandbox.read_file("disk.img");
    for length in [image.len() - MIB, image.len() / 2] {
        sandbox.write_file("disk.img", &image[..length]);
        for command in [SERVE, VERIFY, ADOPT] {
            sandbox.assert_files_unchanged(6, &format!("{command} disk.img"));
        }
    }
}

#[test]
fn an_image_that_is_being_served_is_busy() {
    let sandbox = Sandbox::with_volume("8M");
    sandbox.run_successfully("cp disk.img copy.img; cp -r state copy.state; ln disk.img link.img");
    sandbox.run_session(|disk| {
        disk.write_and_flush(0, b"in use");
        for arguments in [
            "serve disk.img $open",
            "serve disk.img $open --read-only",
            "serve copy.img $open",
            "adopt disk.img $open --yes",
        ] {
            sandbox.assert_rejected(5, &format!("sluicebox {arguments}"));
        }
        sandbox.assert_rejected(5, "XDG_STATE_HOME=$PWD/copy.state sluicebox serve link.img $open");
        disk.assert_contents(0, b"in use");
    });
}

#[test]
fn the_counter_of_another_volume_is_neither_used_nor_overwritten() {
    let sandbox = Sandbox::with_volume("8M");
    sandbox.run_successfully("sluicebox format other.img --size 8M $open $kdf");
    let counter_path = sandbox.get_counter_path("disk.img");
    for (status, command) in [(7, SERVE), (7, VERIFY), (5, ADOPT)] {
        sandbox
            .assert_rejected(status, &format!("{command} other.img --counter {counter_path}"))
            .assert_output_contains("another volume");
    }
}

#[test]
fn an_invalid_counter_file_is_rejected_and_preserved() {
    let sandbox = Sandbox::with_volume("8M");
    let counter_path = sandbox.get_counter_path("disk.img");
    sandbox.write_file(&counter_path, b"not a counter file");
    for command in [SERVE, VERIFY] {
        sandbox
            .assert_rejected(6, &format!("{command} disk.img"))
            .assert_output_contains("counter");
    }
    sandbox.assert_rejected(
        5,
        &format!("sluicebox format new.img --size 8M $open $kdf --counter {counter_path}"),
    );

    sandbox.run_successfully(&format!("{ADOPT} disk.img; {SERVE} disk.img"));
    sandbox
        .run_successfully(&format!("cat {counter_path}.damaged-*"))
        .assert_output_contains("not a counter file");
}

#[test]
fn a_counter_that_is_a_pipe_or_a_directory_is_rejected_without_blocking() {
    let sandbox = Sandbox::with_volume("8M");
    sandbox.run_successfully("mkfifo pipe; mkdir directory");
    for path in ["pipe", "directory"] {
        let script = format!("sluicebox verify disk.img --key-file key --counter {path}");
        sandbox.assert_rejected(1, &script).assert_output_contains(path);
    }
}

#[test]
fn the_error_for_a_missing_key_file_includes_its_path() {
    let sandbox = Sandbox::with_volume("8M");
    let script = "sluicebox verify disk.img --key-file missing.key";
    sandbox.assert_rejected(1, script).assert_output_contains("missing.key");
}

#[test]
fn an_image_without_its_second_header_is_reported_as_truncated() {
    let sandbox = Sandbox::with_volume("8M");
    sandbox.run_successfully("truncate --size 256K disk.img");
    for command in [SERVE, VERIFY, ADOPT] {
        sandbox
            .assert_rejected(6, &format!("{command} disk.img"))
            .assert_output_contains("truncated");
    }
}
