//! Integrity checks for files that need no key.
//!
//! A [`Fingerprint`] is a Merkle root over a file's chunks, and a [`manifest`] lists its leaves, so
//! that a copy's differences can be located. [`Urn`] and [`Resolver`] implement HASCHK (Dickens et
//! al.), in which a publisher lists the hashes of its files in its DNS zone.

#![forbid(unsafe_code)]

mod dns;
mod domain;
mod fingerprint;
pub mod manifest;
mod scan;
mod source;
mod tree;
mod urn;

pub use dns::{LookupError, Resolver, parse_server_address};
pub use domain::{list_candidate_domains, parse_host};
pub use fingerprint::Fingerprint;
pub use scan::compute_fingerprint;
pub use source::Source;
pub use url::Host;
pub use urn::{Urn, format_publisher_name};

/// Makes a property test run the same cases every time.
#[cfg(test)]
fn build_proptest_config() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(2018),
        failure_persistence: None,
        ..Default::default()
    }
}
