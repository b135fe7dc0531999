//! Looks up HASCHK records, and distinguishes a negative answer from a failed lookup.

use std::fmt::Display;
use std::net::{IpAddr, SocketAddr};

use hickory_resolver::TokioResolver;
use hickory_resolver::config::{NameServerConfig, ResolverConfig};
use hickory_resolver::net::runtime::TokioRuntimeProvider;
use hickory_resolver::net::{DnsError, NetError, NoRecords};
use hickory_resolver::proto::op::ResponseCode;
use hickory_resolver::proto::rr::{Name, RData, Record};
use tokio::runtime::{Builder, Runtime};

use crate::urn::{Urn, format_publisher_name};

const DEFAULT_PORT: u16 = 53;

/// A lookup that neither confirmed nor denied a record.
#[derive(Debug, thiserror::Error)]
#[error("lookup failed: {subject}: {cause}")]
pub struct LookupError {
    subject: String,
    cause: String,
}

impl LookupError {
    fn new(subject: &str, cause: impl Display) -> Self {
        Self { subject: subject.to_owned(), cause: cause.to_string() }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq)]
enum Answer {
    /// The name has the TXT value `OK`.
    Positive,
    /// The name does not exist, or has no such value.
    Negative,
    /// NOERROR with no answer and no authority section. Small servers send this as a negative
    /// answer, but a CNAME loop produces it too.
    Empty,
}

/// Parses an IP address with an optional port.
pub fn parse_server_address(text: &str) -> Result<SocketAddr, String> {
    let text = text.trim();
    let address = text.trim_matches(['[', ']']).parse::<IpAddr>();
    text.parse()
        .or(address.map(|address| (address, DEFAULT_PORT).into()))
        .map_err(|_| "write an address, such as 192.0.2.1 or [::1]:5353".into())
}

/// A blocking DNS client for HASCHK records.
pub struct Resolver {
    resolver: TokioResolver,
    runtime: Runtime,
}

impl Resolver {
    /// Queries `server`, or else the servers of `/etc/resolv.conf`.
    pub fn new(server: Option<SocketAddr>) -> Result<Self, LookupError> {
        let builder = match server {
            Some(server) => {
                let mut config = NameServerConfig::udp_and_tcp(server.ip());
                for connection in &mut config.connections {
                    connection.port = server.port();
                }
                let config = ResolverConfig::from_name_servers(vec![config]);
                Ok(TokioResolver::builder_with_config(config, TokioRuntimeProvider::default()))
            }
            None => TokioResolver::builder_tokio(),
        };
        let resolver = builder.and_then(|builder| builder.build());
        let runtime = Builder::new_current_thread().enable_all().build();
        Ok(Self {
            resolver: resolver.map_err(|error| LookupError::new("the system's resolver", error))?,
            runtime: runtime.map_err(|error| LookupError::new("the I/O runtime", error))?,
        })
    }

    /// Returns the first of `domains` that declares that it uses HASCHK.
    ///
    /// A failed lookup ends the search, since a later domain may not list an earlier one's files.
    pub fn find_publisher<'a>(
        &self,
        domains: &'a [String],
    ) -> Result<Option<&'a str>, LookupError> {
        for domain in domains {
            if self.query_record(&format_publisher_name(domain))? == Answer::Positive {
                return Ok(Some(domain));
            }
        }
        Ok(None)
    }

    /// Whether `domain` lists the file `urn`. Returns `false` only for an explicit negative answer.
    pub fn is_published(&self, urn: &Urn, domain: &str) -> Result<bool, LookupError> {
        let name = urn.format_record_name(domain);
        match self.query_record(&name)? {
            Answer::Empty => Err(LookupError::new(&name, "the answer is empty, and names no zone")),
            answer => Ok(answer == Answer::Positive),
        }
    }

    /// `name` must end with a dot, so that no search domain is appended.
    fn query_record(&self, name: &str) -> Result<Answer, LookupError> {
        let parsed = Name::from_ascii(name).map_err(|error| LookupError::new(name, error))?;
        match self.runtime.block_on(self.resolver.txt_lookup(parsed)) {
            Ok(lookup) if lookup.answers().iter().any(has_ok_value) => Ok(Answer::Positive),
            Ok(_) => Ok(Answer::Negative),
            Err(NetError::Dns(DnsError::NoRecordsFound(response))) => {
                classify_empty_response(&response).ok_or_else(|| {
                    LookupError::new(
                        name,
                        "the server does not know the name, and does not recurse",
                    )
                })
            }
            Err(error) => Err(LookupError::new(name, error)),
        }
    }
}

/// Follows RFC 2308, section 2. Returns `None` for a referral, which is not a negative answer.
fn classify_empty_response(response: &NoRecords) -> Option<Answer> {
    match (response.response_code, &response.soa, &response.ns) {
        (ResponseCode::NXDomain, ..) | (ResponseCode::NoError, Some(_), _) => {
            Some(Answer::Negative)
        }
        (ResponseCode::NoError, None, None) => Some(Answer::Empty),
        _ => None,
    }
}

/// Ignores quotes in the value, since some DNS providers store those that the user typed.
fn has_ok_value(record: &Record) -> bool {
    let RData::TXT(text) = &record.data else { return false };
    let text = text.txt_data.concat();
    String::from_utf8_lossy(&text).trim_matches([' ', '"']).eq_ignore_ascii_case("ok")
}

#[cfg(test)]
mod tests {
    use hickory_resolver::proto::op::Query;
    use hickory_resolver::proto::rr::RecordType;

    use super::*;

    #[test]
    fn a_referral_or_an_unknown_code_is_not_a_negative_answer() {
        let build = |code| NoRecords::new(Query::query(Name::root(), RecordType::TXT), code);
        let mut referral = build(ResponseCode::NoError);
        referral.ns = Some([].into());
        assert_eq!(classify_empty_response(&referral), None);
        assert_eq!(classify_empty_response(&build(ResponseCode::Unknown(12))), None);
        assert_eq!(classify_empty_response(&build(ResponseCode::NXDomain)), Some(Answer::Negative));
    }
}
