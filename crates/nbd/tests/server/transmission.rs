//! Requests and their replies.

use std::collections::HashMap;
use std::io::{ErrorKind, Read, Seek, SeekFrom, Write};
use std::net::TcpStream;

use nbd::client::{NbdClient, NbdExt};
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use sluicebox_nbd::Listener;
use sluicebox_test_support::wait_until;
use tokio::net::TcpListener;

use crate::client::*;
use crate::memory_device::MemoryDevice;
use crate::test_server::{MIB, TestServer, generate_pattern};

/// Lengths around each threshold at which the server takes a different code path.
fn generate_length() -> impl Strategy<Value = usize> {
    let boundaries = prop::sample::select(vec![4096, 128 << 10, MIB, 2 * MIB]);
    prop_oneof![
        3 => 0..9000_usize,
        2 => 0..300_000_usize,
        2 => (boundaries, 0..3_usize).prop_map(|(boundary, delta)| boundary + delta - 1),
    ]
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 40,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn pipelined_requests_of_any_size_and_alignment_round_trip(
        reply_format in prop::sample::select(&REPLY_FORMATS[..]),
        lengths in prop::collection::vec(generate_length(), 1..40),
        uncached_range in (0..4 * MIB as u64, 0..8 * MIB as u64),
        fragment in 1..100_000_usize,
    ) {
        let data = generate_pattern(lengths.iter().sum());
        let server = TestServer::new(data.len());
        *server.device.uncached_range.lock() = uncached_range.0..uncached_range.0 + uncached_range.1;
        let mut client = server.connect(reply_format);
        let mut offset = 0;
        let ranges = Vec::from_iter(lengths.iter().map(|length| {
            offset += length;
            offset - length..offset
        }));

        let mut stream = Vec::new();
        for range in &ranges {
            stream.extend(client.register_request(WRITE, range.start as u64, range.len()));
            stream.extend(&data[range.clone()]);
        }
        stream.chunks(fragment).for_each(|bytes| client.send_bytes(bytes));
        for _ in &ranges {
            prop_assert_eq!(client.receive_reply().1, Ok(vec![]));
        }
        prop_assert!(*server.device.bytes.lock() == data);

        let reads: HashMap<_, _> = (ranges.into_iter())
            .map(|range| (client.send_request(READ, range.start as u64, range.len()), range))
            .collect();
        for _ in &reads {
            let (cookie, result) = client.receive_reply();
            prop_assert!(result.as_deref() == Ok(&data[reads[&cookie].clone()]));
        }
    }
}

#[test]
fn requests_may_arrive_a_byte_at_a_time() {
    let server = TestServer::new(MIB);
    let mut client = server.connect(ReplyFormat::Simple);
    let stream = [
        client.register_request(WRITE, 7, 3),
        b"abc".to_vec(),
        client.register_request(READ, 6, 5),
    ]
    .concat();
    stream.chunks(1).for_each(|byte| client.send_bytes(byte));
    assert_eq!(
        [client.receive_reply().1, client.receive_reply().1],
        [Ok(vec![]), Ok(b"\0abc\0".to_vec())]
    );
}

#[test]
fn payloads_of_64_mib_work_in_every_reply_format() {
    let server = TestServer::new(65 * MIB);
    let data = generate_pattern(64 * MIB);
    let mut client = server.connect(ReplyFormat::Structured);
    assert_eq!(client.write(1, &data), Ok(()));
    assert!(client.execute_request(READ, 1, 64 * MIB).unwrap() == data);
    assert_eq!(client.execute_request(READ, 0, 64 * MIB + 1), Err(EOVERFLOW));

    client.chunk_count = 0;
    assert!(client.execute_request(READ | DF, 1, 64 * MIB).unwrap() == data);
    assert_eq!(client.chunk_count, 1);
    assert_eq!(client.execute_request(READ | DF, 0, 64 * MIB + 1), Err(EOVERFLOW));

    let mut client = server.connect(ReplyFormat::Simple);
    for length in [48, 1, 32, 64].map(|count| count * MIB) {
        assert!(client.execute_request(READ, 1, length).unwrap() == data[..length]);
    }
    assert_eq!(client.execute_request(READ, 0, 64 * MIB + 1), Err(EINVAL));
}

