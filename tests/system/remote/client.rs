//! The NBD client without a volume, whose commits would add requests of their own.

use std::io::{self, ErrorKind, Read, Write};
use std::net::{TcpListener, TcpStream};
use std::os::unix::net::UnixStream;
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use rand::rngs::SmallRng;
use rand::{RngExt, SeedableRng};
use rustix::process::Signal;
use sluicebox_nbd::client::RemoteExport;
use sluicebox_test_support::{
    FLAKE_SIZE, MIB, Sandbox, generate_bytes, wait_for_value, wait_until,
};

use super::{PLAIN_FILE, WRITEBACK_CACHE};

/// Values of `x-timeout`, in seconds.
const LONG_TIMEOUT: u32 = 120;
const SHORT_TIMEOUT: u32 = 2;
const EIO: i32 = 5;

fn create_export_file(size: usize) -> Sandbox {
    let sandbox = Sandbox::new();
    sandbox.run_successfully(&format!("truncate --size {size} disk.img"));
    sandbox
}

fn connect(sandbox: &Sandbox, writable: bool, timeout_seconds: u32) -> RemoteExport {
    let uri = format!(
        "nbd+unix:///?x-timeout={timeout_seconds}&socket={}",
        sandbox.path("back.sock").display()
    );
    RemoteExport::connect(&uri.parse().unwrap(), writable).unwrap()
}

fn read_bytes(remote: &RemoteExport, offset: usize, length: usize) -> std::io::Result<Vec<u8>> {
    let mut bytes = vec![0; length];
    remote.read(offset as u64, &mut bytes).map(|()| bytes)
}

#[test]
fn acknowledged_writes_that_the_server_lost_are_resent() {
    let (sandbox, data) = (create_export_file(4 * MIB), generate_bytes(1, 4 * MIB));
    let nbdkit = sandbox.start_nbdkit(WRITEBACK_CACHE);
    let (remote, reader) =
        (connect(&sandbox, true, LONG_TIMEOUT), connect(&sandbox, false, LONG_TIMEOUT));
    remote.write(0, &generate_bytes(2, 4 * MIB)).unwrap();
    remote.write(0, &data).unwrap();
    wait_until("the writes to arrive", || {
        reader.invalidate_cache(0..u64::MAX);
        read_bytes(&reader, 0, 4 * MIB).unwrap() == data
    });
    drop((reader, nbdkit));
    assert!(
        sandbox.read_file("disk.img") == vec![0; 4 * MIB],
        "the writes reached disk.img without a flush"
    );

    let _nbdkit = sandbox.start_nbdkit(WRITEBACK_CACHE);
    assert!(read_bytes(&remote, 0, 4 * MIB).unwrap() == data);
    remote.flush().unwrap();
    assert!(sandbox.read_file("disk.img") == data);
}

#[test]
fn another_disk_at_the_same_address_is_not_written() {
    let sandbox = create_export_file(MIB);
    let nbdkit = sandbox.start_nbdkit(PLAIN_FILE);
    let remote = connect(&sandbox, true, SHORT_TIMEOUT);
    remote.write(0, &generate_bytes(1, FLAKE_SIZE)).unwrap();
    remote.flush().unwrap();
    drop(nbdkit);
    sandbox.write_file("other.img", &generate_bytes(2, MIB));
    let _nbdkit = sandbox.start_nbdkit("file other.img");
    remote.write(FLAKE_SIZE as u64, &generate_bytes(3, FLAKE_SIZE)).unwrap();
    assert!(remote.flush().unwrap_err().to_string().contains("another disk"));
    assert!(sandbox.read_file("other.img") == generate_bytes(2, MIB));
}

#[test]
fn nothing_is_sent_after_a_flush_has_failed() {
    let sandbox = create_export_file(MIB);
    let nbdkit = sandbox.start_nbdkit(PLAIN_FILE);
    let remote = connect(&sandbox, true, SHORT_TIMEOUT);
    drop(nbdkit);
    remote.write(0, &generate_bytes(1, FLAKE_SIZE)).unwrap();
    assert_eq!(remote.flush().unwrap_err().kind(), ErrorKind::TimedOut);
    let _nbdkit = sandbox.start_nbdkit(PLAIN_FILE);
    wait_for_value("a new connection", || read_bytes(&remote, MIB / 2, FLAKE_SIZE).ok());
    assert!(remote.write(0, &generate_bytes(1, FLAKE_SIZE)).is_err() && remote.flush().is_err());
    drop(remote);
    assert!(sandbox.read_file("disk.img") == vec![0; MIB]);
}

