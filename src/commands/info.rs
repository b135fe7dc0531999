//! `sluicebox info`.

use std::path::PathBuf;

use indicatif::HumanBytes;
use serde_json::{Value, json};
use sluicebox_service::operations::info::{ImageInfo, LuksInfo, read_image_info};
use sluicebox_service::reports::{build_keyslot_report, build_region_report};
use sluicebox_service::text::{format_size, format_time};
use sluicebox_service::{LuksKdf, LuksKeyslot, Result, Summary};

use crate::args::LuksArgs;
use crate::ui::log::print_note;
use crate::ui::output::{print_field, print_json};
use crate::ui::{UI, reports};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The file, block device or NBD URI
    image: PathBuf,

    /// Print JSON
    #[arg(long)]
    json: bool,

    #[command(flatten)]
    luks: LuksArgs,
}

pub fn run(args: &Args) -> Result<()> {
    match read_image_info(&args.image, &args.luks.to_options(), UI)? {
        ImageInfo::Sluicebox(summary) if args.json => print_json(&build_volume_json(&summary)),
        ImageInfo::Sluicebox(summary) => print_volume(&summary),
        ImageInfo::Luks(info) if args.json => print_json(&build_luks_json(&info)),
        ImageInfo::Luks(info) => print_luks_volume(&info),
    }
}

fn print_volume(summary: &Summary) -> Result<()> {
    reports::print_summary(summary)?;
    print_field("Format version", summary.version)?;
    print_field("Image length", format_size(summary.image_length))?;
    print_field("Preallocated", reports::format_yes_no(summary.preallocated))?;
    print_note("without the key none of this is authenticated; `sluicebox status` takes one");
    Ok(())
}

fn build_volume_json(summary: &Summary) -> Value {
    json!({
        "version": summary.version,
        "uuid": summary.uuid,
        "size": summary.size,
        "cipher": summary.cipher.name(),
        "regions": Vec::from_iter(summary.regions.iter().map(build_region_report)),
        "created": format_time(summary.created),
        "preallocated": summary.preallocated,
        "tpm": summary.tpm,
        "backup": summary.backup.map(|version| format_time(version.time)),
        "image_length": summary.image_length,
        "keyslots": Vec::from_iter(summary.keyslots.iter().map(build_keyslot_report)),
        "rekey_due": summary.rekey_due,
        "rekeying": summary.is_rekeying,
    })
}

fn print_luks_volume(LuksInfo { header, report, size }: &LuksInfo) -> Result<()> {
    reports::print_luks(report)?;
    print_field("UUID", header.uuid)?;
    if !header.label.is_empty() {
        print_field("Label", &header.label)?;
    }
    print_field(
        "Size",
        size.map_or("unknown: the data is not here, or not all".into(), format_size),
    )?;
    print_field("Cipher", header.segment.mode.name())?;
    header
        .key_bits()
        .iter()
        .try_for_each(|bits| print_field("Key", format_args!("{bits} bits")))?;
    print_field("Data offset", format_size(header.segment.offset))?;
    header.keyslots.iter().try_for_each(|slot| {
        print_field("Keyslot", format_args!("{} ({})", slot.number, describe_luks_kdf(slot)))
    })
}

fn describe_luks_kdf(slot: &LuksKeyslot) -> String {
    match slot.kdf() {
        Ok(LuksKdf::Pbkdf2 { hash, iterations }) => {
            format!("pbkdf2: {}, iterations {iterations}", hash.name())
        }
        Ok(kdf) => {
            let (name, memory) = (kdf.name(), HumanBytes(kdf.memory()));
            format!("{name}: memory {memory}, iterations {}", kdf.iterations())
        }
        Err(error) => format!("cannot be used: {error}"),
    }
}

fn build_luks_json(LuksInfo { header, report, size }: &LuksInfo) -> Value {
    let build_keyslot_json = |slot: &LuksKeyslot| match slot.kdf() {
        Ok(kdf) => json!({
            "number": slot.number,
            "kdf": kdf.name(),
            "kdf_memory": kdf.memory(),
            "kdf_iterations": kdf.iterations(),
        }),
        Err(error) => json!({ "number": slot.number, "error": error.to_string() }),
    };
    json!({
        "uuid": header.uuid,
        "label": header.label,
        "size": size,
        "cipher": header.segment.mode.name(),
        "key_bits": header.key_bits(),
        "data_offset": header.segment.offset,
        "luks": report,
        "keyslots": header.keyslots.iter().map(build_keyslot_json).collect::<Value>(),
    })
}
