//! The TCTI string that selects a TPM.

#![no_main]

use sluicebox_fuzz_harness::counter as harness;

libfuzzer_sys::fuzz_target!(|text: &str| harness::fuzz_tcti(text));
