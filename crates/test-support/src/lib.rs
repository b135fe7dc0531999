//! Shared code for the tests that run the `sluicebox` binary.
//!
//! Each test creates a [`Sandbox`], runs shell scripts in it, and connects to its [`Server`] with an
//! [`NbdClient`] or a [`ControlClient`]. Every function panics on an unexpected error.
//!
//! This crate imports no other Sluicebox crate, so any crate's tests can use it.

#![expect(clippy::new_without_default, reason = "the constructors create files")]

mod control_client;
mod data;
mod guest;
mod image;
mod luks;
mod nbd_client;
mod nbdkit;
mod paths;
mod process;
mod rclone;
mod sandbox;
mod server;
mod terminal;
mod wait;

pub use control_client::ControlClient;
pub use data::{FLAKE_SIZE, MIB, NUGGET_SIZE, generate_bytes};
pub use guest::Guest;
pub use image::{find_changed_blocks, update_header_checksum};
pub use luks::{LUKS_FAST_KDF, LUKS_VOLUME};
pub use nbd_client::NbdClient;
pub use nbdkit::Nbdkit;
pub use paths::{get_program_path, get_source_path, get_target_tmp_directory};
pub use process::KillOnDrop;
pub use rclone::RcloneMount;
pub use sandbox::{Sandbox, ScriptOutput, quote_path, quote_word};
pub use server::{Server, assert_startup_fails};
pub use terminal::Terminal;
pub use wait::{TEST_TIMEOUT, wait_for_value, wait_until};
