//! The two I/O interfaces of Sluicebox, and helpers for code on either side of them.
//!
//! A [`BlockDevice`] is a plaintext disk that a front end serves to clients. A [`Storage`] holds
//! the untrusted image behind it.

#![forbid(unsafe_code)]

mod device;
mod latch;
pub mod range;
mod storage;

pub use device::{BlockDevice, ExtentStatus};
pub use latch::FailureLatch;
pub use storage::{Storage, is_media_error};
