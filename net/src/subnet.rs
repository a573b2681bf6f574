//! Groups IP addresses for per-address limits.

use std::net::{IpAddr, Ipv6Addr};

/// Returns the IPv4 address, or the /64 that one IPv6 user holds, or `None` for unlimited loopback.
pub(crate) fn subnet(address: IpAddr) -> Option<IpAddr> {
    match address.to_canonical() {
        ip if ip.is_loopback() => None,
        IpAddr::V6(ip) => Some(Ipv6Addr::from_bits(ip.to_bits() >> 64 << 64).into()),
        ip => Some(ip),
    }
}
