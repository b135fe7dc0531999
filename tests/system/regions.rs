//! Regions as libnbd lists and opens them.

use serde_json::{Value, json};
use sluicebox_test_support::{FLAKE_SIZE, MIB, Sandbox, generate_bytes};

fn list_exports(sandbox: &Sandbox) -> Value {
    let info = sandbox.run_successfully("nbdinfo --list --json $uri").parse_json();
    info["exports"].as_array().unwrap().iter().map(|export| export["export-name"].clone()).collect()
}

#[test]
fn a_region_is_added_switched_and_removed_as_an_export_while_serving() {
    let sandbox = Sandbox::with_volume("8M");
    let server = sandbox.start_server();
    let (bulk, secrets) = (generate_bytes(1, MIB), generate_bytes(2, 2 * MIB));
    let mut first = server.connect();
    first.write_and_flush(0, &bulk);
    assert_eq!(list_exports(&sandbox), json!(["main"]));

    let added = sandbox
        .run_successfully("sluicebox region add disk.img 'Émile? 1' --size 2m --cipher hc-256");
    assert_eq!(list_exports(&sandbox), json!(["main", "Émile? 1"]));
    let uri = added.stdout.split_whitespace().last().unwrap();
    sandbox.write_file("secrets", &secrets);
    sandbox.run_successfully(&format!("nbdcopy secrets '{uri}'"));

    sandbox.run_successfully("sluicebox switch disk.img salsa20 --region 'émile? 1' --wait");
    let status = server.get_status();
    assert_eq!(status["regions"][1]["cipher"], "salsa20");
    assert_eq!(status["flakes_by_cipher"]["salsa20"], 2 * MIB / FLAKE_SIZE);
    server.connect_to_export("Émile? 1").assert_contents(0, &secrets);

    sandbox.run_successfully("sluicebox region remove disk.img 'Émile? 1' --yes");
    assert_eq!(list_exports(&sandbox), json!(["main"]));
    sandbox.assert_exit_status(1, &format!("nbdinfo '{uri}'"));
    first.assert_contents(0, &bulk);
    server.connect_to_export("main").assert_contents(0, &bulk);
    server.stop();
}
