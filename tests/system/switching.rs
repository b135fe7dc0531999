//! Cipher switches under load from fio.

use std::thread;
use std::time::Duration;

use serde_json::{Value, json};
use sluicebox_test_support::{FLAKE_SIZE, MIB, Sandbox};

#[test]
fn fio_verifies_its_writes_under_every_cipher_during_switches() {
    let job = "fio --name=verify --ioengine=nbd --uri=$uri --rw=randwrite --bsrange=512-64k \
        --size=4M --iodepth=16 --verify=crc32c --verify_fatal=1";
    let sandbox = Sandbox::with_volume("4M");
    let server = sandbox.start_server();
    let mut control = server.connect_control();
    let mut previous = json!("chacha20-poly1305");
    let ciphers = sandbox.run_successfully("sluicebox ciphers --json").parse_json();
    for (seed, cipher) in ciphers.as_array().unwrap().iter().map(|row| &row["name"]).enumerate() {
        let mut switch = |cipher: &Value, convert: &str| {
            let request = json!({
                "command": "switch", "cipher": cipher, "convert": convert, "experimental": true,
            });
            assert_eq!(&control.send_request(&request)["result"]["cipher"], cipher);
        };
        thread::scope(|scope| {
            let fio = scope.spawn(|| sandbox.run_successfully(&format!("{job} --randseed={seed}")));
            for convert in ["all", "reads", "none"].into_iter().cycle() {
                for cipher in [&previous, cipher] {
                    switch(cipher, convert);
                    thread::sleep(Duration::from_millis(10));
                }
                if fio.is_finished() {
                    break;
                }
            }
        });
        // All that fio wrote now passes through this cipher, and is checked again in the meantime.
        switch(cipher, "all");
        previous = cipher.clone();
        thread::scope(|scope| {
            scope.spawn(|| {
                sandbox.run_successfully(&format!("{job} --randseed={seed} --verify_only"))
            });
            let name = cipher.as_str().unwrap();
            sandbox.run_successfully(&format!(
                "sluicebox switch control.sock {name} --experimental --wait"
            ));
            assert_eq!(
                server.get_status()["flakes_by_cipher"],
                json!({name: 4 * MIB / FLAKE_SIZE})
            );
        });
    }
    assert_eq!(server.get_status()["integrity_errors"], 0);
    server.stop();
    sandbox.run_successfully(&format!(
        "sluicebox serve disk.img $open --run '{job} --randseed=16 --verify_only'"
    ));
    sandbox.run_successfully("sluicebox verify disk.img $open");
}
