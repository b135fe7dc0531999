//! Runs a counter against a mock TPM whose responses are mutated.
//!
//! The mock has one NV index, and authenticates its responses as specified in parts 1 and 3 of the
//! TPM 2.0 Library.

use std::io::{Read, Write};
use std::os::unix::net::{UnixListener, UnixStream};
use std::sync::atomic::{AtomicBool, Ordering::SeqCst};
use std::thread;
use std::time::Duration;

use hmac::{Hmac, KeyInit, Mac};
use sha2::{Digest, Sha256};
use sluicebox_counter::tpm::{Tcti, Tpm};
use sluicebox_counter::{Error, MonotonicCounter, Rpmb};

use super::{KEY, MemoryMedium, build_payload};

/// Slightly more than the number of responses in a run without mutations.
const MAX_RESPONSES: u8 = 64;
const NONCE: [u8; 32] = [7; 32];
const SESSION: [u8; 4] = [2, 0, 0, 0];

const NV_DEFINE_SPACE: u32 = 0x12A;
const NV_WRITE: u32 = 0x137;
const NV_CHANGE_AUTH: u32 = 0x13B;
const NV_READ: u32 = 0x14E;
const NV_READ_PUBLIC: u32 = 0x169;
const START_AUTH_SESSION: u32 = 0x176;
const GET_CAPABILITY: u32 = 0x17A;

const NO_SUCH_HANDLE: u32 = 0x18B;
const BAD_AUTH: u32 = 0x9A2;
/// The response codes that the client handles specially.
const HANDLED_RESPONSE_CODES: [u32; 8] =
    [0, NO_SUCH_HANDLE, BAD_AUTH, 0x100, 0x14B, 0x903, 0x922, 0x920];

/// Decodes `input` as mutations of responses: response index, offset, kind and value. Returns
/// whether the counter was still enrolled, advanced and given a new key.
pub fn fuzz_tpm_responses(input: &[u8]) -> bool {
    let directory = tempfile::tempdir().unwrap();
    let socket = directory.path().join("tpm");
    let listener = UnixListener::bind(&socket).unwrap();
    let tpm = Tpm { tcti: Tcti::Unix(socket.clone()), interval: Duration::from_secs(3600) };
    let (mut mock, is_done) =
        (MockTpm { mutations: input.as_chunks().0, ..MockTpm::default() }, AtomicBool::new(false));
    let result = thread::scope(|scope| {
        scope.spawn(|| {
            let connections = listener.incoming().take_while(|_| !is_done.load(SeqCst));
            connections.for_each(|connection| mock.serve_connection(connection.unwrap()));
        });
        let result = scope.spawn(|| run_counter_lifecycle(&tpm)).join();
        is_done.store(true, SeqCst);
        UnixStream::connect(&socket).unwrap();
        result.unwrap()
    });
    assert!(
        mock.has_signed_mutation || !matches!(result, Ok(true)),
        "a rolled-back counter was accepted without a forged HMAC"
    );
    result.is_ok()
}

/// Enrols, advances and rekeys a counter. Returns whether an old copy of the counter is then
/// accepted.
fn run_counter_lifecycle(tpm: &Tpm) -> Result<bool, Error> {
    let (file, mut next_key) = (MemoryMedium::default(), KEY);
    next_key[31] ^= 1;
    let mut counter = tpm.wrap_enrolling(Box::new(Rpmb::new(file.clone())));
    counter.read(&KEY)?;
    counter.program(&KEY)?;
    counter.advance(&KEY, 0, &build_payload(1))?;
    let old = MemoryMedium::from_bytes(file.contents());
    counter.advance(&KEY, 1, &build_payload(2))?;
    drop(counter);

    let mut counter = tpm.wrap_verified(Box::new(Rpmb::new(file)));
    counter.advance(&KEY, 2, &build_payload(3))?;
    counter.accept_previous_keys(&[&KEY]);
    counter.advance(&next_key, 3, &build_payload(4))?;
    counter.prepare_key_rotation(&next_key)()?;
    drop(counter);

    let mut counter = tpm.wrap_verified(Box::new(Rpmb::new(old)));
    counter.accept_previous_keys(&[&KEY]);
    Ok(counter.read(&next_key).is_ok())
}

#[derive(Default)]
struct MockTpm<'a> {
    mutations: &'a [[u8; 4]],
    response_count: usize,
    /// Whether the mock has authenticated a mutated response, which needs the index's secret.
    has_signed_mutation: bool,
    /// The index's public area. It is empty until the index is defined.
    public_area: Vec<u8>,
    secret: Vec<u8>,
    pin: Vec<u8>,
}

