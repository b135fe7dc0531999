//! Obtains keys: passphrases, key files, and the public and private keys of age and SSH.

pub(crate) mod identity;
pub(crate) mod input;
mod plugin;
pub(crate) mod recipient;

pub use input::{read_first_line, read_only_line};
