//! Accepts an image that does not match its counter. Nothing is written before the user confirms.

mod policy;

use std::fs;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};

use sluicebox_control::response::{TpmReport, VerifyReport};
use sluicebox_counter::tpm::Tpm;
use sluicebox_counter::{Error as CounterError, MonotonicCounter};
use sluicebox_volume::{
    Adoption, AdoptionReport, Error as VolumeError, FreshnessStatus, HeaderSigningKey,
    UnlockedImage,
};
use uuid::Uuid;

use crate::counter::LockedCounterFile;
use crate::error::{Context, Error, ErrorCode, Result};
use crate::image::ImageFile;
use crate::open::OpenOptions;
use crate::os::{self, signals};
use crate::reports::build_verify_report;
use crate::tpm::{self, TpmMonitor};
use crate::ui::Ui;
pub use policy::{AdoptionPolicy, TpmChange};

/// Receives the findings of an adoption, in the order of the methods. An error aborts the adoption.
pub trait AdoptionObserver {
    /// Called before the data is verified.
    fn show_findings(&self, findings: &AdoptionFindings) -> Result<()>;

    /// Called after the data is verified.
    fn show_verification(&self, report: &VerifyReport) -> Result<()>;

    /// Called once the policy allows the adoption, before the first write.
    fn confirm_adoption(&self) -> Result<()>;

    /// Called after a damaged counter file has been renamed to `new_path`.
    fn show_renamed_counter(&self, new_path: &Path) -> Result<()>;
}

/// What an adoption would accept.
pub struct AdoptionFindings<'a> {
    /// The state of the image.
    pub report: &'a AdoptionReport,
    /// Whether the counter file exists but is not a valid counter.
    pub is_counter_damaged: bool,
    /// The change to the TPM protection, if there is one.
    pub tpm_change: Option<TpmChange>,
}

/// A finished adoption.
pub struct AdoptedVolume {
    /// The volume's UUID.
    pub uuid: Uuid,
    /// The counter file.
    pub counter_path: PathBuf,
    /// The TPM, if the volume has one.
    pub tpm: Option<TpmReport>,
    /// An error if the TPM did not pin the adoption.
    pub pin_result: Result<()>,
}

enum CounterState {
    Missing,
    Usable(LockedCounterFile),
    Damaged(LockedCounterFile),
}

/// Adopts the image at `path`, as far as `policy` allows. Returns `None` if it needs no adoption.
pub fn adopt_image(
    path: &Path,
    policy: AdoptionPolicy,
    options: &OpenOptions,
    observer: &dyn AdoptionObserver,
) -> Result<Option<AdoptedVolume>> {
    let image = ImageFile::open(path, true)?;
    let add_path = |error| image.add_path_context(error);
    let (unlocked, _) = options.unlock_header(&image, image.lock_storage()?)?;
    if policy.as_new {
        unlocked.require_owner()?;
    }
    let new_signing_key = policy.as_new.then(|| HeaderSigningKey::random(&*os::detect_platform()));
    let uuid = new_signing_key.as_ref().map_or(unlocked.uuid(), HeaderSigningKey::uuid);
    let counter_paths = options.list_counter_paths(uuid)?;
    let (adoption, mut counter_state) =
        examine_image(&image, unlocked, counter_paths.find(true)?, policy)?;

    let report = adoption.report();
    // This check is first, since an unreadable commit makes the image look rolled back or tampered with.
    (policy.check_storage_error(report.storage_error.as_deref()))
        .map_err(|error| error.with_context(image.path.display()))?;
    let tpm_change = query_tpm_change(options.tpm.as_ref(), &adoption, &mut counter_state, policy)
        .map_err(add_path)?;
    let is_counter_damaged = matches!(counter_state, CounterState::Damaged(_));
    observer.show_findings(&AdoptionFindings { report, is_counter_damaged, tpm_change })?;
    warn_if_origin_is_unknown(report.freshness, options);
    // These checks precede the verification, which can take hours.
    policy.check_freshness(report.freshness)?;
    policy.check_tpm_change(tpm_change)?;

    let verification = verify_data(&adoption, options.ui).map_err(add_path)?;
    observer.show_verification(&verification)?;
    let has_loss = !report.losses.is_empty()
        || report.storage_error.is_some()
        || verification.damage.count_corrupt_bytes() > 0;
    policy.check_data_loss(has_loss)?;
    if report.freshness == FreshnessStatus::Current && !has_loss && tpm_change.is_none() {
        return Ok(None);
    }
    observer.confirm_adoption()?;

    signals::defer_interrupts()?;
    let (location, counter) = match counter_state {
        CounterState::Usable(file) => (file.location, file.counter),
        CounterState::Missing | CounterState::Damaged(_) => {
            if let CounterState::Damaged(file) = &counter_state {
                observer.show_renamed_counter(&rename_damaged_counter(file)?)?;
            }
            // An empty counter is equivalent to none, so it can be published before the image changes.
            let (staged, counter) = counter_paths.stage(None)?;
            (staged.publish(options.ui)?, counter)
        }
    };
    let (counter, tpm) = tpm::wrap_counter(options.tpm.as_ref(), counter, Tpm::wrap_enrolling);
    let volume = adoption.accept(counter, new_signing_key).map_err(add_path)?;
    volume.close().map_err(add_path)?;
    Ok(Some(AdoptedVolume {
        uuid: volume.uuid(),
        counter_path: location.path,
        tpm: tpm.as_ref().map(TpmMonitor::build_report),
        pin_result: tpm.iter().try_for_each(TpmMonitor::check_last_pin),
    }))
}

