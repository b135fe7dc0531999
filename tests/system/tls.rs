//! NBD over TCP with TLS, for libnbd, QEMU and a client that violates the protocol.

use std::io::{BufRead, BufReader, Lines, Read, Write};
use std::net::TcpStream;
use std::process::{Child, ChildStdout, Stdio};
use std::sync::Arc;

use rustls::pki_types::pem::PemObject;
use rustls::pki_types::{CertificateDer, PrivateKeyDer};
use rustls::{ClientConfig, ClientConnection, RootCertStore, StreamOwned};
use sluicebox_test_support::{MIB, Sandbox, Server, TEST_TIMEOUT, generate_bytes, wait_until};

/// No outgoing connection uses this source address, so a restarted server can bind the same port.
const HOST: &str = "127.0.0.77";

/// The GnuTLS priority that nbd-client sets. It prefers AES-GCM.
const TLS_1_2: &str = "NORMAL:-VERS-TLS-ALL:+VERS-TLS1.2";

const REQUEST_MAGIC: u32 = 0x2560_9513;
const EXPORT_NAME: u32 = 1;
const LIST: u32 = 3;
const STARTTLS: u32 = 5;
const GO: u32 = 7;
const STRUCTURED_REPLY: u32 = 8;
const SET_META_CONTEXT: u32 = 10;
const ACK: u32 = 1;
const INVALID: u32 = 1 << 31 | 3;
const TLS_REQUIRED: u32 = 1 << 31 | 5;

fn create_volume_and_certificates() -> Sandbox {
    let sandbox = Sandbox::with_volume("16M");
    sandbox.create_certificates("pki");
    sandbox
}

/// Listens on `port`, or on a free port if `port` is 0. Returns the server and the bound port.
fn start_tls_server(sandbox: &Sandbox, port: u16) -> (Server<'_>, u16) {
    start_tls_server_under(sandbox, "", port)
}

fn start_tls_server_under<'a>(
    sandbox: &'a Sandbox,
    launcher: &str,
    port: u16,
) -> (Server<'a>, u16) {
    let endpoint = format!("--listen {HOST}:{port} --tls-certificates pki");
    let server = sandbox.try_start_server(launcher, &endpoint, "disk.img $open").unwrap();
    let printed = server.read_stdout();
    let address = printed.split('/').nth(2).unwrap();
    (server, address.rsplit(':').next().unwrap().parse().unwrap())
}

const NEXT_UPDATE_IN_FUTURE: &str = "crl_next_update = 2";
const NEXT_UPDATE_IN_PAST: &str = r#"
crl_this_update_date = "2020-01-01 00:00:00"
crl_next_update_date = "2020-01-02 00:00:00"
"#;

/// Overwrites `ca-crl.pem` in `directory` with a list that revokes the certificates of `roles`.
fn write_revocation_list(sandbox: &Sandbox, directory: &str, template: &str, roles: &[&str]) {
    sandbox.write_file(&format!("{directory}/crl.info"), template.as_bytes());
    let options: String =
        roles.iter().map(|role| format!(" --load-certificate {role}-cert.pem")).collect();
    sandbox.run_successfully(&format!(
        "cd {directory}
        certtool --generate-crl --load-ca-certificate ca-cert.pem --load-ca-privkey ca-key.pem \
            --template crl.info --outfile ca-crl.pem{options}"
    ));
}

#[test]
fn libnbd_copies_in_and_out() {
    let sandbox = Sandbox::with_volume("16M");
    sandbox.create_certificates("'my certs & é' rsa");
    sandbox.write_file("source.raw", &generate_bytes(1, 16 * MIB));
    let serve =
        "sluicebox serve disk.img $open --listen 127.0.0.1:0 --tls-certificates 'my certs & é'";
    let copy = r#"nbdcopy source.raw "$uri" && nbdcopy "$uri" copy.raw && nbdinfo --json "$uri""#;
    assert_eq!(
        sandbox.run_successfully(&format!("{serve} --run '{copy}'")).parse_json()["TLS"],
        true
    );
    sandbox.run_successfully("cmp source.raw copy.raw");
}

