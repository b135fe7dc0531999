//! Lists the commands in `--help` by task. clap itself has only one heading for subcommands.

use std::fmt::Write;

use clap::Command;

const HELP_ABOUT: &str = "Print this message or the help of the given command";

/// Each heading with its commands. A test checks that every command appears exactly once.
const GROUPS: [(&str, &[&str]); 7] = [
    ("Create and convert", &["format", "import", "export", "grow"]),
    ("Serve", &["serve", "attach", "detach"]),
    ("Inspect", &["status", "info", "verify"]),
    ("Back up and recover", &["backup", "adopt"]),
    ("Keys", &["key", "rekey", "erase"]),
    ("Ciphers and regions", &["ciphers", "switch", "region", "mirror", "panic"]),
    ("Other", &["fingerprint", "haschk", "completions", "man-pages", "help"]),
];

/// Changes only the help template of `parser`, which manual pages and completions do not use.
pub fn group_commands(parser: Command) -> Command {
    let style = parser.get_styles().get_header();
    let mut template = String::from("{about-with-newline}\n{usage-heading} {usage}\n");
    let mut headings = GROUPS.iter().flat_map(|(heading, names)| {
        (0..names.len()).map(move |index| (index == 0).then_some(heading))
    });
    for line in render_command_list(&parser).lines() {
        // The continuation of a wrapped description has a deeper indentation.
        let starts_command = line.strip_prefix("  ").is_some_and(|rest| !rest.starts_with(' '));
        if starts_command && let Some(Some(heading)) = headings.next() {
            let _ = writeln!(template, "\n{style}{heading}:{style:#}");
        }
        let _ = writeln!(template, "{line}");
    }
    let _ = write!(template, "\n{style}Options:{style:#}\n{{options}}{{after-help}}");
    parser.help_template(template)
}

/// Has clap align, wrap and style all commands as one list, in the order of `GROUPS`.
fn render_command_list(parser: &Command) -> String {
    let entries = GROUPS.iter().flat_map(|(_, names)| *names).map(|&name| {
        let about = parser.find_subcommand(name).and_then(Command::get_about);
        Command::new(name).about(about.cloned().unwrap_or_else(|| HELP_ABOUT.into()))
    });
    let list = Command::new("sluicebox").disable_help_subcommand(true).subcommands(entries);
    list.help_template("{subcommands}").render_help().ansi().to_string()
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::commands::Cli;

    #[test]
    fn every_command_is_in_exactly_one_group() {
        let mut parser = Cli::build_parser();
        parser.build();
        let mut expected = Vec::from_iter(parser.get_subcommands().map(Command::get_name));
        let mut actual = GROUPS.map(|(_, names)| names).concat();
        expected.sort_unstable();
        actual.sort_unstable();
        assert_eq!(actual, expected);
    }

    #[test]
    fn each_heading_precedes_its_first_command() {
        let help = Cli::build_parser().render_help().to_string();
        for (heading, names) in GROUPS {
            assert!(help.contains(&format!("\n\n{heading}:\n  {}", names[0])), "{help}");
        }
    }
}
