//! How `info`, `import`, `serve`, `format`, `erase` and `backup` identify the format of a file.

use sluicebox_test_support::{LUKS_VOLUME, MIB, Sandbox, generate_bytes};

const IMPORT: &str = "sluicebox import source disk.img --force $open $kdf";
/// Succeeds if `disk.img` holds the bytes of `source`, padded to a whole sector.
const COMPARE: &str = "sluicebox export disk.img plain --force $open
    cmp --bytes $(stat --format %s source) source plain";

/// Scripts that write another format over the start of `source`, and the name of that format.
const REFORMATS: [(&str, &str); 6] = [
    ("mkswap other; dd if=other of=source bs=4096 count=1 conv=notrunc", "swap"),
    ("mkfs.ext4 -q other; dd if=other of=source bs=4096 count=1 conv=notrunc", "ext4"),
    ("mkfs.exfat other; dd if=other of=source bs=4096 count=1 conv=notrunc", "exFAT"),
    (
        "dd if=/dev/zero of=source bs=2048 count=1 conv=notrunc
        printf 'LABELONE%16sLVM2 001' '' | dd of=source bs=1 seek=512 conv=notrunc",
        "LVM",
    ),
    // These two preserve the magic number at offset 0 as boot code.
    ("mkswap other; dd if=other of=source bs=1024 skip=1 seek=1 count=3 conv=notrunc", "swap"),
    (
        r"{ head -c 64 /dev/zero; printf '\x55\xaa'; } | dd of=source bs=1 seek=446 conv=notrunc",
        "MBR",
    ),
];

fn reformat(sandbox: &Sandbox, original: &str, script: &str) {
    sandbox.run_successfully(&format!(
        "cp {original} source; rm -f other; truncate --size 8M other; {script}"
    ));
}

#[test]
fn a_stale_luks2_header_does_not_identify_a_reformatted_disk() {
    let sandbox = Sandbox::new();
    sandbox.format_luks(MIB, "--type luks2");
    for (script, name) in REFORMATS {
        reformat(&sandbox, "luks.img", script);
        let before = sandbox.read_file("source");
        for command in [
            "serve source --luks --key-file key --run true",
            "serve luks.img --luks --header source --key-file key --run true",
            "import source new.img --source-key-file key $open $kdf",
        ] {
            sandbox
                .assert_exit_status(4, &format!("sluicebox {command}"))
                .assert_output_contains("not a LUKS")
                .assert_output_contains(name);
        }
        for command in ["info source", "verify source $open"] {
            let output = sandbox.assert_exit_status(4, &format!("sluicebox {command}"));
            assert!(!output.assert_output_contains(name).stderr.contains("LUKS"));
        }
        sandbox
            .assert_exit_status(5, "sluicebox format source --size 8M $open $kdf")
            .assert_output_contains(name);
        sandbox.run_successfully(&format!("{IMPORT}; {COMPARE}"));
        assert!(sandbox.read_file("source") == before);
    }
}

#[test]
fn a_stale_sluicebox_header_does_not_identify_a_reformatted_disk() {
    let sandbox = Sandbox::with_volume("1M");
    sandbox.run_successfully("sluicebox backup disk.img disk.bak $open");
    for (script, name) in [REFORMATS[0], REFORMATS[3], REFORMATS[5]] {
        reformat(&sandbox, "disk.bak", script);
        sandbox
            .assert_exit_status(5, "sluicebox backup disk.img source $open")
            .assert_output_contains(name);
        reformat(&sandbox, "disk.img", script);
        sandbox.run_successfully("cp source before");
        for command in ["info source", "serve source $open --run true", "erase source --yes $open"]
        {
            sandbox
                .assert_exit_status(4, &format!("sluicebox {command}"))
                .assert_output_contains(name);
        }
        sandbox.run_successfully("cmp source before");
    }
    sandbox.run_successfully(&format!("{IMPORT}; {COMPARE}"));
}

#[test]
fn a_volume_opens_when_its_first_block_is_zeros_or_random() {
    let sandbox = Sandbox::with_volume("1M");
    sandbox.format_luks(MIB, "--type luks2");
    for (image, arguments) in [("disk.img", "disk.img $open"), ("luks.img", LUKS_VOLUME)] {
        sandbox.run_session_with(arguments, |disk| disk.write_and_flush(0, b"data"));
        for block in [vec![0; 4096], generate_bytes(1, 4096)] {
            sandbox.write_file("block", &block);
            sandbox.run_successfully(&format!(
                "dd if=block of={image} conv=notrunc; sluicebox info {image}"
            ));
            sandbox.run_session_with(arguments, |disk| disk.assert_contents(0, b"data"));
        }
    }
}

