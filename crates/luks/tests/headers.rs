//! Malformed, unsupported and damaged headers.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use sluicebox_fuzz_harness::luks::{
    self as harness, HEADER_COPY_SIZE, PASSPHRASE, build_luks2_image, build_metadata, open_volume,
    store_image,
};
use sluicebox_luks::{Budget, Error, Header};

/// Returns valid metadata with the last occurrence of `old` replaced by `new`.
fn edit_metadata(old: &str, new: &str) -> Vec<u8> {
    let mut json = build_metadata();
    let start = json.rfind(old).expect("the metadata contains `old`");
    json.replace_range(start..start + old.len(), new);
    json.into_bytes()
}

fn get_open_error(image: &[u8]) -> Option<Error> {
    open_volume(&store_image(image).1).err()
}

#[test]
fn the_unedited_seed_volumes_open() {
    assert_eq!((harness::fuzz_header(&[1]), harness::fuzz_header(&[2])), (Ok(()), Ok(())));
}

#[test]
fn insecure_unknown_and_too_costly_features_are_rejected_by_name() {
    let (xts, kdf) = (
        r#""aes-xts-plain64""#,
        r#""pbkdf2", "hash": "sha256", "iterations": 1, "time": 1, "memory": 64"#,
    );
    let argon2 =
        |time: u32, memory: u32| format!(r#""argon2id", "time": {time}, "memory": {memory}"#);
    let digest = build_metadata().rsplit_once(r#""digest": "#).unwrap().1[..46].to_owned();
    for (old, new, name) in [
        (xts, r#""cipher_null-ecb""#, "null cipher"),
        (r#"aes-xts-plain64", "key_size"#, r#"capi:ecb(cipher_null)", "key_size"#, "null cipher"),
        (xts, r#""aes-ecb""#, "aes-ecb"),
        ("4096}", r#"4096, "integrity": {"type": "hmac(sha256)"}}"#, "integrity"),
        ("4096}", "8192}", "8192 bytes"),
        ("4096}", r#"4096}, "1": {}"#, "2 segments"),
        (r#""crypt""#, r#""hw-opal""#, "hw-opal"),
        ("[]", r#"["opal"]"#, "requirement \"opal\""),
        ("[]", r#"["online-reencrypt-v2"]"#, "re-encryption"),
        (r#""luks2""#, r#""reencrypt""#, "re-encryption"),
        (r#""priority": 1"#, r#""priority": 0"#, "ignore"),
        (r#""stripes": 1"#, r#""stripes": 4294967295"#, "stripes"),
        (r#""iterations": 1"#, r#""iterations": 4294967295"#, "cost past the limit"),
        (kdf, &argon2(u32::MAX, 64), "cost past the limit"),
        (kdf, &argon2(1, u32::MAX), "Argon2 over"),
        (kdf, r#""scrypt""#, "scrypt"),
        (&digest, r#""""#, "digest's length is 0, expected 20 to 64"),
        (r#""36864""#, r#""33280""#, "overlaps the keyslots"),
        (r#""36864""#, r#""0""#, "detached"),
        (r#""dynamic""#, r#""18446744073709547520""#, "needs at least"),
        ("[]", &format!("[], \"deep\": {}", "[".repeat(9000)), "JSON"),
    ] {
        let storage = store_image(&build_luks2_image([(1, &edit_metadata(old, new)); 2], 4096)).1;
        let unlock = |header: Header| {
            header.unlock(storage.clone(), None, PASSPHRASE, Budget::new(1 << 30), true)
        };
        let error = Header::read(&*storage).and_then(unlock).err().expect(new).to_string();
        assert!(error.contains(name), "{new}: {error}");
    }
}

#[test]
fn the_newer_copy_is_used_even_if_unsupported_but_not_if_malformed() {
    let valid = build_metadata().into_bytes();
    let (reencrypting, malformed) =
        (edit_metadata("[]", r#"["online-reencrypt"]"#), edit_metadata("[]", "["));
    for newer in [0, 1] {
        let image = |new: &[u8], old: &[u8]| {
            let mut copies = [(1, old); 2];
            copies[newer] = (2, new);
            build_luks2_image(copies, 4096)
        };
        assert_eq!(get_open_error(&image(&reencrypting, &valid)), Some(Error::Reencrypting));
        assert_eq!(get_open_error(&image(&valid, &reencrypting)), None);
        assert_eq!(get_open_error(&image(&malformed, &valid)), None);
    }
}

#[test]
fn a_changed_byte_invalidates_only_its_own_copy() {
    let valid = build_luks2_image([(1, build_metadata().as_bytes()); 2], 4096);
    for offset in (0..512)
        .chain([4095, 4096, HEADER_COPY_SIZE - 1])
        .flat_map(|offset| [offset, HEADER_COPY_SIZE + offset])
    {
        let mut image = valid.clone();
        image[offset] ^= 3;
        let storage = store_image(&image).1;
        let is_unused_checksum = (480..512).contains(&(offset % HEADER_COPY_SIZE));
        let header = Header::read(&*storage).unwrap();
        assert_eq!(header.ignored_copy.is_none(), is_unused_checksum, "{offset}");
        assert!(open_volume(&storage).is_ok(), "{offset}");
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 3000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn an_edited_volume_is_rejected_or_works_without_changing_its_header(edits in vec(any::<u8>(), 5..18)) {
        let _ = harness::fuzz_header(&edits);
    }
}
