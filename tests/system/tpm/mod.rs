//! With `--tpm`, restoring image and counter together is detected too.

mod crash;
mod rekey;
mod swtpm;
mod transport;

use sluicebox_test_support::{Sandbox, wait_until};

use swtpm::Swtpm;

const TPM: &str = "--tpm swtpm:path=tpm.sock";
const DISK: &str = "disk.img $open --tpm swtpm:path=tpm.sock";
const OPEN: &str = "sluicebox serve disk.img $open --tpm swtpm:path=tpm.sock --run true";
const ADOPT: &str = "sluicebox adopt disk.img $open --tpm swtpm:path=tpm.sock --yes";
const OPEN_WITHOUT_TPM: &str = "sluicebox serve disk.img $open --run true";
const ADOPT_WITHOUT_TPM: &str = "sluicebox adopt disk.img $open --yes";

fn create_pinned_volume() -> (Sandbox, Swtpm) {
    let sandbox = Sandbox::new();
    let tpm = Swtpm::start(&sandbox);
    sandbox
        .run_successfully(&format!("sluicebox format {DISK} --size 8M $kdf"))
        .assert_output_contains("NV index 0x01");
    (sandbox, tpm)
}

/// Creates a pinned volume with the contents "new". The snapshot `old` has the contents "old".
fn create_volume_with_history() -> (Sandbox, Swtpm) {
    let (sandbox, tpm) = create_pinned_volume();
    sandbox.run_session_with(DISK, |disk| disk.write_and_flush(0, b"old"));
    save_snapshot(&sandbox, "old");
    sandbox.run_session_with(DISK, |disk| disk.write_and_flush(0, b"new"));
    (sandbox, tpm)
}

fn save_snapshot(sandbox: &Sandbox, name: &str) {
    sandbox.run_successfully(&format!("cp disk.img {name}.img; cp -rT state {name}.state"));
}

fn restore_snapshot(sandbox: &Sandbox, name: &str) {
    sandbox.run_successfully(&format!("cp {name}.img disk.img; cp -rT {name}.state state"));
}

/// Runs one of tpm2-tools on the sandbox's TPM.
fn run_tpm_tool(sandbox: &Sandbox, command: &str) -> String {
    sandbox.run_successfully(&format!("tpm2_{command} -T swtpm:path=tpm.sock")).stdout
}

fn get_nv_index(sandbox: &Sandbox) -> String {
    let status = sandbox.run_successfully(&format!("sluicebox status {DISK} --json")).parse_json();
    status["tpm"]["index"].as_str().unwrap().to_owned()
}

#[test]
fn restoring_image_and_counter_together_is_rejected_until_the_rollback_is_accepted() {
    let (sandbox, _tpm) = create_volume_with_history();
    save_snapshot(&sandbox, "new");
    restore_snapshot(&sandbox, "old");
    sandbox
        .assert_rejected(7, OPEN)
        .assert_output_contains("TPM")
        .assert_output_contains("--accept-rollback");
    sandbox.assert_rejected(7, &format!("sluicebox verify {DISK}"));
    sandbox.assert_rejected(7, ADOPT).assert_output_contains("--accept-rollback");

    sandbox.run_successfully(&format!("{ADOPT} --accept-rollback"));
    sandbox.run_session_with(DISK, |disk| disk.assert_contents(0, b"old"));
    restore_snapshot(&sandbox, "new");
    sandbox.assert_rejected(7, OPEN);
}

#[test]
fn the_newest_files_open_after_older_ones_were_rejected() {
    let (sandbox, _tpm) = create_volume_with_history();
    save_snapshot(&sandbox, "new");
    restore_snapshot(&sandbox, "old");
    sandbox.assert_rejected(7, OPEN);
    restore_snapshot(&sandbox, "new");
    sandbox.assert_files_unchanged(0, ADOPT).assert_output_contains("nothing to adopt");
    sandbox.run_session_with(DISK, |disk| disk.assert_contents(0, b"new"));
}