#[test]
fn an_invalid_request_gets_its_error_and_changes_nothing() {
    let server = TestServer::new(MIB);
    let end = MIB as u64;
    for reply_format in REPLY_FORMATS {
        let mut client = server.connect(reply_format);
        for (command, offset, length, error) in [
            (READ, end, 1, EINVAL),
            (READ, u64::MAX, 2, EINVAL),
            (TRIM, 0, u32::MAX as usize, EINVAL),
            (CACHE, end - 1, 2, EINVAL),
            (STATUS, end, 1, EINVAL),
            (STATUS, 0, 0, EINVAL),
            (ZERO, end - 1, 2, ENOSPC),
            (99, 0, 512, EINVAL),
            (READ | NO_HOLE, 0, 1, EINVAL),
            (FLUSH | 1 << 31, 0, 0, EINVAL),
        ] {
            assert_eq!(
                client.execute_request(command, offset, length),
                Err(error),
                "command {command:#x}"
            );
        }
        assert_eq!(client.write(1, &generate_pattern(MIB)), Err(ENOSPC));
        assert_eq!(client.write(u64::MAX, &generate_pattern(MIB)), Err(ENOSPC));
        let cookie = client.send_write(DF, 0, b"flagged");
        assert_eq!(client.receive_reply_to(cookie), Err(EINVAL));
        assert!(client.execute_request(READ | FUA, 0, MIB) == Ok(vec![0; MIB]));
    }
    assert_eq!(server.connect(ReplyFormat::Simple).execute_request(READ | DF, 0, 1), Err(EINVAL));
}

#[test]
fn a_protocol_error_closes_the_connection() {
    let server = TestServer::new(MIB);
    let mut client = server.connect(ReplyFormat::Simple);
    client.send_bytes(&[0x55; 28]);
    client.assert_closed();

    let mut client = server.connect(ReplyFormat::Simple);
    assert_eq!(client.execute_request(WRITE, 0, u32::MAX as usize), Err(EINVAL));
    client.assert_closed();
}

#[test]
fn a_read_only_export_rejects_every_modification() {
    let server =
        TestServer::with_device(MemoryDevice { read_only: true, ..MemoryDevice::new(MIB) });
    let mut client = server.connect(ReplyFormat::Structured);
    assert_eq!(client.write(0, b"x"), Err(EPERM));
    assert_eq!(client.execute_request(TRIM, 0, 1), Err(EPERM));
    assert_eq!(client.execute_request(ZERO, 0, 1), Err(EPERM));
    assert_eq!(client.execute_request(READ, 0, 1), Ok(vec![0]));
}

#[test]
fn a_device_error_in_any_chunk_fails_only_its_request() {
    let server = TestServer::new(4 * MIB);
    let fault_offset = 3 * MIB as u64 / 2;
    for (kind, error) in [
        (ErrorKind::StorageFull, ENOSPC),
        (ErrorKind::QuotaExceeded, ENOSPC),
        (ErrorKind::FileTooLarge, ENOSPC),
        (ErrorKind::ReadOnlyFilesystem, EPERM),
        (ErrorKind::InvalidData, EIO),
    ] {
        *server.device.fault.lock() = Some((fault_offset..fault_offset + 1, kind));
        *server.device.flush_error.lock() = Some(kind);
        for (reply_format, uncached_range) in REPLY_FORMATS
            .into_iter()
            .flat_map(|reply_format| [(reply_format, 0..0), (reply_format, 0..u64::MAX)])
        {
            *server.device.uncached_range.lock() = uncached_range;
            let mut client = server.connect(reply_format);
            for (offset, length) in [(fault_offset, 1), (0, 4 * MIB)] {
                assert_eq!(client.write(offset, &vec![1; length]), Err(error));
                for command in [READ, TRIM, CACHE] {
                    assert_eq!(client.execute_request(command, offset, length).err(), Some(error));
                }
            }
            assert_eq!(client.execute_request(FLUSH, 0, 0), Err(error));
            assert_eq!(client.execute_request(ZERO | FUA, 0, 1), Err(error));
            assert_eq!(client.execute_request(READ, 0, 2), Ok(vec![0, 1]));
        }
    }
}

