//! Streams a volume's events to the control connections that ask for them.

use std::io;
use std::os::unix::net::UnixStream;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering::Relaxed};
use std::sync::mpsc::RecvTimeoutError;
use std::time::Duration;

use sluicebox_control::Response;
use sluicebox_control::framing::{Reply, write_reply};
use sluicebox_control::response::Empty;
use sluicebox_volume::{EventReceiver, Volume};

use crate::error::{Error, ErrorCode, Result};
use crate::os::socket::has_peer_disconnected;
use crate::reports::build_event_report;

/// A subscriber is disconnected if its socket stays full this long.
const WRITE_TIMEOUT: Duration = Duration::from_secs(10);
const DISCONNECT_POLL_INTERVAL: Duration = Duration::from_millis(250);

/// The number of free subscriber slots.
#[derive(Clone)]
pub struct SubscriberPool(Arc<AtomicUsize>);

impl SubscriberPool {
    pub fn new(max_subscribers: usize) -> Self {
        Self(Arc::new(AtomicUsize::new(max_subscribers)))
    }

    pub fn subscribe(&self, volume: &Volume) -> Result<Subscription> {
        self.0.try_update(Relaxed, Relaxed, |count| count.checked_sub(1)).map_err(|_| {
            Error::new(ErrorCode::Busy, "the limit on event subscribers is reached")
        })?;
        Ok(Subscription { events: volume.subscribe(), pool: self.clone() })
    }
}

/// Has no reference to the volume, so it cannot keep the image locked.
pub struct Subscription {
    events: EventReceiver,
    pool: SubscriberPool,
}

impl Subscription {
    /// Sends the response, and then events until the subscriber disconnects or lags.
    pub fn stream_to(self, stream: &UnixStream) -> io::Result<()> {
        stream.set_write_timeout(Some(WRITE_TIMEOUT))?;
        write_reply(stream, Reply::Result(Response::Events(Empty {})))?;
        while !has_peer_disconnected(stream)? {
            match self.events.recv_timeout(DISCONNECT_POLL_INTERVAL) {
                Ok(event) => write_reply(stream, Reply::Event(build_event_report(event)))?,
                Err(RecvTimeoutError::Timeout) => {}
                Err(RecvTimeoutError::Disconnected) => {
                    let cause =
                        "no more events: the subscriber fell too far behind, or the server stops";
                    return Err(io::Error::other(cause));
                }
            }
        }
        Ok(())
    }
}

impl Drop for Subscription {
    fn drop(&mut self) {
        self.pool.0.fetch_add(1, Relaxed);
    }
}
