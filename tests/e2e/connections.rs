//! Concurrent, stalled, dropped and malformed connections.

use std::io::{Read, Write};
use std::os::unix::net::UnixStream;
use std::thread;

use rustix::process::{Resource, Rlimit, prlimit};
use sluicebox_test_support::{FLAKE_SIZE, MIB, Sandbox, TEST_TIMEOUT, generate_bytes};

const NBD_CMD_READ: u16 = 0;
const NBD_CMD_WRITE: u16 = 1;

fn connect_socket(sandbox: &Sandbox, socket: &str) -> UnixStream {
    let stream = UnixStream::connect(sandbox.path(socket)).unwrap();
    stream.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
    stream.set_write_timeout(Some(TEST_TIMEOUT)).unwrap();
    stream
}

fn connect_and_negotiate(sandbox: &Sandbox) -> UnixStream {
    let mut stream = connect_socket(sandbox, "nbd.sock");
    nbd::client::handshake(&mut stream, b"").unwrap();
    stream
}

/// Returns the header of a request for `length` bytes at offset 0.
fn encode_request(command: u16, length: usize) -> Vec<u8> {
    let magic = 0x2560_9513_u32.to_be_bytes();
    let length = u32::try_from(length).unwrap().to_be_bytes();
    [&magic[..], &[0; 2], &command.to_be_bytes(), &[0; 16], &length].concat()
}

#[track_caller]
fn assert_server_closes(mut stream: UnixStream) {
    if let Err(error) = stream.read_to_end(&mut Vec::new()) {
        assert_eq!(error.kind(), std::io::ErrorKind::ConnectionReset);
    }
}

#[test]
fn concurrent_partial_writes_to_one_flake_are_all_applied() {
    let sandbox = Sandbox::with_volume("8M");
    let server = sandbox.start_server();
    let lengths = [1, 1, 512, 1024, 1, 512, 1024, 1, 512];
    let flake_count = 50;
    let mut expected = vec![0; FLAKE_SIZE];
    thread::scope(|scope| {
        let mut offset = 1;
        for (byte, length) in (1..).zip(lengths) {
            let bytes = vec![byte; length];
            expected[offset..][..length].copy_from_slice(&bytes);
            let mut disk = server.connect();
            scope.spawn(move || {
                for flake in 0..flake_count {
                    disk.write(flake * FLAKE_SIZE + offset, &bytes).unwrap();
                }
            });
            offset += length.next_multiple_of(2);
        }
    });
    server.stop();
    sandbox.run_session(|disk| disk.assert_contents(0, &expected.repeat(flake_count)));
}

#[test]
fn a_thousand_dropped_connections_leak_no_descriptors_or_buffers() {
    let sandbox = Sandbox::with_volume("64M");
    let server = sandbox.start_server();
    let data = generate_bytes(1, MIB);
    server.connect().write_and_flush(0, &data);

    // The server would stall if it leaked a descriptor per four connections, or each partial write's buffer.
    let limit = Some(200);
    let descriptors = Rlimit { current: limit, maximum: limit };
    prlimit(Some(server.pid()), Resource::Nofile, descriptors).unwrap();
    for _ in 0..250 {
        drop(connect_socket(&sandbox, "nbd.sock"));
        connect_socket(&sandbox, "nbd.sock").read_exact(&mut [0; 18]).unwrap();
        connect_and_negotiate(&sandbox).write_all(&encode_request(NBD_CMD_READ, MIB)).unwrap();
        let partial_write = [encode_request(NBD_CMD_WRITE, 8 * MIB), vec![7; 100]].concat();
        connect_and_negotiate(&sandbox).write_all(&partial_write).unwrap();
    }

    let mut disk = server.connect();
    disk.assert_contents(0, &data);
    disk.write_and_flush(32 * MIB, &generate_bytes(2, 32 * MIB));
    server.stop();
}

#[test]
fn stalled_clients_block_neither_other_clients_nor_shutdown() {
    let sandbox = Sandbox::with_volume("64M");
    let server = sandbox.start_server();
    let data = generate_bytes(1, 32 * MIB);
    server.connect().write_and_flush(0, &data);

    let _idle = [connect_socket(&sandbox, "nbd.sock"), connect_socket(&sandbox, "control.sock")];
    let mut without_payload = connect_and_negotiate(&sandbox);
    without_payload.write_all(&encode_request(NBD_CMD_WRITE, 32 * MIB)).unwrap();
    let mut not_reading = connect_and_negotiate(&sandbox);
    not_reading.write_all(&encode_request(NBD_CMD_READ, 32 * MIB).repeat(64)).unwrap();

    let mut disk = server.connect();
    disk.assert_contents(0, &data);
    disk.write_and_flush(32 * MIB, &data);
    assert_eq!(server.get_status()["size"], 64 * MIB);
    server.stop();
}

#[test]
fn a_malformed_or_oversized_request_closes_only_its_connection() {
    let sandbox = Sandbox::with_volume("8M");
    let server = sandbox.start_server();
    let data = generate_bytes(1, MIB);
    let mut other_client = server.connect();
    other_client.write_and_flush(0, &data);

    let mut http_client = connect_socket(&sandbox, "nbd.sock");
    http_client.write_all(b"GET / HTTP/1.1\r\nHost: x\r\n\r\n").unwrap();
    assert_server_closes(http_client);
    for header in [generate_bytes(2, 28), encode_request(NBD_CMD_WRITE, u32::MAX as usize)] {
        let mut stream = connect_and_negotiate(&sandbox);
        stream.write_all(&header).unwrap();
        assert_server_closes(stream);
    }

    other_client.assert_contents(0, &data);
    server.stop();
}

#[test]
fn the_control_socket_survives_malformed_input() {
    let sandbox = Sandbox::with_volume("8M");
    let server = sandbox.start_server();
    for malformed_input in [b"{}\n".to_vec(), generate_bytes(1, 5000), vec![b'['; 16 * MIB]] {
        // The server may close the connection before it has read all of the input.
        let _ = connect_socket(&sandbox, "control.sock").write_all(&malformed_input);
        assert_eq!(server.get_status()["size"], 8 * MIB);
    }
    server.stop();
}
