//! TLS for server and client, configured by a certificate directory.
//!
//! The directory is read for each connection, so a renewal or a revocation needs no restart.

mod directory;
mod hosts;
mod revocation;
mod sec1;

use std::io;
use std::net::IpAddr;
use std::path::{Path, PathBuf};
use std::sync::Arc;

use rustls::client::WebPkiServerVerifier;
use rustls::crypto::{CryptoProvider, ring};
use rustls::pki_types::ServerName;
use rustls::server::{VerifierBuilderError, WebPkiClientVerifier};
use rustls::{CertificateError, ClientConfig, RootCertStore, ServerConfig, SupportedCipherSuite};
use tokio::io::BufReader;
use tokio_rustls::{TlsAcceptor, TlsConnector};
use webpki::KeyUsage;

use self::directory::{
    CA_FILE, CLIENT_FILES, CRL_FILE, CertificateDirectory, IdentityFiles, SERVER_FILES,
};
use self::revocation::{RevocableStream, VerifiedPeer};
use crate::limits::TLS_BUFFER_BYTES;
use crate::stream::Stream;

/// A TLS configuration. A peer needs an unrevoked certificate from the CA in its directory.
#[derive(Clone, Debug)]
pub struct Tls {
    directory: CertificateDirectory,
    provider: Arc<CryptoProvider>,
}

impl Tls {
    /// Fails unless `directory` has a valid CA certificate, server certificate and server key.
    pub fn for_server(directory: &Path) -> io::Result<Self> {
        let tls = Self::from_directory(directory);
        tls.build_server_config(tls.directory.load_roots()?).map(|_| tls)
    }

    pub(crate) fn from_directory(directory: &Path) -> Self {
        Self {
            directory: CertificateDirectory::new(directory),
            provider: Arc::new(create_provider()),
        }
    }

    /// Replaces the cipher suites and other algorithms with those of `provider`.
    pub fn with_provider(self, provider: CryptoProvider) -> Self {
        Self { provider: Arc::new(provider), ..self }
    }

    /// The path of the certificate directory.
    pub fn directory(&self) -> &Path {
        self.directory.path()
    }

    /// The paths of the CA certificate, the client certificate and the client key in the directory.
    pub fn client_files(&self) -> [PathBuf; 3] {
        [CA_FILE, CLIENT_FILES.certificate, CLIENT_FILES.key]
            .map(|name| self.directory().join(name))
    }

    /// Returns the DNS names, wildcards included, and the IP addresses that the server's
    /// certificate names. Each of `local_addresses` is included if the certificate names it; an
    /// IPv6 address that is not among them may be omitted.
    pub fn list_server_hosts(&self, local_addresses: &[IpAddr]) -> io::Result<Vec<String>> {
        let chain = self.directory.read_pem(SERVER_FILES.certificate, "certificate")?;
        hosts::list_hosts(&chain[0], local_addresses)
            .map_err(|error| self.directory.create_file_error(SERVER_FILES.certificate, error))
    }

    /// Performs the server's handshake on `stream`, and returns the encrypted stream.
    pub async fn accept(&self, stream: Box<dyn Stream>) -> io::Result<Box<dyn Stream>> {
        let roots = self.directory.load_roots()?;
        let accepted = TlsAcceptor::from(Arc::new(self.build_server_config(roots.clone())?))
            .accept_with(add_read_buffer(stream), |session| {
                session.set_buffer_limit(Some(TLS_BUFFER_BYTES))
            });
        let stream = accepted.await.map_err(|error| self.explain_handshake_error(&error))?;
        let peer =
            VerifiedPeer::new(stream.get_ref().1, KeyUsage::client_auth(), roots, &self.provider);
        Ok(Box::new(RevocableStream::new(stream, self.directory.clone(), peer)))
    }

