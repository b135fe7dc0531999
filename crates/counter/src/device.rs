//! The simulated RPMB device: it handles frames, and keeps its state on a medium.

use zeroize::Zeroizing;

use crate::frame::{Frame, Operation, Status};
use crate::layout::{self, FILE_SIZE, State};
use crate::{AuthKey, DATA_SIZE, Error, Medium};

pub(crate) struct Device<M> {
    medium: M,
    /// The cached durable state, which saves a read before each write. Each request takes it and
    /// only success restores it, so the request after a failure rereads the medium.
    durable: Option<State>,
}

impl<M: Medium> Device<M> {
    pub(crate) fn new(medium: M) -> Self {
        Self { medium, durable: None }
    }

    /// The key that signed the last response. It is not secret from anyone who can read the medium.
    pub(crate) fn key(&self) -> Option<&AuthKey> {
        self.durable.as_ref().map(|state| &state.key)
    }

    /// Handles one request. A rejected request gives a response with its status; `Err` means that
    /// the medium failed or is damaged.
    pub(crate) fn exchange(&mut self, request: &Frame) -> Result<Frame, Error> {
        let state = match self.durable.take() {
            Some(state) if request.operation == Operation::Write => Some(state),
            _ => layout::parse(&Zeroizing::new(self.medium.read_durable()?))?,
        };
        let (status, state) = match (request.operation, state) {
            (Operation::ProgramKey, None) => (Status::Done, self.program(request)?),
            (Operation::ProgramKey, Some(state)) => (Status::KeyAlreadyProgrammed, state),
            (_, None) => return Ok(request.response(Status::NoKey)),
            (Operation::Read, Some(state)) => (Status::Done, state),
            (Operation::Write, Some(state)) => self.write(request, state)?,
        };

        let mut response = request.response(status);
        response.count = state.count;
        if request.operation == Operation::Read {
            response.data = state.data;
        }
        response.sign(&state.key);
        self.durable = Some(state);
        Ok(response)
    }

    fn program(&mut self, request: &Frame) -> Result<State, Error> {
        // Allocate both slots first, so that no later write needs space or changes the file's
        // length.
        self.medium.write_at(0, &[0; FILE_SIZE])?;
        self.medium.sync()?;
        self.store(State { key: request.key_or_mac, count: 0, data: [0; DATA_SIZE] })
    }

    fn write(&mut self, request: &Frame, state: State) -> Result<(Status, State), Error> {
        if !request.is_signed_by(&state.key) {
            return Ok((Status::WrongMac, state));
        }
        if request.count != state.count {
            return Ok((Status::WrongCount, state));
        }
        let Some(count) = state.count.checked_add(1) else {
            return Ok((Status::CountExhausted, state));
        };
        let next = self.store(State { key: request.next_key, count, data: request.data })?;
        Ok((Status::Done, next))
    }

    fn store(&mut self, state: State) -> Result<State, Error> {
        self.medium.write_at(state.offset() as u64, &state.encode())?;
        self.medium.sync()?;
        Ok(state)
    }
}
