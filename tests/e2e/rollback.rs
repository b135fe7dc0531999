//! An image that does not match its counter is rejected, and `adopt` recovers the data.

use sluicebox_test_support::Sandbox;

const OPEN: &str = "sluicebox serve disk.img $open --run true";
const ADOPT: &str = "sluicebox adopt disk.img $open --yes";

/// Creates `disk.img` with the contents "new". `old.img` and `old.state` are copies of the image
/// and the state directory with the contents "old".
fn create_volume_with_history() -> Sandbox {
    let sandbox = Sandbox::with_volume("8M");
    sandbox.run_session(|disk| disk.write_and_flush(0, b"old"));
    sandbox.run_successfully("cp disk.img old.img; cp -r state old.state");
    sandbox.run_session(|disk| disk.write_and_flush(0, b"new"));
    sandbox
}

#[test]
fn an_older_image_is_rejected_until_the_rollback_is_accepted() {
    let sandbox = create_volume_with_history();
    sandbox.run_successfully("mv disk.img new.img; cp old.img disk.img");
    sandbox.assert_rejected(7, OPEN).assert_output_contains("--accept-rollback");
    sandbox.assert_rejected(7, "sluicebox serve disk.img $open --read-only --run true");
    sandbox.assert_rejected(7, "sluicebox verify disk.img $open");
    sandbox
        .assert_rejected(7, "sluicebox adopt disk.img $open --yes")
        .assert_output_contains("--accept-rollback");
    sandbox.assert_rejected(7, "sluicebox adopt disk.img $open --yes --accept-loss");

    sandbox.run_successfully("sluicebox adopt disk.img $open --yes --accept-rollback");
    sandbox.run_session(|disk| disk.assert_contents(0, b"old"));
    sandbox.assert_rejected(7, "sluicebox serve new.img $open --run true");
}

#[test]
fn the_newest_image_opens_after_an_older_one_was_rejected() {
    let sandbox = create_volume_with_history();
    sandbox.assert_rejected(7, "sluicebox serve old.img $open --run true");
    sandbox.run_session(|disk| disk.assert_contents(0, b"new"));
}

#[test]
fn a_rollback_by_one_flush_is_rejected() {
    let sandbox = Sandbox::with_volume("8M");
    let server = sandbox.start_server();
    let mut disk = server.connect();
    disk.write_and_flush(0, b"old");
    sandbox.run_successfully("cp disk.img old.img");
    disk.write_and_flush(0, b"new");
    server.kill();
    sandbox.run_successfully("cp old.img disk.img");
    sandbox.assert_rejected(7, OPEN);
}

#[test]
fn adopt_describes_the_volume_and_requires_confirmation() {
    let sandbox = create_volume_with_history();
    sandbox.run_successfully("cp old.img disk.img");
    let info = sandbox.run_successfully("sluicebox info disk.img --json").parse_json();
    let adopt = "sluicebox adopt disk.img $open --accept-rollback";
    let declined = sandbox.assert_rejected(1, &format!("echo no | {adopt}"));
    declined
        .assert_output_contains(info["cipher"].as_str().unwrap())
        .assert_output_contains("keyslot");
    sandbox.assert_rejected(1, adopt);
    sandbox.run_successfully(&format!("echo yes | {adopt}"));
    sandbox.run_successfully(OPEN);
}

#[test]
fn a_restored_counter_is_rejected_and_adopt_preserves_the_data() {
    let sandbox = create_volume_with_history();
    sandbox.run_successfully("cp -rT old.state state");
    sandbox.assert_rejected(7, OPEN).assert_output_contains("adopt");
    sandbox.run_successfully(ADOPT);
    sandbox.run_session(|disk| disk.assert_contents(0, b"new"));
}

#[test]
fn adopt_recovers_the_data_after_the_counter_is_lost() {
    let sandbox = create_volume_with_history();
    sandbox.run_successfully("rm state/sluicebox/*.rpmb");
    sandbox
        .assert_rejected(8, OPEN)
        .assert_output_contains("adopt")
        .assert_output_contains("counter");
    sandbox.run_successfully(ADOPT);
    sandbox.run_session(|disk| disk.assert_contents(0, b"new"));
    sandbox.assert_rejected(7, "sluicebox serve old.img $open --run true");
}

#[test]
fn no_counter_opens_any_version_read_only_with_a_warning() {
    let sandbox = create_volume_with_history();
    sandbox.run_successfully("cp old.img disk.img");
    let no_counter = "disk.img --key-file key --no-counter";
    sandbox
        .assert_files_unchanged(0, &format!("sluicebox verify {no_counter}"))
        .assert_output_contains("counter");
    sandbox
        .assert_rejected(1, &format!("sluicebox serve {no_counter} --run true"))
        .assert_output_contains("--read-only");
    let read_only = format!("{no_counter} --read-only");
    sandbox
        .assert_files_unchanged(0, &format!("sluicebox serve {read_only} --run true"))
        .assert_output_contains("counter");
    sandbox.run_successfully("sha256sum disk.img state/sluicebox/*.rpmb >sums");
    sandbox.run_session_with(&read_only, |disk| disk.assert_contents(0, b"old"));
    sandbox.run_successfully("sha256sum --check sums");
}

#[test]
fn a_copy_adopted_as_new_is_independent_of_the_original() {
    let sandbox = create_volume_with_history();
    let copy = "old.img $open";
    sandbox.run_successfully(&format!(
        "sha256sum disk.img state/sluicebox/*.rpmb >sums
        sluicebox adopt {copy} --yes --as-new
        sha256sum --check sums"
    ));
    let get_uuid = |image| {
        sandbox.run_successfully(&format!("sluicebox info {image} --json")).parse_json()["uuid"]
            .clone()
    };
    assert_ne!(get_uuid("old.img"), get_uuid("disk.img"));
    sandbox.run_session_with(copy, |disk| disk.assert_contents(0, b"old"));
    sandbox.run_session(|disk| disk.assert_contents(0, b"new"));
}

#[test]
fn a_disk_moved_between_two_hosts_needs_one_adopt_and_both_detect_rollback() {
    let sandbox = Sandbox::with_volume("8M");
    sandbox.run_on_host("work", || {
        sandbox.assert_rejected(8, OPEN);
        sandbox.run_successfully(ADOPT);
    });
    sandbox.run_successfully("cp disk.img old.img");

    let increment_byte = |expected: u8| {
        sandbox.run_session(|disk| {
            disk.assert_contents(0, &[expected]);
            disk.write_and_flush(0, &[expected + 1]);
        });
    };
    for round in 0..3 {
        sandbox.run_on_host("work", || increment_byte(2 * round));
        increment_byte(2 * round + 1);
    }

    sandbox.run_successfully("cp old.img disk.img");
    sandbox.assert_rejected(7, OPEN);
    sandbox.run_on_host("work", || sandbox.assert_rejected(7, OPEN));
}

#[test]
fn a_disk_that_was_not_closed_on_the_other_machine_is_busy_until_adopted() {
    let sandbox = Sandbox::with_volume("8M");
    sandbox.run_on_host("work", || {
        sandbox.run_successfully(ADOPT);
        let server = sandbox.start_server();
        server.connect().write_and_flush(0, b"work");
        server.kill();
    });

    sandbox.assert_rejected(5, OPEN).assert_output_contains("adopt");
    sandbox.run_successfully(ADOPT);
    sandbox.run_session(|disk| disk.assert_contents(0, b"work"));
}
