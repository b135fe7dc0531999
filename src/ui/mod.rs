//! Terminal I/O. Results go to standard output, and everything else to standard error.

pub mod log;
pub mod output;
mod progress;
pub mod prompt;
pub mod reports;

use std::io::Read;
use std::path::Path;

use sluicebox_service::keys::{read_first_line, read_only_line};
use sluicebox_service::ui::{MessageKind, Progress, Ui, UserInterface};
use sluicebox_service::{Error, Result, Secret};

use progress::TerminalProgress;

const MAX_PASSPHRASE_ATTEMPTS: u32 = 3;

pub const UI: Ui = &Terminal;

/// Prompts if standard input is a terminal, and otherwise reads each answer as one piped line.
struct Terminal;

impl UserInterface for Terminal {
    fn show_message(&self, kind: MessageKind, text: &str) {
        log::print_message(kind, text);
    }

    fn start_progress_bar(&self, label: &'static str) -> Box<dyn Progress> {
        Box::new(TerminalProgress::start_bar(label))
    }

    fn start_spinner(&self, label: &'static str) -> Box<dyn Progress> {
        Box::new(TerminalProgress::start_spinner(label))
    }

    fn read_passphrase(&self, path: &Path) -> Result<Secret> {
        read_secret_line(&format!("Passphrase for {}: ", path.display()))
    }

    fn should_retry_passphrase(&self, attempt_count: u32) -> bool {
        let should_retry = prompt::is_interactive() && attempt_count < MAX_PASSPHRASE_ATTEMPTS;
        if should_retry {
            log::print_info("Wrong passphrase; try again.");
        }
        should_retry
    }

    fn read_new_passphrase(&self, image: &Path) -> Result<Secret> {
        if !prompt::is_interactive() {
            return read_only_line(&mut prompt::open_unbuffered_input()?);
        }
        let key = read_secret_line(&format!("New passphrase for {}: ", image.display()))?;
        if !key.is_empty() && *key != *read_secret_line("Repeat the passphrase: ")? {
            return Err(
                Error::failure("the two passphrases differ").with_hint("run the command again")
            );
        }
        Ok(key)
    }

    fn read_plugin_answer(&self, question: &str) -> Result<Secret> {
        read_secret_line(&format!("{question} "))
    }

    fn confirm_for_plugin(&self, question: &str) -> Option<bool> {
        prompt::is_interactive().then(|| prompt::confirm(question))
    }

    fn open_standard_input(&self) -> Result<Box<dyn Read>> {
        Ok(Box::new(prompt::open_unbuffered_input()?))
    }
}

fn read_secret_line(prompt_text: &str) -> Result<Secret> {
    if prompt::is_interactive() {
        read_first_line(&mut prompt::prompt_without_echo(prompt_text)?)
    } else {
        read_first_line(&mut prompt::open_unbuffered_input()?)
    }
}
