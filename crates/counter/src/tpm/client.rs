//! Runs TPM commands, and retries them after transient errors.

use std::time::Duration;

use tpm2_protocol::basic::TpmHandle;
use tpm2_protocol::data::{TpmCap, TpmRcBase, TpmSt, TpmSu, TpmsAuthCommand, TpmuCapabilities};
use tpm2_protocol::frame::{
    TpmFlushContextCommand, TpmFrame, TpmGetCapabilityCommand, TpmGetCapabilityResponse,
    TpmResponse, TpmStartupCommand, TpmUnmarshalBody, tpm_marshal_command,
};
use tpm2_protocol::{TpmResult, TpmWriter};
use zeroize::Zeroizing;

use super::connection::{Connection, MAX_FRAME_SIZE};
use super::retry::{Attempt, retry_until};
use super::{Error, Result, Tcti};

/// The time limit of one connection. Another program can keep a TPM busy for many seconds.
const CONNECTION_TIMEOUT: Duration = Duration::from_secs(30);
const FIRST_LOADED_SESSION: u32 = 0x0200_0000;

pub(super) struct TpmClient(Connection);

/// A response that reports success.
pub(super) struct Response(Vec<u8>);

impl Response {
    pub(super) fn parse<R: TpmUnmarshalBody>(&self) -> Result<R> {
        Ok(TpmResponse::cast(&self.0)?.unmarshal()?)
    }

    /// The bytes after the header.
    pub(super) fn body(&self) -> Result<&[u8]> {
        Ok(TpmResponse::cast(&self.0)?.body())
    }
}

impl TpmClient {
    pub(super) fn connect(tcti: &Tcti) -> Result<Self> {
        Ok(Self(Connection::open(tcti, CONNECTION_TIMEOUT)?))
    }

    pub(super) fn run(
        &mut self,
        command: &impl TpmFrame,
        sessions: &[TpmsAuthCommand],
    ) -> Result<Response> {
        retry_until(self.0.deadline(), || match self.send(command, sessions) {
            Ok(response) => Attempt::Done(Ok(response)),
            Err(error) => match self.prepare_retry(&error) {
                Ok(true) => Attempt::Retry(Err(error)),
                Ok(false) => Attempt::Done(Err(error)),
                Err(error) => Attempt::Done(Err(error)),
            },
        })
    }

    /// Removes the cause of `error` where a command can. Returns whether the error is transient.
    fn prepare_retry(&mut self, error: &Error) -> Result<bool> {
        use TpmRcBase::{
            Initialize, NvRate, NvUnavailable, Retry, SessionMemory, Testing, Yielded,
        };
        match error.code() {
            Some(Retry | Yielded | Testing | NvRate | NvUnavailable) => {}
            // Firmware sends TPM2_Startup to a real TPM, but nothing may have sent it to an emulator.
            Some(Initialize) => {
                self.send(&TpmStartupCommand { handles: [], startup_type: TpmSu::Clear }, &[])?;
            }
            Some(SessionMemory) => self.evict_session()?,
            _ => return Ok(false),
        }
        Ok(true)
    }

    pub(super) fn flush(&mut self, flush_handle: TpmHandle) -> Result<()> {
        self.send(&TpmFlushContextCommand { handles: [], flush_handle }, &[]).map(drop)
    }

    /// Flushes one loaded session. Without a resource manager, a killed process leaves its session
    /// loaded, and three sessions fill a TPM. A resource manager does not list other processes'
    /// sessions.
    fn evict_session(&mut self) -> Result<()> {
        let list = TpmGetCapabilityCommand {
            handles: [],
            cap: TpmCap::Handles,
            property: FIRST_LOADED_SESSION.into(),
            property_count: 1.into(),
        };
        let listed: TpmGetCapabilityResponse = self.send(&list, &[])?.parse()?;
        match listed.capability_data.data {
            TpmuCapabilities::Handles(loaded) => loaded.iter().try_for_each(|it| self.flush(*it)),
            _ => Err(Error::InvalidResponse("the capability data is not a list of handles".into())),
        }
    }

