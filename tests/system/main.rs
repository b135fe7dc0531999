//! The end-to-end tests that need the packages of `tests/install-packages`, or the emulated machine.
//!
//! Plain `cargo test` does not run this target. `tests/run` does.

mod activation;
mod attacks;
mod clients;
mod guest;
mod guest_storage;
mod haschk;
mod identify;
mod luks;
mod manual;
mod operations;
mod recipients;
mod regions;
mod rekey;
mod remote;
mod resources;
mod serve;
mod staging;
mod switching;
mod tls;
mod tpm;
mod transfer;
