//! A volume's NV index.

use tpm2_protocol::TpmMarshal;
use tpm2_protocol::basic::TpmHandle;
use tpm2_protocol::data::{TpmAlgId, TpmRcBase, TpmRh, TpmaNv, TpmsAuthCommand, TpmsNvPublic};
use tpm2_protocol::frame::{
    TpmFrame, TpmNvChangeAuthCommand, TpmNvChangeAuthResponse, TpmNvDefineSpaceCommand,
    TpmNvReadCommand, TpmNvReadPublicCommand, TpmNvReadPublicResponse, TpmNvReadResponse,
    TpmNvWriteCommand, TpmNvWriteResponse, TpmUnmarshalBody,
};
use zerocopy::{FromBytes, IntoBytes};
use zeroize::Zeroizing;

use super::client::{TpmClient, marshal};
use super::pin::Pin;
use super::{Error, Result, Tcti, session, sha256};
use crate::AuthKey;
use crate::keys::{Purpose, derive_key};

/// The first of the 2^22 NV handles that are reserved for the TPM's owner.
const FIRST_HANDLE: u32 = 0x0180_0000;
const PIN_SIZE: u16 = size_of::<Pin>() as u16;

pub(super) struct NvIndex {
    tcti: Tcti,
    pub(super) handle: u32,
    /// The current secret, followed by the previous secrets that the index may still have.
    secrets: Vec<Zeroizing<AuthKey>>,
    /// The position in `secrets` of the secret that last authorized a command.
    active_secret: usize,
}

/// The provisioning stage of an index. A crash can leave it at any stage.
#[derive(Clone, Copy, PartialEq)]
enum Stage {
    Undefined,
    Defined,
    Written,
}

impl NvIndex {
    /// `keys` holds the volume's counter key, followed by its previous keys.
    pub(super) fn new(tcti: &Tcti, keys: &[&AuthKey]) -> Self {
        // These bytes are in the key's volume prefix, so the handle does not change in a rekey.
        let [a, b, c, ..] = *keys[0];
        let handle = FIRST_HANDLE | u32::from_be_bytes([0, a & 0x3f, b, c]);
        let secrets = keys.iter().map(|key| derive_key(key, Purpose::IndexAuth)).collect();
        Self { tcti: tcti.clone(), handle, secrets, active_secret: 0 }
    }

    /// Whether the last successful command used a previous secret.
    pub(super) fn has_previous_secret(&self) -> bool {
        self.active_secret > 0
    }

    /// Changes the index's secret to the current one. The pin is unchanged.
    pub(super) fn rotate_secret(&mut self) -> Result<()> {
        let client = &mut TpmClient::connect(&self.tcti)?;
        let stage = self.query_stage(client)?;
        self.read(client, stage)?.ok_or(Error::Superseded)?;
        if self.has_previous_secret() {
            let (old, new) = (&self.secrets[self.active_secret], &self.secrets[0]);
            let (handles, new_auth) = ([self.handle.into()], new[..].try_into()?);
            let command = TpmNvChangeAuthCommand { handles, new_auth };
            session::run::<TpmNvChangeAuthResponse>(
                client,
                &command,
                &self.compute_name(stage)?,
                [old, new],
            )?;
            self.active_secret = 0;
        }
        Ok(())
    }

    pub(super) fn load(&mut self) -> Result<Option<Pin>> {
        let client = &mut TpmClient::connect(&self.tcti)?;
        let stage = self.query_stage(client)?;
        self.read(client, stage)
    }

    /// Like [`load`](Self::load), but defines the index if it does not exist.
    pub(super) fn load_or_define(&mut self) -> Result<Option<Pin>> {
        let client = &mut TpmClient::connect(&self.tcti)?;
        match self.query_stage(client)? {
            Stage::Undefined => self.define(client).map(|()| None),
            stage => self.read(client, stage),
        }
    }

    /// Writes `pin` if `is_expected` returns true for the stored pin. Otherwise fails with
    /// `Superseded`.
    pub(super) fn replace(
        &mut self,
        is_expected: impl Fn(Option<Pin>) -> bool,
        pin: &Pin,
    ) -> Result<()> {
        let client = &mut TpmClient::connect(&self.tcti)?;
        let stage = self.query_stage(client)?;
        if stage == Stage::Undefined || !is_expected(self.read(client, stage)?) {
            return Err(Error::Superseded);
        }
        let (handles, data) = ([self.handle.into(); 2], pin.as_bytes().try_into()?);
        let command = TpmNvWriteCommand { handles, data, offset: 0.into() };
        self.run::<TpmNvWriteResponse>(client, stage, &command).map(drop)
    }

