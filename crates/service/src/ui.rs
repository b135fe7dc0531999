//! The library's only channel to the user.

use std::fmt::Display;
use std::io::Read;
use std::path::Path;

use sluicebox_cipher::Secret;

use crate::error::Result;

/// A [`UserInterface`] that any thread may use. age's plugin callbacks require `'static`.
pub type Ui = &'static dyn UserInterface;

/// The kind of a message that is not part of a command's result.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum MessageKind {
    /// A status message.
    Info,
    /// A difference between what was requested and what is done.
    Note,
    /// A risk to data or keys.
    Warning,
    /// The action that resolves the preceding warning.
    Hint,
}

/// A progress indicator. Dropping it removes it.
pub trait Progress: Sync {
    /// Reports that `done_bytes` of `total_bytes` are processed.
    fn update(&self, done_bytes: u64, total_bytes: u64);
}

/// Shows messages and progress, and asks for passphrases and confirmation.
pub trait UserInterface: Sync {
    /// Shows one line of `text`.
    fn show_message(&self, kind: MessageKind, text: &str);

    /// Starts an indicator for work that is measured in bytes.
    fn start_progress_bar(&self, label: &'static str) -> Box<dyn Progress>;

    /// Starts an indicator for work of unknown length.
    fn start_spinner(&self, label: &'static str) -> Box<dyn Progress>;

    /// Asks for the passphrase of `path`, which is an image or a private key.
    fn read_passphrase(&self, path: &Path) -> Result<Secret>;

    /// Called after `attempt_count` wrong passphrases. Returns whether to ask again.
    fn should_retry_passphrase(&self, attempt_count: u32) -> bool;

    /// Asks for the passphrase of a new keyslot of `image`.
    fn read_new_passphrase(&self, image: &Path) -> Result<Secret>;

    /// Asks an age plugin's `question`, whose answer may be a PIN.
    fn read_plugin_answer(&self, question: &str) -> Result<Secret>;

    /// Asks an age plugin's yes-or-no `question`. Returns `None` if no user can answer.
    fn confirm_for_plugin(&self, question: &str) -> Option<bool>;

    /// Opens the unbuffered stream that the key file `-` names.
    fn open_standard_input(&self) -> Result<Box<dyn Read>>;
}

impl dyn UserInterface {
    pub(crate) fn show_info(&self, text: impl Display) {
        self.show_message(MessageKind::Info, &text.to_string());
    }

    pub(crate) fn show_note(&self, text: impl Display) {
        self.show_message(MessageKind::Note, &text.to_string());
    }

    pub(crate) fn show_warning(&self, text: impl Display) {
        self.show_message(MessageKind::Warning, &text.to_string());
    }
}

/// Shows nothing, and answers every passphrase prompt with the word "passphrase".
#[cfg(test)]
pub(crate) struct TestUi;

#[cfg(test)]
impl Progress for TestUi {
    fn update(&self, _: u64, _: u64) {}
}

#[cfg(test)]
impl UserInterface for TestUi {
    fn show_message(&self, _: MessageKind, _: &str) {}

    fn start_progress_bar(&self, _: &'static str) -> Box<dyn Progress> {
        Box::new(Self)
    }

    fn start_spinner(&self, _: &'static str) -> Box<dyn Progress> {
        Box::new(Self)
    }

    fn read_passphrase(&self, _: &Path) -> Result<Secret> {
        let mut passphrase = Secret::zeroed(b"passphrase".len());
        passphrase.copy_from_slice(b"passphrase");
        Ok(passphrase)
    }

    fn should_retry_passphrase(&self, _: u32) -> bool {
        false
    }

    fn read_new_passphrase(&self, image: &Path) -> Result<Secret> {
        self.read_passphrase(image)
    }

    fn read_plugin_answer(&self, _: &str) -> Result<Secret> {
        self.read_passphrase(Path::new(""))
    }

    fn confirm_for_plugin(&self, _: &str) -> Option<bool> {
        None
    }

    fn open_standard_input(&self) -> Result<Box<dyn Read>> {
        Ok(Box::new(std::io::empty()))
    }
}
