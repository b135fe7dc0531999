//! Public keys from `age-keygen` and `ssh-keygen`, plugins, and region keys.

use age::secrecy::ExposeSecret;
use sluicebox_test_support::{FLAKE_SIZE, Sandbox, Terminal, generate_bytes, get_source_path};

const ADD: &str = "sluicebox key add disk.img $open";
const VERIFY: &str = "sluicebox verify disk.img";
/// A recipient of `age-plugin-token`.
const TOKEN: &str = "age1token1pzry9x8qlr0crf";

fn create_volume_and_identity() -> Sandbox {
    let sandbox = Sandbox::with_volume("8M");
    sandbox.run_successfully("age-keygen -o bob; age-keygen -y bob > bob.pub");
    sandbox
}

#[test]
fn age_and_ssh_keys_open_the_volume_until_they_are_removed() {
    let sandbox = create_volume_and_identity();
    let identity = age::pq::Identity::generate();
    sandbox.write_file("pq", identity.to_string().expose_secret().as_bytes());
    sandbox.write_file(
        "pq.pub",
        format!("\u{feff}# a comment\r\n{}\r\n", identity.to_public()).as_bytes(),
    );
    sandbox.run_successfully(
        "ssh-keygen -qt ed25519 -N '' -f ed; ssh-keygen -qt rsa -b 2048 -N '' -f rsa",
    );
    let names = ["bob", "pq", "ed", "rsa"];
    for name in names {
        sandbox.assert_rejected(2, &format!("{VERIFY} --identity {name}"));
        sandbox
            .run_successfully(&format!("{ADD} --recipient {name}.pub --label {name}"))
            .assert_output_contains("--uuid");
    }
    sandbox.assert_rejected(
        5,
        &format!(r#"{ADD} --recipient "$(cut -d ' ' -f 1,2 ed.pub) other comment""#),
    );
    sandbox.assert_rejected(5, &format!("{ADD} --recipient $(tr a-z A-Z < bob.pub)"));
    sandbox.run_successfully(r"sed -i 's/$/\r/' ed bob");
    names
        .iter()
        .for_each(|name| drop(sandbox.run_successfully(&format!("{VERIFY} --identity {name}"))));

    let server = sandbox.start_server_with("disk.img --identity ed");
    sandbox.run_successfully("sluicebox key remove disk.img first --identity bob");
    sandbox.run_successfully("sluicebox key remove disk.img --identity rsa");
    let listed = sandbox.list_keys("");
    let labels = listed["keyslots"].as_array().unwrap().iter().map(|keyslot| &keyslot["label"]);
    assert_eq!(Vec::from_iter(labels), ["bob", "pq", "ed"]);
    assert_eq!(listed["keyslots"][1]["recipient"], identity.to_public().to_string());
    server.stop();
    sandbox.assert_rejected(2, &format!("{VERIFY} --identity rsa"));
    assert!(!sandbox.run_successfully("sluicebox info disk.img --json").stdout.contains("age1"));
}

#[test]
fn an_encrypted_private_key_prompts_for_its_passphrase_once() {
    let sandbox = create_volume_and_identity();
    sandbox.run_successfully("ssh-keygen -qt ed25519 -a 1 -N sesame -f ed");
    let mut passphrase = age::scrypt::Recipient::new("sesame".into());
    passphrase.set_work_factor(4);
    let armored = age::encrypt_and_armor(&passphrase, &sandbox.read_file("bob")).unwrap();
    sandbox.write_file("bob", armored.as_bytes());
    sandbox.run_successfully(&format!("{ADD} --recipient bob.pub; {ADD} --recipient ed.pub"));
    for name in ["bob", "ed"] {
        let verify = format!("{VERIFY} --identity {name}");
        Terminal::spawn(&sandbox, &verify)
            .answer_prompt(": ", "barley")
            .answer_prompt(": ", "sesame")
            .assert_exit_status(0);
        sandbox
            .assert_rejected(2, &format!("{verify} --key-file key"))
            .assert_output_contains("private key");
    }
}

#[test]
fn an_invalid_recipient_is_rejected_and_no_private_key_is_printed() {
    let sandbox = create_volume_and_identity();
    sandbox.run_successfully("ssh-keygen -qt ecdsa -N '' -f ec; cat bob.pub bob.pub > two");
    for (recipient, expected_message) in [
        ("bob", "private key"),
        ("ec", "private key"),
        ("$(tail -1 bob)", "private key"),
        ("ec.pub", "kind of SSH key"),
        ("$(head -c 40 bob.pub)", "mistyped"),
        ("two", "several"),
        ("missing.pub", "neither"),
        (TOKEN, "age-plugin-token"),
    ] {
        let output = sandbox.assert_rejected(1, &format!("{ADD} --recipient {recipient}"));
        assert!(!output.assert_output_contains(expected_message).stderr.contains("SECRET"));
    }
    for (identity, expected_message) in
        [("bob.pub", "not a private key"), ("ec", "kind of SSH key")]
    {
        sandbox
            .assert_rejected(1, &format!("{VERIFY} --identity {identity}"))
            .assert_output_contains(expected_message);
    }
}

fn create_volume_and_plugin() -> Sandbox {
    let sandbox = create_volume_and_identity();
    let plugin = get_source_path("tests/system/age-plugin-token");
    std::os::unix::fs::symlink(plugin, sandbox.path("bin/age-plugin-token")).unwrap();
    sandbox
}

#[test]
fn a_rekey_runs_no_plugin_for_a_header_that_the_counter_does_not_confirm() {
    let sandbox = create_volume_and_plugin();
    sandbox.run_successfully(&format!(
        "{ADD} --recipient {TOKEN} --label token; cp disk.img old.img; rm ~/plugin.log
        sluicebox key remove disk.img token $open
        dd if=old.img of=disk.img bs=1M count=1 conv=notrunc status=none"
    ));
    sandbox.assert_rejected(6, "sluicebox rekey disk.img $open");
    sandbox.assert_rejected(7, "sluicebox rekey old.img $open");
    sandbox.run_on_host("other", || sandbox.assert_rejected(8, "sluicebox rekey old.img $open"));
    let rekey = "sluicebox rekey old.img --key-file key";
    let serve = "sluicebox serve old.img --key-file key --read-only --no-counter";
    sandbox
        .run_successfully(&format!("{serve} --run '! {rekey}' 2>&1"))
        .assert_output_contains("read-only");
    sandbox.run_successfully("test ! -e ~/plugin.log");
}

#[test]
fn the_holder_of_a_private_key_can_rekey() {
    let sandbox = create_volume_and_identity();
    sandbox.run_successfully(&format!("{ADD} --recipient bob.pub"));
    sandbox
        .run_successfully("sluicebox rekey disk.img --identity bob")
        .assert_output_contains("finished");
    sandbox.run_successfully(&format!("{VERIFY} --identity bob"));
}

#[test]
fn a_plugin_runs_only_for_its_identity_and_is_not_retried_after_a_wrong_pin() {
    let sandbox = create_volume_and_plugin();
    let identity = age::plugin::Identity::default_for_plugin("token").unwrap();
    sandbox.write_file("token", identity.to_string().as_bytes());
    sandbox.run_successfully(&format!(
        "{ADD} --recipient {TOKEN}; {ADD} --recipient bob.pub; rm ~/plugin.log"
    ));
    sandbox.run_successfully(&format!(
        "{VERIFY} --identity bob; {VERIFY} --key-file key; test ! -e ~/plugin.log"
    ));

    sandbox
        .assert_rejected(1, &format!("echo 0000 | {VERIFY} --identity token"))
        .assert_output_contains("wrong PIN");
    assert_eq!(sandbox.read_file("home/plugin.log"), b"--age-plugin=identity-v1\n");
    let mut terminal = Terminal::spawn(&sandbox, &format!("{VERIFY} --identity token"));
    assert!(!terminal.answer_prompt("PIN: ", "1234").assert_exit_status(0).contains("1234"));
}

#[test]
fn a_substituted_volume_made_with_only_the_public_key_is_rejected() {
    let sandbox = create_volume_and_identity();
    let added = sandbox.run_successfully(&format!("{ADD} --recipient bob.pub --json")).parse_json();
    let uuid = added["uuid"].as_str().unwrap();
    let as_bob = |command: &str| format!("sluicebox {command} disk.img --identity bob");
    sandbox.run_successfully(&as_bob(&format!("adopt --yes --uuid {uuid}")));
    sandbox.run_successfully(&as_bob(&format!("verify --no-counter --uuid {uuid}")));

    let counter_path = sandbox.get_counter_path("disk.img");
    sandbox.run_on_host("attacker", || {
        sandbox.run_successfully(
            "sluicebox format disk.img --key-file bob.pub --size 8M --force $kdf
            sluicebox key add disk.img --key-file bob.pub --recipient bob.pub",
        )
    });
    sandbox.assert_rejected(8, &as_bob("verify"));
    sandbox.assert_rejected(7, &as_bob(&format!("verify --counter {counter_path}")));
    sandbox.assert_rejected(1, &as_bob("verify --no-counter")).assert_output_contains("--uuid");
    sandbox
        .assert_rejected(1, &as_bob("adopt"))
        .assert_output_contains("anyone who knows your public key");
    sandbox.assert_rejected(4, &as_bob(&format!("adopt --yes --uuid {uuid}")));

    for (offset, byte) in (16..).zip(uuid::Uuid::parse_str(uuid).unwrap().into_bytes()) {
        sandbox.write_image_with_header_byte(&sandbox.read_file("disk.img"), offset, byte);
    }
    sandbox.run_successfully("sluicebox info disk.img").assert_output_contains(uuid);
    for command in ["verify", "verify --no-counter", "adopt --yes"] {
        sandbox
            .assert_rejected(6, &as_bob(&format!("{command} --uuid {uuid}")))
            .assert_output_contains("signature");
    }
}

#[test]
fn a_region_key_opens_only_its_region_on_another_host() {
    let sandbox = create_volume_and_identity();
    sandbox.run_successfully("sluicebox region add disk.img flat --size 2M $open");
    sandbox.run_session(|client| client.write(0, &generate_bytes(1, FLAKE_SIZE)).unwrap());
    sandbox
        .run_successfully(&format!("{ADD} --recipient bob.pub --region FLAT"))
        .assert_output_contains("only flat");
    sandbox
        .assert_rejected(1, "sluicebox key remove disk.img $open")
        .assert_output_contains("last key");

    let as_bob = "disk.img --identity bob";
    sandbox.run_on_host("bob", || {
        sandbox.run_successfully(&format!("sluicebox adopt {as_bob} --yes"));
        for command in ["key add --recovery", "key remove", "erase --yes", "adopt --as-new --yes"] {
            sandbox
                .assert_rejected(1, &format!("sluicebox {command} {as_bob}"))
                .assert_output_contains("only one region");
        }
        let server = sandbox.start_server_with(as_bob);
        server.connect().write(0, &generate_bytes(2, FLAKE_SIZE)).unwrap();
        assert!(!sandbox.run_successfully(r#"nbdinfo --list "$uri""#).stdout.contains("main"));
        sandbox.assert_exit_status(1, "nbdinfo 'nbd+unix:///main?socket=nbd.sock'");
        sandbox
            .assert_exit_status(1, "sluicebox switch disk.img chacha20-poly1305")
            .assert_output_contains("only one region");
        sandbox
            .assert_exit_status(1, "sluicebox backup disk.img copy.img")
            .assert_output_contains("only one region");
        sandbox.run_successfully("sluicebox verify disk.img");
        server.stop();
    });

    let server = sandbox.start_server();
    for (region, seed) in [("main", 1), ("flat", 2)] {
        assert!(
            server.connect_to_export(region).read(0, FLAKE_SIZE).unwrap()
                == generate_bytes(seed, FLAKE_SIZE)
        );
    }
    sandbox
        .assert_exit_status(1, "sluicebox key add disk.img --recovery --identity bob")
        .assert_output_contains("only one region");
}
