//! `serve` with libnbd and QEMU as its clients.

use sluicebox_test_support::{FLAKE_SIZE, MIB, Sandbox, quote_word, wait_until};

#[test]
fn the_printed_uri_works_and_the_sockets_are_private_and_removed_at_exit() {
    let sandbox = Sandbox::with_volume("8M");
    let server = sandbox.start_server();
    assert!(server.read_stdout().contains("nbd-client"));
    let size =
        sandbox.run_successfully("nbdinfo --size \"$(grep -o 'nbd+unix://[^ ]*' server.out)\"");
    assert_eq!(size.parse_json(), 8 * MIB);
    assert_eq!(sandbox.run_successfully("stat -c %a nbd.sock control.sock").stdout, "600\n600\n");
    server.stop();
    sandbox.run_successfully("[[ ! -e nbd.sock && ! -e control.sock ]]");
}

#[test]
fn run_forwards_the_output_and_exit_status_of_its_command() {
    let sandbox = Sandbox::with_volume("8M");
    let serve = "sluicebox serve disk.img $open --run";
    let command = r#"'test -S "$unixsocket" && nbdinfo --size "$uri"'"#;
    assert_eq!(sandbox.run_successfully(&format!("{serve} {command}")).stdout, "8388608\n");
    assert_eq!(sandbox.assert_exit_status(42, &format!("{serve} 'exit 42'")).stdout, "");
    sandbox.assert_exit_status(137, &format!("{serve} 'kill -9 $$'"));
    assert_eq!(sandbox.run_successfully("find run -type s").stdout, "");
}

#[test]
fn tcp_without_tls_requires_insecure() {
    let sandbox = Sandbox::with_volume("8M");
    let serve = "sluicebox serve disk.img $open --listen 127.0.0.1:0";
    sandbox.assert_rejected(1, serve).assert_output_contains("--insecure");
    let size =
        sandbox.run_successfully(&format!("{serve} --insecure --run 'nbdinfo --size \"$uri\"'"));
    assert_eq!(size.parse_json(), 8 * MIB);
}

#[test]
fn special_characters_in_paths_are_not_interpreted() {
    let sandbox = Sandbox::new();
    let directory = quote_word("Été 50% #1 & $(touch x)'?");
    let volume = format!("{directory}/'mon dïsk' --key-file {directory}/clé");
    sandbox.run_successfully(&format!("mkdir {directory}; cp key {directory}/clé"));
    sandbox.run_successfully(&format!("sluicebox format {volume} --size 8M $kdf"));
    let command = r#"'test -S "$unixsocket" && qemu-io -f raw -c "write -P 7 0 4k" "$uri"'"#;
    sandbox.run_successfully(&format!(
        "sluicebox serve {volume} --socket {directory}/prisé --run {command}"
    ));
    sandbox.run_session_with(&volume, |disk| disk.assert_contents(0, &[7; FLAKE_SIZE]));
    assert!(!sandbox.path("x").exists());
}

#[test]
fn an_idle_server_whose_medium_is_removed_releases_its_counter_on_request() {
    let sandbox = Sandbox::with_volume("8M");
    let server = sandbox.start_server();
    server.connect().write_and_flush(0, b"data");
    // A card reader without its card keeps its device node, with a size of 0.
    sandbox.run_successfully("cp disk.img copy.img; truncate --size 0 disk.img");
    sandbox.run_successfully("sluicebox serve copy.img $open --run 'nbdcopy \"$uri\" copy'");
    assert!(sandbox.read_file("copy").starts_with(b"data"));
}

#[test]
fn a_server_whose_image_is_deleted_releases_its_counter() {
    let sandbox = Sandbox::with_volume("8M");
    let server = sandbox.start_server();
    let mut disk = server.connect();
    disk.write_and_flush(0, b"data");
    sandbox.run_successfully("cp disk.img copy.img; rm disk.img");
    wait_until("the server to release its counter", || server.read_log().contains("released"));

    assert!(disk.write(0, b"lost").and_then(|()| disk.flush()).is_err());
    sandbox.run_successfully("sluicebox serve copy.img $open --run 'nbdcopy \"$uri\" copy'");
    assert!(sandbox.read_file("copy").starts_with(b"data"));
}
