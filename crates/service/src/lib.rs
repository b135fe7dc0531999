//! Everything that the `sluicebox` program does, apart from parsing arguments and terminal I/O.
//!
//! [`operations`] has one entry point for each command that takes several steps. The other commands
//! send one control request through a [`Target`](target::Target). The library never prints or
//! prompts: it calls a [`UserInterface`](ui::UserInterface).

#![forbid(unsafe_code)]

mod backend;
pub mod cipher;
mod counter;
pub mod create;
mod discovery;
mod error;
mod handler;
pub mod identify;
mod image;
pub mod keys;
mod luks;
pub mod metrics;
pub mod open;
pub mod operations;
mod os;
mod region_device;
pub mod reports;
mod retry;
mod server;
pub mod target;
pub mod text;
mod tpm;
mod transfer;
pub mod ui;

pub use error::{Context, Error, ErrorCode, Result};
pub use os::cleanup::run_if_cleanup_process;
pub use os::process::harden_process;
pub use sluicebox_cipher::{CipherId, Class as CipherClass, Secret};
pub use sluicebox_counter::tpm::{Tcti, Tpm};
pub use sluicebox_luks::{Header as LuksHeader, Kdf as LuksKdf, Keyslot as LuksKeyslot};
pub use sluicebox_volume::{AdoptionReport, BackupVersion, FreshnessStatus, Summary};

/// Makes a property test run the same cases every time.
#[cfg(test)]
fn build_proptest_config() -> proptest::test_runner::Config {
    proptest::test_runner::Config {
        rng_seed: proptest::test_runner::RngSeed::Fixed(2018),
        failure_persistence: None,
        ..Default::default()
    }
}
