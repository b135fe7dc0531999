//! The age or SSH private keys in the file `--identity`. Only that file can select a plugin.

#![allow(deprecated, reason = "age discourages SSH keys, but they are the ones that people have")]

use std::io::{BufReader, Read};
use std::path::Path;

use age::armor::ArmoredReader;
use age::secrecy::SecretString;
use age::{DecryptError, Decryptor, IdentityFile, scrypt, ssh};
use sluicebox_cipher::Secret;
use sluicebox_volume::{FormatError, Identity};

use super::input;
use super::plugin::{PluginCallbacks, flatten_message};
use crate::error::{Error, ErrorCode, Result};
use crate::ui::Ui;

const KEY_SIZE: usize = 32;
const FORMAT_HINT: &str = "give a file from age-keygen or an age plugin, or an Ed25519 or RSA private key in OpenSSH's format";

pub struct Identities(Vec<Box<dyn age::Identity + Send + Sync>>);

impl Identities {
    /// If the file is encrypted, its passphrase is read from `passphrase_file` or from the user.
    pub fn read(path: &Path, passphrase_file: Option<&Path>, ui: Ui) -> Result<Self> {
        let contents = input::read_key_file(path, ui)?;
        let contents = contents.strip_prefix("\u{feff}".as_bytes()).unwrap_or(&contents);
        let decrypt_with_passphrase = |decrypt: &dyn Fn(SecretString) -> Result<Self>| {
            input::try_existing_key(passphrase_file, path, ui, |passphrase| {
                decrypt(
                    str::from_utf8(passphrase).map_err(|_| build_wrong_passphrase_error())?.into(),
                )
            })
        };
        let open_decryptor = || Decryptor::new(ArmoredReader::new(contents));
        let result = match ssh::Identity::from_buffer(contents, None) {
            Ok(ssh::Identity::Encrypted(key)) => decrypt_with_passphrase(&|passphrase| {
                let key = key.decrypt(passphrase).map_err(|_| build_wrong_passphrase_error())?;
                Ok(Self(vec![Box::new(ssh::Identity::from(key))]))
            }),
            Ok(ssh::Identity::Unsupported(_)) => {
                Err(Error::failure("age cannot use this kind of SSH key").with_hint(FORMAT_HINT))
            }
            Ok(key) => Ok(Self(vec![Box::new(key)])),
            Err(_) if open_decryptor().is_ok_and(|file| file.is_scrypt()) => {
                decrypt_with_passphrase(&|passphrase| {
                    let passphrase = scrypt::Identity::new(passphrase);
                    match open_decryptor()
                        .and_then(|file| file.decrypt([&passphrase as _].into_iter()))
                    {
                        Ok(plaintext) => Self::parse(plaintext, ui),
                        Err(DecryptError::DecryptionFailed) => Err(build_wrong_passphrase_error()),
                        Err(error) => Err(Error::failure(flatten_message(error))),
                    }
                })
            }
            Err(_) => Self::parse(contents, ui),
        };
        result.map_err(|error| error.with_context(path.display()))
    }

    fn parse(text: impl Read, ui: Ui) -> Result<Self> {
        let build_error = || Error::failure("this is not a private key").with_hint(FORMAT_HINT);
        let file = IdentityFile::from_buffer(BufReader::new(text)).map_err(|_| build_error())?;
        let identities =
            file.with_callbacks(PluginCallbacks(ui)).into_identities().map_err(|error| {
                Error::failure(flatten_message(error))
                    .with_hint("a plugin is found on $PATH, which sudo replaces")
            })?;
        if identities.is_empty() { Err(build_error()) } else { Ok(Self(identities)) }
    }
}

fn build_wrong_passphrase_error() -> Error {
    Error::new(ErrorCode::WrongKey, "the passphrase does not open this private key")
}

impl Identity for Identities {
    fn unwrap(&self, wrapped_key: &[u8]) -> sluicebox_volume::FormatResult<Option<Secret>> {
        let Ok(file) = Decryptor::new_buffered(wrapped_key) else { return Ok(None) };
        match file.decrypt(self.0.iter().map(|identity| &**identity as _)) {
            Ok(mut plaintext) => {
                let mut key = Secret::zeroed(KEY_SIZE);
                Ok(plaintext.read_exact(&mut key).ok().map(|()| key))
            }
            Err(error @ (DecryptError::Plugin(_) | DecryptError::Io(_))) => Err(
                FormatError::Invalid(format!("the age plugin failed: {}", flatten_message(error))),
            ),
            Err(_) => Ok(None),
        }
    }
}
