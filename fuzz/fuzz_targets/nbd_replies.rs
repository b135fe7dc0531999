//! What a remote NBD server sends: its side of the handshake, or its replies to requests.

#![no_main]

use sluicebox_fuzz_harness::nbd_client::{check_handshake, check_replies};

libfuzzer_sys::fuzz_target!(|input: (bool, &[u8])| {
    let (structured, stream) = input;
    check_handshake(stream);
    check_replies(structured, stream);
});
