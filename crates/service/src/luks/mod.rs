//! LUKS volumes, as the source of an import and as a server's backend.

mod backend;
mod unlock;

pub use unlock::{LockedLuks, OpenLuks, build_luks_report};
