//! Converts the types of the volume crate to those of the control protocol.

use sluicebox_control::response::{
    ByteRange, Conversion, DamageReport, EventReport, KeysReport, KeyslotKind, KeyslotReport,
    MirrorReport, RegionReport, RekeyProgressReport, StatusReport, VerifyReport,
};
use sluicebox_volume::{
    ConversionMode, Event, KeyKind, KeyList, KeyslotSummary, RangeList, RegionSummary,
    RekeyProgress, Report, Status,
};

/// Leaves the fields empty that `status` does not have: the paths and the TPM.
pub(crate) fn build_status_report(status: Status) -> StatusReport {
    let build_region = |(region, processed_bytes): &(RegionSummary, u64)| RegionReport {
        processed_bytes: (region.has_background_task && !status.read_only)
            .then_some(*processed_bytes),
        ..build_region_report(region)
    };
    let flake_counts = status.flakes_by_cipher.iter();
    StatusReport {
        uuid: status.uuid,
        size: status.size,
        cipher: status.cipher.to_string(),
        flakes_by_cipher: flake_counts
            .map(|(cipher, count)| (cipher.to_string(), *count))
            .collect(),
        regions: status.regions.iter().map(build_region).collect(),
        rekey: status.rekey.map(|RekeyProgress { done, total, is_erasing }| RekeyProgressReport {
            done,
            total,
            wiping: is_erasing,
        }),
        counter: status.counter,
        integrity_errors: status.integrity_errors,
        storage_errors: status.storage_errors,
        read_only: status.read_only,
        rekey_due: status.rekey_due,
        failure: status.failure,
        ..StatusReport::default()
    }
}

/// Describes `region` as its header does, without the progress of a background task.
pub fn build_region_report(region: &RegionSummary) -> RegionReport {
    let (convert, lookahead_nuggets) = match region.convert {
        ConversionMode::All => (Conversion::All, None),
        ConversionMode::Reads { ahead } => (Conversion::Reads, Some(ahead)),
        ConversionMode::None => (Conversion::None, None),
    };
    RegionReport {
        name: region.name.clone(),
        size: region.size,
        cipher: region.cipher.to_string(),
        convert,
        lookahead_nuggets,
        mirror: (region.mirror)
            .map(|(cipher, built)| MirrorReport { cipher: cipher.to_string(), built }),
        has_background_task: region.has_background_task,
        processed_bytes: None,
    }
}

pub(crate) fn build_keys_report(list: KeyList) -> KeysReport {
    let keyslots = list.keyslots.iter().map(build_keyslot_report).collect();
    KeysReport { keyslots, rekey_due: list.rekey_due, rekeying: list.is_rekeying }
}

/// Describes `slot`.
pub fn build_keyslot_report(slot: &KeyslotSummary) -> KeyslotReport {
    let (kdf, added_by) = (slot.kind.kdf(), slot.added_by.as_ref());
    KeyslotReport {
        label: slot.label.clone(),
        kind: match slot.kind {
            KeyKind::Passphrase(_) => KeyslotKind::Passphrase,
            KeyKind::Recovery => KeyslotKind::Recovery,
            KeyKind::Recipient => KeyslotKind::Recipient,
        },
        region: slot.region.clone(),
        kdf: kdf.map(|_| "argon2id".to_owned()),
        kdf_memory: kdf.map(|kdf| kdf.memory()),
        kdf_iterations: kdf.map(|kdf| kdf.iterations()),
        recipient: slot.recipient.clone(),
        added_by: added_by.map(|added_by| added_by.label.clone()),
        added_by_removed_key: added_by.is_some_and(|added_by| added_by.is_removed),
    }
}

pub(crate) fn build_verify_report(report: &Report, freshness_checked: bool) -> VerifyReport {
    VerifyReport {
        checked: report.checked,
        damage: build_damage_report(report),
        damaged_copies: report.count_bad_copies(),
        unreadable_copies: report.unreadable_copies,
        repaired: report.is_repaired,
        freshness_checked,
    }
}

pub(crate) fn build_damage_report(Report { corrupt, unreadable, .. }: &Report) -> DamageReport {
    let convert = |list: &RangeList| {
        Vec::from_iter(list.ranges.iter().map(|(region, bytes)| ByteRange::new(region, bytes)))
    };
    let mut damaged = convert(corrupt);
    damaged.extend(convert(unreadable));
    DamageReport {
        damaged,
        damaged_bytes: corrupt.byte_count + unreadable.byte_count,
        unreadable: convert(unreadable),
        unreadable_bytes: unreadable.byte_count,
    }
}

pub(crate) fn build_event_report(event: Event) -> EventReport {
    match event {
        Event::SwitchFinished { region, cipher } => {
            EventReport::SwitchFinished { region, cipher: cipher.to_string() }
        }
        Event::MirrorBuilt { region } => EventReport::MirrorBuilt { region },
        Event::RekeyFinished => EventReport::RekeyFinished,
        Event::IntegrityError { region, bytes } => {
            EventReport::IntegrityError(ByteRange::new(&region, &bytes))
        }
        Event::DamagedCopy { what } => EventReport::DamagedCopy { structure: what.to_owned() },
    }
}
