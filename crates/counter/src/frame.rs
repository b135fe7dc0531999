//! The messages between the RPMB host and device.
//!
//! They follow the eMMC frame, with a 64-bit count and a single data block, so they have no
//! address. A write also sets the device's key, which a real eMMC device cannot change.

use hmac::{Hmac, Mac};
use sha2::Sha256;
use zeroize::ZeroizeOnDrop;

use crate::{AuthKey, DATA_SIZE, Data};

/// Binds a response to its read request.
pub(crate) type Nonce = [u8; 16];

/// The type of a request and of its response.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Operation {
    ProgramKey = 1,
    Write = 3,
    Read = 4,
}

/// The result code of a response.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub(crate) enum Status {
    Done = 0,
    KeyAlreadyProgrammed = 1,
    WrongMac = 2,
    WrongCount = 3,
    NoKey = 7,
    CountExhausted = 0x80,
}

/// One request or response.
#[derive(Clone, ZeroizeOnDrop)]
pub(crate) struct Frame {
    /// The key in a `ProgramKey` request, and otherwise the MAC.
    pub(crate) key_or_mac: [u8; 32],
    /// In a `Write` request, the device's key after the write.
    pub(crate) next_key: AuthKey,
    pub(crate) data: Data,
    pub(crate) nonce: Nonce,
    pub(crate) count: u64,
    /// `None` in a request.
    #[zeroize(skip)]
    pub(crate) status: Option<Status>,
    #[zeroize(skip)]
    pub(crate) operation: Operation,
}

impl Frame {
    /// Creates a request whose other fields are zero.
    pub(crate) fn request(operation: Operation) -> Self {
        Self {
            key_or_mac: [0; 32],
            next_key: [0; 32],
            data: [0; DATA_SIZE],
            nonce: [0; 16],
            count: 0,
            status: None,
            operation,
        }
    }

    /// Creates a response to this request, with the same nonce.
    pub(crate) fn response(&self, status: Status) -> Self {
        let mut response = Self::request(self.operation);
        response.nonce = self.nonce;
        response.status = Some(status);
        response
    }

    pub(crate) fn sign(&mut self, key: &AuthKey) {
        self.key_or_mac = self.compute_mac(key).finalize().into_bytes().into();
    }

    pub(crate) fn is_signed_by(&self, key: &AuthKey) -> bool {
        self.compute_mac(key).verify_slice(&self.key_or_mac).is_ok()
    }

    /// HMAC-SHA256(key, next key ‖ data ‖ nonce ‖ count ‖ result ‖ type), with big-endian numbers.
    fn compute_mac(&self, key: &AuthKey) -> Hmac<Sha256> {
        // Responses have distinct types, so that a reflected request is not accepted as a response.
        let (result, frame_type) = match self.status {
            None => (0, self.operation as u16),
            Some(status) => (status as u16, (self.operation as u16) << 8),
        };
        let (count, result) = (self.count.to_be_bytes(), result.to_be_bytes());
        crate::keys::compute_hmac(
            key,
            &[&self.next_key, &self.data, &self.nonce, &count, &result, &frame_type.to_be_bytes()],
        )
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::testing::{KEY, OTHER_KEY};

    #[test]
    fn the_mac_covers_every_field() {
        let mut frame = Frame::request(Operation::Write).response(Status::Done);
        frame.sign(&KEY);
        assert!(frame.is_signed_by(&KEY));
        assert!(!frame.is_signed_by(&OTHER_KEY));

        let edits: [fn(&mut Frame); 8] = [
            |frame| frame.next_key[31] ^= 1,
            |frame| frame.key_or_mac[31] ^= 1,
            |frame| frame.data[DATA_SIZE - 1] ^= 1,
            |frame| frame.nonce[15] ^= 1,
            |frame| frame.count ^= 1 << 63,
            |frame| frame.status = Some(Status::WrongCount),
            |frame| frame.status = None,
            |frame| frame.operation = Operation::Read,
        ];
        for (index, edit) in edits.into_iter().enumerate() {
            let mut edited = frame.clone();
            edit(&mut edited);
            assert!(!edited.is_signed_by(&KEY), "edit {index}");
        }
    }
}
