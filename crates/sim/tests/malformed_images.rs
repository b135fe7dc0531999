//! Malformed images that pass authentication. `fuzz/` uses the same harness.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use sluicebox_fuzz_harness::image as harness;

/// Generates 1 to 3 mutations. With more, the first validation would reject nearly every image.
fn generate_mutations() -> impl Strategy<Value = Vec<u8>> {
    vec(any::<[u8; harness::MUTATION_SIZE]>(), 1..4).prop_map(|mutations| mutations.concat())
}

#[test]
fn unmutated_image_is_intact() {
    for fuzz in
        [harness::fuzz_header, harness::fuzz_record, harness::fuzz_ring, harness::fuzz_nodes]
    {
        assert!(fuzz(&[]));
    }
}

#[test]
fn some_mutations_are_accepted_and_some_rejected() {
    for fuzz in
        [harness::fuzz_header, harness::fuzz_record, harness::fuzz_ring, harness::fuzz_nodes]
    {
        let results: Vec<_> =
            (0..=255).step_by(3).map(|offset| fuzz(&[offset, offset, 0, 0, 0x80])).collect();
        assert!(results.contains(&true) && results.contains(&false));
    }
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 300,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn mutated_header_causes_no_panic_or_unbounded_work(mutations in generate_mutations()) {
        harness::fuzz_header(&mutations);
    }

    #[test]
    fn mutated_record_causes_no_panic_or_unbounded_work(mutations in generate_mutations()) {
        harness::fuzz_record(&mutations);
    }

    #[test]
    fn mutated_ring_causes_no_panic_or_unbounded_work(mutations in generate_mutations()) {
        harness::fuzz_ring(&mutations);
    }

    #[test]
    fn mutated_node_causes_no_panic_or_unbounded_work(mutations in generate_mutations()) {
        harness::fuzz_nodes(&mutations);
    }
}
