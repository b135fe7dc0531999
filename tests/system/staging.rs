//! New files, on a local file system and on an rclone mount, which has no `O_TMPFILE`, no
//! `RENAME_NOREPLACE` and no hard links.

use std::fs;
use std::os::unix::process::CommandExt;

use rustix::process::{Pid, Signal, kill_process_group};
use sluicebox_test_support::{
    MIB, RcloneMount, Sandbox, generate_bytes, wait_for_value, wait_until,
};

fn list_directory(sandbox: &Sandbox, directory: &str) -> String {
    sandbox.run_successfully(&format!("ls -A {directory} | xargs")).stdout.trim().to_owned()
}

#[test]
fn files_are_created_and_replaced_on_an_rclone_mount() {
    let sandbox = Sandbox::new();
    sandbox.run_successfully("mkdir remote; echo old >remote/uploaded");
    let _mount = RcloneMount::new(&sandbox);
    sandbox.run_successfully(
        "sluicebox format mount/empty.img --size 1M $open $kdf
        sluicebox verify mount/empty.img $open
        for force in '' --force; do
            head -c 1M /dev/urandom >source
            sluicebox import source mount/disk.img $force $open $kdf
            sluicebox export mount/disk.img mount/plain $force $open
            cmp source mount/plain
        done
        sluicebox export mount/disk.img mount/uploaded --force $open
        for full in '' '' --full; do
            sluicebox backup mount/disk.img mount/disk.bak $full $open
        done
        sluicebox verify mount/disk.bak --key-file key --no-counter
        sluicebox fingerprint source --save mount/manifest
        sluicebox fingerprint mount/plain --compare mount/manifest
        export XDG_STATE_HOME=$PWD/mount/state
        sluicebox format local.img --size 1M $open $kdf
        sluicebox verify local.img $open",
    );
    sandbox.assert_exit_status(
        1,
        "ulimit -f 100; sluicebox export mount/disk.img mount/partial $open",
    );
    assert_eq!(
        list_directory(&sandbox, "mount"),
        "disk.bak disk.img empty.img manifest plain state uploaded"
    );
    for name in ["plain", "uploaded"] {
        let read_remote = || fs::read(sandbox.path(&format!("remote/{name}"))).ok();
        wait_for_value("the upload", || {
            read_remote().filter(|bytes| *bytes == sandbox.read_file("source"))
        });
    }
}

/// Runs `command` on an image behind an NBD server that stalls a read of the last byte of
/// data, and kills the command's process group once a read has stalled.
fn kill_when_stalled(sandbox: &Sandbox, command: &str) {
    let stall_offset = sandbox.read_file("disk.img").iter().rposition(|&byte| byte != 0).unwrap();
    let pread = format!(
        "if [ $4 -le {stall_offset} ] && [ $(($4 + $3)) -gt {stall_offset} ]; then touch stalled; sleep 600; fi
        dd if=disk.img skip=$4 count=$3 iflag=skip_bytes,count_bytes status=none"
    );
    let spawn = |script: &str| {
        sandbox.create_command("bash").args(["-c", script]).process_group(0).spawn().unwrap()
    };
    let server = spawn(&format!(
        "exec nbdkit -f -r -U nbd.sock -P nbdkit.pid eval get_size='stat -c %s disk.img' pread='{pread}'"
    ));
    wait_until("nbdkit", || sandbox.path("nbdkit.pid").exists());
    let mut client = spawn(&format!("exec sluicebox {command}"));
    wait_until("a stalled read", || {
        assert_eq!(client.try_wait().unwrap(), None, "`{command}` ended");
        sandbox.path("stalled").exists()
    });
    for mut child in [client, server] {
        kill_process_group(Pid::from_child(&child), Signal::KILL).unwrap();
        child.wait().unwrap();
    }
    sandbox.run_successfully("rm stalled nbd.sock nbdkit.pid");
}

#[test]
fn a_killed_command_leaves_no_file() {
    let sandbox = Sandbox::with_volume("8M");
    sandbox.run_session(|disk| disk.write_and_flush(0, &generate_bytes(1, 8 * MIB)));
    let _mount = RcloneMount::new(&sandbox);
    for directory in ["local", "mount"] {
        sandbox.run_successfully(&format!("mkdir -p {directory}; echo old >{directory}/old"));
        for command in [
            format!("export $uri {directory}/new $open"),
            format!("export $uri {directory}/old --force $open"),
            format!("backup $uri {directory}/new $open"),
        ] {
            kill_when_stalled(&sandbox, &command);
            wait_until("the cleanup", || list_directory(&sandbox, directory) == "old");
            assert_eq!(sandbox.read_file(&format!("{directory}/old")), b"old\n");
        }
    }
}
