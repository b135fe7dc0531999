//! The contents of the NV index, and the rule for which counter states it accepts.
//!
//! After a crash the counter is ahead of its pin, so later states must be accepted. A higher count
//! does not prove that a state is later: it may come from a discarded history, or from an edit of
//! the file. So each writable open generates a random *term*, pins it before the first write, and
//! stores a MAC over the term in every state. A pin accepts the state whose digest it holds, and
//! the states of its own term that have a higher count.

use hmac::{Hmac, Mac};
use sha2::Sha256;
use zerocopy::little_endian::U64;
use zerocopy::{FromBytes, Immutable, IntoBytes};
use zeroize::Zeroizing;

use super::sha256;
use crate::keys::{Purpose, compute_hmac, derive_key};
use crate::{AuthKey, CounterState, DATA_SIZE, Data, PAYLOAD_SIZE};

pub(super) type Term = [u8; 16];

/// The contents of the NV index.
#[derive(Clone, Copy, PartialEq, FromBytes, IntoBytes, Immutable)]
#[repr(C)]
pub(super) struct Pin {
    pub(super) term: Term,
    count: U64,
    /// SHA-256 of the counter's data at that count.
    digest: [u8; 32],
}

/// The result of checking a counter's state against its pin.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Verdict {
    /// The state is the pinned one, or a later one of the same term.
    Verified,
    /// The TPM has no pin for the volume.
    NoPin,
    /// The counter is missing, older than its pin, on a diverged history, or forged.
    PinMismatch,
}

impl Pin {
    pub(super) fn new(term: Term, count: u64, data: &Data) -> Self {
        Self { term, count: count.into(), digest: sha256(&[data]) }
    }

    /// Creates a pin that accepts the states of `term` above `count`, and no state at `count`.
    pub(super) fn after(term: Term, count: u64) -> Self {
        Self { term, count: count.into(), digest: [0; 32] }
    }

    pub(super) fn count(&self) -> u64 {
        self.count.get()
    }

    pub(super) fn accepts(&self, key: &AuthKey, state: &CounterState) -> bool {
        let CounterState { count, data } = state;
        let has_valid_mac = || {
            compute_state_mac(key, &self.term, *count, data)
                .verify_slice(&data[PAYLOAD_SIZE..])
                .is_ok()
        };
        *self == Self::new(self.term, *count, data) || (*count > self.count() && has_valid_mac())
    }
}

impl Verdict {
    /// Checks `state` against `pin`. The state's MAC may be under any of `keys`.
    pub(super) fn from_state(
        pin: Option<Pin>,
        keys: &[&AuthKey],
        state: Option<&CounterState>,
    ) -> Self {
        match (pin, state) {
            (None, _) => Self::NoPin,
            (Some(pin), Some(state)) if keys.iter().any(|key| pin.accepts(key, state)) => {
                Self::Verified
            }
            (Some(_), _) => Self::PinMismatch,
        }
    }
}

/// Returns `data` with the MAC for `term` and `count` after the payload.
pub(super) fn add_state_mac(
    key: &AuthKey,
    term: &Term,
    count: u64,
    data: &Data,
) -> Zeroizing<Data> {
    let mut output = Zeroizing::new(*data);
    let tag = compute_state_mac(key, term, count, data).finalize().into_bytes();
    output[PAYLOAD_SIZE..DATA_SIZE].copy_from_slice(&tag);
    output
}

/// HMAC-SHA256(state MAC key, term ‖ count ‖ payload)
fn compute_state_mac(key: &AuthKey, term: &Term, count: u64, data: &Data) -> Hmac<Sha256> {
    compute_hmac(
        &derive_key(key, Purpose::StateMac),
        &[term, &count.to_le_bytes(), &data[..PAYLOAD_SIZE]],
    )
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{KEY, create_data};

    const TERM: Term = [1; 16];
    const OTHER_TERM: Term = [2; 16];

    fn create_state(term: &Term, count: u64) -> CounterState {
        CounterState { count, data: add_state_mac(&KEY, term, count, &create_data(count)) }
    }

    fn list_accepted_counts(pin: &Pin, term: &Term) -> Vec<u64> {
        (0..8).filter(|&count| pin.accepts(&KEY, &create_state(term, count))).collect()
    }

    #[test]
    fn a_pin_accepts_its_state_and_later_states_of_its_term() {
        let pin = Pin::new(TERM, 5, &create_state(&TERM, 5).data);
        assert_eq!(list_accepted_counts(&pin, &TERM), [5, 6, 7]);
        assert!(list_accepted_counts(&pin, &OTHER_TERM).is_empty());
    }

    #[test]
    fn a_new_term_accepts_only_its_initial_state_from_the_previous_term() {
        let pin = Pin::new(TERM, 5, &create_state(&OTHER_TERM, 5).data);
        assert_eq!(list_accepted_counts(&pin, &OTHER_TERM), [5]);
        assert_eq!(list_accepted_counts(&pin, &TERM), [6, 7]);
        assert!(list_accepted_counts(&Pin::after(TERM, 5), &OTHER_TERM).is_empty());
    }

    #[test]
    fn an_edited_state_is_rejected() {
        let pin = Pin::new(TERM, 5, &create_state(&TERM, 5).data);
        for count in [4, 5, 6] {
            assert!(!pin.accepts(&KEY, &CounterState { count: 9, ..create_state(&TERM, count) }));
            for offset in 0..DATA_SIZE {
                let mut edited = create_state(&TERM, count);
                edited.data[offset] ^= 1;
                assert!(!pin.accepts(&KEY, &edited));
            }
        }
    }
}
