//! Property tests of the server's parsers, with random and nearly valid input.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use sluicebox_fuzz_harness::nbd::{check_option, check_request, encode_string};
use sluicebox_nbd::protocol::{
    ClientOption, OptionError, OptionHeader, Request, TransmissionParams,
};

const GO: u32 = 7;
const SET_META_CONTEXT: u32 = 10;

/// Integers of every magnitude, and integers close to `u64::MAX`.
fn generate_integer() -> impl Strategy<Value = u64> {
    (any::<u64>(), 0..64_u32, prop::bool::weighted(0.1)).prop_map(|(bits, shift, is_near_max)| {
        if is_near_max { !(bits >> shift) } else { bits >> shift }
    })
}

fn assert_parses_only_at_exact_length(code: u32, data: &[u8], expected: ClientOption) {
    assert_eq!(ClientOption::parse(code, data), Ok(expected));
    for length in 0..data.len() {
        assert_eq!(ClientOption::parse(code, &data[..length]), Err(OptionError::Malformed));
    }
    assert_eq!(ClientOption::parse(code, &[data, &[0]].concat()), Err(OptionError::Malformed));
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 4000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_valid_request_is_in_bounds_and_permitted(
        (flags, code, cookie) in (prop_oneof![0..2_u16, 0..64_u16], 0..10_u16, any::<u64>()),
        (offset, length, size) in (generate_integer(), generate_integer(), generate_integer()),
        [read_only, can_trim, structured_replies, block_status] in any::<[bool; 4]>(),
    ) {
        let length = (length >> 32) as u32;
        let fields: [&[u8]; 6] = [
            b"\x25\x60\x95\x13", &flags.to_be_bytes(), &code.to_be_bytes(),
            &cookie.to_be_bytes(), &offset.to_be_bytes(), &length.to_be_bytes(),
        ];
        let bytes = fields.concat().try_into().unwrap();
        prop_assert!(Request::parse(&bytes).is_ok());
        let params =
            TransmissionParams { size, read_only, can_trim, structured_replies, block_status };
        check_request(&bytes, params);
    }

    #[test]
    fn random_bytes_are_not_a_header(request in any::<[u8; 28]>(), option in any::<[u8; 16]>()) {
        prop_assert!(Request::parse(&request).is_err());
        prop_assert!(OptionHeader::parse(&option).is_err());
    }

    #[test]
    fn a_parsed_export_name_equals_the_input(
        code in 0..12_u32,
        data in vec(prop_oneof![8 => Just(0), 2 => 0..4_u8, 1 => any::<u8>()], 0..20),
    ) {
        check_option(code, &data);
    }

    #[test]
    fn go_parses_only_at_its_exact_length(name in "\\PC{0,8}", info_types in vec(0..6_u16, 0..5)) {
        let mut data = encode_string(&name);
        data.extend((info_types.len() as u16).to_be_bytes());
        data.extend(info_types.iter().flat_map(|info| info.to_be_bytes()));
        let requests_block_size = info_types.contains(&3);
        let expected = ClientOption::Info { name: &name, requests_block_size, is_go: true };
        assert_parses_only_at_exact_length(GO, &data, expected);
    }

    #[test]
    fn set_meta_context_parses_only_at_its_exact_length(
        name in "\\PC{0,8}",
        queries in vec("base:(allocation)?|\\PC{0,8}", 0..4),
    ) {
        let mut data = encode_string(&name);
        data.extend((queries.len() as u32).to_be_bytes());
        data.extend(queries.iter().flat_map(|query| encode_string(query)));
        let matches_allocation = queries.iter().any(|query| query == "base:allocation");
        let expected = ClientOption::MetaContext { name: &name, matches_allocation, is_selection: true };
        assert_parses_only_at_exact_length(SET_META_CONTEXT, &data, expected);
    }
}
