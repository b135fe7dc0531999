//! `sluicebox region`.

use std::path::PathBuf;

use indicatif::HumanBytes;
use sluicebox_control::request::{AddRegion, GetStatus, RemoveRegion};
use sluicebox_control::response::RegionReport;
use sluicebox_service::cipher::validate_cipher;
use sluicebox_service::create::round_up_to_sectors;
use sluicebox_service::target::Target;
use sluicebox_service::text::format_export_uri;
use sluicebox_service::{CipherId, Error, Result};

use crate::args::{CredentialArgs, OpenArgs, size};
use crate::ui::output::{print_field, print_json, print_table};
use crate::ui::{UI, prompt, reports};

#[derive(Debug, clap::Subcommand)]
pub enum Command {
    /// Add an empty region, with its own key, cipher and NBD export
    Add(Add),
    /// List the regions
    List(List),
    /// Destroy a region's key, and with it its data
    Remove(Remove),
}

#[derive(Debug, clap::Args)]
pub struct Add {
    /// The image, its /dev/nbdN, or its server's control socket
    volume: PathBuf,

    /// The name of the region and of its export
    name: String,

    /// The region's size, such as 512M; the image grows to hold it
    #[arg(long, value_parser = size::parse_size)]
    size: u64,

    /// The cipher; auto picks the fastest on this CPU
    #[arg(long, value_name = "NAME", default_value = "auto")]
    cipher: CipherId,

    /// Accept an experimental cipher
    #[arg(long)]
    experimental: bool,

    #[command(flatten)]
    credentials: CredentialArgs,
}

#[derive(Debug, clap::Args)]
pub struct List {
    /// The image, its /dev/nbdN, or its server's control socket
    volume: PathBuf,

    /// Print JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    open: OpenArgs,
}

#[derive(Debug, clap::Args)]
pub struct Remove {
    /// The image, its /dev/nbdN, or its server's control socket
    volume: PathBuf,

    /// The region
    name: String,

    /// Do not ask
    #[arg(long)]
    yes: bool,

    /// Do not ask, and remove it even while a client is connected to it
    #[arg(long)]
    force: bool,

    #[command(flatten)]
    credentials: CredentialArgs,
}

pub fn run(command: &Command) -> Result<()> {
    match command {
        Command::Add(args) => add_region(args),
        Command::List(args) => list_regions(args),
        Command::Remove(args) => remove_region(args),
    }
}

fn add_region(args: &Add) -> Result<()> {
    let request = AddRegion {
        name: args.name.clone(),
        size: round_up_to_sectors(args.size, UI),
        cipher: Some(validate_cipher(args.cipher, args.experimental)?.to_string()),
        experimental: args.experimental,
    };
    let target = Target::open_for_writing(&args.volume, &args.credentials.to_options())?;
    let server_uri = target.server().map(|server| server.uri.clone());
    let region = target.execute(request, "Adding")?;
    reports::print_region(&region)?;
    server_uri.iter().try_for_each(|uri| print_field("URI", format_export_uri(uri, &region.name)))
}

fn list_regions(args: &List) -> Result<()> {
    let target = Target::open_for_reading(&args.volume, &args.open.to_options())?;
    let regions = target.execute(GetStatus {}, "Reading")?.regions;
    if args.json {
        return print_json(&regions);
    }
    let format_row = |region: &RegionReport| {
        vec![
            region.name.clone(),
            HumanBytes(region.size).to_string(),
            reports::describe_ciphers(region),
            reports::describe_background_tasks(region).join(", "),
        ]
    };
    print_table(&["Region", "Size", "Cipher", "Sweep"], regions.iter().map(format_row))
}

fn remove_region(args: &Remove) -> Result<()> {
    let Remove { volume, name, yes, force, credentials } = args;
    let question = format!("Destroy the region {name:?} and all its data permanently?");
    if !yes && !force && !prompt::confirm(&question) {
        return Err(Error::failure("not removed; nothing was changed").with_hint(
            "removing a region destroys its data; to do that, answer yes, or add --yes",
        ));
    }
    let target = Target::open_for_writing(volume, &credentials.to_options())?;
    target.execute(RemoveRegion { name: name.clone(), force: *force }, "Removing")?;
    print_field("Removed", name)
}
