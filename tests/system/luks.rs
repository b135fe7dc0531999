//! LUKS volumes created by cryptsetup. `guest.rs` compares them with dm-crypt.

use std::thread;

use serde_json::json;
use sluicebox_test_support::{LUKS_FAST_KDF, LUKS_VOLUME, MIB, Sandbox, generate_bytes};

const ARGON2: &str = "--pbkdf-memory 64 --pbkdf-force-iterations 4";
const ESSIV: &str = "--cipher aes-cbc-essiv:sha256";
const QEMU_IMAGE_OPTIONS: &str = "--object secret,id=key,file=key --image-opts driver=luks,key-secret=key,file.filename=luks.img";

fn create_luks_volume(options: &str) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.format_luks(MIB, options);
    sandbox
}

/// Asserts that `serve` with `arguments` exits with `status`, prints `expected_message` and does not
/// change `luks.img`.
#[track_caller]
fn assert_serve_rejected(sandbox: &Sandbox, status: i32, arguments: &str, expected_message: &str) {
    let before = sandbox.read_file("luks.img");
    sandbox
        .assert_exit_status(status, &format!("sluicebox serve {arguments} --run true"))
        .assert_output_contains(expected_message);
    assert!(sandbox.read_file("luks.img") == before);
}

#[test]
fn luks1_matches_qemu_for_each_cipher_and_hash() {
    let sandbox = Sandbox::new();
    let (reference, update) = (generate_bytes(1, MIB), generate_bytes(2, MIB / 2));
    sandbox.write_file("reference.raw", &reference);
    for options in [
        "--key-size 256 --hash sha1",
        "--key-size 512 --hash sha256",
        "--key-size 512 --hash sha512",
        &format!("{ESSIV} --key-size 128 --hash sha512"),
        &format!("{ESSIV} --key-size 256 --hash sha1"),
    ] {
        sandbox.format_luks(MIB, &format!("--type luks1 {options}"));
        let target = QEMU_IMAGE_OPTIONS.replace("--image-opts", "--target-image-opts");
        sandbox.run_successfully(&format!("qemu-img convert -n -f raw reference.raw {target}"));
        let header = sandbox.read_file("luks.img")[..2 * MIB].to_vec();
        sandbox.run_session_with(LUKS_VOLUME, |disk| {
            assert_eq!(disk.size, MIB);
            disk.assert_contents(0, &reference);
            disk.write_and_flush(1001, &update);
        });
        sandbox.run_successfully(&format!("qemu-img convert {QEMU_IMAGE_OPTIONS} actual.raw"));
        let expected = [&reference[..1001], &update, &reference[1001 + update.len()..]].concat();
        assert!(sandbox.read_file("actual.raw") == expected, "{options}");
        assert!(sandbox.read_file("luks.img").starts_with(&header));
    }
}

/// `cryptsetup reencrypt` encrypts without the kernel. Writing the same plaintext must give the same bytes.
#[test]
fn luks2_matches_cryptsetup_for_each_cipher_and_sector_size() {
    let (sandbox, plaintext) = (Sandbox::new(), generate_bytes(1, MIB));
    for cipher in ["--key-size 256", "--key-size 512", &format!("{ESSIV} --key-size 256")] {
        for sector_size in [512, 1024, 2048, 4096] {
            sandbox.write_file("luks.img", &plaintext);
            sandbox.run_successfully(&format!(
                "rm -f header
                cryptsetup reencrypt --encrypt --force-offline-reencrypt luks.img --header header \
                    --key-file key {LUKS_FAST_KDF} --luks2-keyslots-size 2M {cipher} --sector-size {sector_size}"
            ));
            let reference = sandbox.read_file("luks.img");
            sandbox.run_session_with(&format!("{LUKS_VOLUME} --header header"), |disk| {
                disk.assert_contents(0, &plaintext);
                disk.write_and_flush(0, &vec![0; MIB]);
                disk.write_and_flush(0, &plaintext[..777]);
                disk.write_and_flush(777, &plaintext[777..]);
            });
            assert!(
                reference != plaintext && sandbox.read_file("luks.img") == reference,
                "{cipher} {sector_size}"
            );
        }
    }
}

#[test]
fn every_kind_of_luks2_keyslot_opens_with_its_key_and_no_other() {
    let sandbox = Sandbox::new();
    sandbox.write_file("wrong", b"another key");
    for (options, kdf) in [
        ("--hash sha1", "pbkdf2"),
        ("--hash sha512 --key-size 256 --luks2-metadata-size 64k", "pbkdf2"),
        ("--keyslot-cipher aes-cbc-essiv:sha256 --keyslot-key-size 192", "pbkdf2"),
        (&format!("--pbkdf argon2i {ARGON2} --hash sha1 --key-slot 31"), "argon2i"),
        (&format!("--pbkdf argon2id {ARGON2} --pbkdf-parallel 1 {ESSIV}"), "argon2id"),
        (&format!("--pbkdf argon2id {ARGON2} --hash sha512"), "argon2id"),
    ] {
        sandbox.format_luks(MIB, &format!("--label 'my dísk' {options}"));
        let info = sandbox.run_successfully("sluicebox info luks.img --json").parse_json();
        let uuid = sandbox.run_successfully("cryptsetup luksUUID luks.img").stdout;
        assert_eq!(
            json!([info["uuid"], info["label"], info["size"], info["keyslots"][0]["kdf"]]),
            json!([uuid.trim(), "my dísk", MIB, kdf])
        );
        sandbox.run_successfully(&format!(
            "sluicebox serve {LUKS_VOLUME} --uuid {} --run true",
            uuid.trim()
        ));
        assert_serve_rejected(&sandbox, 2, "luks.img --luks --key-file wrong", "no keyslot opens");
    }
}

