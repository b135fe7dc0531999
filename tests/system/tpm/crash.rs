//! A kill or a power cut never causes a false rollback error.

use std::fs;
use std::io::Write;
use std::os::unix::net::UnixListener;

use sluicebox_test_support::{Sandbox, wait_for_value};

use super::swtpm::{Swtpm, execute_command, read_frame};
use super::{
    ADOPT, DISK, OPEN, create_pinned_volume, create_volume_with_history, restore_snapshot,
    run_tpm_tool,
};

/// Runs `script`, and kills it when the TPM has executed `command_count` commands, before the last
/// response is delivered. Returns false if `script` exits earlier.
pub fn kill_after_tpm_commands(sandbox: &Sandbox, command_count: usize, script: &str) -> bool {
    let _ = fs::remove_file(sandbox.path("relay.sock"));
    let relay = UnixListener::bind(sandbox.path("relay.sock")).unwrap();
    relay.set_nonblocking(true).unwrap();
    let script = format!("exec {} &>killed.log", script.replace("tpm.sock", "relay.sock"));
    let mut child = sandbox.create_command("bash").args(["-c", &script]).spawn().unwrap();

    let mut executed_count = 0;
    let was_killed = wait_for_value("the command to exit", || {
        let Ok((mut client, _)) = relay.accept() else {
            return child.try_wait().unwrap().map(|_| false);
        };
        while let Ok(command) = read_frame(&mut client) {
            let response = execute_command(sandbox, &command);
            executed_count += 1;
            if executed_count == command_count {
                child.kill().unwrap();
                return Some(true);
            }
            client.write_all(&response).unwrap();
        }
        None
    });
    assert_eq!(child.wait().unwrap().success(), !was_killed);
    was_killed
}

#[test]
fn a_kill_after_any_tpm_command_of_an_open_or_close_recovers_automatically() {
    let (sandbox, _tpm) = create_volume_with_history();
    let mut command_count = 1;
    while kill_after_tpm_commands(&sandbox, command_count, OPEN) {
        sandbox.run_successfully(&format!("sluicebox verify {DISK}"));
        command_count += 1;
    }
    assert!(command_count > 10);
    sandbox.run_session_with(DISK, |disk| disk.assert_contents(0, b"new"));
    restore_snapshot(&sandbox, "old");
    sandbox.assert_rejected(7, OPEN);
}

/// One of the kills leaves an index that is defined but was never written.
#[test]
fn an_adoption_that_is_killed_after_any_tpm_command_can_be_repeated() {
    let (sandbox, _tpm) = create_volume_with_history();
    let mut command_count = 1;
    run_tpm_tool(&sandbox, "clear");
    while kill_after_tpm_commands(&sandbox, command_count, ADOPT) {
        sandbox.run_successfully(ADOPT);
        sandbox.run_successfully(OPEN);
        run_tpm_tool(&sandbox, "clear");
        command_count += 1;
    }
    assert!(command_count > 10);
    sandbox.run_session_with(DISK, |disk| disk.assert_contents(0, b"new"));
}

#[test]
fn repeated_power_cuts_cause_no_false_rollback_error_or_lockout() {
    let (sandbox, mut tpm) = create_pinned_volume();
    for round in 0..12 {
        let server = sandbox.start_server_with(DISK);
        let mut disk = server.connect();
        disk.assert_contents(0, &[round]);
        disk.write_and_flush(0, &[round + 1]);
        drop(tpm);
        server.kill();
        tpm = Swtpm::start(&sandbox);
    }
    sandbox.run_successfully(OPEN);
    assert!(
        run_tpm_tool(&sandbox, "getcap properties-variable").contains("LOCKOUT_COUNTER: 0x0\n")
    );
}
