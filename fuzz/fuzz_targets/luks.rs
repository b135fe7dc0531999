//! Mutations of LUKS1 and LUKS2 headers. A volume that opens is also written.

#![no_main]

use sluicebox_fuzz_harness::luks as harness;

libfuzzer_sys::fuzz_target!(|input: &[u8]| drop(harness::fuzz_header(input)));
