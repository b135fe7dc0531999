//! TLS 1.3 key updates against GnuTLS. The real record limit is too high for an end-to-end test.

use std::io::Read;
use std::process::{Command, Stdio};

use rustls::crypto::{CipherSuiteCommon, CryptoProvider, ring};
use rustls::{SupportedCipherSuite, Tls13CipherSuite};
use sluicebox_nbd::Tls;
use sluicebox_test_support::{TEST_TIMEOUT, get_source_path};
use tokio::io::{AsyncReadExt, AsyncWriteExt};
use tokio::net::TcpListener;
use tokio::time::timeout;

const RECORD_LIMIT: u64 = 64;
/// Three key updates. GnuTLS refuses more than eight in a second.
const RECORD_COUNT: usize = 200;

/// Returns a provider with only AES-256-GCM under TLS 1.3, limited to `RECORD_LIMIT` records a key.
#[expect(deprecated, reason = "ring is the only provider that is compiled in")]
fn create_limited_provider() -> CryptoProvider {
    let original = ring::cipher_suite::TLS13_AES_256_GCM_SHA384.tls13().unwrap();
    let common = CipherSuiteCommon { confidentiality_limit: RECORD_LIMIT, ..original.common };
    let suite = Box::leak(Box::new(Tls13CipherSuite { common, ..*original }));
    CryptoProvider {
        cipher_suites: vec![SupportedCipherSuite::Tls13(suite)],
        ..ring::default_provider()
    }
}

#[tokio::test]
async fn a_tls_1_3_connection_to_gnutls_survives_the_record_limit() {
    let directory = tempfile::tempdir().unwrap();
    let script = get_source_path("tests/certificates");
    assert!(Command::new(script).arg(directory.path()).status().unwrap().success());
    let tls = Tls::for_server(directory.path()).unwrap().with_provider(create_limited_provider());
    let listener = TcpListener::bind("127.0.0.1:0").await.unwrap();
    let mut client = Command::new("gnutls-cli")
        .current_dir(&directory)
        .args(["--x509cafile", "ca-cert.pem"])
        .args(["--x509certfile", "client-cert.pem", "--x509keyfile", "client-key.pem"])
        .args(["--logfile", "log", "--port", &listener.local_addr().unwrap().port().to_string()])
        .arg("127.0.0.1")
        .stdin(Stdio::piped())
        .stdout(Stdio::piped())
        .spawn()
        .unwrap();

    let send_records = async {
        let mut stream = tls.accept(Box::new(listener.accept().await?.0)).await?;
        for _ in 0..RECORD_COUNT {
            stream.write_all(b"x").await?;
            stream.flush().await?;
        }
        stream.shutdown().await?;
        stream.read_to_end(&mut Vec::new()).await
    };
    let sent = timeout(TEST_TIMEOUT, send_records).await;
    drop(client.stdin.take());
    let mut received = String::new();
    client.stdout.take().unwrap().read_to_string(&mut received).unwrap();
    let status = client.wait().unwrap();
    assert_eq!(received, "x".repeat(RECORD_COUNT), "the server's result: {sent:?}");
    assert!(status.success());
}