    /// Returns the index's public area at `stage`. Only the secret authorizes reads and writes; the
    /// TPM's owner cannot. The secret has full entropy, so dictionary-attack protection is off:
    /// with it, a few power cuts would lock the TPM.
    fn build_public_area(&self, stage: Stage) -> TpmsNvPublic {
        let policy = session::compute_policy_digest()[..]
            .try_into()
            .expect("a TPM digest can hold a SHA-256 hash");
        let written = if stage == Stage::Written { TpmaNv::WRITTEN } else { TpmaNv::empty() };
        let access = TpmaNv::AUTHREAD | TpmaNv::AUTHWRITE | TpmaNv::WRITEALL;
        TpmsNvPublic {
            nv_index: self.handle.into(),
            name_alg: TpmAlgId::Sha256,
            attributes: access | TpmaNv::NO_DA | written,
            auth_policy: policy,
            data_size: PIN_SIZE.into(),
        }
    }

    /// Fails if the index has other attributes, so that the secret is never tried where a failure
    /// might count towards a lockout.
    fn query_stage(&self, client: &mut TpmClient) -> Result<Stage> {
        let command = TpmNvReadPublicCommand { handles: [self.handle.into()] };
        let response: TpmNvReadPublicResponse = match client.run(&command, &[]) {
            Err(error) if error.code() == Some(TpmRcBase::Handle) => return Ok(Stage::Undefined),
            response => response?.parse()?,
        };
        [Stage::Defined, Stage::Written]
            .into_iter()
            .find(|&stage| self.build_public_area(stage) == *response.nv_public)
            .ok_or(Error::IndexKeyMismatch(self.handle))
    }

    fn define(&self, client: &mut TpmClient) -> Result<()> {
        let command = TpmNvDefineSpaceCommand {
            handles: [TpmRh::Owner.value().into()],
            auth: self.secrets[0][..].try_into()?,
            public_info: self.build_public_area(Stage::Defined).into(),
        };
        let session_handle = TpmHandle::new(TpmRh::Pw.value());
        let empty_password = TpmsAuthCommand { session_handle, ..Default::default() };
        client.run(&command, &[empty_password]).map(drop).map_err(|error| match error.code() {
            Some(TpmRcBase::BadAuth) => Error::OwnerPassword,
            Some(TpmRcBase::NvSpace) => Error::Full,
            _ => error,
        })
    }

    fn read(&mut self, client: &mut TpmClient, stage: Stage) -> Result<Option<Pin>> {
        if stage != Stage::Written {
            return Ok(None);
        }
        let handles = [self.handle.into(); 2];
        let command = TpmNvReadCommand { handles, size: PIN_SIZE.into(), offset: 0.into() };
        let response: TpmNvReadResponse = self.run(client, stage, &command)?;
        let pin = Pin::read_from_bytes(&response.data);
        pin.map(Some).map_err(|_| {
            Error::InvalidResponse(format!(
                "the pin's size is {}, expected {PIN_SIZE}",
                response.data.len()
            ))
        })
    }

    /// Runs `command`, authorized by the index itself. Tries each of `secrets`, starting with the
    /// last one that worked.
    fn run<R: TpmUnmarshalBody>(
        &mut self,
        client: &mut TpmClient,
        stage: Stage,
        command: &impl TpmFrame,
    ) -> Result<R> {
        let names = self.compute_name(stage)?.repeat(2);
        for position in (self.active_secret..self.secrets.len()).chain(0..self.active_secret) {
            match session::run(client, command, &names, [&self.secrets[position]; 2]) {
                Err(error) if error.code() == Some(TpmRcBase::BadAuth) => {}
                result => return result.inspect(|_| self.active_secret = position),
            }
        }
        Err(Error::IndexKeyMismatch(self.handle))
    }

    fn compute_name(&self, stage: Stage) -> Result<Vec<u8>> {
        // name = algorithm ‖ SHA-256(public area)
        let public = marshal(|writer| self.build_public_area(stage).marshal(writer))?;
        Ok([&TpmAlgId::Sha256.value().to_be_bytes()[..], &sha256(&[&public])].concat())
    }
}