impl MockTpm<'_> {
    fn serve_connection(&mut self, mut connection: UnixStream) {
        let mut command = [0; 4096];
        while let Ok(length @ 1..) = connection.read(&mut command) {
            let mut response = self.execute_command(&command[..length]);
            self.apply_mutations(false, &mut response);
            self.response_count += 1;
            // Disconnect if the size field is wrong, or the client would wait for the missing
            // bytes.
            let is_size_valid = response.get(2..6) == Some(&encode_size(&response));
            if connection.write_all(&response).is_err() || !is_size_valid {
                return;
            }
        }
    }

    fn execute_command(&mut self, command: &[u8]) -> Vec<u8> {
        let (code, body) =
            (u32::from_be_bytes(*command[6..].first_chunk().unwrap()), &command[10..]);
        match code {
            NV_READ_PUBLIC if self.public_area.is_empty() => {
                encode_response(false, NO_SUCH_HANDLE, &[])
            }
            NV_READ_PUBLIC => encode_response(
                false,
                0,
                &[&encode_sized(&self.public_area), &encode_sized(&self.compute_name())],
            ),
            START_AUTH_SESSION => encode_response(false, 0, &[&SESSION, &encode_sized(&NONCE)]),
            GET_CAPABILITY => encode_response(false, 0, &[&[0, 0, 0, 0, 1, 0, 0, 0, 1], &SESSION]),
            NV_DEFINE_SPACE => {
                let (.., mut parameters) = parse_authorization(&body[4..]);
                self.secret = take_sized(&mut parameters).to_vec();
                self.public_area = take_sized(&mut parameters).to_vec();
                encode_response(true, 0, &[&[0, 0, 0, 0, 0, 0, 1, 0, 0]])
            }
            NV_READ | NV_WRITE => self.execute_nv_command(code, 2, body),
            NV_CHANGE_AUTH => self.execute_nv_command(code, 1, body),
            _ => encode_response(false, 0, &[]),
        }
    }

    fn execute_nv_command(&mut self, code: u32, handle_count: usize, body: &[u8]) -> Vec<u8> {
        let (nonce, hmac, mut parameters) = parse_authorization(&body[4 * handle_count..]);
        let signed =
            [&code.to_be_bytes()[..], &self.compute_name().repeat(handle_count), parameters]
                .concat();
        if self.public_area.is_empty() || hmac != self.compute_hmac(&signed, [nonce, &NONCE]) {
            return encode_response(false, BAD_AUTH, &[]);
        }
        let mut result = Vec::new();
        match code {
            NV_READ => result = encode_sized(&self.pin),
            NV_CHANGE_AUTH => self.secret = take_sized(&mut parameters).to_vec(),
            _ => {
                self.pin = take_sized(&mut parameters).to_vec();
                // Sets the attribute TPMA_NV_WRITTEN.
                self.public_area[6] |= 0x20;
            }
        }
        self.has_signed_mutation |= self.apply_mutations(true, &mut result);
        let hmac = self
            .compute_hmac(&[&[0; 4], &code.to_be_bytes(), &result[..]].concat(), [&NONCE, nonce]);
        encode_response(
            true,
            0,
            &[&encode_size(&result), &result, &encode_sized(&NONCE), &[0], &encode_sized(&hmac)],
        )
    }

    fn compute_name(&self) -> Vec<u8> {
        [&[0, 0x0B], &Sha256::digest(&self.public_area)[..]].concat()
    }

    fn compute_hmac(&self, bytes: &[u8], [newer, older]: [&[u8]; 2]) -> Vec<u8> {
        let mac = Hmac::<Sha256>::new_from_slice(&self.secret).unwrap();
        let signed = [&Sha256::digest(bytes)[..], newer, older, &[0]].concat();
        mac.chain_update(signed).finalize().into_bytes().to_vec()
    }

    /// Applies the current response's mutations to `bytes`, which are its parameters if
    /// `are_parameters`, and otherwise the whole response. Returns whether any mutation applied.
    fn apply_mutations(&self, are_parameters: bool, bytes: &mut Vec<u8>) -> bool {
        let mut is_mutated = false;
        for &[response_index, offset, kind, value] in self.mutations {
            if usize::from(response_index % MAX_RESPONSES) != self.response_count
                || (kind >= 192) != are_parameters
            {
                continue;
            }
            is_mutated = true;
            let offset = usize::from(offset) % bytes.len().max(1);
            match kind % 5 {
                0 => bytes.iter_mut().skip(offset).take(1).for_each(|byte| *byte ^= value),
                1 => bytes.iter_mut().skip(offset).take(4).for_each(|byte| *byte = value),
                2 => bytes.truncate(offset),
                3 => drop(bytes.splice(offset..offset, vec![value; value.into()])),
                _ => {
                    *bytes = encode_response(
                        false,
                        HANDLED_RESPONSE_CODES[usize::from(value) % HANDLED_RESPONSE_CODES.len()],
                        &[],
                    )
                }
            }
            if (64..192).contains(&kind) && bytes.len() >= 6 {
                let size = encode_size(bytes);
                bytes[2..6].copy_from_slice(&size);
            }
        }
        is_mutated
    }
}

fn encode_response(has_session: bool, code: u32, parts: &[&[u8]]) -> Vec<u8> {
    let (tag, body) = ([0x80, 1 + u8::from(has_session)], parts.concat());
    [&tag[..], &(10 + body.len() as u32).to_be_bytes(), &code.to_be_bytes(), &body].concat()
}

/// Returns the nonce and the HMAC of a command's only session, and the parameters that follow.
fn parse_authorization(area: &[u8]) -> (&[u8], &[u8], &[u8]) {
    // Skip the area's size and the session handle, and after the nonce skip the attributes.
    let mut rest = &area[8..];
    let nonce = take_sized(&mut rest);
    rest = &rest[1..];
    (nonce, take_sized(&mut rest), rest)
}

fn encode_size(bytes: &[u8]) -> [u8; 4] {
    (bytes.len() as u32).to_be_bytes()
}

fn encode_sized(bytes: &[u8]) -> Vec<u8> {
    [&encode_size(bytes)[2..], bytes].concat()
}

fn take_sized<'a>(bytes: &mut &'a [u8]) -> &'a [u8] {
    let (length, rest) = bytes.split_first_chunk().unwrap();
    let taken;
    (taken, *bytes) = rest.split_at(u16::from_be_bytes(*length).into());
    taken
}
