//! Builds minimal LUKS1 and LUKS2 images, and checks the invariants of a mutated header.

use std::fs::File;
use std::os::unix::fs::FileExt;
use std::sync::Arc;

use aes::Aes128;
use aes::cipher::KeyInit;
use base64ct::{Base64, Encoding};
use sha2::{Digest, Sha256};
use sluicebox_block::BlockDevice;
use sluicebox_block::Storage;
use sluicebox_luks::{Budget, Header, Result, Volume};
use sluicebox_storage::FileStorage;

/// The passphrase of the only keyslot.
pub const PASSPHRASE: &[u8] = b"passphrase";
/// The size of one copy of the LUKS2 header, in bytes.
pub const HEADER_COPY_SIZE: usize = 16 << 10;
const KEYSLOT_OFFSET: usize = 2 * HEADER_COPY_SIZE;
/// The offset of the encrypted data.
pub const DATA_OFFSET: usize = KEYSLOT_OFFSET + 4096;
const KEY: [u8; 32] = *b"the data's key, the tweak's key.";
const SALT: [u8; 32] = [5; 32];
const BUDGET: Budget = Budget { memory: 24 << 20, work: 4 << 20 };

/// The JSON values that a mutation can substitute.
const VALUES: &str = r#"0 1 2 -1 32 48 64 512 513 4000 4096 65536 4294967295 1e99 null [] {} ["0"] "" "0" "1"
    "512" "32768" "33280" "36352" "18446744073709551104" "18446744073709551615" "dynamic" "AAAA"
    "argon2i" "argon2id" "sha1" "sha512" "aes-cbc-essiv:sha256" "cipher_null-ecb" "reencrypt" "linear""#;

fn derive_key(input: &[u8]) -> [u8; 32] {
    pbkdf2::pbkdf2_hmac_array::<Sha256, 32>(input, &SALT, 1)
}

/// Returns the JSON metadata of a volume that has one keyslot with one stripe.
pub fn build_metadata() -> String {
    let [salt, digest] = [SALT, derive_key(&KEY)]
        .map(|bytes| Base64::encode(&bytes, &mut [0; 44]).unwrap().to_owned());
    format!(
        r#"{{"keyslots": {{"0": {{"type": "luks2", "key_size": 32, "priority": 1,
            "af": {{"type": "luks1", "stripes": 1, "hash": "sha256"}},
            "area": {{"type": "raw", "offset": "{KEYSLOT_OFFSET}", "encryption": "aes-xts-plain64", "key_size": 32}},
            "kdf": {{"type": "pbkdf2", "hash": "sha256", "iterations": 1, "time": 1, "memory": 64, "cpus": 1,
                "salt": "{salt}"}}}}}},
        "segments": {{"0": {{"type": "crypt", "offset": "{DATA_OFFSET}", "size": "dynamic", "iv_tweak": "0",
            "encryption": "aes-xts-plain64", "sector_size": 4096}}}},
        "digests": {{"0": {{"type": "pbkdf2", "keyslots": ["0"], "segments": ["0"], "hash": "sha256",
            "iterations": 1, "salt": "{salt}", "digest": "{digest}"}}}},
        "config": {{"keyslots_size": "4096", "requirements": {{"mandatory": []}}}}}}"#
    )
}

fn write_fields(image: &mut [u8], fields: &[(usize, &[u8])]) {
    for (offset, bytes) in fields {
        image[*offset..][..bytes.len()].copy_from_slice(bytes);
    }
}

/// Returns an image with an empty header, a keyslot and `size` bytes of data.
fn build_blank_image(size: usize) -> Vec<u8> {
    let mut image = vec![0; DATA_OFFSET + size];
    write_fields(&mut image, &[(KEYSLOT_OFFSET, &KEY)]);
    let key = derive_key(PASSPHRASE);
    let [data, tweak] = [&key[..16], &key[16..]].map(|key| Aes128::new_from_slice(key).unwrap());
    xts_mode::Xts128::new(data, tweak)
        .encrypt_sector(&mut image[KEYSLOT_OFFSET..][..512], [0; 16].into());
    image
}

fn build_luks1_image(size: usize) -> Vec<u8> {
    let (mut image, encode_u32) =
        (build_blank_image(size), |number: usize| (number as u32).to_be_bytes());
    write_fields(
        &mut image,
        &[(0, b"LUKS\xba\xbe\0\x01aes"), (40, b"xts-plain64"), (72, b"sha256")],
    );
    write_fields(
        &mut image,
        &[
            (104, &encode_u32(DATA_OFFSET / 512)),
            (108, &encode_u32(32)),
            (112, &derive_key(&KEY)[..20]),
        ],
    );
    write_fields(
        &mut image,
        &[(132, &SALT), (164, &encode_u32(1)), (208, &encode_u32(0xac71f3)), (212, &encode_u32(1))],
    );
    write_fields(
        &mut image,
        &[(216, &SALT), (248, &encode_u32(KEYSLOT_OFFSET / 512)), (252, &encode_u32(1))],
    );
    (1..8).for_each(|slot| write_fields(&mut image, &[(208 + 48 * slot, &encode_u32(0xdead))]));
    image
}

