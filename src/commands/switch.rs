//! `sluicebox switch`.

use std::path::PathBuf;

use sluicebox_control::request::SwitchCipher;
use sluicebox_control::response::Conversion;
use sluicebox_service::cipher::validate_switch;
use sluicebox_service::target::Target;
use sluicebox_service::{CipherId, Result};

use crate::args::CredentialArgs;
use crate::ui::reports;

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The image, its /dev/nbdN, or its server's control socket
    volume: PathBuf,

    /// The cipher of new writes; `sluicebox ciphers` lists them
    cipher: CipherId,

    /// What to convert of the data that is there
    #[arg(long, value_name = "WHAT", default_value = "all", ignore_case = true)]
    convert: ConversionArg,

    /// With --convert reads, also convert this many nuggets after one that is read [default: 0]
    #[arg(long, value_name = "N")]
    ahead: Option<u32>,

    /// The region to switch [default: the first]
    #[arg(long, value_name = "NAME")]
    region: Option<String>,

    /// Accept an experimental cipher
    #[arg(long)]
    experimental: bool,

    /// Return only when all is converted; on an image that is not served, it always does
    #[arg(long)]
    wait: bool,

    #[command(flatten)]
    credentials: CredentialArgs,
}

#[derive(Clone, Copy, Debug, clap::ValueEnum)]
enum ConversionArg {
    /// Everything, in the background
    All,
    /// Only the nuggets that are read
    Reads,
    /// Nothing: old data keeps its cipher until it is overwritten
    None,
}

pub fn run(args: &Args) -> Result<()> {
    let mut request = SwitchCipher {
        cipher: args.cipher.to_string(),
        convert: match args.convert {
            ConversionArg::All => Conversion::All,
            ConversionArg::Reads => Conversion::Reads,
            ConversionArg::None => Conversion::None,
        },
        lookahead_nuggets: args.ahead,
        region: args.region.clone().unwrap_or_default(),
        experimental: args.experimental,
        wait: args.wait,
    };
    // The handler validates the request too, but only after the key prompt.
    validate_switch(&request)?;
    let target = Target::open_for_writing(&args.volume, &args.credentials.to_options())?;
    request.wait |= request.convert == Conversion::All && !target.is_served();
    reports::print_region(&target.execute(request, "Converting")?)
}
