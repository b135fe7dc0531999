//! The servers that are compared, and their commands. File names are relative to each server's directory.

use std::env;
use std::fs::{self, File};
use std::path::{Path, PathBuf};
use std::process::Command;

use anyhow::Result;
use clap::ValueEnum;
use sluicebox_test_support::get_program_path;

use crate::process;

const SLUICEBOX_VOLUME_ARGUMENTS: [&str; 5] =
    ["image", "--key-file", "key", "--counter", "counter"];
const LUKS1_HEADER_SIZE: u64 = 2 << 20;

/// An NBD server program, with the format of its image.
#[derive(Clone, Copy, PartialEq, ValueEnum)]
pub enum ServerKind {
    /// nbdkit's file plugin, unencrypted
    Nbdkit,
    /// nbdkit's luks filter
    NbdkitLuks,
    /// qemu-nbd's luks driver
    QemuLuks,
    /// The binary of this build
    Sluicebox,
    /// The binary of this build, serving LUKS
    SluiceboxLuks,
}

impl ServerKind {
    /// The name of the server in tables and charts.
    pub fn title(self) -> &'static str {
        match self {
            Self::Nbdkit => "nbdkit, plain",
            Self::NbdkitLuks => "nbdkit, LUKS",
            Self::QemuLuks => "qemu-nbd, LUKS",
            Self::Sluicebox => "Sluicebox",
            Self::SluiceboxLuks => "Sluicebox, LUKS",
        }
    }

    /// Returns whether this is one of the LUKS servers that Sluicebox is compared with.
    pub fn is_luks(self) -> bool {
        matches!(self, Self::NbdkitLuks | Self::QemuLuks)
    }

    /// Creates a sparse image for `size` bytes in `directory`. Key derivation uses little memory,
    /// so that it does not determine the peak RSS. Only [`Self::Sluicebox`] uses `cipher`.
    pub fn format(self, directory: &Path, size: u64, cipher: &str) -> Result<()> {
        fs::write(directory.join("key"), "benchmark")?;
        let create_image = |size| File::create(directory.join("image"))?.set_len(size);
        match self {
            Self::Nbdkit => Ok(create_image(size)?),
            Self::NbdkitLuks | Self::QemuLuks | Self::SluiceboxLuks => {
                create_image(size + LUKS1_HEADER_SIZE)?;
                process::run_command(
                    Command::new("cryptsetup")
                        .current_dir(directory)
                        .env("PATH", format!("{}:/usr/sbin", env::var("PATH")?))
                        .args(["luksFormat", "-q", "--type=luks1", "--pbkdf-force-iterations=1000"])
                        .args(["image", "key"]),
                )
            }
            Self::Sluicebox => process::run_command(
                Command::new(get_program_path())
                    .current_dir(directory)
                    .arg("format")
                    .args(SLUICEBOX_VOLUME_ARGUMENTS)
                    .args(["--size", &size.to_string()])
                    .args(["--kdf-memory", "8M", "--kdf-iterations", "1"])
                    .args(["--cipher", cipher, "--experimental"]),
            ),
        }
    }

    /// Returns the command that serves the image in the foreground, with default settings.
    /// It creates the socket `nbd` in `sockets`, and for [`Self::Sluicebox`] also `control`.
    pub fn create_serve_command(self, sockets: &Path) -> Command {
        let (program, arguments, socket_flag): (PathBuf, &[&str], _) = match self {
            Self::Nbdkit => ("nbdkit".into(), &["--foreground", "file", "image"], "--unix"),
            Self::NbdkitLuks => (
                "nbdkit".into(),
                &["--foreground", "--filter=luks", "file", "image", "passphrase=+key"],
                "--unix",
            ),
            Self::QemuLuks => (
                "qemu-nbd".into(),
                &[
                    "--persistent",
                    "--shared=0",
                    "--object=secret,id=key,file=key",
                    "--image-opts",
                    "driver=luks,key-secret=key,file.filename=image",
                ],
                "--socket",
            ),
            Self::SluiceboxLuks => {
                (get_program_path(), &["serve", "image", "--luks", "--key-file", "key"], "--socket")
            }
            Self::Sluicebox => (
                get_program_path(),
                &[&["serve"], &SLUICEBOX_VOLUME_ARGUMENTS[..]].concat(),
                "--socket",
            ),
        };
        let mut command = Command::new(program);
        command.args(arguments).arg(socket_flag).arg(sockets.join("nbd"));
        if self == Self::Sluicebox {
            command.arg("--control").arg(sockets.join("control"));
        }
        command
    }
}
