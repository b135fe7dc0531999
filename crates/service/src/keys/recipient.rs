//! Parses age and SSH public keys, and encrypts to them.

#![expect(deprecated, reason = "age discourages all but post-quantum keys, which few people have")]

use std::io::Write;
use std::path::Path;

use age::ssh::ParseRecipientKeyError;
use age::{Encryptor, plugin, pq, ssh, tag, tagpq, x25519};
use sluicebox_volume::{FormatError, KeyWrapper};

use super::input;
use super::plugin::{PluginCallbacks, flatten_message};
use crate::error::{Error, Result};
use crate::ui::Ui;

const FORMAT_HINT: &str = "give an age recipient (age1...), an ssh-ed25519 or ssh-rsa public key, or a file that holds one";

/// Parses `argument`, a public key or the path of a file with one. Returns the canonical form that
/// a volume stores.
///
/// No error message contains `argument`, which may be a private key.
pub fn read_recipient(argument: &str, ui: Ui) -> Result<String> {
    let path = Path::new(argument);
    let contents = path.exists().then(|| input::read_key_file(path, ui)).transpose()?;
    let text = contents.as_deref().map_or(Ok(argument), str::from_utf8).unwrap_or_default();
    if ["PRIVATE KEY", "AGE-SECRET-KEY-", "AGE-PLUGIN-"].iter().any(|marker| text.contains(marker))
    {
        return Err(Error::failure("--recipient is a private key")
            .with_hint("give the public key: the .pub file, or what `age-keygen -y` prints"));
    }
    let lines = text.trim_start_matches('\u{feff}').lines().map(str::trim);
    match Vec::from_iter(lines.filter(|line| !line.is_empty() && !line.starts_with('#')))[..] {
        [line] => parse_recipient(line, ui)
            .map(|(stored, _)| stored)
            .map_err(|error| error.with_hint(FORMAT_HINT)),
        [] => Err(Error::failure("--recipient holds no public key").with_hint(FORMAT_HINT)),
        _ => Err(Error::failure("--recipient holds several lines")
            .with_hint("add each public key by itself, so that each can be removed")),
    }
}

fn parse_recipient(text: &str, ui: Ui) -> Result<(String, Box<dyn age::Recipient>)> {
    fn box_recipient<R: age::Recipient + ToString + 'static>(
        key: R,
    ) -> (String, Box<dyn age::Recipient>) {
        (key.to_string(), Box::new(key))
    }
    let lower = text.to_lowercase();
    let built_in = (lower.parse::<x25519::Recipient>().map(box_recipient))
        .or_else(|_| lower.parse::<pq::Recipient>().map(box_recipient))
        .or_else(|_| lower.parse::<tag::Recipient>().map(box_recipient))
        .or_else(|_| lower.parse::<tagpq::Recipient>().map(box_recipient));
    if let Ok(recipient) = built_in {
        return Ok(recipient);
    }
    if let Ok(key) = lower.parse::<plugin::Recipient>() {
        let result = plugin::RecipientPluginV1::new(
            key.plugin(),
            std::slice::from_ref(&key),
            &[],
            PluginCallbacks(ui),
        );
        return Ok((
            lower,
            Box::new(result.map_err(|error| Error::failure(flatten_message(error)))?),
        ));
    }
    text.parse::<ssh::Recipient>().map(box_recipient).map_err(|error| {
        Error::failure(match error {
            ParseRecipientKeyError::RsaModulusTooSmall => "the RSA key is too short",
            ParseRecipientKeyError::RsaModulusTooLarge => "the RSA key is too long",
            ParseRecipientKeyError::Unsupported(_) => "age cannot encrypt to this kind of SSH key",
            _ if lower.starts_with("age1") => "the age recipient is mistyped or truncated",
            _ => "--recipient is neither a public key nor a file with one",
        })
    })
}

/// Wraps a key as an age file. The recipient comes from the user or from the header's secret
/// section, so an unauthenticated image cannot select a plugin.
pub struct AgeWrapper(pub Ui);

impl KeyWrapper for AgeWrapper {
    fn wrap(&self, recipient: &str, key: &[u8]) -> sluicebox_volume::FormatResult<Vec<u8>> {
        let (_, recipient) = parse_recipient(recipient, self.0)
            .map_err(|error| FormatError::Invalid(error.message))?;
        let encryptor = Encryptor::with_recipients([&*recipient].into_iter())
            .map_err(|error| FormatError::Invalid(flatten_message(error)))?;
        let wrapped_key = encryptor.wrap_output(Vec::new()).and_then(|mut writer| {
            writer.write_all(key)?;
            writer.finish()
        });
        wrapped_key.map_err(|error| FormatError::Invalid(flatten_message(error)))
    }
}
