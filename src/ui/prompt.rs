//! Prompts, which are answered on standard input.

use std::fs::File;
use std::io::{self, BufRead, IsTerminal, Read, Write};
use std::os::fd::AsFd;

use rustix::process::{Signal, kill_process_group};
use rustix::termios::{self, LocalModes, OptionalActions, SpecialCodeIndex, Termios};
use sluicebox_service::{Context, Result};

use super::output::escape_control_characters;

/// Standard input without a buffer, which would keep a copy of a key and consume the input after
/// it.
pub fn open_unbuffered_input() -> Result<File> {
    let descriptor = io::stdin().as_fd().try_clone_to_owned();
    descriptor.map(File::from).context("cannot read standard input")
}

pub fn is_interactive() -> bool {
    io::stdin().is_terminal()
}

/// Shows `prompt`, and returns the terminal with echo off.
pub fn prompt_without_echo(prompt: &str) -> Result<NoEchoTerminal> {
    let terminal = NoEchoTerminal::disable_echo(open_unbuffered_input()?)
        .context("cannot turn off the terminal's echo")?;
    show_prompt(prompt);
    Ok(terminal)
}

/// Returns `true` only if the answer to `question` is "y" or "yes".
pub fn confirm(question: &str) -> bool {
    if is_interactive() {
        show_prompt(&format!("{question} [y/N] "));
    }
    let mut answer = String::new();
    let read = io::stdin().lock().take(256).read_line(&mut answer);
    read.is_ok() && matches!(answer.trim().to_lowercase().as_str(), "y" | "yes")
}

/// Writes to `/dev/tty` if standard error is redirected.
fn show_prompt(prompt: &str) {
    let prompt = escape_control_characters(prompt);
    let _ = match File::options().write(true).open("/dev/tty") {
        Ok(mut terminal) if !io::stderr().is_terminal() => terminal.write_all(prompt.as_bytes()),
        _ => io::stderr().write_all(prompt.as_bytes()),
    };
}

/// A terminal that does not echo until this is dropped.
///
/// Ctrl-C arrives as input, and becomes a signal only once the echo is back on.
pub struct NoEchoTerminal {
    terminal: File,
    original_settings: Termios,
}

impl NoEchoTerminal {
    fn disable_echo(terminal: File) -> io::Result<Self> {
        let original_settings = termios::tcgetattr(&terminal)?;
        let mut settings = original_settings.clone();
        settings.local_modes.remove(LocalModes::ECHO | LocalModes::ISIG);
        settings.local_modes.insert(LocalModes::ECHONL);
        settings.special_codes[SpecialCodeIndex::VEOL] =
            original_settings.special_codes[SpecialCodeIndex::VINTR];
        termios::tcsetattr(&terminal, OptionalActions::Now, &settings)?;
        Ok(Self { terminal, original_settings })
    }

    fn restore_settings(&self) {
        let _ = termios::tcsetattr(&self.terminal, OptionalActions::Now, &self.original_settings);
    }
}

impl Read for NoEchoTerminal {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.terminal.read(buffer)?;
        if buffer[..count].contains(&self.original_settings.special_codes[SpecialCodeIndex::VINTR])
        {
            self.restore_settings();
            if let Ok(foreground) = termios::tcgetpgrp(&self.terminal) {
                kill_process_group(foreground, Signal::INT)?;
            }
            return Err(io::Error::other("interrupted"));
        }
        Ok(count)
    }
}

impl Drop for NoEchoTerminal {
    fn drop(&mut self) {
        self.restore_settings();
    }
}
