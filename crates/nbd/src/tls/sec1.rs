//! Normalizes the elliptic-curve private keys that GnuTLS 3.7 writes.
//!
//! RFC 5915 specifies a fixed length for the secret, and ring enforces it. `certtool` encodes the
//! secret like a signed integer, so half of its keys are one byte too long, and a few are too short.

const SEQUENCE: u8 = 0x30;
/// The version, and the tag of the octet string that follows it.
const SECRET_PREFIX: [u8; 4] = [0x02, 1, 1, 0x04];
/// The DER prefix of a one-byte length from 128 to 255.
const LONG_FORM: u8 = 0x81;
/// The lengths for P-256 and P-384.
const SECRET_LENGTHS: [usize; 2] = [32, 48];

/// Returns the DER `key` with its secret at the fixed length, or `None` if its layout is unexpected.
pub fn normalize_secret_length(key: &[u8]) -> Option<Vec<u8>> {
    let ([SEQUENCE, LONG_FORM, _, body @ ..] | [SEQUENCE, _, body @ ..]) = key else { return None };
    let (length, rest) = body.strip_prefix(&SECRET_PREFIX)?.split_first()?;
    let (secret, rest) = rest.split_at_checked((*length).into())?;
    let secret = secret.strip_prefix(&[0]).unwrap_or(secret);
    let length = SECRET_LENGTHS.into_iter().find(|&length| length >= secret.len())?;
    let padding = vec![0; length - secret.len()];
    let body = [&SECRET_PREFIX[..], &[length as u8], &padding, secret, rest].concat();
    let length = u8::try_from(body.len()).ok()?;
    let length_form: &[u8] = if length < 128 { &[] } else { &[LONG_FORM] };
    Some([&[SEQUENCE], length_form, &[length], &body].concat())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn normalization_fixes_the_length_and_preserves_the_value() {
        for (start, length, rest) in [(&[SEQUENCE][..], 32, 82), (&[SEQUENCE, LONG_FORM], 48, 111)]
        {
            let encode_key = |zeros: usize, significant_bytes: usize| {
                let secret = [vec![0; zeros], vec![0xff; significant_bytes]].concat();
                let body = [&SECRET_PREFIX[..], &[secret.len() as u8], &secret, &vec![7; rest]];
                [start, &[body.concat().len() as u8], &body.concat()].concat()
            };
            assert_eq!(
                normalize_secret_length(&encode_key(0, length)),
                Some(encode_key(0, length))
            );
            assert_eq!(
                normalize_secret_length(&encode_key(1, length)),
                Some(encode_key(0, length))
            );
            assert_eq!(
                normalize_secret_length(&encode_key(0, length - 1)),
                Some(encode_key(1, length - 1))
            );
            assert_eq!(normalize_secret_length(&encode_key(0, length)[..20]), None);
        }
    }
}