#[test]
fn only_a_client_with_a_valid_certificate_from_the_ca_is_accepted() {
    let sandbox = create_volume_and_certificates();
    sandbox.create_certificates("other-ca");
    sandbox.run_successfully(
        "mkdir anonymous server-as-client
        for directory in anonymous other-ca server-as-client; do cp pki/ca-cert.pem $directory; done
        cp pki/server-cert.pem server-as-client/client-cert.pem
        cp pki/server-key.pem server-as-client/client-key.pem
        cp -r pki client",
    );
    let (server, port) = start_tls_server(&sandbox, 0);
    let build_nbdinfo_command =
        |directory| format!("nbdinfo --size 'nbds://{HOST}:{port}?tls-certificates={directory}'");
    sandbox
        .assert_exit_status(1, &format!("nbdinfo --size nbd://{HOST}:{port}"))
        .assert_output_contains("TLS");
    for directory in ["anonymous", "other-ca", "server-as-client"] {
        sandbox.assert_exit_status(1, &build_nbdinfo_command(directory));
    }
    assert_eq!(sandbox.run_successfully(&build_nbdinfo_command("client")).parse_json(), 16 * MIB);

    // Each list takes effect without a restart, and an unreadable list rejects every client.
    write_revocation_list(&sandbox, "pki", NEXT_UPDATE_IN_FUTURE, &["client"]);
    sandbox.assert_exit_status(1, &build_nbdinfo_command("client"));
    write_revocation_list(&sandbox, "pki", NEXT_UPDATE_IN_PAST, &[]);
    sandbox.assert_exit_status(1, &build_nbdinfo_command("client"));
    wait_until("the cause in the log", || server.read_log().contains("ca-crl.pem has expired"));
    write_revocation_list(&sandbox, "pki", NEXT_UPDATE_IN_FUTURE, &[]);
    sandbox.run_successfully(&build_nbdinfo_command("client"));
    sandbox.write_file("pki/ca-crl.pem", b"");
    sandbox.assert_exit_status(1, &build_nbdinfo_command("client"));
    assert!(server.read_log().contains("Revoked"));
    server.stop();
}

#[test]
fn the_client_rejects_a_revoked_server_and_an_expired_revocation_list() {
    let sandbox = create_volume_and_certificates();
    let (server, port) = start_tls_server(&sandbox, 0);
    let info = format!("sluicebox info 'nbds://{HOST}:{port}?tls-certificates=client'");
    sandbox.run_successfully("cp -r pki client");
    sandbox.assert_exit_status(4, &info).assert_output_contains("not a Sluicebox volume");
    write_revocation_list(&sandbox, "client", NEXT_UPDATE_IN_FUTURE, &["server"]);
    sandbox.assert_exit_status(4, &info).assert_output_contains("revoked");
    write_revocation_list(&sandbox, "client", NEXT_UPDATE_IN_PAST, &[]);
    sandbox.assert_exit_status(4, &info).assert_output_contains("ca-crl.pem has expired");
    server.stop();
}

#[test]
fn the_client_disconnects_from_a_server_that_is_revoked_later() {
    let sandbox = Sandbox::new();
    sandbox.create_certificates("pki");
    sandbox.run_successfully("truncate --size 64M disk.img; cp -r pki client");
    let _nbdkit = sandbox.start_nbdkit("--tls=require --tls-certificates=pki file disk.img");
    let volume = "'nbds+unix:///?socket=back.sock&tls-certificates=client' $open";
    sandbox.run_successfully(&format!("sluicebox format {volume} $kdf"));
    let server = sandbox.start_server_with(volume);
    server.connect().write_and_flush(0, b"data");

    write_revocation_list(&sandbox, "client", NEXT_UPDATE_IN_FUTURE, &["server"]);
    wait_until("the disconnection", || server.read_log().contains("is revoked by"));
    write_revocation_list(&sandbox, "client", NEXT_UPDATE_IN_FUTURE, &[]);
    server.connect().write_and_flush(0, b"more");
    server.stop();
}

/// Returns a `qemu-io` command that ends with its image options.
fn format_qemu_command(tls_options: &str, port: u16) -> String {
    let credentials = format!("--object tls-creds-x509,id=tls,endpoint=client,{tls_options}");
    let address = format!("server.type=inet,server.host={HOST},server.port={port}");
    format!("qemu-io {credentials} --image-opts driver=nbd,{address},tls-creds=tls")
}

