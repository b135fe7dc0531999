//! Applies the haschk crate to files and block devices: fingerprints, manifests and download checks.

use std::fs::{self, File, Metadata};
use std::io::{self, BufReader, BufWriter, ErrorKind};
use std::net::SocketAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use sluicebox_block::Storage;
use sluicebox_haschk::manifest::{self, ManifestError};
use sluicebox_haschk::{
    Fingerprint, Host, LookupError, Resolver, Source, Urn, compute_fingerprint,
    format_publisher_name, list_candidate_domains,
};

use crate::error::{Context, Error, ErrorCode, Result};
use crate::image::ImageFile;
use crate::os::directories::OwnedPath;
use crate::os::file::{format_identity, rename_without_replacing};
use crate::os::staged::StagedFile;
use crate::transfer::eviction;
use crate::ui::Ui;

/// Returns the fingerprint of `path`. With `manifest_path`, also writes a manifest to that new file.
pub fn fingerprint_file(path: &Path, manifest_path: Option<&Path>, ui: Ui) -> Result<Fingerprint> {
    let file = ImageFile::open(path, false)?;
    let Some(manifest_path) = manifest_path else { return scan_file(&file, ui) };
    let name = manifest_path.display();
    if fs::symlink_metadata(manifest_path).is_ok() {
        return Err(Error::new(ErrorCode::Busy, format!("{name} exists already"))
            .with_hint("remove it, or choose another name; --compare reads a manifest"));
    }
    let stage_manifest = || StagedFile::new(OwnedPath::resolve(manifest_path)?, None);
    // This reports a bad path before the scan. No file exists during the scan, so an interrupt leaves none.
    drop(stage_manifest()?);
    let fingerprint = scan_file(&file, ui)?;
    let (staged, output) = stage_manifest()?;
    manifest::write(&fingerprint, BufWriter::new(&output))
        .and_then(|()| output.sync_all())
        .context(format_args!("cannot write {name}"))?;
    staged.publish().map(|()| fingerprint)
}

/// The fingerprints of a file and of a manifest.
pub struct Comparison {
    /// The file's fingerprint.
    pub actual: Fingerprint,
    /// The manifest's fingerprint.
    pub expected: Fingerprint,
}

impl Comparison {
    /// Reads the manifest at `manifest_path`, and then hashes the file at `path`.
    pub fn compute(path: &Path, manifest_path: &Path, ui: Ui) -> Result<Self> {
        let file = ImageFile::open(path, false)?;
        let expected = read_manifest(manifest_path)?;
        Ok(Self { actual: scan_file(&file, ui)?, expected })
    }

    /// Fails if the file differs from the manifest.
    pub fn check_equal(&self) -> Result<()> {
        let message = match (self.actual.length, self.expected.length) {
            _ if self.actual == self.expected => return Ok(()),
            (actual, expected) if actual == expected => "the file differs from the manifest".into(),
            (actual, expected) => {
                format!("the file has {actual} bytes, and should have {expected}")
            }
        };
        Err(Error::new(ErrorCode::Damaged, message)
            .with_hint("copy the listed ranges, or the file, again"))
    }
}

/// Returns the names of the two TXT records by which `domain` publishes the file at `path`.
pub fn list_record_names(path: &Path, domain: &Host, ui: Ui) -> Result<[String; 2]> {
    let (domain, candidates) = (domain.to_string(), list_candidate_domains(domain));
    if !candidates.contains(&domain) {
        let hint = match candidates[..] {
            [] => "name a second- or third-level domain that is not a public suffix".to_owned(),
            _ => format!("use {}", candidates.join(" or ")),
        };
        return Err(
            Error::failure(format!("`haschk check` never queries {domain}")).with_hint(hint)
        );
    }
    let urn = compute_urn(&ImageFile::open(path, false)?, ui)?;
    Ok([format_publisher_name(&domain), urn.format_record_name(&domain)])
}

/// The parameters of [`verify_download`].
pub struct DownloadOptions<'a> {
    /// The host that the file came from.
    pub origin: &'a Host,
    /// The DNS server. The default is those of `/etc/resolv.conf`.
    pub resolver: Option<SocketAddr>,
    /// Do not rename a file that fails the check.
    pub keep_name: bool,
}

/// Returns the domain that publishes the file at `path`. A file that the publisher does not list is
/// renamed; after any other error it is unchanged.
pub fn verify_download(path: &Path, options: &DownloadOptions, ui: Ui) -> Result<String> {
    let file = ImageFile::open(path, false)?;
    let resolver = Resolver::new(options.resolver).map_err(convert_lookup_error)?;
    let domain = find_publisher(&resolver, options.origin)?;
    if resolver.is_published(&compute_urn(&file, ui)?, &domain).map_err(convert_lookup_error)? {
        return Ok(domain);
    }
    let advice = if options.keep_name || file.is_device()? {
        "do not use it".to_owned()
    } else {
        match quarantine_file(&file.path, &file.metadata()?) {
            Ok(new_path) => format!("it is now {}", new_path.display()),
            Err(error) => format!("do not use it; it could not be renamed: {error}"),
        }
    };
    Err(Error::new(ErrorCode::Damaged, format!("{} is not published by {domain}", path.display()))
        .with_hint(format!(
            "{advice}; download it again, and tell the publisher if it fails again"
        )))
}

