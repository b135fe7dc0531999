//! `sluicebox haschk`.

use std::net::SocketAddr;
use std::path::PathBuf;

use sluicebox_haschk::{Host, parse_host, parse_server_address};
use sluicebox_service::Result;
use sluicebox_service::operations::hashing::{DownloadOptions, list_record_names, verify_download};

use crate::ui::UI;
use crate::ui::output::print_line;

const EXIT_STATUS_HELP: &str = "\
Exit status:
  0 verified
  6 the publisher has no record for the file; the file is renamed to FILE.unvouched
  8 the publisher does not take part
  1 lookup failed";

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Print the DNS records that publish a file's hash
    Record(Record),
    /// Check a downloaded file against its publisher's DNS zone
    #[command(after_help = EXIT_STATUS_HELP)]
    Check(Check),
}

#[derive(Debug, clap::Args)]
pub struct Record {
    /// The file to publish
    file: PathBuf,

    /// Your second- or third-level domain
    #[arg(long, value_parser = parse_host)]
    domain: Host,
}

#[derive(Debug, clap::Args)]
pub struct Check {
    /// The downloaded file
    file: PathBuf,

    /// Where it came from
    #[arg(long, value_name = "URL|DOMAIN", value_parser = parse_host)]
    from: Host,

    /// Ask this DNS server [default: those of /etc/resolv.conf]
    #[arg(long, value_name = "ADDR[:PORT]", value_parser = parse_server_address)]
    resolver: Option<SocketAddr>,

    /// Do not rename a file that fails the check
    #[arg(long)]
    keep: bool,
}

pub fn run(command: &Command) -> Result<()> {
    match command {
        Command::Record(args) => print_records(args),
        Command::Check(args) => check_download(args),
    }
}

fn print_records(args: &Record) -> Result<()> {
    let names = list_record_names(&args.file, &args.domain, UI)?;
    names.iter().try_for_each(|name| print_line(format_args!("{name} IN TXT \"OK\"")))
}

fn check_download(args: &Check) -> Result<()> {
    let options =
        DownloadOptions { origin: &args.from, resolver: args.resolver, keep_name: args.keep };
    let domain = verify_download(&args.file, &options, UI)?;
    print_line(format_args!("{}: verified by {domain}", args.file.display()))
}
