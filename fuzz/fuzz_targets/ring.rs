//! Mutations of the record ring's part prefixes.

#![no_main]

use sluicebox_fuzz_harness::image as harness;

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    harness::fuzz_ring(input);
});
