//! The parsers, on arbitrary and on nearly valid input.

use proptest::collection::vec;
use proptest::prelude::*;
use proptest::test_runner::RngSeed;
use sluicebox_fuzz_harness::counter as harness;

#[test]
fn the_counter_lifecycle_succeeds_with_unedited_tpm_responses() {
    assert!(harness::fuzz_tpm_responses(&[]));
}

proptest! {
    #![proptest_config(ProptestConfig {
        cases: 1000,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..ProptestConfig::default()
    })]

    #[test]
    fn a_damaged_counter_is_rejected_or_continues_from_a_written_state(edits in vec(any::<u8>(), 0..40)) {
        harness::fuzz_counter_file(&edits);
    }

    #[test]
    fn no_edit_of_a_tpms_responses_causes_a_panic_or_gets_an_old_counter_accepted(
        edits in vec(any::<u8>(), 4..16),
    ) {
        harness::fuzz_tpm_responses(&edits);
    }

    #[test]
    fn a_parsed_tcti_round_trips_through_display(
        text in "(device|swtpm|/)?:?((path|host|port)=[ /=é0-9]{0,4},?){0,3}",
    ) {
        harness::fuzz_tcti(&text);
    }
}