/// A `qemu-io` that stays connected, and does not reconnect unless its options say so.
struct QemuIo {
    child: Child,
    output: Lines<BufReader<ChildStdout>>,
}

impl QemuIo {
    fn start(sandbox: &Sandbox, directory: &str, port: u16, options: &str) -> Self {
        let script = format!(
            "exec timeout {} stdbuf -oL {}{options} 2>&1",
            TEST_TIMEOUT.as_secs(),
            format_qemu_command(&format!("dir={directory}"), port)
        );
        let mut command = sandbox.create_command("bash");
        command.args(["-c", &script]).stdin(Stdio::piped()).stdout(Stdio::piped());
        let mut child = command.spawn().unwrap();
        let output = BufReader::new(child.stdout.take().unwrap()).lines();
        Self { child, output }
    }

    fn send_command(&mut self, command: &str) {
        writeln!(self.child.stdin.as_ref().unwrap(), "{command}").unwrap();
    }

    /// Returns the line with the result of the oldest unanswered command, as an error if it failed.
    fn read_result(&mut self) -> Result<String, String> {
        let mut lines = self.output.by_ref().map(Result::unwrap);
        let line = lines
            .find(|line| line.contains("bytes at") || line.contains("failed"))
            .expect("qemu-io exited");
        if line.contains("failed") { Err(line) } else { Ok(line) }
    }

    fn run_command(&mut self, command: &str) -> Result<String, String> {
        self.send_command(command);
        self.read_result()
    }

    /// Closes standard input, and returns whether every command succeeded.
    fn wait_for_exit(mut self) -> bool {
        self.child.wait().unwrap().success()
    }
}

