//! `sluicebox status`.

use std::path::PathBuf;

use indicatif::HumanBytes;
use sluicebox_control::response::{RekeyProgressReport, ServerReport, StatusReport, TpmReport};
use sluicebox_service::Result;
use sluicebox_service::metrics::encode_metrics;
use sluicebox_service::target::{Target, TargetStatus, list_servers};
use sluicebox_service::text::format_size;

use crate::args::OpenArgs;
use crate::ui::log::print_info;
use crate::ui::output::{print_document, print_field, print_json, print_line};
use crate::ui::reports;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The image, its /dev/nbdN, or its server's control socket [default: list the servers]
    volume: Option<PathBuf>,

    /// Print JSON
    #[arg(long)]
    json: bool,

    /// Print metrics in the text format of Prometheus
    #[arg(long, conflicts_with = "json")]
    prometheus: bool,

    #[command(flatten)]
    open: OpenArgs,
}

pub fn run(args: &Args) -> Result<()> {
    let Some(volume) = &args.volume else { return print_server_list(args) };
    let status = Target::open_for_reading(volume, &args.open.to_options())?.get_status()?;
    if args.prometheus {
        return print_document(&encode_metrics(&[status])?);
    }
    if args.json { print_json(&status) } else { print_status(&status) }
}

fn print_server_list(args: &Args) -> Result<()> {
    let statuses = list_servers(&args.open.to_options());
    if args.json {
        return print_json(&statuses);
    }
    if args.prometheus {
        return print_document(&encode_metrics(&statuses)?);
    }
    if statuses.is_empty() {
        print_info("No server is running.");
    }
    statuses.iter().try_for_each(print_list_entry)
}

fn describe_state(status: &TargetStatus) -> String {
    match (&status.volume.failure, &status.server) {
        (Some(failure), _) => format!("failed: {failure}"),
        (None, None) => "not served".to_owned(),
        (None, Some(_)) if status.volume.read_only => "served read-only".to_owned(),
        (None, Some(_)) => "served".to_owned(),
    }
}

fn print_list_entry(status: &TargetStatus) -> Result<()> {
    let StatusReport { image, size, uuid, integrity_errors, luks, .. } = &status.volume;
    let (size, state) = (HumanBytes(*size), describe_state(status));
    let integrity = match luks {
        Some(luks) => luks.warning.clone(),
        None => format!("{integrity_errors} integrity errors"),
    };
    print_line(format_args!("{image}: {size}, {state}, {integrity}"))?;
    print_field("  UUID", uuid)?;
    status.server.iter().try_for_each(|server| {
        server.devices.iter().try_for_each(|device| print_field("  Device", device))?;
        print_field("  URI", &server.uri)?;
        print_field("  Control socket", &server.control)
    })
}

fn print_status(status: &TargetStatus) -> Result<()> {
    let volume = &status.volume;
    print_field("Image", &volume.image)?;
    print_field("State", describe_state(status))?;
    print_field("UUID", volume.uuid)?;
    print_field("Size", format_size(volume.size))?;
    print_field("Cipher", &volume.cipher)?;
    match &volume.luks {
        Some(luks) => reports::print_luks(luks)?,
        None => print_sluicebox_fields(volume)?,
    }
    status.server.iter().try_for_each(print_server)
}

fn print_sluicebox_fields(volume: &StatusReport) -> Result<()> {
    volume.regions.iter().try_for_each(reports::print_region)?;
    volume.rekey.iter().try_for_each(print_rekey_progress)?;
    for (cipher, count) in &volume.flakes_by_cipher {
        print_field("Flakes", format_args!("{count} under {cipher}"))?;
    }
    match (volume.counter, &volume.counter_path) {
        (Some(count), Some(path)) => print_field("Counter", format_args!("{count}, in {path}"))?,
        _ => print_field("Counter", "none: freshness is not checked")?,
    }
    volume.tpm.iter().try_for_each(print_tpm)?;
    if volume.rekey_due {
        print_field("Rekey needed", reports::REKEY_DUE)?;
    }
    print_field("Integrity errors", volume.integrity_errors)?;
    if let count @ 1.. = volume.storage_errors {
        let effect = "a switch, mirror or rekey cannot finish until the ranges that `sluicebox verify` lists can be read, or are overwritten";
        print_field("Storage errors", format_args!("{count}; {effect}"))?;
    }
    Ok(())
}

fn print_rekey_progress(rekey: &RekeyProgressReport) -> Result<()> {
    let state = match rekey.done {
        None => {
            "unfinished; it goes on when an owner's key serves the volume for writing".to_owned()
        }
        Some(_) if rekey.wiping => "wiping what the former keys sealed".to_owned(),
        Some(done) => format!("{} of {} have new keys", HumanBytes(done), HumanBytes(rekey.total)),
    };
    print_field("Rekey", state)
}

fn print_tpm(tpm: &TpmReport) -> Result<()> {
    reports::print_tpm_address(tpm)?;
    let unpinned = match (tpm.unpinned_commits, tpm.unpinned_seconds) {
        (0, _) => "none".to_owned(),
        (commits, None) => format!("{commits} after count {}", tpm.pinned),
        (commits, Some(age)) => format!("{commits} after count {}, for {age} s", tpm.pinned),
    };
    print_field("Unpinned commits", unpinned)?;
    tpm.failure.iter().try_for_each(|failure| print_field("TPM failure", failure))
}

fn print_server(server: &ServerReport) -> Result<()> {
    print_field("Process", server.pid)?;
    print_field("URI", &server.uri)?;
    print_field("Control socket", &server.control)?;
    print_field("Connections", server.connections)?;
    let locked = match (server.keys_locked, server.buffers_locked) {
        (true, true) => "keys and buffers",
        (true, false) => "keys; buffers can be swapped out, since `ulimit -l` is too low for them",
        (false, _) => "not all keys, since `ulimit -l` is too low; they can be swapped out",
    };
    print_field("Locked in memory", locked)?;
    server.devices.iter().try_for_each(|device| print_field("Device", device))?;
    server.log.iter().try_for_each(|log| print_field("Log", log))
}