/// Forwards one connection to nbdkit until `is_partitioned` is set. Then stops reading it, and returns it.
fn run_relay(sandbox: &Sandbox, listener: &TcpListener, is_partitioned: &AtomicBool) -> TcpStream {
    let (mut client_stream, _) = listener.accept().unwrap();
    let mut server_stream = UnixStream::connect(sandbox.path("back.sock")).unwrap();
    let (mut from, mut to) =
        (server_stream.try_clone().unwrap(), client_stream.try_clone().unwrap());
    thread::spawn(move || io::copy(&mut from, &mut to));
    let mut bytes = [0; FLAKE_SIZE];
    loop {
        let length = client_stream.read(&mut bytes).unwrap();
        if length == 0 || is_partitioned.load(SeqCst) {
            return client_stream;
        }
        server_stream.write_all(&bytes[..length]).unwrap();
    }
}

#[test]
fn a_timeout_or_drop_resets_a_connection_with_writes_in_flight() {
    for should_drop in [false, true] {
        let sandbox = create_export_file(32 * MIB);
        let _nbdkit = sandbox.start_nbdkit(PLAIN_FILE);
        let (listener, is_partitioned) =
            (TcpListener::bind("127.0.0.1:0").unwrap(), AtomicBool::new(false));
        let uri = format!("nbd://{}?x-timeout={SHORT_TIMEOUT}", listener.local_addr().unwrap());
        let (remote, mut stalled) = thread::scope(|scope| {
            let relay = scope.spawn(|| run_relay(&sandbox, &listener, &is_partitioned));
            let remote = RemoteExport::connect(&uri.parse().unwrap(), true).unwrap();
            is_partitioned.store(true, SeqCst);
            remote.write(0, &vec![1; 32 * MIB]).unwrap();
            (remote, relay.join().unwrap())
        });
        if should_drop {
            drop(remote);
        } else {
            assert_eq!(remote.flush().unwrap_err().kind(), ErrorKind::TimedOut);
        }
        stalled.set_read_timeout(Some(Duration::from_secs(10))).unwrap();
        let rest = stalled.read_to_end(&mut Vec::new()).map_err(|error| error.kind());
        assert_eq!(rest, Err(ErrorKind::ConnectionReset));
    }
}

#[test]
fn an_unresponsive_server_causes_timeouts_and_bounded_buffering() {
    let sandbox = create_export_file(128 * MIB);
    let nbdkit = sandbox.start_nbdkit(PLAIN_FILE);
    let remote = connect(&sandbox, true, SHORT_TIMEOUT);
    nbdkit.send_signal(Signal::STOP);
    assert!(!remote.try_read(0, &mut [0; FLAKE_SIZE]));
    thread::scope(|scope| {
        scope.spawn(|| {
            assert_eq!(read_bytes(&remote, 127 * MIB, 1).unwrap_err().kind(), ErrorKind::TimedOut)
        });
        let buffered_mib =
            (0..100).take_while(|index| remote.write(index << 20, &[1; MIB]).is_ok()).count();
        assert!(
            (28..=32).contains(&buffered_mib) && remote.is_congested(),
            "the client buffered {buffered_mib} MiB, expected 28 to 32"
        );
    });
}

#[test]
fn a_full_server_fails_new_writes_and_loses_no_accepted_write() {
    let (sandbox, data) = (create_export_file(MIB), generate_bytes(1, FLAKE_SIZE));
    sandbox.write_file("full", b"");
    let errors = "error-pwrite=ENOSPC error-pwrite-rate=100% error-pwrite-file=$PWD/full";
    let _nbdkit = sandbox.start_nbdkit(&format!("--filter=error {PLAIN_FILE} {errors}"));
    let remote = connect(&sandbox, true, LONG_TIMEOUT);
    let error = wait_for_value("a write to fail", || remote.write(0, &data).err());
    assert_eq!(error.kind(), ErrorKind::StorageFull);
    sandbox.run_successfully("rm full");
    remote.flush().unwrap();
    remote.write(FLAKE_SIZE as u64, &data).unwrap();
    assert!(sandbox.read_file("disk.img").starts_with(&data));
}

