//! `import` and `export` with LUKS volumes, NBD exports and invalid arguments.
//! The module `guest` covers block devices.

use sluicebox_test_support::{LUKS_VOLUME, MIB, Sandbox, generate_bytes};

const IMPORT: &str = "sluicebox import source disk.img $open $kdf";
const EXPORT: &str = "sluicebox export disk.img plain $open";

#[test]
fn terabytes_of_holes_are_never_read() {
    let sandbox = Sandbox::new();
    sandbox.write_file("source", b"start");
    sandbox.run_successfully(
        "printf middle | dd of=source bs=1 seek=$((5 << 40)); truncate --size 12T source",
    );
    sandbox.run_successfully(IMPORT).assert_output_contains("(8192 bytes), read back");
    sandbox.run_successfully(EXPORT).assert_output_contains("12.00 TiB");
    sandbox.run_successfully("qemu-img compare -f raw -F raw source plain");
    assert!(sandbox.get_allocated_bytes("plain") < MIB);
}

#[test]
fn a_luks_source_is_decrypted_and_its_unwritten_ranges_stay_unallocated() {
    for options in ["--type luks1", "--type luks2 --sector-size 4096"] {
        let (sandbox, data) = (Sandbox::new(), generate_bytes(1, MIB));
        sandbox.format_luks(1 << 40, options);
        sandbox.run_session_with(LUKS_VOLUME, |disk| disk.write_and_flush(5 * MIB + 4096, &data));
        sandbox.run_successfully("mv luks.img source; mv key old; printf new >key");
        sandbox.assert_rejected(2, &format!("{IMPORT} --source-key-file key"));
        let piped = "printf '%s\n' \"$(<old)\" new | sluicebox import source disk.img --zero-unwritten $kdf";
        sandbox.run_successfully(piped).assert_output_contains("(1048576 bytes), read back");
        let expected = [vec![0; 5 * MIB + 4096], data, vec![0; MIB]].concat();
        sandbox.run_session(|disk| disk.assert_contents(0, &expected));
    }
}

#[test]
fn luks_is_imported_exactly_by_default_and_as_ciphertext_with_raw() {
    let sandbox = Sandbox::new();
    sandbox.format_luks(2 * MIB, "");
    sandbox.run_successfully(&format!(
        "sluicebox serve {LUKS_VOLUME} --run 'nbdcopy \"$uri\" served'
        cp luks.img source
        {IMPORT} --raw; {EXPORT}; cmp plain luks.img
        {IMPORT} --force --source-key-file key; {EXPORT} --force; cmp plain served
        dd if=/dev/zero of=source bs=1M count=2 conv=notrunc
        {IMPORT} --force --exact --header luks.img --source-key-file key
        {EXPORT} --force; cmp plain served"
    ));
    sandbox
        .assert_rejected(1, &format!("{IMPORT} --force --exact --zero-unwritten"))
        .assert_output_contains("--exact");
}

#[test]
fn importing_an_nbd_export_reads_only_its_allocated_ranges() {
    let sandbox = Sandbox::new();
    let import = IMPORT.replace("source", "\"$uri\"");
    sandbox.run_successfully(&format!(
        "nbdkit -r -U - data '1 @0x9000000000 2 3' size=4T --run '{import}'"
    ));
    sandbox.run_session(|disk| {
        assert_eq!(disk.size, 4 << 40);
        disk.assert_contents(0, &[1, 0]);
        disk.assert_contents(0x90_0000_0000 - 1, &[0, 2, 3, 0]);
    });

    sandbox.format_luks(MIB, "");
    sandbox.run_session_with(LUKS_VOLUME, |disk| disk.write_and_flush(0, b"remote"));
    sandbox.run_successfully(&format!(
        "nbdkit -r -U - file luks.img --run '{import} --force --source-key-file key'"
    ));
    sandbox.run_session(|disk| disk.assert_contents(0, b"remote"));
}

