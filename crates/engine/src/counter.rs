//! The volume's payload in its monotonic counter, and the writes that change it.

use borsh::{BorshDeserialize, BorshSerialize};
use sluicebox_cipher::run_on_locked_stack;
use sluicebox_counter::MonotonicCounter;
use sluicebox_counter::{DATA_SIZE, KEY_PREFIX_SIZE, PAYLOAD_SIZE, PendingKeyRotation};
use sluicebox_format::header::{COUNTER_KEY_PREFIX_SIZE, CounterId, Digest, Header, MAX_SHARES};
use sluicebox_format::keys::secret::Key;
use sluicebox_format::record::RecordRef;
use zeroize::Zeroizing;

use crate::error::Result;

const _: () = assert!(
    MAX_SHARES == (PAYLOAD_SIZE - 68) / Key::SIZE && COUNTER_KEY_PREFIX_SIZE == KEY_PREFIX_SIZE
);

/// What the counter stores with its count.
#[derive(Clone, BorshSerialize, BorshDeserialize)]
pub struct CounterPayload {
    /// Distinguishes this counter from others that the volume has used.
    pub counter_id: CounterId,
    /// The sequence number of the last commit.
    pub sequence: u64,
    /// The record of the last commit.
    pub record: RecordRef,
    /// The shares of the mirrors' keys.
    pub shares: Vec<Key>,
}

impl CounterPayload {
    /// Reads `counter` with the keys of `header`. Returns the count and the payload, or `None` if the
    /// counter has recorded no commit.
    pub fn read(
        counter: &mut dyn MonotonicCounter,
        header: &Header,
    ) -> Result<Option<(u64, Self)>> {
        let key = install_keys(counter, header);
        let Some(reading) = counter.read(key.bytes())?.filter(|reading| reading.count > 0) else {
            return Ok(None);
        };
        Ok(Some((reading.count, Self::deserialize(&mut &reading.data[..])?)))
    }
}

/// Makes `counter` accept the previous counter keys of `header`, and returns the current one.
fn install_keys(counter: &mut dyn MonotonicCounter, header: &Header) -> Key {
    counter.accept_previous_keys(&header.counter_keys()[1..]);
    header.secrets.counter_key.clone()
}

/// The counter of a volume that is open for writing.
pub struct BoundCounter {
    counter: Box<dyn MonotonicCounter>,
    key: Key,
    count: u64,
    /// The payload of the next write.
    payload: CounterPayload,
    /// The digests of shares that a concurrent header update must not store again.
    destroyed_shares: Vec<Digest>,
}

impl BoundCounter {
    /// Continues with a `counter` from which `count` and `payload` were read.
    pub fn resume(
        mut counter: Box<dyn MonotonicCounter>,
        header: &Header,
        count: u64,
        payload: CounterPayload,
    ) -> Self {
        let key = install_keys(&mut *counter, header);
        Self { counter, key, count, payload, destroyed_shares: Vec::new() }
    }

    /// Takes over `counter` regardless of its payload, and programs its key if it is new.
    pub fn claim(
        mut counter: Box<dyn MonotonicCounter>,
        header: &Header,
        counter_id: CounterId,
    ) -> Result<Self> {
        let key = install_keys(&mut *counter, header);
        counter.accept_any_volume_key();
        let count = match counter.read(key.bytes())? {
            Some(reading) => reading.count,
            None => counter.program(key.bytes()).map(|()| 0)?,
        };
        let payload = CounterPayload {
            counter_id,
            sequence: 0,
            record: RecordRef::default(),
            shares: Vec::new(),
        };
        Ok(Self { counter, key, count, payload, destroyed_shares: Vec::new() })
    }

    /// The identifier that records written under this counter carry.
    pub fn id(&self) -> CounterId {
        self.payload.counter_id
    }

    /// Sets the shares that later writes store.
    pub(crate) fn set_shares(&mut self, shares: &[Key]) {
        let is_live = |share: &&Key| !self.destroyed_shares.contains(&share.digest());
        self.payload.shares = shares.iter().filter(is_live).cloned().collect();
    }

    /// Makes the next write switch the counter to the current key of `header`.
    pub(crate) fn set_keys(&mut self, header: &Header) {
        self.key = install_keys(&mut *self.counter, header);
    }

    /// Returns the work that remains after that write until no previous key is accepted.
    pub(crate) fn begin_key_rotation(&mut self) -> PendingKeyRotation {
        self.counter.prepare_key_rotation(self.key.bytes())
    }

    /// Stores `record` as the last commit. This is the commit point. Returns the new count.
    pub(crate) fn advance(&mut self, sequence: u64, record: RecordRef) -> Result<u64> {
        (self.payload.sequence, self.payload.record) = (sequence, record);
        self.write_payload()
    }

    /// Destroys all shares except `shares`, without a commit. Returns the new count.
    pub fn retain_shares(&mut self, shares: &[Key]) -> Result<u64> {
        self.set_shares(shares);
        // Two writes, because a counter keeps its previous state beside the current one.
        self.write_payload()?;
        self.write_payload()
    }

    /// Permanently destroys the shares with these `digests`. Returns the new count.
    pub(crate) fn destroy_shares(&mut self, digests: Vec<Digest>) -> Result<u64> {
        self.destroyed_shares.extend(digests);
        self.retain_shares(&self.payload.shares.clone())
    }

    fn write_payload(&mut self) -> Result<u64> {
        run_on_locked_stack(|| -> Result<()> {
            let mut data = Zeroizing::new([0; DATA_SIZE]);
            borsh::to_writer(&mut data[..PAYLOAD_SIZE], &self.payload)?;
            Ok(self.counter.advance(self.key.bytes(), self.count, &data)?)
        })?;
        self.count += 1;
        Ok(self.count)
    }
}
