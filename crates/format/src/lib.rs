//! The on-disk format of an image: encoding, encryption and validation. This crate does no I/O.
//!
//! `docs/internals/format.md` specifies the bytes. The order of the fields and variants of every
//! Borsh type is part of the format.

#![forbid(unsafe_code)]

#[cfg(shuttle)]
extern crate sluicebox_interleave as arc_swap;
#[cfg(shuttle)]
extern crate sluicebox_interleave as parking_lot;

pub mod backup_version;
pub mod cipher_usage;
mod error;
pub mod geometry;
pub mod header;
pub mod keys;
pub mod node;
mod platform;
pub mod record;
pub mod units;

pub use error::{Error, InvalidField, Result};
pub use platform::{Platform, SystemPlatform};
