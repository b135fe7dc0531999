//! The keys derived from a volume's counter key.
//!
//! The counter file stores its key in plaintext. That key is a derived one, so reading the file
//! reveals no secret that a TPM pin depends on.

use hmac::{Hmac, KeyInit, Mac};
use sha2::Sha256;
use zeroize::Zeroizing;

use crate::{AuthKey, KEY_PREFIX_SIZE};

/// The keys from before a rotation, which a counter may still have.
pub(crate) type PreviousKeys = Vec<Zeroizing<AuthKey>>;

/// Returns the prefix of `key` that identifies its volume.
pub(crate) fn get_volume_prefix(key: &AuthKey) -> &[u8] {
    &key[..KEY_PREFIX_SIZE]
}

#[derive(Clone, Copy)]
pub(crate) enum Purpose {
    /// Signs RPMB frames.
    Frames,
    /// Authorizes reads and writes of the NV index.
    IndexAuth,
    /// Authenticates a counter state as belonging to a term.
    StateMac,
}

/// Returns HMAC-SHA256(`key`, the label of `purpose`), with the volume prefix of `key` in its first
/// bytes.
pub(crate) fn derive_key(key: &AuthKey, purpose: Purpose) -> Zeroizing<AuthKey> {
    let label = match purpose {
        Purpose::Frames => "sluicebox rpmb frames",
        Purpose::IndexAuth => "sluicebox tpm auth",
        Purpose::StateMac => "sluicebox tpm mark",
    };
    let mut derived: Zeroizing<AuthKey> =
        Zeroizing::new(compute_hmac(key, &[label.as_bytes()]).finalize().into_bytes().into());
    derived[..KEY_PREFIX_SIZE].copy_from_slice(get_volume_prefix(key));
    derived
}

/// Returns the HMAC-SHA256 state after the concatenated `parts`, to be finalized or verified.
pub(crate) fn compute_hmac(key: &AuthKey, parts: &[&[u8]]) -> Hmac<Sha256> {
    let mut mac = Hmac::new_from_slice(key).expect("HMAC takes a key of any length");
    parts.iter().for_each(|part| mac.update(part));
    mac
}
