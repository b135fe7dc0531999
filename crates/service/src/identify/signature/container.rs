//! Signatures of virtual disk formats, compressed files and archives.

use super::Input;
use Extraction::{Archive, Convert, Decompress, Qemu};

const SECTOR_SIZE: u64 = 512;
/// The number of leading bytes that are searched for the keys of a text format.
const MAX_TEXT_LENGTH: u64 = 4096;

/// A virtual disk format, a compressed file or an archive.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct Container {
    /// A noun phrase with its article.
    pub description: &'static str,
    /// How to get the raw disk.
    pub extraction: Extraction,
}

/// How to get the raw disk out of a container.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Extraction {
    /// QEMU reads it, under this format name.
    Qemu(&'static str),
    /// This program decompresses it.
    Decompress(&'static str),
    /// This program converts it to a raw image.
    Convert(&'static str),
    /// It holds, or refers to, other files.
    Archive,
}

/// The offset and value of a magic number, and the format that it identifies.
const SIGNATURES: &[(u64, &[u8], &str, Extraction)] = &[
    (0, b"QFI\xfb\0\0\0\x01", "a qcow image", Qemu("qcow")),
    (0, b"QFI\xfb", "a qcow2 image", Qemu("qcow2")),
    (0, b"QED\0", "a QED image", Qemu("qed")),
    (0, b"KDMV", "a VMDK image", Qemu("vmdk")),
    (0, b"COWD", "a VMDK image", Qemu("vmdk")),
    (0, b"\xbe\xba\xfe\xca\0\0\0\0", "a VMDK seSparse extent", Qemu("vmdk")),
    (64, b"\x7f\x10\xda\xbe", "a VDI image", Qemu("vdi")),
    (0, b"vhdxfile", "a VHDX image", Qemu("vhdx")),
    (0, b"conectix", "a dynamic VHD image", Qemu("vpc")),
    (0, b"WithoutFreeSpace", "a Parallels image", Qemu("parallels")),
    (0, b"WithouFreSpacExt", "a Parallels image", Qemu("parallels")),
    (0, b"Bochs Virtual HD Image", "a Bochs image", Qemu("bochs")),
    (0, b"#!/bin/sh\n#V2.0 Format\n", "a cloop image", Qemu("cloop")),
    (0, b"\x3a\xff\x26\xed", "an Android sparse image", Convert("simg2img")),
    (0, b"sprs\0\0\0", "an Apple sparse image", Convert("hdiutil")),
    (0, b"EVF\t\r\n\xff\0", "an EWF image", Convert("ewfexport")),
    (0, b"EVF2\r\n\x81\0", "an EWF image", Convert("ewfexport")),
    (0, b"partclone-image", "a Partclone image", Convert("partclone.restore")),
    (0, b"\0ntfsclone-image", "an ntfsclone image", Convert("ntfsclone")),
    (0, b"\xfd7zXZ\0", "an xz file", Decompress("xz")),
    (0, b"\x28\xb5\x2f\xfd", "a zstd file", Decompress("zstd")),
    // The skippable frame with which pzstd begins a file.
    (0, b"\x50\x2a\x4d\x18", "a zstd file", Decompress("zstd")),
    (0, b"\x1f\x8b\x08", "a gzip file", Decompress("gzip")),
    (0, b"\x1f\x9d\x90", "a compress (.Z) file", Decompress("gzip")),
    // The magic number of the first block, after "BZh" and the block size.
    (4, b"1AY&SY", "a bzip2 file", Decompress("bzip2")),
    (0, b"\x04\x22\x4d\x18", "an lz4 file", Decompress("lz4")),
    (0, b"\x02\x21\x4c\x18", "an lz4 file", Decompress("lz4")),
    (0, b"LZIP\x01", "an lzip file", Decompress("lzip")),
    (0, b"\x89LZO\0\r\n\x1a\n", "an lzop file", Decompress("lzop")),
    (0, b"PK\x03\x04", "a zip archive", Archive),
    (0, b"PK\x07\x08", "a zip archive", Archive),
    (0, b"7z\xbc\xaf\x27\x1c", "a 7z archive", Archive),
    (0, b"Rar!\x1a\x07", "a RAR archive", Archive),
    (0, b"07070", "a cpio archive", Archive),
    (0, b"MSCF\0\0\0\0", "a cabinet archive", Archive),
    (0, b"MSWIM\0\0\0", "a WIM archive", Archive),
    (0, b"VMA\0\0\0\0\x01", "a Proxmox VMA archive", Archive),
];

pub fn detect_container(input: &impl Input) -> Option<Container> {
    // A tar archive begins with a file name, which may resemble any magic number.
    detect_tar(input)
        .or_else(|| detect_magic_number(input))
        .or_else(|| detect_lzma(input))
        .or_else(|| detect_descriptor(input))
        .or_else(|| detect_footer(input))
}

fn detect_magic_number(input: &impl Input) -> Option<Container> {
    let signature = SIGNATURES.iter().find(|(offset, magic, ..)| input.has_bytes(*offset, magic));
    signature.map(|&(.., description, extraction)| Container { description, extraction })
}

/// The oldest tar format has no magic number, so this verifies the checksum that every format has.
fn detect_tar(input: &impl Input) -> Option<Container> {
    let mut header: [u8; 512] = input.read_array(0)?;
    let checksum_field = &mut header[148..156];
    let digits = str::from_utf8(checksum_field).ok()?.trim_matches([' ', '\0']);
    let stored_checksum = u32::from_str_radix(digits, 8).ok()?;
    checksum_field.fill(b' ');
    (header.into_iter().map(u32::from).sum::<u32>() == stored_checksum)
        .then_some(Container { description: "a tar or OVA archive", extraction: Archive })
}

/// The legacy LZMA format has no magic number. This matches the default properties byte, a dictionary
/// size that is a power of two, and an uncompressed size that is unknown or less than 256 TiB.
fn detect_lzma(input: &impl Input) -> Option<Container> {
    let dictionary_size = u32::from_le_bytes(input.read_array(1)?);
    let uncompressed_size = u64::from_le_bytes(input.read_array(5)?);
    let is_lzma = input.has_bytes(0, b"\x5d")
        && dictionary_size.is_power_of_two()
        && matches!(uncompressed_size, 1..0x1_0000_0000_0000 | u64::MAX);
    is_lzma.then_some(Container { description: "an LZMA file", extraction: Decompress("xz") })
}

/// A descriptor is a text file that names the files which hold the disk.
fn detect_descriptor(input: &impl Input) -> Option<Container> {
    let bytes = input.read(0, input.length().min(MAX_TEXT_LENGTH) as usize)?;
    let text = String::from_utf8_lossy(bytes.split(|&byte| byte == 0).next()?);
    let text = text.trim_start_matches('\u{feff}');
    let is_vmdk_line = |line: &str| {
        ["# Disk DescriptorFile", "createType"].iter().any(|key| line.trim_start().starts_with(key))
    };
    if text.lines().any(is_vmdk_line) {
        return Some(Container { description: "a VMDK descriptor", extraction: Qemu("vmdk") });
    }
    let description = "an XML document, such as an OVF descriptor";
    text.starts_with("<?xml ").then_some(Container { description, extraction: Archive })
}

/// A footer counts only if the sizes in it describe the whole input. Otherwise it belongs to a file
/// that is stored at the end of a raw disk.
fn detect_footer(input: &impl Input) -> Option<Container> {
    let footer_offset = input.length().checked_sub(SECTOR_SIZE)?;
    let read_size = |offset| input.read_array(footer_offset + offset).map(u64::from_be_bytes);
    // The fields are VHD's current size, and the offset and length of a DMG's property list.
    if input.has_bytes(footer_offset, b"conectix") && read_size(48)? == footer_offset {
        return Some(Container { description: "a fixed VHD image", extraction: Qemu("vpc") });
    }
    let is_dmg = input.has_bytes(footer_offset, b"koly")
        && read_size(216)?.checked_add(read_size(224)?)? == footer_offset;
    is_dmg.then_some(Container { description: "an Apple DMG image", extraction: Qemu("dmg") })
}