struct StorageSource(Arc<dyn Storage>);

impl Source for StorageSource {
    fn length(&self) -> io::Result<u64> {
        self.0.length()
    }

    fn read(&self, offset: u64, buffer: &mut [u8]) -> io::Result<()> {
        self.0.read(offset, buffer)
    }

    fn find_next_data(&self, offset: u64) -> io::Result<Option<u64>> {
        self.0.find_next_data(offset)
    }

    fn evict_behind(&self, offset: u64) {
        eviction::evict_behind(&*self.0, offset);
    }
}

/// Runs `hash` on `file` with a progress callback. The storage's lock excludes a writable server.
fn hash_file<T>(
    file: &ImageFile,
    ui: Ui,
    hash: impl FnOnce(&dyn Source, &(dyn Fn(u64, u64) + Sync)) -> io::Result<T>,
) -> Result<T> {
    let progress = ui.start_progress_bar("Hashing");
    hash(&StorageSource(file.lock_storage()?), &|done, total| progress.update(done, total))
        .map_err(|error| Error::new(ErrorCode::Unreadable, error).with_context(file.path.display()))
}

fn scan_file(file: &ImageFile, ui: Ui) -> Result<Fingerprint> {
    hash_file(file, ui, compute_fingerprint)
}

/// Fails if `file` changes while it is hashed, as an unfinished download does.
fn compute_urn(file: &ImageFile, ui: Ui) -> Result<Urn> {
    let read_version =
        || file.metadata().map(|metadata| (metadata.len(), metadata.modified().ok()));
    let initial_version = read_version()?;
    let urn = hash_file(file, ui, |source, on_progress| Urn::compute(source, on_progress))?;
    if read_version()? != initial_version {
        return Err(Error::new(
            ErrorCode::Busy,
            format!("{} is being written", file.path.display()),
        )
        .with_hint("wait until it is complete"));
    }
    Ok(urn)
}

fn read_manifest(path: &Path) -> Result<Fingerprint> {
    let result = File::open(path).map_err(ManifestError::Io);
    result.and_then(|file| manifest::read(BufReader::new(file))).map_err(|cause| {
        // `Damaged` would mean that the compared file is damaged.
        let error =
            Error::new(ErrorCode::Unreadable, format!("the manifest {}: {cause}", path.display()));
        match cause {
            ManifestError::NotAManifest => {
                error.with_hint("name a file that `sluicebox fingerprint --save` wrote")
            }
            ManifestError::InvalidLine { .. } | ManifestError::RootMismatch => {
                error.with_hint("get the manifest again")
            }
            ManifestError::OutOfMemory(_) => Error { code: ErrorCode::OutOfMemory, ..error },
            ManifestError::Io(_) => error,
        }
    })
}

fn find_publisher(resolver: &Resolver, origin: &Host) -> Result<String> {
    let candidates = list_candidate_domains(origin);
    if let Some(domain) = resolver.find_publisher(&candidates).map_err(convert_lookup_error)? {
        return Ok(domain.to_owned());
    }
    let reason = match candidates[..] {
        [] => format!("{origin} has no second- or third-level domain of its own"),
        _ => format!("there is no _haschk record in {}", candidates.join(" or ")),
    };
    Err(Error::new(ErrorCode::NoCounter, format!("the publisher does not take part: {reason}"))
        .with_hint("the file is unchecked, and is unchanged; check it in some other way"))
}

fn convert_lookup_error(error: LookupError) -> Error {
    Error::failure(error)
        .with_hint("the file is unchecked, and is unchanged; try again, or name another --resolver")
}

/// Renames the target of `path` to an unused name, if it is still the file `hashed`. Returns the new path.
fn quarantine_file(path: &Path, hashed: &Metadata) -> io::Result<PathBuf> {
    let path = fs::canonicalize(path)?;
    if format_identity(&fs::metadata(&path)?) != format_identity(hashed) {
        return Err(io::Error::other("another file has taken its name"));
    }
    let mut new_path = path.with_added_extension("unvouched");
    for number in 2_u64.. {
        match rename_without_replacing(&path, &new_path) {
            Ok(()) => break,
            Err(error) if error.kind() == ErrorKind::AlreadyExists => {
                new_path.set_extension(format!("unvouched-{number}"))
            }
            Err(error) => return Err(error),
        };
    }
    Ok(new_path)
}
