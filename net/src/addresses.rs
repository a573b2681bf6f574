//! Which addresses are on the internet, and which a buyer must not reach through this host.

use std::net::{IpAddr, Ipv4Addr};

use ipnet::Ipv4Net;

/// Private, shared, loopback, link-local, reserved and multicast ranges, and Azure's host address.
pub const NOT_PUBLIC: [&str; 11] = [
    "0.0.0.0/8",
    "10.0.0.0/8",
    "100.64.0.0/10",
    "127.0.0.0/8",
    "168.63.129.16/32",
    "169.254.0.0/16",
    "172.16.0.0/12",
    "192.0.0.0/24",
    "192.168.0.0/16",
    "198.18.0.0/15",
    "224.0.0.0/3",
];

/// The ranges that jobs must not reach. They include the host's subnets, which may be public.
pub fn blocked_ranges() -> Vec<Ipv4Net> {
    let routes = std::fs::read_to_string("/proc/net/route").unwrap_or_default();
    NOT_PUBLIC.iter().filter_map(|range| range.parse().ok()).chain(on_link(&routes)).collect()
}

fn on_link(routes: &str) -> impl Iterator<Item = Ipv4Net> {
    routes.lines().filter_map(|line| {
        let address = |column: usize| {
            let number = u32::from_str_radix(line.split_whitespace().nth(column)?, 16).ok()?;
            Some(Ipv4Addr::from(number.to_ne_bytes()))
        };
        let range = Ipv4Net::with_netmask(address(1)?, address(7)?).ok()?;
        // A VPN routes halves of the whole internet to its device.
        (address(2)?.is_unspecified() && range.prefix_len() >= 8).then_some(range)
    })
}

fn is_public(address: IpAddr) -> bool {
    match address.to_canonical() {
        IpAddr::V4(address) => !blocked_ranges().iter().any(|range| range.contains(&address)),
        IpAddr::V6(address) => address.segments()[0] & 0xe000 == 0x2000,
    }
}

/// Whether a job could connect to an address. It has no IPv6, and cannot reach its own host.
pub fn is_open_to_jobs(address: IpAddr) -> bool {
    // Only one of this machine's own addresses can be bound.
    address.is_ipv4() && is_public(address) && std::net::UdpSocket::bind((address, 0)).is_err()
}

/// Whether an address is in a range that is private wherever one stands.
pub fn is_private(address: IpAddr) -> bool {
    let mut ranges = NOT_PUBLIC.iter().filter_map(|range| range.parse::<Ipv4Net>().ok());
    match address.to_canonical() {
        IpAddr::V4(address) => ranges.any(|range| range.contains(&address)),
        other => !is_public(other),
    }
}

/// Whether a `HOST[:PORT]` has an address that is not public.
pub async fn is_local(registry: &str) -> bool {
    let host = registry.split(':').next().unwrap_or_default();
    let addresses = tokio::net::lookup_host((host, 443)).await;
    addresses.is_ok_and(|mut addresses| addresses.any(|address| !is_public(address.ip())))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[tokio::test]
    async fn a_registry_on_this_host_is_local_by_any_name() {
        for registry in ["localhost:5000", "127.0.0.1", "127.1:80", "10.0.0.8:5000"] {
            assert!(is_local(registry).await, "{registry}");
        }
        assert!(!is_local("1.1.1.1:5000").await);
    }

    #[test]
    fn only_the_internet_is_public() {
        for address in ["127.0.0.1", "10.1.2.3", "169.254.1.1", "::1", "fd00::1", "::ffff:10.0.0.1"]
        {
            assert!(!is_public(address.parse().unwrap()), "{address}");
        }
        assert!(["1.1.1.1", "2606:4700::1"].iter().all(|it| is_public(it.parse().unwrap())));
    }

    #[test]
    #[cfg(target_endian = "little")]
    fn the_hosts_own_links_are_read_from_its_routes() {
        let routes = "Iface Destination Gateway Flags RefCnt Use Metric Mask\n\
            eth0 00000000 017100CB 0003 0 0 0 00000000\n\
            eth0 007100CB 00000000 0001 0 0 0 00FFFFFF\n\
            tun0 00000080 00000000 0001 0 0 0 00000080";
        assert_eq!(on_link(routes).collect::<Vec<_>>(), ["203.0.113.0/24".parse().unwrap()]);
    }
}
