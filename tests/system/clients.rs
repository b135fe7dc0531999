//! Compatibility with libnbd, QEMU and fio.

use serde_json::json;
use sluicebox_test_support::{FLAKE_SIZE, MIB, Sandbox, find_changed_blocks, generate_bytes};

/// Writes `source.raw`, of 32 MiB, with data around a hole.
fn write_source(sandbox: &Sandbox) {
    let parts =
        [generate_bytes(1, 9 * MIB + 17), vec![0; 20 * MIB - 17], generate_bytes(2, 3 * MIB)];
    sandbox.write_file("source.raw", &parts.concat());
}

#[test]
fn nbdinfo_reports_the_size_and_every_capability() {
    let sandbox = Sandbox::with_volume("32M");
    let server = sandbox.start_server();
    let info = sandbox.run_successfully("nbdinfo --list --json $uri").parse_json();
    assert_eq!(info["protocol"], "newstyle-fixed");
    assert_eq!(info["structured"], true);
    let export = &info["exports"][0];
    assert_eq!(export["export-size"], 32 * MIB);
    assert_eq!(export["contexts"], json!(["base:allocation"]));
    assert_eq!(export["is_read_only"], false);
    assert_eq!(export["block_size_minimum"], 1);
    for capability in ["cache", "fast_zero", "flush", "fua", "multi_conn", "trim", "zero"] {
        assert_eq!(export[format!("can_{capability}")], true, "{capability}");
    }
    server.stop();
}

#[test]
fn nbdinfo_maps_data_and_holes() {
    let sandbox = Sandbox::with_volume("32M");
    let server = sandbox.start_server();
    sandbox.run_successfully("qemu-io -f raw -c 'write 4M 8M' -c 'discard 8M 4M' $uri");
    let map = sandbox.run_successfully("nbdinfo --map --json $uri").parse_json();
    let extents = map.as_array().unwrap().iter();
    let actual: Vec<_> =
        extents.map(|extent| json!([extent["offset"], extent["description"]])).collect();
    let expected = json!([[0, "hole,zero"], [4 * MIB, "data"], [8 * MIB, "hole,zero"]]);
    assert_eq!(json!(actual), expected);
    server.stop();
}

#[test]
fn nbdcopy_copies_in_and_out() {
    let sandbox = Sandbox::with_volume("32M");
    write_source(&sandbox);
    sandbox.run_session(|disk| disk.write_and_flush(0, &generate_bytes(3, 32 * MIB)));
    sandbox.run_successfully("sluicebox serve disk.img $open --run 'nbdcopy source.raw \"$uri\"'");
    sandbox.run_successfully("sluicebox serve disk.img $open --run 'nbdcopy \"$uri\" copy.raw'");
    sandbox.run_successfully("cmp source.raw copy.raw");
}

#[test]
fn qemu_img_converts_and_compares() {
    let sandbox = Sandbox::with_volume("32M");
    write_source(&sandbox);
    let server = sandbox.start_server();
    sandbox.run_successfully("qemu-img convert -n -W -f raw -O raw source.raw $uri");
    server.stop();

    let server = sandbox.start_server();
    sandbox.run_successfully("qemu-img compare -f raw -F raw source.raw $uri");
    sandbox.run_successfully("qemu-img convert -f raw -O qcow2 $uri copy.qcow2");
    sandbox.run_successfully("qemu-img compare -f raw -F qcow2 source.raw copy.qcow2");
    server.stop();
}

#[test]
fn qemu_io_writes_zeroes_and_discards_at_any_alignment() {
    let sandbox = Sandbox::with_volume("32M");
    let server = sandbox.start_server();
    sandbox.run_successfully(
        "qemu-io -f raw -d unmap -t writeback $uri \
        -c 'write -P 1 0 8M' -c 'write -f -P 2 4095 3' -c 'write -z 10001 70001' \
        -c 'write -z -u -n 1M 1M' -c 'discard 4M 1M' -c flush",
    );
    server.stop();

    let mut expected = vec![1; 8 * MIB];
    expected[4095..4098].fill(2);
    for zeroed in [10001..80002, MIB..2 * MIB, 4 * MIB..5 * MIB] {
        expected[zeroed].fill(0);
    }
    sandbox.run_session(|disk| disk.assert_contents(0, &expected));
}

#[test]
fn fio_verifies_random_writes_of_mixed_sizes_from_two_connections() {
    let job = "fio --name=verify --ioengine=nbd --uri=$uri --rw=randwrite --bsrange=512-64k \
        --size=32M --numjobs=2 --offset_increment=32M --iodepth=16 \
        --verify=crc32c --verify_fatal=1";
    let sandbox = Sandbox::with_volume("64M");
    let server = sandbox.start_server();
    sandbox.run_successfully(&format!("{job} --randseed=1"));
    sandbox.run_successfully(&format!("{job} --randseed=2 --fsync=64"));
    server.stop();

    let server = sandbox.start_server();
    sandbox
        .run_successfully(&format!("{job} --randseed=2 --verify_only"))
        .assert_output_contains("READ:");
    server.stop();
    sandbox.run_successfully("sluicebox verify disk.img $open");
}

#[test]
fn a_clean_disconnect_flushes() {
    let sandbox = Sandbox::with_volume("8M");
    let data = generate_bytes(1, 8 * MIB);
    sandbox.write_file("source.raw", &data);
    let server = sandbox.start_server();
    sandbox.run_successfully("nbdcopy source.raw $uri");
    server.kill();
    sandbox.run_session(|disk| disk.assert_contents(0, &data));
}

#[test]
fn nbdcopy_reports_eio_for_a_corrupted_flake() {
    let sandbox = Sandbox::with_volume("8M");
    let before = sandbox.read_file("disk.img");
    sandbox.run_session(|disk| disk.write_and_flush(0, &generate_bytes(1, 2 * MIB)));
    let last_block = find_changed_blocks(&before, &sandbox.read_file("disk.img")).pop().unwrap();
    sandbox.flip_byte("disk.img", last_block * FLAKE_SIZE);
    let server = sandbox.start_server();
    sandbox
        .assert_exit_status(1, "nbdcopy $uri copy.raw")
        .assert_output_contains("Input/output error");
    server.stop();
}

#[test]
fn nbdinfo_reports_a_read_only_export() {
    let sandbox = Sandbox::with_volume("1M");
    sandbox.run_successfully(
        "sluicebox serve disk.img $open --read-only --run 'nbdinfo --is read-only \"$uri\"'",
    );
}
