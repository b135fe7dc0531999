//! The command-line options that every benchmark has.

use std::path::PathBuf;
use std::{fs, path};

use anyhow::{Context, Result, ensure};
use sluicebox_test_support::get_target_tmp_directory;

use crate::process;

/// The options that each benchmark flattens into its own.
#[derive(clap::Args)]
pub struct CommonOptions {
    /// The directory for the images
    #[arg(long, default_value_os_t = get_target_tmp_directory(), hide_default_value = true)]
    #[arg(value_parser = |text: &str| path::absolute(text))]
    pub directory: PathBuf,
    /// Passed by `cargo bench`, and not by `cargo test --all-targets`.
    #[arg(long, hide = true)]
    bench: bool,
}

impl CommonOptions {
    /// Creates the image directory and calls `benchmark`. Does nothing without `--bench`.
    pub fn run_benchmark(&self, benchmark: impl FnOnce() -> Result<()>) -> Result<()> {
        if !self.bench {
            return Ok(());
        }
        fs::create_dir_all(&self.directory)
            .with_context(|| format!("cannot create {}", self.directory.display()))?;
        process::defer_interrupts()?;
        benchmark()
    }
}

/// Parses a size such as `256M`, which must be a positive multiple of 4 MiB.
pub fn parse_volume_size(text: &str) -> Result<u64> {
    let size = parse_size::Config::new().with_binary().parse_size(text)?;
    ensure!(
        size > 0 && size.is_multiple_of(4 << 20),
        "the size is {size} bytes, expected a positive multiple of 4 MiB, such as 256M"
    );
    Ok(size)
}
