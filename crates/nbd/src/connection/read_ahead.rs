//! Read-ahead for a client that reads sequentially with one request in flight.
//!
//! While the client processes a reply, the idle connection reads the next range into its empty send
//! buffer. That data is sent only if the next request is for exactly that range, and the device's
//! version shows that no write on any connection has finished since the previous request.

use std::mem;
use std::ops::Range;

use sluicebox_block::BlockDevice;

use super::request_tracker::RequestTracker;
use crate::limits::MAX_INLINE_PAYLOAD_BYTES;
use crate::protocol::{Command, Request};

#[derive(Default)]
pub struct ReadAhead {
    /// The range of the last request; empty unless that request was a read.
    last_read: Range<u64>,
    /// The device's version at `last_read`, if that read was sequential.
    device_version: Option<u64>,
    /// Whether the next range is still to be read. It is false if the version changed between the
    /// last two reads, because a concurrent writer would probably invalidate the data.
    is_due: bool,
    /// Whether the send buffer contains the next range.
    is_buffered: bool,
}

impl ReadAhead {
    /// Must be called for every request. Returns whether the data for `request` is already in
    /// [the payload space](RequestTracker::get_payload_space).
    pub fn record_request(&mut self, request: &Request, device: &dyn BlockDevice) -> bool {
        let length = if request.command == Command::Read { request.length.into() } else { 0 };
        let range = request.offset..request.offset.saturating_add(length);
        let is_sequential = length > 0 && range == self.next_range();
        let version = if is_sequential { device.version() } else { None };
        self.is_due = version.is_some() && version == self.device_version;
        (self.last_read, self.device_version) = (range, version);
        mem::take(&mut self.is_buffered) && self.is_due
    }

    /// Reads the next range if it is due. `tracker` must be idle for that, so that no reply
    /// overwrites the data before the next request arrives.
    pub fn read_next_range(&mut self, device: &dyn BlockDevice, tracker: &mut RequestTracker) {
        let range = self.next_range();
        if self.is_due && tracker.is_idle() && range.end <= device.size() {
            self.is_due = false;
            let length = (range.end - range.start) as usize;
            self.is_buffered = tracker
                .get_payload_space(length)
                .filter(|_| length <= MAX_INLINE_PAYLOAD_BYTES)
                .is_some_and(|space| device.try_read(range.start, space) == length);
        }
    }

    /// The range that follows `last_read` and has the same length.
    fn next_range(&self) -> Range<u64> {
        let Range { start, end } = self.last_read;
        end..end.saturating_add(end - start)
    }
}
