//! TPM transports, and TPMs that are unusable.

use std::fs::File;
use std::io::Write;
use std::thread;

use rustix::fs::{Mode, OFlags};
use rustix::pty::{OpenptFlags, openpt, ptsname, unlockpt};
use rustix::termios::{OptionalActions, tcgetattr, tcsetattr};
use sluicebox_test_support::Sandbox;

use super::swtpm::{Swtpm, execute_command, read_frame};
use super::{DISK, OPEN, TPM, create_pinned_volume, run_tpm_tool};

#[test]
fn the_tcp_transport_works() {
    let sandbox = Sandbox::new();
    let (_tpm, port) = Swtpm::start_on_loopback(&sandbox);
    let disk = format!("disk.img $open --tpm swtpm:host=127.0.0.1,port={port}");
    sandbox.run_successfully(&format!("sluicebox serve {disk} --create 8M $kdf --run true"));
    sandbox.run_successfully(&format!("sluicebox verify {disk}"));
    sandbox.assert_rejected(8, "sluicebox verify disk.img $open");
}

/// A pseudoterminal in raw mode replaces the kernel's driver.
#[test]
fn the_character_device_transport_works() {
    let (sandbox, _tpm) = create_pinned_volume();
    let mut driver = File::from(openpt(OpenptFlags::RDWR | OpenptFlags::CLOEXEC).unwrap());
    unlockpt(&driver).unwrap();
    let path = ptsname(&driver, []).unwrap().into_string().unwrap();
    let flags = OFlags::RDWR | OFlags::NOCTTY | OFlags::CLOEXEC;
    let device = rustix::fs::open(&path, flags, Mode::empty()).unwrap();
    let mut settings = tcgetattr(&device).unwrap();
    settings.make_raw();
    tcsetattr(&device, OptionalActions::Now, &settings).unwrap();

    thread::scope(|scope| {
        // Dropping the device, also during a panic, stops the relay thread.
        let _device = device;
        scope.spawn(|| {
            while let Ok(command) = read_frame(&mut driver) {
                driver.write_all(&execute_command(&sandbox, &command)).unwrap();
            }
        });
        sandbox.run_successfully(&format!(
            "sluicebox serve disk.img $open --tpm device:{path} --run true"
        ));
    });
    sandbox.run_successfully(OPEN);
}

#[test]
fn an_unreachable_tpm_or_an_invalid_tpm_option_changes_nothing() {
    let (sandbox, tpm) = create_pinned_volume();
    drop(tpm);
    sandbox.assert_rejected(4, OPEN).assert_output_contains("cannot be reached");
    sandbox.assert_rejected(4, &format!("sluicebox format {DISK} --size 8M $kdf --force"));
    sandbox
        .assert_rejected(4, "sluicebox verify disk.img $open --tpm device:disk.img")
        .assert_output_contains("device");
    sandbox
        .assert_rejected(1, "sluicebox verify disk.img $open --tpm tabrmd")
        .assert_output_contains("device:/dev/tpmrm0");
    sandbox.assert_rejected(1, &format!("sluicebox verify {DISK} --no-counter"));
    sandbox.assert_files_unchanged(0, "sluicebox verify disk.img --key-file key --no-counter");
}

#[test]
fn a_tpm_that_is_unreachable_at_close_is_reported_and_the_volume_reopens() {
    let (sandbox, _tpm) = create_pinned_volume();
    let serve = format!("sluicebox serve {DISK} --run 'mv tpm.sock away.sock'");
    sandbox.assert_exit_status(1, &serve).assert_output_contains("not pinned");
    sandbox.run_successfully("mv away.sock tpm.sock");
    sandbox.run_successfully(OPEN);
}

#[test]
fn an_owner_password_prevents_formatting_but_not_opening() {
    let (sandbox, _tpm) = create_pinned_volume();
    run_tpm_tool(&sandbox, "changeauth -c owner secret");
    sandbox.run_successfully(OPEN);
    let format = format!("sluicebox format new.img --size 8M --key-file key $kdf {TPM}");
    sandbox.assert_rejected(1, &format).assert_output_contains("owner password");
    assert!(!sandbox.path("new.img").exists());
}
