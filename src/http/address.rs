//! Identifies a client by its IP address.

use std::fmt;
use std::net::{IpAddr, Ipv6Addr, SocketAddr};

use ipnet::IpNet;

use crate::ratelimit::SubjectId;

/// The address that is counted as one client: an IPv4 address or an IPv6 /64 network.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Address(IpAddr);

impl From<IpAddr> for Address {
    fn from(ip: IpAddr) -> Self {
        Self(match ip.to_canonical() {
            IpAddr::V6(ip) => Ipv6Addr::from_bits(ip.to_bits() >> 64 << 64).into(),
            ip => ip,
        })
    }
}

impl Address {
    pub fn to_subject_id(self) -> SubjectId {
        match self.0 {
            IpAddr::V4(ip) => SubjectId::from_untrusted(b"address", &ip.octets()),
            IpAddr::V6(ip) => SubjectId::from_untrusted(b"address", &ip.octets()),
        }
    }

    pub fn to_network(self) -> IpNet {
        IpNet::new_assert(self.0, if self.0.is_ipv4() { 32 } else { 64 })
    }
}

impl fmt::Display for Address {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{}{}", self.0, if self.0.is_ipv4() { "" } else { "/64" })
    }
}

/// Parses a network in CIDR notation, or a single IP address.
pub fn parse_network(text: &str) -> Option<IpNet> {
    let text = text.trim();
    let parse_address = || Some(IpNet::from(text.parse::<IpAddr>().ok()?.to_canonical()));
    text.parse::<IpNet>().ok().map(|network| network.trunc()).or_else(parse_address)
}

/// Returns the rightmost address outside `trusted`, among the `X-Forwarded-For` `lines` followed by `peer`.
///
/// At an entry that is not an IP address, it returns the address of the proxy that added the entry.
pub fn find_client_address<'a>(
    peer: IpAddr,
    lines: impl DoubleEndedIterator<Item = &'a [u8]>,
    trusted: &[IpNet],
) -> IpAddr {
    let mut entries = lines
        .rev()
        .flat_map(|line| line.rsplit(|&byte| byte == b','))
        .map(<[u8]>::trim_ascii)
        .filter(|entry| !entry.is_empty());
    let mut client = peer.to_canonical();
    while trusted.iter().any(|network| network.contains(&client)) {
        match entries.next().and_then(parse_entry) {
            Some(ip) => client = ip.to_canonical(),
            None => break,
        }
    }
    client
}

fn parse_entry(entry: &[u8]) -> Option<IpAddr> {
    let text = str::from_utf8(entry).ok()?;
    let unbracketed = text.strip_prefix('[').and_then(|text| text.strip_suffix(']')).unwrap_or(text);
    unbracketed.parse().ok().or_else(|| text.parse::<SocketAddr>().ok().map(|socket| socket.ip()))
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::build_proptest_config;

    fn find_address(peer: &str, lines: &[&str]) -> IpAddr {
        let trusted = [parse_network("10.0.0.0/8").unwrap()];
        find_client_address(peer.parse().unwrap(), lines.iter().map(|line| line.as_bytes()), &trusted)
    }

    #[test]
    fn forwarded_for_is_used_only_from_trusted_proxies() {
        assert_eq!(find_address("192.0.2.1", &["198.51.100.1"]).to_string(), "192.0.2.1");
        assert_eq!(find_address("::ffff:10.0.0.1", &["198.51.100.1:443, 10.2.2.2"]).to_string(), "198.51.100.1");
        assert_eq!(find_address("10.0.0.1", &["192.0.2.9", "[2001:db8::1]:80"]).to_string(), "2001:db8::1");
        assert_eq!(find_address("10.0.0.1", &["192.0.2.9, unknown"]).to_string(), "10.0.0.1");
    }

    #[test]
    fn ipv6_network_is_one_client() {
        let parse_address = |text: &str| Address::from(text.parse::<IpAddr>().unwrap());
        assert_eq!(parse_address("2001:db8::1"), parse_address("2001:db8::ffff:2"));
        assert_ne!(parse_address("2001:db8::1"), parse_address("2001:db8:0:1::1"));
        assert_eq!(parse_address("::ffff:192.0.2.1"), parse_address("192.0.2.1"));
    }

    proptest! {
        #![proptest_config(build_proptest_config(256))]

        #[test]
        fn entries_prepended_by_client_do_not_change_its_address(forged in "[ -~]{0,40}", ip: IpAddr, port: u16, hop_count in 0..3_usize) {
            prop_assume!(!ip.to_canonical().to_string().starts_with("10."));
            let line = format!("{forged}, {}{}", SocketAddr::new(ip, port), ", 10.1.1.1".repeat(hop_count));
            prop_assert_eq!(find_address("10.0.0.1", &[&forged, &line]), ip.to_canonical());
        }
    }
}
