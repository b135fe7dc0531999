//! `format` and `info`.

use sluicebox_test_support::{MIB, Sandbox};

#[test]
fn info_describes_a_new_volume_without_a_key() {
    let sandbox = Sandbox::new();
    let format = "sluicebox format disk.img --size 8M --cipher ChaCha20-Poly1305 $open $kdf";
    let created = sandbox.run_successfully(format);
    created.assert_output_contains(
        sandbox.path(&sandbox.get_counter_path("disk.img")).to_str().unwrap(),
    );
    let info = sandbox.assert_files_unchanged(0, "sluicebox info disk.img --json").parse_json();
    assert_eq!(info["size"], 8 * MIB);
    assert_eq!(info["cipher"], "chacha20-poly1305");
    let uuid = info["uuid"].as_str().unwrap();
    sandbox
        .run_successfully("sluicebox info disk.img")
        .assert_output_contains(uuid)
        .assert_output_contains("chacha20-poly1305");
}

#[test]
fn new_files_are_private_regardless_of_the_umask() {
    let sandbox = Sandbox::new();
    sandbox.run_successfully("umask 0; sluicebox format disk.img --size 8M $open $kdf");
    let modes =
        sandbox.run_successfully("stat -c %a disk.img state/sluicebox state/sluicebox/*.rpmb");
    assert_eq!(modes.stdout, "600\n700\n600\n");
}

#[test]
fn size_options_accept_common_suffixes() {
    for (size_option, mebibytes) in [
        ("1g", 1024),
        ("1GiB", 1024),
        ("1GB", 1024),
        ("'64 MiB'", 64),
        ("1.5T", 1536 * 1024),
        ("8192k", 8),
        ("8388608", 8),
    ] {
        let sandbox = Sandbox::with_volume(size_option);
        let info = sandbox.run_successfully("sluicebox info disk.img --json").parse_json();
        assert_eq!(info["size"], mebibytes * MIB, "{size_option}");
    }
}

#[test]
fn a_rejected_format_creates_no_files() {
    let sandbox = Sandbox::new();
    let before = sandbox.run_successfully("find . -type f").stdout;
    for (arguments, expected_message) in [
        ("$kdf", "--size"),
        ("$kdf --size 0", "size"),
        ("$kdf --size=-1G", "size"),
        ("$kdf --size lots", "lots"),
        ("$kdf --size 99999999999T", "size"),
        ("$kdf --size 8M --cipher rot13", "chacha20-poly1305"),
        ("--size 8M --kdf-memory 8M --kdf-iterations 0", "iteration"),
    ] {
        let script = format!("sluicebox format disk.img $open {arguments}");
        sandbox.assert_rejected(1, &script).assert_output_contains(expected_message);
    }
    let script = "sluicebox format disk.img --size 8M $kdf --key-file key --counter key/counter";
    sandbox.assert_rejected(4, script).assert_output_contains("key/counter");
    assert_eq!(sandbox.run_successfully("find . -type f").stdout, before);
}

#[test]
fn overwriting_a_file_with_nonzero_data_requires_force() {
    let sandbox = Sandbox::new();
    let format = "sluicebox format disk.img --size 8M $open $kdf";
    for contents in [b"notes".to_vec(), [vec![0; 5 * MIB], vec![1]].concat()] {
        sandbox.write_file("disk.img", &contents);
        sandbox.assert_rejected(5, format).assert_output_contains("--force");
    }
    sandbox.run_successfully(&format!("{format} --force"));
    sandbox.run_session(|disk| {
        disk.assert_contents(0, &vec![0; 8 * MIB]);
        disk.write_and_flush(0, b"data");
    });

    sandbox.assert_rejected(5, format).assert_output_contains("--force");
    sandbox.run_successfully(&format!("{format} --force"));
    sandbox.run_session(|disk| disk.assert_contents(0, &[0; 4]));
}

#[test]
fn format_rejects_the_counter_of_another_volume() {
    let sandbox = Sandbox::with_volume("8M");
    let counter_path = sandbox.get_counter_path("disk.img");
    let format =
        format!("sluicebox format other.img --size 8M $open $kdf --counter {counter_path}");
    sandbox.assert_rejected(5, &format);
    assert!(!sandbox.path("other.img").exists());
}

#[test]
fn force_does_not_overwrite_a_served_volume() {
    let sandbox = Sandbox::with_volume("8M");
    let counter_path = sandbox.get_counter_path("disk.img");
    sandbox.run_session(|disk| {
        disk.write_and_flush(0, b"in use");
        for target in ["disk.img", &format!("other.img --counter {counter_path}")] {
            sandbox.assert_rejected(
                5,
                &format!("sluicebox format {target} --size 8M --force $open $kdf"),
            );
        }
    });
    sandbox.run_session(|disk| disk.assert_contents(0, b"in use"));
}

#[test]
fn a_named_counter_replaces_the_default_counter() {
    let sandbox = Sandbox::new();
    let volume = "disk.img $open --counter 'counters/mon compteur'";
    let created =
        sandbox.run_successfully(&format!("umask 0; sluicebox format {volume} --size 8M $kdf"));
    created.assert_output_contains(sandbox.path("counters/mon compteur").to_str().unwrap());
    assert_eq!(sandbox.run_successfully("stat -c %a counters/*").stdout, "600\n");
    sandbox.run_successfully("cp disk.img old.img");
    sandbox.run_session_with(volume, |disk| disk.write_and_flush(0, b"data"));
    assert!(sandbox.read_counters().is_empty());

    sandbox.assert_rejected(8, "sluicebox verify disk.img $open");
    sandbox.run_successfully("cp old.img disk.img");
    sandbox.assert_rejected(7, &format!("sluicebox verify {volume}"));
    sandbox.run_successfully(&format!("sluicebox format {volume} --size 8M $kdf --force"));
    sandbox.run_session_with(volume, |disk| disk.assert_contents(0, &[0; 4]));
}

#[test]
fn the_default_counter_is_found_by_uuid_in_the_state_directory() {
    let sandbox = Sandbox::new();
    for _ in 0..2 {
        // The second time, the counter of a deleted image at this path is still there.
        let created =
            sandbox.run_successfully("sluicebox format disk.img --size 8M --key-file key $kdf");
        let info = sandbox.run_successfully("sluicebox info disk.img --json").parse_json();
        let counter = format!("state/sluicebox/{}.rpmb", info["uuid"].as_str().unwrap());
        created.assert_output_contains(&counter);
        assert!(sandbox.path(&counter).is_file());
        sandbox.run_successfully("mv disk.img moved.img");
        sandbox
            .run_successfully("sluicebox serve moved.img --key-file key --run true; rm moved.img");
    }
}

#[test]
fn both_default_ciphers_round_trip_and_store_no_plaintext() {
    let phrase = b"attack at dawn! ";
    let plaintext = phrase.repeat(2 * MIB / phrase.len());
    for cipher in ["chacha20-poly1305", "aegis-256x"] {
        let sandbox = Sandbox::new();
        sandbox.run_successfully(&format!(
            "sluicebox format disk.img --size 8M --cipher {cipher} $open $kdf"
        ));
        sandbox.run_session(|disk| {
            assert_eq!(disk.size, 8 * MIB);
            disk.write_and_flush(1000, &plaintext);
            disk.write_and_flush(1000, &plaintext[..5000]);
        });
        sandbox.run_session(|disk| disk.assert_contents(1000, &plaintext));
        sandbox.assert_exit_status(1, "grep -qaF 'attack at dawn' disk.img state/sluicebox/*.rpmb");
    }
}
