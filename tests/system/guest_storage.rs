//! Guest scenarios for the file systems under an image or a backup, and for their failures.

use sluicebox_test_support::Guest;

/// Boots `scenario` with the on-demand kernel modules of `tests/guest/build`.
fn run_scenario(scenario: &str) {
    let guest = Guest::new();
    guest.share_on_demand_modules();
    guest.boot(scenario, "");
}

#[test]
fn a_flush_fails_after_a_full_nfs_server_has_lost_a_write() {
    run_scenario("nfs");
}

#[test]
fn a_bad_sector_fails_one_flake_and_stalls_a_switch_until_it_is_readable() {
    run_scenario("bad-sector");
}

#[test]
fn flushed_writes_survive_a_kill_on_xfs_and_btrfs_and_a_failed_sync_is_not_tampering() {
    run_scenario("local-hosts");
}

#[test]
fn on_fuse_a_header_change_is_durable_and_new_files_are_published() {
    run_scenario("fuse-hosts");
}

#[test]
fn a_backup_neither_writes_into_its_volume_nor_delays_a_stop() {
    run_scenario("backup-destinations");
}
