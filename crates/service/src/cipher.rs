//! Validates a user's choice of cipher, and measures ciphers.

use std::time::Duration;

use serde::Serialize;
use sluicebox_cipher::{CipherId, Class};
use sluicebox_control::request::SwitchCipher;
use sluicebox_control::response::Conversion;
use sluicebox_volume::ConversionMode;

use crate::error::{Error, Result};
use crate::os::process;

const MEASUREMENT_TIME: Duration = Duration::from_millis(100);
const GIB: f64 = (1 << 30) as f64;

/// Returns `cipher`, unless it is experimental and `allow_experimental` is false.
pub fn validate_cipher(cipher: CipherId, allow_experimental: bool) -> Result<CipherId> {
    if cipher.class() == Class::Experimental && !allow_experimental {
        let message = format!("{cipher} is experimental: its code has had no outside review");
        return Err(Error::failure(message)
            .with_hint("choose another from `sluicebox ciphers`, or add --experimental"));
    }
    Ok(cipher)
}

/// Parses `name`, and applies [`validate_cipher`].
pub(crate) fn parse_cipher(name: &str, allow_experimental: bool) -> Result<CipherId> {
    validate_cipher(name.parse().map_err(Error::failure)?, allow_experimental)
}

/// Validates the fields of `request` that do not depend on the volume.
pub fn validate_switch(request: &SwitchCipher) -> Result<(CipherId, ConversionMode)> {
    let convert = match (request.convert, request.lookahead_nuggets) {
        (Conversion::Reads, count) => ConversionMode::Reads { ahead: count.unwrap_or(0) },
        (Conversion::All, None) => ConversionMode::All,
        (Conversion::None, None) => ConversionMode::None,
        (_, Some(_)) => {
            return Err(Error::failure("--ahead applies only to converting what is read")
                .with_hint("add --convert reads, or leave out --ahead"));
        }
    };
    Ok((parse_cipher(&request.cipher, request.experimental)?, convert))
}

/// A cipher's speed on one core.
#[derive(Serialize)]
pub struct CipherSpeed {
    /// The throughput of encryption.
    pub seal_bytes_per_second: f64,
    /// The throughput of decryption.
    pub open_bytes_per_second: f64,
    /// The CPU time to encrypt or decrypt 1 GiB.
    pub cpu_seconds_per_gib: f64,
}

/// Measures `cipher` on the calling thread.
pub fn measure_speed(cipher: CipherId) -> CipherSpeed {
    let start = process::get_thread_cpu_seconds();
    let measurement = cipher.measure(MEASUREMENT_TIME);
    let (cpu_seconds, bytes) =
        (process::get_thread_cpu_seconds() - start, measurement.bytes as f64);
    CipherSpeed {
        seal_bytes_per_second: bytes / measurement.seal_time.as_secs_f64(),
        open_bytes_per_second: bytes / measurement.open_time.as_secs_f64(),
        // Each byte is encrypted once and decrypted once.
        cpu_seconds_per_gib: cpu_seconds / (2.0 * bytes / GIB),
    }
}
