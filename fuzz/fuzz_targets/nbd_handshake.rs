//! A client's side of the NBD handshake: its flags, and then options.

#![no_main]

use sluicebox_fuzz_harness::nbd::check_handshake;

libfuzzer_sys::fuzz_target!(|stream: &[u8]| check_handshake(stream));