    fn send(&mut self, command: &impl TpmFrame, sessions: &[TpmsAuthCommand]) -> Result<Response> {
        let tag = if sessions.is_empty() { TpmSt::NoSessions } else { TpmSt::Sessions };
        let frame = marshal(|writer| tpm_marshal_command(command, tag, sessions, writer))?;
        let response = self.0.exchange(&frame)?;
        match TpmResponse::cast(&response)?.rc()? {
            code if code.base() == TpmRcBase::Success => Ok(Response(response)),
            code => Err(Error::CommandFailed(code)),
        }
    }
}

/// Returns the bytes that `write` produces. They can include an index's secret.
pub(super) fn marshal(
    write: impl FnOnce(&mut TpmWriter) -> TpmResult<()>,
) -> Result<Zeroizing<Vec<u8>>> {
    let mut bytes = Zeroizing::new(vec![0; MAX_FRAME_SIZE]);
    let mut writer = TpmWriter::new(&mut bytes);
    write(&mut writer)?;
    let length = writer.len();
    bytes.truncate(length);
    Ok(bytes)
}

#[cfg(test)]
pub(super) mod tests {
    use std::io::{ErrorKind, Read, Write};
    use std::thread;

    use proptest::prelude::*;
    use proptest::test_runner::{Config, RngSeed};

    use super::*;

    const COMMAND: TpmStartupCommand =
        TpmStartupCommand { handles: [], startup_type: TpmSu::State };

    pub(in crate::tpm) fn encode_response(tag: TpmSt, code: u32, body: &[u8]) -> Vec<u8> {
        let size = 10 + body.len() as u32;
        [&tag.value().to_be_bytes()[..], &size.to_be_bytes(), &code.to_be_bytes(), body].concat()
    }

    /// Runs `work` against a mock TPM that sends `responses` and then disconnects. Returns the
    /// result of `work` and the commands that the mock received.
    pub(in crate::tpm) fn run_with_mock_tpm<T>(
        responses: &[Vec<u8>],
        work: impl FnOnce(&mut TpmClient) -> T,
    ) -> (T, Vec<Vec<u8>>) {
        let (connection, mut tpm_socket) = Connection::pair(CONNECTION_TIMEOUT);
        thread::scope(|scope| {
            let tpm = scope.spawn(move || {
                let respond = |response: &Vec<u8>| {
                    let mut command = [0; MAX_FRAME_SIZE];
                    let length = tpm_socket.read(&mut command).ok().filter(|&length| length > 0)?;
                    tpm_socket.write_all(response).ok()?;
                    Some(command[..length].to_vec())
                };
                responses.iter().map_while(respond).collect()
            });
            let result = work(&mut TpmClient(connection));
            (result, tpm.join().unwrap())
        })
    }

    #[test]
    fn a_command_is_retried_after_transient_errors() {
        use TpmRcBase::{NvRate, Retry, Success, Testing};
        let responses = [Retry, Testing, NvRate, Success]
            .map(|code| encode_response(TpmSt::NoSessions, code as u32, &[]));
        let (result, commands) = run_with_mock_tpm(&responses, |client| client.run(&COMMAND, &[]));
        assert!(result.is_ok());
        assert_eq!(commands, vec![commands[0].clone(); 4]);
    }

    #[test]
    fn an_unresponsive_tpm_times_out() {
        let (connection, _tpm_socket) = Connection::pair(Duration::from_millis(10));
        let result = TpmClient(connection).run(&COMMAND, &[]);
        assert!(matches!(result, Err(Error::Unreachable(it)) if it.kind() == ErrorKind::TimedOut));
    }

    proptest! {
        #![proptest_config(Config { rng_seed: RngSeed::Fixed(1), ..Config::default() })]

        #[test]
        fn a_response_of_the_wrong_size_is_an_error(
            size in prop_oneof![0..64u32, any::<u32>()],
            body in prop::collection::vec(any::<u8>(), 0..40),
        ) {
            let mut response = encode_response(TpmSt::NoSessions, 0, &body);
            response[2..6].copy_from_slice(&size.to_be_bytes());
            let has_correct_size = size as usize == response.len();
            let (result, _) = run_with_mock_tpm(&[response], |client| client.run(&COMMAND, &[]));
            prop_assert_eq!(result.is_ok(), has_correct_size);
        }
    }
}
