//! Mutations of the counter file and of the RPMB frames that store its state.

#![no_main]

use sluicebox_fuzz_harness::counter as harness;

libfuzzer_sys::fuzz_target!(|input: &[u8]| harness::fuzz_counter_file(input));
