//! `import` and `export` between plain files.

use sluicebox_test_support::{MIB, Sandbox, generate_bytes};

const IMPORT: &str = "sluicebox import source disk.img $open $kdf";
const EXPORT: &str = "sluicebox export disk.img plain $open";

#[test]
fn an_image_of_any_length_round_trips_with_its_zeros_as_holes() {
    let mixed =
        [generate_bytes(1, 5 * MIB + 17), vec![0; 20 * MIB], b"secret".repeat(1000), vec![0; 9000]];
    for mut contents in [vec![1], vec![0; 4096], mixed.concat()] {
        let sandbox = Sandbox::new();
        sandbox.write_file("source", &contents);
        sandbox.run_successfully(IMPORT).assert_output_contains("read back and compared");
        assert!(sandbox.read_file("source") == contents);
        sandbox.assert_exit_status(1, "grep secretsecret disk.img");
        sandbox.run_successfully("sluicebox verify disk.img $open");
        sandbox.assert_files_unchanged(0, EXPORT);
        contents.resize(contents.len().next_multiple_of(512), 0);
        assert!(sandbox.read_file("plain") == contents);
        assert!(sandbox.get_allocated_bytes("plain") < 6 * MIB);
        assert_eq!(sandbox.run_successfully("stat --format %a plain").stdout, "600\n");
    }
}

#[test]
fn export_reads_any_region_and_works_without_a_counter() {
    let sandbox = Sandbox::with_volume("8M");
    sandbox.run_successfully("sluicebox region add disk.img other --size 1M $open");
    let server = sandbox.start_server();
    server.connect_to_export("other").write_and_flush(0, &generate_bytes(1, MIB));
    sandbox.assert_exit_status(5, EXPORT);
    server.stop();
    sandbox
        .assert_rejected(1, EXPORT)
        .assert_output_contains("2 regions: main, other")
        .assert_output_contains("--region main");
    assert!(!sandbox.path("plain").exists());
    sandbox.run_successfully(&format!("{EXPORT} --region main")).assert_output_contains("8.00 MiB");
    sandbox.run_successfully(
        "sluicebox export disk.img other --region other --key-file key --no-counter",
    );
    assert!(sandbox.read_file("other") == generate_bytes(1, MIB));
}

#[test]
fn exporting_a_corrupted_volume_creates_no_file() {
    let sandbox = Sandbox::with_volume("8M");
    let before = sandbox.read_file("disk.img");
    sandbox.run_session(|disk| disk.write_and_flush(0, &generate_bytes(1, 2 * MIB)));
    let last = sandbox.read_file("disk.img").iter().zip(&before).rposition(|(new, old)| new != old);
    sandbox.flip_byte("disk.img", last.unwrap());
    sandbox.assert_rejected(6, EXPORT);
    assert!(!sandbox.path("plain").exists());
    sandbox.assert_no_temporary_files();
}
