//! The Freestyle block function: ChaCha rounds that stop at a round identified by a one-byte hash
//! of the state.

pub type State = [u32; 16];

pub const COUNTER_INDEX: usize = 12;
/// The number of rounds that run once per message and count towards every block's rounds.
const PRECOMPUTED_ROUNDS: u8 = 4;

/// The round counts at which a block may stop: `min` to `max`, in steps of `interval`.
#[derive(Clone, Copy)]
pub struct RoundSchedule {
    min: u8,
    max: u8,
    interval: u8,
}

impl RoundSchedule {
    /// The schedule of the setup blocks, which is the same for all parameters.
    pub const SETUP: Self = Self { min: 8, max: 32, interval: 1 };

    /// From `min` to `max`, in steps of their greatest common divisor.
    pub const fn new(min: u8, max: u8) -> Self {
        let mut interval = min;
        while !(min.is_multiple_of(interval) && max.is_multiple_of(interval)) {
            interval -= 1;
        }
        Self { min, max, interval }
    }

    /// Runs `state` to the round that `random` selects. Returns that round's hash.
    pub fn run_to_random_round(self, state: &mut State, random: u32) -> u8 {
        let choices = u32::from((self.max - self.min) / self.interval + 1);
        let chosen = self.min + self.interval * (random % choices) as u8;
        self.run(state, |rounds, _| rounds == chosen)
            .expect("the chosen round count is in the schedule")
            .1
    }

    /// Runs `state` to the round whose hash is `expected_hash`, if there is one. Returns the round
    /// count.
    pub fn run_to_hash(self, state: &mut State, expected_hash: u8) -> Option<u8> {
        self.run(state, |_, hash| hash == expected_hash).map(|(rounds, _)| rounds)
    }

    /// Returns the round count and hash of the first permitted round for which `should_stop` is
    /// true.
    fn run(self, state: &mut State, should_stop: impl Fn(u8, u8) -> bool) -> Option<(u8, u8)> {
        let mut used_hashes = [false; 256];
        let (mut hash, mut next_stop) = (0, self.min);
        for number in PRECOMPUTED_ROUNDS + 1..self.max + 1 {
            round(state, number);
            if number < next_stop {
                continue;
            }
            let diagonal = [state[3], state[6], state[9], state[12]];
            hash = absorb([number.into(), u32::from(hash)], diagonal)[0] as u8;
            // Linear probing makes the hashes within one block distinct.
            while std::mem::replace(&mut used_hashes[usize::from(hash)], true) {
                hash = hash.wrapping_add(1);
            }
            if should_stop(number, hash) {
                return Some((number, hash));
            }
            next_stop += self.interval;
        }
        None
    }
}

/// Returns the state word that encodes the parameters.
pub fn encode_parameters(schedule: RoundSchedule, pepper_bits: u32, initial_hashes: usize) -> u32 {
    let rounds = u32::from_be_bytes([schedule.min, schedule.max, 0, PRECOMPUTED_ROUNDS]);
    rounds | pepper_bits << 10 | (initial_hashes as u32) << 4
}

pub fn precompute(state: &mut State) {
    for number in 1..=PRECOMPUTED_ROUNDS {
        round(state, number);
    }
}

/// Freestyle's hash step: a quarter round in which two of the four words are input.
pub fn absorb([mut x, mut y]: [u32; 2], [a, b, c, d]: [u32; 4]) -> [u32; 2] {
    add_xor_rotate(&mut x, a, &mut y, 16);
    add_xor_rotate(&mut y, b, &mut x, 12);
    add_xor_rotate(&mut x, c, &mut y, 8);
    add_xor_rotate(&mut y, d, &mut x, 7);
    [x, y]
}

/// ChaCha's round: on the columns if `number` is odd, else on the diagonals.
#[inline(always)]
fn round(state: &mut State, number: u8) {
    if number % 2 == 1 { quarter_rounds::<0>(state) } else { quarter_rounds::<1>(state) }
}

#[inline(always)]
fn quarter_rounds<const DIAGONAL_OFFSET: usize>(state: &mut State) {
    for column in 0..4 {
        let word_index = |row: usize| 4 * row + (column + DIAGONAL_OFFSET * row) % 4;
        let (mut a, mut b, mut c, mut d) = (
            state[word_index(0)],
            state[word_index(1)],
            state[word_index(2)],
            state[word_index(3)],
        );
        add_xor_rotate(&mut a, b, &mut d, 16);
        add_xor_rotate(&mut c, d, &mut b, 12);
        add_xor_rotate(&mut a, b, &mut d, 8);
        add_xor_rotate(&mut c, d, &mut b, 7);
        (state[word_index(0)], state[word_index(1)], state[word_index(2)], state[word_index(3)]) =
            (a, b, c, d);
    }
}

#[inline(always)]
fn add_xor_rotate(sum: &mut u32, addend: u32, rotated: &mut u32, bits: u32) {
    *sum = sum.wrapping_add(addend);
    *rotated = (*rotated ^ *sum).rotate_left(bits);
}
