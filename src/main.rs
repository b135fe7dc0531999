//! The `sluicebox` command: argument parsing, prompts and printing around the service library.

#![forbid(unsafe_code)]

mod args;
mod commands;
mod ui;

use std::io::{self, Write};
use std::process::ExitCode;

use clap::FromArgMatches;
use sluicebox_service::{Result, harden_process, run_if_cleanup_process};

use commands::Cli;

fn main() -> ExitCode {
    let result = match run_if_cleanup_process() {
        Some(result) => result.map(|()| ExitCode::SUCCESS),
        None => parse_and_run(),
    };
    match result {
        Ok(status) if status == ExitCode::SUCCESS && ui::output::is_pipe_broken() => {
            ExitCode::FAILURE
        }
        Ok(status) => status,
        Err(error) => {
            ui::log::print_error(&error);
            ExitCode::from(error.code as u8)
        }
    }
}

fn parse_and_run() -> Result<ExitCode> {
    ui::log::initialize_log()?;
    let parsed = Cli::build_parser()
        .try_get_matches()
        .and_then(|matches| Ok((Cli::from_arg_matches(&matches)?, matches)));
    let (cli, matches) = match parsed {
        Ok(parsed) => parsed,
        Err(error) => return print_usage(&error),
    };
    args::paths::check_path_arguments(&matches)?;
    harden_process()?;
    cli.run()
}

/// Prints help, the version or a usage error. Clap's own status, 2, would mean a wrong key.
fn print_usage(error: &clap::Error) -> Result<ExitCode> {
    let result = error.print();
    if error.use_stderr() {
        return Ok(ExitCode::FAILURE);
    }
    ui::output::check_write(result.and_then(|()| io::stdout().flush())).map(|()| ExitCode::SUCCESS)
}