#[test]
fn an_unusable_keyslot_does_not_prevent_opening_the_others() {
    let sandbox =
        create_luks_volume("--pbkdf argon2id --pbkdf-memory 262144 --pbkdf-force-iterations 4");
    sandbox.run_successfully(&format!(
        "printf second >second; printf third >third; printf unbound >unbound
        add() {{ cryptsetup luksAddKey luks.img {LUKS_FAST_KDF} \"$@\"; }}
        add --key-file key second
        add --key-file second --key-slot 5 --hash ripemd160 third
        add --unbound --key-size 512 unbound"
    ));
    let build_limited_script = |key| {
        format!("ulimit -d 230000; sluicebox serve luks.img --luks --key-file {key} --run true")
    };
    sandbox
        .assert_exit_status(3, &build_limited_script("key"))
        .assert_output_contains("needs 256 MiB");
    sandbox.run_successfully(&build_limited_script("second"));
    sandbox.run_successfully("cryptsetup luksKillSlot luks.img 0 --batch-mode --disable-locks");
    assert_serve_rejected(&sandbox, 2, "luks.img --luks --key-file third", "ripemd160");
    assert_serve_rejected(&sandbox, 2, "luks.img --luks --key-file unbound", "no keyslot opens");
    sandbox.run_successfully("echo second | sluicebox serve luks.img --luks --run true");
}

#[test]
fn a_corrupted_primary_header_falls_back_to_the_secondary_and_is_not_rewritten() {
    for metadata_size in [16 << 10, 256 << 10] {
        let sandbox = create_luks_volume(&format!("--luks2-metadata-size {metadata_size}"));
        sandbox.run_session_with(LUKS_VOLUME, |disk| disk.write_and_flush(0, b"kept"));
        for corrupted_offset in [4200, 0] {
            sandbox.flip_byte("luks.img", corrupted_offset);
            let before = sandbox.read_file("luks.img");
            sandbox.run_session_with(LUKS_VOLUME, |disk| disk.assert_contents(0, b"kept"));
            sandbox
                .run_successfully("sluicebox info luks.img")
                .assert_output_contains("two copies, the first is");
            assert!(sandbox.read_file("luks.img") == before);
        }
        sandbox.flip_byte("luks.img", metadata_size + 4200);
        assert_serve_rejected(&sandbox, 6, LUKS_VOLUME, "checksum");
    }
}

#[test]
fn an_unsupported_feature_is_rejected_by_name() {
    let sandbox = Sandbox::new();
    for (options, name) in [
        ("--type luks2 --cipher aes-cbc-plain64", "aes-cbc-plain64"),
        ("--type luks2 --hash ripemd160", "ripemd160"),
        ("--type luks1 --cipher aes-cbc-plain64", "aes-cbc-plain64"),
        ("--type luks1 --hash ripemd160", "ripemd160"),
    ] {
        sandbox.format_luks(MIB, options);
        assert_serve_rejected(&sandbox, 4, LUKS_VOLUME, name);
    }
    sandbox.run_successfully("printf cipher_null | dd of=luks.img bs=1 seek=8 conv=notrunc");
    assert_serve_rejected(&sandbox, 4, LUKS_VOLUME, "null cipher");
    sandbox.format_luks(MIB, "");
    sandbox.run_successfully(&format!(
        "cryptsetup reencrypt --init-only --force-offline-reencrypt luks.img --key-file key {LUKS_FAST_KDF}"
    ));
    assert_serve_rejected(&sandbox, 4, LUKS_VOLUME, "re-encryption");
}

#[test]
fn the_luks_option_must_match_the_volume_format() {
    let sandbox = create_luks_volume("");
    sandbox.run_successfully("sluicebox format disk.img --size 8M $open $kdf");
    assert_serve_rejected(&sandbox, 4, "luks.img $open", "--luks");
    assert_serve_rejected(&sandbox, 4, "luks.img --create 8M $open", "--luks");
    assert_serve_rejected(&sandbox, 1, "luks.img --luks $open --counter counter", "--counter");
    assert_serve_rejected(&sandbox, 1, "luks.img --header luks.img $open", "--luks");
    let other = "--uuid 11111111-1111-1111-1111-111111111111";
    assert_serve_rejected(&sandbox, 4, &format!("{LUKS_VOLUME} {other}"), "this is volume");
    sandbox
        .assert_rejected(4, "sluicebox serve disk.img --luks --key-file key")
        .assert_output_contains("not a LUKS");
}

#[test]
fn a_detached_header_serves_its_data_and_never_another_volume() {
    for version in ["luks1", "luks2"] {
        let sandbox = create_luks_volume(&format!("--type {version}"));
        sandbox.run_successfully(&format!(
            "sluicebox format disk.img --size 8M $open $kdf
            cryptsetup luksHeaderBackup luks.img --header-backup-file backup --disable-locks
            truncate --size 1M data
            cryptsetup luksFormat data key --header header --type {version} {LUKS_FAST_KDF}"
        ));
        let get_detached_arguments =
            |image| format!("{image} --luks --header header --key-file key");
        sandbox.run_session_with(&get_detached_arguments("data"), |disk| {
            disk.write_and_flush(0, b"first")
        });
        sandbox.run_session_with(&get_detached_arguments("data"), |disk| {
            disk.assert_contents(0, b"first")
        });
        sandbox
            .run_successfully("sluicebox info data --header header")
            .assert_output_contains("1048576 bytes");
        sandbox
            .run_successfully("sluicebox info header")
            .assert_output_contains("the data is not here");
        assert_serve_rejected(&sandbox, 4, "header --luks --key-file key", "detached");
        for image in ["luks.img", "disk.img", "header"] {
            assert_serve_rejected(
                &sandbox,
                4,
                &get_detached_arguments(image),
                "a header of its own",
            );
        }

        sandbox.run_session_with(LUKS_VOLUME, |disk| disk.write_and_flush(0, b"second"));
        let restored = format!("{LUKS_VOLUME} --header backup");
        sandbox.run_session_with(&restored, |disk| disk.assert_contents(0, b"second"));
        sandbox.run_successfully("dd if=/dev/zero of=luks.img bs=1M count=1 conv=notrunc");
        sandbox.run_session_with(&restored, |disk| disk.assert_contents(0, b"second"));
    }
}

#[test]
fn concurrent_single_byte_writes_to_one_sector_are_all_applied() {
    const CLIENT_COUNT: usize = 4;
    let (sandbox, expected) =
        (create_luks_volume(&format!("--sector-size 4096 {ESSIV}")), generate_bytes(1, 4096));
    let server = sandbox.start_server_with(LUKS_VOLUME);
    thread::scope(|scope| {
        for first in 0..CLIENT_COUNT {
            let (mut disk, bytes) = (server.connect(), expected.iter().enumerate());
            scope.spawn(move || {
                let assigned_bytes = bytes.skip(first).step_by(CLIENT_COUNT);
                assigned_bytes.for_each(|(offset, byte)| disk.write(offset, &[*byte]).unwrap());
            });
        }
    });
    server.stop();
    sandbox.run_session_with(LUKS_VOLUME, |disk| disk.assert_contents(0, &expected));
}

#[test]
fn a_luks_server_warns_of_missing_protection_and_rejects_unsupported_commands() {
    const WARNING: &str = "no integrity or rollback protection";
    let sandbox = create_luks_volume("--sector-size 1024");
    let server = sandbox.start_server_with(LUKS_VOLUME);
    assert!(server.read_log().contains(WARNING) && server.read_stdout().contains("1024"));
    for command in ["status luks.img", "status", "status luks.img --json", "info luks.img"] {
        sandbox.run_successfully(&format!("sluicebox {command}")).assert_output_contains(WARNING);
    }
    let status = server.get_status();
    assert_eq!(
        json!([status["size"], status["cipher"], status["counter"], status["luks"]["version"]]),
        json!([MIB, "aes-xts-plain64", null, 2])
    );
    for command in ["verify luks.img", "switch luks.img auto", "region remove luks.img main --yes"]
    {
        sandbox
            .assert_exit_status(1, &format!("sluicebox {command}"))
            .assert_output_contains("only a Sluicebox volume");
    }
    assert_serve_rejected(&sandbox, 5, LUKS_VOLUME, "in use");

    let export = &sandbox.run_successfully("nbdinfo --json $uri").parse_json()["exports"][0];
    let capabilities =
        ["trim", "fast_zero", "zero", "fua"].map(|name| &export[format!("can_{name}")]);
    assert_eq!(json!(capabilities), json!([false, false, true, true]));
    let commands = "-c 'write -P 7 0 1M' -c 'write -z -u 3 600000' -c 'read -P 0 3 600000'";
    sandbox.run_successfully(&format!("qemu-io -f raw {commands} -c 'read -P 7 600003 9000' $uri"));
    sandbox.run_successfully("sluicebox detach luks.img");
    server.wait_for_clean_exit();

    let read_only = format!("{LUKS_VOLUME} --read-only");
    sandbox.run_session_with(&read_only, |disk| assert!(disk.write(0, b"new").is_err()));
}
