//! `sluicebox grow`.

use std::path::PathBuf;

use sluicebox_control::request::Grow;
use sluicebox_control::response::GrowReport;
use sluicebox_service::Result;
use sluicebox_service::create::round_up_to_sectors;
use sluicebox_service::operations::grow::retry_device_resize;
use sluicebox_service::target::Target;

use crate::args::{CredentialArgs, size};
use crate::ui::log::print_info;
use crate::ui::output::print_field;
use crate::ui::{UI, reports};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The image, its /dev/nbdN, or its server's control socket
    volume: PathBuf,

    /// The new size, such as 20G, or how much to add, such as +5G
    #[arg(long, value_parser = parse_growth)]
    size: Growth,

    /// The region to grow [default: the first]
    #[arg(long, value_name = "NAME")]
    region: Option<String>,

    #[command(flatten)]
    credentials: CredentialArgs,
}

#[derive(Clone, Debug)]
struct Growth {
    bytes: u64,
    relative: bool,
}

fn parse_growth(text: &str) -> Result<Growth, String> {
    let added = text.trim_start().strip_prefix('+');
    Ok(Growth { bytes: size::parse_size(added.unwrap_or(text))?, relative: added.is_some() })
}

pub fn run(args: &Args) -> Result<()> {
    let request = Grow {
        size: round_up_to_sectors(args.size.bytes, UI),
        relative: args.size.relative,
        region: args.region.clone().unwrap_or_default(),
    };
    let target = Target::open_for_writing(&args.volume, &args.credentials.to_options())?;
    let server = target.server().cloned();
    let GrowReport { region, devices } = target.execute(request, "Growing")?;
    // Every device is resized before an error, from another device or from the output, is returned.
    let results: Vec<_> =
        devices.iter().map(|device| retry_device_resize(device, region.size)).collect();
    reports::print_region(&region)?;
    for (device, _) in devices.iter().zip(&results).filter(|(_, result)| result.is_ok()) {
        print_field("Resized", &device.path)?;
    }
    if devices.is_empty() && server.is_some_and(|it| it.regions_in_use.contains(&region.name)) {
        print_info("The region's NBD clients keep the old size until they connect again.");
    }
    results.into_iter().collect()
}
