//! One module for each command that is more than a single control request.

pub mod adopt;
pub mod attach;
pub mod backup;
pub mod detach;
pub mod erase;
pub mod export;
pub mod grow;
pub mod hashing;
pub mod import;
pub mod info;
pub mod keyslots;
pub mod serve;
pub mod verify;
