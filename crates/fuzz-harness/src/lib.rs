//! One harness for each parser. The targets in `fuzz/` and the seeded property tests call the same ones.

pub mod counter;
pub mod image;
pub mod luks;
pub mod nbd;
pub mod nbd_client;
