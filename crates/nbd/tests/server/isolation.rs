//! A slow request or client does not delay other requests or clients.

use std::io::{self, ErrorKind};
use std::sync::atomic::Ordering::SeqCst;

use sluicebox_nbd::Capacity;
use sluicebox_test_support::wait_until;

use crate::client::*;
use crate::memory_device::MemoryDevice;
use crate::test_server::{MIB, TestServer, generate_pattern};

#[test]
fn blocking_calls_run_concurrently_and_do_not_delay_later_requests() {
    let server = TestServer::new(MIB);
    *server.device.uncached_range.lock() = 0..4096;
    server.device.io_gate.close();
    server.device.flush_gate.close();
    let mut client = server.connect(ReplyFormat::Simple);
    client.send_request(FLUSH, 0, 0);
    for _ in 0..10 {
        client.send_request(READ, 0, 4096);
        client.send_write(0, 0, b"slow");
    }
    wait_until("20 calls to block", || server.device.io_gate.call_count() == 20);
    assert_eq!(client.write(8192, b"fast"), Ok(()));
    assert_eq!(client.execute_request(READ, 8192, 4), Ok(b"fast".to_vec()));

    server.device.io_gate.open();
    server.device.flush_gate.open();
    assert!((0..21).all(|_| client.receive_reply().1.is_ok()));
}

#[test]
fn one_connection_uses_at_most_half_of_the_worker_threads() {
    let server = TestServer::new(MIB);
    *server.device.uncached_range.lock() = 0..4096;
    server.device.io_gate.close();
    let mut busy_client = server.connect(ReplyFormat::Structured);
    let requests =
        Vec::from_iter((0..1000).flat_map(|_| busy_client.register_request(READ, 0, 4096)));
    busy_client.send_bytes(&requests);
    wait_until("32 reads to block", || server.device.io_gate.call_count() == 32);
    assert_eq!(server.connect(ReplyFormat::Simple).execute_request(TRIM | FUA, 0, 1), Ok(vec![]));
    assert_eq!(server.device.io_gate.call_count(), 32);

    server.device.io_gate.open();
    assert!((0..1000).all(|_| busy_client.receive_reply().1 == Ok(vec![0; 4096])));
}

#[test]
fn queued_flushes_share_the_next_device_flush() {
    let server = TestServer::new(MIB);
    server.device.flush_gate.close();
    let mut client = server.connect(ReplyFormat::Simple);
    client.send_request(FLUSH, 0, 0);
    wait_until("the flush to block", || server.device.flush_gate.call_count() == 1);
    for _ in 0..50 {
        client.send_write(FUA, 0, b"x");
        client.send_request(FLUSH, 0, 0);
    }
    assert_eq!(client.execute_request(READ, 0, 1), Ok(b"x".to_vec()));
    client.assert_no_reply_yet();

    server.device.flush_gate.open();
    assert!((0..101).all(|_| client.receive_reply().1.is_ok()));
    assert_eq!(server.device.flush_gate.call_count(), 2);
}

#[test]
fn the_write_throttle_delays_only_write_replies() {
    let server = TestServer::new(MIB);
    server.device.has_backlog.store(true, SeqCst);
    let mut client = server.connect(ReplyFormat::Simple);
    let requests = [
        client.register_request(WRITE, 0, 4),
        b"late".to_vec(),
        client.register_request(READ, 0, 4),
    ];
    client.send_bytes(&requests.concat());
    assert_eq!(
        [client.receive_reply().1, client.receive_reply().1],
        [Ok(b"late".to_vec()), Ok(vec![])]
    );

    // Exceeds the limit on deferred replies. The disconnect releases the last replies.
    let mut requests = Vec::new();
    for offset in 0..1000 {
        requests.extend(client.register_request(WRITE, offset, 1).into_iter().chain([7]));
    }
    requests.extend(client.register_request(DISC, 0, 0));
    client.send_bytes(&requests);
    assert!((0..1000).all(|_| client.receive_reply().1.is_ok()));
    client.assert_closed();
    assert_eq!(server.device.bytes.lock()[..1000], [7; 1000]);
}

