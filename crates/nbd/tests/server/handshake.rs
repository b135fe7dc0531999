//! The handshake phase.

use sluicebox_test_support::wait_until;

use crate::client::*;
use crate::memory_device::MemoryDevice;
use crate::test_server::{MIB, TestServer};

/// 1 MiB; flush, FUA, trim, zeroes, multi-conn, cache and fast zero.
const SIZE_AND_FLAGS: &[u8] = b"\0\0\0\0\0\x10\0\0\x0d\x6d";

#[test]
fn list_returns_the_export_names() {
    let server = TestServer::new(MIB);
    assert_eq!(
        server.connect_for_negotiation().execute_option(OPT_LIST, &[]),
        Ok(vec![(2, encode_string("disk"))])
    );
}

#[test]
fn info_and_go_return_size_flags_and_block_sizes() {
    let server = TestServer::new(MIB);
    let mut client = server.connect_for_negotiation();
    let request = [&encode_string("disk")[..], b"\0\x02\x7f\x7f\0\x03"].concat();
    let export = [b"\0\0", SIZE_AND_FLAGS].concat();
    let block_sizes = b"\0\x03\0\0\0\x01\0\0\x10\0\x02\0\0\0".to_vec();
    for option in [OPT_INFO, OPT_GO] {
        assert_eq!(
            client.execute_option(option, &request),
            Ok(vec![(3, export.clone()), (3, block_sizes.clone())])
        );
    }
    assert_eq!(client.execute_request(READ, 0, 1), Ok(vec![0]));
}

#[test]
fn transmission_flags_depend_on_device_and_reply_format() {
    let server =
        TestServer::with_device(MemoryDevice { read_only: true, ..MemoryDevice::new(MIB) });
    let replies = server
        .connect_for_negotiation()
        .enable_structured_replies()
        .execute_option(OPT_INFO, &encode_info_request(""))
        .unwrap();
    assert_eq!(replies[0].1[10..], [0x05, 0x8f]);
}

#[test]
fn export_name_reply_is_padded_unless_no_zeroes_is_set() {
    let server = TestServer::new(MIB);
    for (flags, padding) in [(0, 124), (1, 124), (3, 0)] {
        let mut client = Client::exchange_greeting(server.connect_socket(), flags);
        client.send_option(OPT_EXPORT_NAME, b"disk");
        assert_eq!(
            client.receive_bytes(10 + padding),
            [SIZE_AND_FLAGS, &vec![0; padding]].concat()
        );
        assert_eq!(client.execute_request(READ, 0, 1), Ok(vec![0]));
    }
}

#[test]
fn abort_is_acknowledged_before_the_socket_closes() {
    let server = TestServer::new(MIB);
    let mut client = server.connect_for_negotiation();
    assert_eq!(client.execute_option(OPT_ABORT, b"ignored"), Ok(vec![]));
    client.assert_closed();
}

#[test]
fn the_handshake_continues_after_a_rejected_option() {
    let server = TestServer::new(MIB);
    let mut client = server.connect_for_negotiation();
    for (option, data, error) in [
        (OPT_STARTTLS, vec![], ERR_UNSUP),
        (99, vec![1; 1000], ERR_UNSUP),
        (OPT_LIST, vec![0], ERR_INVALID),
        (OPT_STRUCTURED, vec![0], ERR_INVALID),
        (OPT_GO, vec![], ERR_INVALID),
        (OPT_GO, vec![0xff; 6], ERR_INVALID),
        (OPT_GO, [encode_info_request(""), vec![0]].concat(), ERR_INVALID),
        (OPT_GO, encode_info_request(&"x".repeat(4096)), ERR_UNKNOWN),
        (OPT_GO, encode_info_request(&"x".repeat(4097)), ERR_TOO_BIG),
        (OPT_GO, vec![0; MIB], ERR_TOO_BIG),
        (OPT_LIST_CONTEXT, encode_context_request("other", &[]), ERR_UNKNOWN),
        (OPT_SET_CONTEXT, encode_context_request("", &["base:allocation"]), ERR_INVALID),
    ] {
        assert_eq!(
            client.execute_option(option, &data),
            Err(error),
            "option {option} of {} bytes",
            data.len()
        );
    }
    assert_eq!(
        client.enter_transmission(ReplyFormat::Simple).execute_request(READ, 0, 1),
        Ok(vec![0])
    );
}

#[test]
fn an_error_without_an_error_reply_closes_the_socket() {
    let server = TestServer::new(MIB);
    Client::exchange_greeting(server.connect_socket(), 4).assert_closed();
    for bytes in [
        &b"GET / HTTP/1.1\r\n"[..],
        b"IHAVEOPT\0\0\0\x07\xff\xff\xff\xff",
        b"IHAVEOPT\0\0\0\x01\0\0\0\x05other",
    ] {
        let mut client = server.connect_for_negotiation();
        client.send_bytes(bytes);
        client.assert_closed();
    }
}

#[test]
fn wildcards_list_the_allocation_context_but_do_not_select_it() {
    let server = TestServer::new(MIB);
    let mut client = server.connect_for_negotiation().enable_structured_replies();
    for (queries, listed, selected) in [
        (&[][..], true, false),
        (&["base:"], true, false),
        (&["qemu:dirty-bitmap:x", "base:other"], false, false),
        (&["x:y", "base:allocation", "base:allocation"], true, true),
    ] {
        for (option, id, expected) in
            [(OPT_LIST_CONTEXT, 0, listed), (OPT_SET_CONTEXT, 1, selected)]
        {
            let context = expected.then(|| (4, [&[0, 0, 0, id][..], b"base:allocation"].concat()));
            assert_eq!(
                client.execute_option(option, &encode_context_request("", queries)),
                Ok(Vec::from_iter(context)),
                "{queries:?}"
            );
        }
    }
}

#[test]
fn another_export_or_a_failed_selection_resets_the_context() {
    let server = TestServer::new(MIB);
    for (name, fail) in [("disk", false), ("", true)] {
        let mut client = server.connect_for_negotiation().enable_structured_replies();
        client
            .execute_option(OPT_SET_CONTEXT, &encode_context_request("", &["base:allocation"]))
            .unwrap();
        if fail {
            assert_eq!(client.execute_option(OPT_SET_CONTEXT, &[0]), Err(ERR_INVALID));
        }
        client.execute_option(OPT_GO, &encode_info_request(name)).unwrap();
        assert_eq!(client.execute_request(STATUS, 0, 512), Err(EINVAL));
    }
}

#[test]
fn the_handshake_times_out() {
    let server = TestServer::new(MIB);
    server.connect_for_negotiation().assert_closed();
}

#[test]
fn a_client_over_the_limit_is_rejected_until_another_disconnects() {
    let server = TestServer::new(MIB);
    let mut admitted: Vec<_> = (0..128).map(|_| server.connect(ReplyFormat::Simple)).collect();
    let mut extra_client = server.connect_for_negotiation();
    assert_eq!(extra_client.execute_option(OPT_GO, &encode_info_request("")), Err(ERR_POLICY));
    admitted.pop();
    wait_until("an admitted client to disconnect", || server.nbd.connection_count() == 128);
    assert_eq!(
        extra_client.enter_transmission(ReplyFormat::Simple).execute_request(READ, 0, 1),
        Ok(vec![0])
    );
}
