//! The security classes and scores of the ciphers.

use std::fmt;

/// The security class of a cipher.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum Class {
    /// The standard round count, a 256-bit key, and a maintained implementation.
    Recommended,
    /// Fewer rounds than standard, or a 128-bit key.
    Reduced,
    /// Implemented in this crate, because no maintained implementation exists.
    Experimental,
}

impl fmt::Display for Class {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(match self {
            Self::Recommended => "recommended",
            Self::Reduced => "reduced",
            Self::Experimental => "experimental",
        })
    }
}

/// The three scores of SwitchCrypt (Dickens et al.). Higher is better.
#[derive(Clone, Copy, Debug, PartialEq)]
pub struct Scores {
    /// From 0 for the weakest cipher of a family to 1 for the strongest.
    pub relative_rounds: f32,
    /// From 0, if key, nonce and plaintext determine the ciphertext, to 3.
    pub output_randomization: u8,
    /// 1 if the ciphertext is no longer than the plaintext, else 0.
    pub no_expansion: u8,
}
