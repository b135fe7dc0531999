//! A counter wrapper that verifies and updates the TPM pin.

use std::time::Duration;

use zeroize::Zeroizing;

use super::index::NvIndex;
use super::pin::{self, Pin, Term, Verdict};
use super::pin_updater::{Monitor, PinUpdater};
use super::{Error as TpmError, Tcti, generate_random_bytes};
use crate::keys::PreviousKeys;
use crate::{AuthKey, CounterState, DATA_SIZE, Data, Error, MonotonicCounter, PendingKeyRotation};

/// The address of a TPM, and the interval between writes to it.
#[derive(Clone, Debug)]
pub struct Tpm {
    /// The TPM's address.
    pub tcti: Tcti,
    /// The time between pin updates while the counter keeps changing.
    pub interval: Duration,
}

impl Tpm {
    /// Checks `state` against the TPM's pin, without writing. `keys` holds the volume's counter
    /// key, followed by its previous keys.
    pub fn verify_state(
        &self,
        keys: &[&AuthKey],
        state: Option<&CounterState>,
    ) -> Result<Verdict, Error> {
        let mut index = NvIndex::new(&self.tcti, keys);
        Ok(Verdict::from_state(index.load()?, select_mac_keys(&index, keys), state))
    }

    /// Wraps `counter` so that a read fails unless the pin accepts its state.
    pub fn wrap_verified(&self, counter: Box<dyn MonotonicCounter>) -> Pinned {
        self.wrap(counter, false)
    }

    /// Wraps `counter`, which is new or which the owner has declared current. A read defines the NV
    /// index, and the first advance replaces any existing pin.
    pub fn wrap_enrolling(&self, counter: Box<dyn MonotonicCounter>) -> Pinned {
        self.wrap(counter, true)
    }

    fn wrap(&self, inner: Box<dyn MonotonicCounter>, is_enrolling: bool) -> Pinned {
        let (tpm, monitor) = (self.clone(), Monitor::default());
        Pinned {
            term: None,
            inner,
            tpm,
            is_enrolling,
            previous_keys: PreviousKeys::new(),
            last_read: None,
            monitor,
        }
    }
}

/// Returns the subset of `keys` under which a state's MAC is accepted. The index's secret is
/// rotated only after the counter's state has a MAC under the new key. From then on, a previous key
/// cannot forge a state.
fn select_mac_keys<'a>(index: &NvIndex, keys: &'a [&'a AuthKey]) -> &'a [&'a AuthKey] {
    if index.has_previous_secret() { keys } else { &keys[..1] }
}

/// A [`MonotonicCounter`] whose state is pinned before the first write, at an interval, and on
/// drop. Only the first write blocks on the TPM.
pub struct Pinned {
    /// Dropped before `inner`, so that the last pin is written while the counter is still locked.
    term: Option<(Term, PinUpdater)>,
    inner: Box<dyn MonotonicCounter>,
    tpm: Tpm,
    is_enrolling: bool,
    previous_keys: PreviousKeys,
    last_read: Option<LastRead>,
    monitor: Monitor,
}

/// The result of the last read.
#[derive(Clone, Copy)]
struct LastRead {
    /// The pin in the NV index.
    stored_pin: Option<Pin>,
    /// The pin that starts a new term from the state that was read.
    initial_pin: Pin,
}

impl Pinned {
    /// Returns a handle that reports the unpinned commits and, after the counter is dropped, the
    /// result of the last pin update.
    pub fn monitor(&self) -> Monitor {
        self.monitor.clone()
    }

    fn collect_keys<'a>(&'a self, key: &'a AuthKey) -> Vec<&'a AuthKey> {
        std::iter::once(key).chain(self.previous_keys.iter().map(|key| &**key)).collect()
    }

    fn verify_against_pin(
        &self,
        key: &AuthKey,
        state: Option<&CounterState>,
    ) -> Result<LastRead, TpmError> {
        let keys = self.collect_keys(key);
        let mut index = NvIndex::new(&self.tpm.tcti, &keys);
        let stored_pin = if self.is_enrolling { index.load_or_define()? } else { index.load()? };
        let (count, data) = state.map_or((0, &[0; DATA_SIZE]), |it| (it.count, &it.data));
        let pinned = stored_pin.map_or(0, |pin| pin.count());
        let initial_pin =
            match Verdict::from_state(stored_pin, select_mac_keys(&index, &keys), state) {
                Verdict::NoPin if !self.is_enrolling => return Err(TpmError::NoPin),
                Verdict::PinMismatch if !self.is_enrolling => {
                    return Err(TpmError::PinMismatch { counter: count, pinned });
                }
                // If an adoption is interrupted, the pin must not accept the stale counter state.
                Verdict::PinMismatch => Pin::after(generate_random_bytes()?, count),
                Verdict::NoPin | Verdict::Verified => {
                    Pin::new(generate_random_bytes()?, count, data)
                }
            };
        self.monitor.reset(&index, pinned, count);
        Ok(LastRead { stored_pin, initial_pin })
    }

    fn begin_term(&mut self, key: &AuthKey, expected: u64) -> Result<Term, Error> {
        if self.last_read.is_none() {
            self.read(key)?;
        }
        let last_read =
            self.last_read.take().filter(|last_read| last_read.initial_pin.count() == expected);
        let LastRead { stored_pin, initial_pin } = last_read.ok_or(Error::CountMismatch)?;
        let mut index = NvIndex::new(&self.tpm.tcti, &self.collect_keys(key));
        index.replace(|actual| actual == stored_pin, &initial_pin)?;
        if index.has_previous_secret() {
            index.rotate_secret()?;
        }
        self.monitor.reset(&index, expected, expected);
        self.term =
            Some((initial_pin.term, PinUpdater::start(index, self.monitor(), self.tpm.interval)?));
        Ok(initial_pin.term)
    }
}

impl MonotonicCounter for Pinned {
    fn read(&mut self, key: &AuthKey) -> Result<Option<CounterState>, Error> {
        // The next write begins a new term, from the state that is checked here.
        (self.term, self.last_read) = (None, None);
        let state = self.inner.read(key)?;
        if state.is_some() || self.is_enrolling {
            self.last_read = Some(self.verify_against_pin(key, state.as_ref())?);
        }
        Ok(state)
    }

    fn program(&mut self, key: &AuthKey) -> Result<(), Error> {
        self.inner.program(key)
    }

    fn advance(&mut self, key: &AuthKey, expected: u64, data: &Data) -> Result<(), Error> {
        let term = match &self.term {
            Some((term, _)) => *term,
            None => self.begin_term(key, expected)?,
        };
        // At `u64::MAX`, the inner counter rejects the write.
        let count = expected.saturating_add(1);
        let data = pin::add_state_mac(key, &term, count, data);
        self.inner.advance(key, expected, &data)?;
        self.monitor.record_durable(Pin::new(term, count, &data));
        Ok(())
    }

    fn accept_previous_keys(&mut self, keys: &[&AuthKey]) {
        self.previous_keys = keys.iter().map(|key| Zeroizing::new(**key)).collect();
        self.inner.accept_previous_keys(keys);
    }

    fn accept_any_volume_key(&mut self) {
        self.inner.accept_any_volume_key();
    }

    fn prepare_key_rotation(&mut self, key: &AuthKey) -> PendingKeyRotation {
        match &self.term {
            Some((_, pin_updater)) => pin_updater
                .prepare_key_rotation(NvIndex::new(&self.tpm.tcti, &self.collect_keys(key))),
            None => Box::new(|| Err(Error::CountMismatch)),
        }
    }

    fn has_tpm(&self) -> bool {
        true
    }
}