#[test]
fn a_blocked_or_failed_flush_after_fast_flushes_affects_only_its_client() {
    let server = TestServer::new(MIB);
    let mut client = server.connect(ReplyFormat::Simple);
    assert!(
        (0..200).all(|_| client.write(0, b"x").and(client.execute_request(FLUSH, 0, 0)).is_ok())
    );
    *server.device.flush_error.lock() = Some(ErrorKind::StorageFull);
    server.device.flush_gate.close();
    client.send_request(FLUSH, 0, 0);
    wait_until("the flush to block", || server.device.flush_gate.call_count() == 201);
    assert_eq!(server.connect(ReplyFormat::Simple).execute_request(READ, 0, 1), Ok(b"x".to_vec()));
    client.assert_no_reply_yet();

    server.device.flush_gate.open();
    assert_eq!(client.receive_reply().1, Err(ENOSPC));
}

#[test]
fn stalled_clients_stay_connected_while_the_pool_is_uncontended() {
    let server = TestServer::new(32 * MIB);
    let data = generate_pattern(MIB);
    let mut readers = [ReplyFormat::Simple, ReplyFormat::Structured, ReplyFormat::Structured]
        .map(|reply_format| server.connect(reply_format));
    for reader in &mut readers {
        reader.send_request(READ, 0, 32 * MIB);
    }
    let mut writer = server.connect(ReplyFormat::Simple);
    let cookie = writer.send_request(WRITE, 0, MIB);
    writer.send_bytes(&data[..100]);

    let mut client = server.connect(ReplyFormat::Simple);
    assert_eq!(client.write(0, &data.repeat(32)), Ok(()));
    assert!(client.execute_request(READ, 0, MIB).unwrap() == data);

    writer.send_bytes(&data[100..]);
    assert_eq!(writer.receive_reply_to(cookie), Ok(vec![]));
    assert!(readers.iter_mut().all(|reader| reader.receive_reply().1.is_ok()));
}

#[test]
fn a_stalled_reader_is_disconnected_when_its_buffer_is_contended() {
    let server = TestServer::new(32 * MIB);
    let mut stalled = server.connect(ReplyFormat::Simple);
    stalled.send_request(READ, 0, 32 * MIB);
    stalled.receive_bytes(16);
    assert!(server.connect(ReplyFormat::Simple).execute_request(READ, 0, 32 * MIB).is_ok());
    let received = io::copy(&mut stalled.socket, &mut io::sink()).map_err(|error| error.kind());
    assert!(matches!(received, Ok(..0x200_0000) | Err(ErrorKind::ConnectionReset)));
}

#[test]
fn stalled_writers_are_disconnected_when_the_pool_is_exhausted() {
    let server = TestServer::new(MIB);
    let data = generate_pattern(MIB);
    let connect_stalled_writer = |_| {
        let mut client = server.connect(ReplyFormat::Simple);
        client.send_request(WRITE, 0, MIB);
        // This exceeds the socket buffer, so the server holds a pooled buffer when it returns.
        client.send_bytes(&data[1..]);
        client
    };
    let _stalled: Vec<_> = (0..32).map(connect_stalled_writer).collect();
    let mut client = server.connect(ReplyFormat::Simple);
    assert_eq!(client.execute_request(READ, 0, 1), Ok(vec![0]));
    assert_eq!(client.write(0, &data), Ok(()));
    wait_until("a stalled writer to be disconnected", || server.nbd.connection_count() < 33);
}

#[test]
fn minimal_capacity_serves_all_admitted_clients_and_rejects_more() {
    let capacity = Capacity { connection_threads: 1, disk_threads: 1, connections: 8, sockets: 16 };
    let server = TestServer::with_capacity(MemoryDevice::new(MIB), capacity);
    *server.device.uncached_range.lock() = 0..MIB as u64;
    let mut clients = Vec::from_iter((0..8).map(|_| server.connect(ReplyFormat::Simple)));
    let cookies = Vec::from_iter(clients.iter_mut().map(|client| client.send_request(FLUSH, 0, 0)));
    for (client, cookie) in clients.iter_mut().zip(cookies) {
        assert_eq!(client.receive_reply_to(cookie), Ok(vec![]));
        assert_eq!(client.execute_request(READ, 0, 4), Ok(vec![0; 4]));
    }
    assert!(nbd::client::handshake(server.connect_socket(), b"").is_err());
}