#[test]
fn an_nbd_export_is_a_valid_destination_for_import_and_export() {
    let contents = [generate_bytes(1, MIB), vec![0; 3 * MIB + 512]].concat();
    let sandbox = Sandbox::new();
    sandbox.write_file("source", &contents);
    sandbox.write_file("used", &vec![9; 5 * MIB]);
    let [import, export] = [IMPORT.replace("disk.img", "$uri"), EXPORT.replace("plain", "$uri")];
    sandbox.run_successfully(&format!(
        "truncate --size 64M disk.img
        nbdkit -U - file disk.img --run '{import}'
        nbdkit -U - file used --run '{export} --force'"
    ));
    assert!(sandbox.read_file("used") == [contents, vec![9; MIB - 512]].concat());
}

#[test]
fn a_source_that_fails_or_changes_leaves_no_volume() {
    let sandbox = Sandbox::new();
    let import = IMPORT.replace("source", "\"$uri\"");
    let build_import_script =
        |pread| format!("nbdkit -r -U - eval get_size='echo 1M' pread='{pread}' --run '{import}'");
    sandbox
        .assert_rejected(1, &build_import_script("head -c $3 /dev/urandom"))
        .assert_output_contains("differs from its source");
    sandbox.assert_rejected(
        4,
        &build_import_script("[ $4 -lt 900000 ] && [ $3 -lt 9000 ] && head -c $3 /dev/zero"),
    );
    sandbox.assert_no_temporary_files();
}

#[test]
fn an_interrupted_import_leaves_no_image_and_no_counter() {
    let sandbox = Sandbox::new();
    let import = IMPORT.replace("source", "\"$uri\"");
    for (signal, status) in [("INT", 1), ("KILL", 137)] {
        // The source signals the import after about 8 MiB of its 1 TiB.
        let pread =
            format!("[ $(($4 >> 20)) != 8 ] || kill -{signal} $(cat pid); head -c $3 /dev/urandom");
        sandbox.assert_exit_status(status, &format!(
            "nbdkit -r -U - eval get_size='echo 1T' pread='{pread}' --run 'echo $$ >pid; exec {import}'"
        ));
        assert!(!sandbox.path("disk.img").exists() && sandbox.read_counters().is_empty());
        sandbox.assert_no_temporary_files();
    }
}

#[test]
fn an_invalid_source_or_destination_is_rejected_and_no_file_changes() {
    let sandbox = Sandbox::new();
    sandbox.write_file("source", &generate_bytes(1, MIB));
    sandbox.run_successfully(&format!(
        "{IMPORT}; : >empty; ln source link; cp disk.img copy.img; echo kept >plain
        qemu-img create -q -f qcow2 machine 1M"
    ));
    let new = "new.img $open $kdf";
    let counter_path = sandbox.get_counter_path("disk.img");
    for (status, arguments, expected_message) in [
        (5, "import source disk.img $open $kdf", "exists already"),
        (5, "import source link --force $open $kdf", "is the source"),
        (4, &format!("import missing {new}"), "cannot open"),
        (1, &format!("import empty {new}"), "empty"),
        (1, &format!("import machine {new}"), "qcow2"),
        (1, &format!("import copy.img {new}"), "Sluicebox volume already"),
        (4, &format!("import source {new} --source-key-file key"), "not a LUKS"),
        (5, "export disk.img plain $open", "--force"),
        (5, "export disk.img disk.img --force $open", "is the source"),
        (1, "export disk.img /dev/stdout $open", "not a stream"),
        (5, &format!("export disk.img {counter_path} --force $open"), "in use"),
        (1, "export disk.img - $open", "nbdcopy"),
        (1, "export disk.img plain --force --region other $open", "no region"),
    ] {
        sandbox
            .assert_rejected(status, &format!("sluicebox {arguments}"))
            .assert_output_contains(expected_message);
    }
    sandbox
        .assert_rejected(1, &format!("ulimit -f 100; {EXPORT} --force"))
        .assert_output_contains("cannot write");
    assert!(
        sandbox.read_file("source") == generate_bytes(1, MIB)
            && sandbox.read_file("plain") == b"kept\n"
    );
    assert!(!sandbox.path("new.img").exists());
    sandbox.assert_no_temporary_files();
}
