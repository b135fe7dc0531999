//! The RPMB host: it signs requests, and accepts only responses that are signed and fresh.

use std::io;

use zeroize::Zeroizing;

use crate::device::Device;
use crate::frame::{Frame, Operation, Status};
use crate::keys::{PreviousKeys, Purpose, derive_key, get_volume_prefix};
use crate::{AuthKey, CounterState, Data, Error, Medium, MonotonicCounter};

/// A [`MonotonicCounter`] in a simulated replay-protected memory block.
///
/// The medium holds the frame key and the data in plaintext, because it models a chip's internal
/// storage.
pub struct Rpmb<M> {
    device: Device<M>,
    /// The frame keys derived from the accepted previous counter keys.
    previous_keys: PreviousKeys,
    accepts_any_volume_key: bool,
}

impl<M: Medium> Rpmb<M> {
    /// Creates a host for the device on `medium`. No I/O happens before the first request.
    pub fn new(medium: M) -> Self {
        Self {
            device: Device::new(medium),
            previous_keys: PreviousKeys::new(),
            accepts_any_volume_key: false,
        }
    }

    /// Returns the key that signs frames: the device's key if it is an accepted previous key,
    /// otherwise `key`.
    fn select_frame_key(&self, key: &AuthKey) -> Result<Zeroizing<AuthKey>, Error> {
        let other_key = self.device.key().filter(|device_key| {
            *device_key != key && get_volume_prefix(device_key) == get_volume_prefix(key)
        });
        match other_key {
            Some(device_key)
                if !self.accepts_any_volume_key
                    && self.previous_keys.iter().all(|it| **it != *device_key) =>
            {
                Err(Error::KeyMismatch)
            }
            _ => Ok(Zeroizing::new(*other_key.unwrap_or(key))),
        }
    }
}

impl<M: Medium> MonotonicCounter for Rpmb<M> {
    fn read(&mut self, key: &AuthKey) -> Result<Option<CounterState>, Error> {
        let key: &AuthKey = &derive_key(key, Purpose::Frames);
        let request = create_read_request()?;
        let response = self.device.exchange(&request)?;
        if response.status == Some(Status::NoKey) {
            return Ok(None);
        }
        verify_response(&request, &response, &*self.select_frame_key(key)?)?;
        Ok(Some(CounterState { count: response.count, data: Zeroizing::new(response.data) }))
    }

    fn program(&mut self, key: &AuthKey) -> Result<(), Error> {
        let key: &AuthKey = &derive_key(key, Purpose::Frames);
        let mut request = Frame::request(Operation::ProgramKey);
        request.key_or_mac = *key;
        verify_response(&request, &self.device.exchange(&request)?, key)
    }

    fn advance(&mut self, key: &AuthKey, expected: u64, data: &Data) -> Result<(), Error> {
        let key: &AuthKey = &derive_key(key, Purpose::Frames);
        let request = create_write_request(&*self.select_frame_key(key)?, key, expected, data);
        verify_response(&request, &self.device.exchange(&request)?, &*self.select_frame_key(key)?)
    }

    fn accept_previous_keys(&mut self, keys: &[&AuthKey]) {
        self.previous_keys = keys.iter().map(|key| derive_key(key, Purpose::Frames)).collect();
    }

    fn accept_any_volume_key(&mut self) {
        self.accepts_any_volume_key = true;
    }
}

fn create_read_request() -> io::Result<Frame> {
    let mut request = Frame::request(Operation::Read);
    getrandom::fill(&mut request.nonce)?;
    Ok(request)
}

fn create_write_request(key: &AuthKey, next_key: &AuthKey, expected: u64, data: &Data) -> Frame {
    let mut request = Frame::request(Operation::Write);
    request.next_key = *next_key;
    request.count = expected;
    request.data = *data;
    request.sign(key);
    request
}

/// Succeeds if `response` is signed with `key` and reports the success of exactly `request`.
fn verify_response(request: &Frame, response: &Frame, key: &AuthKey) -> Result<(), Error> {
    match response.status {
        Some(Status::NoKey) => Err(Error::CountMismatch),
        _ if !response.is_signed_by(key) => Err(Error::WrongVolume),
        Some(Status::Done) if matches_request(response, request) => Ok(()),
        Some(Status::Done) | None => {
            Err(Error::Damaged("the response does not match the request, as in a replay".into()))
        }
        Some(Status::KeyAlreadyProgrammed | Status::WrongMac) => Err(Error::WrongVolume),
        Some(Status::WrongCount) => Err(Error::CountMismatch),
        Some(Status::CountExhausted) => Err(Error::Damaged("the count is at its maximum".into())),
    }
}

fn matches_request(response: &Frame, request: &Frame) -> bool {
    response.operation == request.operation
        && match request.operation {
            Operation::ProgramKey => response.count == 0,
            Operation::Read => response.nonce == request.nonce,
            Operation::Write => Some(response.count) == request.count.checked_add(1),
        }
}

#[cfg(test)]
mod power_cut_tests;
#[cfg(test)]
mod tests;
