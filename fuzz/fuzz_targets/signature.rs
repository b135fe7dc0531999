//! File format detection. A valid primary Sluicebox header must take precedence over any other
//! signature.

#![no_main]

use sluicebox_service::identify::{Format, Input, detect_format};

/// A disk of any length that repeats `pattern`, so that a short input reaches distant offsets.
struct RepeatedInput<'a> {
    pattern: &'a [u8],
    length: u64,
}

impl Input for RepeatedInput<'_> {
    fn length(&self) -> u64 {
        self.length
    }

    fn read(&self, offset: u64, length: usize) -> Option<Vec<u8>> {
        assert!(length <= 256 << 10, "a read of {length} bytes exceeds the largest header");
        offset.checked_add(length as u64).filter(|&end| end <= self.length)?;
        let start = offset.checked_rem(self.pattern.len() as u64)? as usize;
        Some(self.pattern.iter().cycle().skip(start).take(length).copied().collect())
    }
}

libfuzzer_sys::fuzz_target!(|data: &[u8]| {
    let Some((pattern, length)) = data.split_last_chunk() else { return };
    for length in [pattern.len() as u64, u64::from_le_bytes(*length)] {
        assert!(!detect_format(&RepeatedInput { pattern, length }).to_string().is_empty());
    }

    let body = &pattern[..pattern.len().min(64 << 10)];
    let mut header = [b"SLUICEBX\x01\0\0\0", &(body.len() as u32).to_le_bytes()[..], body].concat();
    header.extend(*blake3::hash(&header).as_bytes());
    let input = RepeatedInput { pattern: &header, length: header.len() as u64 };
    assert_eq!(detect_format(&input), Format::Sluicebox);
});
