//! The server under limits on threads, descriptors, address space and locked memory.

use std::thread;

use procfs::process::{Process, Status};
use rustix::process::geteuid;
use sluicebox_test_support::{FLAKE_SIZE, MIB, Sandbox, Server, generate_bytes};

/// Returns a command prefix that applies `limits`, which are options of `prlimit`, with no privilege to exceed them.
///
/// `RLIMIT_NPROC` counts the threads of one real user ID in one user namespace, so the prefix changes either.
fn build_launcher(limits: &str) -> String {
    let isolation = if geteuid().is_root() {
        let user_id = 1_000_000_000 + rustix::thread::gettid().as_raw_pid();
        format!("setpriv --ruid {user_id} --bounding-set -sys_resource,-sys_admin,-ipc_lock")
    } else {
        "unshare --user --map-current-user".into()
    };
    format!("{isolation} prlimit {limits}")
}

fn serve_limited<'a>(sandbox: &'a Sandbox, limits: &str) -> Result<Server<'a>, i32> {
    sandbox.try_start_server(&build_launcher(limits), "--socket nbd.sock", "disk.img $open")
}

fn read_process_status(server: &Server) -> Status {
    Process::new(server.pid().as_raw_pid()).unwrap().status().unwrap()
}

/// Writes, flushes and reads on `client_count` connections concurrently, while `verify` runs.
fn run_clients(sandbox: &Sandbox, server: &Server, client_count: usize, seed: u64) {
    thread::scope(|scope| {
        for index in 0..client_count {
            let mut disk = server.connect();
            scope.spawn(move || {
                let data = generate_bytes(seed + index as u64, MIB + FLAKE_SIZE);
                disk.write_and_flush(2 * index * MIB, &data);
                disk.assert_contents(2 * index * MIB, &data);
            });
        }
        sandbox.run_successfully("sluicebox verify control.sock");
    });
}

/// Serves under each of `limits`. The server must either work and stop cleanly, or exit with `status` and `cause`.
/// The limits must rise from too low to sufficient.
fn assert_serves_or_fails_at_start(limits: impl Iterator<Item = String>, status: i32, cause: &str) {
    let sandbox = Sandbox::with_volume("16M");
    let mut has_served = Vec::new();
    for (seed, limits) in (0..).zip(limits) {
        let output = serve_limited(&sandbox, &limits);
        has_served.push(output.is_ok());
        match output {
            Ok(server) => {
                run_clients(&sandbox, &server, 6, 10 * seed);
                server.stop();
            }
            Err(actual_status) => {
                let log = String::from_utf8(sandbox.read_file("server.log")).unwrap();
                assert!(actual_status == status && log.contains(cause), "{limits}: {log}");
            }
        }
        sandbox.run_successfully("sluicebox verify disk.img $open");
    }
    assert!(has_served.is_sorted() && has_served.first() < has_served.last(), "{has_served:?}");
}

#[test]
fn under_any_thread_limit_a_server_works_or_fails_at_start() {
    let limits = (1..=12).chain([16, 24, 32, 64]).map(|count| format!("--nproc={count}"));
    assert_serves_or_fails_at_start(limits, 1, "ulimit -u");
}

#[test]
fn under_any_descriptor_limit_a_server_works_or_fails_at_start() {
    let limits = [5, 8, 16, 32, 36, 40, 48, 64, 128].map(|count| format!("--nofile={count}"));
    assert_serves_or_fails_at_start(limits.into_iter(), 1, "ulimit -n");
}

#[test]
fn under_any_address_space_limit_a_server_works_or_fails_at_start() {
    let limits = [128, 192, 256, 288, 320, 384, 512].map(|mib| format!("--as={}", mib * MIB));
    assert_serves_or_fails_at_start(limits.into_iter(), 3, "ulimit -v");
}

#[test]
fn under_any_thread_limit_other_commands_work_or_name_the_limit() {
    let sandbox = Sandbox::with_volume("4M");
    sandbox.write_file("source", &generate_bytes(1, 4 * MIB));
    let commands = [
        "format new.img --size 1M --force $open $kdf",
        "import source imported.img --force $open $kdf",
        "export disk.img exported --force $open",
        "backup disk.img disk.bak --full $open",
        "verify disk.img $open",
        "switch disk.img chacha12 --wait $open",
        "rekey disk.img --wait $open",
    ];
    for thread_count in [1, 2, 3, 4, 64] {
        let launcher = build_launcher(&format!("--nproc={thread_count}"));
        for command in commands {
            let output = sandbox.run_script(&format!("{launcher} sluicebox {command}"));
            if output.status != Some(0) {
                assert!(thread_count < 64 && output.status == Some(1));
                output.assert_output_contains("thread");
            }
        }
    }
    sandbox.run_successfully("sluicebox export imported.img copy $open; cmp source copy");
}

#[test]
fn clients_and_commands_start_no_threads() {
    let sandbox = Sandbox::with_volume("64M");
    let server = sandbox.start_server();
    let thread_count = read_process_status(&server).threads;
    let idle_clients = Vec::from_iter((0..50).map(|_| server.connect()));
    let subscriber = server.connect_control().subscribe().unwrap();
    run_clients(&sandbox, &server, 24, 0);
    sandbox.run_successfully(
        "sluicebox switch disk.img chacha12 --wait; sluicebox backup disk.img disk.bak",
    );
    assert!(read_process_status(&server).threads <= thread_count);
    drop((idle_clients, subscriber));
    server.stop();
}

#[test]
fn status_reports_whether_keys_and_buffers_are_locked_in_memory() {
    let sandbox = Sandbox::with_volume("16M");
    let check_report = |server: Server| {
        run_clients(&sandbox, &server, 4, 0);
        let (report, status) =
            (server.get_status()["server"].clone(), read_process_status(&server));
        assert_eq!(report["keys_locked"], status.vmlck > Some(0));
        assert_eq!(report["buffers_locked"], status.vmlck >= status.vmrss);
        let has_warned = server.read_log().contains("can be swapped out");
        assert_eq!(report["keys_locked"], !has_warned);
        server.stop();
        (report["keys_locked"] == true, report["buffers_locked"] == true)
    };
    assert_eq!(check_report(serve_limited(&sandbox, "--memlock=0").unwrap()), (false, false));
    let usual_limit = format!("--memlock={}", 8 * MIB);
    assert_eq!(check_report(serve_limited(&sandbox, &usual_limit).unwrap()), (true, false));
    assert!(check_report(sandbox.start_server()).0);
}
