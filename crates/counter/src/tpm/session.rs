//! Runs a command in a session keyed with an index's secret (TPM 2.0 Library, part 1).
//!
//! The secret is never sent, and the response's HMAC proves that it is fresh and comes from an
//! index that has the secret. Password authorization would accept a response from anything that
//! impersonates the TPM.

use hmac::Mac;
use tpm2_protocol::TpmUnmarshal;
use tpm2_protocol::basic::{TpmHandle, TpmUint32};
use tpm2_protocol::data::{
    TpmAlgId, TpmCc, TpmRh, TpmSe, TpmaSession, TpmsAuthCommand, TpmsAuthResponse, TpmtSymDef,
};
use tpm2_protocol::frame::{
    TpmFrame, TpmPolicyAuthValueCommand, TpmPolicyCommandCodeCommand, TpmStartAuthSessionCommand,
    TpmStartAuthSessionResponse, TpmUnmarshalBody,
};

use super::client::{Response, TpmClient, marshal};
use super::{Error, Result, generate_random_bytes, sha256};
use crate::AuthKey;
use crate::keys::compute_hmac;

/// Returns the digest of the policy that lets a holder of the index's secret change it. A TPM
/// authorizes `NV_ChangeAuth` only by policy.
pub(super) fn compute_policy_digest() -> [u8; 32] {
    // policy = SHA-256(SHA-256(zeros ‖ PolicyCommandCode ‖ NV_ChangeAuth) ‖ PolicyAuthValue)
    let [command_code, change_auth, auth_value] =
        [TpmCc::PolicyCommandCode, TpmCc::NvChangeAuth, TpmCc::PolicyAuthValue]
            .map(|code| code.value().to_be_bytes());
    sha256(&[&sha256(&[&[0; 32], &command_code, &change_auth]), &auth_value])
}

/// Runs `command`, whose handles have the TPM names `names`. The response must have no handles. The
/// index has `secret` before the command, and `next_secret` after it.
pub(super) fn run<R: TpmUnmarshalBody>(
    client: &mut TpmClient,
    command: &impl TpmFrame,
    names: &[u8],
    [secret, next_secret]: [&AuthKey; 2],
) -> Result<R> {
    let code = command.cc().value().to_be_bytes();
    let parameters = marshal(|writer| command.marshal_parameters(writer))?;
    let nonce: [u8; 32] = generate_random_bytes()?;
    let kind = if command.cc() == TpmCc::NvChangeAuth { TpmSe::Policy } else { TpmSe::Hmac };
    let TpmStartAuthSessionResponse { handles, nonce_tpm } = start_session(client, kind)?;
    let [session_handle] = handles;

    // HMAC(secret, SHA-256(code ‖ names ‖ parameters) ‖ caller nonce ‖ TPM nonce ‖ attributes)
    let digest = sha256(&[&code, names, &parameters]);
    let hmac = compute_hmac(secret, &[&digest, &nonce, &nonce_tpm, &[0]]).finalize().into_bytes();
    let authorization = TpmsAuthCommand {
        session_handle,
        nonce: nonce[..].try_into()?,
        session_attributes: TpmaSession::empty(),
        hmac: hmac[..].try_into()?,
    };
    let mut attempt = || {
        if kind == TpmSe::Policy {
            client.run(&TpmPolicyCommandCodeCommand { handles, code: command.cc() }, &[])?;
            client.run(&TpmPolicyAuthValueCommand { handles }, &[])?;
        }
        client.run(command, &[authorization])
    };
    // The TPM flushes the session after a success, but not after an error.
    let response = attempt().inspect_err(|error| {
        if error.code().is_some() {
            let _ = client.flush(session_handle);
        }
    })?;
    authenticate_response(&response, &code, &nonce, next_secret)?;
    response.parse()
}

/// Starts an unbound, unsalted session. The secret has full entropy, so it suffices as the HMAC
/// key.
fn start_session(
    client: &mut TpmClient,
    session_type: TpmSe,
) -> Result<TpmStartAuthSessionResponse> {
    let command = TpmStartAuthSessionCommand {
        handles: [TpmHandle::new(TpmRh::Null.value()); 2],
        nonce_caller: generate_random_bytes::<32>()?[..].try_into()?,
        encrypted_salt: Default::default(),
        session_type,
        symmetric: TpmtSymDef { algorithm: TpmAlgId::Null, ..Default::default() },
        auth_hash: TpmAlgId::Sha256,
    };
    client.run(&command, &[])?.parse()
}

fn authenticate_response(
    response: &Response,
    code: &[u8],
    nonce: &[u8],
    secret: &AuthKey,
) -> Result<()> {
    let forged = || Error::InvalidResponse("its HMAC is not authentic".into());
    let (size, rest) = TpmUint32::unmarshal(response.body()?)?;
    let (parameters, rest) = rest.split_at_checked(size.value() as usize).ok_or_else(forged)?;
    let (auth_response, _) = TpmsAuthResponse::unmarshal(rest)?;

    // HMAC(secret, SHA-256(success ‖ code ‖ parameters) ‖ TPM nonce ‖ caller nonce ‖ attributes)
    let digest = sha256(&[&[0; 4], code, parameters]);
    let attributes = auth_response.session_attributes.bits().to_be_bytes();
    let expected = compute_hmac(secret, &[&digest, &auth_response.nonce, nonce, &attributes]);
    expected.verify_slice(&auth_response.hmac).map_err(|_| forged())
}

#[cfg(test)]
mod tests {
    use tpm2_protocol::data::TpmSt;
    use tpm2_protocol::frame::{TpmNvReadCommand, TpmNvReadResponse};

    use super::*;
    use crate::testing::KEY;
    use crate::tpm::client::tests::{encode_response, run_with_mock_tpm};

    #[test]
    fn a_well_formed_response_with_a_wrong_hmac_is_rejected() {
        let digest = [&[0, 32][..], &[7; 32]].concat();
        let started = encode_response(TpmSt::NoSessions, 0, &[&[2, 0, 0, 0], &digest[..]].concat());
        let body = [&[0, 0, 0, 34], &digest[..], &digest, &[0], &digest].concat();
        let read = TpmNvReadCommand { handles: [1.into(); 2], size: 32.into(), offset: 0.into() };

        let (result, commands) =
            run_with_mock_tpm(&[started, encode_response(TpmSt::Sessions, 0, &body)], |client| {
                run::<TpmNvReadResponse>(client, &read, &[], [&KEY; 2])
            });
        assert!(
            matches!(result, Err(Error::InvalidResponse(message)) if message.contains("authentic"))
        );
        assert!(!commands.concat().windows(KEY.len()).any(|sent| sent == KEY));
    }
}
