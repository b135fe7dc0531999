//! The options that several commands share, and their conversion to the library's types.

pub mod paths;
pub mod size;

use std::path::PathBuf;
use std::time::Duration;

use clap::Args;
use sluicebox_service::create::{CreateOptions, KdfOptions};
use sluicebox_service::open::{LuksOptions, OpenOptions};
use sluicebox_service::{CipherId, Tcti, Tpm};
use uuid::Uuid;

use crate::ui::UI;

/// The options of every command that takes a key.
#[derive(Args, Debug)]
#[command(next_help_heading = "Key and counter")]
pub struct CredentialArgs {
    /// Read the key from this file, byte for byte ("-" is standard input) [default: ask, or read
    /// one piped line]
    #[arg(long, value_name = "PATH")]
    key_file: Option<PathBuf>,

    /// Open with this age or SSH private key; if it has a passphrase, that is read as a key is
    #[arg(long, value_name = "PATH")]
    identity: Option<PathBuf>,

    /// The counter file [default: UUID.rpmb in $XDG_STATE_HOME/sluicebox]
    #[arg(long, value_name = "PATH")]
    counter: Option<PathBuf>,

    /// Refuse any volume but this one
    #[arg(long)]
    uuid: Option<Uuid>,

    /// Pin the counter in this TPM 2.0: device:/dev/tpmrm0, swtpm:path=SOCKET or
    /// swtpm:host=HOST,port=PORT
    #[arg(long, value_name = "TCTI")]
    tpm: Option<Tcti>,

    /// The time between pins while the volume is written; each one wears the TPM
    #[arg(long, value_name = "TIME", requires = "tpm", default_value = "10m")]
    #[arg(value_parser = parse_tpm_interval)]
    tpm_interval: Duration,
}

impl CredentialArgs {
    pub fn to_options(&self) -> OpenOptions {
        OpenOptions {
            key_file: self.key_file.clone(),
            identity: self.identity.clone(),
            counter: self.counter.clone(),
            no_counter: false,
            uuid: self.uuid,
            tpm: self.tpm.clone().map(|tcti| Tpm { tcti, interval: self.tpm_interval }),
            ui: UI,
        }
    }
}

/// The options of every command that can open a volume read-only.
#[derive(Args, Debug)]
pub struct OpenArgs {
    #[command(flatten)]
    credentials: CredentialArgs,

    /// Read without the counter: everything is authenticated except freshness
    #[arg(long, conflicts_with = "tpm", help_heading = "Key and counter")]
    no_counter: bool,
}

impl OpenArgs {
    pub fn to_options(&self) -> OpenOptions {
        OpenOptions { no_counter: self.no_counter, ..self.credentials.to_options() }
    }
}

/// The options of every command that creates a volume.
#[derive(Args, Debug)]
#[command(next_help_heading = "New volume")]
pub struct CreateArgs {
    /// The cipher; auto picks the fastest on this CPU [default: auto]
    #[arg(long, value_name = "NAME")]
    cipher: Option<CipherId>,

    /// Accept an experimental cipher
    #[arg(long)]
    experimental: bool,

    /// Reserve all of the host's space now, instead of as it is written
    #[arg(long)]
    preallocate: bool,

    /// Argon2id's memory, with a unit [default: up to 1G, within what this process may use]
    #[arg(long, value_name = "SIZE", value_parser = size::parse_size_with_unit)]
    kdf_memory: Option<u64>,

    /// Argon2id's passes [default: as many as take about 2 seconds]
    #[arg(long, value_name = "N")]
    kdf_iterations: Option<u32>,
}

impl CreateArgs {
    pub fn to_options(&self, force: bool) -> CreateOptions {
        CreateOptions {
            cipher: self.cipher,
            allow_experimental: self.experimental,
            preallocate: self.preallocate,
            kdf: KdfOptions { memory: self.kdf_memory, iterations: self.kdf_iterations },
            force,
        }
    }
}

#[derive(Args, Debug)]
#[command(next_help_heading = "LUKS")]
pub struct LuksArgs {
    /// IMAGE is a LUKS1 or LUKS2 volume, which has no integrity or rollback protection
    #[arg(long)]
    luks: bool,

    /// The file or device that holds the LUKS header, if IMAGE does not
    #[arg(long, value_name = "PATH")]
    header: Option<PathBuf>,
}

impl LuksArgs {
    pub fn to_options(&self) -> LuksOptions {
        LuksOptions { enabled: self.luks, header: self.header.clone() }
    }

    /// Makes `--luks` conflict with the options that LUKS cannot honor, so that none is ignored.
    pub fn add_conflicts(option: clap::Arg) -> clap::Arg {
        option.conflicts_with_all(["counter", "identity", "no_counter", "tpm"])
    }
}

fn parse_tpm_interval(text: &str) -> Result<Duration, String> {
    let text = text.trim();
    let interval = text.parse().map(Duration::from_secs).or_else(|_| {
        // To humantime, "M" is months.
        humantime::parse_duration(&text.to_lowercase())
    });
    let allowed = Duration::from_secs(1)..=Duration::from_hours(24);
    let interval = interval.ok().filter(|interval| allowed.contains(interval));
    interval.ok_or_else(|| "give a time from 1s to 24h, such as 30s or 10m".into())
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_tpm_interval_is_from_a_second_to_a_day_in_any_common_syntax() {
        for text in ["600", "10m", "10M", " 10 min", "600s"] {
            assert_eq!(parse_tpm_interval(text), Ok(Duration::from_secs(600)), "{text}");
        }
        for text in ["", "0", "10ms", "25h", "-1", "soon"] {
            assert!(parse_tpm_interval(text).is_err(), "{text}");
        }
    }
}
