//! JSON logs, and the manual pages, completions and units of the Debian package.

use serde_json::Value;
use sluicebox_test_support::{Sandbox, get_source_path, quote_path};

#[test]
fn with_json_logs_every_line_on_standard_error_is_json() {
    let sandbox = Sandbox::new();
    let output = sandbox.assert_exit_status(
        2,
        "
        export SLUICEBOX_LOG_FORMAT=JSON SLUICEBOX_LOG=debug
        sluicebox serve $'a\"\\n' --create 8M $open $kdf --run 'nbdinfo --size \"$uri\"'
        echo wrong | sluicebox verify $'a\"\\n'",
    );
    let parse = |line| serde_json::from_str::<Value>(line).unwrap();
    let lines: Vec<_> = output.stderr.lines().map(parse).collect();
    assert!(lines.iter().all(|line| line["timestamp"].is_string()));
    assert!(lines.iter().any(|line| line["message"].as_str().unwrap().contains("a\"\n: 8")));
    assert!(lines.iter().any(|line| line["level"] == "DEBUG"));
    let last = lines.last().unwrap();
    assert!(last["level"] == "ERROR" && last["status"] == 2 && last["hint"].is_string());
    sandbox
        .assert_rejected(1, "SLUICEBOX_LOG_FORMAT=xml sluicebox ciphers")
        .assert_output_contains("text or json");
}

#[test]
fn the_package_has_valid_manual_pages_completions_and_units() {
    let sandbox = Sandbox::new();
    let build_deb = quote_path(&get_source_path("packaging/build-deb"));
    sandbox.run_successfully(&format!("{build_deb} --binary bin/sluicebox --output . >name"));
    sandbox.run_successfully("dpkg-deb --extract \"$(<name)\" root");
    let depends = sandbox.run_successfully("dpkg-deb --field \"$(<name)\" Depends").stdout;
    let versioned_packages: Vec<_> =
        depends.split(", ").map(|entry| entry.split_once(" (>= ").map(|(name, _)| name)).collect();
    assert_eq!(versioned_packages, [Some("libc6"), Some("libgcc-s1")]);
    sandbox.run_successfully("test -x root/lib/systemd/system-generators/sluicebox-generator");

    let page = sandbox
        .run_successfully("man --warnings --manpath root/usr/share/man sluicebox-region-add");
    assert_eq!(page.assert_output_contains("--size").stderr, "");
    let completed = sandbox.run_successfully(
        "
        source root/usr/share/bash-completion/completions/sluicebox
        COMP_WORDS=(sluicebox serve --read) COMP_CWORD=2
        _sluicebox sluicebox --read serve
        echo \"${COMPREPLY[@]}\"",
    );
    assert_eq!(completed.stdout, "--read-only\n");

    let verification = sandbox.run_successfully("
        cd root/lib/systemd/system
        sed -i \"s|/usr/bin/sluicebox|$OLDPWD/root&|\" *
        systemd-analyze verify --man=no ./sluicebox-attach@srv-disk.img.service 2>&1
        systemd-analyze security --offline=true --threshold=20 ./sluicebox@srv-disk.img.service >&2");
    assert!(!verification.stdout.contains("sluicebox"));
}
