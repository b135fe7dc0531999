//! The hosts for which a certificate is valid.

use std::net::{IpAddr, Ipv4Addr};

use rustls::pki_types::CertificateDer;
use webpki::{EndEntityCert, Error};

/// Returns the DNS names, wildcards included, and then the IP addresses that `certificate` names.
///
/// webpki lists addresses only in an error, in a format that is ambiguous for IPv6 addresses with
/// several runs of zeros. Such an address is returned only if it is among `local_addresses`.
pub fn list_hosts(
    certificate: &CertificateDer<'_>,
    local_addresses: &[IpAddr],
) -> Result<Vec<String>, Error> {
    let certificate = EndEntityCert::try_from(certificate)?;
    let verify_address =
        |address: IpAddr| certificate.verify_is_valid_for_subject_name(&address.into());
    let presented_names = match verify_address(Ipv4Addr::BROADCAST.into()) {
        Err(Error::CertNotValidForName(context)) => context.presented,
        _ => Vec::new(),
    };
    let mut addresses: Vec<IpAddr> = presented_names
        .iter()
        .filter_map(|name| name.strip_prefix("IpAddress(")?.strip_suffix(')')?.parse().ok())
        .collect();
    addresses.retain(|address| !local_addresses.contains(address));
    addresses.extend(local_addresses);
    addresses.retain(|&address| verify_address(address).is_ok());
    let dns_names = certificate.valid_dns_names().map(String::from);
    Ok(dns_names.chain(addresses.iter().map(IpAddr::to_string)).collect())
}
