//! Mutations of a TPM's responses.

#![no_main]

use std::sync::Arc;
use std::sync::atomic::AtomicBool;

use sluicebox_fuzz_harness::counter as harness;

/// Rust's `main` ignores SIGPIPE, but libFuzzer's does not. The mock TPM writes to sockets that may
/// be closed.
fn ignore_sigpipe() {
    signal_hook::flag::register(signal_hook::consts::SIGPIPE, Arc::new(AtomicBool::new(false)))
        .unwrap();
}

libfuzzer_sys::fuzz_target!(init: ignore_sigpipe(), |input: &[u8]| {
    harness::fuzz_tpm_responses(input);
});
