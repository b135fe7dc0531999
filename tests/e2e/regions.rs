//! `region add`, `region list` and `region remove`.

use serde_json::{Value, json};
use sluicebox_test_support::{FLAKE_SIZE, MIB, Sandbox, Terminal, generate_bytes};

fn select_column(rows: &Value, field: &str) -> Value {
    rows.as_array().unwrap().iter().map(|row| row[field].clone()).collect()
}

#[test]
fn removing_a_region_with_a_client_requires_force_and_invalidates_the_connection() {
    let sandbox = Sandbox::with_volume("8M");
    let server = sandbox.start_server();
    sandbox.run_successfully("sluicebox region add disk.img secrets --size 8M");
    let mut client = server.connect_to_export("SECRETS");
    client.write_and_flush(0, &[1; FLAKE_SIZE]);
    sandbox
        .assert_exit_status(5, "sluicebox region remove disk.img secrets --yes")
        .assert_output_contains("--force");
    client.assert_contents(0, &[1; FLAKE_SIZE]);

    sandbox.run_successfully("sluicebox region remove disk.img secrets --force");
    sandbox.run_successfully("sluicebox region add disk.img secrets --size 8M");
    assert!(client.write(0, &[2; FLAKE_SIZE]).is_err() && client.read(0, FLAKE_SIZE).is_err());
    server.connect_to_export("secrets").assert_contents(0, &[0; FLAKE_SIZE]);
    server.stop();
}

#[test]
fn a_region_is_added_to_a_closed_image_and_removed_after_confirmation() {
    let sandbox = Sandbox::with_volume("8M");
    sandbox.run_successfully(
        "sluicebox region add disk.img secrets --size 32M --cipher salsa20 $open",
    );
    let list_regions =
        || sandbox.run_successfully("sluicebox region list disk.img --json $open").parse_json();
    assert_eq!(select_column(&list_regions(), "size"), json!([8 * MIB, 32 * MIB]));
    assert_eq!(
        sandbox.run_successfully("sluicebox info disk.img --json").parse_json()["regions"],
        list_regions()
    );
    for command in ["region list disk.img $open", "status disk.img $open", "info disk.img"] {
        sandbox
            .run_successfully(&format!("sluicebox {command} | grep secrets"))
            .assert_output_contains("salsa20");
    }
    let server = sandbox.start_server();
    server.connect_to_export("secrets").write_and_flush(0, &generate_bytes(1, 32 * MIB));
    server.stop();
    let allocated_bytes = sandbox.get_allocated_bytes("disk.img");

    let remove = "sluicebox region remove disk.img secrets $open";
    sandbox.assert_rejected(1, remove).assert_output_contains("--yes");
    Terminal::spawn(&sandbox, remove).answer_prompt("[y/N] ", "y").assert_exit_status(0);
    assert_eq!(select_column(&list_regions(), "name"), json!(["main"]));
    assert!(
        sandbox.get_allocated_bytes("disk.img") < allocated_bytes - 24 * MIB,
        "the region's space was not freed"
    );
    sandbox.run_successfully("sluicebox verify disk.img $open");
}

#[test]
fn an_invalid_region_change_is_rejected_with_its_cause() {
    let sandbox = Sandbox::with_volume("8M");
    for (status, script, expected_message) in [
        (5, "sluicebox region add disk.img MAIN --size 8M", "already"),
        (1, "sluicebox region add disk.img '' --size 8M", "name"),
        (1, "sluicebox region add disk.img $'a\\nb' --size 8M", "control characters"),
        (1, "sluicebox region add disk.img a --size 0", "size"),
        (1, "sluicebox region add disk.img a --size 15E", "size"),
        (1, "ulimit -f 200000; sluicebox region add disk.img a --size 1G", "grow"),
        (1, "sluicebox region remove disk.img main --yes", "first region"),
        (1, "sluicebox region remove disk.img other --yes", "region list"),
    ] {
        sandbox
            .assert_exit_status(status, &format!("{script} $open"))
            .assert_output_contains(expected_message);
    }
    assert_eq!(select_column(&sandbox.get_status()["regions"], "name"), json!(["main"]));
}
