//! The table of ciphers, with their names and their on-disk numbers.

use std::str::FromStr;
use std::sync::LazyLock;
use std::{env, fmt};

use crate::adapter::EncryptThenMac;
use crate::profile::Class::{self, Experimental, Recommended, Reduced};
use crate::selftest::{self, Implementation};
use crate::suite::*;
use crate::{Batched, Cipher, KeyedCipher, MAX_EXPANSION, Scores};

/// Number, name, class, key bits, relative rounds and output randomization.
static REGISTRY: &[RegistryEntry] = &[
    create_entry::<ChaCha20Poly1305>(1, "chacha20-poly1305", Recommended, 256, 1.0, 0),
    create_entry::<Aegis>(2, "aegis-256x", Recommended, 256, 1.0, 0),
    create_entry::<EncryptThenMac<ChaCha8>>(3, "chacha8", Reduced, 256, 0.0, 0),
    create_entry::<EncryptThenMac<ChaCha12>>(4, "chacha12", Reduced, 256, 0.5, 0),
    create_entry::<EncryptThenMac<Salsa8>>(5, "salsa8", Reduced, 256, 0.0, 0),
    create_entry::<EncryptThenMac<Salsa12>>(6, "salsa12", Reduced, 256, 0.5, 0),
    create_entry::<EncryptThenMac<Salsa20>>(7, "salsa20", Recommended, 256, 1.0, 0),
    create_entry::<EncryptThenMac<Hc128>>(8, "hc-128", Reduced, 128, 0.0, 0),
    create_entry::<EncryptThenMac<Hc256>>(9, "hc-256", Recommended, 256, 1.0, 0),
    create_entry::<EncryptThenMac<Rabbit>>(10, "rabbit", Reduced, 128, 1.0, 0),
    create_entry::<EncryptThenMac<Sosemanuk>>(11, "sosemanuk", Experimental, 256, 1.0, 0),
    create_entry::<EncryptThenMac<AesCtr>>(12, "aes-256-ctr", Recommended, 256, 1.0, 0),
    create_entry::<EncryptThenMac<AesXts>>(13, "aes-256-xts", Recommended, 256, 1.0, 0),
    create_entry::<AesGcm>(14, "aes-256-gcm", Recommended, 256, 1.0, 0),
    create_entry::<EncryptThenMac<Freestyle<8, 20, 8>>>(
        15,
        "freestyle-fast",
        Experimental,
        256,
        0.0,
        1,
    ),
    create_entry::<EncryptThenMac<Freestyle<12, 28, 10>>>(
        16,
        "freestyle-balanced",
        Experimental,
        256,
        0.5,
        2,
    ),
    create_entry::<EncryptThenMac<Freestyle<20, 36, 12>>>(
        17,
        "freestyle-secure",
        Experimental,
        256,
        1.0,
        3,
    ),
];

/// The cipher numbers, from fastest to slowest according to the manual's speed table.
const SPEED_RANKING: [u8; REGISTRY.len()] =
    [2, 14, 12, 1, 3, 4, 5, 11, 6, 10, 13, 8, 7, 9, 15, 16, 17];

struct RegistryEntry {
    /// Stored with every flake, so never changed or reused. Zero means "no cipher".
    number: u8,
    name: &'static str,
    class: Class,
    key_bits: u16,
    scores: Scores,
    expansion: usize,
    supports_precomputation: bool,
    cipher: &'static dyn Cipher,
}

const fn create_entry<K: KeyedCipher + 'static>(
    number: u8,
    name: &'static str,
    class: Class,
    key_bits: u16,
    relative_rounds: f32,
    output_randomization: u8,
) -> RegistryEntry {
    assert!(number != 0 && (number as usize) < CipherId::NUMBER_LIMIT);
    assert!(K::EXPANSION <= MAX_EXPANSION);
    let no_expansion = (K::EXPANSION == 0) as u8;
    RegistryEntry {
        number,
        name,
        class,
        key_bits,
        scores: Scores { relative_rounds, output_randomization, no_expansion },
        expansion: K::EXPANSION,
        supports_precomputation: K::SUPPORTS_PRECOMPUTATION,
        cipher: &Batched::<K>::CIPHER,
    }
}

/// Identifies a cipher in the registry.
#[derive(Clone, Copy, PartialEq, Eq, PartialOrd, Ord, Hash)]
pub struct CipherId(usize);