/// Compares the image with `counter_file`. Fails if the adoption would overwrite another volume's counter.
fn examine_image(
    image: &ImageFile,
    unlocked: UnlockedImage,
    counter_file: Option<LockedCounterFile>,
    policy: AdoptionPolicy,
) -> Result<(Adoption, CounterState)> {
    let examine_without_counter = |unlocked: UnlockedImage, state| {
        Ok((unlocked.examine(None).map_err(|error| image.add_path_context(error))?, state))
    };
    let build_conflict = |file: &LockedCounterFile, reason| {
        let message = format!("the counter {} {reason}", file.location.path.display());
        Error::new(ErrorCode::Busy, message).with_hint("name a new file with --counter")
    };
    let Some(mut file) = counter_file else {
        return examine_without_counter(unlocked, CounterState::Missing);
    };
    if policy.as_new && !file.is_empty() {
        return Err(build_conflict(&file, "exists already"));
    }
    match unlocked.clone().examine(Some(&mut *file.counter)) {
        Ok(adoption) => Ok((adoption, CounterState::Usable(file))),
        Err(VolumeError::Counter(CounterError::Damaged(_))) => {
            examine_without_counter(unlocked, CounterState::Damaged(file))
        }
        Err(VolumeError::Counter(CounterError::WrongVolume)) => {
            Err(build_conflict(&file, "belongs to another volume"))
        }
        Err(error) => Err(image.add_path_context(error)),
    }
}

fn query_tpm_change(
    tpm: Option<&Tpm>,
    adoption: &Adoption,
    counter_state: &mut CounterState,
    policy: AdoptionPolicy,
) -> Result<Option<TpmChange>, VolumeError> {
    let had_tpm = adoption.report().summary.tpm;
    let Some(tpm) = tpm else { return Ok(policy::classify_tpm_change(had_tpm, None)) };
    // A new UUID has a new NV index.
    if policy.as_new {
        return Ok(Some(TpmChange::Added));
    }
    let keys = adoption.counter_keys();
    let reading = match counter_state {
        CounterState::Usable(file) => file.counter.read(keys[0])?,
        CounterState::Missing | CounterState::Damaged(_) => None,
    };
    Ok(policy::classify_tpm_change(had_tpm, Some(tpm.verify_state(&keys, reading.as_ref())?)))
}

/// Anyone can create a volume for a public key. Without a counter, only the UUID identifies it.
fn warn_if_origin_is_unknown(freshness: FreshnessStatus, options: &OpenOptions) {
    if options.identity.is_some()
        && options.uuid.is_none()
        && freshness == FreshnessStatus::NoCounter
    {
        options.ui.show_warning(
            "anyone who knows your public key could have made this volume; check its UUID with whoever granted you access, or name it with --uuid",
        );
    }
}

fn verify_data(adoption: &Adoption, ui: Ui) -> Result<VerifyReport, VolumeError> {
    let progress = ui.start_progress_bar("Verifying");
    let report = adoption.verify(&mut |done, total| {
        progress.update(done, total);
        ControlFlow::Continue(())
    })?;
    Ok(build_verify_report(&report, false))
}

/// Keeps the file, since `--counter` may have named an unrelated file by mistake. Returns its new path.
fn rename_damaged_counter(file: &LockedCounterFile) -> Result<PathBuf> {
    let path = &file.location.path;
    let extension = format!("damaged-{:08x}", Uuid::new_v4().as_fields().0);
    let new_path = path.with_added_extension(extension);
    file.location.account.run_as(|| {
        fs::rename(path, &new_path).context(format_args!("cannot rename {}", path.display()))
    })?;
    Ok(new_path)
}