#[test]
fn only_a_persistent_error_at_an_isolated_offset_is_a_bad_block() {
    let sandbox = create_export_file(MIB);
    sandbox.write_file("map", b"0x0 +\n0x0 0x8000 +\n0x9000 0xf7000 +\n");
    let nbdkit =
        sandbox.start_nbdkit("-r --filter=ddrescue file disk.img ddrescue-mapfile=$PWD/map");
    let remote = connect(&sandbox, false, LONG_TIMEOUT);
    for flake in 0..16 {
        let failure = read_bytes(&remote, flake * FLAKE_SIZE, FLAKE_SIZE)
            .err()
            .map(|error| error.raw_os_error());
        assert_eq!(failure, (flake == 8).then_some(Some(EIO)), "flake {flake}");
    }
    drop((remote, nbdkit));

    let _nbdkit = sandbox.start_nbdkit("--filter=error file disk.img error-rate=100%");
    let failure = read_bytes(&connect(&sandbox, false, LONG_TIMEOUT), 0, FLAKE_SIZE).unwrap_err();
    assert_eq!(failure.raw_os_error(), None);
}

#[test]
fn transient_errors_at_one_offset_are_not_a_bad_block() {
    let sandbox = Sandbox::new();
    let fails = "[ $4 = 0 ] && echo >>$tmpdir/tries && [ $(wc -l <$tmpdir/tries) -le 15 ]";
    let pread = format!("if {fails}; then echo EIO >&2; exit 1; fi; head -c $3 /dev/zero");
    let _nbdkit = sandbox.start_nbdkit(&format!("-r eval get_size='echo 64M' pread='{pread}'"));
    assert_eq!(
        read_bytes(&connect(&sandbox, false, LONG_TIMEOUT), 0, FLAKE_SIZE).unwrap(),
        [0; FLAKE_SIZE]
    );
}

#[test]
fn holes_are_reported_except_in_ranges_with_pending_writes() {
    let sandbox = Sandbox::new();
    sandbox.write_file("hold", b"");
    let errors = "error-pwrite-rate=100% error-pwrite-file=$PWD/hold";
    let _nbdkit = sandbox.start_nbdkit(&format!("--filter=error memory 1T {errors}"));
    let remote = connect(&sandbox, true, LONG_TIMEOUT);
    remote.write(1 << 20, &generate_bytes(1, MIB / 2)).unwrap();
    for _ in 0..2 {
        for (offset, length, zero) in [(5, (1 << 20) - 5, true), (1 << 20, 1 << 19, false)] {
            let first = remote.query_extents(offset, 1 << 30).unwrap()[0];
            assert_eq!((first.length, first.zero), (length, zero));
        }
        sandbox.run_successfully("rm -f hold");
        remote.flush().unwrap();
    }
}

#[test]
fn read_ahead_never_returns_stale_data() {
    const RANGE_SIZE: usize = 4 * MIB;
    let sandbox = create_export_file(4 * RANGE_SIZE);
    let _nbdkit = sandbox.start_nbdkit("--filter=error file disk.img error-rate=2%");
    let remote = &connect(&sandbox, true, LONG_TIMEOUT);
    thread::scope(|scope| {
        for base in (0..4).map(|range_index| range_index * RANGE_SIZE) {
            scope.spawn(move || {
                let (mut random, mut model) =
                    (SmallRng::seed_from_u64(base as u64), vec![0; RANGE_SIZE]);
                for (index, start) in
                    (0..RANGE_SIZE - 50_000).step_by(30_011).cycle().take(600).enumerate()
                {
                    let (write_offset, length) =
                        (random.random_range(0..RANGE_SIZE - 9000), random.random_range(1..9000));
                    model[write_offset..][..length].fill(index as u8);
                    remote
                        .write((base + write_offset) as u64, &model[write_offset..][..length])
                        .unwrap();
                    if index % 50 == 0 {
                        remote.flush().unwrap();
                    }
                    let (offset, mut bytes) = ((base + start) as u64, vec![0; 40_000]);
                    if !remote.try_read(offset, &mut bytes) {
                        remote.read(offset, &mut bytes).unwrap();
                    }
                    assert!(
                        bytes == model[start..][..bytes.len()],
                        "the read at {offset} differs from the model"
                    );
                }
            });
        }
    });
}
