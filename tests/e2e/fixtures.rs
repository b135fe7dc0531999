//! The volumes in `fixtures/` open with all their data.

use sluicebox_test_support::{Sandbox, get_source_path, quote_path};

fn assert_fixture_is_readable(name: &str) {
    let sandbox = Sandbox::new();
    let archive = get_source_path(&format!("fixtures/{name}.tar.gz"));
    sandbox.run_successfully(&format!("tar --no-same-owner -xzf {}", quote_path(&archive)));
    let counter_path = sandbox.get_counter_path("disk.img");
    sandbox.run_successfully(&format!("install -D --mode=600 counter {counter_path}"));
    for options in ["--read-only", "--read-only --no-counter", "", ""] {
        let server = sandbox.start_server_with(&format!("disk.img $open {options}"));
        for region in ["main", "secrets"] {
            let expected = sandbox.read_file(&format!("{region}.raw"));
            let mut disk = server.connect_to_export(region);
            assert_eq!(disk.size, expected.len(), "the size of {region}");
            disk.assert_contents(0, &expected);
        }
        server.stop();
        sandbox.run_successfully("sluicebox verify disk.img $open");
    }
    sandbox.run_successfully("sluicebox info disk.img").assert_output_contains("chacha8");
}

#[test]
fn a_closed_version_1_volume_has_all_its_data() {
    assert_fixture_is_readable("v1/closed");
}

#[test]
fn a_version_1_volume_after_a_power_cut_has_all_its_flushed_data() {
    assert_fixture_is_readable("v1/cut");
}
