//! The end-to-end tests that `cargo test` runs. They need the `sluicebox` binary and the programs of
//! a minimal Linux system: bash, coreutils, findutils, grep, gzip, tar and `setsid`.
//!
//! A test that needs any other program belongs in `tests/system`.

mod activation;
mod arguments;
mod backup;
mod bad_input;
mod connections;
mod control;
mod crash;
mod damage;
mod fingerprint;
mod fixtures;
mod format;
mod grow;
mod header;
mod keys;
mod keyslots;
mod metrics;
mod mirrors;
mod output;
mod regions;
mod rollback;
mod serve;
mod space;
mod switching;
mod transfer;
