//! The control socket's JSON requests and events.

use serde_json::{Value, json};
use sluicebox_test_support::{MIB, Sandbox, generate_bytes, wait_for_value};

const MAX_SUBSCRIBERS: usize = 32;

#[test]
fn a_subscriber_receives_switch_mirror_and_damage_events() {
    let sandbox = Sandbox::with_volume("8M");
    let server = sandbox.start_server();
    server.connect().write_and_flush(0, &generate_bytes(1, MIB));
    let (mut events, mut control) =
        (server.connect_control().subscribe().unwrap(), server.connect_control());

    control.send_request(&json!({"command": "switch", "cipher": "salsa20"}));
    let finished = json!({"kind": "switch_finished", "region": "main", "cipher": "salsa20"});
    assert_eq!(events.read_event(), finished);
    control.send_request(&json!({"command": "mirror_add", "cipher": "aes-256-gcm"}));
    assert_eq!(events.read_event(), json!({"kind": "mirror_built", "region": "main"}));
    assert_eq!(events.read_event(), finished);
    sandbox.flip_byte("disk.img", 100);
    control.send_request(&json!({"command": "verify"}));
    assert_eq!(events.read_event(), json!({"kind": "damaged_copy", "what": "the header"}));

    sandbox.run_successfully("sluicebox detach disk.img");
    server.wait_for_clean_exit();
    assert!(events.all(|line| line.get("event").is_none()));
}

#[test]
fn subscribers_do_not_block_commands_and_release_their_slots() {
    let sandbox = Sandbox::with_volume("8M");
    let server = sandbox.start_server();
    let subscribe =
        |_| wait_for_value("a free subscriber slot", || server.connect_control().subscribe().ok());
    let first: Vec<_> = (0..MAX_SUBSCRIBERS).map(subscribe).collect();
    assert_eq!(server.connect_control().subscribe().err(), Some(json!("busy")));
    sandbox.run_successfully(
        "sluicebox mirror add control.sock hc-256 --wait; sluicebox panic control.sock",
    );

    drop(first);
    let second: Vec<_> = (0..MAX_SUBSCRIBERS).map(subscribe).collect();
    sandbox.run_successfully("sluicebox switch control.sock rabbit");
    for mut subscriber in second {
        assert_eq!(subscriber.read_event()["cipher"], "rabbit");
    }
    server.stop();
}

#[test]
fn an_invalid_request_fails_without_side_effects_and_keeps_the_connection() {
    let sandbox = Sandbox::with_volume("8M");
    let server = sandbox.start_server();
    let mut control = server.connect_control();
    let regions = server.get_status()["regions"].clone();
    for request in [
        json!([]),
        json!({"command": "switch"}),
        json!({"command": "switch", "cipher": "rot13"}),
        json!({"command": "switch", "cipher": "sosemanuk"}),
        json!({"command": "switch", "cipher": "rabbit", "convert": "some"}),
        json!({"command": "switch", "cipher": "rabbit", "regoin": "main"}),
        json!({"command": "switch", "cipher": "rabbit", "convert": "reads", "ahead": u32::MAX}),
        json!({"command": "region_add", "name": "a", "size": -1}),
        json!({"command": "region_add", "name": "a", "size": 1000}),
        json!({"command": "region_add", "name": "a", "size": u64::MAX}),
        json!({"command": "region_add", "name": "a".repeat(60_000), "size": MIB}),
        json!({"command": "region_add", "name": "a", "size": MIB, "cipher": "sosemanuk"}),
        json!({"command": "region_remove", "name": "", "force": true}),
        json!({"command": "mirror_add", "cipher": "freestyle-fast"}),
        json!({"command": "mirror_remove", "region": "\0"}),
        json!({"command": "panic", "region": "main"}),
    ] {
        assert_eq!(control.send_request(&request)["error"]["kind"], "failure", "{request}");
    }
    assert_eq!(control.send_request(&json!({"command": "status"}))["result"]["regions"], regions);
    server.stop();
}

#[test]
fn the_error_for_an_oversized_request_includes_the_limit() {
    let sandbox = Sandbox::with_volume("8M");
    let server = sandbox.start_server();
    let response = server.connect_control().send_request(&Value::String("a".repeat(512 << 10)));
    assert!(response["error"]["message"].as_str().unwrap().contains("524288"));
    server.stop();
}
