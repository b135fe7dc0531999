//! The header of LUKS1. It has one copy, and no checksum.

use sluicebox_block::Storage;
use zerocopy::big_endian::U32;
use zerocopy::{FromBytes, FromZeros, IntoBytes};

use super::{Header, KeyDigest, KeyMaterial, Keyslot, Segment, parse_text, parse_uuid};
use crate::error::check_header;
use crate::kdf::Derivation;
use crate::{Hash, Kdf, Mode, Result, SECTOR_UNIT};

const ENABLED: u32 = 0x00ac_71f3;
const DISABLED: u32 = 0x0000_dead;

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct RawHeader {
    magic_and_version: [u8; 8],
    cipher: [u8; 32],
    mode: [u8; 32],
    hash: [u8; 32],
    payload_offset: U32,
    key_size: U32,
    digest: [u8; 20],
    digest_salt: [u8; 32],
    digest_iterations: U32,
    uuid: [u8; 40],
    slots: [RawKeyslot; 8],
}

#[derive(FromBytes, IntoBytes)]
#[repr(C)]
struct RawKeyslot {
    state: U32,
    iterations: U32,
    salt: [u8; 32],
    material_offset: U32,
    stripes: U32,
}

pub fn read(storage: &dyn Storage) -> Result<Header> {
    let mut raw = RawHeader::new_zeroed();
    storage.read(0, raw.as_mut_bytes())?;
    let mode = Mode::from_name(&format!("{}-{}", parse_text(&raw.cipher), parse_text(&raw.mode)))?;
    let key_size = mode.check_key_size(raw.key_size.get())?;
    let hash = Hash::from_name(&parse_text(&raw.hash))?;
    let offset = u64::from(raw.payload_offset.get()) * SECTOR_UNIT;

    let key_material = |slot: &RawKeyslot| {
        let state = slot.state.get();
        check_header(
            state == ENABLED,
            format_args!("the keyslot state is {state:#x}, expected {ENABLED:#x} or {DISABLED:#x}"),
        )?;
        let kdf = Kdf::Pbkdf2 { hash, iterations: slot.iterations.get() };
        let derivation = Derivation::new(kdf, &slot.salt, key_size)?;
        let (offset, stripes) =
            (u64::from(slot.material_offset.get()) * SECTOR_UNIT, slot.stripes.get());
        KeyMaterial { derivation, mode, offset, key_size, stripes, hash }
            .validated(size_of::<RawHeader>() as u64..u64::MAX)
    };
    let active = (0..).zip(&raw.slots).filter(|(_, slot)| slot.state != DISABLED);
    let keyslots = Vec::from_iter(
        active.map(|(number, slot)| Keyslot { number, key_material: key_material(slot) }),
    );
    let ends = keyslots
        .iter()
        .flat_map(|slot| &slot.key_material)
        .map(|key_material| key_material.area().end);

    Ok(Header {
        version: 1,
        uuid: parse_uuid(&raw.uuid),
        label: String::new(),
        segment: Segment {
            mode,
            offset,
            sector_size: SECTOR_UNIT as u32,
            size: None,
            iv_offset: 0,
        },
        ignored_copy: None,
        digest: KeyDigest::new(
            hash.name(),
            raw.digest_iterations.get(),
            &raw.digest_salt,
            &raw.digest,
        )?,
        length: ends.fold(size_of::<RawHeader>() as u64, u64::max),
        keyslots,
    })
}
