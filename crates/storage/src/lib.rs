//! [`Storage`](sluicebox_block::Storage) in a Linux file or on a block device, through the page cache.

mod error;
mod file;
mod lock;
mod sys;
mod write_errors;

pub use error::OpenError;
pub use file::FileStorage;
pub use lock::lock_image;
pub use sys::{limit_malloc_arenas, release_descriptor};
