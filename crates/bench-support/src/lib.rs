//! Shared code for the benchmarks in `benches/`, which run the `sluicebox` binary and other NBD
//! servers under fio.

pub mod chart;
pub mod fio;
pub mod options;
pub mod process;
pub mod sampling;
pub mod server;
pub mod server_kind;
pub mod table;
pub mod volume;
