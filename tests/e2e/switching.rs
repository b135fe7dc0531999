//! `ciphers` and `switch`.

use rustix::process::{Pid, Signal, kill_process};
use serde_json::{Value, json};
use sluicebox_test_support::{FLAKE_SIZE, MIB, NUGGET_SIZE, Sandbox, generate_bytes, wait_until};

const INITIAL_CIPHER: &str = "chacha20-poly1305";

/// Returns a closed volume with [`INITIAL_CIPHER`], and the `length` bytes of data at its start.
fn create_filled_volume(length: usize) -> (Sandbox, Vec<u8>) {
    let (sandbox, data) = (Sandbox::new(), generate_bytes(1, length));
    let volume = format!("disk.img --create 64M --cipher {INITIAL_CIPHER} $open $kdf");
    sandbox.run_session_with(&volume, |disk| disk.write_and_flush(0, &data));
    (sandbox, data)
}

fn list_ciphers(sandbox: &Sandbox, options: &str) -> Vec<Value> {
    let list =
        sandbox.run_successfully(&format!("sluicebox ciphers --json {options}")).parse_json();
    list.as_array().unwrap().clone()
}

#[test]
fn ciphers_lists_classes_and_scores_and_measures_only_with_bench() {
    let sandbox = Sandbox::new();
    let listed = list_ciphers(&sandbox, "");
    assert_eq!(listed.len(), 17);
    let expected = json!({
        "name": "freestyle-balanced", "class": "experimental", "key_bits": 256, "auto": false,
        "relative_rounds": 0.5, "output_randomization": 2, "no_expansion": 0,
    });
    assert!(listed.contains(&expected));
    for cipher in list_ciphers(&sandbox, "--bench") {
        for field in ["seal_bytes_per_second", "open_bytes_per_second", "cpu_seconds_per_gib"] {
            assert!(cipher[field].is_f64(), "{field} of {cipher}");
        }
    }
    let table = sandbox.run_successfully("sluicebox ciphers | tr -s ' '");
    table.assert_output_contains("hc-128 reduced 128 0 0 1");
}

#[test]
fn sluicebox_no_aes_makes_auto_select_chacha20() {
    let listed = Sandbox::new().run_successfully("SLUICEBOX_NO_AES=1 sluicebox ciphers");
    listed.assert_output_contains("auto is chacha20-poly1305");
}

#[test]
fn every_command_requires_the_experimental_option_for_an_experimental_cipher() {
    let sandbox = Sandbox::with_volume("8M");
    for command in [
        "format a.img --size 8M --cipher Sosemanuk --key-file key $kdf",
        "serve b.img --create 8M --cipher sosemanuk --key-file key $kdf --run true",
        "region add disk.img more --size 8M --cipher sosemanuk $open",
        "switch disk.img sosemanuk $open",
        "mirror add disk.img freestyle-fast $open",
    ] {
        sandbox
            .assert_rejected(1, &format!("sluicebox {command}"))
            .assert_output_contains("--experimental");
        sandbox.run_successfully(&format!("sluicebox {command} --experimental"));
    }
}

#[test]
fn an_invalid_switch_is_rejected_and_changes_nothing() {
    let sandbox = Sandbox::with_volume("8M");
    sandbox
        .assert_rejected(1, "sluicebox switch disk.img rot13 $open")
        .assert_output_contains("salsa20");
    sandbox
        .assert_rejected(1, "sluicebox switch disk.img salsa20 --ahead 2 $open")
        .assert_output_contains("--convert reads");
    let server = sandbox.start_server_with("disk.img $open --read-only");
    sandbox
        .assert_rejected(1, "sluicebox switch disk.img salsa20")
        .assert_output_contains("--read-only");
    sandbox
        .assert_rejected(1, "sluicebox switch disk.img salsa20 --region nowhere")
        .assert_output_contains("nowhere");
    sandbox
        .assert_rejected(1, "sluicebox switch disk.img salsa20 --convert reads --ahead 9999")
        .assert_output_contains("1024");
    server.stop();
}

#[test]
fn a_served_volume_supports_each_conversion_mode() {
    let (sandbox, mut data) = create_filled_volume(8 * NUGGET_SIZE);
    let to_flake_count = |nugget_count| nugget_count * NUGGET_SIZE / FLAKE_SIZE;
    let server = sandbox.start_server();
    let mut disk = server.connect();

    sandbox
        .run_successfully("sluicebox switch disk.img SALSA20 --convert none")
        .assert_output_contains("salsa20");
    data[..NUGGET_SIZE].fill(7);
    disk.write_and_flush(0, &data[..NUGGET_SIZE]);
    disk.assert_contents(0, &data);
    assert_eq!(
        server.get_status()["flakes_by_cipher"],
        json!({INITIAL_CIPHER: to_flake_count(7), "salsa20": to_flake_count(1)})
    );

    sandbox.run_successfully("sluicebox switch disk.img salsa20 --convert reads --ahead 2");
    disk.read(2 * NUGGET_SIZE, 1).unwrap();
    let expected = json!({INITIAL_CIPHER: to_flake_count(4), "salsa20": to_flake_count(4)});
    wait_until("the conversion", || server.get_status()["flakes_by_cipher"] == expected);

    sandbox.run_successfully("sluicebox switch control.sock aes-256-xts --wait");
    assert_eq!(server.get_status()["flakes_by_cipher"], json!({"aes-256-xts": to_flake_count(8)}));
    disk.assert_contents(0, &data);
    server.stop();
    assert_eq!(
        sandbox.run_successfully("sluicebox info disk.img --json").parse_json()["cipher"],
        "aes-256-xts"
    );
}

#[test]
fn a_closed_image_is_converted_before_switch_returns() {
    let (sandbox, data) = create_filled_volume(MIB);
    let get_flake_counts = || sandbox.get_status()["flakes_by_cipher"].clone();
    sandbox.run_successfully("sluicebox switch disk.img rabbit --convert none $open");
    assert_eq!(get_flake_counts(), json!({INITIAL_CIPHER: MIB / FLAKE_SIZE}));
    sandbox.run_successfully("sluicebox switch disk.img freestyle-fast --experimental $open");
    assert_eq!(get_flake_counts(), json!({"freestyle-fast": MIB / FLAKE_SIZE}));
    sandbox.run_session(|disk| disk.assert_contents(0, &data));
}

#[test]
fn the_next_server_resumes_a_conversion_after_sigint() {
    let (sandbox, data) = create_filled_volume(64 * MIB);
    let script =
        "exec sluicebox switch disk.img freestyle-secure --experimental $open 2>switch.log";
    let mut switch = sandbox.create_command("bash").args(["-c", script]).spawn().unwrap();
    let is_converting = || {
        sandbox.run_successfully("sluicebox info disk.img --json").parse_json()["regions"][0]["sweeping"]
            == true
    };
    wait_until("the conversion to start", is_converting);
    kill_process(Pid::from_child(&switch), Signal::INT).unwrap();
    assert_eq!(switch.wait().unwrap().code(), Some(1));
    sandbox.run_successfully("cat switch.log").assert_output_contains("nothing is lost");
    sandbox
        .run_successfully("sluicebox status disk.img $open")
        .assert_output_contains("converting");

    let server = sandbox.start_server();
    assert!(server.get_status()["regions"][0]["swept"].is_u64());
    wait_until("the conversion to finish", || !is_converting());
    assert_eq!(
        server.get_status()["flakes_by_cipher"],
        json!({"freestyle-secure": 64 * MIB / FLAKE_SIZE})
    );
    server.connect().assert_contents(0, &data);
    server.stop();
}