    pub(crate) async fn connect(
        &self,
        host: &str,
        stream: Box<dyn Stream>,
    ) -> io::Result<Box<dyn Stream>> {
        let name = ServerName::try_from(host.to_owned()).map_err(io::Error::other)?;
        let roots = self.directory.load_roots()?;
        let connector = TlsConnector::from(Arc::new(self.build_client_config(roots.clone())?));
        let connected = connector.connect(name, add_read_buffer(stream)).await;
        let mut stream = connected.map_err(|error| self.explain_handshake_error(&error))?;
        stream.get_mut().1.set_buffer_limit(Some(TLS_BUFFER_BYTES));
        let peer =
            VerifiedPeer::new(stream.get_ref().1, KeyUsage::server_auth(), roots, &self.provider);
        Ok(Box::new(RevocableStream::new(stream, self.directory.clone(), peer)))
    }

    fn build_server_config(&self, roots: Arc<RootCertStore>) -> io::Result<ServerConfig> {
        let verifier = WebPkiClientVerifier::builder_with_provider(roots, self.provider.clone())
            .with_crls(self.directory.load_crls()?)
            .enforce_revocation_expiration()
            .build()
            .map_err(|error| self.create_crl_error(&error))?;
        let mut config = ServerConfig::builder_with_provider(self.provider.clone())
            .with_safe_default_protocol_versions()
            .map_err(io::Error::other)?
            .with_client_cert_verifier(verifier)
            .with_cert_resolver(self.directory.load_identity(SERVER_FILES, &self.provider)?);
        // Each connection has its own configuration, so no session can be resumed.
        config.send_tls13_tickets = 0;
        Ok(config)
    }

    /// The client certificate is optional, because not every server requests one.
    fn build_client_config(&self, roots: Arc<RootCertStore>) -> io::Result<ClientConfig> {
        let verifier = WebPkiServerVerifier::builder_with_provider(roots, self.provider.clone())
            .with_crls(self.directory.load_crls()?)
            .enforce_revocation_expiration()
            .build()
            .map_err(|error| self.create_crl_error(&error))?;
        let builder = ClientConfig::builder_with_provider(self.provider.clone())
            .with_safe_default_protocol_versions()
            .map_err(io::Error::other)?
            .with_webpki_verifier(verifier);
        let IdentityFiles { certificate, key } = CLIENT_FILES;
        if !self.directory.has_file(certificate) && !self.directory.has_file(key) {
            return Ok(builder.with_no_client_auth());
        }
        let identity = self.directory.load_identity(CLIENT_FILES, &self.provider)?;
        Ok(builder.with_client_cert_resolver(identity))
    }

    fn explain_handshake_error(&self, error: &io::Error) -> io::Error {
        let mut message = format!("the TLS handshake failed: {error}");
        if let Some(rustls::Error::InvalidCertificate(
            CertificateError::ExpiredRevocationListContext { .. },
        )) = error.get_ref().and_then(|cause| cause.downcast_ref())
        {
            // rustls's message includes the current time, which would make each retry a new log line.
            let path = self.directory().join(CRL_FILE);
            message = format!(
                "the TLS handshake failed: the revocation list {} has expired; issue a new one",
                path.display()
            );
        }
        io::Error::new(error.kind(), message)
    }

    fn create_crl_error(&self, error: &VerifierBuilderError) -> io::Error {
        self.directory
            .create_file_error(CRL_FILE, format_args!("{error}; expected a version 2 list"))
    }
}

/// Without a buffer, rustls would make a system call for every 4 KiB that it reads.
fn add_read_buffer(stream: Box<dyn Stream>) -> BufReader<Box<dyn Stream>> {
    BufReader::with_capacity(TLS_BUFFER_BYTES, stream)
}

/// Returns ring's algorithms, without the cipher suites that limit the life of a connection.
///
/// When a key reaches its suite's record limit, rustls updates it under TLS 1.3 and closes the
/// connection under TLS 1.2. The limit is 2^24 records for AES-GCM; ChaCha20-Poly1305 has none.
#[expect(deprecated, reason = "ring lacks only post-quantum key exchange, and is built already")]
fn create_provider() -> CryptoProvider {
    let mut provider = ring::default_provider();
    provider.cipher_suites.retain(|suite| match suite {
        SupportedCipherSuite::Tls12(suite) => suite.common.confidentiality_limit == u64::MAX,
        SupportedCipherSuite::Tls13(_) => true,
    });
    provider
}
