//! The per-message state of Freestyle: the setup from the initial hashes, and then the blocks.

use zeroize::{Zeroize, ZeroizeOnDrop, Zeroizing};

use super::block::{self, COUNTER_INDEX, RoundSchedule, State};
use crate::adapter::xor;
use crate::suite::read_le_words;

pub const BLOCK_SIZE: usize = 64;
/// The initial hashes' round counts are digested in eight groups of this size.
const GROUP_SIZE: usize = 7;

#[derive(Clone, Copy)]
pub struct Parameters {
    pub schedule: RoundSchedule,
    pub pepper_bits: u32,
    pub initial_hashes: usize,
}

/// A message's state before its pepper is known.
pub struct Setup {
    parameters: Parameters,
    state: Zeroizing<State>,
}

impl Setup {
    pub fn new(parameters: Parameters, key: &[u8; 32], nonce: &[u8; 12]) -> Self {
        let Parameters { schedule, pepper_bits, initial_hashes } = parameters;
        let mut state = Zeroizing::new([0; 16]);
        state[..4].copy_from_slice(&read_le_words::<4>(b"expand 32-byte k"));
        state[4..COUNTER_INDEX].copy_from_slice(&read_le_words::<8>(key));
        state[COUNTER_INDEX + 1..].copy_from_slice(&read_le_words::<3>(nonce));
        state[0] ^= block::encode_parameters(schedule, pepper_bits, initial_hashes);
        block::precompute(&mut state);
        Self { parameters, state }
    }

    /// Selects a random pepper, and fills `hashes` with the initial hashes from which it can be
    /// recovered.
    pub fn generate_initial_hashes(&self, hashes: &mut [u8], mut next_random: impl FnMut() -> u32) {
        let pepper = next_random() % self.pepper_count();
        for (index, hash) in (0..).zip(hashes) {
            *hash = RoundSchedule::SETUP
                .run_to_random_round(&mut self.build_input(pepper, index), next_random());
        }
    }

    /// Finds the lowest pepper for which each of `hashes` matches a round. It can differ from the
    /// generated pepper, so encryption runs the same search as decryption.
    pub fn search_pepper(&self, hashes: &[u8]) -> Option<Session> {
        let mut rounds = Zeroizing::new([[0; GROUP_SIZE]; 8]);
        let pepper = (0..self.pepper_count()).find(|&pepper| {
            (0..).zip(hashes).zip(rounds.as_flattened_mut()).all(|((index, &hash), rounds)| {
                let stop =
                    RoundSchedule::SETUP.run_to_hash(&mut self.build_input(pepper, index), hash);
                stop.map(|stop| *rounds = stop.into()).is_some()
            })
        })?;
        Some(Session::new(self.parameters.schedule, self.build_input(pepper, 0), &rounds))
    }

    fn pepper_count(&self) -> u32 {
        1 << self.parameters.pepper_bits
    }

    fn build_input(&self, pepper: u32, index: u32) -> State {
        let mut input = *self.state;
        input[0] = input[0].wrapping_add(pepper);
        input[COUNTER_INDEX] = input[COUNTER_INDEX].wrapping_add(index);
        input
    }
}

/// A message's state before its next block.
#[derive(Zeroize, ZeroizeOnDrop)]
pub struct Session {
    #[zeroize(skip)]
    schedule: RoundSchedule,
    state: State,
    counter_mask: u32,
}

impl Session {
    /// Mixes `rounds`, the round counts of the setup blocks, into `state`.
    fn new(schedule: RoundSchedule, mut state: State, rounds: &[[u32; GROUP_SIZE]; 8]) -> Self {
        let digests = Zeroizing::new(rounds.map(|[a, b, c, d, e, f, g]| {
            block::absorb(block::absorb([0, 0], [a, b, c, d]), [e, f, g, a])[0]
        }));
        for word in 1..digests.len() {
            state[word] ^= digests[word];
        }
        block::precompute(&mut state);
        Self { schedule, state, counter_mask: digests[0] }
    }

    /// Returns the hash that decrypting the block needs.
    pub fn encrypt_block(&mut self, text: &mut [u8], random: u32) -> u8 {
        self.apply(text, |schedule, state| schedule.run_to_random_round(state, random))
    }

    /// Returns whether `hash` matches a round of this block.
    pub fn decrypt_block(&mut self, text: &mut [u8], hash: u8) -> bool {
        self.apply(text, |schedule, state| schedule.run_to_hash(state, hash)).is_some()
    }

    /// `text ^= run(state, with its counter masked) + state`
    fn apply<T>(&mut self, text: &mut [u8], run: impl FnOnce(RoundSchedule, &mut State) -> T) -> T {
        let mut mixed = self.state;
        mixed[COUNTER_INDEX] ^= self.counter_mask;
        let result = run(self.schedule, &mut mixed);
        let keystream: [_; 16] =
            std::array::from_fn(|word| mixed[word].wrapping_add(self.state[word]).to_le_bytes());
        xor(text, keystream.as_flattened());
        self.state[COUNTER_INDEX] = self.state[COUNTER_INDEX].wrapping_add(1);
        result
    }
}
