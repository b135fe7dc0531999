//! Loads the PEM files of a certificate directory, whose names are those of qemu, nbdkit and libnbd.

use std::fmt::Display;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::RootCertStore;
use rustls::crypto::CryptoProvider;
use rustls::pki_types::pem::{self, PemObject};
use rustls::pki_types::{CertificateRevocationListDer, PrivateKeyDer};
use rustls::sign::{CertifiedKey, SingleCertAndKey};

use super::sec1::normalize_secret_length;

pub const CA_FILE: &str = "ca-cert.pem";
pub const CRL_FILE: &str = "ca-crl.pem";
pub const SERVER_FILES: IdentityFiles =
    IdentityFiles { certificate: "server-cert.pem", key: "server-key.pem" };
pub const CLIENT_FILES: IdentityFiles =
    IdentityFiles { certificate: "client-cert.pem", key: "client-key.pem" };

/// The file names of a certificate chain and its private key.
#[derive(Clone, Copy)]
pub struct IdentityFiles {
    pub certificate: &'static str,
    pub key: &'static str,
}

/// Each method reads the files again, and each error names its file.
#[derive(Clone, Debug)]
pub struct CertificateDirectory(PathBuf);

impl CertificateDirectory {
    pub fn new(path: &Path) -> Self {
        Self(path.to_owned())
    }

    pub fn path(&self) -> &Path {
        &self.0
    }

    pub fn load_roots(&self) -> io::Result<Arc<RootCertStore>> {
        let mut roots = RootCertStore::empty();
        for certificate in self.read_pem(CA_FILE, "certificate")? {
            roots.add(certificate).map_err(|error| self.create_file_error(CA_FILE, error))?;
        }
        Ok(Arc::new(roots))
    }

    /// Returns the certificate revocation lists, or none if their file does not exist.
    pub fn load_crls(&self) -> io::Result<Vec<CertificateRevocationListDer<'static>>> {
        if self.has_file(CRL_FILE) {
            self.read_pem(CRL_FILE, "revocation list")
        } else {
            Ok(vec![])
        }
    }

    pub fn load_identity(
        &self,
        IdentityFiles { certificate, key }: IdentityFiles,
        provider: &CryptoProvider,
    ) -> io::Result<Arc<SingleCertAndKey>> {
        let chain = self.read_pem(certificate, "certificate")?;
        let mut private_key: PrivateKeyDer =
            self.read_pem(key, "unencrypted private key")?.swap_remove(0);
        if let PrivateKeyDer::Sec1(sec1_key) = &private_key
            && let Some(normalized) = normalize_secret_length(sec1_key.secret_sec1_der())
        {
            private_key = PrivateKeyDer::Sec1(normalized.into());
        }
        match CertifiedKey::from_der(chain, private_key, provider) {
            Ok(certified_key) => Ok(Arc::new(certified_key.into())),
            Err(rustls::Error::InconsistentKeys(_)) => {
                Err(self.create_file_error(key, format_args!("it is not the key of {certificate}")))
            }
            Err(error @ rustls::Error::InvalidCertificate(_)) => {
                Err(self.create_file_error(certificate, error))
            }
            Err(_) => Err(self.create_file_error(
                key,
                "expected an RSA key of at least 2048 bits, or a P-256, P-384 or Ed25519 key",
            )),
        }
    }

    /// A dangling symbolic link counts as a file, so that it causes an error and skips no check.
    pub fn has_file(&self, name: &str) -> bool {
        let metadata = self.0.join(name).symlink_metadata();
        !metadata.is_err_and(|error| error.kind() == ErrorKind::NotFound)
    }

    /// Returns all PEM items of type `T` in the file `name`. Fails, naming `item_kind`, if it has none.
    pub fn read_pem<T: PemObject>(&self, name: &str, item_kind: &str) -> io::Result<Vec<T>> {
        let items = T::pem_file_iter(self.0.join(name));
        match items.and_then(Iterator::collect::<Result<Vec<_>, _>>) {
            Ok(items) if !items.is_empty() => Ok(items),
            Err(pem::Error::Io(error)) => Err(self.create_file_error(name, error)),
            _ => {
                Err(self.create_file_error(name, format!("it holds no {item_kind} in PEM format")))
            }
        }
    }

    pub fn create_file_error(&self, name: &str, cause: impl Display) -> io::Error {
        io::Error::other(format!("cannot use {}: {cause}", self.0.join(name).display()))
    }
}
