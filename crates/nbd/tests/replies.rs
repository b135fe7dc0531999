//! Tests of the client's parsers, with valid and invalid server output.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::sample::Index;
use proptest::test_runner::RngSeed;
use sluicebox_block::ExtentStatus;
use sluicebox_fuzz_harness::nbd_client::{
    CONTEXT_ID, REQUEST_RANGE, check_handshake, check_replies,
};

const NONE: u16 = 0;
const DATA: u16 = 1;
const HOLE: u16 = 2;
const STATUS: u16 = 5;
const ERROR: u16 = 1 << 15 | 1;

fn encode_chunk(cookie: u64, reply_type: u16, is_final: bool, payload: &[&[u8]]) -> Vec<u8> {
    let payload = payload.concat();
    let fields: [&[u8]; 6] = [
        b"\x66\x8e\x33\xef",
        &u16::from(is_final).to_be_bytes(),
        &reply_type.to_be_bytes(),
        &cookie.to_be_bytes(),
        &(payload.len() as u32).to_be_bytes(),
        &payload,
    ];
    fields.concat()
}

fn encode_simple_reply(cookie: u64, error: u32) -> Vec<u8> {
    [&b"\x67\x44\x66\x98"[..], &error.to_be_bytes(), &cookie.to_be_bytes()].concat()
}

/// Encodes `length` copies of `byte` for the read with cookie 0, as a hole if `byte` is zero.
fn encode_read_chunk(offset: u64, length: u32, byte: u8) -> Vec<u8> {
    match byte {
        0 => encode_chunk(0, HOLE, false, &[&offset.to_be_bytes(), &length.to_be_bytes()]),
        _ => encode_chunk(0, DATA, false, &[&offset.to_be_bytes(), &vec![byte; length as usize]]),
    }
}

fn encode_block_status(words: &[u32]) -> Vec<u8> {
    let words: Vec<u8> = words.iter().flat_map(|word| word.to_be_bytes()).collect();
    encode_chunk(2, STATUS, true, &[&CONTEXT_ID.to_be_bytes(), &words])
}

/// Encodes one valid reply to each request of `check_replies`.
fn encode_valid_replies(structured: bool) -> Vec<u8> {
    let reads = match structured {
        true => [
            encode_read_chunk(32, 16, 7),
            encode_chunk(1, ERROR, false, &[&[0, 0, 0, 5, 0, 2], b"no"]),
            encode_block_status(&[8, 3, 100, 0]),
            encode_read_chunk(16, 16, 0),
            encode_chunk(1, NONE, true, &[]),
            encode_chunk(0, NONE, true, &[]),
        ]
        .concat(),
        false => [encode_simple_reply(0, 0), vec![0; 16], vec![7; 16], encode_simple_reply(1, 5)]
            .concat(),
    };
    [encode_simple_reply(3, 28), reads, encode_simple_reply(4, 0)].concat()
}

fn encode_handshake(size: u64, [minimum, maximum]: [u32; 2]) -> Vec<u8> {
    let encode_reply = |option: u32, reply_type: u32, data: &[u8]| {
        let words = [0x0003_e889, 0x0455_65a9, option, reply_type, data.len() as u32];
        [words.map(u32::to_be_bytes).as_flattened(), data].concat()
    };
    let sizes = [minimum, 4096, maximum].map(u32::to_be_bytes);
    [
        b"NBDMAGICIHAVEOPT\0\x03".to_vec(),
        encode_reply(8, 1, &[]),
        encode_reply(10, 4, b"\0\0\0\x09base:allocation"),
        encode_reply(10, 1, &[]),
        encode_reply(7, 3, &[&[0, 0][..], &size.to_be_bytes(), &[0, 5]].concat()),
        encode_reply(7, 3, &[&[0, 3], sizes.as_flattened()].concat()),
        encode_reply(7, 1, &[]),
    ]
    .concat()
}

fn corrupt_stream(mut stream: Vec<u8>, changes: &[(Index, u8)]) -> Vec<u8> {
    changes.iter().for_each(|(index, byte)| *index.get_mut(&mut stream) = *byte);
    stream
}

#[test]
fn interleaved_replies_are_matched_to_their_requests() {
    for structured in [false, true] {
        let results = check_replies(structured, &encode_valid_replies(structured));
        assert_eq!(results[&0].clone().unwrap().data, [[0; 16], [7; 16]].concat());
        assert_eq!([&results[&1], &results[&3]], [&Err(5), &Err(28)]);
        assert!(results[&4].is_ok());
    }
    let extents = check_replies(true, &encode_valid_replies(true))[&2].clone().unwrap().extents;
    assert_eq!(
        extents,
        [(8, true), (24, false)].map(|(length, zero)| ExtentStatus { length, hole: zero, zero })
    );
}

#[test]
fn only_valid_export_and_block_sizes_are_accepted() {
    let export = check_handshake(&encode_handshake(1 << 50, [512, 100_000])).unwrap();
    assert_eq!((export.size, export.alignment, export.chunk_size), (1 << 50, 512, 65536));
    assert!(
        export.can_flush
            && !export.read_only
            && export.reply_format.allocation_context_id == Some(9)
    );
    for sizes in [[0, 4096], [3, 4096], [4096, 512], [1, 1], [1 << 20, 1 << 20]] {
        assert_eq!(check_handshake(&encode_handshake(1 << 20, sizes)), None, "{sizes:?}");
    }
    assert_eq!(check_handshake(&encode_handshake(u64::MAX, [1, 4096])), None);
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 8000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_read_succeeds_only_if_each_byte_arrives_exactly_once(
        parts in vec((1..7_u64, 0..4_u32, 0..3_u8), 0..5),
    ) {
        let (mut stream, mut sent) = (Vec::new(), Vec::new());
        for &(start, length, byte) in &parts {
            stream.extend(encode_read_chunk(start * 8, length * 8, byte));
            sent.extend((start * 8..).take(length as usize * 8).map(|offset| (offset, byte)));
        }
        stream.extend(encode_chunk(0, NONE, true, &[]));
        sent.sort_unstable();
        let (offsets, bytes): (Vec<u64>, Vec<u8>) = sent.into_iter().unzip();
        let is_exact = offsets.into_iter().eq(REQUEST_RANGE) && parts.iter().all(|part| part.1 > 0);
        let read = check_replies(true, &stream).remove(&0).map(|read| read.unwrap().data.to_vec());
        prop_assert_eq!(read, is_exact.then_some(bytes));
    }

    #[test]
    fn a_corrupted_stream_yields_errors_or_well_formed_replies(
        changes in vec((any::<Index>(), prop_oneof![0..6_u8, Just(0xff), any::<u8>()]), 1..4),
        (structured, end) in any::<(bool, Index)>(),
    ) {
        let stream = corrupt_stream(encode_valid_replies(structured), &changes);
        check_replies(structured, &stream);
        check_replies(!structured, &stream);
        prop_assert!(check_replies(structured, &stream[..end.index(stream.len())]).len() < 5);
        check_handshake(&corrupt_stream(encode_handshake(1 << 30, [512, 1 << 25]), &changes));
    }
}
