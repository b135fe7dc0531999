//! Sosemanuk's field of 2^32 elements. A word's bytes are the coefficients of a cubic in alpha.
//!
//! The bytes lie in GF(2^8), with `beta^8 = beta^7 + beta^5 + beta^3 + 1`, and
//! `alpha^4 = beta^23 alpha^3 + beta^245 alpha^2 + beta^48 alpha + beta^239`.

static TIMES_ALPHA_4: [u32; 256] = build_multiplication_table([23, 245, 48, 239]);
/// `1 / alpha = (alpha^3 + beta^23 alpha^2 + beta^245 alpha + beta^48) / beta^239`
static OVER_ALPHA: [u32; 256] = build_multiplication_table([16, 39, 6, 64]);

pub fn multiply_by_alpha(word: u32) -> u32 {
    (word << 8) ^ TIMES_ALPHA_4[(word >> 24) as usize]
}

pub fn divide_by_alpha(word: u32) -> u32 {
    (word >> 8) ^ OVER_ALPHA[(word & 0xff) as usize]
}

/// Each byte times the element whose coefficients, from the highest, are these powers of beta.
const fn build_multiplication_table([a, b, c, d]: [u8; 4]) -> [u32; 256] {
    let mut coefficients = [power_of_beta(a), power_of_beta(b), power_of_beta(c), power_of_beta(d)];
    let mut table = [0; 256];
    // The powers of beta are all the bytes but zero.
    let mut byte = 1;
    while table[byte as usize] == 0 {
        table[byte as usize] = u32::from_be_bytes(coefficients);
        let [a, b, c, d] = coefficients;
        coefficients =
            [multiply_by_beta(a), multiply_by_beta(b), multiply_by_beta(c), multiply_by_beta(d)];
        byte = multiply_by_beta(byte);
    }
    table
}

const fn power_of_beta(exponent: u8) -> u8 {
    let (mut power, mut remaining) = (1, exponent);
    while remaining > 0 {
        (power, remaining) = (multiply_by_beta(power), remaining - 1);
    }
    power
}

const fn multiply_by_beta(byte: u8) -> u8 {
    (byte << 1) ^ ((byte >> 7) * 0b1010_1001)
}