impl CipherId {
    /// ChaCha20-Poly1305.
    pub const CHACHA20_POLY1305: Self = Self(0);
    /// AEGIS-256X4 with a 128-bit tag.
    pub const AEGIS_256X: Self = Self(1);
    /// The exclusive upper bound of cipher numbers.
    pub const NUMBER_LIMIT: usize = 32;

    /// Returns the fastest recommended cipher on this CPU. With `SLUICEBOX_NO_AES=1` in the
    /// environment, it assumes that the CPU has no AES instructions.
    pub fn auto() -> Self {
        static MAY_USE_AES: LazyLock<bool> =
            LazyLock::new(|| env::var_os("SLUICEBOX_NO_AES").is_none_or(|value| value != "1"));
        let is_fast = *MAY_USE_AES
            && Aegis::has_hardware_support()
            && matches!(Self::AEGIS_256X.select_implementation(), Implementation::Primary);
        if is_fast { Self::AEGIS_256X } else { Self::CHACHA20_POLY1305 }
    }

    /// Every cipher.
    pub fn all() -> impl Iterator<Item = Self> {
        (0..REGISTRY.len()).map(Self)
    }

    /// Returns the cipher whose on-disk number is `number`.
    pub fn from_number(number: u8) -> Option<Self> {
        Self::all().find(|id| id.number() == number)
    }

    /// The on-disk number.
    pub fn number(self) -> u8 {
        REGISTRY[self.0].number
    }

    /// The name on the command line and in reports.
    pub fn name(self) -> &'static str {
        REGISTRY[self.0].name
    }

    /// The security class.
    pub fn class(self) -> Class {
        REGISTRY[self.0].class
    }

    /// The size of the encryption key in bits.
    pub fn key_bits(self) -> u16 {
        REGISTRY[self.0].key_bits
    }

    /// SwitchCrypt's scores.
    pub fn scores(self) -> Scores {
        REGISTRY[self.0].scores
    }

    /// Compares by a fixed ranking, so the result does not depend on the machine or its load.
    pub fn is_faster_than(self, other: Self) -> bool {
        let rank = |id: Self| SPEED_RANKING.iter().position(|&number| number == id.number());
        rank(self) < rank(other)
    }

    /// The number of bytes that must be stored with each message in addition to its text and tag.
    pub fn expansion(self) -> usize {
        REGISTRY[self.0].expansion
    }

    /// Whether [`Cipher::precompute_keystream`] does anything.
    pub fn supports_precomputation(self) -> bool {
        REGISTRY[self.0].supports_precomputation
    }

    /// Returns an implementation that passes the self-test on this CPU.
    ///
    /// # Panics
    /// If none does. Continuing would write data that no other machine can decrypt, and report
    /// intact data as damaged.
    pub fn cipher(self) -> &'static dyn Cipher {
        match self.select_implementation() {
            Implementation::Primary => REGISTRY[self.0].cipher,
            Implementation::Fallback(fallback) => fallback,
            Implementation::Unavailable => panic!(
                "{self} fails its self-test on this CPU; use another machine, or turn off the \
                 emulator's AES instructions (in QEMU, -cpu max,-vaes,-aes)"
            ),
        }
    }

    fn select_implementation(self) -> Implementation {
        selftest::select_implementation(self, REGISTRY[self.0].cipher)
    }
}

impl fmt::Display for CipherId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.name())
    }
}

impl fmt::Debug for CipherId {
    fn fmt(&self, formatter: &mut fmt::Formatter<'_>) -> fmt::Result {
        formatter.pad(self.name())
    }
}

/// The error of parsing a name that is not in the registry.
#[derive(Debug, thiserror::Error)]
#[error(
    "there is no cipher called {0:?}; choose from auto, {names}",
    names = CipherId::all().map(CipherId::name).collect::<Vec<_>>().join(", ")
)]
pub struct UnknownCipher(String);

impl FromStr for CipherId {
    type Err = UnknownCipher;

    /// Accepts a cipher's name or `auto`, case-insensitively.
    fn from_str(name: &str) -> Result<Self, UnknownCipher> {
        let normalized = name.trim().to_ascii_lowercase().replace('_', "-");
        if normalized == "auto" {
            return Ok(Self::auto());
        }
        Self::all().find(|id| id.name() == normalized).ok_or_else(|| UnknownCipher(name.to_owned()))
    }
}
