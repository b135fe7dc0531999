//! Disconnects and shutdown.

use std::net::Shutdown;
use std::sync::Arc;

use sluicebox_test_support::wait_until;

use crate::client::*;
use crate::test_server::{MIB, TestServer, generate_pattern};

#[test]
fn disconnect_finishes_requests_and_flushes_before_closing() {
    let server = TestServer::new(MIB);
    *server.device.uncached_range.lock() = 0..4096;
    server.device.io_gate.close();
    server.device.flush_gate.close();
    let mut client = server.connect(ReplyFormat::Simple);
    let cookie = client.send_write(0, 0, b"last");
    client.send_request(DISC, 0, 0);
    wait_until("the write to block", || server.device.io_gate.call_count() == 1);
    assert_eq!(server.device.flush_gate.call_count(), 0);

    server.device.io_gate.open();
    assert_eq!(client.receive_reply_to(cookie), Ok(vec![]));
    wait_until("the flush to block", || server.device.flush_gate.call_count() == 1);
    client.assert_no_reply_yet();
    server.device.flush_gate.open();
    client.assert_closed();
}

#[test]
fn requests_before_a_disconnect_are_executed_even_if_replies_cannot_be_sent() {
    let server = TestServer::new(MIB);
    let mut client = server.connect(ReplyFormat::Simple);
    client.socket.shutdown(Shutdown::Read).unwrap();
    client.send_request(READ, 0, MIB);
    client.send_write(0, 0, b"last");
    client.send_request(DISC, 0, 0);
    wait_until("the connection to close", || server.nbd.connection_count() == 0);
    assert_eq!(&server.device.bytes.lock()[..4], b"last");
    assert_eq!(server.device.flush_gate.call_count(), 1);
}

#[test]
fn a_dropped_connection_is_flushed_only_if_it_wrote() {
    let server = TestServer::new(MIB);
    server.connect(ReplyFormat::Simple).execute_request(READ, 0, 1).unwrap();
    wait_until("the reader to disconnect", || server.nbd.connection_count() == 0);
    assert_eq!(server.device.flush_gate.call_count(), 0);

    server.connect(ReplyFormat::Simple).write(0, b"x").unwrap();
    wait_until("the writer to disconnect", || server.nbd.connection_count() == 0);
    assert_eq!(server.device.flush_gate.call_count(), 1);
}

#[test]
fn a_thousand_dropped_connections_leak_nothing() {
    let server = TestServer::new(8 * MIB);
    let initial_reference_count = Arc::strong_count(&server.device);
    // A leak in any one of these cases would exhaust the connection permits or the buffer pool.
    for _ in 0..200 {
        drop(server.connect_socket());
        server.connect_for_negotiation().send_bytes(b"IHAVE");
        server.connect(ReplyFormat::Simple).send_request(WRITE, 0, MIB);
        server.connect(ReplyFormat::Simple).send_request(READ, 0, 5 * MIB);
        server.connect(ReplyFormat::Structured).send_request(READ, 0, 2 * MIB);
    }
    wait_until("all connections to release the device", || {
        server.nbd.connection_count() == 0
            && Arc::strong_count(&server.device) == initial_reference_count
    });
    let mut client = server.connect(ReplyFormat::Simple);
    client.write(0, &generate_pattern(8 * MIB)).unwrap();
    assert!(client.execute_request(READ, 0, 8 * MIB) == Ok(generate_pattern(8 * MIB)));
}

#[test]
fn shutdown_waits_for_device_calls_but_not_for_clients() {
    let mut server = TestServer::new(32 * MIB);
    let mut negotiating = server.connect_for_negotiation();
    let mut idle = server.connect(ReplyFormat::Simple);
    *server.device.uncached_range.lock() = 0..1;
    server.device.io_gate.close();
    let mut stalled_reader = server.connect(ReplyFormat::Structured);
    stalled_reader.send_request(READ, MIB as u64, 31 * MIB);
    stalled_reader.receive_bytes(1);
    let mut writer = server.connect(ReplyFormat::Simple);
    let cookie = writer.send_write(0, 0, b"last");
    wait_until("the write to block", || server.device.io_gate.call_count() == 1);

    server.stop.cancel();
    negotiating.assert_closed();
    idle.assert_closed();
    wait_until("all connections but the writer to close", || server.nbd.connection_count() == 1);
    assert!(!server.serve_task.is_finished());

    server.device.io_gate.open();
    server.runtime.block_on(&mut server.serve_task).unwrap().unwrap();
    assert_eq!(writer.receive_reply_to(cookie), Ok(vec![]));
    assert_eq!(&server.device.bytes.lock()[..4], b"last");
    assert_eq!(server.device.flush_gate.call_count(), 1);
}