#[test]
fn the_tpm_detects_an_old_image_after_the_counter_is_deleted() {
    let (sandbox, _tpm) = create_volume_with_history();
    sandbox.run_successfully("cp old.img disk.img; rm state/sluicebox/*.rpmb");
    sandbox.assert_rejected(8, OPEN);
    sandbox.assert_rejected(7, ADOPT);
    sandbox.run_successfully(&format!("{ADOPT} --accept-rollback"));
    sandbox.run_session_with(DISK, |disk| disk.assert_contents(0, b"old"));
}

#[test]
fn a_diverged_history_is_rejected_even_with_a_higher_count() {
    let (sandbox, _tpm) = create_pinned_volume();
    let server = sandbox.start_server_with(DISK);
    let mut disk = server.connect();
    save_snapshot(&sandbox, "early");
    (0..20).for_each(|value| disk.write_and_flush(0, &[value]));
    let diverged = server.get_status()["counter"].as_u64();
    server.kill();
    save_snapshot(&sandbox, "diverged");

    // The commits since `early` are not pinned yet, so this rollback is not detected.
    restore_snapshot(&sandbox, "early");
    sandbox.run_session_with(DISK, |disk| disk.write_and_flush(0, b"kept"));
    let status = sandbox.run_successfully(&format!("sluicebox status {DISK} --json")).parse_json();
    assert!(status["counter"].as_u64() < diverged);
    restore_snapshot(&sandbox, "diverged");
    sandbox.assert_rejected(7, OPEN);
}

#[test]
fn the_volume_does_not_open_without_its_tpm_even_with_the_flag_edited() {
    let (sandbox, _tpm) = create_volume_with_history();
    assert_eq!(
        sandbox.run_successfully("sluicebox info disk.img --json").parse_json()["tpm"],
        true
    );
    restore_snapshot(&sandbox, "old");
    sandbox.assert_rejected(8, OPEN_WITHOUT_TPM).assert_output_contains("--tpm");
    sandbox.assert_rejected(8, "sluicebox verify disk.img $open");

    const FLAG_OFFSET: usize = 61;
    sandbox.write_image_with_header_byte(&sandbox.read_file("disk.img"), FLAG_OFFSET, 0);
    assert_eq!(
        sandbox.run_successfully("sluicebox info disk.img --json").parse_json()["tpm"],
        false
    );
    sandbox.assert_rejected(6, OPEN_WITHOUT_TPM);
}

#[test]
fn adopt_adds_a_tpm_and_removes_it_only_with_accept_rollback() {
    let sandbox = Sandbox::with_volume("8M");
    let _tpm = Swtpm::start(&sandbox);
    sandbox.run_session(|disk| disk.write_and_flush(0, b"kept"));
    save_snapshot(&sandbox, "before");
    sandbox.assert_rejected(8, OPEN).assert_output_contains("adopt");
    sandbox.run_successfully(ADOPT);
    sandbox.assert_rejected(8, OPEN_WITHOUT_TPM);
    save_snapshot(&sandbox, "after");

    restore_snapshot(&sandbox, "before");
    sandbox.assert_rejected(7, OPEN);
    sandbox.assert_rejected(7, ADOPT);

    restore_snapshot(&sandbox, "after");
    sandbox.assert_rejected(7, ADOPT_WITHOUT_TPM).assert_output_contains("--tpm");
    sandbox.run_successfully(&format!("{ADOPT_WITHOUT_TPM} --accept-rollback"));
    sandbox.run_session(|disk| disk.assert_contents(0, b"kept"));
}

#[test]
fn a_cleared_tpm_is_rejected_and_adopt_restores_the_protection() {
    let (sandbox, _tpm) = create_volume_with_history();
    run_tpm_tool(&sandbox, "clear");
    sandbox
        .assert_rejected(8, OPEN)
        .assert_output_contains("cleared")
        .assert_output_contains("adopt");
    sandbox.run_successfully(ADOPT);
    sandbox.run_session_with(DISK, |disk| disk.assert_contents(0, b"new"));
    restore_snapshot(&sandbox, "old");
    sandbox.assert_rejected(7, OPEN);
}

