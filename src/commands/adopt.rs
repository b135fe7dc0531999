//! `sluicebox adopt`.

use std::path::{Path, PathBuf};

use sluicebox_control::response::VerifyReport;
use sluicebox_service::operations::adopt::{
    AdoptionFindings, AdoptionObserver, AdoptionPolicy, TpmChange, adopt_image,
};
use sluicebox_service::text::format_time;
use sluicebox_service::{Error, FreshnessStatus, Result};

use crate::args::CredentialArgs;
use crate::ui::output::{print_field, print_line};
use crate::ui::{prompt, reports};

#[derive(Debug, clap::Args)]
pub struct Args {
    /// The file, block device or NBD URI
    image: PathBuf,

    /// Do not ask; alone, this accepts only what loses nothing
    #[arg(long)]
    yes: bool,

    /// Accept an image that is older than its counter or its TPM's pin, or remove its TPM protection
    #[arg(long)]
    accept_rollback: bool,

    /// Accept a damaged image, and discard the data that fails verification
    #[arg(long)]
    accept_loss: bool,

    /// Give this copy its own UUID and counter, and leave the original's counter unchanged
    #[arg(long)]
    as_new: bool,

    #[command(flatten)]
    credentials: CredentialArgs,
}

pub fn run(args: &Args) -> Result<()> {
    let Args { accept_rollback, accept_loss, as_new, .. } = *args;
    let policy = AdoptionPolicy { accept_rollback, accept_loss, as_new };
    let Some(adopted) = adopt_image(&args.image, policy, &args.credentials.to_options(), args)?
    else {
        return print_line("There is nothing to adopt: the volume opens as it is.");
    };
    print_field("Adopted", adopted.uuid)?;
    print_field("Counter", adopted.counter_path.display())?;
    adopted.tpm.iter().try_for_each(reports::print_tpm_address)?;
    adopted.pin_result
}

impl AdoptionObserver for Args {
    fn show_findings(&self, findings: &AdoptionFindings) -> Result<()> {
        let report = findings.report;
        reports::print_summary(&report.summary)?;
        let commit = &report.last_commit;
        let (sequence, time, host) = (commit.sequence, format_time(commit.time), &commit.host);
        let state = if commit.closed { "closed" } else { "not closed" };
        print_field("Last commit", format_args!("{sequence}, at {time} on {host}; {state}"))?;
        print_field("Finding", describe_freshness(findings, self.as_new))?;
        for loss in report.storage_error.iter().chain(&report.losses) {
            print_field("Lost", loss)?;
        }
        findings
            .tpm_change
            .into_iter()
            .try_for_each(|it| print_field("TPM", describe_tpm_change(it)))
    }

    fn show_verification(&self, report: &VerifyReport) -> Result<()> {
        reports::print_verification(report)
    }

    fn confirm_adoption(&self) -> Result<()> {
        if self.yes || prompt::confirm("Adopt this image?") {
            return Ok(());
        }
        Err(Error::failure("not adopted; nothing was changed")
            .with_hint("to accept it, answer yes, or add --yes"))
    }

    fn show_renamed_counter(&self, new_path: &Path) -> Result<()> {
        print_field("Set aside", new_path.display())
    }
}

fn describe_freshness(findings: &AdoptionFindings, as_new: bool) -> &'static str {
    match findings.report.freshness {
        _ if as_new => "this copy becomes a separate volume, with a new UUID and counter",
        FreshnessStatus::NoCounter if findings.is_counter_damaged => {
            "the counter is damaged and is set aside, so nothing shows that this is the newest copy"
        }
        FreshnessStatus::NoCounter => {
            "no counter here, so nothing shows that this is the newest copy"
        }
        FreshnessStatus::Current => "the image matches its counter",
        FreshnessStatus::Ahead => "the image is ahead of its counter; nothing is lost",
        FreshnessStatus::InUseElsewhere => {
            "the image was opened under another counter, and may still be in use there"
        }
        FreshnessStatus::RolledBack => {
            "the image is older than its counter; later writes are lost, and old keys come back"
        }
    }
}

fn describe_tpm_change(change: TpmChange) -> &'static str {
    match change {
        TpmChange::Added => "from now on the volume opens only with --tpm",
        TpmChange::PinRecreated => {
            "it holds nothing for this volume, so nothing shows that the counter is the newest"
        }
        TpmChange::PinOverwritten => {
            "it pinned a state that the counter does not have, so later writes may be lost"
        }
        TpmChange::Removed => "it is not asked, and the volume loses its protection",
    }
}