#[test]
fn only_a_revocation_disconnects_a_client() {
    let sandbox = create_volume_and_certificates();
    // The second client has its own certificate from the same authority.
    sandbox.run_successfully("cp -r pki first; cp -r pki second; cd second
        certtool --generate-certificate --load-ca-certificate ca-cert.pem --load-ca-privkey ca-key.pem \
            --load-privkey client-key.pem --template client.info --outfile client-cert.pem");
    let (server, port) = start_tls_server(&sandbox, 0);
    let [mut first, mut second] =
        ["first", "second"].map(|directory| QemuIo::start(&sandbox, directory, port, ""));
    first.run_command("write -P 1 0 4k").unwrap();
    second.run_command("read -P 1 0 4k").unwrap();

    // An expired list still revokes, and so does a list whose authority is no longer trusted.
    sandbox.create_certificates("new-ca");
    write_revocation_list(&sandbox, "first", NEXT_UPDATE_IN_PAST, &["client"]);
    sandbox.run_successfully("cp new-ca/ca-cert.pem pki; mv first/ca-crl.pem pki");
    wait_until("the idle client to be dropped", || server.read_log().contains("is revoked by"));
    first.run_command("write -P 2 0 4k").unwrap_err();
    second.run_command("read -P 1 0 4k").unwrap();
    assert!(!first.wait_for_exit() && second.wait_for_exit());
    server.stop();
}

#[test]
fn a_client_that_reads_no_replies_is_disconnected_when_it_is_revoked() {
    let sandbox = Sandbox::with_volume("16M");
    sandbox.create_certificates("pki rsa");
    sandbox.run_session(|disk| disk.write_and_flush(0, &generate_bytes(1, MIB)));
    let (server, port) = start_tls_server(&sandbox, 0);
    let mut stream = connect_for_negotiation(port);
    assert_eq!(send_option(&mut stream, &encode_option(STARTTLS, &[])), Some(ACK));
    let mut stream = start_tls(&sandbox, stream);
    stream.write_all(&encode_option(EXPORT_NAME, &[])).unwrap();
    stream.read_exact(&mut [0; 10]).unwrap();
    // NBD_CMD_READ of the first MiB. The replies exceed every buffer, so the server stops reading.
    const REQUEST_COUNT: usize = 1000;
    let request =
        [&REQUEST_MAGIC.to_be_bytes()[..], &[0; 20], &(MIB as u32).to_be_bytes()].concat();
    stream.write_all(&request.repeat(REQUEST_COUNT)).unwrap();
    stream.read_exact(&mut [0; 16]).unwrap();

    write_revocation_list(&sandbox, "pki", NEXT_UPDATE_IN_FUTURE, &["client"]);
    wait_until("the client to be dropped", || server.read_log().contains("is revoked by"));
    let mut replies = Vec::new();
    stream.read_to_end(&mut replies).unwrap_err();
    assert!(replies.len() < REQUEST_COUNT * MIB / 2);
    server.stop();
}

#[test]
fn an_unusable_revocation_list_disconnects_no_client() {
    let sandbox = create_volume_and_certificates();
    sandbox.run_successfully("cp -r pki client");
    write_revocation_list(&sandbox, "pki", NEXT_UPDATE_IN_FUTURE, &[]);
    // The server logs each list that it cannot check at this level.
    let (server, port) = start_tls_server_under(&sandbox, "env SLUICEBOX_LOG=debug", 0);
    let mut client = QemuIo::start(&sandbox, "client", port, "");
    client.run_command("write -P 1 0 4k").unwrap();

    // The forged list has the authority's name, and the signature of another key.
    sandbox.run_successfully("cp -r client forged; cd forged
        certtool --generate-privkey --key-type ecdsa --outfile ca-key.pem
        certtool --generate-self-signed --load-privkey ca-key.pem --template ca.info --outfile ca-cert.pem");
    write_revocation_list(&sandbox, "forged", NEXT_UPDATE_IN_FUTURE, &["client"]);
    for (script, expected_message) in [
        ("sed -i '$d' pki/ca-crl.pem", "no revocation list in PEM format"),
        ("mv forged/ca-crl.pem pki", "InvalidCrlSignature"),
        ("rm pki/ca-crl.pem; mkdir pki/ca-crl.pem", "Is a directory"),
    ] {
        sandbox.run_successfully(script);
        wait_until(expected_message, || server.read_log().contains(expected_message));
        client.run_command("read -P 1 0 4k").unwrap();
    }

    sandbox.run_successfully("rmdir pki/ca-crl.pem");
    write_revocation_list(&sandbox, "pki", NEXT_UPDATE_IN_FUTURE, &["client"]);
    wait_until("the client to be dropped", || server.read_log().contains("is revoked by"));
    client.run_command("read -P 1 0 4k").unwrap_err();
    assert!(!client.wait_for_exit());
    server.stop();
}

#[test]
fn tls_1_2_uses_only_a_cipher_without_a_record_limit() {
    for key_type in ["ecdsa", "rsa"] {
        let sandbox = Sandbox::with_volume("16M");
        sandbox.create_certificates(&format!("pki {key_type}"));
        let (server, port) = start_tls_server(&sandbox, 0);
        let build_read_command = |priority: &str| {
            format_qemu_command(&format!("dir=pki,priority={priority}"), port)
                + " -c 'read -P 0 0 1M'"
        };
        sandbox.run_successfully(&build_read_command(TLS_1_2));
        sandbox
            .assert_exit_status(1, &build_read_command(&format!("{TLS_1_2}:-CHACHA20-POLY1305")))
            .assert_output_contains("handshake");
        sandbox.run_successfully(&build_read_command("NORMAL:-CHACHA20-POLY1305"));
        server.stop();
    }
}

#[test]
fn the_client_uses_only_a_cipher_without_a_record_limit_under_tls_1_2() {
    let sandbox = create_volume_and_certificates();
    let info = "sluicebox info 'nbds+unix:///?socket=back.sock&tls-certificates=pki'";
    let build_info_script = |priority: &str| {
        format!(
            "qemu-nbd --fork --persistent --format raw --socket $PWD/back.sock disk.img \
                --object tls-creds-x509,id=tls,endpoint=server,dir=pki,priority={priority} \
                --tls-creds tls --pid-file $PWD/qemu.pid &>qemu.log
            trap 'kill $(<qemu.pid); while [[ -e back.sock ]]; do sleep 0.01; done' EXIT
            {info}"
        )
    };
    sandbox.run_successfully(&build_info_script(TLS_1_2)).assert_output_contains("16.00 MiB");
    sandbox
        .assert_exit_status(4, &build_info_script(&format!("{TLS_1_2}:-CHACHA20-POLY1305")))
        .assert_output_contains("cannot open");
}

#[test]
fn the_printed_host_matches_the_certificate() {
    let sandbox = Sandbox::with_volume("16M");
    for (certificate_hosts, listen_address, expected_host) in [
        ("localhost 127.0.0.1", "0.0.0.0", "127.0.0.1"),
        ("localhost", "0.0.0.0", "localhost"),
        ("localhost", "127.0.0.1", "localhost"),
        ("198.51.100.1 127.0.0.77", "0.0.0.0", "127.0.0.77"),
        ("127.0.0.1 127.0.0.77", "127.0.0.77", "127.0.0.77"),
        ("::1 127.0.0.1", "0.0.0.0", "127.0.0.1"),
        ("::1", "[::]", "[::1]"),
    ] {
        sandbox.create_certificates(&format!("pki ecdsa {certificate_hosts}"));
        let endpoint = format!("--listen '{listen_address}:0' --tls-certificates pki");
        let command = r#"'echo "$uri" && nbdinfo --size "$uri"'"#;
        let output = sandbox.run_successfully(&format!(
            "sluicebox serve disk.img $open {endpoint} --run {command}"
        ));
        output
            .assert_output_contains(&format!("nbds://{expected_host}:"))
            .assert_output_contains("16777216");
        assert!(!output.stderr.contains("server-cert.pem"));

        let server = sandbox.try_start_server("", &endpoint, "disk.img $open").unwrap();
        sandbox
            .run_successfully(r#"nbdinfo --size "$(head -1 server.out)""#)
            .assert_output_contains("16777216");
        let bare_host = expected_host.trim_matches(['[', ']']);
        assert!(server.read_stdout().contains(&format!("\nnbd-client {bare_host} ")));
        server.stop();
    }
}

#[test]
fn a_certificate_for_an_address_behind_nat_is_used_with_a_warning() {
    let sandbox = Sandbox::with_volume("16M");
    sandbox.create_certificates("pki ecdsa 198.51.100.1");
    let serve = "sluicebox serve disk.img $open --listen 127.0.0.1:0 --tls-certificates pki";
    let output = sandbox.run_successfully(&format!(r#"{serve} --run 'echo "$uri"'"#));
    output
        .assert_output_contains("nbds://198.51.100.1:")
        .assert_output_contains("warning: no host that server-cert.pem names");
}

#[test]
fn an_invalid_certificate_directory_is_rejected_before_the_key_prompt() {
    let sandbox = create_volume_and_certificates();
    let serve = "sluicebox serve disk.img --tls-certificates bad";
    for (invalidating_script, expected_message) in [
        ("rm ca-cert.pem", "ca-cert.pem: No such file"),
        ("cp client-key.pem server-key.pem", "not the key of server-cert.pem"),
        ("cp server-key.pem server-cert.pem", "server-cert.pem: it holds no certificate"),
        ("ln -s nowhere ca-crl.pem", "ca-crl.pem"),
    ] {
        sandbox
            .run_successfully(&format!("rm -rf bad; cp -r pki bad; cd bad; {invalidating_script}"));
        sandbox
            .assert_rejected(1, &format!("{serve} --listen 127.0.0.1:0"))
            .assert_output_contains(expected_message);
    }
    sandbox.assert_rejected(1, serve).assert_output_contains("--listen");
    sandbox.assert_rejected(1, &format!("{serve} --listen 127.0.0.1:0 --insecure"));
}

#[test]
fn qemu_reconnects_after_a_server_shutdown_and_after_a_crash() {
    let sandbox = create_volume_and_certificates();
    let (mut server, port) = start_tls_server(&sandbox, 0);
    let mut qemu_io = QemuIo::start(&sandbox, "pki", port, ",reconnect-delay=100");
    qemu_io.run_command("write -f -P 1 0 4M").unwrap();
    for (round, terminate) in [(1, Server::stop as fn(_)), (2, Server::kill)] {
        terminate(server);
        qemu_io.send_command(&format!("write -f -P {} {}M 4M", round + 1, 4 * round));
        (server, _) = start_tls_server(&sandbox, port);
        qemu_io.read_result().unwrap();
    }
    for round in 0..3 {
        qemu_io.run_command(&format!("read -P {} {}M 4M", round + 1, 4 * round)).unwrap();
    }
    assert!(qemu_io.wait_for_exit());
    server.stop();
}

fn connect_for_negotiation(port: u16) -> TcpStream {
    let mut stream = TcpStream::connect((HOST, port)).unwrap();
    stream.set_read_timeout(Some(TEST_TIMEOUT)).unwrap();
    stream.read_exact(&mut [0; 18]).unwrap();
    stream.write_all(&[0, 0, 0, 3]).unwrap();
    stream
}

fn encode_option(code: u32, data: &[u8]) -> Vec<u8> {
    [&b"IHAVEOPT"[..], &code.to_be_bytes(), &(data.len() as u32).to_be_bytes(), data].concat()
}

/// Sends `bytes`, and returns the type of the first reply, if there is one.
fn send_option(stream: &mut (impl Read + Write), bytes: &[u8]) -> Option<u32> {
    let mut header = [[0; 4]; 5];
    stream.write_all(bytes).ok()?;
    stream.read_exact(header.as_flattened_mut()).ok()?;
    let [.., kind, length] = header.map(u32::from_be_bytes);
    stream.read_exact(&mut vec![0; length as usize]).ok().map(|()| kind)
}

#[expect(deprecated, reason = "the builder selects the only provider that is compiled in")]
fn start_tls(sandbox: &Sandbox, stream: TcpStream) -> impl Read + Write {
    let load_certificate = |name| CertificateDer::from_pem_file(sandbox.path(name)).unwrap();
    let key = PrivateKeyDer::from_pem_file(sandbox.path("pki/client-key.pem")).unwrap();
    let mut roots = RootCertStore::empty();
    roots.add(load_certificate("pki/ca-cert.pem")).unwrap();
    let config = ClientConfig::builder().with_root_certificates(roots);
    let config = config.with_client_auth_cert(vec![load_certificate("pki/client-cert.pem")], key);
    let session = ClientConnection::new(Arc::new(config.unwrap()), HOST.try_into().unwrap());
    StreamOwned::new(session.unwrap(), stream)
}

#[test]
fn options_sent_before_starttls_have_no_effect_after_it() {
    let sandbox = Sandbox::with_volume("16M");
    // rustls alone cannot read some of the elliptic keys that certtool writes.
    sandbox.create_certificates("pki rsa");
    let (server, port) = start_tls_server(&sandbox, 0);
    let mut stream = connect_for_negotiation(port);
    for (code, data) in [(LIST, &[][..]), (GO, &[0; 6]), (STRUCTURED_REPLY, &[]), (99, &[])] {
        assert_eq!(send_option(&mut stream, &encode_option(code, data)), Some(TLS_REQUIRED));
    }
    assert_eq!(send_option(&mut stream, &encode_option(STARTTLS, b"data")), Some(INVALID));
    assert_eq!(send_option(&mut stream, &encode_option(STARTTLS, &[])), Some(ACK));
    let mut stream = start_tls(&sandbox, stream);
    // This needs the structured replies that were requested before STARTTLS.
    assert_eq!(send_option(&mut stream, &encode_option(SET_META_CONTEXT, &[0; 8])), Some(INVALID));
    assert_eq!(send_option(&mut stream, &encode_option(STARTTLS, &[])), Some(INVALID));
    assert_eq!(send_option(&mut stream, &encode_option(STRUCTURED_REPLY, &[])), Some(ACK));

    assert_eq!(
        send_option(&mut connect_for_negotiation(port), &encode_option(EXPORT_NAME, &[])),
        None
    );

    let mut stream = connect_for_negotiation(port);
    let pipelined = [encode_option(STARTTLS, &[]), encode_option(STRUCTURED_REPLY, &[])].concat();
    assert_eq!(send_option(&mut stream, &pipelined), Some(ACK));
    assert_eq!(send_option(&mut start_tls(&sandbox, stream), &encode_option(LIST, &[])), None);
    server.stop();
}
