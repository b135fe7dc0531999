//! The simulator's random number generator.

/// The source of every random choice. Its output for a seed is the same on every machine and in
/// every version of `rand`. Adding, removing or reordering a draw changes what each seed replays.
pub type SimRng = rand::rngs::Xoshiro256PlusPlus;
