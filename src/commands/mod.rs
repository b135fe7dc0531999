//! The command line. Each command has a file, with its `Args` and its `run`.

mod adopt;
mod attach;
mod backup;
mod ciphers;
mod detach;
mod erase;
mod export;
mod fingerprint;
mod format;
mod generate;
mod grow;
mod haschk;
mod help;
mod import;
mod info;
mod key;
mod mirror;
mod panic;
mod region;
mod rekey;
mod serve;
mod status;
mod switch;
mod verify;

use std::process::ExitCode;

use clap::{CommandFactory, Parser, Subcommand};
use sluicebox_service::Result;

const EPILOGUE: &str = "\
Start with:
  sluicebox serve disk.img --create 1G

Environment:
  SLUICEBOX_LOG          error, warn, info (the default), debug or trace
  SLUICEBOX_LOG_FORMAT   text (the default) or json

Exit status:
  0 success            3 out of memory                    6 tampered with or damaged
  1 other failure      4 missing, or not a volume         7 rolled back
  2 wrong key          5 busy, or exists already          8 no counter";

/// An encrypted disk that detects tampering and rollback, served over NBD
#[derive(Debug, Parser)]
#[command(name = "sluicebox", version, after_help = EPILOGUE)]
pub struct Cli {
    #[command(subcommand)]
    command: Command,
}

#[derive(Debug, Subcommand)]
enum Command {
    /// Make a new volume in a file or on a block device
    Format(format::Args),
    /// Serve a volume over NBD, in the foreground
    Serve(serve::Args),
    /// Serve a volume in the background, connect a free /dev/nbdN and print its path
    Attach(attach::Args),
    /// Flush a served volume, disconnect its device and stop its server
    Detach(detach::Args),
    /// Show an image's header; needs no key
    Info(info::Args),
    /// Check every byte in use, and list the damaged ranges
    Verify(verify::Args),
    /// Accept an image that does not match its counter, or has none
    Adopt(adopt::Args),
    /// Show a volume's state, or list the running servers
    Status(status::Args),
    /// Write an encrypted copy of a volume as it is at one moment, or bring one up to date
    Backup(backup::Args),
    /// Make a volume larger, even while it is mounted
    Grow(grow::Args),
    /// Make a new volume from a raw image, a block device, a LUKS volume or an NBD export
    Import(import::Args),
    /// Write a volume's plaintext as a sparse raw image
    Export(export::Args),
    /// List the ciphers, with their classes and scores
    Ciphers(ciphers::Args),
    /// Change a volume's cipher, even while it is mounted
    Switch(switch::Args),
    /// Add, list or remove the parts of a volume that have their own key, cipher and export
    #[command(subcommand)]
    Region(region::Command),
    /// Add or remove a second copy of a region, under another cipher
    #[command(subcommand)]
    Mirror(mirror::Command),
    /// Destroy the key of every fast copy at once, and continue from the strong copies
    Panic(panic::Args),
    /// Replace every key that the holder of a removed key could have kept
    Rekey(rekey::Args),
    /// Add, list or remove the passphrases, key files and public keys that open a volume
    #[command(subcommand)]
    Key(key::Command),
    /// Destroy all of a volume's keys, and with them its data
    Erase(erase::Args),
    /// Hash any file, sparse or not, or find where a copy differs; needs no key
    Fingerprint(fingerprint::Args),
    /// Publish a file's hash in DNS, or check a download against its publisher's DNS
    #[command(subcommand)]
    Haschk(haschk::Command),
    /// Print the script that completes these commands in a shell
    Completions(generate::Completions),
    /// Write the manual pages to a directory
    ManPages(generate::ManPages),
}

impl Cli {
    pub fn build_parser() -> clap::Command {
        help::group_commands(Self::command())
    }

    pub fn run(self) -> Result<ExitCode> {
        match &self.command {
            // These two pass on the status of another process.
            Command::Serve(args) => return serve::run(args),
            Command::Attach(args) => return attach::run(args),
            Command::Format(args) => format::run(args),
            Command::Detach(args) => detach::run(args),
            Command::Info(args) => info::run(args),
            Command::Verify(args) => verify::run(args),
            Command::Adopt(args) => adopt::run(args),
            Command::Status(args) => status::run(args),
            Command::Backup(args) => backup::run(args),
            Command::Grow(args) => grow::run(args),
            Command::Import(args) => import::run(args),
            Command::Export(args) => export::run(args),
            Command::Ciphers(args) => ciphers::run(args),
            Command::Switch(args) => switch::run(args),
            Command::Region(command) => region::run(command),
            Command::Mirror(command) => mirror::run(command),
            Command::Panic(args) => panic::run(args),
            Command::Rekey(args) => rekey::run(args),
            Command::Key(command) => key::run(command),
            Command::Erase(args) => erase::run(args),
            Command::Fingerprint(args) => fingerprint::run(args),
            Command::Haschk(command) => haschk::run(command),
            Command::Completions(args) => generate::print_completions(args, Self::command()),
            Command::ManPages(args) => generate::write_man_pages(args, Self::command()),
        }
        .map(|()| ExitCode::SUCCESS)
    }
}

#[cfg(test)]
mod tests {
    use std::collections::BTreeSet;

    use clap::CommandFactory;

    use super::Cli;

    const MANUAL: &str = include_str!("../../docs/reference/commands.md");

    /// The options in the first column of the tables under a heading.
    fn list_documented_options(heading: &str) -> BTreeSet<&'static str> {
        let section = MANUAL.split("\n## ").find(|text| text.lines().next() == Some(heading));
        let rows = section.unwrap_or_else(|| panic!("the manual has no section {heading}")).lines();
        rows.filter_map(|row| row.strip_prefix("| `--")?.split([' ', '`']).next()).collect()
    }

    #[test]
    fn the_manual_has_every_option_that_help_shows_and_no_other() {
        Cli::command().debug_assert();
        let mut shown = BTreeSet::new();
        for command in Cli::command().get_subcommands() {
            let family = command.get_subcommands().chain([command]);
            let options = family.flat_map(clap::Command::get_arguments);
            for option in options.filter(|option| !option.is_hide_set()) {
                let Some(long) = option.get_long() else { continue };
                let heading = option.get_help_heading().unwrap_or(command.get_name());
                assert!(
                    list_documented_options(heading).contains(long),
                    "--{long} is not under {heading}"
                );
                shown.insert((heading.to_owned(), long.to_owned()));
            }
        }
        let rows = MANUAL.lines().filter(|row| row.starts_with("| `--")).count();
        assert_eq!(rows, shown.len(), "the manual has an option that --help does not");
    }
}
