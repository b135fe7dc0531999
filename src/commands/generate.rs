//! `sluicebox completions` and `sluicebox man-pages`, both made from the command line's definition.

use std::fs;
use std::path::PathBuf;

use clap::Command;
use clap_complete::Shell;
use sluicebox_service::{Context, Result};

use crate::ui::output::print_document;

#[derive(Debug, clap::Args)]
pub struct Completions {
    /// The shell that will read the script
    #[arg(ignore_case = true)]
    shell: Shell,
}

#[derive(Debug, clap::Args)]
pub struct ManPages {
    /// Where they go, such as ~/.local/share/man/man1; an earlier version's pages are replaced
    directory: PathBuf,
}

pub fn print_completions(args: &Completions, mut parser: Command) -> Result<()> {
    // The generator panics if it cannot write.
    let mut script = Vec::new();
    clap_complete::generate(args.shell, &mut parser, "sluicebox", &mut script);
    print_document(&String::from_utf8_lossy(&script))
}

pub fn write_man_pages(args: &ManPages, parser: Command) -> Result<()> {
    fs::create_dir_all(&args.directory)
        .and_then(|()| clap_mangen::generate_to(parser, &args.directory))
        .context(format_args!("cannot write the pages to {}", args.directory.display()))
}
