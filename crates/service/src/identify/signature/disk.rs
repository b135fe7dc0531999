//! Signatures of the partition tables, file systems and volume managers on a raw disk.

use std::ops::Range;

use super::Input;

const KIB: u64 = 1024;
const MBR_TABLE_OFFSET: u64 = 446;
const EXT_SUPERBLOCK_OFFSET: u64 = KIB;
/// A swap signature ends at the end of the first page, for each page size that Linux has.
const SWAP_OFFSETS: &[u64] = &[4 * KIB - 10, 8 * KIB - 10, 16 * KIB - 10, 64 * KIB - 10];

/// The possible offsets and the value of a magic number, and the contents that it identifies.
/// Each value has at least 32 bits, so that a randomly damaged volume header does not match.
const SIGNATURES: &[(&[u64], &[u8], &str)] = &[
    (&[512, 4 * KIB], b"EFI PART", "a GPT partition table"),
    (&[24, 512 + 24, 1024 + 24, 1536 + 24], b"LVM2 001", "an LVM physical volume"),
    (&[0, 4 * KIB], b"\xfc\x4e\x2b\xa9", "a Linux RAID member"),
    (&[4 * KIB + 24], b"\xc6\x85\x73\xf6", "a bcache or bcachefs device"),
    (&[0], b"bluestore block device", "a Ceph BlueStore device"),
    (&[0], b"dmvdo001", "a VDO device"),
    (&[0], b"integrt\0", "a dm-integrity device"),
    (&[0], b"verity\0\0", "a dm-verity hash device"),
    (&[128 * KIB - 40], b"\x11\x7a\x0c\xb1\x7a\xda\x10\x02", "a ZFS pool member"),
    (&[3], b"-FVE-FS-", "a BitLocker volume"),
    (SWAP_OFFSETS, b"SWAPSPACE2", "a swap area"),
    (SWAP_OFFSETS, b"SWAP-SPACE", "a swap area"),
    (SWAP_OFFSETS, b"S1SUSPEND", "a hibernation image"),
    (SWAP_OFFSETS, b"S2SUSPEND", "a hibernation image"),
    (SWAP_OFFSETS, b"ULSUSPEND", "a hibernation image"),
    (SWAP_OFFSETS, b"LINHIB0001", "a hibernation image"),
    (&[0], b"XFSB", "an XFS file system"),
    (&[64 * KIB + 64], b"_BHRfS_M", "a btrfs file system"),
    (&[KIB], b"\x10\x20\xf5\xf2", "an F2FS file system"),
    (&[KIB], b"\xe2\xe1\xf5\xe0", "an EROFS file system"),
    (&[3], b"NTFS    ", "an NTFS file system"),
    (&[3], b"EXFAT   ", "an exFAT file system"),
    (&[3], b"ReFS\0", "a ReFS file system"),
    (&[54], b"FAT12   ", "a FAT file system"),
    (&[54], b"FAT16   ", "a FAT file system"),
    (&[82], b"FAT32   ", "a FAT file system"),
    (&[32], b"NXSB", "an APFS container"),
    (&[KIB], b"H+\0\x04", "an HFS+ file system"),
    (&[KIB], b"HX\0\x05", "an HFS+ file system"),
    (&[0], b"hsqs", "a SquashFS file system"),
    (&[32 * KIB + 1], b"CD001", "an ISO 9660 file system"),
    (&[32 * KIB + 1], b"BEA01", "a UDF file system"),
    (&[32 * KIB], b"JFS1", "a JFS file system"),
    (&[64 * KIB + 52], b"ReIsEr", "a ReiserFS file system"),
    (&[64 * KIB], b"\x01\x16\x19\x70", "a GFS2 file system"),
    (&[KIB, 2 * KIB, 4 * KIB, 8 * KIB], b"OCFSV2", "an OCFS2 file system"),
];

/// Describes the contents whose signature starts at an offset in `range`.
pub fn detect_contents(input: &impl Input, range: Range<u64>) -> Option<&'static str> {
    let signature = SIGNATURES.iter().find(|(offsets, magic, _)| {
        offsets.iter().any(|offset| range.contains(offset) && input.has_bytes(*offset, magic))
    });
    if let Some((.., description)) = signature {
        Some(description)
    } else if range.contains(&EXT_SUPERBLOCK_OFFSET) && has_ext_superblock(input) {
        Some("an ext2, ext3 or ext4 file system")
    } else if range.contains(&MBR_TABLE_OFFSET) && has_mbr(input) {
        Some("an MBR partition table")
    } else {
        None
    }
}

/// The magic number has only 16 bits, so this also checks `s_log_block_size` and `s_rev_level`.
fn has_ext_superblock(input: &impl Input) -> bool {
    let is_at_most = |offset: u64, maximum: u32| {
        let field = input.read_array(EXT_SUPERBLOCK_OFFSET + offset);
        field.is_some_and(|bytes| u32::from_le_bytes(bytes) <= maximum)
    };
    input.has_bytes(EXT_SUPERBLOCK_OFFSET + 56, b"\x53\xef")
        && is_at_most(24, 6)
        && is_at_most(76, 1)
}

/// The magic number has only 16 bits, so this also checks the boot flag of each of the four entries.
fn has_mbr(input: &impl Input) -> bool {
    let has_valid_boot_flag =
        |index: u64| matches!(input.read_array(MBR_TABLE_OFFSET + 16 * index), Some([0 | 0x80]));
    input.has_bytes(510, b"\x55\xaa") && (0..4).all(has_valid_boot_flag)
}