#[test]
fn a_redefined_index_is_neither_trusted_nor_overwritten_and_causes_no_lockout() {
    let (sandbox, _tpm) = create_pinned_volume();
    let index = get_nv_index(&sandbox);
    sandbox.write_file("pin", &[0; 56]);
    for attributes in ["authread|authwrite|writeall|no_da", "authread|authwrite"] {
        run_tpm_tool(&sandbox, &format!("nvundefine {index}"));
        run_tpm_tool(&sandbox, &format!("nvdefine {index} -s 56 -p other -a '{attributes}'"));
        run_tpm_tool(&sandbox, &format!("nvwrite {index} -P other -i pin"));
        sandbox.assert_rejected(7, OPEN).assert_output_contains(&index);
        sandbox.assert_rejected(7, &format!("{ADOPT} --accept-rollback"));
    }
    assert!(
        run_tpm_tool(&sandbox, "getcap properties-variable").contains("LOCKOUT_COUNTER: 0x0\n")
    );
    run_tpm_tool(&sandbox, &format!("nvundefine {index}"));
    sandbox.run_successfully(ADOPT);
    sandbox.run_successfully(OPEN);
}

#[test]
fn a_copy_adopted_as_new_has_a_separate_pin() {
    let (sandbox, _tpm) = create_volume_with_history();
    let copy = format!("old.img $open {TPM}");
    sandbox.run_successfully(&format!("sluicebox adopt {copy} --yes --as-new"));
    sandbox.run_session_with(&copy, |disk| disk.assert_contents(0, b"old"));
    sandbox.run_session_with(DISK, |disk| disk.assert_contents(0, b"new"));
}

#[test]
fn flushes_do_not_wait_for_the_tpm_and_status_counts_them() {
    let (sandbox, tpm) = create_pinned_volume();
    let server = sandbox.start_server_with(DISK);
    drop(tpm);
    let mut disk = server.connect();
    (0..5).for_each(|value| disk.write_and_flush(0, &[value]));

    let status = server.get_status();
    let [pinned, unpinned] =
        ["pinned", "unpinned_commits"].map(|field| status["tpm"][field].as_u64().unwrap());
    assert!(unpinned >= 5 && status["tpm"]["unpinned_seconds"].is_u64());
    assert_eq!(status["counter"], pinned + unpinned);
    sandbox
        .run_successfully("sluicebox status control.sock")
        .assert_output_contains("unpinned commits");
}

#[test]
fn a_server_updates_the_pin_periodically_and_after_a_tpm_outage() {
    let (sandbox, tpm) = create_pinned_volume();
    let server = sandbox.start_server_with(&format!("{DISK} --tpm-interval 1s"));
    let mut disk = server.connect();
    disk.write_and_flush(0, b"old");
    save_snapshot(&sandbox, "old");
    drop(tpm);
    disk.write_and_flush(0, b"new");
    wait_until("a failed pin update", || server.get_status()["tpm"]["failure"].is_string());

    let _tpm = Swtpm::start(&sandbox);
    wait_until("a pin update", || server.get_status()["tpm"]["unpinned_commits"] == 0);
    assert!(server.get_status()["tpm"]["failure"].is_null());
    server.kill();
    restore_snapshot(&sandbox, "old");
    sandbox.assert_rejected(7, OPEN);
}

#[test]
fn a_server_does_not_overwrite_the_pin_of_a_copy_that_was_opened_later() {
    let (sandbox, _tpm) = create_pinned_volume();
    let copy =
        format!("XDG_STATE_HOME=$PWD/copy.state sluicebox serve copy.img $open {TPM} --run true");
    let copy_and_open = format!("cp disk.img copy.img && cp -r state copy.state && {copy}");
    sandbox
        .assert_exit_status(1, &format!("sluicebox serve {DISK} --run '{copy_and_open}'"))
        .assert_output_contains("not pinned");
    sandbox.assert_rejected(7, OPEN);
    sandbox.run_successfully(&copy);
}

#[test]
fn a_read_only_open_writes_nothing_to_the_tpm() {
    let (sandbox, _tpm) = create_pinned_volume();
    let before = sandbox.read_file("tpm/tpm2-00.permall");
    sandbox.assert_files_unchanged(0, &format!("sluicebox serve {DISK} --read-only --run true"));
    assert!(sandbox.read_file("tpm/tpm2-00.permall") == before);
    sandbox.run_successfully(OPEN);
    assert!(sandbox.read_file("tpm/tpm2-00.permall") != before);
}
