//! `sluicebox serve`.

use std::ffi::OsString;
use std::path::PathBuf;
use std::process::ExitCode;

use sluicebox_service::Result;
use sluicebox_service::operations::serve::{ServeOptions, ServerAddress, serve_volume};

use crate::args::{CreateArgs, LuksArgs, OpenArgs, size};
use crate::ui::log::print_info;
use crate::ui::output::print_line;

#[derive(Debug, clap::Args)]
#[command(mut_group("CreateArgs", |group| group.requires("create")))]
#[command(mut_arg("luks", LuksArgs::add_conflicts))]
pub struct Args {
    /// The file, block device or NBD URI
    image: PathBuf,

    /// Format IMAGE with this size first, if it does not exist
    #[arg(long, value_name = "SIZE", value_parser = size::parse_size)]
    #[arg(conflicts_with_all = ["read_only", "no_counter", "luks", "header"])]
    create: Option<u64>,

    /// Listen on this Unix socket [default: one under $XDG_RUNTIME_DIR]
    #[arg(long, value_name = "PATH")]
    socket: Option<PathBuf>,

    /// Let this group use the socket too
    #[arg(long, value_name = "GROUP", requires = "socket", conflicts_with = "listen")]
    socket_group: Option<String>,

    /// Listen on TCP instead; needs --tls-certificates or --insecure
    #[arg(long, value_name = "ADDR:PORT", conflicts_with = "socket")]
    listen: Option<String>,

    /// Require TLS and a client certificate; DIR holds ca-cert.pem, server-cert.pem,
    /// server-key.pem and, if any is revoked, ca-crl.pem
    #[arg(long, value_name = "DIR", conflicts_with_all = ["socket", "insecure"])]
    tls_certificates: Option<PathBuf>,

    /// Accept that anyone who reaches the TCP port can read and write the plaintext
    #[arg(long, conflicts_with = "socket")]
    insecure: bool,

    /// Also put a control socket here
    #[arg(long, value_name = "PATH")]
    control: Option<PathBuf>,

    /// Refuse writes, and write nothing to the image or the counter
    #[arg(long)]
    read_only: bool,

    /// Run this shell command with $uri and $unixsocket set, then stop and exit with its status
    #[arg(long, value_name = "COMMAND")]
    run: Option<OsString>,

    #[command(flatten)]
    create_args: CreateArgs,

    #[command(flatten)]
    open: OpenArgs,

    #[command(flatten)]
    luks: LuksArgs,
}

pub fn run(args: &Args) -> Result<ExitCode> {
    let options = ServeOptions {
        image: &args.image,
        create: args.create.map(|size| (size, args.create_args.to_options(false))),
        socket: args.socket.as_deref(),
        socket_group: args.socket_group.as_deref(),
        tcp_address: args.listen.as_deref(),
        tls_certificates: args.tls_certificates.as_deref(),
        allow_insecure: args.insecure,
        control_socket: args.control.as_deref(),
        read_only: args.read_only,
        command: args.run.as_deref(),
        luks: args.luks.to_options(),
        open: args.open.to_options(),
    };
    serve_volume(&options, print_address)
}

fn print_address(address: &ServerAddress) -> Result<()> {
    print_info(format_args!(
        "Serving {}; Ctrl-C stops. Give this URI to qemu or nbdcopy, or run the line below it as root:",
        address.image.display()
    ));
    print_line(&address.uri)?;
    print_line(&address.nbd_client_command)
}
