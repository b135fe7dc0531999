//! The DNS names of HASCHK. They match those of the authors' browser extension, Xunnamius/haschk.

use std::io;

use base32::Alphabet::Crockford;
use sha2::{Digest, Sha256};

use crate::source::Source;

const READ_SIZE: u64 = 256 << 10;

/// The name of the TXT record by which `domain` declares that it uses HASCHK.
pub fn format_publisher_name(domain: &str) -> String {
    format!("_haschk.{domain}.")
}

/// A file's identifier: `urn:hash:x:sha256:` and its hash.
pub struct Urn(String);

impl Urn {
    /// Hashes all of `file`. `on_progress` gets the current offset and the length.
    pub fn compute(file: &dyn Source, on_progress: impl Fn(u64, u64)) -> io::Result<Self> {
        let length = file.length()?;
        let (mut hash, mut buffer) = (Sha256::new(), vec![0; READ_SIZE as usize]);
        for offset in (0..length).step_by(buffer.len()) {
            on_progress(offset, length);
            let chunk = &mut buffer[..READ_SIZE.min(length - offset) as usize];
            file.read(offset, chunk)?;
            hash.update(chunk);
        }
        Ok(Self(format!("urn:hash:x:sha256:{}", base32::encode(Crockford, &hash.finalize()))))
    }

    /// The name of the TXT record by which `domain` lists this file. The encoded URN has 112
    /// characters, so it is split into two labels.
    pub fn format_record_name(&self, domain: &str) -> String {
        let encoded = base32::encode(Crockford, self.0.as_bytes());
        let (first, second) = encoded.split_at(encoded.len() / 2);
        format!("{first}.{second}.{}", format_publisher_name(domain))
    }
}
