//! The servers' CPU usage while a connected client sends no requests.

use std::collections::HashMap;
use std::os::unix::net::UnixStream;
use std::thread::sleep;
use std::time::Duration;

use anyhow::Result;
use sluicebox_bench_support::server::Server;
use sluicebox_bench_support::table::{format_cell, print_row};

use crate::report;

const MEASUREMENT_TIME: Duration = Duration::from_secs(10);

/// For each thread ID, its CPU time in nanoseconds and its number of timeslices.
type ThreadStatistics = HashMap<i32, [u64; 2]>;

/// Measures all `servers` during the same interval, and prints the table.
pub fn measure_idle_usage(servers: &[Server]) -> Result<()> {
    let _clients: Vec<_> = servers.iter().map(connect_idle_client).collect::<Result<_>>()?;
    let before: Vec<_> = servers.iter().map(read_thread_statistics).collect::<Result<_>>()?;
    sleep(MEASUREMENT_TIME);
    let after: Vec<_> = servers.iter().map(read_thread_statistics).collect::<Result<_>>()?;
    let sum_increases = |metric_index: usize| {
        before.iter().zip(&after).map(move |(before, after)| {
            let get_increase = |(id, now): (_, &[u64; 2])| {
                now[metric_index] - before.get(id).map_or(0, |earlier| earlier[metric_index])
            };
            after.iter().map(get_increase).sum::<u64>() as f64
        })
    };
    let kinds = Vec::from_iter(servers.iter().map(|server| server.kind));
    report::print_server_header(&format!("Idle for {} s", MEASUREMENT_TIME.as_secs()), &kinds, &[]);
    print_row(
        "CPU time, ms",
        sum_increases(0).map(|nanoseconds| format_cell(nanoseconds / 1e6, 2)),
    );
    print_row("wake-ups", sum_increases(1).map(|count| format_cell(count, 0)));
    Ok(())
}

fn connect_idle_client(server: &Server) -> Result<UnixStream> {
    server.resume()?;
    let mut stream = UnixStream::connect(server.socket_path("nbd"))?;
    nbd::client::handshake(&mut stream, b"")?;
    server.wait_until_idle()?;
    Ok(stream)
}

/// Omits any thread that exits during the call.
fn read_thread_statistics(server: &Server) -> Result<ThreadStatistics> {
    let tasks = server.open_procfs()?.tasks()?.flatten();
    let statistics = tasks.filter_map(|task| Some((task.tid, task.schedstat().ok()?)));
    Ok(statistics
        .map(|(id, schedstat_entry)| {
            (id, [schedstat_entry.sum_exec_runtime, schedstat_entry.pcount])
        })
        .collect())
}
