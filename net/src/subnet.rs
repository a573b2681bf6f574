//! What limits on an address are counted by.

use std::net::{IpAddr, Ipv6Addr};

/// An IPv6 site has a whole /64. Loopback has no limit.
pub(crate) fn subnet(address: IpAddr) -> Option<IpAddr> {
    match address.to_canonical() {
        ip if ip.is_loopback() => None,
        IpAddr::V6(ip) => Some(Ipv6Addr::from_bits(ip.to_bits() >> 64 << 64).into()),
        ip => Some(ip),
    }
}
