//! Selects the domains whose DNS records are trusted for a download.

use url::{Host, Url};

/// DNS allows 253 characters, of which a file's two labels and `_haschk` take 122.
const MAX_DOMAIN_LENGTH: usize = 131;
const MAX_LABEL_LENGTH: usize = 63;

/// Parses a URL or a bare host. Returns the host in lower case, in Punycode and without a final
/// dot.
pub fn parse_host(text: &str) -> Result<Host, String> {
    let text = text.trim();
    let has_scheme = text.split_once('/').is_some_and(|(start, _)| start.ends_with(':'));
    let url = Url::parse(&format!("{}{text}", if has_scheme { "" } else { "https://" }));
    let host = url.ok().and_then(|url| {
        let host = url.host_str()?;
        Host::parse(host.strip_suffix('.').unwrap_or(host)).ok()
    });
    let is_label = |label: &str| {
        let is_allowed = |c: char| c.is_ascii_alphanumeric() || "-_".contains(c);
        (1..=MAX_LABEL_LENGTH).contains(&label.len()) && label.chars().all(is_allowed)
    };
    host.filter(|host| !matches!(host, Host::Domain(name) if !name.split('.').all(is_label)))
        .ok_or_else(|| "write a URL or a domain, such as https://example.org/disk.img".to_owned())
}

/// Returns the third-level and then the second-level domain of `host`.
///
/// A public suffix and its parent domains are excluded: their operator does not own the subdomains.
pub fn list_candidate_domains(host: &Host) -> Vec<String> {
    let Host::Domain(host) = host else { return Vec::new() };
    let Some(registered) = psl::domain_str(host) else { return Vec::new() };
    let labels: Vec<_> = host.split('.').collect();
    let levels = [3, 2].into_iter().filter_map(|level| labels.len().checked_sub(level));
    let domains = levels.map(|start| labels[start..].join("."));
    domains
        .filter(|domain| (registered.len()..=MAX_DOMAIN_LENGTH).contains(&domain.len()))
        .collect()
}

#[cfg(test)]
mod tests {
    use super::*;

    fn list_candidates(origin: &str) -> Vec<String> {
        list_candidate_domains(&parse_host(origin).unwrap())
    }

    #[test]
    fn the_third_level_precedes_the_second_for_any_url_syntax() {
        for origin in [
            "https://a.b.dl.example.org/x/y.img?z=example.net#f",
            "HTTP://user:example.net@DL.Example.ORG.:8080",
            "rsync://DL.example.org/x",
            "dl.example.org:8080/x?from=https://example.net",
            "dl.example.org/disk.img",
            " dl.example.org.\r\n",
        ] {
            assert_eq!(list_candidates(origin), ["dl.example.org", "example.org"], "{origin}");
        }
        assert_eq!(list_candidates("example.org"), ["example.org"]);
        assert_eq!(list_candidates("Bücher.example"), ["xn--bcher-kva.example"]);
    }

    #[test]
    fn a_public_suffix_and_its_parents_are_not_candidates() {
        assert_eq!(list_candidates("dl.example.co.uk"), ["example.co.uk"]);
        assert_eq!(list_candidates("example.github.io"), ["example.github.io"]);
        for origin in ["co.uk", "org", "example.s3.amazonaws.com", "192.0.2.1", "http://[::1]/x"] {
            assert_eq!(list_candidates(origin), [""; 0], "{origin}");
        }
    }

    #[test]
    fn zone_file_syntax_is_rejected_in_a_host() {
        for text in ["", "a b.example", "a;b.example", "$a.example", "a..example", "file:///x.org"]
        {
            assert!(parse_host(text).is_err(), "{text}");
        }
    }
}
