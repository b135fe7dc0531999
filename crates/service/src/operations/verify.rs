//! Maps the result of a verification to an exit status.

use sluicebox_control::response::VerifyReport;

use crate::error::{Error, ErrorCode, Result, UNREADABLE_HINT};

/// Fails if `report` has any damage. The code is `Damaged` only if something failed authentication,
/// so that a storage error is never reported as tampering.
pub fn check_verify_report(report: &VerifyReport) -> Result<()> {
    let repair = if report.repaired {
        "it has been rewritten from the other copy"
    } else {
        "`sluicebox verify` repairs it while the volume is served for writing"
    };
    let (code, message, hint) = if let bytes @ 1.. = report.damage.count_corrupt_bytes() {
        (
            ErrorCode::Damaged,
            format!("{bytes} bytes are damaged"),
            "everything else can be read; overwriting or trimming a damaged range repairs it"
                .into(),
        )
    } else if report.damaged_copies > report.unreadable_copies {
        (
            ErrorCode::Damaged,
            "a redundant copy is damaged, but its second copy is intact".into(),
            format!(
                "no data is lost by that, and {repair}; check the disk under the image, and who can write to it"
            ),
        )
    } else if let bytes @ 1.. = report.damage.unreadable_bytes {
        let message = format!("storage error: {bytes} bytes cannot be read");
        (ErrorCode::Unreadable, message, UNREADABLE_HINT.into())
    } else if report.unreadable_copies > 0 {
        (
            ErrorCode::Unreadable,
            "storage error: one of two redundant copies cannot be read".into(),
            format!("no data is lost, and {repair}; check the disk under the image"),
        )
    } else {
        return Ok(());
    };
    Err(Error::new(code, message).with_hint(hint))
}

#[cfg(test)]
mod tests {
    use sluicebox_control::response::DamageReport;

    use super::*;

    #[test]
    fn only_an_authentication_failure_is_reported_as_damage() {
        for (damaged_bytes, unreadable_bytes, damaged_copies, unreadable_copies, expected) in [
            (0, 0, 0, 0, None),
            (8, 0, 0, 0, Some(ErrorCode::Damaged)),
            (8, 4, 0, 0, Some(ErrorCode::Damaged)),
            (8, 8, 0, 0, Some(ErrorCode::Unreadable)),
            (8, 8, 1, 0, Some(ErrorCode::Damaged)),
            (0, 0, 2, 1, Some(ErrorCode::Damaged)),
            (0, 0, 1, 1, Some(ErrorCode::Unreadable)),
        ] {
            let damage = DamageReport { damaged_bytes, unreadable_bytes, ..Default::default() };
            let report =
                VerifyReport { damage, damaged_copies, unreadable_copies, ..Default::default() };
            assert_eq!(
                check_verify_report(&report).err().map(|it| it.code),
                expected,
                "{report:?}"
            );
        }
    }
}
