//! A volume whose image is an export of nbdkit.

mod client;

use std::ops::Range;
use std::thread;

use rustix::process::Signal;
use sluicebox_test_support::{
    FLAKE_SIZE, MIB, Nbdkit, Sandbox, find_changed_blocks, generate_bytes, quote_word,
    wait_for_value, wait_until,
};
use sluicebox_volume::{Geometry, JournalConfig};

const REMOTE: &str = "'nbd+unix:///?socket=back.sock'";
const REMOTE_WITH_SHORT_TIMEOUT: &str = "'nbd+unix:///?socket=back.sock&x-timeout=2'";
const PLAIN_FILE: &str = "file disk.img";
/// Caches writes in memory until a flush, so killing nbdkit loses them.
const WRITEBACK_CACHE: &str = "--filter=cache file disk.img cache=writeback";

/// Starts nbdkit with `arguments` on a 64 MiB file, and formats a 32 MiB volume on it.
fn create_remote_volume(sandbox: &Sandbox, arguments: &str) -> Nbdkit {
    sandbox.run_successfully("truncate --size 64M disk.img");
    let nbdkit = sandbox.start_nbdkit(arguments);
    sandbox.run_successfully(&format!("sluicebox format {REMOTE} --size 32M $open $kdf"));
    nbdkit
}

/// Asserts that the volume in the export's file starts with `expected`. Bypasses nbdkit and its cache.
fn assert_stored(sandbox: &Sandbox, expected: &[u8]) {
    sandbox.run_successfully("sluicebox verify disk.img $open");
    sandbox.run_session(|disk| disk.assert_contents(0, expected));
}

#[test]
fn every_command_accepts_a_uri() {
    let sandbox = Sandbox::new();
    let _nbdkit =
        create_remote_volume(&sandbox, "--filter=delay file disk.img rdelay=2ms wdelay=2ms");
    let run = |status, command: &str| {
        sandbox
            .assert_exit_status(status, &format!("sluicebox {}", command.replace("IMAGE", REMOTE)))
    };
    run(5, "format IMAGE --key-file key $kdf").assert_output_contains("--force");
    let mut data = generate_bytes(1, 32 * MIB);

    let server = sandbox.start_server_with(&format!("{REMOTE} --create 1M $open"));
    let mut disk = server.connect();
    disk.write_and_flush(0, &data);
    for flake in (0..500).map(|index| index * 131 % 8192 * FLAKE_SIZE) {
        data[flake..][..FLAKE_SIZE].fill(7);
        disk.write(flake, &data[flake..][..FLAKE_SIZE]).unwrap();
    }
    disk.trim(MIB, 4 * MIB).unwrap();
    data[MIB..5 * MIB].fill(0);
    disk.assert_contents(0, &data);
    drop(disk);
    assert_eq!(run(0, "info IMAGE --json").parse_json()["size"], 32 * MIB);
    // These commands have no key, so they must find the server, also by an equivalent URI.
    run(0, "switch IMAGE chacha20-poly1305 --wait");
    run(0, "status \"NBD+UNIX://?x-timeout=9&socket=$PWD/back.sock\"")
        .assert_output_contains("chacha20");
    run(5, "format IMAGE --force --key-file key $kdf");
    run(5, "adopt IMAGE --as-new --yes --key-file key");
    run(0, "backup IMAGE copy.img");
    run(1, "backup copy.img IMAGE").assert_output_contains("not to an NBD URI");
    run(0, "detach IMAGE");
    server.wait_for_clean_exit();

    run(0, "region add IMAGE more --size 4M $open");
    run(1, "region add IMAGE most --size 64M $open").assert_output_contains("cannot hold");
    run(0, "verify IMAGE $open");
    sandbox.run_successfully("rm state/sluicebox/*.rpmb");
    run(0, "adopt IMAGE --yes $open");
    sandbox.run_session_with(&format!("{REMOTE} $open --read-only"), |disk| {
        disk.assert_contents(0, &data)
    });
    assert_stored(&sandbox, &data);
}

