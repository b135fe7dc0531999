//! Creates the header of a new volume, and adds regions to a header.

use std::collections::BTreeMap;
use std::sync::Arc;

use sluicebox_cipher::CipherId;

use super::kdf::Kdf;
use super::keyslot_table::NewKey;
use super::layout::LayoutPlanner;
use super::region::{ConversionMode, MAX_REGIONS, RegionSpec, validate_name};
use super::signing_key::HeaderSigningKey;
use super::{Header, PublicHeader, Secrets};
use crate::geometry::{Geometry, JournalConfig, check_size};
use crate::keys::secret::Key;
use crate::units::NUGGET_SIZE;
use crate::{Error, InvalidField, Platform, Result};

/// The name of a new volume's region.
const FIRST_REGION: &str = "main";

/// The parameters of a new volume.
#[derive(Clone, Debug)]
pub struct FormatOptions {
    /// The signing key, which determines the volume's UUID.
    pub signing_key: HeaderSigningKey,
    /// The size of the first region in bytes.
    pub size: u64,
    /// The Argon2id cost of the first keyslot.
    pub kdf: Kdf,
    /// The cipher of new writes.
    pub cipher: CipherId,
    /// Whether the image allocates all of its host space now, and keeps it.
    pub preallocate: bool,
    /// The journal's capacity, or `None` for the default for `size`.
    pub journal_config: Option<JournalConfig>,
}

impl FormatOptions {
    /// Creates the default options: a sparse image, and the fastest recommended cipher.
    pub fn new(signing_key: HeaderSigningKey, size: u64, kdf: Kdf) -> Self {
        Self {
            signing_key,
            size,
            kdf,
            cipher: CipherId::auto(),
            preallocate: false,
            journal_config: None,
        }
    }

    /// Fails if `size` or `journal_config` is out of range.
    pub fn check(&self) -> Result<()> {
        self.create_geometry().map(drop)
    }

    fn create_geometry(&self) -> Result<Geometry> {
        Geometry::new(self.size, self.journal_config.unwrap_or(JournalConfig::for_size(self.size)))
    }
}

/// Creates a header with one region and one keyslot, which `passphrase` opens.
pub fn create_header(
    options: &FormatOptions,
    tpm: bool,
    passphrase: &[u8],
    platform: &Arc<dyn Platform>,
) -> Result<Header> {
    let key = || Key::random(&**platform);
    let public = PublicHeader {
        uuid: options.signing_key.uuid().into_bytes(),
        created: platform.now(),
        geometry: options.create_geometry()?,
        preallocated: options.preallocate,
        tpm,
        backup: None,
        regions: Vec::new(),
        pending_free_ranges: Vec::new(),
        revision: 0,
        rekey_due: false,
        rekey: None,
        keyslots: Vec::new(),
    };
    let secrets = Secrets {
        keys: BTreeMap::from([(0, key())]),
        metadata_generation: 0,
        counter_key: key(),
        previous_counter_keys: Vec::new(),
    };
    let first_key = NewKey::Passphrase(passphrase, options.kdf);
    let mut header =
        Header::new(public, secrets, options.signing_key.clone(), first_key, platform)?;
    add_region(&mut header, FIRST_REGION, options.size, options.cipher, &**platform)?;
    Ok(header)
}

/// Adds an empty region of `size` bytes to `header`.
pub fn add_region(
    header: &mut Header,
    name: &str,
    size: u64,
    cipher: CipherId,
    platform: &dyn Platform,
) -> Result<()> {
    check_size(size)?;
    validate_name("the region name", name).map_err(InvalidField::into_invalid_argument)?;
    if let Some(region) = header.public.find_region(name) {
        return Err(Error::Exists(format!("there is already a region called {:?}", region.name)));
    }
    if header.public.regions.len() == MAX_REGIONS {
        return Err(Error::Invalid(format!("a volume has at most {MAX_REGIONS} regions")));
    }
    let main = LayoutPlanner::new(header)?.allocate_replica(
        size.div_ceil(NUGGET_SIZE) as u32,
        cipher,
        platform,
    )?;
    let id = header.public.next_revision();
    header.public.regions.push(RegionSpec {
        id,
        name: name.into(),
        size,
        main,
        convert: ConversionMode::None,
        mirror: None,
        revision: id,
    });
    Ok(())
}
