//! Read-ahead data is sent only if it is requested, complete and current.

use sluicebox_test_support::wait_until;

use crate::client::*;
use crate::test_server::{MIB, TestServer, generate_pattern};

const READ_BYTES: usize = 4096;
const NEXT_OFFSET: u64 = 3 * READ_BYTES as u64;

/// Returns a client that has made three sequential reads, once the server has tried the fourth.
fn connect_sequential_reader(server: &TestServer, reply_format: ReplyFormat) -> Client {
    *server.device.bytes.lock() = generate_pattern(MIB);
    *server.device.version.lock() = Some(0);
    let mut client = server.connect(reply_format);
    for offset in (0..NEXT_OFFSET).step_by(READ_BYTES) {
        assert_reads_initial_data(&mut client, offset, READ_BYTES);
    }
    wait_until("the read-ahead", || server.device.try_read_offsets.lock().contains(&NEXT_OFFSET));
    client
}

#[track_caller]
fn assert_reads_initial_data(client: &mut Client, offset: u64, length: usize) {
    let expected = generate_pattern(MIB)[offset as usize..][..length].to_vec();
    assert_eq!(client.execute_request(READ, offset, length), Ok(expected));
}

#[test]
fn a_read_ahead_hit_does_not_read_the_device_again() {
    for reply_format in [ReplyFormat::Simple, ReplyFormat::Structured] {
        let server = TestServer::new(MIB);
        let mut client = connect_sequential_reader(&server, reply_format);
        assert_reads_initial_data(&mut client, NEXT_OFFSET, READ_BYTES);
        let offsets = server.device.try_read_offsets.lock();
        assert_eq!(offsets.iter().filter(|&&offset| offset == NEXT_OFFSET).count(), 1);
    }
}

#[test]
fn a_write_on_another_connection_invalidates_read_ahead() {
    let server = TestServer::new(MIB);
    let mut client = connect_sequential_reader(&server, ReplyFormat::Simple);
    server.connect(ReplyFormat::Simple).write(NEXT_OFFSET, &[0; READ_BYTES]).unwrap();
    assert_eq!(client.execute_request(READ, NEXT_OFFSET, READ_BYTES), Ok(vec![0; READ_BYTES]));
}

#[test]
fn a_read_ahead_miss_returns_the_requested_data() {
    for (offset, length) in [
        (NEXT_OFFSET, READ_BYTES + 1),
        (NEXT_OFFSET, 1),
        (0, READ_BYTES),
        (NEXT_OFFSET + 1, READ_BYTES),
    ] {
        let server = TestServer::new(MIB);
        let mut client = connect_sequential_reader(&server, ReplyFormat::Structured);
        assert_reads_initial_data(&mut client, offset, length);
        assert_reads_initial_data(&mut client, NEXT_OFFSET, READ_BYTES);
    }
}

#[test]
fn a_partially_cached_range_is_read_again() {
    let server = TestServer::new(MIB);
    *server.device.uncached_range.lock() = NEXT_OFFSET + 100..NEXT_OFFSET + 101;
    let mut client = connect_sequential_reader(&server, ReplyFormat::Simple);
    assert_reads_initial_data(&mut client, NEXT_OFFSET, READ_BYTES);
}
