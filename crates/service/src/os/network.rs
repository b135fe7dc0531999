//! The host's name and addresses.

use std::io;
use std::net::{IpAddr, TcpListener};

use nix::ifaddrs::getifaddrs;
use rustix::net::sockopt;

pub fn get_host_name() -> String {
    rustix::system::uname().nodename().to_string_lossy().into_owned()
}

/// The addresses of all interfaces. Empty if the service's sandbox denies `AF_NETLINK`.
pub fn list_interface_addresses() -> Vec<IpAddr> {
    (getifaddrs().into_iter().flatten())
        .filter_map(|interface| {
            let address = interface.address?;
            let ipv4 = address.as_sockaddr_in().map(|address| address.ip().into());
            // A link-local address is unusable without a zone, which a certificate cannot name.
            let ipv6 = address.as_sockaddr_in6().map(|address| address.ip());
            ipv4.or(ipv6.filter(|address| !address.is_unicast_link_local()).map(IpAddr::V6))
        })
        .collect()
}

/// Whether the IPv6 socket `listener` rejects IPv4 connections.
pub fn is_ipv6_only(listener: &TcpListener) -> io::Result<bool> {
    Ok(sockopt::ipv6_v6only(listener)?)
}
