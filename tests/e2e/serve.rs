//! `serve`, `status` and `detach`.

use std::io::ErrorKind;
use std::os::unix::net::UnixListener;

use procfs::process::Process;
use rustix::process::{Signal, kill_process};
use serde_json::json;
use sluicebox_test_support::{FLAKE_SIZE, MIB, Sandbox, generate_bytes};

#[test]
fn a_signal_stops_the_server_and_preserves_unflushed_writes() {
    let sandbox = Sandbox::with_volume("8M");
    for (seed, signal) in [(1, Signal::INT), (2, Signal::TERM), (3, Signal::HUP)] {
        let data = generate_bytes(seed, MIB);
        // The tests themselves may run under `nohup`.
        let launcher = "env --default-signal=HUP";
        let server =
            sandbox.try_start_server(launcher, "--socket nbd.sock", "disk.img $open").unwrap();
        let mut disk = server.connect();
        disk.write(100, &data).unwrap();
        server.stop_with_signal(signal);
        sandbox.run_session(|disk| disk.assert_contents(100, &data));
    }
}

#[test]
fn under_nohup_sighup_does_not_stop_the_server() {
    let sandbox = Sandbox::with_volume("1M");
    let server = sandbox.try_start_server("nohup", "--socket nbd.sock", "disk.img $open").unwrap();
    let status = Process::new(server.pid().as_raw_pid()).unwrap().status().unwrap();
    assert_eq!(status.sigign >> (Signal::HUP.as_raw() - 1) & 1, 1);
    kill_process(server.pid(), Signal::HUP).unwrap();
    server.connect().write_and_flush(0, b"still served");
    server.stop();
}

#[test]
fn a_command_that_names_an_image_contacts_only_its_server() {
    let sandbox = Sandbox::with_volume("1M");
    sandbox
        .run_successfully("sluicebox format other.img --size 1M $open $kdf; ln disk.img link.img");
    let server = sandbox.start_server();
    let unrelated_listeners = ["0123456789.image", "unrelated.control"].map(|name| {
        let listener = UnixListener::bind(sandbox.path("run/sluicebox").join(name)).unwrap();
        listener.set_nonblocking(true).unwrap();
        listener
    });
    for image in ["disk.img", "link.img"] {
        sandbox.run_successfully(&format!("sluicebox status {image}; sluicebox verify {image}"));
    }
    // A server that is suspended would delay a command that contacted it, and cause a warning.
    kill_process(server.pid(), Signal::STOP).unwrap();
    let output = sandbox
        .run_successfully("sluicebox status other.img $open; sluicebox verify other.img $open");
    assert_eq!(output.stderr, "");
    kill_process(server.pid(), Signal::CONT).unwrap();
    for listener in unrelated_listeners {
        assert_eq!(listener.accept().unwrap_err().kind(), ErrorKind::WouldBlock);
    }
    server.stop();
}

#[test]
fn create_formats_only_a_missing_image() {
    let sandbox = Sandbox::new();
    sandbox.run_session_with("disk.img --create 8M $open $kdf", |disk| {
        disk.write_and_flush(0, b"kept")
    });
    sandbox.run_session_with("disk.img --create 16M $open $kdf", |disk| {
        assert_eq!(disk.size, 8 * MIB);
        disk.assert_contents(0, b"kept");
    });

    sandbox.write_file("disk.img", b"notes");
    sandbox.assert_rejected(4, "sluicebox serve disk.img --create 8M $open $kdf");
}

#[test]
fn a_read_only_server_rejects_writes_changes_no_file_and_excludes_writers() {
    let sandbox = Sandbox::with_volume("8M");
    sandbox.run_session(|disk| disk.write_and_flush(0, b"data"));
    sandbox.run_successfully("sha256sum disk.img state/sluicebox/*.rpmb >sums");
    sandbox.run_session_with("disk.img $open --read-only", |disk| {
        for result in [disk.write(0, b"edit"), disk.trim(0, FLAKE_SIZE)] {
            assert_eq!(result.unwrap_err().kind(), std::io::ErrorKind::PermissionDenied);
        }
        disk.assert_contents(0, b"data");
        sandbox.assert_rejected(5, "sluicebox serve disk.img $open");
    });
    sandbox.run_successfully("sha256sum --check sums");
}

#[test]
fn a_socket_path_that_is_in_use_is_not_replaced() {
    let sandbox = Sandbox::with_volume("8M");
    let other = "other.img $open";
    sandbox.run_successfully(&format!("sluicebox format {other} --size 16M $kdf"));
    sandbox.write_file("notes", b"plain text");
    let server = sandbox.start_server_with(other);
    for option in ["--socket nbd.sock", "--control control.sock", "--socket notes"] {
        sandbox.assert_exit_status(5, &format!("sluicebox serve disk.img $open {option}"));
    }
    assert_eq!(sandbox.read_file("notes"), b"plain text");
    assert_eq!(server.connect().size, 16 * MIB);
    assert_eq!(server.get_status()["size"], 16 * MIB);
    server.stop();
}

#[test]
fn a_socket_path_that_is_too_long_is_rejected() {
    let sandbox = Sandbox::with_volume("8M");
    let script = format!("sluicebox serve disk.img $open --socket {}", "s".repeat(200));
    sandbox.assert_exit_status(1, &script).assert_output_contains("long");
}

#[test]
fn status_describes_the_volume_and_reflects_writes() {
    let sandbox = Sandbox::with_volume("8M");
    let info = sandbox.run_successfully("sluicebox info disk.img --json").parse_json();
    let server = sandbox.start_server();
    let before = server.get_status();
    server.connect().write_and_flush(0, &generate_bytes(1, 300 * FLAKE_SIZE));

    let status = sandbox.run_successfully("sluicebox status disk.img --json").parse_json();
    for field in ["uuid", "size", "cipher"] {
        assert_eq!(status[field], info[field]);
    }
    let cipher = info["cipher"].as_str().unwrap();
    assert_eq!(status["flakes_by_cipher"], json!({ cipher: 300 }));
    assert!(status["counter"].as_u64().unwrap() > before["counter"].as_u64().unwrap());
    assert_eq!(status["integrity_errors"], 0);
    sandbox
        .run_successfully("sluicebox status control.sock")
        .assert_output_contains(info["uuid"].as_str().unwrap());
    server.stop();
}

#[test]
fn detach_stops_a_server_unless_it_has_a_client() {
    let sandbox = Sandbox::with_volume("8M");
    let server = sandbox.start_server();
    let mut disk = server.connect();
    disk.write_and_flush(0, b"data");
    sandbox.assert_rejected(5, "sluicebox detach control.sock").assert_output_contains("--force");
    disk.write(0, b"more").unwrap();
    sandbox
        .run_successfully("sluicebox detach control.sock --force; sluicebox verify disk.img $open");
    server.wait_for_clean_exit();
    sandbox.run_session(|disk| disk.assert_contents(0, b"more"));
}

#[test]
fn the_run_command_inherits_an_ignored_sigxfsz() {
    let sandbox = Sandbox::with_volume("1M");
    let serve = "sluicebox serve disk.img $open --run 'ulimit -f 1; head -c 9999 /dev/zero >large'";
    sandbox
        .assert_exit_status(1, &format!("trap '' XFSZ; {serve}"))
        .assert_output_contains("too large");
}
