//! Connects age and its plugins to the user interface.

use std::fmt::Display;

use age::Callbacks;
use age::secrecy::SecretString;

use crate::ui::Ui;

/// Joins the lines of an age `message`, and removes its bidirectional isolation characters.
pub fn flatten_message(message: impl Display) -> String {
    let message = message.to_string().replace(['\u{2068}', '\u{2069}'], "");
    Vec::from_iter(message.split_whitespace()).join(" ")
}

/// Forwards a plugin's messages and questions to the user.
#[derive(Clone)]
pub struct PluginCallbacks(pub Ui);

impl Callbacks for PluginCallbacks {
    fn display_message(&self, message: &str) {
        self.0.show_info(flatten_message(message));
    }

    fn confirm(&self, message: &str, yes: &str, _: Option<&str>) -> Option<bool> {
        self.0.confirm_for_plugin(&flatten_message(format_args!("{message} {yes}?")))
    }

    fn request_public_string(&self, description: &str) -> Option<String> {
        let answer = self.0.read_plugin_answer(&flatten_message(description)).ok()?;
        String::from_utf8(answer.to_vec()).ok()
    }

    fn request_passphrase(&self, description: &str) -> Option<SecretString> {
        let answer = self.0.read_plugin_answer(&flatten_message(description)).ok()?;
        str::from_utf8(&answer).ok().map(Into::into)
    }
}
