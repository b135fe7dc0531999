//! `serve` with socket activation and readiness notification.

use std::os::linux::net::SocketAddrExt;
use std::os::unix::net::{SocketAddr, UnixDatagram, UnixListener, UnixStream};

use sluicebox_test_support::{Sandbox, assert_startup_fails, quote_word};

#[test]
fn a_world_writable_or_unusable_passed_socket_is_rejected() {
    let sandbox = Sandbox::with_volume("8M");
    let bind_socket = |name| UnixListener::bind(sandbox.path(name)).unwrap();
    let world_writable = bind_socket("public");
    sandbox.run_successfully("chmod 755 .; chmod 666 public");
    assert_startup_fails(sandbox.spawn_activated_server(world_writable, ""), "any user");
    let abstract_address =
        SocketAddr::from_abstract_name(sandbox.path("").to_str().unwrap()).unwrap();
    assert_startup_fails(
        sandbox.spawn_activated_server(UnixListener::bind_addr(&abstract_address).unwrap(), ""),
        "any user",
    );
    assert_startup_fails(
        sandbox.spawn_activated_server(UnixStream::pair().unwrap().0, ""),
        "Accept=no",
    );
    assert_startup_fails(
        sandbox.spawn_activated_server(UnixDatagram::unbound().unwrap(), ""),
        "ListenStream",
    );
    assert_startup_fails(
        sandbox.spawn_activated_server(bind_socket("one"), "--socket two"),
        "leave out --socket",
    );
}

#[test]
fn readiness_is_notified_only_after_the_volume_opens() {
    let sandbox = Sandbox::with_volume("8M");
    let path = sandbox.path("notify").display().to_string();
    for (variable, address) in [
        (path.clone(), SocketAddr::from_pathname(&path)),
        (format!("@{path}"), SocketAddr::from_abstract_name(&path)),
    ] {
        let systemd = UnixDatagram::bind_addr(&address.unwrap()).unwrap();
        systemd.set_nonblocking(true).unwrap();
        let serve =
            format!("NOTIFY_SOCKET={} sluicebox serve disk.img --run true", quote_word(&variable));
        let mut message = [0; 64];
        sandbox.assert_exit_status(2, &format!("echo wrong | {serve}"));
        assert!(systemd.recv(&mut message).is_err());
        sandbox.run_successfully(&format!("{serve} --key-file key"));
        let length = systemd.recv(&mut message).unwrap();
        assert_eq!(&message[..length], b"READY=1\n");
    }
}