/// Returns an image with `size` bytes of data. `copies` gives the sequence number and the JSON
/// metadata of each header copy.
pub fn build_luks2_image(copies: [(u8, &[u8]); 2], size: usize) -> Vec<u8> {
    let (mut image, encode_u64) =
        (build_blank_image(size), |number: usize| (number as u64).to_be_bytes());
    for ((sequence, json), (offset, magic)) in
        copies.into_iter().zip([(0, b"LUKS"), (HEADER_COPY_SIZE, b"SKUL")])
    {
        let copy = &mut image[offset..][..HEADER_COPY_SIZE];
        write_fields(
            copy,
            &[
                (0, magic),
                (4, b"\xba\xbe\0\x02"),
                (8, &encode_u64(HEADER_COPY_SIZE)),
                (23, &[sequence]),
            ],
        );
        write_fields(
            copy,
            &[
                (72, b"sha256"),
                (256, &encode_u64(offset)),
                (4096, &json[..json.len().min(HEADER_COPY_SIZE - 4096)]),
            ],
        );
        update_checksum(copy);
    }
    image
}

fn update_checksum(copy: &mut [u8]) {
    copy[448..512].fill(0);
    let checksum = Sha256::digest(&*copy);
    write_fields(copy, &[(448, &checksum)]);
}

/// Writes `image` to a temporary file, and returns the file and a [`Storage`] on it.
pub fn store_image(image: &[u8]) -> (File, Arc<dyn Storage>) {
    let file = tempfile::tempfile().unwrap();
    file.write_all_at(image, 0).unwrap();
    (file.try_clone().unwrap(), Arc::new(FileStorage::unlocked(file).unwrap()))
}

/// Reads the header from `storage`, and unlocks the volume for writing.
pub fn open_volume(storage: &Arc<dyn Storage>) -> Result<Volume> {
    Header::read(&**storage)?.unlock(storage.clone(), None, PASSPHRASE, BUDGET, true)
}

/// Decodes `input` as a LUKS version and mutations of a valid image. If the result opens, checks
/// that writes can be read back, do not extend the file and leave the header intact.
pub fn fuzz_header(input: &[u8]) -> Result<()> {
    let (file, storage) = store_image(&build_mutated_image(input));
    let (length, volume) = (storage.length().unwrap(), open_volume(&storage)?);
    let plaintext = Vec::from_iter((0..=250).cycle().take(volume.size() as usize));
    volume.write(0, &mut plaintext.clone()).unwrap();
    let mut actual = vec![0; plaintext.len()];
    open_volume(&storage).expect("a write damaged the header").read(0, &mut actual).unwrap();
    assert!(actual == plaintext, "the data read back differs from the data written");
    assert_eq!(file.metadata().unwrap().len(), length);
    Ok(())
}

fn build_mutated_image(input: &[u8]) -> Vec<u8> {
    let (version, input) = input.split_first().unwrap_or((&0, &[]));
    let mutations = input.as_chunks().0.iter().map(|&[kind, low, high, value]| {
        (kind % 8, usize::from(u16::from_le_bytes([low, high])), value)
    });
    let mut json = build_metadata().into_bytes();
    for (kind, offset, value) in mutations.clone() {
        let offset = offset % json.len();
        match kind {
            0..3 => replace_value(&mut json, offset, value),
            3 => json[offset] = value,
            _ => {}
        }
    }
    let is_luks1 = version % 4 == 1;
    let mut image =
        if is_luks1 { build_luks1_image(8192) } else { build_luks2_image([(1, &json); 2], 8192) };
    let mut length = image.len();
    for (kind, offset, value) in mutations {
        let copy = &mut image[if is_luks1 { 0 } else { (offset >> 15) * HEADER_COPY_SIZE }..]
            [..HEADER_COPY_SIZE];
        match kind {
            4..7 => copy[offset % 512] = value,
            7 => length = length.min(offset),
            _ => {}
        }
        if kind < 6 && !is_luks1 {
            update_checksum(copy);
        }
    }
    image.truncate(length);
    image
}

/// Replaces the first JSON value after `offset` that is not an object with entry `choice` of
/// `VALUES`.
fn replace_value(json: &mut Vec<u8>, offset: usize, choice: u8) {
    let is_start = |index: &usize| json[..*index].ends_with(b"\": ") && json[*index] != b'{';
    let Some(start) = (offset..json.len()).find(is_start) else { return };
    let length = json[start..].iter().take_while(|byte| !b",}".contains(byte)).count();
    let value = VALUES.split_whitespace().cycle().nth(choice.into()).unwrap();
    json.splice(start..start + length, value.bytes());
}
