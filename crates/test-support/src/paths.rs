//! The locations of the binary under test, the source tree and Cargo's temporary directory.

use std::env;
use std::path::{Path, PathBuf};

/// Cargo sets this variable when it runs a test or benchmark of the root package.
const PROGRAM_VARIABLE: &str = "CARGO_BIN_EXE_sluicebox";

/// Returns the path of the `sluicebox` binary that Cargo built for this run.
pub fn get_program_path() -> PathBuf {
    let path = env::var_os(PROGRAM_VARIABLE).unwrap_or_else(|| {
        panic!("{PROGRAM_VARIABLE} is not set; use cargo, or set it to the binary's absolute path")
    });
    path.into()
}

/// Returns `target/tmp`, which persists between runs. It may not exist yet.
pub fn get_target_tmp_directory() -> PathBuf {
    let program_path = get_program_path();
    let profile_directory = program_path.parent().unwrap();
    profile_directory.with_file_name("tmp")
}

/// Returns the absolute form of `relative_path`, which is relative to the root of the source tree.
pub fn get_source_path(relative_path: &str) -> PathBuf {
    let root = Path::new(env!("CARGO_MANIFEST_DIR")).ancestors().nth(2).unwrap();
    root.join(relative_path)
}
