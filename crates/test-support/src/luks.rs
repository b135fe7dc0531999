//! LUKS volumes, created by cryptsetup.

use crate::sandbox::Sandbox;

/// cryptsetup options for fast key derivation and no prompts. Later options override them.
pub const LUKS_FAST_KDF: &str =
    "--batch-mode --disable-locks --pbkdf pbkdf2 --pbkdf-force-iterations 1000";
/// The `sluicebox serve` arguments for the volume that [`Sandbox::format_luks`] creates.
pub const LUKS_VOLUME: &str = "luks.img --luks --key-file key";

impl Sandbox {
    /// Creates `luks.img`, with a 2 MiB header and `size` bytes of data. `options` go to cryptsetup.
    #[track_caller]
    pub fn format_luks(&self, size: usize, options: &str) {
        self.run_successfully(&format!(
            "rm -f luks.img
            truncate --size {} luks.img
            cryptsetup luksFormat luks.img key {LUKS_FAST_KDF} --offset 4096 {options}",
            size + (2 << 20)
        ));
    }
}