#[test]
fn a_container_format_is_rejected_by_name_unless_raw_is_given() {
    let sandbox = Sandbox::new();
    sandbox.run_successfully("truncate --size 2M raw; mkfs.ext4 -q raw");
    let convert = |format: &str| format!("qemu-img convert -f raw -O {format} raw source");
    let write_magic = |magic: &str| format!("{{ printf '{magic}'; cat raw; }} >source");
    for (script, name) in [
        ("xz <raw >source".to_owned(), "xz -dc"),
        ("xz --format=lzma <raw >source".to_owned(), "LZMA"),
        ("zstd <raw >source".to_owned(), "zstd -dc"),
        ("gzip <raw >source".to_owned(), "gzip -dc"),
        ("tar --create --file source raw".to_owned(), "tar"),
        ("tar --create --format=v7 --file source raw".to_owned(), "tar"),
        ("busybox bzip2 <raw >source".to_owned(), "bzip2"),
        (write_magic(r"\x04\x22\x4d\x18"), "lz4"),
        (write_magic(r"PK\x03\x04"), "zip"),
        (write_magic(r"7z\xbc\xaf\x27\x1c"), "7z"),
        (write_magic(r"\x3a\xff\x26\xed"), "Android sparse"),
        (convert("qcow"), "--format=qcow "),
        (convert("qcow2"), "--format=qcow2"),
        (convert("qed"), "QED"),
        (convert("vmdk"), "VMDK image"),
        (convert("vmdk -o subformat=streamOptimized"), "VMDK image"),
        (convert("vmdk -o subformat=monolithicFlat"), "VMDK descriptor"),
        (convert("vdi"), "VDI"),
        (convert("vhdx"), "VHDX"),
        (convert("vpc"), "dynamic VHD"),
        (convert("parallels"), "Parallels"),
        (convert("vpc -o subformat=fixed"), "fixed VHD"),
    ] {
        sandbox.run_successfully(&format!("rm -f source; {script}"));
        sandbox
            .assert_rejected(1, IMPORT)
            .assert_output_contains(name)
            .assert_output_contains("--raw");
        sandbox.assert_exit_status(4, "sluicebox info source").assert_output_contains(name);
        sandbox
            .assert_exit_status(4, "sluicebox serve source --luks --key-file key --run true")
            .assert_output_contains(name);
    }
    sandbox.run_successfully(&format!("{IMPORT} --raw; {COMPARE}"));

    sandbox.format_luks(MIB, "");
    sandbox
        .assert_rejected(4, &format!("{IMPORT} --header luks.img --source-key-file key"))
        .assert_output_contains("VHD");
}

#[test]
fn an_embedded_signature_does_not_identify_a_raw_disk() {
    let sandbox = Sandbox::with_volume("1M");
    sandbox.format_luks(MIB, "--type luks2");
    sandbox.run_successfully(
        "mv disk.img volume.img
        qemu-img create -q -f vpc -o subformat=fixed fixed.vhd 1M
        qemu-img create -q -f vpc dynamic.vhd 1M
        qemu-img create -q -f vmdk -o subformat=monolithicFlat flat.vmdk 1M
        tar --create --file archive.tar key",
    );
    for (offset, file) in [
        (512, "archive.tar"),
        (512, "flat.vmdk"),
        (4096, "fixed.vhd"),
        (4096, "dynamic.vhd"),
        (16 << 10, "luks.img"),
        (512 << 10, "volume.img"),
    ] {
        sandbox.run_successfully(&format!("head -c {offset} /dev/zero | cat - {file} >source"));
        sandbox.run_successfully(&format!("{IMPORT}; {COMPARE}"));
    }
}

#[test]
fn format_names_the_contents_that_it_refuses_to_overwrite() {
    let sandbox = Sandbox::with_volume("1M");
    sandbox.format_luks(MIB, "");
    sandbox.run_successfully("gzip <key >key.gz");
    for (path, contents) in [
        ("disk.img", "a Sluicebox volume"),
        ("luks.img", "a LUKS volume"),
        ("key.gz", "a gzip file"),
        ("key", "unknown format"),
    ] {
        sandbox
            .assert_rejected(5, &format!("sluicebox format {path} --size 1M $open $kdf"))
            .assert_output_contains(contents);
    }
}