#[test]
fn a_served_volume_can_grow_after_its_export_has_grown() {
    let sandbox = Sandbox::new();
    let _nbdkit = create_remote_volume(&sandbox, PLAIN_FILE);
    let server = sandbox.start_server_with(&format!("{REMOTE} $open"));
    sandbox.run_successfully("truncate --size 160M disk.img");
    sandbox.run_successfully(&format!("sluicebox grow {REMOTE} --size 72M"));
    let (mut disk, data) = (server.connect(), generate_bytes(1, 72 * MIB));
    disk.write_and_flush(0, &data);
    disk.assert_contents(0, &data);
    server.stop();
}

#[test]
fn a_storage_server_that_accepts_only_one_connection_works() {
    let sandbox = Sandbox::with_volume("8M");
    sandbox.write_file("source.raw", &generate_bytes(1, 8 * MIB));
    let commands = format!(r#"! sluicebox grow {REMOTE} --size 1G && nbdcopy source.raw "$uri""#);
    let script = format!(
        "qemu-nbd --fork --format raw --socket $PWD/back.sock disk.img >qemu.log 2>&1
        sluicebox serve {REMOTE} $open --run {}",
        quote_word(&commands)
    );
    sandbox.run_successfully(&script).assert_output_contains("cannot hold");
    assert_stored(&sandbox, &generate_bytes(1, 8 * MIB));
}

#[test]
fn unusable_storage_is_rejected_with_its_cause() {
    let sandbox = Sandbox::new();
    let format = format!("sluicebox format {REMOTE} $open $kdf");
    sandbox.assert_rejected(4, &format).assert_output_contains("cannot open nbd+unix");
    sandbox
        .assert_rejected(1, "sluicebox format nbd:/back.sock --size 8M $open $kdf")
        .assert_output_contains("URI");
    sandbox.run_successfully("truncate --size 64M disk.img");
    for (arguments, expected_message) in [
        ("-r file disk.img", "read-only"),
        ("eval get_size='echo 64M' pread=false pwrite=false can_write=true", "no flush"),
        ("--oldstyle file disk.img", "too old"),
        (
            "--filter=blocksize-policy file disk.img blocksize-minimum=8K blocksize-preferred=8K",
            "4 KiB",
        ),
        ("file dir=home", "no export"),
    ] {
        let _nbdkit = sandbox.start_nbdkit(arguments);
        sandbox.assert_rejected(4, &format).assert_output_contains(expected_message);
    }
    let _nbdkit = sandbox.start_nbdkit(PLAIN_FILE);
    sandbox
        .assert_rejected(4, &format!("sluicebox serve {REMOTE} --create 8M $open"))
        .assert_output_contains("format");
}

#[test]
fn strict_block_sizes_and_simple_replies_work() {
    let sandbox = Sandbox::new();
    let policy = "blocksize-minimum=4K blocksize-maximum=64K blocksize-error-policy=error";
    let _nbdkit = create_remote_volume(
        &sandbox,
        &format!("--no-sr --filter=blocksize-policy {PLAIN_FILE} {policy}"),
    );
    let data = generate_bytes(1, 8 * MIB + 17);
    sandbox.run_session_with(&format!("{REMOTE} $open"), |disk| disk.write_and_flush(0, &data));
    sandbox.run_successfully(&format!("sluicebox switch {REMOTE} chacha20-poly1305 --wait $open"));
    sandbox.run_session_with(&format!("{REMOTE} $open"), |disk| disk.assert_contents(0, &data));
}

#[test]
fn storage_restarts_that_drop_unflushed_writes_lose_no_data() {
    let sandbox = Sandbox::new();
    let mut nbdkit = create_remote_volume(&sandbox, WRITEBACK_CACHE);
    let server = sandbox.start_server_with(&format!("{REMOTE} $open"));
    let (mut disk, mut data) = (server.connect(), vec![0; 32 * MIB]);
    for round in 0..4 {
        let mut write = |offset: usize, length| {
            data[offset..][..length]
                .copy_from_slice(&generate_bytes((round + offset) as u64, length));
            disk.write(offset, &data[offset..][..length]).unwrap();
        };
        write(round * 3 * MIB, 8 * MIB);
        (0..50).for_each(|index| write(index * 77 * FLAKE_SIZE, FLAKE_SIZE));
        drop(nbdkit);
        // The flush starts while nbdkit is down, or just after its restart.
        nbdkit = thread::scope(|scope| {
            scope.spawn(|| disk.flush().unwrap());
            sandbox.start_nbdkit(WRITEBACK_CACHE)
        });
        disk.assert_contents(0, &data);
    }
    assert_eq!(server.get_status()["integrity_errors"], 0);
    server.kill();
    drop(nbdkit);
    assert_stored(&sandbox, &data);
}

#[test]
fn the_client_disconnects_at_a_graceful_storage_shutdown_and_reconnects() {
    let sandbox = Sandbox::new();
    let mut nbdkit = create_remote_volume(&sandbox, WRITEBACK_CACHE);
    let server = sandbox.start_server_with(&format!("{REMOTE} $open"));
    let (mut disk, data) = (server.connect(), generate_bytes(1, MIB));
    nbdkit.send_signal(Signal::TERM);
    wait_until("nbdkit to stop", || {
        disk.write(0, &data).unwrap();
        nbdkit.has_exited()
    });
    let _nbdkit = sandbox.start_nbdkit(WRITEBACK_CACHE);
    disk.flush().unwrap();
    server.kill();
    assert_stored(&sandbox, &data);
}

#[test]
fn random_storage_errors_cause_no_data_loss_or_integrity_error() {
    let sandbox = Sandbox::new();
    let _nbdkit = create_remote_volume(&sandbox, "--filter=error file disk.img error-rate=25%");
    let mut data = generate_bytes(1, 16 * MIB);
    sandbox.run_session_with(&format!("{REMOTE} $open"), |disk| {
        disk.write_and_flush(0, &data);
        for flake in (0..1000).map(|index| index * 131 % 4096 * FLAKE_SIZE) {
            data[flake..][..FLAKE_SIZE].fill(7);
            disk.write(flake, &data[flake..][..FLAKE_SIZE]).unwrap();
        }
        disk.assert_contents(0, &data);
    });
    sandbox.run_successfully(&format!("sluicebox verify {REMOTE} $open"));
    assert_stored(&sandbox, &data);
}

#[test]
fn an_outage_past_the_timeout_fails_the_flush_without_an_integrity_error() {
    let sandbox = Sandbox::new();
    let nbdkit = create_remote_volume(&sandbox, WRITEBACK_CACHE);
    let server = sandbox.start_server_with(&format!("{REMOTE_WITH_SHORT_TIMEOUT} $open"));
    let (mut disk, data) = (server.connect(), generate_bytes(1, MIB));
    disk.write_and_flush(0, &data);
    drop(nbdkit);
    disk.write(2 * MIB, &data).unwrap();
    assert!(disk.flush().is_err());
    assert!(server.connect().read(0, FLAKE_SIZE).is_err());
    assert!(server.read_log().contains("gave up on the remote storage"));

    let _nbdkit = sandbox.start_nbdkit(WRITEBACK_CACHE);
    let read = wait_for_value("reads to work again", || server.connect().read(0, MIB).ok());
    assert!(read == data && server.connect().flush().is_err());
    assert_eq!(server.get_status()["integrity_errors"], 0);
    server.kill();
    assert_stored(&sandbox, &data);
}

#[test]
fn tls_storage_must_present_a_valid_certificate() {
    let sandbox = Sandbox::new();
    sandbox.create_certificates("pki");
    sandbox.create_certificates("other");
    sandbox.run_successfully(
        "truncate --size 64M disk.img; mkdir anonymous; cp pki/ca-cert.pem anonymous",
    );
    let format_tls_uri =
        |query| format!("'nbds+unix:///?socket=back.sock&tls-certificates={query}'");
    let assert_info_fails =
        |uri: &str| sandbox.assert_exit_status(4, &format!("sluicebox info {uri}"));

    let nbdkit = sandbox.start_nbdkit("--tls=off file disk.img");
    assert_info_fails(&format_tls_uri("pki")).assert_output_contains("does not offer TLS");
    drop(nbdkit);
    let tls = "--tls=require --tls-certificates=pki --tls-verify-peer";
    let _nbdkit = sandbox.start_nbdkit(&format!("{tls} {PLAIN_FILE}"));
    assert_info_fails(REMOTE).assert_output_contains("must be nbds");
    assert_info_fails(&format_tls_uri("other")).assert_output_contains("invalid peer certificate");
    assert_info_fails(&format_tls_uri("pki&tls-hostname=elsewhere"))
        .assert_output_contains("not valid for name");
    assert_info_fails(&format_tls_uri("anonymous")).assert_output_contains("cannot open");

    let (image, data) = (format_tls_uri("pki"), generate_bytes(1, 8 * MIB));
    sandbox.run_successfully(&format!("sluicebox format {image} $open $kdf"));
    sandbox.run_session_with(&format!("{image} $open"), |disk| disk.write_and_flush(0, &data));
    sandbox.run_session_with(&format!("{image} $open"), |disk| disk.assert_contents(0, &data));
}

/// Serves `disk.img` with nbdkit, which fails every read of `bad_bytes`.
fn serve_with_bad_range(sandbox: &Sandbox, bad_bytes: Range<usize>) -> Nbdkit {
    let Range { start, end } = bad_bytes;
    sandbox.write_file("map", format!("0 +\n0 {start} +\n{end} {} +\n", 64 * MIB - end).as_bytes());
    // The ddrescue filter alone is read-only.
    sandbox.start_nbdkit(
        "--filter=cow --filter=ddrescue file disk.img ddrescue-mapfile=$PWD/map cow-block-size=4K",
    )
}

#[test]
fn adopt_reports_an_unreadable_last_commit_as_a_storage_error_and_changes_nothing() {
    let (sandbox, data) = (Sandbox::new(), generate_bytes(1, FLAKE_SIZE));
    drop(create_remote_volume(&sandbox, PLAIN_FILE));
    let server = sandbox.start_server();
    let before = sandbox.read_file("disk.img");
    server.connect().write_and_flush(0, &data);
    server.kill();
    let geometry =
        Geometry::new(32 * MIB as u64, JournalConfig::for_size(32 * MIB as u64)).unwrap();
    let offsets = find_changed_blocks(&before, &sandbox.read_file("disk.img"))
        .into_iter()
        .map(|block| block * FLAKE_SIZE);
    let is_record = |offset: &usize| geometry.record_ring_bytes().contains(&(*offset as u64));
    let last_copy = offsets.rev().find(is_record).unwrap();

    let nbdkit = serve_with_bad_range(&sandbox, last_copy - FLAKE_SIZE..last_copy + FLAKE_SIZE);
    for options in ["", "--accept-rollback", "--as-new", "--counter new.rpmb"] {
        let adopt = format!("sluicebox adopt {REMOTE} --yes {options} $open");
        sandbox
            .assert_rejected(4, &adopt)
            .assert_output_contains("storage error")
            .assert_output_contains("--accept-loss");
    }
    drop(nbdkit);
    assert_stored(&sandbox, &data);
}

#[test]
fn an_unreadable_copy_of_the_header_is_a_storage_error_also_after_a_crash() {
    let sandbox = Sandbox::new();
    drop(create_remote_volume(&sandbox, PLAIN_FILE));
    sandbox.start_server().kill();
    let _nbdkit = serve_with_bad_range(&sandbox, 128 * FLAKE_SIZE..129 * FLAKE_SIZE);
    let report = sandbox
        .assert_exit_status(4, &format!("sluicebox verify {REMOTE} $open --json"))
        .parse_json();
    assert_eq!(report["unreadable_copies"], 1);
}
