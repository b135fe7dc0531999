//! The text form of the reports that more than one command prints.

use std::collections::HashSet;

use indicatif::HumanBytes;
use sluicebox_control::response::{
    ByteRange, Conversion, DamageReport, KeyslotKind, KeyslotReport, LuksReport, RegionReport,
    StatusReport, TpmReport, VerifyReport,
};
use sluicebox_service::reports::{build_keyslot_report, build_region_report};
use sluicebox_service::text::{format_size, format_time};
use sluicebox_service::{BackupVersion, Result, Summary};

use super::output::print_field;

pub const REKEY_DUE: &str =
    "a removed key's holder can read and forge the volume until `sluicebox rekey` has finished";
pub const REKEY_UNFINISHED: &str =
    "the former keys may open data until an owner's server or `sluicebox rekey` has finished it";

pub fn format_yes_no(value: bool) -> &'static str {
    if value { "yes" } else { "no" }
}

pub fn print_new_volume(status: &StatusReport) -> Result<()> {
    print_field("Image", &status.image)?;
    print_field("UUID", status.uuid)?;
    print_field("Size", format_size(status.size))?;
    print_field("Cipher", &status.cipher)?;
    status.counter_path.iter().try_for_each(|path| print_field("Counter", path))?;
    status.tpm.iter().try_for_each(print_tpm_address)
}

/// Prints the header fields that identify a volume, and its keyslots.
pub fn print_summary(summary: &Summary) -> Result<()> {
    print_field("UUID", summary.uuid)?;
    match summary.backup {
        Some(BackupVersion::UNFINISHED) => print_field("Backup as of", "unfinished")?,
        Some(version) => print_field("Backup as of", format_time(version.time))?,
        None => {}
    }
    print_field("Size", format_size(summary.size))?;
    print_field("Cipher", summary.cipher)?;
    summary.regions.iter().try_for_each(|region| print_region(&build_region_report(region)))?;
    print_field("Created", format_time(summary.created))?;
    print_field("Needs a TPM", format_yes_no(summary.tpm))?;
    for slot in &summary.keyslots {
        print_field("Keyslot", describe_keyslot(&build_keyslot_report(slot)))?;
    }
    if summary.rekey_due {
        print_field("Rekey needed", REKEY_DUE)?;
    }
    if summary.is_rekeying {
        print_field("Rekey", format_args!("unfinished; {REKEY_UNFINISHED}"))?;
    }
    Ok(())
}

pub fn print_tpm_address(tpm: &TpmReport) -> Result<()> {
    print_field("TPM", format_args!("{}, NV index {}", tpm.tcti, tpm.index))
}

pub fn print_luks(LuksReport { version, sector_size, warning }: &LuksReport) -> Result<()> {
    print_field("Format", format_args!("LUKS{version}, with sectors of {sector_size} bytes"))?;
    print_field("Warning", warning)
}

pub fn print_region(region: &RegionReport) -> Result<()> {
    let mut details = vec![HumanBytes(region.size).to_string(), describe_ciphers(region)];
    details.extend(describe_background_tasks(region));
    print_field("Region", format_args!("{}: {}", region.name, details.join(", ")))
}

pub fn describe_ciphers(region: &RegionReport) -> String {
    match &region.mirror {
        Some(mirror) => format!("strong copy {}, fast copy {}", region.cipher, mirror.cipher),
        None => region.cipher.clone(),
    }
}

pub fn describe_background_tasks(region: &RegionReport) -> Vec<String> {
    let conversion = match (region.convert, region.lookahead_nuggets.unwrap_or(0)) {
        (Conversion::All, _) => Some("converting".to_owned()),
        (Conversion::Reads, 0) => Some("converting what is read".to_owned()),
        (Conversion::Reads, count) => Some(format!("converting what is read and {count} ahead")),
        (Conversion::None, _) => None,
    };
    let is_building = region.mirror.as_ref().is_some_and(|mirror| !mirror.built);
    let mirror = is_building.then(|| "building the mirror".to_owned());
    let to_percent = |bytes| (u128::from(bytes) * 100).checked_div(region.size.into());
    let percent = region.processed_bytes.and_then(to_percent);
    let progress = percent.map(|percent| format!("{percent}% swept"));
    [conversion, mirror, progress].into_iter().flatten().collect()
}

/// The label, the kind of key, and the region that the keyslot is restricted to.
pub fn describe_keyslot(slot: &KeyslotReport) -> String {
    let restriction = slot.region.as_ref().map(|region| format!("; opens only {region}"));
    format!("{} ({}{})", slot.label, describe_key(slot), restriction.unwrap_or_default())
}

pub fn describe_key(slot: &KeyslotReport) -> String {
    match (slot.kdf_memory.zip(slot.kdf_iterations), slot.kind) {
        (Some((memory, iterations)), _) => {
            format!("Argon2id: memory {}, iterations {iterations}", HumanBytes(memory))
        }
        (None, KeyslotKind::Recovery) => "recovery key".to_owned(),
        (None, _) => slot.recipient.as_deref().map_or("public key".to_owned(), abbreviate_key),
    }
}

/// RSA and post-quantum public keys have hundreds of characters.
fn abbreviate_key(recipient: &str) -> String {
    if recipient.len() <= 80 {
        return recipient.to_owned();
    }
    let start = &recipient[..recipient.floor_char_boundary(20)];
    format!("{start}...{}", &recipient[recipient.ceil_char_boundary(recipient.len() - 40)..])
}

pub fn print_verification(report: &VerifyReport) -> Result<()> {
    print_field("Checked", format_size(report.checked))?;
    match report.damage.count_corrupt_bytes() {
        0 => print_field("Damaged data", "none")?,
        bytes => print_field("Damaged data", format_size(bytes))?,
    }
    if report.damage.unreadable_bytes > 0 {
        print_field("Unreadable data", format_size(report.damage.unreadable_bytes))?;
    }
    print_damaged_ranges(&report.damage)?;
    if let count @ 1.. = report.damaged_copies.saturating_sub(report.unreadable_copies) {
        print_field("Damaged copies", format_args!("{count} of metadata or mirrored data"))?;
    }
    if let count @ 1.. = report.unreadable_copies {
        print_field("Unreadable", format_args!("{count} copies of metadata or mirrored data"))?;
    }
    Ok(())
}

pub fn print_damaged_ranges(damage: &DamageReport) -> Result<()> {
    let unreadable = HashSet::<_>::from_iter(&damage.unreadable);
    damage.damaged.iter().try_for_each(|range @ ByteRange { region, offset, length }| {
        let label = if unreadable.contains(range) { "Unreadable range" } else { "Damaged range" };
        print_field(label, format_args!("offset {offset}, length {length}, in region {region}"))
    })
}
