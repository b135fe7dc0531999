//! `haschk`, against a dnsmasq on loopback that forwards nothing.

use std::fs::{self, File};
use std::net::TcpListener;

use sluicebox_test_support::{KillOnDrop, RcloneMount, Sandbox, ScriptOutput, wait_for_value};

/// The DNS labels for the contents `abc`, as the browser extension computes them with `base32-encode` 1.1.1.
const ABC_LABELS: &str = "ENS6WEK8C5SPGEKR79SPGR9J6MV3MM9SAWRM8HJQ8RR3EDTS9N3M2C9R.\
    6D33ANJ290S38HAJ60V54H1K99944MAE6WTMTCHKB9836NT760S50M27";

/// A DNS server, and a sandbox with the files `good` and `bad`.
struct DnsServer {
    sandbox: Sandbox,
    dnsmasq: KillOnDrop,
    port: u16,
}

impl DnsServer {
    /// Starts dnsmasq on a free port. It answers REFUSED for a name that `settings` neither define nor
    /// declare `local`.
    fn start(settings: &str) -> Self {
        loop {
            let sandbox = Sandbox::new();
            sandbox.write_file("good", b"abc");
            sandbox.write_file("bad", b"abd");
            sandbox.write_file("dns.conf", settings.as_bytes());
            let port = TcpListener::bind("127.0.0.1:0").unwrap().local_addr().unwrap().port();
            let dnsmasq = sandbox
                .create_command("dnsmasq")
                .args(["--no-daemon", "--conf-file=dns.conf", "--no-resolv", "--no-hosts"])
                .args(["--bind-interfaces", "--listen-address=127.0.0.1", "--log-queries"])
                .args(["--log-facility=-", &format!("--port={port}")])
                .stderr(File::create(sandbox.path("dns.log")).unwrap())
                .spawn()
                .unwrap();
            let mut dns = Self { sandbox, dnsmasq: KillOnDrop::new(dnsmasq), port };
            let has_started =
                wait_for_value("dnsmasq to start", || match dns.dnsmasq.poll_exit_status() {
                    Some(_) => Some(false),
                    None => dns.read_log().contains("started").then_some(true),
                });
            if has_started {
                return dns;
            }
            assert!(dns.read_log().contains("in use"), "{}", dns.read_log());
        }
    }

    fn read_log(&self) -> String {
        fs::read_to_string(self.sandbox.path("dns.log")).unwrap()
    }

    #[track_caller]
    fn run_check(&self, status: i32, arguments: &str) -> ScriptOutput {
        let resolver = format!("--resolver 127.0.0.1:{}", self.port);
        self.sandbox
            .assert_exit_status(status, &format!("sluicebox haschk check {resolver} {arguments}"))
    }
}

fn format_txt_records(domain: &str, value: &str) -> String {
    format!(
        "txt-record=_haschk.{domain},{value}\ntxt-record={ABC_LABELS}._haschk.{domain},{value}\n"
    )
}

#[test]
fn record_prints_the_names_that_the_browser_extension_queries() {
    let sandbox = Sandbox::new();
    sandbox.write_file("file", b"abc");
    assert_eq!(
        sandbox.run_successfully("sluicebox haschk record file --domain Example.ORG.").stdout,
        format!(
            "_haschk.example.org. IN TXT \"OK\"\n{ABC_LABELS}._haschk.example.org. IN TXT \"OK\"\n"
        )
    );
    sandbox
        .assert_rejected(1, "sluicebox haschk record file --domain a.dl.example.org")
        .assert_output_contains("use dl.ex");
    sandbox
        .assert_rejected(1, "sluicebox haschk record file --domain example")
        .assert_output_contains("public suffix");
}

