//! Socket activation by libnbd, and a passed TCP socket.

use std::net::TcpListener;

use sluicebox_test_support::{MIB, Sandbox, assert_startup_fails, generate_bytes, wait_until};

#[test]
fn nbdcopy_activates_a_server_for_reading_and_for_writing() {
    let sandbox = Sandbox::with_volume("8M");
    sandbox.write_file("in", &generate_bytes(1, 8 * MIB));
    sandbox.run_successfully(
        "
        nbdcopy -- in [ sluicebox serve disk.img $open ]
        nbdcopy -- [ sluicebox serve disk.img $open ] out
        nbdcopy -- [ sluicebox serve disk.img $open --read-only ] - | cmp - in
        cmp in out",
    );
}

#[test]
fn an_activated_server_exits_when_its_client_is_killed() {
    let sandbox = Sandbox::with_volume("8M");
    sandbox.assert_exit_status(
        141,
        "nbdcopy -- [ sluicebox serve disk.img $open ] - 2>log | head -c 1",
    );
    let try_open = || sandbox.run_script("sluicebox serve disk.img $open --run true").status;
    wait_until("the server to stop", || try_open() == Some(0));
}

#[test]
fn a_passed_tcp_socket_requires_tls_or_insecure() {
    let sandbox = Sandbox::with_volume("8M");
    let bind_socket = || TcpListener::bind("127.0.0.1:0").unwrap();
    assert_startup_fails(sandbox.spawn_activated_server(bind_socket(), ""), "--insecure");
    sandbox.create_certificates("pki");
    for (option, has_tls) in [("--insecure", false), ("--tls-certificates pki", true)] {
        let options = format!("{option} --run 'nbdinfo --json \"$uri\" >info'");
        assert!(sandbox.spawn_activated_server(bind_socket(), &options).wait().unwrap().success());
        assert_eq!(sandbox.run_successfully("cat info").parse_json()["TLS"], has_tls);
    }
}
