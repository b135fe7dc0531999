//! Tamper and rollback detection. The test modifies volumes that it has created, and records the
//! result of opening and reading each one, for Sluicebox and for LUKS. The table in
//! `docs/reference/security.md` holds the expected results.

mod catalogue;
mod disk_format;
mod fixture;
mod history;
mod luks;
mod mutations;
mod probe;
mod sluicebox;

use std::fs::File;
use std::io::{self, Write};
use std::{env, thread};

use sluicebox_test_support::{Guest, Sandbox, quote_path};

use catalogue::{ATTACKS, Attack};
use disk_format::DiskFormat;
use history::History;
use luks::Luks;
use sluicebox::Sluicebox;

/// Only a kernel can open LUKS2 with integrity, so the test runs itself in the guest for that column.
const IN_GUEST: &str = "SLUICEBOX_TEST_IN_GUEST";
/// The disk to which the guest writes its column.
const SPARE_DISK: &str = "/dev/vdb";
const NOT_APPLICABLE: &str = "n/a";

#[derive(Clone, Copy, PartialEq)]
enum Timing {
    Offline,
    Serving,
}

struct Row {
    attack: &'static Attack,
    timing: Timing,
}

#[test]
fn results_match_the_documented_table_for_sluicebox_and_luks() {
    if env::var_os(IN_GUEST).is_some() {
        let column = serde_json::to_vec(&run_attacks(&Luks::WithIntegrity)).unwrap();
        let mut disk = File::create(SPARE_DISK).unwrap();
        disk.write_all(&column).unwrap();
        disk.sync_all().unwrap();
        return;
    }
    let test = thread::current().name().unwrap().to_owned();
    let columns = thread::scope(|scope| {
        let guest = scope.spawn(|| run_attacks_in_guest(&test));
        [run_attacks(&Sluicebox), run_attacks(&Luks::UnderNbdkit), guest.join().unwrap()]
    });
    let (observed, expected) = (format_table(&columns), get_documented_table());
    // Unlike `print!`, this is shown when the test passes too.
    writeln!(io::stdout(), "\n{}", observed.join("\n")).unwrap();

    let mismatches: Vec<_> = (expected.iter().zip(&observed))
        .filter(|(expected, observed)| expected != observed)
        .collect();
    assert!(mismatches.is_empty(), "rows as (documented, observed): {mismatches:#?}");
    assert_eq!(
        expected.len(),
        observed.len(),
        "line count of the table in docs/reference/security.md"
    );
}

fn list_rows() -> impl Iterator<Item = Row> {
    ATTACKS.iter().flat_map(|attack| {
        let serving = attack.applies_while_serving().then_some(Timing::Serving);
        [Timing::Offline].into_iter().chain(serving).map(move |timing| Row { attack, timing })
    })
}

/// Returns the result of each row for `disk_format`.
fn run_attacks(disk_format: &dyn DiskFormat) -> Vec<String> {
    let sandbox = Sandbox::new();
    let history = History::create(disk_format, &sandbox);
    history.assert_readable();
    let run_row = |Row { attack, timing }| {
        println!("== {}, {}", attack.name, timing.name());
        fixture::run_attack(&history, attack, timing).unwrap_or_else(|| NOT_APPLICABLE.into())
    };
    list_rows().map(run_row).collect()
}

fn run_attacks_in_guest(test: &str) -> Vec<String> {
    let guest = Guest::new();
    let program = env::current_exe().unwrap();
    guest.sandbox.run_successfully(&format!("cp {} shared/system", quote_path(&program)));
    guest.sandbox.write_file("shared/test-name", test.as_bytes());
    guest.boot("luks2-attacks", "");
    let disk = File::open(guest.sandbox.path("spare.raw")).unwrap();
    serde_json::Deserializer::from_reader(disk).into_iter().next().unwrap().unwrap()
}

/// Returns the lines of the Markdown table of results.
fn format_table(columns: &[Vec<String>; 3]) -> Vec<String> {
    let header = [
        "| Attack | When | Sluicebox | LUKS, nbdkit | LUKS2, integrity |",
        "|---|---|---|---|---|",
    ];
    let body = list_rows().enumerate().map(|(index, Row { attack, timing })| {
        let [sluicebox, luks, luks2] = columns.each_ref().map(|column| &column[index]);
        format!("| {} | {} | {sluicebox} | {luks} | {luks2} |", attack.name, timing.name())
    });
    header.map(String::from).into_iter().chain(body).collect()
}

/// Returns the lines of the table of results in `docs/reference/security.md`.
fn get_documented_table() -> Vec<&'static str> {
    let lines = include_str!("../../../docs/reference/security.md").lines();
    let table = lines.skip_while(|line| !line.starts_with("| Attack |"));
    table.take_while(|line| line.starts_with('|')).collect()
}

impl Timing {
    fn name(self) -> &'static str {
        match self {
            Self::Offline => "offline",
            Self::Serving => "serving",
        }
    }
}
