//! Mutations of the header, with valid checksums.

#![no_main]

use sluicebox_fuzz_harness::image as harness;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    harness::fuzz_header(input);
});
