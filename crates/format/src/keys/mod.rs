//! Keys, keycounts, and authenticated encryption with them.

pub mod keycount;
pub mod keyring;
mod keystream_cache;
pub mod secret;