#[test]
fn a_file_larger_than_the_read_buffer_is_verified_by_its_record() {
    let sandbox = Sandbox::new();
    let lines = sandbox
        .run_successfully("seq 200000 >file; sluicebox haschk record file --domain example.org");
    let to_dnsmasq_option = |line: &str| format!("txt-record={}\n", line.replace(". IN TXT ", ","));
    let dns = DnsServer::start(
        &(lines.stdout.lines().map(to_dnsmasq_option).collect::<String>() + "local=/example.org/"),
    );
    dns.sandbox.run_successfully("seq 200000 >file; seq 200000 | sed '$s/2/3/' >changed");
    dns.run_check(0, "file --from example.org");
    dns.run_check(6, "changed --from example.org");
}

#[test]
fn the_most_specific_participating_domain_decides() {
    let dns = DnsServer::start(&format!(
        "local=/example.org/\n{}{}txt-record=_haschk.own.example.org,OK
        txt-record=_haschk.dl.example.org,unrelated\ntxt-record=_haschk.no.example.org,NOT OK",
        format_txt_records("example.org", "OK"),
        format_txt_records("dl.example.org", "oK")
    ));
    dns.run_check(0, "good --from https://a.dl.example.org/good")
        .assert_output_contains("by dl.example.org");
    dns.run_check(0, "good --from www.example.org").assert_output_contains("by example.org");
    dns.run_check(0, "good --from no.example.org").assert_output_contains("by example.org");
    dns.run_check(6, "good --from own.example.org --keep")
        .assert_output_contains("by own.example.org");
    assert_eq!(dns.sandbox.read_file("good"), b"abc");
}

#[test]
fn an_unverified_file_is_renamed_without_overwriting_another() {
    let dns = DnsServer::start(&format!(
        "local=/example.org/\n{}",
        format_txt_records("example.org", "OK")
    ));
    dns.sandbox.run_successfully(
        "echo kept >bad.unvouched; ln -s nowhere bad.unvouched-2; ln -s bad link",
    );
    dns.run_check(6, "link --from example.org").assert_output_contains("bad.unvouched-3");
    dns.sandbox.run_successfully(
        "[[ ! -e bad && $(<bad.unvouched) == kept && $(<bad.unvouched-3) == abd ]]",
    );
}

#[test]
fn a_nonparticipating_domain_exits_with_status_8_and_no_public_suffix_is_queried() {
    let dns =
        DnsServer::start(&format!("local=/example/\n{}", format_txt_records("example", "OK")));
    for from in ["dl.site.example", "example", "http://192.0.2.1/bad"] {
        dns.run_check(8, &format!("bad --from {from}"))
            .assert_output_contains("does not take part");
    }
    assert!(dns.read_log().contains("query[TXT] _haschk.site.example "));
    assert!(!dns.read_log().contains("query[TXT] _haschk.example "));
    assert_eq!(dns.sandbox.read_file("bad"), b"abd");
}

#[test]
fn a_lookup_that_fails_at_any_step_renames_nothing() {
    let dns = DnsServer::start(&format!(
        "{}local=/_haschk.example.org/\ntxt-record=_haschk.example.net,OK
        local=/example.com/\ntxt-record=_haschk.example.com,OK
        host-record={ABC_LABELS}._haschk.example.com,192.0.2.1",
        format_txt_records("example.org", "OK")
    ));
    // The third level is refused; the file's name is refused; the answer is empty.
    for arguments in
        ["bad --from dl.example.org", "bad --from example.net", "good --from example.com"]
    {
        dns.run_check(1, arguments).assert_output_contains("lookup failed");
    }
    dns.sandbox.run_successfully("[[ -f good && -f bad ]]");
}

#[test]
fn an_unverified_file_is_renamed_on_a_file_system_without_rename_noreplace() {
    let dns = DnsServer::start(&format!(
        "local=/example.com/\n{}",
        format_txt_records("example.com", "OK")
    ));
    dns.sandbox.run_successfully("mkdir remote; cp bad remote/bad; cp good remote/bad.unvouched");
    let _mount = RcloneMount::new(&dns.sandbox);
    dns.run_check(6, "mount/bad --from example.com").assert_output_contains("it is now");
    dns.sandbox.run_successfully("cmp good mount/bad.unvouched; cmp bad mount/bad.unvouched-2");
}
