//! Rollback detection: deciding which commit an image opens at, and whether that is the latest.
//!
//! [`evidence`] does the I/O, [`classify`] makes the decision without any, and [`plan`] turns the
//! decision into the state to recover. Nothing here writes to the image or the counter.

pub mod classify;
pub mod evidence;
pub mod headers;
pub mod plan;
