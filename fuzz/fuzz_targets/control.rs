//! Lines on the control socket. A request that parses must survive a round trip unchanged.

#![no_main]

use sluicebox_control::Request;
use sluicebox_control::framing::{MAX_REQUEST_BYTES, read_message, write_message};
use sluicebox_service::cipher::validate_switch;

libfuzzer_sys::fuzz_target!(|stream: &[u8]| {
    let mut stream = stream;
    while let Ok(Some(line)) = read_message::<Request>(&mut stream, MAX_REQUEST_BYTES) {
        let Ok(request) = line else { continue };
        if let Request::Switch(switch) = &request {
            let _ = validate_switch(switch);
        }
        let mut encoded = Vec::new();
        write_message(&mut encoded, &request).unwrap();
        let decoded = read_message::<Request>(&mut &encoded[..], encoded.len() as u64);
        assert_eq!(decoded.unwrap().unwrap().unwrap(), request);
    }
});
