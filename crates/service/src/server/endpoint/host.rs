//! Selects the host by which TLS clients are told to reach the server.

use std::io;
use std::net::{IpAddr, TcpListener, ToSocketAddrs};

use sluicebox_nbd::Tls;

use crate::os::network;
use crate::ui::Ui;

/// Returns a DNS name or IP address that the server's certificate names, and warns if clients on
/// this machine cannot reach `listener` by it.
pub fn select_host(listener: &TcpListener, tls: &Tls, ui: Ui) -> io::Result<String> {
    let binding = Binding::read(listener)?;
    let local_addresses = [&binding.interface_addresses[..], &[binding.address]].concat();
    let mut hosts = tls.list_server_hosts(&local_addresses)?;
    let node_name = network::get_host_name();
    hosts.iter_mut().for_each(|host| *host = expand_wildcard(host, &node_name));
    binding.sort_hosts(&mut hosts);

    if let Some(host) = binding.find_reachable_host(&hosts, resolve_host) {
        return Ok(host.clone());
    }
    let address = binding.address;
    let Some(host) = hosts.into_iter().next() else {
        ui.show_warning(
            "server-cert.pem has no DNS name or IP address among its subject alternative names, so clients may refuse it",
        );
        return Ok(address.to_string());
    };
    ui.show_warning(format_args!(
        "no host that server-cert.pem names resolves to the listening address {address} on this machine; the URI uses {host}"
    ));
    Ok(host)
}

/// Replaces the wildcard label of `host`, if it has one, with the first label of `node_name`.
fn expand_wildcard(host: &str, node_name: &str) -> String {
    host.replacen('*', node_name.split_once('.').map_or(node_name, |(label, _)| label), 1)
}

/// Returns no addresses if the lookup fails. An IP address needs no lookup.
fn resolve_host(host: &str) -> Vec<IpAddr> {
    (host, 0).to_socket_addrs().into_iter().flatten().map(|address| address.ip()).collect()
}

/// The addresses on which a listener accepts connections.
struct Binding {
    address: IpAddr,
    /// An IPv6 socket that accepts IPv4 connections too.
    is_dual_stack: bool,
    interface_addresses: Vec<IpAddr>,
}

impl Binding {
    fn read(listener: &TcpListener) -> io::Result<Self> {
        let address = listener.local_addr()?.ip().to_canonical();
        let interface_addresses = network::list_interface_addresses();
        let is_dual_stack = address.is_ipv6() && !network::is_ipv6_only(listener)?;
        Ok(Self { address, is_dual_stack, interface_addresses })
    }

    fn accepts_address(&self, destination: IpAddr) -> bool {
        if !self.address.is_unspecified() {
            return destination == self.address;
        }
        (self.is_dual_stack || destination.is_ipv4() == self.address.is_ipv4())
            && (destination.is_loopback() || self.interface_addresses.contains(&destination))
    }

    /// Sorts by preference: the bound address, then hosts that other machines can use, then
    /// loopback hosts. Within each group addresses precede names, which need a DNS lookup.
    fn sort_hosts(&self, hosts: &mut [String]) {
        hosts.sort_by_key(|host| {
            let address = host.parse::<IpAddr>().ok();
            let is_loopback = address.map_or_else(
                || host.to_ascii_lowercase().split('.').any(|label| label == "localhost"),
                |address| address.is_loopback(),
            );
            (address != Some(self.address), is_loopback, address.is_none())
        });
    }

    /// Returns the first of `hosts` that resolves to an address that the listener accepts.
    fn find_reachable_host<'a>(
        &self,
        hosts: &'a [String],
        resolve: impl Fn(&str) -> Vec<IpAddr>,
    ) -> Option<&'a String> {
        hosts.iter().find(|host| resolve(host).into_iter().any(|ip| self.accepts_address(ip)))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn resolve_from_table(host: &str) -> Vec<IpAddr> {
        let address = match host {
            "localhost" => "127.0.0.1",
            "server.example" => "192.0.2.1",
            "other.example" => "192.0.2.9",
            address => address,
        };
        address.parse().into_iter().collect()
    }

    #[test]
    fn the_preferred_host_that_reaches_the_listener_is_selected() {
        for (address, is_dual_stack, hosts, expected) in [
            ("0.0.0.0", false, "localhost 127.0.0.1 server.example", Some("server.example")),
            ("0.0.0.0", false, "server.example 192.0.2.1", Some("192.0.2.1")),
            ("0.0.0.0", false, "other.example unknown.example localhost", Some("localhost")),
            ("0.0.0.0", false, "192.0.2.9 2001:db8::1 ::1", None),
            ("::", true, "192.0.2.1 ::1", Some("192.0.2.1")),
            ("::", false, "192.0.2.1 ::1", Some("::1")),
            ("127.0.0.1", false, "server.example localhost 127.0.0.1", Some("127.0.0.1")),
            ("192.0.2.1", false, "localhost other.example server.example", Some("server.example")),
            ("192.0.2.1", false, "localhost 2001:db8::1", None),
        ] {
            let binding = Binding {
                address: address.parse().unwrap(),
                is_dual_stack,
                interface_addresses: ["192.0.2.1", "2001:db8::1"]
                    .map(|ip| ip.parse().unwrap())
                    .into(),
            };
            let mut hosts: Vec<_> = hosts.split(' ').map(String::from).collect();
            binding.sort_hosts(&mut hosts);
            let selected = binding.find_reachable_host(&hosts, resolve_from_table);
            assert_eq!(selected.map(String::as_str), expected, "{address} with {hosts:?}");
        }
    }

    #[test]
    fn a_wildcard_takes_the_first_label_of_the_node_name() {
        assert_eq!(expand_wildcard("*.example.org", "disk1.lan"), "disk1.example.org");
        assert_eq!(expand_wildcard("*.example.org", "disk1"), "disk1.example.org");
        assert_eq!(expand_wildcard("a.example.org", "disk1"), "a.example.org");
    }
}
