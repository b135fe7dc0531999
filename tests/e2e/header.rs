//! Headers that are modified without the key, with valid checksums.

use sluicebox_test_support::{MIB, Sandbox};

const VERSION_OFFSET: usize = 8;

#[test]
fn a_header_with_a_modified_cipher_is_rejected() {
    let sandbox = Sandbox::with_volume("8M");
    let image = sandbox.read_file("disk.img");
    // The cipher ID follows the first region's size, and its nugget map of one range.
    let size = (8 * MIB as u64).to_le_bytes();
    let cipher_offset = image.windows(8).position(|bytes| bytes == size).unwrap() + size.len() + 12;

    let mut has_parsed_a_header = false;
    for cipher in [0, 1, 2, 255].into_iter().filter(|&id| id != image[cipher_offset]) {
        sandbox.write_image_with_header_byte(&image, cipher_offset, cipher);
        let info = sandbox.run_successfully("sluicebox info disk.img --json || true");
        has_parsed_a_header |= info.stdout.contains("cipher");
        sandbox.assert_rejected(6, "sluicebox serve disk.img $open --run true");
        sandbox.assert_rejected(
            6,
            "sluicebox adopt disk.img $open --yes --accept-loss --accept-rollback",
        );
    }
    assert!(has_parsed_a_header, "no modified header was parsed");
}

#[test]
fn a_newer_format_version_exits_with_status_4() {
    let sandbox = Sandbox::with_volume("8M");
    sandbox.write_image_with_header_byte(&sandbox.read_file("disk.img"), VERSION_OFFSET, 99);
    for command in ["info disk.img", "serve disk.img $open"] {
        sandbox
            .assert_rejected(4, &format!("sluicebox {command}"))
            .assert_output_contains("99")
            .assert_output_contains("newer");
    }
}
