//! Ends a connection whose peer is revoked after the handshake.
//!
//! Only a validly signed list that names a certificate of the peer's chain ends a connection.
//! A list that is missing, unreadable, incomplete or merely expired does not, because the
//! connection may carry a mounted file system.

use std::fs;
use std::io::{self, ErrorKind, IoSlice};
use std::os::unix::fs::MetadataExt;
use std::path::Path;
use std::pin::Pin;
use std::sync::Arc;
use std::task::{Context, Poll};
use std::time::Duration;

use rustls::crypto::{CryptoProvider, WebPkiSupportedAlgorithms};
use rustls::pki_types::{CertificateDer, UnixTime};
use rustls::{CommonState, RootCertStore};
use tokio::io::{AsyncRead, AsyncWrite, ReadBuf};
use tokio::time::{Interval, interval};
use tracing::debug;
use webpki::{
    BorrowedCertRevocationList, CertRevocationList, EndEntityCert, ExpirationPolicy, KeyUsage,
    RevocationOptionsBuilder, UnknownStatusPolicy,
};

use super::directory::{CRL_FILE, CertificateDirectory};
use crate::stream::Stream;

const CHECK_INTERVAL: Duration = Duration::from_secs(1);

/// The inputs with which a handshake verified its peer. Later checks reuse `roots` and `time`,
/// so that a replaced authority or an expired certificate cannot mask a revocation.
pub struct VerifiedPeer {
    chain: Vec<CertificateDer<'static>>,
    usage: KeyUsage,
    roots: Arc<RootCertStore>,
    time: UnixTime,
    algorithms: WebPkiSupportedAlgorithms,
}

impl VerifiedPeer {
    /// `session` has just completed its handshake.
    pub fn new(
        session: &CommonState,
        usage: KeyUsage,
        roots: Arc<RootCertStore>,
        provider: &CryptoProvider,
    ) -> Self {
        let chain = session.peer_certificates().unwrap_or_default().to_vec();
        let algorithms = provider.signature_verification_algorithms;
        Self { chain, usage, roots, time: UnixTime::now(), algorithms }
    }

    /// Returns an error if the lists in `directory` cannot be read or verified.
    fn is_revoked(&self, directory: &CertificateDirectory) -> io::Result<bool> {
        let encoded_lists = directory.load_crls()?;
        let lists = encoded_lists
            .iter()
            .map(|der| BorrowedCertRevocationList::from_der(der).map(CertRevocationList::from))
            .collect::<Result<Vec<_>, _>>()
            .map_err(io::Error::other)?;
        let lists: Vec<_> = lists.iter().collect();
        let (Ok(options), Some((end_entity, intermediates))) =
            (RevocationOptionsBuilder::new(&lists), self.chain.split_first())
        else {
            return Ok(false);
        };
        let options = options
            .with_status_policy(UnknownStatusPolicy::Allow)
            .with_expiration_policy(ExpirationPolicy::Ignore);
        let end_entity = EndEntityCert::try_from(end_entity).map_err(io::Error::other)?;
        match end_entity.verify_for_usage(
            self.algorithms.all,
            &self.roots.roots,
            intermediates,
            self.time,
            self.usage,
            Some(options.build()),
            None,
        ) {
            Ok(_) => Ok(false),
            Err(webpki::Error::CertRevoked) => Ok(true),
            Err(error) => Err(io::Error::other(error)),
        }
    }
}

/// The metadata that changes when a file is rewritten or replaced.
#[derive(Clone, Copy, PartialEq)]
struct FileVersion {
    inode: u64,
    length: u64,
    change_time: (i64, i64),
}

impl FileVersion {
    fn read(path: &Path) -> io::Result<Self> {
        let metadata = fs::metadata(path)?;
        let change_time = (metadata.ctime(), metadata.ctime_nsec());
        Ok(Self { inode: metadata.ino(), length: metadata.len(), change_time })
    }
}

/// A stream whose reads and writes fail once its peer is revoked. Its timer wakes the task that
/// polled it last, so an idle or blocked connection ends too.
pub struct RevocableStream<S> {
    stream: S,
    directory: CertificateDirectory,
    peer: VerifiedPeer,
    timer: Interval,
    /// The version of the list at the last successful check.
    checked_version: Option<FileVersion>,
    /// A version that passed two checks. One is not enough: a write in the same timestamp tick as
    /// the check would leave the version unchanged.
    confirmed_version: Option<FileVersion>,
    is_revoked: bool,
}

impl<S: Stream> RevocableStream<S> {
    pub fn new(stream: S, directory: CertificateDirectory, peer: VerifiedPeer) -> Self {
        let mut timer = interval(CHECK_INTERVAL);
        timer.reset();
        Self {
            stream,
            directory,
            peer,
            timer,
            checked_version: None,
            confirmed_version: None,
            is_revoked: false,
        }
    }

    /// Returns the inner stream, or an error if the peer is revoked.
    fn get_stream(&mut self, cx: &mut Context<'_>) -> io::Result<Pin<&mut S>> {
        while !self.is_revoked && self.timer.poll_tick(cx).is_ready() {
            match self.check_list() {
                Err(error) if error.kind() != ErrorKind::NotFound => {
                    debug!("cannot check a connected peer against {CRL_FILE}: {error}");
                }
                _ => {}
            }
            // Restarts the interval, so that a slow check cannot repeat without returning.
            self.timer.reset();
        }
        if self.is_revoked {
            let path = self.directory.path().join(CRL_FILE);
            let message = format!("the peer's certificate is revoked by {}", path.display());
            return Err(io::Error::new(ErrorKind::ConnectionAborted, message));
        }
        Ok(Pin::new(&mut self.stream))
    }

    /// Updates `is_revoked`, unless the list is unchanged.
    fn check_list(&mut self) -> io::Result<()> {
        let version = Some(FileVersion::read(&self.directory.path().join(CRL_FILE))?);
        if version != self.confirmed_version {
            self.is_revoked = self.peer.is_revoked(&self.directory)?;
            self.confirmed_version = version.filter(|_| version == self.checked_version);
            self.checked_version = version;
        }
        Ok(())
    }
}

impl<S: Stream> AsyncRead for RevocableStream<S> {
    fn poll_read(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &mut ReadBuf<'_>,
    ) -> Poll<io::Result<()>> {
        self.get_stream(cx)?.poll_read(cx, buffer)
    }
}

impl<S: Stream> AsyncWrite for RevocableStream<S> {
    fn poll_write(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffer: &[u8],
    ) -> Poll<io::Result<usize>> {
        self.get_stream(cx)?.poll_write(cx, buffer)
    }

    fn poll_write_vectored(
        mut self: Pin<&mut Self>,
        cx: &mut Context<'_>,
        buffers: &[IoSlice<'_>],
    ) -> Poll<io::Result<usize>> {
        self.get_stream(cx)?.poll_write_vectored(cx, buffers)
    }

    fn is_write_vectored(&self) -> bool {
        self.stream.is_write_vectored()
    }

    fn poll_flush(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.get_stream(cx)?.poll_flush(cx)
    }

    fn poll_shutdown(mut self: Pin<&mut Self>, cx: &mut Context<'_>) -> Poll<io::Result<()>> {
        self.get_stream(cx)?.poll_shutdown(cx)
    }
}
