//! Parses sizes. Every unit is a power of 1024.

/// Parses `4096`, `1g`, `1 GiB`, `1GB` or `1.5T`.
pub fn parse_size(text: &str) -> Result<u64, String> {
    let parser = parse_size::Config::new().with_binary();
    parser.parse_size(text.trim()).map_err(|error| match error {
        parse_size::Error::PosOverflow => "the size is too large".to_owned(),
        _ => "write a number and K, M, G or T, such as 512M, 1GiB or 1.5T".to_owned(),
    })
}

/// Like [`parse_size()`], for `--kdf-memory`. cryptsetup reads a bare number as KiB, so none is accepted.
pub fn parse_size_with_unit(text: &str) -> Result<u64, String> {
    let (size, text) = (parse_size(text)?, text.trim());
    if !text.ends_with(char::is_alphabetic) {
        return Err(format!(
            "a unit is required, such as 64M; write {text}K for KiB, as in cryptsetup, or {text}B for bytes"
        ));
    }
    Ok(size)
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::parse_size;

    #[test]
    fn every_unit_is_a_power_of_1024() {
        for text in ["1G", "1g", "1GiB", "1gib", "1GB", "1Gi", " 1 G\r\n", "1024M", "1.0G"] {
            assert_eq!(parse_size(text), Ok(1 << 30), "{text}");
        }
        assert_eq!(parse_size("1.5T"), Ok(3 << 39));
        assert_eq!(parse_size("0.5k"), Ok(512));
        assert_eq!(parse_size("4096B"), Ok(4096));
    }

    #[test]
    fn an_invalid_size_is_rejected() {
        for text in ["", "G", ".", "-1G", "1,5G", "1.2.3G", "1X", "1GG", "1é", "16E"] {
            assert!(parse_size(text).is_err(), "{text}");
        }
    }

    proptest! {
        #![proptest_config(ProptestConfig {
            rng_seed: RngSeed::Fixed(2018),
            failure_persistence: None,
            ..ProptestConfig::default()
        })]

        #[test]
        fn a_size_is_exact_or_rejected_and_never_wraps(
            number: u64,
            shrink in 0..64_u32,
            power in 1..=4_usize,
        ) {
            let number = number >> shrink;
            let text = format!("{number}{}", ["K", "M", "G", "T"][power - 1]);
            prop_assert_eq!(parse_size(&text).ok(), number.checked_mul(1 << (10 * power)));
        }
    }
}
