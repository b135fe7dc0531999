//! An NBD request, with any transmission parameters.

#![no_main]

use sluicebox_fuzz_harness::nbd::check_request;
use sluicebox_nbd::protocol::{Request, TransmissionParams};

libfuzzer_sys::fuzz_target!(|input: ([u8; Request::SIZE], u64, [bool; 4])| {
    let (bytes, size, [read_only, can_trim, structured_replies, block_status]) = input;
    let params = TransmissionParams { size, read_only, can_trim, structured_replies, block_status };
    check_request(&bytes, params);
});
