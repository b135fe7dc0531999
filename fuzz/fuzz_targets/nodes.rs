//! The tree's nodes.

#![no_main]

use sluicebox_fuzz_harness::image as harness;

libfuzzer_sys::fuzz_target!(|edits: &[u8]| {
    harness::nodes(edits);
});
