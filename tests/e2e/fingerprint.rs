//! `fingerprint`.

use serde_json::json;
use sluicebox_test_support::{MIB, Sandbox, generate_bytes};

/// Computes the fingerprint of `file` as `docs/guide/downloads.md` defines it, without a Merkle tree library.
fn compute_reference_fingerprint(file: &[u8]) -> String {
    let hash =
        |kind, data: &[u8]| blake3::derive_key(&format!("sluicebox fingerprint 1 {kind}"), data);
    let pad = |chunk: &[u8]| [chunk, &vec![0; MIB - chunk.len()]].concat();
    let mut level: Vec<_> = file.chunks(MIB).map(|chunk| hash("chunk", &pad(chunk))).collect();
    level.push(hash("length", &(file.len() as u64).to_le_bytes()));
    while level.len() > 1 {
        let hash_pair =
            |pair: &[_]| if let [only] = pair { *only } else { hash("node", pair.as_flattened()) };
        level = level.chunks(2).map(hash_pair).collect();
    }
    hex::encode(level[0])
}

#[test]
fn sparse_and_dense_copies_have_the_fingerprint_that_the_manual_defines() {
    let sandbox = Sandbox::new();
    let holes = [vec![0; MIB + 5], generate_bytes(1, MIB), vec![0; 3 * MIB], vec![1], vec![0; MIB]];
    for file in
        [vec![], vec![0], vec![0; 2], vec![0; MIB], generate_bytes(2, 3 * MIB + 1), holes.concat()]
    {
        sandbox.write_file("dense", &file);
        let script = "cp --sparse=always dense sparse; sluicebox fingerprint dense; sluicebox fingerprint sparse";
        assert_eq!(
            sandbox.run_successfully(script).stdout,
            format!("{}\n", compute_reference_fingerprint(&file)).repeat(2)
        );
    }
}

#[test]
fn a_manifest_locates_the_differences_in_a_15_tib_sparse_file() {
    let sandbox = Sandbox::new();
    let saved = sandbox.run_successfully(
        "
        put() { printf $2 | dd of=$1 bs=1 seek=$3 conv=notrunc status=none; }
        truncate --size 15T original
        put original one 100; put original two $((1 << 42))
        sluicebox fingerprint original --save manifest --json
        cp original copy
        sluicebox fingerprint copy --compare manifest >&2
        put copy ONE 100; put copy new $(((1 << 41) - 1))
        truncate --size -1 copy",
    );
    let report = sandbox
        .assert_exit_status(6, "sluicebox fingerprint copy --compare manifest --json")
        .parse_json();
    assert_eq!(report["expected"], saved.parse_json());
    let expected = json!([
        { "offset": 0, "length": MIB },
        { "offset": (1 << 41) - MIB, "length": 2 * MIB },
        { "offset": (15_u64 << 40) - 1, "length": 1 },
    ]);
    assert_eq!(report["differences"], expected);
    sandbox
        .assert_exit_status(6, "sluicebox fingerprint copy --compare manifest")
        .assert_output_contains("offset 0, length 1048576");
}

#[test]
fn an_invalid_manifest_is_rejected_and_no_file_is_overwritten() {
    let sandbox = Sandbox::with_volume("8M");
    sandbox.run_successfully(
        "sluicebox fingerprint disk.img --save manifest; head -n -1 manifest >short",
    );
    sandbox
        .assert_rejected(4, "sluicebox fingerprint disk.img --compare short")
        .assert_output_contains("truncated");
    for other in ["disk.img", "key", "missing", "."] {
        sandbox
            .assert_rejected(4, &format!("sluicebox fingerprint disk.img --compare {other}"))
            .assert_output_contains("manifest");
    }
    sandbox.assert_rejected(5, "sluicebox fingerprint key --save disk.img");
}

#[test]
fn fingerprint_rejects_an_image_with_a_writable_server() {
    let sandbox = Sandbox::with_volume("8M");
    sandbox.run_session(|_| sandbox.assert_exit_status(5, "sluicebox fingerprint disk.img"));
}