#[test]
fn trim_and_write_zeroes_clear_their_range_and_only_no_hole_provisions() {
    let server = TestServer::new(MIB);
    let mut client = server.connect(ReplyFormat::Simple);
    for command in [TRIM, ZERO, ZERO | FAST_ZERO, ZERO | NO_HOLE] {
        client.write(0, b"abcd").unwrap();
        assert_eq!(client.execute_request(command, 1, 2), Ok(vec![]));
        assert_eq!(client.execute_request(READ, 0, 4), Ok(b"a\0\0d".to_vec()));
    }
    assert_eq!(*server.device.provision_arguments.lock(), [false, false, false, true]);
}

#[test]
fn block_status_describes_holes_and_data() {
    let server = TestServer::new(MIB);
    let mut client = server.connect(ReplyFormat::Structured);
    client.write(512, &generate_pattern(1024)).unwrap();
    let encode_words =
        |words: &[u32]| Ok(words.iter().flat_map(|word| word.to_be_bytes()).collect());
    assert_eq!(
        client.execute_request(STATUS, 0, 4096),
        encode_words(&[1, 512, 3, 1024, 0, 2560, 3])
    );
    assert_eq!(client.execute_request(STATUS | REQ_ONE, 1024, 4096), encode_words(&[1, 512, 0]));

    client.write(0, &[0, 1].repeat(MIB / 2)).unwrap();
    assert_eq!(client.execute_request(STATUS, 0, MIB).unwrap().len(), 4 + 2048 * 8);
}

#[test]
fn an_independent_client_works_over_tcp() {
    let server = TestServer::new(4 * MIB);
    let listener = server.runtime.block_on(TcpListener::bind("127.0.0.1:0")).unwrap();
    let mut socket = TcpStream::connect(listener.local_addr().unwrap()).unwrap();
    let nbd_server = server.nbd.clone();
    server.runtime.spawn(async move {
        nbd_server.serve(Listener::Tcp(listener), std::future::pending()).await
    });

    let export = nbd::client::handshake(&mut socket, b"disk").unwrap();
    assert_eq!((export.size, export.readonly), (4 * MIB as u64, false));
    let mut client = NbdClient::new(socket, &export);
    let mut expected = generate_pattern(3 * MIB);
    client.write_all(&expected).unwrap();
    client.flush().unwrap();
    client.seek(SeekFrom::Start(100)).unwrap();
    client.trim(5000).unwrap();
    expected[100..5100].fill(0);

    let mut actual = vec![0; expected.len()];
    client.rewind().unwrap();
    client.read_exact(&mut actual).unwrap();
    assert!(actual == expected);
}

#[test]
fn a_connected_client_can_write_after_the_device_grows() {
    let server = TestServer::new(MIB);
    let mut client = server.connect(REPLY_FORMATS[0]);
    assert_eq!(client.write(MIB as u64, &[1]), Err(ENOSPC));
    server.device.bytes.lock().push(0);
    assert_eq!(client.write(MIB as u64, &[1]), Ok(()));
    assert_eq!(client.write(MIB as u64, &[1, 1]), Err(ENOSPC));
}

#[test]
fn an_idle_connection_calls_prepare_write_a_bounded_number_of_times() {
    let server = TestServer::new(MIB);
    let mut client = server.connect(ReplyFormat::Simple);
    client.execute_request(READ, 0, 1).unwrap();
    let cookie = client.send_write(0, 0, b"first");
    client.receive_reply_to(cookie).unwrap();
    wait_until("16 calls to prepare_write", || {
        server.device.prepare_write_lengths.lock().len() >= 16
    });
    client.execute_request(READ, 0, 1).unwrap();
    client.assert_no_reply_yet();
    assert_eq!(*server.device.prepare_write_lengths.lock(), [5; 16]);
}

#[test]
fn fast_zeroing_that_would_write_is_rejected_and_changes_nothing() {
    let server = TestServer::with_device(MemoryDevice {
        provisions_by_writing: true,
        ..MemoryDevice::new(MIB)
    });
    let mut client = server.connect(ReplyFormat::Simple);
    client.write(0, b"abcd").unwrap();
    assert_eq!(client.execute_request(ZERO | FAST_ZERO | NO_HOLE, 0, 4), Err(ENOTSUP));
    assert_eq!(client.execute_request(READ, 0, 4), Ok(b"abcd".to_vec()));
    assert_eq!(client.execute_request(ZERO | FAST_ZERO, 0, 4), Ok(vec![]));
    assert_eq!(client.execute_request(ZERO | NO_HOLE, 0, 4), Ok(vec![]));
}
