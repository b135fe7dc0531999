//! Arguments that have a plausible meaning other than the one that the user intended.

use sluicebox_test_support::Sandbox;

const CREATE: &str = "--size 1M --key-file key $kdf";

#[test]
fn a_dash_never_creates_a_file() {
    let sandbox = Sandbox::with_volume("1M");
    for command in [
        "backup disk.img - $open",
        "export disk.img - $open",
        &format!("format - {CREATE}"),
        &format!("format new.img --counter - {CREATE}"),
        "import key - $open $kdf",
        "serve - --create 1M $open $kdf --run true",
        "serve disk.img --socket - $open --run true",
        "serve disk.img --control - $open --run true",
        "fingerprint key --save -",
        "man-pages -",
    ] {
        sandbox
            .assert_rejected(1, &format!("sluicebox {command}"))
            .assert_output_contains("stream");
        assert!(!sandbox.path("-").exists(), "`{command}` created the file");
    }
    sandbox.run_successfully("sluicebox backup disk.img ./- $open");
    sandbox
        .assert_rejected(1, "sluicebox backup disk.img - $open")
        .assert_output_contains("stream");
}

#[test]
fn an_unexpanded_tilde_is_rejected_in_every_path_argument() {
    let sandbox = Sandbox::with_volume("1M");
    for command in [
        &format!("format new.img --counter=~/c {CREATE}"),
        &format!("format new.img --counter=~root/c {CREATE}"),
        &format!("format '~' {CREATE}"),
        "verify disk.img --key-file=~/key",
        "backup disk.img '~/disk.bak' $open",
        "key add disk.img --recipient=~/bob.pub $open",
        "man-pages '~/man'",
    ] {
        sandbox
            .assert_rejected(1, &format!("sluicebox {command}"))
            .assert_output_contains("did not expand the ~");
    }
    sandbox.run_successfully("[[ ! -e new.img && -z $(find . -name '~*') ]]");
    sandbox.run_successfully(&format!("sluicebox format '~new.img' {CREATE}"));
}

#[test]
fn an_existing_counter_under_a_directory_named_tilde_still_opens() {
    let sandbox = Sandbox::new();
    sandbox.run_successfully(&format!("sluicebox format disk.img --counter=./~/c {CREATE}"));
    sandbox.run_successfully("sluicebox verify disk.img --counter=~/c --key-file key");
    sandbox.assert_rejected(1, &format!("sluicebox format new.img --counter=~/d {CREATE}"));
}

#[test]
fn kdf_memory_requires_a_unit() {
    let sandbox = Sandbox::with_volume("1M");
    for command in [
        "format new.img --size 1M",
        "serve new.img --create 1M --run true",
        "import key new.img",
        "key add disk.img --new-key-file key",
    ] {
        let script = format!("sluicebox {command} $open --kdf-memory 65536 --kdf-iterations 1");
        sandbox
            .assert_rejected(1, &script)
            .assert_output_contains("a unit is required")
            .assert_output_contains("65536K")
            .assert_output_contains("65536B");
    }
    for (size, expected) in [("1024K", 1 << 20), ("65536B", 65536)] {
        let info = sandbox.run_successfully(&format!(
            "sluicebox format disk.img --size 1M --force $open --kdf-memory {size} --kdf-iterations 1 >&2
            sluicebox info disk.img --json"
        ));
        assert_eq!(info.parse_json()["keyslots"][0]["kdf_memory"], expected);
    }
}
