//! Runs each script of `tests/guest/scenarios` under a real Linux kernel, in an emulated machine.

use sluicebox_test_support::{
    Guest, LUKS_VOLUME, MIB, generate_bytes, get_source_path, quote_path,
};

fn run_scenario(name: &str) {
    Guest::new().boot(name, "");
}

#[test]
fn files_on_f2fs_survive_switches_a_restart_and_a_kill() {
    run_scenario("f2fs");
}

#[test]
fn files_on_ext4_survive_a_restart_and_fstrim_frees_space() {
    run_scenario("ext4");
}

#[test]
fn attach_creates_a_device_and_detach_requires_it_to_be_unmounted() {
    run_scenario("attach");
}

#[test]
fn a_mounted_device_grows_and_is_backed_up_to_a_block_device() {
    run_scenario("grow");
}

#[test]
fn heavy_writes_with_little_memory_do_not_deadlock() {
    Guest::new().boot("low-memory", "mem=256M");
}

#[test]
fn a_block_device_works_as_the_image() {
    run_scenario("block-device");
}

#[test]
fn import_and_export_work_on_block_devices() {
    run_scenario("transfer");
}

#[test]
fn dm_crypt_and_sluicebox_read_each_others_luks_writes() {
    let (guest, plaintext) = (Guest::new(), generate_bytes(1, MIB));
    guest.sandbox.write_file("shared/plain", &plaintext);
    for (name, options) in [
        ("xts1", "--type luks1 --key-size 256 --hash sha1"),
        ("essiv1", "--type luks1 --cipher aes-cbc-essiv:sha256 --key-size 128"),
        (
            "xts2",
            "--sector-size 4096 --pbkdf argon2id --pbkdf-memory 64 --pbkdf-force-iterations 4",
        ),
        ("essiv2", "--sector-size 2048 --cipher aes-cbc-essiv:sha256 --hash sha512"),
    ] {
        guest.sandbox.format_luks(MIB, options);
        guest.sandbox.run_session_with(LUKS_VOLUME, |disk| disk.write_and_flush(0, &plaintext));
        guest.sandbox.run_successfully(&format!("mv luks.img shared/{name}.luks"));
    }
    guest.boot("luks", "");
}

#[test]
fn a_mount_survives_a_remote_storage_crash_and_the_kernel_connects_with_tls() {
    let guest = Guest::new();
    guest.sandbox.create_certificates("shared/pki");
    guest.boot("remote", "");
}

#[test]
fn a_full_host_fails_writes_with_enospc_until_space_is_freed() {
    run_scenario("full-host");
}

#[test]
fn a_host_without_fallocate_works() {
    run_scenario("no-fallocate");
}

#[test]
fn argon2_over_a_cgroup_limit_fails_without_an_oom_kill() {
    run_scenario("memory-limit");
}

#[test]
fn the_default_counter_is_found_with_and_without_sudo() {
    run_scenario("default-counter");
}

#[test]
fn at_shutdown_the_server_stops_after_the_unmount() {
    let guest = Guest::new();
    guest.boot("shutdown", "JOB_IS_INIT=1");
    guest.boot("after-shutdown", "");
}

#[test]
fn at_shutdown_the_network_stops_after_the_servers_that_use_it() {
    let guest = Guest::new();
    guest.boot("network-shutdown", "JOB_IS_INIT=1");
    guest.boot("after-network-shutdown", "");
}

#[test]
fn the_units_mount_a_volume_from_fstab_and_unmount_it_at_shutdown() {
    let guest = Guest { has_tpm: true, ..Guest::new() };
    let checkout = quote_path(&get_source_path(""));
    let files = "{packaging/{systemd,sluicebox-generator},docs/guide/systemd.md}";
    guest.sandbox.run_successfully(&format!("cp -r {checkout}/{files} shared"));
    guest.boot("units", "JOB_IS_INIT=1");
    guest.boot("after-shutdown", "");
}

#[test]
fn after_a_power_cut_f2fs_and_ext4_pass_fsck_and_keep_every_fsynced_file() {
    const FILES_PER_FILE_SYSTEM: usize = 12;
    let parse_checksums = |console: &str| -> Vec<String> {
        console.lines().filter_map(|line| Some(line.strip_prefix("fsynced ")?.into())).collect()
    };
    let guest = Guest::new();
    let console = guest.boot_and_kill("power-cut", |console| {
        let count = |name| {
            parse_checksums(console).iter().filter(|checksum| checksum.contains(name)).count()
        };
        count("/f2fs/").min(count("/ext4/")) >= FILES_PER_FILE_SYSTEM
    });
    guest.sandbox.write_file("shared/fsynced", parse_checksums(&console).join("\n").as_bytes());
    guest.boot("after-power-cut", "");
}

#[test]
fn every_volume_opens_on_a_cpu_without_aes() {
    let guest = Guest { cpu: "qemu64", ..Guest::new() };
    for cipher in ["aegis-256x", "chacha20-poly1305"] {
        let volume = format!(
            "shared/{cipher}.img --counter shared/{cipher}.counter \
            --create 8M --cipher {cipher} --key-file key $kdf"
        );
        guest.sandbox.run_session_with(&volume, |disk| disk.write_and_flush(0, &vec![7; MIB]));
    }
    guest.boot("plain-cpu", "");
}

#[test]
fn volumes_are_portable_to_an_emulator_with_incorrect_vaes() {
    const CIPHERS: [&str; 4] = ["aegis-256x", "aes-256-ctr", "aes-256-xts", "aes-256-gcm"];
    let get_volume_options =
        |cipher| format!("shared/{cipher}.img --counter shared/{cipher}.counter");
    let guest = Guest::new();
    for cipher in CIPHERS {
        let new = format!(
            "{} --create 8M --cipher {cipher} --key-file key $kdf",
            get_volume_options(cipher)
        );
        guest.sandbox.run_session_with(&new, |disk| disk.write_and_flush(0, &vec![7; MIB]));
    }
    guest.boot("emulated-aes", "");
    guest.sandbox.run_successfully("tar --extract --file spare.raw --directory shared");
    for cipher in CIPHERS {
        let returned = format!("{} --key-file key", get_volume_options(cipher));
        guest.sandbox.run_session_with(&returned, |disk| disk.assert_contents(MIB, &vec![8; MIB]));
    }
}
