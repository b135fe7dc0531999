//! A rekey replaces the NV index's secret, and never causes a false rollback error.

use sluicebox_test_support::wait_until;

use super::crash::kill_after_tpm_commands;
use super::swtpm::Swtpm;
use super::{
    ADOPT, DISK, OPEN, create_volume_with_history, get_nv_index, restore_snapshot, run_tpm_tool,
    save_snapshot,
};

const REKEY: &str = "sluicebox rekey disk.img $open --tpm swtpm:path=tpm.sock";

#[test]
fn a_rekey_keeps_the_index_needs_no_owner_password_and_invalidates_older_files() {
    let (sandbox, _tpm) = create_volume_with_history();
    let index = get_nv_index(&sandbox);
    save_snapshot(&sandbox, "before");
    run_tpm_tool(&sandbox, "changeauth -c owner secret");
    sandbox.run_successfully(REKEY).assert_output_contains("finished");
    run_tpm_tool(&sandbox, "changeauth -c owner -p secret");
    assert_eq!(get_nv_index(&sandbox), index);
    sandbox.run_session_with(DISK, |disk| disk.assert_contents(0, b"new"));

    restore_snapshot(&sandbox, "before");
    sandbox
        .assert_rejected(7, OPEN)
        .assert_output_contains("before a rekey")
        .assert_output_contains("tpm2_nvundefine");
    run_tpm_tool(&sandbox, &format!("nvundefine {index}"));
    sandbox.run_successfully(&format!("{ADOPT} --accept-rollback"));
    sandbox.run_session_with(DISK, |disk| disk.assert_contents(0, b"new"));
}

#[test]
fn a_kill_after_any_tpm_command_of_a_rekey_recovers_automatically() {
    let (sandbox, _tpm) = create_volume_with_history();
    let mut command_count = 1;
    while kill_after_tpm_commands(&sandbox, command_count, REKEY) {
        sandbox.run_successfully(&format!("sluicebox verify {DISK}"));
        sandbox.run_successfully(OPEN);
        command_count += 1;
    }
    assert!(command_count > 20);
    sandbox.run_session_with(DISK, |disk| disk.assert_contents(0, b"new"));
    assert!(
        run_tpm_tool(&sandbox, "getcap properties-variable").contains("LOCKOUT_COUNTER: 0x0\n")
    );
}

#[test]
fn a_rekey_starts_during_a_tpm_outage_and_finishes_after_it_with_or_without_a_kill() {
    let (sandbox, tpm) = create_volume_with_history();
    let server = sandbox.start_server_with(DISK);
    drop(tpm);
    sandbox
        .assert_exit_status(4, "sluicebox rekey disk.img $open --wait")
        .assert_output_contains("the change is made");
    server.connect().write_and_flush(0, b"end");
    let progress = serde_json::json!({"done": 4096, "total": 4096, "wiping": true});
    assert_eq!(server.get_status()["rekey"], progress);
    server.kill();

    let tpm = Swtpm::start(&sandbox);
    sandbox
        .run_successfully(&format!("sluicebox status {DISK}"))
        .assert_output_contains("unfinished");
    let server = sandbox.start_server_with(DISK);
    wait_until("the rekey to finish", || server.get_status()["rekey"].is_null());

    drop(tpm);
    sandbox.run_successfully("sluicebox rekey disk.img $open").assert_output_contains("started");
    let _tpm = Swtpm::start(&sandbox);
    wait_until("the rekey to finish", || server.get_status()["rekey"].is_null());
    server.kill();
    sandbox.run_session_with(DISK, |disk| disk.assert_contents(0, b"end"));
}
