//! Messages and the log, on standard error: text, or one JSON object per line.

use std::env;
use std::fmt::Display;
use std::io::{self, Write};
use std::sync::LazyLock;

use sluicebox_service::ui::MessageKind;
use sluicebox_service::{Error, Result};
use tracing::level_filters::LevelFilter;

use super::output::escape_control_characters;

static FORMAT: LazyLock<String> = LazyLock::new(|| {
    env::var("SLUICEBOX_LOG_FORMAT").unwrap_or_default().trim().to_ascii_lowercase()
});

/// With JSON, messages and errors go through the log too, so that every line can be parsed.
fn is_json() -> bool {
    *FORMAT == "json"
}

pub fn initialize_log() -> Result<()> {
    let level = env::var("SLUICEBOX_LOG").ok().and_then(|level| level.parse().ok());
    let log = tracing_subscriber::fmt()
        .with_writer(io::stderr)
        .with_target(false)
        .log_internal_errors(false)
        .with_max_level(level.unwrap_or(LevelFilter::INFO));
    match FORMAT.as_str() {
        "json" => log.json().flatten_event(true).init(),
        "text" | "" => log.init(),
        other => {
            return Err(Error::failure(format!("SLUICEBOX_LOG_FORMAT is `{other}`"))
                .with_hint("set it to text or json"));
        }
    }
    Ok(())
}

pub fn print_message(kind: MessageKind, text: &str) {
    let prefix = match kind {
        MessageKind::Info => "",
        MessageKind::Note => "note: ",
        MessageKind::Warning => "warning: ",
        MessageKind::Hint => "hint: ",
    };
    if !is_json() {
        let _ = writeln!(io::stderr(), "{prefix}{}", escape_control_characters(text));
    } else if kind == MessageKind::Warning {
        tracing::warn!("{text}");
    } else {
        tracing::info!("{prefix}{text}");
    }
}

pub fn print_info(text: impl Display) {
    print_message(MessageKind::Info, &text.to_string());
}

pub fn print_note(text: impl Display) {
    print_message(MessageKind::Note, &text.to_string());
}

pub fn print_warning(text: impl Display) {
    print_message(MessageKind::Warning, &text.to_string());
}

pub fn print_error(error: &Error) {
    if is_json() {
        return tracing::error!(status = error.code as u8, hint = error.hint, "{error}");
    }
    print_info(format_args!("error: {error}"));
    if let Some(hint) = &error.hint {
        print_message(MessageKind::Hint, hint);
    }
}
