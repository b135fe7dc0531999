//! Runs the transcripts of the manual's walk-throughs.
//!
//! In a `console` block, `NAME$ COMMAND` runs on the machine NAME, which has its own counter directory.
//! The following lines must appear in the command's output, and `...` in them matches any text. The
//! command must fail if, and only if, one of those lines starts with `error:`.

use sluicebox_test_support::{MIB, Sandbox, generate_bytes};

/// Runs the `console` blocks of `section`. The machine `desktop` first creates `disk.img` with the
/// contents of `data.raw`, and must read the same contents at the end.
fn run_walkthrough(section: &str) {
    let sandbox = Sandbox::new();
    sandbox.write_file("data.raw", &generate_bytes(1, 2 * MIB));
    let build_script = |machine: &str, command: &str| {
        format!("export XDG_STATE_HOME=$PWD/{machine}/.local/state HOME=$PWD/{machine}\n{command}")
    };
    let create =
        r#"sluicebox serve disk.img --create 2M $open $kdf --run 'nbdcopy data.raw "$uri"'"#;
    sandbox.run_successfully(&build_script("desktop", create));

    let steps = parse_transcript(section);
    assert!(steps.len() >= 3, "the section has {} commands, expected at least 3", steps.len());
    for Step { machine, command, expected_lines } in steps {
        let output = sandbox.run_script(&build_script(machine, command));
        let should_fail = expected_lines.iter().any(|line| line.starts_with("error:"));
        assert_eq!(output.status != Some(0), should_fail, "whether `{command}` failed");
        for fragment in expected_lines.iter().flat_map(|line| line.split("...")) {
            output.assert_output_contains(fragment);
        }
    }
    let compare = r#"sluicebox serve disk.img $open --run 'nbdcopy "$uri" - | cmp - data.raw'"#;
    sandbox.run_successfully(&build_script("desktop", compare));
}

struct Step<'a> {
    machine: &'a str,
    command: &'a str,
    expected_lines: Vec<&'a str>,
}

fn parse_transcript(section: &str) -> Vec<Step<'_>> {
    let blocks = section.split("```").skip(1).step_by(2);
    let lines = blocks.flat_map(|block| block.strip_prefix("console\n").unwrap().lines());
    let mut steps: Vec<Step<'_>> = Vec::new();
    for line in lines {
        match line.split_once("$ ").filter(|(machine, _)| machine.chars().all(char::is_alphabetic))
        {
            Some((machine, command)) => {
                steps.push(Step { machine, command, expected_lines: Vec::new() })
            }
            None => steps.last_mut().unwrap().expected_lines.push(line),
        }
    }
    steps
}

/// Runs each `##` section of `page` that has a `console` block, in a sandbox of its own.
fn run_walkthroughs(page: &str, expected_count: usize) {
    let sections = page.split("\n## ").filter(|section| section.contains("```console"));
    assert_eq!(sections.clone().count(), expected_count, "sections with a console block");
    sections.for_each(run_walkthrough);
}

#[test]
fn the_backup_and_restore_walkthroughs_pass() {
    run_walkthroughs(include_str!("../../docs/guide/backups.md"), 2);
}

#[test]
fn the_two_machine_and_lost_counter_walkthroughs_pass() {
    run_walkthroughs(include_str!("../../docs/guide/counters.md"), 2);
}
