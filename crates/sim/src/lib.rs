//! A deterministic simulator. It runs the real engine on simulated storage and a simulated counter,
//! injects power cuts and I/O faults, and checks every read against a reference model.
//!
//! A seed determines the whole run. A violated promise causes a panic inside this crate.

#![forbid(unsafe_code)]

#[cfg(shuttle)]
extern crate sluicebox_interleave as parking_lot;

mod backup_checker;
mod client;
mod disk;
mod faults;
mod key_holder;
mod machine;
mod model;
mod platform;
mod rng;
mod simulation;
mod stats;
pub mod test_utils;
mod workload;

pub use disk::{Disk, DiskAccess, HostSpace, Snapshot};
pub use faults::{Fault, FaultInjector};
pub use key_holder::{KeyHolder, MockKeyWrapper, start_rekey};
pub use machine::{Machine, PASSPHRASE};
pub use platform::AuditedPlatform;
pub use simulation::{simulate_exhaustive_power_cuts, simulate_random_faults};
pub use stats::SimulationStats;
