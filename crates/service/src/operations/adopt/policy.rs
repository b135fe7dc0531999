//! The rules for what an adoption may give up. This module does no I/O.

use sluicebox_counter::tpm::Verdict;
use sluicebox_volume::FreshnessStatus;

use crate::error::{Error, ErrorCode, Result};

/// The losses that the user accepts. The default accepts none.
#[derive(Clone, Copy, Debug, Default)]
pub struct AdoptionPolicy {
    /// Accept an image that is older than its counter or its TPM's pin, or the loss of its TPM.
    pub accept_rollback: bool,
    /// Accept the loss of data that fails authentication or cannot be read.
    pub accept_loss: bool,
    /// Give the image a new UUID and a new counter.
    pub as_new: bool,
}

/// How an adoption changes the volume's TPM protection.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum TpmChange {
    /// The volume gets a TPM.
    Added,
    /// The TPM has no pin for the volume: it was cleared, or it is a different TPM.
    PinRecreated,
    /// The TPM's pin contradicts the counter, and is overwritten.
    PinOverwritten,
    /// The volume loses its TPM.
    Removed,
}

/// `verdict` is `None` if no TPM is given. Returns `None` if the protection does not change.
pub(super) fn classify_tpm_change(had_tpm: bool, verdict: Option<Verdict>) -> Option<TpmChange> {
    match verdict {
        None => had_tpm.then_some(TpmChange::Removed),
        Some(Verdict::PinMismatch) => Some(TpmChange::PinOverwritten),
        Some(_) if !had_tpm => Some(TpmChange::Added),
        Some(Verdict::NoPin) => Some(TpmChange::PinRecreated),
        Some(Verdict::Verified) => None,
    }
}

impl AdoptionPolicy {
    /// `storage_error` is set if a block that may belong to the latest commit cannot be read.
    pub(super) fn check_storage_error(self, storage_error: Option<&str>) -> Result<()> {
        match storage_error {
            Some(error) if !self.accept_loss => Err(Error::new(ErrorCode::Unreadable, error).with_hint(
                "the latest writes may depend on that block, and return if the storage can read it again; --accept-loss discards them",
            )),
            _ => Ok(()),
        }
    }

    pub(super) fn check_freshness(self, freshness: FreshnessStatus) -> Result<()> {
        if freshness == FreshnessStatus::RolledBack && !self.accept_rollback {
            return Err(Error::new(ErrorCode::RolledBack, "the image is older than its counter").with_hint(
                "--accept-rollback discards the later writes; --as-new keeps this as a separate volume",
            ));
        }
        Ok(())
    }

    /// If both image and counter were restored, only the TPM detects the rollback. Overwriting its
    /// pin or removing it therefore counts as accepting a rollback.
    pub(super) fn check_tpm_change(self, change: Option<TpmChange>) -> Result<()> {
        let (message, hint) = match change {
            _ if self.accept_rollback || self.as_new => return Ok(()),
            None | Some(TpmChange::Added | TpmChange::PinRecreated) => return Ok(()),
            Some(TpmChange::PinOverwritten) => (
                "the TPM's pin contradicts the counter, so the image may be an older one",
                "use the newest copies of image and counter; --accept-rollback takes this image as it is",
            ),
            Some(TpmChange::Removed) => (
                "the volume is protected by a TPM, and without it a rollback goes unnoticed",
                "name the TPM with --tpm; --accept-rollback removes that protection",
            ),
        };
        Err(Error::new(ErrorCode::RolledBack, message).with_hint(hint))
    }

    pub(super) fn check_data_loss(self, has_loss: bool) -> Result<()> {
        if has_loss && !self.accept_loss {
            return Err(Error::new(ErrorCode::Damaged, "the image is damaged").with_hint(
                "--accept-loss keeps the intact data, and discards the ranges listed above",
            ));
        }
        Ok(())
    }
}

#[cfg(test)]
mod tests {
    use super::TpmChange::{Added, PinOverwritten, PinRecreated, Removed};
    use super::*;

    const STRICT: AdoptionPolicy =
        AdoptionPolicy { accept_rollback: false, accept_loss: false, as_new: false };
    /// No option, and then each option alone.
    const POLICIES: [AdoptionPolicy; 4] = [
        STRICT,
        AdoptionPolicy { accept_rollback: true, ..STRICT },
        AdoptionPolicy { accept_loss: true, ..STRICT },
        AdoptionPolicy { as_new: true, ..STRICT },
    ];

    /// Returns the exit status of `check` under each of `POLICIES`.
    fn list_exit_statuses(check: impl Fn(AdoptionPolicy) -> Result<()>) -> [u8; 4] {
        POLICIES.map(|policy| check(policy).map_or_else(|error| error.code as u8, |()| 0))
    }

    #[test]
    fn only_a_rollback_needs_accept_rollback() {
        for (freshness, expected) in [
            (FreshnessStatus::Current, [0; 4]),
            (FreshnessStatus::NoCounter, [0; 4]),
            (FreshnessStatus::Ahead, [0; 4]),
            (FreshnessStatus::InUseElsewhere, [0; 4]),
            (FreshnessStatus::RolledBack, [7, 0, 7, 7]),
        ] {
            let actual = list_exit_statuses(|policy| policy.check_freshness(freshness));
            assert_eq!(actual, expected, "{freshness:?}");
        }
    }

    #[test]
    fn damage_and_an_unreadable_commit_need_accept_loss() {
        assert_eq!(list_exit_statuses(|policy| policy.check_data_loss(false)), [0; 4]);
        assert_eq!(list_exit_statuses(|policy| policy.check_data_loss(true)), [6, 6, 0, 6]);
        assert_eq!(list_exit_statuses(|policy| policy.check_storage_error(None)), [0; 4]);
        assert_eq!(list_exit_statuses(|it| it.check_storage_error(Some("EIO"))), [4, 4, 0, 4]);
    }

    #[test]
    fn overwriting_a_pin_or_removing_the_tpm_needs_accept_rollback_or_as_new() {
        for (had_tpm, verdict, expected_change, expected_statuses) in [
            (false, None, None, [0; 4]),
            (true, None, Some(Removed), [7, 0, 7, 0]),
            (false, Some(Verdict::NoPin), Some(Added), [0; 4]),
            (false, Some(Verdict::Verified), Some(Added), [0; 4]),
            (false, Some(Verdict::PinMismatch), Some(PinOverwritten), [7, 0, 7, 0]),
            (true, Some(Verdict::NoPin), Some(PinRecreated), [0; 4]),
            (true, Some(Verdict::Verified), None, [0; 4]),
            (true, Some(Verdict::PinMismatch), Some(PinOverwritten), [7, 0, 7, 0]),
        ] {
            let change = classify_tpm_change(had_tpm, verdict);
            let statuses = list_exit_statuses(|policy| policy.check_tpm_change(change));
            let expected = (expected_change, expected_statuses);
            assert_eq!((change, statuses), expected, "{had_tpm} {verdict:?}");
        }
    }
}
